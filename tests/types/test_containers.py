import collections
import copy
import dataclasses
import typing

import attrs
import jax
import numpy as np
import optax
import pytest

import fedweave as fw
from tests.language.checks import assert_same, refused, run

Pair = collections.namedtuple("Pair", "b a")


class Typed(typing.NamedTuple):
    b: int
    a: float = 0.0


@dataclasses.dataclass
class Plain:
    b: int
    a: float

    def __post_init__(self):
        assert isinstance(self.b, int | type)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Strict:
    b: int
    a: float


@attrs.frozen
class Attrs:
    _b: int = attrs.field(converter=int)
    a: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: float
    name: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


EVERY = {
    "tuple": (1, 2.5),
    "list": [1, [2.5], ()],
    "ordered": collections.OrderedDict(b=1, a=2.5),
    "default": collections.defaultdict(int, b=1, a=2.5),
    "numbered": {2: 1, 1: 2.5},
    "named": Pair(1, Typed(2, 2.5)),
    "dataclass": Plain(1, Strict(b=2, a=[2.5])),
    "attrs": Attrs(1, {"x y": 2.5}),
    "pytrees": Box(1, Layer(Box(2.5), "dense")),
    "none": (None, 1),
    "struct": fw.Struct([(None, 1)], a=Pair(2, 2.5)),
    "optax": optax.adam(0.1).init({"w": np.zeros(2, "float32")}),
}
EVERY = dict(sorted(EVERY.items()))
TYPE = fw.infer_type(EVERY)


def test_containers_reach_local_functions_and_come_back(backend):
    seen = []

    def look(value):
        seen.append(fw.infer_type(value))
        return value

    assert_same(fw.jax_computation(look)(EVERY), EVERY)
    assert_same(fw.python_computation(look, result=TYPE)(EVERY), EVERY)
    assert set(seen) == {TYPE}


def test_containers_pass_through_placements_and_sequences(backend):
    @fw.federated_computation(fw.at_server(TYPE), fw.at_clients(fw.SequenceType(TYPE)))
    def tour(state, data):
        sent = fw.federated_broadcast(state)
        last = fw.sequence_reduce(data, sent, lambda _, element: element)
        return sent, fw.sequence_map(lambda x: x, data), fw.federated_collect(last)

    sent, mapped, collected = tour(EVERY, [[EVERY], []])
    assert_same([sent, list(mapped), collected], [EVERY, [[EVERY], []], [EVERY, EVERY]])


def test_containers_are_summed_and_zipped(backend):
    def total(x, y):
        return fw.federated_sum(Strict(b=Box(x), a=collections.OrderedDict(y=y, x=Pair(x, y))))

    found = run(total, ["{int32}@CLIENTS", "{float32}@CLIENTS"], [1, 2], [0.5, 1])
    assert_same(found, Strict(b=Box(3), a=collections.OrderedDict(y=1.5, x=Pair(3, 1.5))))


def test_containers_are_constants(backend):
    assert_same(fw.federated_computation(lambda: fw.federated_value(EVERY, fw.SERVER))(), EVERY)


def test_the_deepest_type_runs(backend):
    value = 1
    for _ in range(99):
        value = [value]
    type_ = fw.at_clients(fw.infer_type(value))
    assert (
        run(lambda x: fw.federated_sum(fw.federated_map(lambda y: y, x)), type_, [value]) == value
    )


def test_with_no_container_a_result_is_a_struct():
    result = run(lambda x: x, "<a=int32,<b=bool>>", (1, {"b": True}))
    assert result == fw.Struct([("a", 1), (None, fw.Struct(b=True))]) == copy.deepcopy(result)
    assert (result[0], result["a"], result.a, result[-1].b, len(result)) == (1, 1, 1, True, 2)
    assert result[:1] == fw.Struct(a=1) and dir(result) == ["a"]
    assert jax.tree.map(lambda x: x + 1, result).a == 2
    with refused(AttributeError, "['a']"):
        _ = result.c
    with refused(KeyError, "'c'"):
        result["c"]
    with refused(IndexError):
        result[2]
    with refused(TypeError, "name, position or slice"):
        result[0.5]


