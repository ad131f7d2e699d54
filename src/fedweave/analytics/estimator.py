"""Counts, means and spreads, from which the mean, the variance and the covariance are read.

Without protection, partial moments are centred on their own means and merged as by Chan, Golub and
LeVeque (1979), so a large mean costs no precision. A protected statistic can only add: it maps each
column's range onto [-1, 1], and sums the powers of that.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns
from fedweave.analytics.protection import Protection
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.sums import Sums
from fedweave.errors import require_count

Spread = Literal["variance", "covariance"] | None


class Moments(NamedTuple):
    """For each of the matrix's columns. What was not asked for is None."""

    count: Any
    missing: Any
    mean: Any
    spread: Any


class _Centred(NamedTuple):
    present: Any
    missing: Any
    mean: Any  # of the finite values
    residue: Any  # what rounding left out of that mean
    infinite: Any  # the sum of the other values
    squares: Any


class Estimator:
    """The `spread` "covariance" reads only the complete rows."""

    def __init__(self, columns: Columns, protection: Protection, spread: Spread, ddof: int) -> None:
        self._columns, self._protection, self._spread = columns, protection, spread
        self._ddof, self._joint = require_count("ddof", ddof), spread == "covariance"

    def statistic(self, name: str, report: Callable[[Moments], Any]) -> Statistic:
        """The statistic that gives `report(moments)`."""
        if not self._protection.plain:
            return self._protected(name, report)

        def body(cohort: fw.Value) -> fw.Value:
            return fw.federated_map(lambda moments: report(moments), self.plain(cohort))

        return Statistic(name, self._columns, body, self._protection)

    def plain(self, cohort: fw.Value) -> fw.Value:
        """The `Moments`, at the server."""
        zero = self._columns.zeros_like(self._centred)
        partial = self._columns.fold(cohort, self._centred, zero, self._merged)
        return fw.federated_aggregate(partial, zero, self._merged, self._merged, self._finished)

    def _present(self, x: jax.Array) -> jax.Array:
        return ~jnp.isnan(x).any(axis=1, keepdims=True) if self._joint else ~jnp.isnan(x)

    def _products(self, x: jax.Array) -> Any:
        """The sum over the rows of `x` times itself."""
        return x.T @ x if self._joint else jnp.sum(x * x, axis=0)

    def _square(self, vector: Any) -> Any:
        return jnp.outer(vector, vector) if self._joint else vector * vector

    def _centred(self, batch: Batch) -> _Centred:
        x = self._columns.matrix(batch)
        present = self._present(x)
        count, finite = present.sum(axis=0), present & jnp.isfinite(x)
        # The pivot is one of the values. XLA may round a computed one differently at each use.
        pivot = jnp.where(finite, x, -jnp.inf).max(axis=0, initial=-jnp.inf)
        pivot = jnp.where(jnp.isfinite(pivot), pivot, 0)
        offset = jnp.where(finite, x - pivot, 0).sum(axis=0) / jnp.maximum(count, 1)
        mean, residue = _two_sum(pivot, offset)
        squares = self._spread and self._products(jnp.where(finite, x - pivot - offset, 0))
        infinite = jnp.where(present & ~finite, x, 0).sum(axis=0)
        return _Centred(count, (~present).sum(axis=0), mean, residue, infinite, squares)

    def _merged(self, a: _Centred, b: _Centred) -> _Centred:
        count = a.present + b.present
        share = b.present / jnp.maximum(count, 1)
        gap = jnp.where(a.present * share > 0, (b.mean - a.mean) + (b.residue - a.residue), 0)
        mean, residue = _two_sum(
            jnp.where(a.present > 0, a.mean, b.mean),
            jnp.where(a.present > 0, a.residue + gap * share, b.residue),
        )
        squares = self._spread and a.squares + b.squares + self._square(gap) * a.present * share
        infinite = a.infinite + b.infinite
        return _Centred(count, a.missing + b.missing, mean, residue, infinite, squares)

    def _finished(self, total: _Centred) -> Moments:
        count, spread = total.present, None
        mean = jnp.where(count > 0, total.mean + total.infinite, jnp.nan)
        if self._spread:
            defined = (count > self._ddof) & (self._square(total.infinite) == 0)
            spread = jnp.where(defined, total.squares / (count - self._ddof), jnp.nan)
        return Moments(count, total.missing, mean, spread)

    def _protected(self, name: str, report: Callable[[Moments], Any]) -> Statistic:
        low, high = self._protection.ends(self._columns)
        centre, radius, width = low / 2 + high / 2, (high - low) / 2, self._columns.width
        # Text is only counted. For whole clients it is charged as a number, as it always was.
        numeric = [name not in self._columns.text for name in self._columns.types]
        measured = np.repeat(numeric, self._columns.widths) | (not self._protection.at_clients)

        def terms(batch: Batch) -> dict[str, Any]:
            x = self._columns.matrix(batch)
            present = self._present(x)
            z = jnp.where(present & measured, jnp.clip((x - centre) / radius, -1, 1), 0)
            sums = {"count": present.sum(0), "missing": (~present).sum(0), "values": z.sum(0)}
            return {**sums, "products": self._spread and self._products(z)}

        def finished(sums: dict[str, Any]) -> Any:
            # Noise may take a count below 1. Only an exact one can show that there is no answer.
            count, exact, spread = sums["count"], not self._protection.budget, None
            z = jnp.clip(sums["values"] / jnp.maximum(count, 1), -1, 1)
            mean = jnp.where(exact & (count == 0), jnp.nan, centre + radius * z)
            if self._spread:
                n = jnp.maximum(count, self._ddof + 1)
                scaled = self._feasible(sums["products"] / n - self._square(z))
                spread = scaled * self._square(radius) * n / (n - self._ddof)
                spread = jnp.where(exact & (count <= self._ddof), jnp.nan, spread)
            return report(Moments(count, sums["missing"], mean, spread))

        # A value is counted as present or as missing, and never as both.
        powers = int(measured.sum()) * (2 if self._spread else 1)
        largest = 1 + width + width**2 if self._joint else width + powers
        sums = Sums(self._columns, self._protection, terms, math.sqrt(largest), ranged=True)
        return sums.statistic(name, finished)

    def _feasible(self, spread: jax.Array) -> jax.Array:
        """Symmetric, and within what values in [-1, 1] allow."""
        if not self._joint:
            return jnp.clip(spread, 0, 1)
        return jnp.clip((spread + spread.T) / 2, jnp.eye(len(spread)) - 1, 1)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a + b`, and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
