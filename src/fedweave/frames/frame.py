"""The two tables that a client derives: a census of its rows, and a frame of the usable ones."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from fedweave.data import ClientData
from fedweave.data.store import Store, row_bytes
from fedweave.frames.cells import NOTHING_CONCEALED, Cells, ColumnKind, Concealment, is_missing
from fedweave.frames.fields import Description, Field
from fedweave.frames.labels import Labelled
from fedweave.frames.syntax import backticked, labels_in
from fedweave.types import Array, Type, to_type

SMALLEST = 1e-18  # of the largest value of a variable, if its squares are to go in a secure sum

_MOST = 2000  # expressions or fields
_MOST_ROW_BYTES = 1 << 14
_PIECE_BYTES = 1 << 20  # so that a piece is transposed within the cache

Expressions = Annotated[tuple[str, ...], msgspec.Meta(max_length=_MOST)]


class RowSelection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The rows that count: those where `where` is true, and each of `needed` has a value."""

    columns: dict[str, ColumnKind]  # all that is read
    where: str | None
    needed: Expressions

    @property
    def read(self) -> list[str]:
        """The table's own columns among them, which the `site` is not."""
        return [name for name, kind in self.columns.items() if kind != "site"]

    def cells(self, rows: ClientData, concealment: Concealment = NOTHING_CONCEALED) -> Cells:
        return Cells(rows.select(sorted({*rows.client_ids})), self.columns, concealment)

    def masks(self, cells: Cells) -> tuple[Array, Array]:
        """The rows that `where` does not rule out, and those of them that count."""
        truths = cells.truths(self.where) if self.where else np.ones(len(cells.owners))
        kept = truths == 1
        for expression in self.needed:
            kept &= ~is_missing(cells.value(expression))
        return truths != 0, kept


