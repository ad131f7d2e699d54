"""What a client does to its own table. A simulated client and a real site both run this code."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from fedweave.data import ClientData, Schema
from fedweave.data.splits import held_out, held_out_by_hash
from fedweave.errors import FedweaveValueError
from fedweave.ir.private.units import has_id
from fedweave.names import quoted
from fedweave.tabular.columns import has_target, usable_columns, with_target
from fedweave.tabular.features import Features, Rows, as_labels, present
from fedweave.types import TEXT, Array

# The views of a table. A manifest names the survey's two, so these spellings are fixed.
WITH_TARGET, INPUTS, NUMBERS, LABELS = "with target", "inputs", "numbers", "labels of "


class TableRecipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """It is part of the manifest that a site's operator approves."""

    schema: Schema | None  # None for a published format
    target: str | None
    labels: tuple[str, ...]  # if any, rows with another target are left out
    group: str | None
    test: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None  # None if whole clients are held out
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    columns: list[str]
    features: Features | None  # None if the columns are used as they are
    unit: str | None = None  # the column of DP's unit, which stays beside the inputs, as text
    hashed: bool = False  # whether a row's side of the split depends on that row alone
    binned: bool = False  # whether the survey also counts the numbers in narrow ranges

    @property
    def surveyed(self) -> list[str]:
        return [name for name in self.columns if name != self.group]

    @property
    def unfitted(self) -> "TableRecipe":
        """What a run's survey and its training have in common."""
        return msgspec.structs.replace(self, features=None, binned=False)

    def view(self, name: str, rows: ClientData) -> ClientData:
        if name == WITH_TARGET:
            return rows if self.target is None else with_target(rows, self.target, self.labels)
        if name == INPUTS:
            return self._inputs(rows)
        if name == NUMBERS:
            return _numbers(rows, self.surveyed)
        if name.startswith(LABELS) and (column := name.removeprefix(LABELS)) in self.columns:
            return rows.map(lambda batch: {"labels": as_labels(batch[column].ravel())})
        raise FedweaveValueError(f"A table has no data {quoted(name)}.")

    def split(self, rows: ClientData, whole_federation: bool) -> tuple[ClientData, ClientData]:
        """The rows to train on and to test on. If whole clients are held out, both are all of them.

        A small client may hold out no row, but the `whole_federation` must hold out one.
        """
        if self.test is None:
            return rows, rows
        held = self._held_out(rows, self.test, whole_federation)
        return rows.take(~held), rows.take(held)

    def sides(self, rows: ClientData) -> tuple[Array, Array]:
        """Masks of one site's rows: those with a target that `split` puts on each side."""
        usable = np.ones(rows.sizes.sum(), bool)
        usable = usable if self.target is None else has_target(rows, self.target, self.labels)
        if self.test is None:
            return usable, usable
        held = np.zeros(len(usable), bool)
        held[usable] = self._held_out(self.view(WITH_TARGET, rows), self.test, False)
        return usable & ~held, held

    def _held_out(self, rows: ClientData, test: float, whole_federation: bool) -> Array:
        if self.hashed:
            return self._held_out_by_hash(rows, test)
        groups = _groups(rows, self.group) if self.group else None
        return held_out(rows, test, groups, self.seed, at_least_one=whole_federation)

    def _held_out_by_hash(self, rows: ClientData, test: float) -> Array:
        """A row that names no unit may be that of one who trains, so it is never scored."""
        if (column := self.unit or self.group) is None:
            return held_out_by_hash(rows, self.columns, test, self.seed)
        ids, together = rows.column(column), held_out_by_hash(rows, [column], test, self.seed)
        alone = False if self.unit else held_out_by_hash(rows, self.columns, test, self.seed)
        named = unit_ids(ids) != "" if self.unit else present(ids.ravel())
        return np.where(named, together, alone)

    def _inputs(self, rows: ClientData) -> ClientData:
        numeric = [name for name, type_ in usable_columns(rows).items() if type_.dtype != TEXT]

        def inputs(batch: Rows) -> dict[str, Array]:
            own = self.features.encode(batch) if self.features else {n: batch[n] for n in numeric}
            return own | ({self.unit: unit_ids(batch[self.unit])} if self.unit else {})

        if self.features and self.unit in ("x", "y"):
            raise FedweaveValueError(
                f"The unit's column cannot be called {self.unit!r}, as a model's own is. Rename it."
            )
        return rows.map(inputs, self.features.dtypes if self.features else None)


def unit_ids(column: Array) -> Array:
    """As text, with "" where the private operators would find no id."""
    return np.where(has_id(ids := column.ravel()), as_labels(ids), "")


def _groups(rows: ClientData, column: str) -> Array:
    """A row that names no group is one by itself."""
    names = as_labels(rows.column(column).ravel())
    numbers = {name: k for k, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] if name else -1 - row for row, name in enumerate(names)], int)


def _numbers(rows: ClientData, names: Sequence[str]) -> ClientData:
    """All the columns side by side, so that a wide table compiles as quickly as a narrow one."""
    types: dict[str, Any] = usable_columns(rows)

    def measured(batch: Rows) -> dict[str, Array]:
        parts = [_measure(batch[name], math.prod(types[name].shape[1:])) for name in names]
        broken = [(np.abs(part - np.rint(part)) > 0).any(1) for part in parts]
        return {"values": np.hstack(parts), "broken": np.stack(broken, 1)}

    return rows.map(measured, {"values": "float64"})


def _measure(values: Array, width: int) -> Array:
    if values.dtype == object:
        values = np.array([len(text.encode(errors="replace")) or np.nan for text in values])
    numbers = values.reshape(len(values), width).astype(np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)
