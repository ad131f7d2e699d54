"""What the private operators compute, on each backend."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.ir.private.mechanisms import OverUnits
from fedweave.ir.private.units import draws
from fedweave.privacy import reduce_over_units, sum_over_clients, sum_over_units

EXACT = {"clip": 100.0, "noise_multiplier": 0.0}
VISITS = {
    "patient": ["p", "q", "p", "", "p", "r", "r", "s"],
    "number": [1, 2, 1, np.nan, 1, 3, 3, 4],
    "cost": [1.0, 2, 4, 8, 16, 32, 90, np.nan],
}
DATA = fw.data.ClientData.from_arrays(
    VISITS, clients=list("aaaaabbb"), dtypes={"number": "float64"}
)


def over(data, body):
    return fw.federated_computation(body, data.batches(1).type_signature)


def costs(data=DATA, contribution=lambda rows: rows["cost"].sum(), **terms):
    return over(data, lambda cohort: sum_over_units(cohort, contribution, **EXACT | terms))


def loaded(program, folder):
    fw.save(program, folder / "program.fw")
    return fw.load(folder / "program.fw")


@pytest.mark.parametrize("secure", [False, True])
def test_clients_are_clipped_and_what_is_not_finite_is_zero(secure, backend):
    @fw.federated_computation("{<x=float32[1],n=int32>}@CLIENTS", "float32@SERVER")
    def total(own, clip):
        return sum_over_clients(own, clip=clip, noise_multiplier=0, secure=secure)

    found = total([{"x": [1], "n": 0}, {"x": [30], "n": 40}, {"x": [np.inf], "n": 1}], 5)
    np.testing.assert_allclose([*found["x"], found["n"]], [4, 4], rtol=1e-6)


@pytest.mark.parametrize("clip", [0, -1, np.nan, 1e-250])
def test_no_computed_clip_lets_a_value_through(clip):
    @fw.federated_computation("{float64}@CLIENTS", "float64@SERVER")
    def total(own, clip):
        return sum_over_clients(own, clip=clip, noise_multiplier=1)

    with fw.using(seed=0):
        noise = total([], clip)
    with fw.using(seed=0):  # This norm underflows to zero.
        assert total([1e-200], clip) == noise != 0


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({}, [31, 122]),
        ({"unit": "patient"}, [23, 100]),
        ({"unit": "number"}, [23, 100]),
        ({"unit": "patient", "max_rows": 2}, [7, 100]),
        ({"unit": "patient", "max_rows": 40, "clip": 3}, [5, 3]),
    ],
)
def test_units_are_grouped_cut_and_clipped(terms, expected, backend):
    np.testing.assert_allclose(costs(**terms)(DATA.batches(2)), expected, rtol=1e-6)


def test_the_batching_changes_nothing(backend):
    total = costs(unit="patient", max_rows=2)
    for how in {"epochs": 3, "shuffle": 1}, {"steps": 1}, {"drop_last": True}, {"epochs": 0}:
        cohort = DATA.batches(2, **how)
        for given in cohort, list(cohort):
            np.testing.assert_allclose(total(given), [7, 100], rtol=1e-6)
    as_lists = [list(batches) for batches in DATA.batches(2)]
    np.testing.assert_allclose(total([*as_lists, []]), [7, 100, 0], rtol=1e-6)


def test_text_arrives_as_positions_in_the_labels(backend):
    def tally(rows, scale):
        return scale * (rows["patient"] == jnp.arange(-1, 2)[:, None]).sum(axis=1)

    def body(cohort):
        scale = fw.federated_value(2, fw.CLIENTS)
        return sum_over_units(cohort, tally, labels=["r", "p"], given=scale, **EXACT)

    np.testing.assert_array_equal(over(DATA, body)(DATA.batches(9)), [[4, 0, 6], [2, 4, 0]])


def test_code_that_cannot_be_padded_or_compiled_gives_the_same():
    def exact_sizes(rows):
        return rows["cost"][len(rows["cost"]) // 2]

    host = fw.python_computation(
        lambda rows: rows["cost"][len(rows["cost"]) // 2], result="float32"
    )
    for contribution in exact_sizes, host:
        total = costs(DATA, contribution, unit="patient", max_rows=3)
        np.testing.assert_array_equal(total(DATA.batches(2)), [6, 90])


def test_units_of_every_size_fill_several_blocks(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 400, 300)
    ids = np.random.default_rng(1).permutation(np.repeat(np.arange(300), sizes))
    data = fw.data.ClientData.from_arrays({"id": ids, "cost": ids % 7}, np.zeros(len(ids), int))
    total = costs(data, unit="id", max_rows=300, clip=1e9)
    expected = np.minimum(sizes, 300) @ (np.arange(300) % 7)
    assert total(data.batches(10))[0] == loaded(total, tmp_path)(data.batches(10))[0] == expected


def descent(cohort):
    def contribution(carry, rows, entropy):
        return {"g": carry["w"] - rows["cost"].mean() + entropy[0] % 3}

    def update(carry, total):
        return {"w": carry["w"] - 0.1 * total["g"]}

    start = {"w": fw.federated_value(1.0, fw.CLIENTS)}
    terms = {"clip": 5, "noise_multiplier": 1, "sampling_rate": 0.5, "steps": 6, "unit": "patient"}
    return fw.federated_sum(reduce_over_units(cohort, start, contribution, update, **terms)["w"])


def test_a_seed_gives_the_same_loop_everywhere(tmp_path):
    program = over(DATA, descent)
    form = fw.compiler.to_mergeable_form(program)
    found = []
    for each, backend in [
        (program, fw.backends.Reference()),
        (program, fw.backends.Compiled(2)),
        (program, fw.backends.Compiled(strategy="vmap")),
        (loaded(program, tmp_path), None),
        (form.as_computation(), None),
    ]:
        with fw.using(backend, seed=3):
            found.append(each(DATA.batches(2)))
    np.testing.assert_allclose(found, found[0], rtol=1e-5)
    assert program(DATA.batches(2)) != program(DATA.batches(2))


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_each_unit_is_sampled_independently(rate):
    steps = draws(np.arange(8), OverUnits(1.0, rate, 4000, None, 1, ()), 50, 0)
    taken = np.array([np.bincount(draw.units, minlength=50) for draw in steps])
    standard = (taken - rate) / np.sqrt(rate * (1 - rate))
    assert taken.max() == 1
    assert np.abs(standard.mean(axis=0)).max() < 4.5 / np.sqrt(4000)
    assert standard.sum(axis=1).var() == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"unit": "person"}, "expected one of the columns 'cost', 'number', 'patient'"),
        ({"unit": "cost"}, "is float32, which can round two ids to one"),
        ({"unit": 3}, "unit must be a column's name"),
        ({"unit": "patient", "max_rows": 0}, "max_rows must lie in"),
        ({"sampling_rate": 0}, "sampling_rate must lie in"),
        ({"clip": 0}, "clip must lie in"),
        ({"noise_multiplier": -1}, "noise_multiplier must lie in"),
        ({"labels": "pq"}, "labels must be a list"),
        ({"contribution": lambda rows: rows["cost"]}, "a known shape"),
    ],
)
def test_bad_terms_are_named(terms, message):
    with pytest.raises(fw.FedweaveError, match=message):
        costs(**terms)


def test_a_private_sum_can_be_cut_at_its_aggregation():
    total = fw.federated_computation(
        lambda x: sum_over_clients(x, clip=2, noise_multiplier=1), "{float32}@CLIENTS"
    )
    halves = fw.compiler.split_by_intrinsics(total, ["federated_aggregate"])
    found = []
    for program in total, fw.compiler.join_split(*halves):
        with fw.using(seed=0):
            found.append(program([1, 5]))
    assert found[0] == pytest.approx(found[1])
    assert "federated_private_sum" not in fw.compiler.called_intrinsics(halves[1])


def test_ids_that_float64_may_have_rounded_together_are_left_out(backend):
    ids = np.array([2**53 - 1, 2**53, 2**53 + 1, np.inf], float)
    columns = {"id": ids, "cost": [1, 2, 4, 8]}
    data = fw.data.ClientData.from_arrays(columns, [0] * 4, dtypes={"id": "float64"})
    assert [*costs(data, unit="id")(data.batches(4))] == [1]
