"""What the reader of a benchmark format gives, and how it fails.

A reader names the splits that a path holds, without reading them. A split is read in parts, each a
run of rows, so that no reader needs all of them in memory.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedweave.errors import FedweaveError, FedweaveValueError, adopted
from fedweave.types import Array

UNSPLIT = ""  # the name of the one split of data that has none

_SPLIT_WORD = re.compile(r"(?<![^-_. ])(train|test|t10k|val|valid|validation)(?![^-_. ])", re.I)


class Part(NamedTuple):
    columns: dict[str, Array]
    clients: Any = "all"  # one id for all these rows, or an array with an id for each


Splits = dict[str, Callable[[], Iterable[Part]]]


def split_in(name: str) -> tuple[str, str]:
    """The split that a name such as `x_train` speaks of, if any, and the rest of the name."""
    if not (word := _SPLIT_WORD.search(name)):
        return UNSPLIT, name
    rest = name[: word.start()] + name[word.end() + 1 :]
    return word[0].lower().replace("t10k", "test"), rest.strip("-_. ")


def split_names(names: list[str]) -> list[str]:
    """`train` for `emnist_train` and so on, if that tells all the names apart."""
    short = [split_in(name)[0] or name for name in names]
    return short if len(set(short)) == len(short) else names


def entries(folder: Path) -> list[Path]:
    """What a folder holds, less hidden files such as the `._*` of macOS. A file holds nothing."""
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in found if not entry.name.startswith(".")]


@contextlib.contextmanager
def reading(path: Path, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Names the file in every error. `damage` is what a library raises for a bad file."""
    try:
        yield
    except FedweaveError as error:
        error.add_context(f"in {path}")
        raise
    except (OSError, *damage) as error:
        if isinstance(error, OSError) and error.errno:
            raise adopted(error, f"Cannot read {path}: {error.strerror}.", None) from None
        raise FedweaveValueError(
            f"{path} is damaged, cut short or not {kind}: {str(error).rstrip('.')}. "
            "Fetch or write it again."
        ) from None
