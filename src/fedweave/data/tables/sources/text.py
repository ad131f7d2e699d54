"""Reads tables of text, gzipped or not: CSV and its kin, and JSON Lines."""

import csv
import functools
import gzip
import itertools
import json
import operator
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from fedweave.data.paths import reading
from fedweave.data.tables.blocks import Begin, Blocks, Hints, Outline, typed_blocks
from fedweave.data.tables.headers import HEAD_ROWS, Record, below_header, usual_width
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, printable, quoted, tidy

MAX_LINE = 2_000_000  # characters
_SEPARATORS = "\t;|,"  # the first of equals wins, since commas may be decimal marks


def first_bytes(path: Path) -> bytes:
    with reading(path, "a file"), path.open("rb") as file:
        return file.read(512)


def read(path: Path, suffix: str, hints: Hints, begin: Begin) -> Blocks:
    with reading(path, "gzip", EOFError, zlib.error), _opened(path, "rb") as file:
        start = file.read(4096)
        # Only the checksum at its end tells a damaged file from a badly written one.
        while isinstance(file, gzip.GzipFile) and file.read(1 << 20):
            pass
    text = start.decode(hints.encoding or "utf-8-sig", "ignore")
    controls = re.findall("[\0-\x08\x0e-\x1a]", text.replace(hints.separator or ",", ""))
    if len(controls) > 4 + len(text) / 50 and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise FedweaveValueError(
            f"{printable(path)} is a binary file, and not a table in a format that can be read: "
            "CSV, JSON Lines, Parquet, Excel, Stata, SPSS or SAS. Export it as one of those."
        )
    is_json = re.match(r'\s*\{\s*"', text) or suffix in (".json", ".jsonl", ".ndjson")
    return (_json_lines if is_json else _delimited)(path, hints, begin)


def _opened(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    opener: Any = gzip.open if first_bytes(path).startswith(b"\x1f\x8b") else open
    return opener(path, mode, encoding=encoding)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Every kind of line end becomes a newline."""
    with reading(path, "text"), _opened(path, "rt", encoding or "utf-8-sig") as file:
        try:
            for line, text in enumerate(iter(functools.partial(file.readline, MAX_LINE), ""), 1):
                if len(text) == MAX_LINE:
                    limit = f"a line must have fewer than {MAX_LINE:,} characters"
                    raise FedweaveValueError(f"{printable(path)}, line {line}: {limit}.")
                yield text
        except UnicodeError:
            raise FedweaveValueError(
                f"{printable(path)} is not {encoding or 'UTF-8'} text. Save it "
                "as UTF-8, or give its encoding, such as encoding='cp1252' or --encoding utf-16."
            ) from None


def _delimited(path: Path, hints: Hints, begin: Begin) -> Blocks:
    lines, where = _lines(path, hints.encoding), printable(path)
    head = list(itertools.islice(lines, HEAD_ROWS))
    if sep := head and re.fullmatch(r'"?sep=([^"\n])"?\s*', head[0]):  # as in Excel
        head[0] = "\n"
    separator = hints.separator or (sep[1] if sep else _separator(head, hints.expected()))
    outline = Outline(where, (), unit="line", typed=False, points=separator == ",")
    records = _records(itertools.chain(head, lines), separator, where)
    return below_header(records, outline, hints, begin, separator)


def _records(lines: Iterable[str], separator: str, where: str) -> Iterator[Record]:
    end = iter([""])  # which the reader takes for an empty row, unless a quote is still open
    reader, line, warned = _split(itertools.chain(lines, end), separator), 1, False
    for cells in reader:
        if (last := reader.line_num) > line:
            opens = f"{where}, line {line}: a quote opens here and"
            if not operator.length_hint(end):
                raise FedweaveValueError(f"{opens} never closes.")
            if _holds_rows(cells, separator):
                opens += f" takes in whole rows, down to line {last}."
                if any(_is_ditto(cell, separator) for cell in cells):
                    raise FedweaveValueError(f'{opens} If " means "as above", write the value out.')
                if len(cells) > 1 and not warned:
                    warnings.warn(f"{opens} If they are rows, remove the quotes.", stacklevel=2)
                    warned = True
        yield line, cells
        line = last + 1


def _holds_rows(cells: list[str], separator: str) -> bool:
    """Whether each line of a record has as many fields as the record, or more."""
    text = separator.join(cell if "\n" in cell else "" for cell in cells)
    return all(row.count(separator) >= len(cells) - 1 for row in text.split("\n") if row.strip())


def _is_ditto(cell: str, separator: str) -> bool:
    """Whether its first quote would be a whole field. Real text may start with a new line."""
    if (cell := cell.strip(" ")).startswith("\n"):
        return cell.endswith((separator, "\n"))
    return "\n" in cell and cell.startswith(separator)


def _split(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(head: list[str], wanted: set[str]) -> str:
    """The one that lays an expected name bare, then fits the most rows, then the most quotes."""
    marks = [mark for mark in _SEPARATORS if any(mark in line for line in head)]
    tables = {mark: [row for row in _split(head, mark) if row] for mark in marks}

    def fit(separator: str) -> tuple[bool, float, int]:
        rows = tables[separator]
        width = usual_width(rows)
        named = any(wanted and wanted & {*map(folded, row)} for row in rows if len(row) == width)
        share = sum(len(row) == width for row in rows) / len(rows)
        return named, share, -sum("".join(row).count('"') for row in rows)

    dividing = [mark for mark, rows in tables.items() if usual_width(rows) > 1]
    return max(dividing, key=fit, default=",")


def _json_lines(path: Path, hints: Hints, begin: Begin) -> Blocks:
    keys = dict.fromkeys(key for _, record in _objects(path, hints) for key in record)
    if not keys:
        raise FedweaveValueError(f"{printable(path)} is empty.")
    # Keys come and go from line to line, so two that fold alike and never meet are one.
    firsts = {folded(key): key for key in reversed(keys)}
    meet = len(firsts) < len(keys) and any(
        len(set(map(folded, record))) < len(record) for _, record in _objects(path, hints)
    )
    column = {key: key if meet else firsts[folded(key)] for key in keys}
    names = dict.fromkeys(column.values())
    begin(Outline(printable(path), list(map(tidy, names)), unit="line"))
    return typed_blocks(
        (line, (names | {column[key]: value for key, value in record.items()}).values())
        for line, record in _objects(path, hints)
    )


def _objects(path: Path, hints: Hints) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = json.JSONDecoder(object_pairs_hook=_object).decode
    for line, text in enumerate(_lines(path, hints.encoding), 1):
        if not text.strip():
            continue
        try:
            if not isinstance(record := decode(text), dict):
                raise ValueError(f"found {quoted(text.strip())}")
        except (ValueError, RecursionError) as error:
            raise FedweaveValueError(
                f"{printable(path)}, line {line}: expected one whole JSON object on each line "
                f"({getattr(error, 'msg', error)})."
            ) from None
        yield line, record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quoted(max(record, key=keys.count))} recurs")
    return record
