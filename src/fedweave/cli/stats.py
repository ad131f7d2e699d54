"""`fedweave stats`: each column's statistics, by federated analytics."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fedweave.cli import options
from fedweave.cli.inspect import load_exactly
from fedweave.cli.terminal import show
from fedweave.names import printable, quoted

if TYPE_CHECKING:
    from fedweave.tabular.survey import Facts

_TOP = 10
_SHOWN = ("count", "missing", "mean", "std", "min", "max")


def stats(
    data: options.Source,
    client: options.Client = None,
    columns: options.Columns = None,
    schema: options.SchemaFile = None,
    drop: options.Drop = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    query: options.Query = None,
    as_json: options.Json = False,
) -> None:
    """Show summary statistics of each column, over all clients."""
    import json

    from fedweave.tabular.survey import facts_of

    reading = {"schema": schema, "separator": separator, "sheet": sheet, "encoding": encoding}
    loaded = load_exactly(data, client, columns, drop, reading | {"query": query})
    kinds = {name: c.kind for name, c in loaded.schema.columns.items()} if loaded.schema else {}
    facts = facts_of(loaded)
    table = {name: _entry(found, kinds.get(name) == "date") for name, found in facts.items()}
    show(json.dumps(table, indent=2) if as_json else "\n".join(_lines(table)))


def _entry(facts: "Facts", is_date: bool) -> dict[str, Any]:
    """An array's elements are pooled. What is undefined is None."""
    import math

    import numpy as np

    from fedweave.data.tables.dates import as_date

    entry: dict[str, Any] = {"count": int(facts.count.sum()), "missing": int(facts.missing.sum())}
    if facts.text:
        if facts.labels is None:
            return entry | {"distinct": None, "top": {}}
        return entry | {"distinct": len(facts.labels), "top": dict([*facts.labels.items()][:_TOP])}
    if not entry["count"]:
        return entry | dict.fromkeys(_SHOWN[2:])
    mean, variance = facts.pooled()
    found = {"mean": mean, "std": variance**0.5}
    found |= {"min": float(np.nanmin(facts.min)), "max": float(np.nanmax(facts.max))}
    entry |= {key: value if math.isfinite(value) else None for key, value in found.items()}
    return entry | {key: as_date(found[key]) for key in ("mean", "min", "max") if is_date}


def _lines(table: dict[str, dict[str, Any]]) -> Iterator[str]:
    from rich.cells import cell_len

    rows = [["column", *_SHOWN]]
    rows += [[printable(n), *(_cell(e[k]) for k in _SHOWN if k in e)] for n, e in table.items()]
    widths = [max(cell_len(row[k]) for row in rows if k < len(row)) for k in range(len(rows[0]))]
    for (name, *cells), entry in zip(rows, [{}, *table.values()], strict=True):
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False)]
        name += " " * (min(widths[0], 40) - cell_len(name))
        yield "  ".join([name, *padded, _labels(entry)]).rstrip()


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return value[:10] if value else "-"  # a date, without its time


def _labels(entry: dict[str, Any]) -> str:
    from fedweave.tabular.survey import MOST_DISTINCT

    if "top" not in entry:
        return ""
    if entry["distinct"] is None:
        return f"over {MOST_DISTINCT:,} distinct"
    top = [f"{quoted(label)} ({count:,})" for label, count in entry["top"].items()]
    return ", ".join([f"{entry['distinct']:,} distinct", *top[:3]])
