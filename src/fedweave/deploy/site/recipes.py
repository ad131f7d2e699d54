"""Whether a coordinator's recipe keeps a site's units apart, before any private operator sees them.

A proof starts from the rows that the recipe gives. It is void if one unit can change another's.
"""

from collections.abc import Iterable, Iterator

from fedweave.data.tables.spellings import label_key
from fedweave.deploy.protocol.manifest import TEST, TRAIN
from fedweave.deploy.site.proofs import EACH_ROW
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.tabular.features import Category, Classes
from fedweave.tabular.recipe import TableRecipe


def require_units_apart(table: TableRecipe, sources: Iterable[str], unit: str) -> None:
    if table.test is not None and not table.hashed:
        raise FedweaveValueError("Test rows are chosen by count, so one unit can move others.")
    if table.unit != (None if unit == EACH_ROW else unit):
        raise FedweaveValueError(f"The table is not prepared with {quoted(unit)} as its unit.")
    # A label is read in its commonest spelling, which one row can tip. So none may be told apart.
    if views := sorted({*sources} - {TRAIN, TEST}):
        raise FedweaveValueError(f"The manifest reads the survey's data {listed(views)}.")
    for labels in _lists_of_labels(table):
        if len({*map(label_key, labels)}) < len({*labels}):
            raise FedweaveValueError(f"The labels {listed(labels)} spell one label in two ways.")


def _lists_of_labels(table: TableRecipe) -> Iterator[tuple[str, ...]]:
    for each in (*table.features.inputs, table.features.target) if table.features else ():
        if isinstance(each, Category) or (isinstance(each, Classes) and not each.positive):
            yield each.labels
