"""Writes CSV in which a user's names and labels stay text, whatever opens it."""

import functools
import re
from collections.abc import Iterable, Iterator

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")
_OBEYED = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # by a terminal


def csv_lines(
    rows: Iterable[Iterable[object]], digits: int | None = None, terminal: str | None = None
) -> Iterator[str]:
    """A line for each row. None is an empty cell, and a float has `digits`, or else all it needs.

    `terminal` is the encoding of one, if the lines may be shown there.
    """
    text = functools.lru_cache(4096)(lambda label: _field(label, terminal))

    def cell(value: object) -> str:
        if digits and isinstance(value, float):
            return f"{value:.{digits}g}"
        return text(value) if isinstance(value, str) else "" if value is None else str(value)

    return (",".join(map(cell, row)) + "\n" for row in rows)


def _field(text: str, terminal: str | None) -> str:
    """A spreadsheet takes it as text, even one that parts fields at semicolons or tabs."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    if terminal:
        text = _OBEYED.sub(lambda found: repr(found[0])[1:-1], text)
        text = text.encode(terminal, "backslashreplace").decode(terminal)
    return '"' + text.replace('"', '""') + '"' if re.search('[,;"\t\r\n]', text) else text
