"""Names and labels as people type them: when two are the same, and how to show one safely."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

from fedweave.errors import FedweaveKeyError
from fedweave.errors import printable as printable

_INVISIBLE = re.compile("[\0\u200b\u2060\ufeff]")
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013", "''\"\"--")


def tidy(text: str) -> str:
    """Strips spaces at the ends and zero-width characters, and normalises accents (NFC)."""
    if text.isascii() and "\0" not in text:
        return text.strip()
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).replace("\xa0", " ").strip()


def folded(text: str) -> str:
    """Equal for texts that differ only in letter case, width, spacing or the curl of quotes."""
    text = tidy(text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_STRAIGHT)
    return " ".join(text.casefold().split())


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + rest


class Names:
    """Finds a column by its name: as typed, or else as the only one that folds to the same."""

    def __init__(self, names: Sequence[str], holder: str) -> None:
        self.names, self.holder = names, holder
        self._exact = {name: position for position, name in enumerate(names) if name}
        self._folded: dict[str, int | None] = {}
        for name, position in self._exact.items():
            key = folded(name)
            self._folded[key] = None if key in self._folded else position

    def get(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._folded.get(folded(name))

    def find(self, name: str, why: str) -> int:
        if (position := self.get(name)) is not None:
            return position
        close = difflib.get_close_matches(name, self._exact, 1)
        raise FedweaveKeyError(
            f"{self.holder} has no column {quoted(name)}, {why}. "
            + (f"Did you mean {quoted(close[0])}? " if close else "")
            + f"Its columns are {listed(self._exact)}."
        )
