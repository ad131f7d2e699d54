"""The operator over units, compiled. The host samples and gathers rows, and XLA does the rest.

A contribution is given one unit at a time, with zeros for padding, so it sees no other unit's rows.
What is compiled never depends on the data, so neither does an error in compiling it.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedweave.backends.shards.blocks import footprint
from fedweave.backends.shards.factors import Factored
from fedweave.backends.shards.xla_routines import Stage, Staged
from fedweave.ir.private.gaussian import usable_clip
from fedweave.ir.private.unit_reduce import noised, unit_by_unit
from fedweave.ir.private.units import Draw, Units, draws
from fedweave.kernels.base import Padded
from fedweave.kernels.jax import norms
from fedweave.kernels.jax.masking.padding import Unmaskable
from fedweave.passes.routines import Routine, Step, UnitLoop
from fedweave.types import Array, Leaves, StructType

_BLOCK_BYTES, _MOST_UNITS = 1 << 20, 4096  # of the rows in one call
# The most units in a group, the bytes of their factors, and those of all that units side by side
# make. They fit a CPU's inner and outer caches, or a small part of an accelerator's memory.
_CPU, _ACCELERATOR = (64, 1 << 20, 1 << 24), (256, 1 << 31, 1 << 31)


class UnitRunner:
    """Runs one `UnitLoop` step. `run` runs a routine at exact shapes."""

    def __init__(self, step: Step, run: Callable[[Routine, Leaves], Leaves]) -> None:
        assert isinstance(step.op, UnitLoop)
        self._op, self._run, self._carried = step.op, run, len(step.outputs)
        self._batch = step.inputs[0].type.children[0]
        self._value = StructType(var.type for var in step.op.contribution.outputs)
        self._zeros, self._noised = Staged(self._start), Staged(self._finish)
        self._added = {
            masked: Staged(functools.partial(self._add, masked), consumes=True)
            for masked in (False, True)
        }
        self._maskable = True

    def __call__(self, inputs: Leaves) -> Leaves:
        op, (batches, secret, clip, *rest) = self._op, inputs
        carry: Leaves = rest[: self._carried]
        captured = rest[self._carried :]
        units = Units(batches, self._batch, op.mechanism)
        steps = draws(secret, op.mechanism, len(units), norms.size(self._value))

        def update(carry: Leaves, total: Leaves) -> Leaves:
            return self._run(op.update, [*carry, *total, *captured])

        def contribute(carry: Leaves, rows: Leaves, entropy: Any) -> Leaves:
            return self._run(op.contribution, [*carry, *rows, entropy, *captured])

        if not op.is_plain:
            return unit_by_unit(
                units, steps, op.mechanism, clip, self._value, carry, contribute, update
            )
        for draw in steps:
            jax.block_until_ready(carry)  # so the host draws one step ahead, and no further
            sums = self._sums(units, draw, (clip, carry, captured))
            carry = update(carry, self._noised(sums, draw.noise, clip))
        return carry

    def _sums(self, units: Units, draw: Draw, shared: Any) -> Leaves:
        """Units are padded to one of a few widths or, where that cannot be, compiled for each."""
        most, masked = self._op.mechanism.max_rows, self._maskable
        narrower = [most // 8**k for k in range(5, 0, -1) if most // 8**k >= 4]
        widths = [*narrower, most] if masked else range(1, most + 1)
        sums, place = self._zeros(), np.searchsorted(widths, units.sizes[draw.units])
        try:
            for number, width in enumerate(widths):
                own = place == number
                for block in _blocks(units, draw.units[own], draw.entropy[own], width):
                    sums = self._added[masked and width > 1](sums, shared, *block)
        except Unmaskable:
            if not masked:
                raise
            self._maskable = False
            return self._sums(units, draw, shared)
        return sums

    def _start(self, stage: Stage) -> Leaves:
        return [jnp.zeros(leaf.shape, jnp.float64) for leaf in self._value.leaves]  # type: ignore[attr-defined]

    def _finish(self, stage: Stage, sums: Leaves, words: Any, clip: Any) -> Leaves:
        stddev = usable_clip(clip) * self._op.mechanism.noise_multiplier
        return noised(sums, words, stddev, self._value)

    def _add(
        self, masked: bool, stage: Stage, sums: Leaves, shared: Any, count: Any, block: Any
    ) -> Leaves:
        clip, carry, captured = shared

        def contribution(unit: Leaves) -> Leaves:
            size, entropy, *columns = unit
            rows = [Padded(column, size) for column in columns] if masked else columns
            return stage.run(self._op.contribution, [*carry, *rows, entropy, *captured])

        def add(number: Any, state: Leaves) -> Leaves:
            """The factors are stored, so that XLA cannot clip one rounding and add another."""
            first = number * group

            def store(k: Any, stored: Leaves) -> Leaves:
                some = [lax.dynamic_slice_in_dim(x, first + k * lanes, lanes) for x in block]
                found = jax.vmap(factored)(some) if lanes > 1 else factored([x[0] for x in some])
                return [
                    lax.dynamic_update_index_in_dim(old, new, k * lanes, 0)
                    for old, new in zip(stored, found, strict=True)
                ]

            turns = -(-jnp.minimum(count - first, group) // lanes)
            stored = stage.loop(0, turns, store, state[len(sums) :])
            more = factored.clipped_sum(stored, first + jnp.arange(group) < count, limit)
            return [*map(jnp.add, state, more), *stored]

        factored, limit = Factored(contribution, [x[0] for x in block]), usable_clip(clip)
        group, lanes = _layout(factored, block, 4 * norms.size(self._value))
        empty = [jnp.zeros((group, x.size), x.dtype) for x in factored.factors]
        return stage.loop(0, -(-count // group), add, [*sums, *empty])[: len(sums)]


def _layout(factored: Factored, block: Leaves, whole: int) -> tuple[int, int]:
    """How many units are added to the sums at once, and how many are computed side by side.

    Both are powers of two. Each addition passes over the sums, so a group may take as many bytes
    as one `whole` contribution, however large that is.
    """
    most, stored, room = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
    each = 1 + sum(x.size * x.dtype.itemsize for x in factored.factors)
    group = _power_within(min(max(stored, whole) // each, len(block[0]), most))
    if (lanes := _power_within(min(room // footprint(factored.jaxpr), group))) > 1:
        try:
            jax.eval_shape(jax.vmap(factored), block)
        except NotImplementedError:  # A loaded kernel has no rule for vmap.
            return group, 1
    return group, lanes


def _power_within(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def _blocks(units: Units, chosen: Array, entropy: Array, width: int) -> Iterator[tuple[Any, Any]]:
    """For each call, its number of units, and their sizes, entropy and columns. There is one."""
    each = width * sum(math.prod(x.shape[1:]) * x.itemsize for x in units.columns)
    slots = _power_within(min(_BLOCK_BYTES // max(each, 1), _MOST_UNITS))
    for first in range(0, max(len(chosen), 1), slots):
        some = chosen[first : first + slots]
        sizes, words = np.ones(slots, np.int32), np.zeros((slots, 2), np.uint32)
        sizes[: len(some)], words[: len(some)] = units.sizes[some], entropy[first : first + slots]
        slot, within = np.nonzero(np.arange(width) < units.sizes[some][:, None])
        rows, columns = units.order[units.starts[some][slot] + within], []
        for column in units.columns:
            columns.append(np.zeros((slots, width, *column.shape[1:]), column.dtype))
            columns[-1][slot, within] = column[rows]
        yield np.int32(len(some)), [sizes, words, *columns]
