import json

import jax
import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused, run


@fw.python_computation("str", result="str*")
def words(line):
    yield from line.split()


def test_it_takes_numpy_values_text_and_lists(backend):
    seen = []

    @fw.python_computation("float32", {"w": "int64[?]"}, "str", "<x=int32>*", result="float64")
    def look(*arguments):
        seen.extend(arguments)
        return 0.1

    def call(x):
        return look(fw.jax_computation(abs)(x), {"w": [2**40]}, "a", rows(x))

    rows = fw.python_computation(lambda _: [{"x": 1}, [2]], result="<x=int32>*")
    assert run(call, float, -1) == 0.1
    assert [*map(type, seen)] == [np.float32, dict, str, list]
    assert (seen[1]["w"].tolist(), seen[3]) == ([2**40], [fw.Struct(x=1), fw.Struct(x=2)])


def test_it_runs_only_on_data_and_has_a_name():
    def fail(x):
        raise AssertionError

    named = fw.python_computation(fail, int, result=int, name="site.step")
    assert (str(named), str(named.type_signature)) == ("site.step", "(int32 -> int32)")
    assert named._expression.function.original is fail
    assert str(fw.python_computation(result=int)(fail).for_types(float)) == "fail"


def test_host_kernels_mix_with_compiled_ones(backend):
    length = fw.python_computation(len, "str", result=int)
    label = fw.python_computation(lambda n: f"{n} in all", result="str")

    @fw.federated_computation("{str}@CLIENTS")
    def count(lines):
        lengths = fw.sequence_map(length, fw.federated_map(words, lines))
        squares = fw.sequence_reduce(lengths, 0, lambda total, n: total + n * n)
        return fw.federated_map(label, fw.federated_sum(squares + 1))

    assert count(["a bc", "", "def"]) == "17 in all"


def test_it_reads_a_cohort(backend):
    data = fw.data.ClientData.from_arrays({"x": np.arange(5)}, clients=[*"aabbb"])
    sizes = fw.python_computation(lambda bs: [len(b["x"]) for b in bs], result="int32*")
    cohort = data.select(["a", "b"]).batches(2)
    assert run(lambda x: fw.federated_map(sizes, x), cohort.type_signature, cohort) == [[2], [2, 1]]


def test_local_computations_are_inlined_in_it(backend):
    double = fw.jax_computation(lambda x: 2 * x, int)
    outer = fw.python_computation(lambda line: double(len(words(line))), "str", result=int)
    assert outer("a b c") == 6


def test_jax_cannot_call_it():
    host = fw.python_computation(lambda x: x, result=float)
    with refused(TypeError, "cannot be called inside JAX code"):
        fw.jax_computation(lambda x: host(x), float)
    with refused(TypeError, "JAX tracer"):
        jax.grad(host)(1.0)


@pytest.mark.parametrize(
    ("value", "kind", "phrase"),
    [
        ({"n": 0.5}, TypeError, "the result of wrong.n: expected int32, found float"),
        ({"n": [1, 2]}, TypeError, "expected int32, found int64[2]"),
        ({"n": 2**40}, ValueError, "does not fit in int32"),
        ({"m": 1}, TypeError, "found the fields ['m']"),
        (None, TypeError, "expected <n=int32>"),
    ],
)
def test_its_result_is_checked(value, kind, phrase, backend):
    def wrong(k):
        return value if k else {"n": 1}

    host = fw.python_computation(wrong, result={"n": int})
    with refused(kind, phrase, "client 1", line="def wrong"):
        run(lambda x: fw.federated_map(host, x), "{int32}@CLIENTS", [0, 1])


def test_it_cannot_change_what_it_is_given(backend):
    def spoil(shared, data):
        (data[0] if len(data) else shared)[0] = 9
        return 0

    @fw.federated_computation("float32[1]@SERVER", "{float32[1]*}@CLIENTS")
    def attempt(shared, data):
        host = fw.python_computation(spoil, result=int)
        return fw.federated_map(host, (fw.federated_broadcast(shared), data))

    mine = np.zeros(1, "float32")
    for data in ([[]], [[mine]]):
        with refused(ValueError, "read-only", ".copy()", line="= 9"):
            attempt(mine, data)
    assert mine[0] == 0 and mine.flags.writeable


def test_it_may_reuse_the_buffer_that_it_returns(backend):
    buffer = np.zeros(1, "int32")

    def fill(n):
        buffer[0] = n
        return buffer

    host = fw.python_computation(fill, result="int32[1]")
    generated = fw.python_computation(lambda: map(fill, [1, 2]), result="int32[1]*")
    assert np.ravel(run(lambda x: fw.sequence_map(host, x), "int32*", [1, 2])).tolist() == [1, 2]
    assert np.ravel(generated()).tolist() == [1, 2]


class SiteError(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("act", "kind", "kept"),
    [
        (lambda: json.loads("{"), json.JSONDecodeError, {"pos": 1}),
        (lambda: fail(FileNotFoundError(2, "gone", "a.csv")), OSError, {"filename": "a.csv"}),
        (lambda: fail(SiteError(code=7)), SiteError, {"code": 7, "args": ("code 7",)}),
        (lambda: next(iter([])), RuntimeError, {}),
    ],
)
def test_an_exception_names_the_client_and_the_line_and_keeps_its_class(act, kind, kept, backend):
    data = fw.data.ClientData.from_arrays({"x": np.arange(3)}, clients=["ann", "bo", "cy"])
    cohort = data.select(["ann", "bo", "cy"]).batches(1)
    host = fw.python_computation(lambda batch: act() if batch["x"][0] == 2 else 0, result=int)
    with refused(kind, "lambda raised", "client 2 ('cy')") as caught:
        run(lambda x: fw.sequence_map(host, x), cohort.type_signature, cohort)
    assert {name: getattr(caught.value, name) for name in kept} == kept
    assert caught.value.location.line in (
        act.__code__.co_firstlineno,
        fail.__code__.co_firstlineno + 1,
    )


def test_an_exception_in_an_aggregation_names_the_client(backend):
    add = fw.python_computation(lambda a, b: a + 1 // int(b), int, int, result=int)
    with refused(ZeroDivisionError, "client 1", line="1 // int(b)"):
        run(lambda x: fw.federated_aggregate(x, 0, add, add, abs), "{int32}@CLIENTS", [1, 0])


def test_mistakes_in_declaring_one():
    with refused(TypeError, "result='float32'"):
        fw.python_computation(lambda x: x, int)
    with refused(TypeError, "name must be a non-empty string"):
        fw.python_computation(result=int, name=1)
    with refused(TypeError, "cannot take or return {int32}@CLIENTS", "federated_map"):
        fw.python_computation(lambda x: x, "{int32}@CLIENTS", result=int)
    with refused(TypeError, "cannot take or return T*"):
        fw.python_computation(lambda: [1], result="T*")
    with refused(TypeError, "Pass it in as an argument"):
        fw.federated_computation(lambda x: fw.python_computation(lambda: x, result=int)(), int)
