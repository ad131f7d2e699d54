"""The families of a generalised linear model, as functions of the linear predictor `eta`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy


class RowFit(NamedTuple):
    """Half the deviance, less its derivative in `eta`, its curvature, and that curvature's mean."""

    loss: jax.Array
    score: jax.Array
    curvature: jax.Array
    weight: jax.Array


class Family(NamedTuple):
    title: str
    ratio: str | None  # what the exponential of a coefficient is
    at: Callable[[jax.Array, jax.Array], RowFit]  # of `y` and `eta`
    start: Callable[[jax.Array], jax.Array]  # an `eta` that nearly fits `y`
    constant: Callable[[jax.Array], jax.Array]  # the log-likelihood's term in `y` alone
    likelihood: Callable[[float, int, float], float]  # the rest: of the deviance, rows and scale
    has_scale: bool  # to estimate. The others can be separated.
    invalid: tuple[str, str] | None = None  # a condition on `y`, and what `y` must be instead


def _gaussian(y: jax.Array, eta: jax.Array) -> RowFit:
    return RowFit((y - eta) ** 2 / 2, y - eta, jnp.ones_like(y), jnp.ones_like(y))


def _binomial(y: jax.Array, eta: jax.Array) -> RowFit:
    """In terms of the less likely outcome's odds, so that nothing overflows or cancels."""
    margin, odds = (2 * y - 1) * eta, jnp.exp(-jnp.abs(eta))
    missed, weight = jnp.where(margin > 0, odds, 1) / (1 + odds), odds / (1 + odds) ** 2
    return RowFit(jnp.log1p(odds) + jnp.maximum(-margin, 0), (2 * y - 1) * missed, weight, weight)


def _poisson(y: jax.Array, eta: jax.Array) -> RowFit:
    mean = jnp.exp(eta)
    gap = jnp.log(jnp.where(y > 0, y, 1)) - eta
    return RowFit(jnp.where(y > 0, y * (gap + jnp.expm1(-gap)), mean), y - mean, mean, mean)


def _gamma(y: jax.Array, eta: jax.Array) -> RowFit:
    gap = jnp.log(y) - eta
    return RowFit(jnp.expm1(gap) - gap, jnp.expm1(gap), jnp.exp(gap), jnp.ones_like(y))


def _gaussian_likelihood(deviance: float, rows: int, _: float) -> float:
    return -rows / 2 * (math.log(2 * math.pi * deviance / rows) + 1) if deviance else math.inf


def _gamma_likelihood(deviance: float, rows: int, scale: float) -> float:
    if not scale:
        return math.inf
    return -(deviance / 2 + rows + rows * math.log(scale)) / scale - rows * math.lgamma(1 / scale)


def _unscaled_likelihood(deviance: float, *_: Any) -> float:
    return -deviance / 2


FAMILIES = {
    "gaussian": Family(
        title="Linear regression",
        ratio=None,
        at=_gaussian,
        start=lambda y: y,
        constant=jnp.zeros_like,
        likelihood=_gaussian_likelihood,
        has_scale=True,
    ),
    "binomial": Family(
        title="Logistic regression",
        ratio="odds ratio",
        at=_binomial,
        start=lambda y: (2 * y - 1) * math.log(3),
        constant=jnp.zeros_like,
        likelihood=_unscaled_likelihood,
        has_scale=False,
        invalid=("not in [0, 1]", "0 or 1. For other codes, give a condition, as in I(y == 2)"),
    ),
    "poisson": Family(
        title="Poisson regression",
        ratio="rate ratio",
        at=_poisson,
        start=lambda y: jnp.log(y + 0.1),
        constant=lambda y: xlogy(y, y) - y - gammaln(y + 1),
        likelihood=_unscaled_likelihood,
        has_scale=False,
        invalid=("< 0", "0 or more"),
    ),
    "gamma": Family(
        title="Gamma regression",
        ratio="mean ratio",
        at=_gamma,
        start=jnp.log,
        constant=lambda y: -jnp.log(y),
        likelihood=_gamma_likelihood,
        has_scale=True,
        invalid=("<= 0", "positive"),
    ),
}
