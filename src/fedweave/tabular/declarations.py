"""What a private run must declare, since it may learn nothing from the data without noise."""

import datetime

import msgspec

from fedweave.data import ClientData, Column, Schema
from fedweave.errors import FedweaveValueError
from fedweave.names import Names, listed
from fedweave.tabular.columns import text_columns
from fedweave.tabular.inputs import Known
from fedweave.tabular.sources import DataConfig


def public_schema(config: DataConfig, declared: Schema) -> Schema:
    """Leaves nothing to be drafted, or one client's cells could decide how another's are read."""
    columns = dict(declared.columns)
    names = Names(list(columns), "")

    def settle(name: str, kind: str) -> None:
        name = name if (k := names.get(name)) is None else names.names[k]
        column = columns.get(name, Column())
        columns[name] = msgspec.structs.replace(column, kind=column.kind or kind)

    for name, (low, _) in config.ranges.items():
        settle(name, "date" if isinstance(low, datetime.date) else "number")
    if config.positive and config.target:
        settle(config.target, "category")
    for name, column in columns.items():
        if column.kind == "number":
            columns[name] = msgspec.structs.replace(column, decimal=column.decimal or ".")
        elif column.kind == "date":
            columns[name] = msgspec.structs.replace(column, order=column.order or "ymd")
    return msgspec.structs.replace(declared, columns=columns)


def require_declared_kinds(read: Schema | None, declared: Schema) -> None:
    names = Names([name for name, column in declared.columns.items() if column.kind], "")
    if read and (inferred := [name for name in read.columns if names.get(name) is None]):
        raise FedweaveValueError(
            f"A private run cannot learn from the data how to read {listed(inferred)}. "
            'Declare each in [data.schema], as in age = "number", or drop it.'
        )


def require_declared(
    sample: ClientData, columns: list[Known], config: DataConfig, task: str | None
) -> None:
    """Raises unless the features can be chosen with no survey. The last column is the target.

    The message shows what to write, with no value from the data.
    """
    labelled = text_columns(sample) + ([columns[-1].name] if task == "classification" else [])
    ranges, labels = [], []
    for known in columns[:-1] if config.positive else columns:
        key = Schema({known.name: Column()}).to_toml().splitlines()[-1].rpartition(" = ")[0]
        if known.name in labelled and not known.labels:
            labels.append(f'{key} = {{ labels = ["A", "B", ...] }}')
        elif not (known.labels or known.bounds):
            ranges.append(f"{key} = [{'YYYY-MM-DD, YYYY-MM-DD' if known.is_date else 'LOW, HIGH'}]")
    tables = {"[data.ranges]": ranges, "[data.schema]": labels}
    if shown := ["\n".join([title, *lines]) for title, lines in tables.items() if lines]:
        lead = (
            "A private run cannot learn ranges or labels from the data. Declare them as public, "
            "from what you know without looking at it, or drop these columns:"
        )
        raise FedweaveValueError("\n\n".join([lead, *shown]))
