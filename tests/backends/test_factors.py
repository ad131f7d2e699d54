"""Contributions that are clipped and summed as factors give what whole ones do."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.backends.shards.factors import Factored

LEFT, RIGHT = 40, 33


@jax.jit
def gradient(rows):
    def loss(w, v):
        return jnp.tanh(rows["a"] @ w + rows["b"] @ v.T).sum()

    return jax.grad(loss, (0, 1))(jnp.eye(LEFT, RIGHT), jnp.eye(RIGHT)[::-1])


def product(rows):
    return rows["a"].T @ rows["b"]


def mixture(rows):
    """A product that is rearranged and is also read by another result, beside odd results."""
    whole = product(rows)
    return whole.reshape(5, 8, RIGHT).transpose(2, 0, 1), whole.sum(0), 1, jnp.zeros(0)


def tied(rows):
    """One weight that is used twice, so that its gradient is a sum of two outer products."""
    return jax.grad(lambda w: jnp.tanh(jnp.tanh(rows["a"] @ w) @ w.T).sum())(jnp.eye(LEFT, RIGHT))


def batched(rows):
    return jnp.einsum("ri,rj,k->kij", rows["a"], rows["b"], jnp.arange(2.0))


def by_platform(rows):
    """The user's own choice looks like a rewritten product, and is not one."""
    plain = partial(jax.lax.dot_general, dimension_numbers=(((0,), (0,)), ((), ())))
    forms = {"cpu": lambda a, b: -plain(a, b), "default": plain}
    return jax.lax.platform_dependent(rows["a"], rows["b"], **forms)


def private_sum(contribution, columns, **terms):
    data = fw.data.ClientData.from_arrays(columns, np.zeros(len(columns["a"]), int))
    program = fw.federated_computation(
        lambda cohort: fw.privacy.sum_over_units(cohort, contribution, noise_multiplier=0, **terms),
        data.batches(1).type_signature,
    )
    return lambda: jax.tree.leaves(program(data.batches(10))[0])


def normal(rows):
    rng = np.random.default_rng(0)
    return {"a": rng.normal(size=(rows, LEFT)), "b": rng.normal(size=(rows, RIGHT))}


@pytest.mark.parametrize(
    ("contribution", "rows", "dtype", "sizes"),
    [
        (gradient, 1, "float32", [RIGHT, RIGHT, RIGHT, LEFT]),
        (product, 1, "float32", [RIGHT, LEFT]),
        (product, 2, "float32", [LEFT * RIGHT]),
        (product, 1, "float16", [LEFT * RIGHT]),
    ],
)
def test_only_outer_products_of_float32_are_factored(contribution, rows, dtype, sizes):
    unit = {name: x.astype(dtype) for name, x in normal(rows).items()}
    kernel = fw.jax_computation(contribution, fw.infer_type(unit))._expression.function
    with jax.enable_x64(True):
        factored = Factored(lambda leaves: kernel.stage(leaves)[0], [*unit.values()])
    assert sorted(x.size for x in factored.factors) == sizes


@pytest.mark.parametrize("unit", [None, "id"])
@pytest.mark.parametrize("contribution", [gradient, mixture, tied, batched, by_platform])
def test_the_sum_is_the_reference_s(contribution, unit):
    columns = normal(150) | {"id": np.arange(150) // 2}
    columns["a"] *= np.geomspace(0.01, 10, 150)[:, None]  # so that some are within the clip
    total = private_sum(contribution, columns, clip=20, unit=unit, sampling_rate=0.9)
    found = []
    for backend in fw.backends.Reference(), fw.backends.Compiled():
        with fw.using(backend, seed=0):
            found.append(total())
    for expected, ours in zip(*found, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("a", "b", "norm"),
    [
        (1e30, 1e7, 1e-3),
        (1e-35, 1e35, 1e-3),
        (1e30, 1e30, 0),  # The product is infinite, though its factors are not.
        (np.inf, 0, 0),
        (1, np.nan, 0),
    ],
)
def test_an_extreme_factor_is_clipped_or_zeroed(a, b, norm, backend):
    columns = {"a": np.full((1, LEFT), a, "f4"), "b": np.full((1, RIGHT), b, "f4")}
    [total] = private_sum(product, columns, clip=1e-3)()
    assert np.linalg.norm(np.asarray(total, float)) == pytest.approx(norm, rel=1e-6, abs=0)


def test_a_contribution_may_be_empty(backend):
    assert private_sum(lambda rows: (), normal(3), clip=1)() == []