@pytest.mark.parametrize("declared", [Pair(int, float), Plain(int, float), Strict(b=int, a=float)])
def test_any_container_fills_a_named_one(declared):
    identity = fw.federated_computation(lambda x: x, declared)
    for given in [(1, 2.5), [1, 2.5], {"a": 2.5, "b": 1}, Typed(1, 2.5), fw.Struct(a=2.5, b=1)]:
        found = identity(given)
        assert (type(found), found.b, found.a) == (type(declared), 1, 2.5)


def test_a_container_may_be_declared_for_unnamed_elements():
    found = run(lambda x: x, fw.StructWithPythonType([int, float], Strict), (1, 2.5))
    assert found == Strict(b=1, a=2.5)


@pytest.mark.parametrize("given", [{"a": 1, "b": 2}, Pair(1, 2), fw.Struct([(None, 1)], a=2)])
def test_names_are_never_dropped_silently(given):
    takes = fw.federated_computation(lambda x: x, (int, int))
    with refused(TypeError, "never dropped"):
        takes(given)
    with refused(TypeError, "never dropped"):
        fw.federated_computation(lambda x: takes(x), fw.infer_type(given))


def test_the_static_fields_of_a_pytree_are_part_of_its_type():
    length = fw.jax_computation(lambda layer: layer.w * len(layer.name))
    assert (length(Layer(1.0, "a")), length(Layer(1.0, "abc"))) == (1, 3)
    with refused(TypeError, "static fields"):
        length.for_types(Layer(float, "a"))(Layer(1.0, "abc"))


XY = collections.OrderedDict(pixels="float32[2]", label="int32")
YX = collections.OrderedDict(label="int32", pixels="float32[2]")


def test_mappings_match_by_name_as_arguments(backend):
    score = fw.jax_computation(lambda batch: batch["pixels"].sum() * batch["label"], XY)
    batch = collections.OrderedDict(label=2, pixels=[1.0, 2.0])
    assert score(batch) == score(**batch) == run(score, YX, batch) == 6
    assert run(lambda x: fw.federated_map(score, x), fw.at_clients(YX), [batch]) == [6]

    data = fw.at_clients(fw.SequenceType(XY))
    scores = fw.federated_computation(lambda x: fw.sequence_map(score, x), data)
    swapped = fw.at_clients(fw.SequenceType(YX))
    assert run(lambda x: scores(x), swapped, [[batch], []]) == [[6], []]
    assert scores(run(lambda x: x, swapped, [[batch]])) == [[6]]


def test_mappings_match_by_name_as_results_and_carries(backend):
    def step(carry, x):
        return {"count": carry["count"] + 1, "total": carry["total"] + x}

    def merge(one, other):
        return {name: one[name] + other[name] for name in one}

    zero = collections.OrderedDict(total=0, count=0)
    expected = collections.OrderedDict(total=30, count=2)
    declared = fw.jax_computation(step, fw.infer_type(zero), int)
    host = fw.python_computation(step, result=fw.infer_type(zero))
    for op in (step, declared, host):
        assert_same(
            run(lambda x, op=op: fw.sequence_reduce(x, zero, op), "int32*", [10, 20]), expected
        )
    found = run(
        lambda x: fw.federated_aggregate(x, zero, step, merge, lambda carry: carry),
        "{int32}@CLIENTS",
        [10, 20],
    )
    assert_same(found, expected)


def test_the_order_of_other_structs_matters_in_a_program():
    takes = fw.federated_computation(lambda x: x, "<a=int32,b=int32>")
    with refused(TypeError, "expected <a=int32,b=int32>, found <b=int32,a=int32>", "same order"):
        fw.federated_computation(lambda x: takes(x), "<b=int32,a=int32>")
