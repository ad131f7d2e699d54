"""The private operator whose unit is a row or a patient. The client adds the noise."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from fedweave.ir import totals
from fedweave.ir.evaluator import leaves_of, nest
from fedweave.ir.operator import Operator, World
from fedweave.ir.private import gaussian
from fedweave.ir.private.mechanisms import OverUnits
from fedweave.ir.private.units import Units, draws, require_exact_ids
from fedweave.kernels.jax import norms
from fedweave.names import listed, quoted
from fedweave.types import (
    COMPOSITES,
    TEXT,
    Leaves,
    StructType,
    TensorType,
    Type,
    leaf_paths,
    require_assignable,
    transform_type,
)

SECRET, UNIT_ENTROPY = TensorType("uint32", [8]), TensorType("uint32", [2])


class _PrivateReduce(Operator):
    """`<batches, secret, clip, carry, contribution, update>` gives the last carry. In each step:

        total = noise + sum(clipped(contribution(carry, unit's rows, entropy)) for sampled units)
        carry = update(carry, total)

    The `secret` decides the sampling, the entropy and the noise.
    """

    mechanism = OverUnits

    def rule(self, argument: Type, mechanism: OverUnits) -> Type:
        batches, secret, clip, zero, contribution, update = self.arguments(argument, 6)
        if secret != SECRET:
            self.refuse("secret", str(SECRET), secret)
        totals.require_scalar(self, clip, "clip")
        rows = self.unit_type(self.element(batches), mechanism)
        value = self.result_of("contribution", contribution, StructType([zero, rows, UNIT_ENTROPY]))
        totals.require(self, value, totals.REALS, "contribution")
        after = self.result_of("update", update, StructType([zero, total_type(value)]))
        require_assignable(zero, after, f"{self.name}: update's result")
        return zero

    def unit_type(self, batch: Type, mechanism: OverUnits) -> Type:
        """One unit's rows, as the operator's functions get them."""
        if batch.kinds & COMPOSITES or not batch.leaves:
            self.refuse("batch", "columns of rows", batch)
        for path, leaf in zip(leaf_paths(batch, "batch"), batch.leaves, strict=True):
            if (
                not isinstance(leaf, TensorType)
                or leaf.shape[:1] != (None,)
                or None in leaf.shape[1:]
            ):
                self.refuse(path, "any number of rows of one shape, such as float32[?,3]", leaf)
        fields = batch.elements if isinstance(batch, StructType) else ()
        ids = [n for n, t in fields if n and isinstance(t, TensorType) and len(t.shape) == 1]
        if mechanism.column not in (None, *ids):
            self.refuse("unit", f"one of the columns {listed(ids)}", quoted(mechanism.column or ""))
        for name, column in fields:
            if name and name == mechanism.column:
                require_exact_ids(name, column)
        return transform_type(
            batch,
            lambda t: (
                TensorType("int32", t.shape) if isinstance(t, TensorType) and t.dtype == TEXT else t
            ),
        )

    def meaning(self, world: World, argument: Any) -> Any:
        batches, secret, clip, zero, contribution, update = argument
        types: Any = world.intrinsic.declared.parameter
        batch, carry, value = types[0].element, types[3], types[4].result

        def contribute(own: Leaves, rows: Leaves, entropy: Any) -> Leaves:
            given = nest(carry, own), nest(batch, rows), entropy
            return leaves_of(world.apply(contribution, given))

        def updated(own: Leaves, total: Leaves) -> Leaves:
            return leaves_of(world.apply(update, (nest(carry, own), nest(value, total))))

        [mechanism] = world.intrinsic.options
        units = Units(batches, batch, mechanism)
        steps = draws(secret, mechanism, len(units), norms.size(value))
        last = unit_by_unit(
            units, steps, mechanism, clip, value, leaves_of(zero), contribute, updated
        )
        return nest(carry, last)


def total_type(value: Type) -> Type:
    return transform_type(
        value,
        lambda t: (
            TensorType(norms.result_dtype(t.dtype), t.shape) if isinstance(t, TensorType) else t
        ),
    )


def noised(sums: Leaves, words: Any, stddev: Any, value: Type) -> Leaves:
    """The float64 `sums` with their noise, in the dtypes of `total_type(value)`."""
    flat = StructType(value.leaves)
    noise = totals.flat(norms.unravel(stddev * gaussian.standard_normal(*words), flat), flat)
    dtypes = [leaf.dtype for leaf in total_type(value).leaves]  # type: ignore[attr-defined]
    return [(x + z).astype(dtype) for x, z, dtype in zip(sums, noise, dtypes, strict=True)]


def unit_by_unit(
    units: Units,
    steps: Iterable[Any],
    mechanism: OverUnits,
    clip: Any,
    value: Type,
    carry: Leaves,
    contribute: Callable[[Leaves, Leaves, Any], Leaves],
    update: Callable[[Leaves, Leaves], Leaves],
) -> Leaves:
    """The operator in plain NumPy, with one call for each unit."""
    with jax.enable_x64(True):
        limit = float(gaussian.usable_clip(clip))

    def clipped(leaves: Leaves) -> Leaves:
        wide = [np.asarray(x, np.float64) for x in leaves]
        with np.errstate(all="ignore"):
            norm = np.sqrt(sum(np.sum(x * x) for x in wide))
        return [x * (limit / max(norm, limit)) if np.isfinite(norm) else 0 for x in wide]

    for draw in steps:
        found = map(
            contribute, [carry] * len(draw.units), map(units.batch, draw.units), draw.entropy
        )
        sums = totals.exact_sums(total_type(value), map(clipped, found))
        with jax.enable_x64(True):
            total = noised(sums, draw.noise, limit * mechanism.noise_multiplier, value)
        carry = update(carry, [*map(np.asarray, total)])
    return carry


PRIVATE_REDUCE = _PrivateReduce("sequence_private_reduce")
