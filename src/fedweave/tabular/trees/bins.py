"""Chooses where the bins of each column of numbers meet, from summed counts alone.

A float's bits, read as an integer, sort as the float does. The server cuts that whole range into
cells, the clients count their values in each, and the fullest cells are cut again. No mean or range
is needed, so neither an outlier nor the rounding of a sum can move an edge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns
from fedweave.tabular.trees.forest import taken
from fedweave.tabular.trees.sums import summed, zeros
from fedweave.types import Array

MOST_BINS = 255  # of one column, beside that of its missing values
MOST_PASSES = 7
BATCH = 4096

_CUTS = 2**12 - 1  # of one column in one pass, so that a search takes twelve steps
_MOST_OPENED = 256  # cells of one column in one pass
_MAGNITUDE = 2**63 - 1  # a float's bits without its sign
_INFINITY = int(np.float64(np.inf).view(np.int64))


class _Cell(NamedTuple):
    """So many values have a key from `low` up to, but without, `high`."""

    low: int
    high: int
    rows: int


def counter(batch_type: fw.Type, secure: bool) -> fw.Computation:
    """`(cuts, cohort) -> counts`: of each column of `values`, how many lie just below each cut."""
    chosen = Columns(batch_type, "values")
    starts = _CUTS * np.arange(chosen.width, dtype=np.int32)

    def counted(batch: Batch, cuts: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(chosen.matrix(batch), jnp.int64)
        keys = jnp.where(bits < 0, -(bits & _MAGNITUDE), bits)

        def halve(_: jax.Array, search: Any) -> Any:
            place, step = search
            is_past = keys >= taken(cuts.ravel(), place + step - 1)
            return jnp.where(is_past, place + step, place), step // 2

        first = jnp.broadcast_to(starts, keys.shape), jnp.int32(_CUTS // 2 + 1)
        place, _ = lax.fori_loop(0, _CUTS.bit_length(), halve, first)
        is_counted = (jnp.abs(keys) < _INFINITY) & (place < starts + _CUTS)
        counts = jnp.zeros(cuts.size, jnp.int64).at[place].add(is_counted.astype(jnp.int64))
        return counts.reshape(cuts.shape)

    each_cut = fw.TensorType("int64", (chosen.width, _CUTS))

    @fw.federated_computation(fw.at_server(each_cut), fw.at_clients(fw.SequenceType(batch_type)))
    def count_values(cuts: fw.Value, cohort: fw.Value) -> fw.Value:
        counts = chosen.fold(
            cohort, counted, zeros(each_cut), jnp.add, fw.federated_broadcast(cuts)
        )
        return summed(counts, secure)

    return count_values


def quantile_edges(count: Callable[[Array], Array], wanted: Array) -> list[Array]:
    """For each column. `count` calls a `counter`, with no cut in one that is not `wanted`."""
    cells = [[_Cell(-_INFINITY, _INFINITY, 2)] if is_wanted else [] for is_wanted in wanted]
    for _ in range(MOST_PASSES):
        if not any(opened := [*map(_worth_opening, cells)]):
            break
        cuts = np.stack([*map(_cuts, opened)])
        cells = [*map(_replaced, cells, opened, cuts, np.asarray(count(cuts)))]
    return [*map(_edges, cells)]


def even_edges(low: float, high: float) -> Array:
    """Where only a range is known."""
    shares = np.arange(1, MOST_BINS) / MOST_BINS
    return np.unique(low * (1 - shares) + high * shares)


def _worth_opening(cells: list[_Cell]) -> list[_Cell]:
    """Those that may hold two values. With cells enough, only those that would crowd a bin."""
    rows = np.array([cell.rows for cell in cells], np.int64)
    most = max(_weights(rows).sum() // MOST_BINS // 2, 1) if len(cells) > MOST_BINS else 1
    full = [cell for cell in cells if cell.rows > most and cell.high - cell.low > 1]
    return sorted(sorted(full, key=lambda cell: -cell.rows)[:_MOST_OPENED])


def _cuts(opened: list[_Cell]) -> Array:
    """Half of them are shared evenly among the cells, and half by their rows."""
    cuts, rows = set[int](), sum(cell.rows for cell in opened)
    for low, high, own in opened:
        pieces = _CUTS // 2 // len(opened) + _CUTS // 2 * own // rows - 1
        cuts.update(low + (high - low) * k // pieces for k in range(pieces + 1))
    return np.array(sorted(cuts) + [_MAGNITUDE] * (_CUTS - len(cuts)), np.int64)


def _replaced(cells: list[_Cell], opened: list[_Cell], cuts: Array, counts: Array) -> list[_Cell]:
    """With the pieces that hold a value in place of each cell that was opened."""
    pieces = [
        _Cell(int(cuts[k]), int(cuts[k + 1]), int(counts[k + 1]))
        for start, stop in np.searchsorted(cuts, np.array([cell[:2] for cell in opened], np.int64))
        for k in start + np.flatnonzero(counts[start + 1 : stop + 1])
    ]
    return sorted({*cells}.difference(opened).union(pieces))


def _edges(cells: list[_Cell]) -> Array:
    """Halfway between the cells that end one bin and begin the next."""
    low, high, rows = np.array(cells, np.int64).reshape(-1, 3).T
    ends = np.flatnonzero(np.diff(_bins(rows)))
    below, above = _number(high[ends] - 1), _number(low[ends + 1])
    return np.clip(below / 2 + above / 2, _number(high[ends]), above)


def _bins(rows: Array) -> Array:
    """Each cell's bin. The bins get about equal weights."""
    if len(rows) <= MOST_BINS:
        return np.arange(len(rows))
    weights = _weights(rows)
    return np.asarray((2 * weights.cumsum() - weights) * MOST_BINS // (2 * weights.sum()))


def _weights(rows: Array) -> Array:
    """A common value weighs two bins at most: it stands alone, and leaves the rest theirs."""
    while rows.max() > (most := -(-2 * rows.sum() // MOST_BINS)):
        rows = np.minimum(rows, most)
    return rows


def _number(keys: Array) -> Array:
    return np.copysign(np.abs(keys).view(np.float64), keys)
