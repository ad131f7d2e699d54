"""What the readers of published data sets share: how splits are named, and how reading fails."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedweave.data.client_data import ClientData
from fedweave.errors import FedweaveError, FedweaveValueError, adopted
from fedweave.files import writing_temporary_files

Dtypes = Mapping[str, Any]
Splits = Mapping[str, Callable[[Dtypes], ClientData]]  # each is read only when it is called

UNSPLIT = ""  # the name of the one split of data that has none
SOLE_CLIENT = "all"  # the owner of data that has none

_SPLIT_WORD = re.compile(r"(?<![^-_. ])(train|test|t10k|val|valid|validation)(?![^-_. ])", re.I)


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
    with reading(folder, "a folder"):
        found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in found if not entry.name.startswith(".")]


@contextlib.contextmanager
def reading(path: Path, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Names the file in every error. `damage` is what a library raises for a bad file."""
    try:
        with writing_temporary_files():  # Some formats are unpacked as they are read.
            yield
    except FedweaveError as error:
        if str(path) not in error.message:
            error.add_context(f"in {path}")
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise adopted(error, f"Cannot read {path}: {error.strerror}.", None) from None
        if not isinstance(error, (OSError, *damage)):
            raise
        raise FedweaveValueError(
            f"{path} is damaged, cut short or not {kind}: {str(error).rstrip('.')}. "
            "Fetch or write it again."
        ) from None
