"""Dates as people write them, as days since 1970. Times count as fractions of a day, in UTC."""

import contextlib
import re
from datetime import date
from typing import NamedTuple

import numpy as np

from fedweave.names import folded

ORDERS = ("dmy", "mdy", "ymd")
TIMESTAMP = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,9})?"

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_NAMES.split(), 1) for length in (3, 4, 9)
}
_PART = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"{_PART}([-/.]|[.,]? ){_PART}([-/.]|[.,]? )([0-9]{{1,4}})"
    r"(?:(?:t|,? )(?P<h>[012]?[0-9]):(?P<m>[0-5][0-9])(?::(?P<s>[0-6][0-9](?:[.,][0-9]+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt|(?P<zone>[-+][0-9]{2}):?(?P<zone_m>[0-9]{2})?)?)?"
)
_EPOCH = date(1970, 1, 1).toordinal()


class Written(NamedTuple):
    """A date's three parts as they stand, the orders that their look allows, and its time."""

    parts: tuple[int, ...]
    orders: tuple[str, ...]
    short_year: bool
    time: float

    def readings(self, first_year: int | None) -> dict[str, float]:
        """The day under each order that gives one. A look that allows one order fits them all."""
        found = {}
        for order in self.orders:
            year, month, day = (self.parts[order.index(part)] for part in "ymd")
            if self.short_year:
                year = (start := first_year or 2000) + (year - start) % 100
            with contextlib.suppress(ValueError):
                found[order] = date(year, month, day).toordinal() - _EPOCH + self.time
        return dict.fromkeys(ORDERS, *found.values()) if found and len(self.orders) == 1 else found


def written(text: str) -> Written | None:
    """None unless `text` has the look of a date."""
    match = _DATE.fullmatch(folded(text)) if len(text) < 64 else None
    if match is None:
        return None
    first, gap, second, other_gap, third = match.groups()[:5]
    words = [part for part in (first, second) if part.isalpha()]
    if words and (len(words) > 1 or words[0] not in _MONTHS):
        return None
    if not words and (gap != other_gap or gap in (" ", ", ")):
        return None
    lengths = [0 if part.isalpha() else len(part) for part in (first, second, third)]
    orders: tuple[str, ...]
    match lengths:
        case [4, 0 | 1 | 2, 1 | 2]:
            orders = ("ymd",)
        case [0, 1 | 2, 2 | 4]:
            orders = ("mdy",)
        case [1 | 2, 0, 2 | 4]:
            orders = ("dmy",)
        case [2, 1 | 2, 2]:
            orders = ORDERS
        case [1 | 2, 1 | 2, 2 | 4]:
            orders = ("dmy", "mdy")
        case _:
            return None
    parts = tuple(_MONTHS.get(part) or int(part) for part in (first, second, third))
    time = _time(match)
    return Written(parts, orders if time is not None else (), 4 not in lengths, time or 0)


def _time(match: re.Match[str]) -> float | None:
    hours, minutes = int(match["h"] or 0), int(match["m"] or 0)
    if hours > (12 if match["half"] else 24):
        return None
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"] == "pm")
    if zone := match["zone"]:
        minutes -= 60 * int(zone) + int(zone[0] + (match["zone_m"] or "0"))
    return (hours * 3600 + minutes * 60 + float((match["s"] or "0").replace(",", "."))) / 86400


def as_date(days: float) -> str:
    return str(np.datetime64(round(days * 86400), "s")).removesuffix("T00:00:00")
