"""Sums over all rows, under any protection. Every protected statistic of numbers is made of them.

A row adds at most 1 in size to each sum, and at most `row_norm` in L2 norm to all of them,
whatever it holds. So a unit of privacy that counts as `max_rows` rows moves the totals by at most
`max_rows * row_norm`. That is the clip of the private operator, which therefore biases nothing.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import fixed_point
from fedweave.analytics.columns import Batch, Columns
from fedweave.analytics.protection import Protection
from fedweave.analytics.statistic import Noise, Statistic

_ONE = 2**32  # in fixed point


class Sums:
    """The totals of `terms(batch)`, which sums a batch's rows into int64 or float64 arrays.

    With `ranged`, a secure sum without DP refuses any value outside its column's range.
    """

    def __init__(
        self,
        columns: Columns,
        protection: Protection,
        terms: Callable[[Batch], Any],
        row_norm: float,
        ranged: bool = False,
        categories: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._columns, self._protection = columns, protection
        self._terms, self._categories = terms, categories or {}
        self._checked = ranged and not protection.budget
        self._noise = None
        if budget := protection.budget:
            self._noise = Noise(*budget.calibrated(budget.delta), protection.max_rows * row_norm)

    def statistic(self, name: str, report: Callable[[Any], Any]) -> Statistic:
        """The statistic that gives `report(totals)`."""

        def body(cohort: fw.Value) -> fw.Value:
            return fw.federated_map(lambda totals: report(totals), self._totals(cohort))

        return Statistic(name, self._columns, body, self._protection, self._noise)

    def _totals(self, cohort: fw.Value) -> fw.Value:
        noise, secure = self._noise, self._protection.secure
        if noise and self._protection.at_clients:
            noised = self._over_units(cohort, noise)
            return fixed_point.secure_sum(noised) if secure else fw.federated_sum(noised)
        zero = self._columns.zeros_like(self._tally)
        tally = self._columns.fold(cohort, self._tally, zero, _add, categories=self._categories)
        if not noise:
            return self._secure(tally) if secure else fw.federated_sum(tally["sums"])
        sums = fw.federated_map(self._scaled_down, tally)
        return fw.privacy.sum_over_clients(
            sums, clip=noise.sensitivity, noise_multiplier=noise.multiplier, secure=secure
        )

    def _over_units(self, cohort: fw.Value, noise: Noise) -> fw.Value:
        """Each client's sums, with the noise that protects its units."""

        def contribution(rows: Any) -> Any:
            with jax.enable_x64(True):
                terms = self._terms(self._columns.decoded(rows, self._categories))
                return jax.tree.map(lambda x: x.astype(jnp.float64), terms)

        return fw.privacy.sum_over_units(
            cohort,
            contribution,
            clip=noise.sensitivity,
            noise_multiplier=noise.multiplier,
            unit=self._protection.ids,
            max_rows=self._protection.max_rows,
            labels=self._columns.labels(self._categories),
        )

    def _tally(self, batch: Batch) -> dict[str, Any]:
        outside = {}
        if self._checked:
            low, high = self._protection.ends(self._columns)
            x = self._columns.matrix(batch)
            beyond = self._columns.split(jnp.sum((x < low) | (x > high), axis=0))
            outside = {name: counts.sum() for name, counts in beyond.items()}
        rows = jnp.asarray(batch[0].shape[0], jnp.int64)
        return {"rows": rows, "sums": self._terms(batch), "outside_range": outside}

    def _scaled_down(self, tally: dict[str, Any]) -> Any:
        weight = self._protection.max_rows / jnp.maximum(tally["rows"], self._protection.max_rows)
        return jax.tree.map(lambda x: x * weight, tally["sums"])

    def _secure(self, tally: fw.Value) -> fw.Value:
        type_: Any = tally["sums"].type_signature
        fractional = [leaf.dtype.kind == "f" for leaf in type_.member.leaves]
        most = int(self._protection.max_rows)

        def each(change: Callable[[Any], Any], tally: dict[str, Any]) -> Any:
            leaves, tree = jax.tree.flatten(tally["sums"])
            pairs = zip(leaves, fractional, strict=True)
            return jax.tree.unflatten(tree, [change(x) if is_float else x for x, is_float in pairs])

        # The offset, which makes a sum positive, is the client's own number of rows.
        def encode(tally: dict[str, Any]) -> dict[str, Any]:
            rows = jnp.minimum(tally["rows"], most)  # beyond that, its own bound refuses it

            def fixed(x: jax.Array) -> jax.Array:
                return (jnp.clip(x, -rows, rows) * _ONE).astype(jnp.int64) + rows * _ONE

            return {**tally, "sums": each(fixed, tally)}

        def decode(total: dict[str, Any]) -> Any:
            return each(lambda x: (x - total["rows"] * _ONE) / _ONE, total)

        largest = 2 * most * _ONE if any(fractional) else most
        bounds = {"rows": most, "sums": largest, "outside_range": 0}
        sent = fw.federated_map(encode, tally)
        return fw.federated_map(decode, fw.federated_secure_sum(sent, bounds))


def _add(left: Any, right: Any) -> Any:
    return jax.tree.map(operator.add, left, right)
