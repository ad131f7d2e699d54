"""`fedweave predict`: a run's predictions for new rows, as CSV."""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fedweave.cli import options
from fedweave.errors import FedweaveValueError
from fedweave.files import write_new, writing_to

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")
_OBEYED = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # by a terminal


def predict(
    run: options.Run,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="The rows to predict for.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new CSV file.")] = None,
    columns: options.Columns = None,
    schema: options.SchemaFile = None,
    separator: options.Separator = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    split: options.Split = None,
) -> None:
    """Write a run's prediction for each row of a table, as CSV."""
    from fedweave.experiment import predictor

    if out is not None and out.exists():
        raise FedweaveValueError(f"{out} exists already. Choose another --out.")
    reading = {"separator": separator, "sheet": sheet, "encoding": encoding, "split": split}
    names = options.column_names(columns)
    found = predictor.predict(run, table, columns=names, schema=schema, **reading)
    if out is None:
        with writing_to("standard output"):
            sys.stdout.writelines(_lines(found, sys.stdout.encoding or "utf-8"))
            sys.stdout.flush()
    else:
        write_new(out, map(str.encode, _lines(found, None)))


def _lines(columns: Mapping[str, Any], terminal: str | None) -> Iterator[str]:
    """`terminal` is the encoding of one, if the text may be shown there."""
    text = functools.cache(lambda label: _field(label, terminal))
    spell: dict[str, Callable[[Any], str]] = {"O": text, "f": "{:.9g}".format, "M": str}
    yield ",".join(map(text, columns)) + "\n"
    cells = (map(spell[column.dtype.kind], column) for column in columns.values())
    yield from (",".join(row) + "\n" for row in zip(*cells, strict=True))


def _field(text: str, terminal: str | None) -> str:
    """A spreadsheet takes it as text, even one that parts fields at semicolons or tabs."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    if terminal:
        text = _OBEYED.sub(lambda found: repr(found[0])[1:-1], text)
        text = text.encode(terminal, "backslashreplace").decode(terminal)
    return '"' + text.replace('"', '""') + '"' if re.search('[,;"\t\r\n]', text) else text
