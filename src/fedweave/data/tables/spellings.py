"""What one cell's text means: a number, a label, or nothing.

Most numbers show their own decimal mark (`1,5`, `1.234,5`) or need none. Only a *doubtful* one,
with one mark before exactly three digits, reads differently under the two.
"""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from fedweave.names import folded, tidy

# A category may well be called "none" or "-", so it has fewer ways to be missing.
NO_LABEL = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"])
NO_NUMBER = NO_LABEL | {"-", "--", "\u2013", "\u2014", ".", "..", "n.a.", "none", "nat", "-nan"}

_EXPONENT = "([eE][-+]?[0-9]+)?"
_GROUP = "[1-9][0-9]{0,2}"


def doubtful(mark: str) -> str:
    return f" *[-+]?{_GROUP}[{mark}][0-9]{{3}} *"


def _sure(mark: str) -> str:
    other_length = f"[0-9]+[{mark}]([0-9]{{1,2}}|[0-9]{{4,}}){_EXPONENT}"
    return f" *[-+]?({other_length}|(0?|[0-9]{{4,}})[{mark}][0-9]+{_EXPONENT}) *"


# Texts that match one pattern are alike to a schema, so the example stands for them all.
ALIKE = {
    "0.5": _sure("."),
    "1": f" *[-+]?[0-9]+{_EXPONENT} *",
    "1.234": doubtful("."),
    "0,5": _sure(","),
    "1,234": doubtful(","),
}

_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+){_EXPONENT}"
        # Thousands, or India's lakhs.
        rf"|{_GROUP}(?P<gap>[{other} '\u2019])([0-9]{{2}}(?P=gap))*[0-9]{{3}}"
        rf"((?P=gap)[0-9]{{3}})*([{mark}][0-9]*)?)"
    )
    for mark, other in [(".", ","), (",", ".")]
}
_NEGATIVE = re.compile(r"\(([0-9.,][^()]*)\)|([0-9.,][^-]*)-")
_DRESSED = re.compile(r"[-+(]?(R?\$|[€£¥₹]) ?[-+]?[0-9][0-9., ]*\)?|[-+]?[0-9][0-9., ]*[%$€£]")
_FRACTION = re.compile(r"[-+]?(0|[1-9][0-9]*)?[.,][0-9]+")
_LONGEST = 400  # of a number


class Unreadable(str):
    """In place of a cell that has no text: what it holds, and how to mend that."""


NESTED = Unreadable("lists, objects or bytes, not numbers, dates or text. Spread them over columns")


def spelled(value: Any) -> str:
    """A typed cell as text. A fourth decimal keeps a number from being read as thousands."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    if isinstance(value, float | Decimal):
        text = (str(value) if isinstance(value, float) else f"{value:f}").removesuffix(".0")
        return "" if value != value else text + "0" if text[-4:-3] == "." else text
    if isinstance(value, Collection):
        return NESTED
    return str(value).lower() if isinstance(value, bool) else str(value)


@functools.lru_cache(64)  # Every column asks about the same few examples.
def readings(text: str) -> dict[str, float]:
    """The number that `text` is under each decimal mark that fits it."""
    if len(text) > _LONGEST:
        return {}
    text = tidy(text)
    if not text.isascii():
        # Only digits and spaces are made plain: NFKC would turn 10² into 102.
        text = re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), text)
        text = re.sub(r"\s", " ", text).translate(str.maketrans("\u2212\uff0d\uff0e", "--."))
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return {
        mark: float((text.replace(match["gap"], "") if match["gap"] else text).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if (match := pattern.fullmatch(text))
    }


def has_unit(text: str) -> bool:
    """Whether it would be a number but for a currency or percent sign."""
    return len(text) <= _LONGEST and bool(_DRESSED.fullmatch(tidy(text)))


def label(text: str) -> str:
    """The category that a cell names: `3.0` and `3,00` are `3`, while the code `007` stays."""
    text = tidy(text)
    if _FRACTION.fullmatch(text) and not re.fullmatch(doubtful(","), text):
        return f"{Decimal(text.replace(',', '.')):f}".rstrip("0").rstrip(".")
    return text


def label_key(text: str) -> str:
    """Equal for all the spellings of one category."""
    return folded(label(text))


def commonest_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """The label that names each category, by its `label_key`."""
    return {folded(name): name for name in reversed(by_frequency(counts))}


def by_frequency(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))
