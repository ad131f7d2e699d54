from hypothesis import given, settings

import fedweave as fw
from tests.programs import assert_same, programs

BACKENDS = [*map(fw.backends.Compiled, (1, 2, 3, 4)), fw.backends.Compiled(1, strategy="vmap")]


@settings(max_examples=7)
@given(programs() | programs(one_round=True))
def test_the_backends_agree(program):
    expected = program.expected()
    for backend in BACKENDS:
        assert_same(program.outcome(backend=backend), expected)
