"""Text in a sequence's elements keeps a loop from being compiled only if the loop reads it."""

import numpy as np
import pytest

import fedweave as fw

DATA = fw.data.ClientData.from_arrays(
    {"name": np.array(["a", "bb", "", "dddd", "e"]), "x": np.arange(5.0)}, [0, 0, 0, 1, 1]
)
COHORT = fw.at_clients(fw.SequenceType(DATA.batch_type))
BACKENDS = [fw.backends.Compiled(2), fw.backends.Compiled(1, strategy="vmap")]
add = fw.jax_computation(lambda total, x: total + x.sum())
letters = fw.python_computation(lambda names: len("".join(names)), "str[?]", result="float32")
on_the_host = fw.python_computation(lambda total: total, "float32", result="float32")


def summing(term, after=lambda total: total):
    def at_client(batches):
        step = fw.federated_computation(lambda total, batch: add(total, term(batch)))
        return after(fw.sequence_reduce(batches, 0.0, step))

    return fw.federated_computation(lambda cohort: fw.federated_map(at_client, cohort), COHORT)


def strategy(program):
    return fw.explain(program).phases[0].strategy


@pytest.mark.parametrize("backend", BACKENDS, ids=["loop", "vmap"])
@pytest.mark.parametrize("given", [lambda cohort: cohort, lambda cohort: [*map(list, cohort)]])
def test_a_loop_that_does_not_read_it_is_compiled(backend, given):
    program, cohort = summing(lambda batch: batch.x), given(DATA.batches(2, shuffle=1))
    with fw.using(backend):
        assert "host" not in strategy(program)
        assert [*program(cohort)] == [3, 7]
        assert [*summing(lambda batch: batch.x, on_the_host)(cohort)] == [3, 7]


def test_a_loop_that_reads_it_is_driven_from_the_host():
    program = summing(lambda batch: letters(batch.name))
    assert "host" in strategy(program)
    assert [*program(DATA.batches(2))] == [3, 5]


@pytest.mark.parametrize(
    ("zero", "step", "expected"),
    [("", lambda _, word: word, ["b", ""]), (0, lambda total, _: total + 1, [2, 0])],
)
def test_a_loop_may_carry_it_or_count_it(zero, step, expected):
    def at_client(words):
        return fw.sequence_reduce(words, zero, fw.federated_computation(step))

    folded = fw.federated_computation(lambda x: fw.federated_map(at_client, x), "{str*}@CLIENTS")
    assert [*folded([["a", "b"], []])] == expected