class Frame(Description, frozen=True, tag="frame"):
    """The selected rows, with `fields` for columns."""

    selection: RowSelection
    fields: Annotated[dict[str, Field], msgspec.Meta(min_length=1, max_length=_MOST)]

    def __post_init__(self) -> None:
        if row_bytes(self.batch_type) > _MOST_ROW_BYTES:
            raise ValueError(f"A frame's row has at most {_MOST_ROW_BYTES:,} bytes")

    @property
    def batch_type(self) -> Type:
        return to_type({name: field.type for name, field in sorted(self.fields.items())})

    @property
    def expressions(self) -> set[str]:
        return {each for field in self.fields.values() for each in field.expressions}

    def apply(self, rows: ClientData, concealment: Concealment = NOTHING_CONCEALED) -> ClientData:
        cells = self.selection.cells(rows, concealment)
        _, mask = self.selection.masks(cells)
        kept, count = slice(None) if mask.all() else mask, int(mask.sum())
        readers = [field.read(cells, kept) for _, field in sorted(self.fields.items())]
        step = max(_PIECE_BYTES // max(row_bytes(self.batch_type), 1), 1024)
        spans = (slice(start, min(start + step, count)) for start in range(0, count, step))
        pieces = ([read(span) for read in readers] for span in spans)
        sizes = np.bincount(cells.owners[kept], minlength=len(cells.rows))
        return _stored(cells, self.batch_type, sizes, pieces)


class CensusCounts(NamedTuple):
    """Numbers of rows. Each array has an entry for each expression of its kind."""

    kept: int
    incomplete: int  # not ruled out by `where`, but left out for a missing value
    undefined: Array  # where a variable is infinite, or is no number though its columns are
    faint: Array  # 1 if a variable is neither all zeros nor ever as large as `SMALLEST`
    sizeable: Array  # 1 if it is ever that large
    holding: Array  # among those kept, where a condition is true
    mentioned: Array  # 1 if any row at all has a label that an expression mentions


class Census(Description, frozen=True, tag="census"):
    """One row for each client, with its `CensusCounts` laid end to end."""

    selection: RowSelection
    variables: Expressions
    conditions: Expressions

    @property
    def mentions(self) -> list[tuple[str, str]]:
        """Each column of text that is compared with a label, and that label."""
        sources = filter(None, [self.selection.where, *self.variables])
        found = dict.fromkeys(pair for source in sources for pair in labels_in(source))
        return [pair for pair in found if self.selection.columns.get(pair[0], "number") != "number"]

    @property
    def batch_type(self) -> Type:
        return to_type({"counts": f"int64[?,{self._width}]"})

    def apply(self, rows: ClientData, concealment: Concealment = NOTHING_CONCEALED) -> ClientData:
        cells = self.selection.cells(rows, concealment)
        counts = np.stack([*self._counts(cells)], axis=1)
        counts = np.pad(counts, [(0, 0), (0, self._width - counts.shape[1])])
        return _stored(cells, self.batch_type, np.ones(len(counts), int), [[counts]])

    def unpacked(self, totals: Array) -> CensusCounts:
        kept, incomplete = totals[:2].tolist()
        each, holding, mentioned, _ = np.split(totals[2:], np.cumsum(self._lengths))
        undefined, faint, sizeable = each.reshape(-1, 3).T
        return CensusCounts(kept, incomplete, undefined, faint, sizeable, holding, mentioned)

    def subsets(self, cells: Cells) -> Iterator[tuple[str, Array]]:
        """The rows that are counted for their values, with the expression that picks them."""
        candidates, kept = self.selection.masks(cells)
        for each in self.variables:
            yield each, _undefined(cells, each, cells.value(each), candidates, kept)
        yield from ((each, kept & (cells.numbers(each) == 1)) for each in self.conditions)

    @property
    def _lengths(self) -> list[int]:
        return [3 * len(self.variables), len(self.conditions), len(self.mentions)]

    @property
    def _width(self) -> int:
        """With zeros up to a power of two, so that most analyses share one compiled program."""
        return max(64, 1 << (1 + sum(self._lengths)).bit_length())

    def _counts(self, cells: Cells) -> Iterator[Array]:
        starts = np.cumsum(cells.rows.sizes) - cells.rows.sizes

        def count(mask: Array) -> Array:
            if mask.all() or not mask.any():  # as is usual, and far quicker
                return cells.rows.sizes * int(mask.any())
            return np.diff(np.searchsorted(np.flatnonzero(mask), [*starts, len(mask)]))

        def any_(mask: Array) -> Array:
            return np.minimum(count(mask), 1)

        candidates, kept = self.selection.masks(cells)
        yield from (count(kept), count(candidates & ~kept))
        for expression in self.variables:
            found = cells.value(expression)
            sizes = np.zeros(len(kept)) if isinstance(found, Labelled) else np.abs(found)
            undefined = _undefined(cells, expression, found, candidates, kept)
            sizeable = any_(kept & (sizes >= SMALLEST))
            yield from (count(undefined), any_(kept & (sizes > 0)) - sizeable, sizeable)
        for expression in self.conditions:
            yield count(kept & (cells.numbers(expression) == 1))
        for name, label in self.mentions:
            rows = cells.labels(backticked(name)).places([label]) == 0
            yield any_(rows) * (not cells.concealment.is_few(rows))


Derived = Frame | Census


def _undefined(
    cells: Cells, expression: str, found: Array | Labelled, candidates: Array, kept: Array
) -> Array:
    undefined = kept & (not isinstance(found, Labelled) and np.isinf(found))
    if (absent := is_missing(found)).any():
        undefined |= absent & candidates & ~cells.lacks_input(expression)
    return undefined


def _stored(
    cells: Cells, batch_type: Type, sizes: Array, pieces: Iterable[Sequence[Array]]
) -> ClientData:
    ids = np.array(cells.rows.client_ids, object)
    return ClientData(Store.filled(batch_type, ids, sizes, pieces))
