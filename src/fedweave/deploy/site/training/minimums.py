"""A table's views at a site, under the minimum counts of a survey and of standard training."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import TEST, TRAIN, Manifest
from fedweave.deploy.protocol.messages import WITHHELD, Violation
from fedweave.deploy.site.training.programs import Rebuilt
from fedweave.errors import FedweaveValueError
from fedweave.frames.labels import Labelled
from fedweave.frames.minimums import ROWS_PER_PARAMETER, Minimum
from fedweave.names import listed
from fedweave.tabular.columns import usable_columns
from fedweave.tabular.features import Classes, as_labels, present
from fedweave.tabular.recipe import INPUTS, LABELS, WITH_TARGET, TableRecipe
from fedweave.tabular.targets import MOST_INFERRED_CLASSES
from fedweave.types import Array


class Views(NamedTuple):
    """By source. `withheld` names the columns of which the survey sees less than there is."""

    data: dict[str, ClientData]
    withheld: frozenset[str]
    needs_operator: bool


def views_of(
    manifest: Manifest,
    wanted: Collection[str],
    rows: ClientData,
    minimum: Minimum | None,
    step: Rebuilt | None,
) -> Views:
    """Any survey is held to the `minimum`, and so is any training on fitted features."""
    table = manifest.table
    assert table is not None
    if unknown := {INPUTS, WITH_TARGET}.intersection(wanted):
        raise FedweaveValueError(f"A table has no data {listed(unknown)}.")
    train, test = table.sides(rows)
    surveyed = [name for name in wanted if name not in (TRAIN, TEST)]
    data, withheld = _surveyed(table, surveyed, rows.take(train), minimum and minimum.of(train))
    needs_operator = bool(minimum and step and step.has_trees)
    if minimum and table.features:  # Approved as standard, it may come again with no description.
        if isinstance(target := table.features.target, Classes):  # A withheld class is not learned.
            train = train & (target.encode(rows.column(target.column)) >= 0)
        test = test & (not minimum.is_few(test))
        if TRAIN in wanted:
            _require_enough(manifest, minimum.of(train))
            needs_operator |= train.sum() < ROWS_PER_PARAMETER * ((step and step.parameters) or 0)
    for name, side in {TRAIN: train, TEST: test}.items():
        if name in wanted:
            data[name] = table.view(INPUTS, rows if side.all() else rows.take(side))
    return Views({name: data[name] for name in wanted}, withheld, bool(needs_operator))


def _require_enough(manifest: Manifest, minimum: Minimum) -> None:
    """A shuffle is the coordinator's, so a round may see just the units with the most rows."""
    if minimum.is_few(np.ones(len(minimum.units), bool)):
        raise Violation(f"{WITHHELD}it would train on {minimum}.")
    sizes = np.sort(np.unique(minimum.units, return_counts=True)[1])
    for each in manifest.sources[TRAIN].batchings:
        if each.size < minimum.least:
            raise Violation(f"{WITHHELD}a batch has {minimum}. Raise training.batch_size.")
        if each.steps is not None and each.steps * each.size <= sizes[1 - minimum.least :].sum():
            raise Violation(f"{WITHHELD}a round may see {minimum}. Raise training.steps.")


def _surveyed(
    table: TableRecipe, views: list[str], rows: ClientData, minimum: Minimum | None
) -> tuple[dict[str, ClientData], frozenset[str]]:
    """Rare labels count as missing. If even together they are few, their rows are left out.

    Otherwise the count of missing values, or the rows less the other labels, would be theirs.
    """
    if minimum is None or not views:
        return {name: table.view(name, rows) for name in views}, frozenset()
    kept = np.ones(len(minimum.units), bool)
    if minimum.is_few(kept):
        raise Violation(f"{WITHHELD}it would survey {minimum}.")
    types = usable_columns(rows)
    columns = {name: rows.column(name).copy() for name in table.surveyed}
    flat = {name: values for name, values in columns.items() if values.size == len(values)}
    labelled = [n for n, x in flat.items() if x.dtype == object or LABELS + n in views]
    codes = {name: Labelled.of_text(as_labels(flat[name].ravel())).codes for name in labelled}
    withheld = set[str]()

    def rare_in(name: str) -> Array:
        rare = np.zeros(len(kept), bool)
        rare[kept] = minimum.of(kept).small_cells(codes[name][kept])
        return rare & present(flat[name].ravel())

    while (name := next((n for n in labelled if minimum.is_few(rare_in(n))), None)) is not None:
        kept &= ~rare_in(name)
        withheld.add(name)
    hidden = {name: rare_in(name) for name in labelled}
    blank = {name: rare for name, rare in hidden.items() if not _is_quantity(flat[name][kept])}
    for name in flat.keys() - blank.keys():
        if minimum.of(kept).singles_out(flat[name].ravel()[kept].astype(float), kept[kept]):
            blank[name] = kept

    def without(cells: dict[str, Array]) -> ClientData:
        shown = {n: _blanked(x, cells[n]) if n in cells else x for n, x in columns.items()}
        dtypes = {n: "float64" if n in cells else types[n].dtype for n in shown}
        dtypes = {n: dtype for n, dtype in dtypes.items() if shown[n].dtype != object}
        made = ClientData.from_arrays(shown, np.zeros(len(kept), int), dtypes)
        return made.take(np.flatnonzero(kept), np.zeros(kept.sum(), int), rows.client_ids)

    numbers, labels = without(blank), without(hidden | blank)
    data = {n: table.view(n, labels if n.startswith(LABELS) else numbers) for n in views}
    return data, frozenset(withheld | {name for name, cells in blank.items() if cells.any()})


def _is_quantity(values: Array) -> bool:
    """A mean and a variance could give the counts of a few whole numbers, but not of many."""
    if values.dtype == object:
        return False
    distinct = np.unique(values[present(values)]).astype(float)
    return len(distinct) > MOST_INFERRED_CLASSES or bool((distinct != np.rint(distinct)).any())


def _blanked(values: Array, cells: Array) -> Array:
    found = values.copy() if values.dtype == object else values.astype(float)
    found[cells] = "" if values.dtype == object else np.nan
    return found
