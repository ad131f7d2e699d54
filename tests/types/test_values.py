"""Python data at the border of a call."""

import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused, run


def passed(type_, value):
    return run(lambda x: x, type_, value)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        ("float32", 3),
        ("float32[2]", np.array([0.5, np.inf])),
        ("bfloat16[1]", [0.5]),
        ("float64", 0.1),
        ("complex64", 2.0),
        ("int8[2]", np.array([-128, 127])),
        ("int64", 2**40),
        ("uint64[2]", [1, 2**64 - 1]),
        ("int32[?,2]", []),
        ("bool[?]", []),
    ],
)
def test_numbers_take_the_declared_type(type_, value):
    found = passed(type_, value)
    assert fw.to_type(type_).is_assignable_from(fw.infer_type(found))
    assert found.tolist() == (value.tolist() if isinstance(value, np.ndarray) else value)


@pytest.mark.parametrize(
    ("type_", "value", "kind", "phrase"),
    [
        ("int32", 2**31, ValueError, "argument: 2147483648 does not fit in int32"),
        ("uint8[1]", np.array([-1]), ValueError, "-1 does not fit"),
        ("int64", 2**70, ValueError, "does not fit"),
        ("float32[2]", [np.nan, 1e39], ValueError, "1e+39 does not fit"),
        ("float16", 10**6, ValueError, "does not fit"),
        ("bfloat16", 1e300, ValueError, "does not fit"),
        ("float64", 10**400, ValueError, "does not fit"),
        ("int32", 1.0, TypeError, "expected int32, found float 1.0"),
        ("float32", "1", TypeError, "found str '1'"),
        ("float32", None, TypeError, "found NoneType"),
        ("float32", 1j, TypeError, "found complex"),
        ("bool", 1, TypeError, "expected bool"),
        ("str", 1, TypeError, "expected str"),
        ("str[2]", ["a", b"b"], TypeError, "expected str[2]"),
        ("float32[2]", [1, 2, 3], TypeError, "expected float32[2], found"),
        ("float32[?,?]", [[1], [2, 3]], TypeError, "found list"),
        ("<a=<b=int32>>", {"a": {"c": 1}}, TypeError, "argument.a: expected <b=int32>, found"),
        ("<a=<int32,int32>>", {"a": 1}, TypeError, "argument.a: expected <int32,int32>"),
        ("<x=int32>*", [{"x": 1}, {"x": 0.5}], TypeError, "argument[1].x: expected int32"),
        ("int32*", iter([1]), TypeError, "only once"),
        ("str*", "abc", TypeError, "Give a list"),
        ("{int32}@CLIENTS", 1, TypeError, "an entry for each client"),
        ("{int32}@CLIENTS", [1, 2.5], TypeError, "argument[1]: expected int32"),
        ("{int32}@SERVER", "a", TypeError, "expected"),
        ("<{int32}@CLIENTS,{int32}@CLIENTS>", ([1], [1, 2]), ValueError, "has 2 clients, but"),
    ],
)
def test_unfit_data_is_refused(type_, value, kind, phrase):
    identity = fw.federated_computation(lambda x: x, type_)
    with refused(kind, phrase, line="identity(value)"):
        identity(value)


def test_a_sequence_is_any_reiterable(backend):
    class Squares:
        def __iter__(self):
            return (n * n for n in range(3))

    @fw.federated_computation("int32*")
    def twice(numbers):
        return fw.sequence_sum(numbers) + fw.sequence_sum(fw.sequence_map(lambda n: n, numbers))

    assert [twice(each) for each in (Squares(), range(2, 4), np.array([5]), (5,))] == [10] * 4


def test_changing_a_constant_or_a_result_leaves_the_program_alone(backend):
    array = np.zeros(2)
    constant = fw.federated_computation(lambda: array)
    array[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        constant()[1] = 1
    assert constant().tolist() == [0, 0]
