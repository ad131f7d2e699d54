"""Ragged, Sparse and text, through every operator that admits them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import assert_same, refused, run


def ragged(values, *splits):
    return fw.Ragged(np.array(values, "float32"), [np.array(vector) for vector in splits])


def sparse(indices, values, shape=(2, 3)):
    return fw.Sparse(
        np.array(indices, int).reshape(-1, 2), np.array(values, "float32"), np.array(shape)
    )


RAGGED = [ragged([1, 2, 3], [0, 2, 2, 3]), ragged([], [0]), ragged([4], [0, 0, 1])]
SPARSE = [sparse([[0, 1], [1, 2]], [1, 2]), sparse([], []), sparse([[1, 0]], [5])]
WORDS = ["café", "", "nul\0"]
KINDS = {
    "ragged": (fw.infer_type(RAGGED[0]), RAGGED),
    "sparse": (fw.infer_type(SPARSE[0]), SPARSE),
    "str": ("str", WORDS),
    "strs": ("str[?]", [np.array(WORDS[:n], object) for n in (3, 0, 1)]),
    "ragged str": (
        fw.Ragged("str[?]", ["int64[?]"]),
        [fw.Ragged(np.array(WORDS[:n], object), [np.array([0, n])]) for n in (3, 0, 1)],
    ),
}
kinds = pytest.mark.parametrize(("type_", "items"), KINDS.values(), ids=KINDS)


def assert_items(found, expected):
    assert_same(list(found), expected)
    assert all(a == b for a, b in zip(found, expected, strict=True) if isinstance(b, str))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (RAGGED[0], "<flat_values=float32[?],nested_row_splits=<int64[?]>>"),
        (
            fw.Ragged([[1, 2]], [[0, 1], [0, 1]]),
            "<flat_values=int32[?,2],nested_row_splits=<int32[?],int32[?]>>",
        ),
        (SPARSE[0], "<indices=int64[?,2],values=float32[?],dense_shape=int64[2]>"),
        (fw.Sparse([[1]], ["a"], (3,)), "<indices=int32[?,1],values=str[?],dense_shape=int32[1]>"),
    ],
)
def test_sizes_that_vary_are_inferred_as_unknown(value, text):
    assert str(fw.infer_type(value)) == text
    assert type(fw.federated_computation(lambda x: x)(value)) is type(value)
    assert type(run(lambda x: x, text, value)) is fw.Struct


@kinds
def test_placing(type_, items, backend):
    same = fw.python_computation(lambda x: x, result=type_)
    make = fw.python_computation(lambda: items[0], result=type_)

    @fw.federated_computation(fw.at_server(type_), fw.at_clients(type_))
    def tour(one, each):
        sent = fw.federated_broadcast(fw.federated_map(same, one))
        return {
            "all_equal": fw.federated_map_all_equal(same, sent),
            "constant": fw.federated_value(items[2], fw.SERVER),
            "made": fw.federated_eval(make, fw.CLIENTS),
            "collected": fw.federated_collect(fw.federated_map(same, each)),
            "zipped": fw.federated_zip([sent, each]),
        }

    found = tour(items[0], items)
    assert_items([found["all_equal"], found["constant"]], [items[0], items[2]])
    assert_items(found["made"], [items[0]] * 3)
    assert_items(found["collected"], items)
    assert_items([pair[0] for pair in found["zipped"]], [items[0]] * 3)
    assert_items([pair[1] for pair in found["zipped"]], items)
    assert_items(tour(items[1], found["made"])["collected"], [items[0]] * 3)
    assert tour(items[0], [])["collected"] == []


@kinds
def test_folds_and_sequences(type_, items, backend):
    same = fw.federated_computation(lambda x: x, type_)
    last = fw.python_computation(lambda _, x: x, type_, type_, result=type_)
    look_up = fw.python_computation(lambda table, key: table[key], result=type_)
    sequence = fw.SequenceType(type_)

    @fw.federated_computation(fw.at_clients(type_), fw.at_clients(sequence), "{int32[2]}@CLIENTS")
    def tour(each, data, keys):
        limit = fw.federated_value(3, fw.SERVER)
        return (
            fw.federated_aggregate(each, items[0], last, last, same),
            fw.sequence_reduce(fw.sequence_map(same, data), items[2], last),
            fw.federated_select(keys, limit, fw.federated_collect(each), look_up),
        )

    folded, reduced, selected = tour(items, [items[:2], [], items[:1]], [[2, 0], [1, 1], [0, 0]])
    assert_items([folded, *reduced], [items[2], items[1], items[2], items[0]])
    assert_items(selected[0], [items[2], items[0]])


def test_text_comes_back_as_python_text(backend):
    shout = fw.python_computation(lambda word: word.upper(), "str", result="str")
    found = run(lambda x: fw.federated_map(shout, x), "{str}@CLIENTS", np.array(["é", "b"]))
    assert [(type(word), word) for word in found] == [(str, "É"), (str, "B")]
    assert shout("a\0") == "A\0"


def test_jax_refuses_text():
    with refused(TypeError, "cannot take text", "python_computation"):
        fw.jax_computation(lambda x: 1, {"word": "str"})


def test_jax_computes_on_them(backend):
    def dense(x):
        return jnp.zeros((2, 3), "float32").at[x.indices[:, 0], x.indices[:, 1]].add(x.values)

    def doubled(x):
        return fw.Ragged(x.flat_values * 2, jax.tree.map(jnp.asarray, x.nested_row_splits))

    @fw.federated_computation(*(fw.at_clients(KINDS[kind][0]) for kind in ("sparse", "ragged")))
    def both(points, rows):
        rows = fw.federated_map(doubled, rows)
        total = fw.federated_map(lambda x: x.flat_values.sum(), rows)
        return fw.federated_sum((fw.federated_map(dense, points), total)), rows

    for order in ([0, 1, 2], [0, 2]):
        (table, total), rows = both([SPARSE[k] for k in order], [RAGGED[k] for k in order])
        assert (table.tolist(), total) == ([[0, 1, 0], [5, 0, 2]], 20)
        assert_same(rows[0], ragged([2, 4, 6], [0, 2, 2, 3]))


def test_they_are_built_of_values_and_taken_apart(backend):
    def rebuilt(x):
        return fw.federated_zip(fw.Ragged(x.flat_values, [x.nested_row_splits[0]]))

    assert_items(run(rebuilt, fw.at_clients(KINDS["ragged"][0]), RAGGED), RAGGED)


@pytest.mark.parametrize(
    "type_",
    [
        fw.Ragged("float32[3]", ["float32[2]"]),
        {"inside": fw.Sparse("int32[1,1]", "int32[1]", "int32[1]")},
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, _: fw.federated_sum(x),
        lambda x, _: fw.federated_mean(x),
        lambda x, _: fw.federated_max(x),
        lambda x, _: fw.federated_secure_sum(x, 3),
        lambda x, _: x + x,
        lambda _, sequence: fw.sequence_sum(sequence),
    ],
)
def test_they_are_never_summed(type_, use):
    with refused(TypeError, "a Ragged or a Sparse", "dense"):
        fw.federated_computation(use, fw.at_clients(type_), fw.SequenceType(type_))


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (ragged([1, 2], [0, 3]), "nested_row_splits[0]: expected a vector of integers that goes"),
        (ragged([1, 2], [1, 2]), "from 0 to 2"),
        (ragged([1, 2], [0, 2, 1, 2]), "never decreases, found [0 2 1 2]"),
        (ragged([1, 2], [0.0, 2.0]), "integers"),
        (ragged([], np.zeros(0, int)), "from 0 to 0"),
        (ragged([1, 2], [0, 1], [0, 1, 2]), "nested_row_splits[0]"),
        (ragged([1, 2]), "a tuple with a vector"),
        (fw.Ragged(np.ones(2), np.array([0, 2])), "a tuple with a vector"),
        (ragged(1, [0, 1]), "flat_values: expected an array with rows"),
        (sparse([[0, 3]], [1]), "inside the dense_shape [2, 3], found [0 3]"),
        (sparse([[-1, 0]], [1]), "inside the dense_shape"),
        (sparse([[0, 0]], [1, 2]), "values: expected a vector of 1"),
        (sparse([[0, 0]], [1], [2]), "indices: expected rows of 1"),
        (sparse([], [], [-1, 2]), "dense_shape: expected a vector of sizes"),
    ],
)
def test_malformed_values_are_refused_at_every_border(value, phrase):
    type_ = fw.infer_type(value)
    fields = {name: getattr(value, name) for name in type_.names}
    for cross in (
        lambda: run(lambda x: x, type_, value),
        lambda: run(lambda x: x, type_, fields),
        lambda: run(lambda x: x, str(type_), value),
        lambda: run(lambda x: x, fw.at_server({"a": type_}), {"a": value}),
        lambda: run(lambda x: x, fw.at_clients(fw.SequenceType(type_)), [[value]]),
        lambda: fw.federated_computation(lambda: value),
        lambda: fw.python_computation(lambda: value, result=type_)(),
    ):
        with refused(ValueError, phrase):
            cross()
