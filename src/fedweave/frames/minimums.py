"""Minimum counts, as DataSHIELD has them: no subset or cell of a table is of a few units.

They stop accidents. They do not stop an analyst who subtracts one answer from another.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedweave.data import ClientData
from fedweave.frames.cells import Cells, is_missing
from fedweave.frames.fields import Codes, FollowUp, Matrix, Spellings
from fedweave.frames.frame import Census, Derived, Frame
from fedweave.frames.labels import Labelled
from fedweave.frames.syntax import shown
from fedweave.names import quoted
from fedweave.types import Array

ROWS_PER_PARAMETER = 3


@dataclass(frozen=True)
class Minimum:
    """`units` has a number for each row's unit, such as its patient. `noun` names them."""

    least: int
    units: Array
    noun: str

    def __str__(self) -> str:
        return f"fewer than {self.least} {self.noun}"

    def of(self, rows: Array) -> "Minimum":
        return Minimum(self.least, self.units[rows], self.noun)

    def is_few(self, rows: Array) -> bool:
        """Whether the rows of this mask are of some units, but too few."""
        units = self.units[rows]
        return all(0 < len(np.unique(some)) < self.least for some in (units[:1000], units))

    def small_cells(self, *codes: Array) -> Array:
        """The rows that share their codes with too few units."""
        cells = np.zeros(len(self.units), np.int64)
        for each in codes:
            distinct, places = np.unique(each, return_inverse=True)
            cells = np.unique(cells * len(distinct) + places, return_inverse=True)[1]
        span = int(self.units.max(initial=0)) + 1
        return np.bincount(np.unique(cells * span + self.units) // span)[cells] < self.least

    def singles_out(self, values: Array, groups: Array) -> bool:
        """Whether in some group few units have a value, or few differ from the usual one."""
        for group in np.unique(groups):
            own = (groups == group) & ~np.isnan(values)
            usual = np.median(values[own]) if own.any() else 0
            if any(map(self.is_few, [own, own & (values != usual), own & (values != 0)])):
                return True
        return False


def withheld_variables(census: Census, rows: ClientData, minimum: Minimum) -> frozenset[str]:
    """Those that a description would show a small cell of. What it needs, it groups by."""
    cells = census.selection.cells(rows)
    _, kept = census.selection.masks(cells)
    groups = [cells.labels(each).codes[kept] for each in census.selection.needed]
    own, [group, *_] = minimum.of(kept), [*groups, np.zeros(kept.sum())]

    def is_small(found: Array | Labelled) -> bool:
        if not isinstance(found, Labelled):
            return own.singles_out(found[kept].astype(float), group)
        return bool((own.small_cells(group, found.codes[kept]) & ~is_missing(found)[kept]).any())

    others = {*census.variables} - {census.selection.where, *census.selection.needed}
    return frozenset(each for each in others if is_small(cells.value(each)))


def breaches(table: Derived, cells: Cells, derived: ClientData, minimum: Minimum) -> Iterator[str]:
    """Why `derived`, which `table` made of these cells, may not be used. Times are judged apart."""
    _, kept = table.selection.masks(cells)
    if minimum.is_few(kept):
        yield f"{minimum} are selected"
    if isinstance(table, Census):
        for expression, rows in table.subsets(cells):
            if minimum.is_few(rows):
                yield f"{quoted(expression)} singles out {minimum}"
        return
    own, group = minimum.of(kept), _groups(table, derived)
    for name, field in table.fields.items():
        variables = field.variables if isinstance(field, Matrix) else [field]
        for each in variables:
            if isinstance(each, Codes) or (isinstance(each, Spellings) and not each.is_of_times):
                found = cells.labels(each.expression)
                if (own.small_cells(group, found.codes[kept]) & ~is_missing(found)[kept]).any():
                    yield f"a cell of {quoted(shown(each.expression))} has {minimum}"
        if isinstance(field, Matrix):
            for values, factors in zip(derived.column(name).T, field.columns, strict=True):
                if factors and own.singles_out(values, group):
                    yield f"{quoted(field.name_of(factors))} singles out {minimum}"
            has_baseline = any(isinstance(each, FollowUp) for each in table.fields.values())
            parameters = len(field.columns) - has_baseline
            if name == "x" and 0 < len(group) < ROWS_PER_PARAMETER * parameters:
                yield f"the model has fewer than {ROWS_PER_PARAMETER} rows for each parameter"


def has_small_times(table: Derived, cells: Cells, derived: ClientData, minimum: Minimum) -> bool:
    """Whether few units have an event, enter or leave at some time that the coordinator learns."""
    if isinstance(table, Census):
        return False
    own, group = minimum.of(kept := table.selection.masks(cells)[1]), _groups(table, derived)
    for name, field in table.fields.items():
        if isinstance(field, Spellings) and field.is_of_times:
            happened = cells.numbers(field.only)[kept] == 1
            times = cells.labels(field.expression).codes[kept][happened]
            if own.of(happened).small_cells(times).any():
                return True
        if isinstance(field, FollowUp) and field.times is not None:
            entry, exit_, event, *_ = derived.column(name).T
            if (own.small_cells(group, exit_, event) | own.small_cells(group, entry)).any():
                return True
    return False


def _groups(table: Frame, derived: ClientData) -> Array:
    """Queries cross every other field with this one."""
    is_grouped = isinstance(table.fields.get("group"), Codes)
    return derived.column("group") if is_grouped else np.zeros(derived.sizes.sum(), int)
