import collections

import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import assert_same, refused, run

RECORD = "<a=int32,b=<c=float32>,bool>"


@pytest.mark.parametrize("placed", ["%s", "%s@SERVER", "%s@CLIENTS", "{%s}@CLIENTS"])
def test_selection(placed, backend):
    def select(x):
        assert (len(x), dir(x), str(x.type_signature)) == (3, ["a", "b"], placed % RECORD)
        assert str(x[::-2].type_signature) == placed % "<bool,a=int32>"
        assert str(x.b.c.type_signature) == placed % "float32"
        assert "a" in x and "z" not in x and not hasattr(x, "z")
        first, _, last = x
        return x.a, x["b"].c, x[-1], x[np.int64(0)], x[1:][0][0], first, last

    record, expected = (1, (2.5,), True), (1, 2.5, True, 1, 2.5, 1, True)
    if placed.startswith("{"):
        assert run(select, placed % RECORD, [record]) == tuple([each] for each in expected)
    else:
        assert run(select, placed % RECORD, record) == expected


def test_a_slice_keeps_a_list_or_a_tuple():
    assert_same(run(lambda x: x[1:], fw.to_type([int] * 3), [1, 2, 3]), [2, 3])
    assert run(lambda x: x[5:], (int, int), (1, 2)) == ()


def test_a_mapping_is_spread_by_its_names():
    assert run(lambda x: {name: x[name] for name in dir(x)}, {"b": int}, {"b": 1}) == {"b": 1}


@pytest.mark.parametrize(
    ("use", "kind", "phrase"),
    [
        (lambda x: x.z, AttributeError, "has no field 'z'"),
        (lambda x: x["z"], KeyError, "'z'"),
        (lambda x: x[3], IndexError, "no field 3"),
        (lambda x: x[x.a], TypeError, "Tracing has no data"),
        (lambda x: x[0.5], TypeError, "by name or position"),
        (lambda x: x["a":], TypeError, "goes by position"),
        (lambda x: x.a[0], TypeError, "Only a struct"),
        (lambda x: len(x.a), TypeError, "Only a struct"),
        (lambda x: [*x.a], TypeError, "Only a struct"),
        (lambda x: x.a.sum(), AttributeError, "jax_computation"),
        (lambda x: x.a(), TypeError, "not a function"),
        (lambda x: 1 if x.a else 2, TypeError, "Tracing has no data"),
        (lambda x: x.a == 1, TypeError, "Tracing has no data"),
        (lambda x: x.a == x.a, TypeError, "Tracing has no data"),
        (lambda x: x.a * 2, TypeError, "jax_computation"),
        (lambda x: x.a // 2, TypeError, "jax_computation"),
        (lambda x: abs(x.a), TypeError, "jax_computation"),
        (lambda x: range(x.a), TypeError, "Tracing has no data"),
        (lambda x: np.sum(x.a), TypeError, "jax_computation"),
        (lambda x: x.a + x.b.c, TypeError, "expected int32, found float32"),
        (lambda x: x.a + 0.5, TypeError, "expected int32"),
        (lambda x: x + x, TypeError, "adds numbers"),
    ],
)
def test_misuse_is_an_ill_typed_program(use, kind, phrase):
    with refused(kind, phrase, line="lambda x") as caught:
        fw.federated_computation(use, RECORD)
    assert isinstance(caught.value, TypeError)


def test_addition(backend):
    def add(x, y, server, clients):
        return (
            x + x + 1,
            sum([x, x]),
            np.ones(2, "float32") + x,
            y + {"b": 1, "a": 2},
            server + server + 1,
            1 + clients + fw.federated_broadcast(server) + clients,
            y.a + clients,
        )

    record = collections.OrderedDict(b="int64", a=int)
    types = ["float32[2]", record, "int32@SERVER", "{int32}@CLIENTS"]
    *plain, one, other = run(add, types, [1, 2], (2**40, 5), 10, [1, 2])
    assert_same(plain[:3], [np.array([3, 5]), np.array([2, 4]), np.array([2, 3])])
    assert plain[3:] == [{"b": 2**40 + 1, "a": 7}, 21]
    assert (one, other) == ([13, 15], [6, 7])


def test_addition_keeps_to_one_placement():
    with refused(TypeError, "federated_broadcast"):
        fw.federated_computation(lambda x, y: x + y, "{int32}@CLIENTS", "int32@SERVER")


def test_to_value_lifts_constants_and_containers():
    def lifted(x):
        value = fw.to_value({"n": 1, "x": x, "w": [np.ones(2), "text"]})
        assert str(value.type_signature) == "<n=int32,w=<float64[2],str>,x=bool>"
        assert isinstance(value, fw.Value) and "<n=int32" in repr(value)
        return value.w[1], fw.to_value([1, 2**40], "int64[2]")

    assert_same(run(lifted, bool, True), ("text", np.array([1, 2**40])))
    with refused(ValueError, "value.n: 1099511627776 does not fit in int32"):
        fw.to_value({"n": 2**40})


def test_a_value_cannot_leave_its_computation():
    leaked = []
    fw.federated_computation(lambda x: leaked.append(x) or x, "{int32}@CLIENTS")
    for use in (lambda: leaked[0], lambda: fw.federated_sum(leaked[0])):
        with refused(TypeError, "outside the federated computation that made it"):
            fw.federated_computation(use)


def test_operators_need_a_computation():
    with refused(TypeError, "@fw.federated_computation"):
        fw.federated_value(1, fw.SERVER)
    with refused(TypeError, "@fw.federated_computation"):
        fw.federated_sum([1, 2])
