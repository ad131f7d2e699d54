"""Reads LEAF's JSON: `{"users": [...], "user_data": {id: {"x": [...], "y": [...]}}}`."""

import contextlib
import functools
import itertools
import json
import re
import reprlib
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedweave.data import store
from fedweave.data.assembly import Chunk, assemble
from fedweave.data.client_data import ClientData
from fedweave.data.formats.conventions import UNSPLIT, Dtypes, Splits, split_in, split_names
from fedweave.data.paths import entries, reading
from fedweave.errors import FedweaveValueError
from fedweave.files import writing_temporary_files
from fedweave.types import TEXT, Array, TensorType

_OWN_KEY = re.compile(r'"(users|num_samples|hierarchies)"\s*:\s*\[|"user_data"\s*:\s*\{', re.I)
_NEXT_RECORD = re.compile(r"\}\s*\n\s*\{")  # as in JSON Lines


def holds(path: Path) -> bool:
    return any(map(_looks_like_leaf, itertools.chain(*_files(path).values())))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Splits]:
    with reading(path, "LEAF JSON"):
        yield {name: functools.partial(_read, files) for name, files in _files(path).items()}


def _files(path: Path) -> dict[str, list[Path]]:
    """Each split's files: by their folder, or else by a word such as `train` in their names."""
    if not path.is_dir():
        return {UNSPLIT: [path] if path.suffix.lower() == ".json" else []}
    folders = [entry for entry in entries(path) if split_in(entry.name)[0] and _json_in(entry)]
    if folders:
        names = split_names([folder.name for folder in folders])
        return dict(zip(names, map(_json_in, folders), strict=True))
    files: dict[str, list[Path]] = {}
    for file in _json_in(path):
        files.setdefault(split_in(file.stem)[0], []).append(file)
    if UNSPLIT in files and len(files) > 1:  # what belongs to no split is named for itself
        files |= {file.stem: [file] for file in files.pop(UNSPLIT)}
    return files


def _json_in(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.suffix.lower() == ".json"]


def _looks_like_leaf(file: Path) -> bool:
    if not file.is_file():
        return False
    with reading(file, "LEAF JSON"), file.open("rb") as stream:
        start = stream.read(1 << 16)
    text = start.decode(json.detect_encoding(start), "ignore")
    records = text.lstrip().startswith("[") or _NEXT_RECORD.search(text)
    return not records and bool(_OWN_KEY.search(text))


def _read(files: list[Path], dtypes: Dtypes) -> ClientData:
    homes: dict[str, Path] = {}
    xs, ys, quoted = {}, {}, "x" not in dtypes
    with writing_temporary_files(), tempfile.SpooledTemporaryFile(store.MEMORY_BYTES) as spool:
        for file in files:
            with reading(file, "LEAF JSON", ValueError, RecursionError):
                for user, x, y in _users(file):
                    if homes.setdefault(user, file) != file:
                        raise FedweaveValueError(
                            f"The user {user!r} is in both {homes[user]} and {file}. Keep one "
                            "copy, or give each split a folder of its own."
                        )
                    x, y = _unquoted(x, dtypes.get("x")), _unquoted(y, dtypes.get("y"))
                    if quoted and len(x):
                        quoted = x.dtype == object and _numbers_in(x) is not None
                    xs[user], ys[user] = _set_aside(x, spool), y
        if quoted and any(map(len, ys.values())):
            raise FedweaveValueError(
                "Every x is a number in quotes. Remove the quotes, or give "
                "dtypes={'x': 'float32'} for numbers or {'x': 'str'} for text."
            )
        # Generated sets write their classes as 4.0. Only all the users together can show that.
        if all(map(_is_whole, ys.values())):
            ys = {user: y.astype(np.int64) for user, y in ys.items()}

        def parts(users: list[str]) -> Iterator[Chunk]:
            for user in users:
                if len(ys[user]):
                    yield Chunk(f"user {user!r}", {"x": xs[user](), "y": ys[user]})

        return assemble({user: len(y) for user, y in ys.items()}, parts, dtypes)


def _unquoted(column: Array, dtype: Any) -> Array:
    """Text as numbers, if the user asked for them."""
    if column.dtype != object or dtype is None or TensorType(dtype).dtype == TEXT:
        return column
    return column if (numbers := _numbers_in(column)) is None else numbers


def _numbers_in(text: Array) -> Array | None:
    for dtype in (np.int64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return text.astype(dtype)
    return None


def _set_aside(x: Array, spool: IO[bytes]) -> Callable[[], Array]:
    """Users come in any order, and all their numbers may not fit in memory."""
    if x.dtype == object:
        return lambda: x
    start, size, dtype, shape = spool.tell(), spool.write(x.tobytes()), x.dtype, x.shape

    def fetch() -> Array:
        spool.seek(start)
        return np.frombuffer(spool.read(size), dtype).reshape(shape)

    return fetch


def _users(file: Path) -> Iterator[tuple[str, Array, Array]]:
    whole = json.loads(file.read_bytes(), object_pairs_hook=_object)
    data = whole.get("user_data") if isinstance(whole, dict) else None
    if not isinstance(data, dict) or not isinstance(listed := whole.get("users", []), list):
        raise FedweaveValueError(
            'Expected LEAF\'s {"users": [...], "user_data": {...}}, in lower case, '
            f"found {reprlib.repr(whole)}."
        )
    known = {unicodedata.normalize("NFC", user) for user in data}
    for user in listed:
        if unicodedata.normalize("NFC", str(user)) not in known:
            raise FedweaveValueError(f'"users" lists {user!r}, but "user_data" has no such user.')
    for user, examples in data.items():
        if not isinstance(examples, dict) or not {"x", "y"} <= examples.keys():
            raise FedweaveValueError(
                f'User {user!r}: expected {{"x": [...], "y": [...]}}, '
                f"found {reprlib.repr(examples)}."
            )
        x, y = (_column(examples[name], f"{name} of user {user!r}") for name in "xy")
        if len(x) != len(y):
            raise FedweaveValueError(f"User {user!r} has {len(x)} rows of x, but {len(y)} of y.")
        yield user, x, y


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Packs each user's numbers as they are parsed: Python's floats take four times the room."""
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise FedweaveValueError(f"The key {key!r} appears twice in one object. Keep one.")
    if isinstance(members.get("x"), list) and (packed := _packed(members["x"])) is not None:
        members["x"] = packed
    return members


def _packed(rows: list[Any]) -> Array | None:
    """Rows of one shape, all text or all numbers, as an array."""
    items = np.array(rows, object)
    kinds = set(map(type, items.ravel()))
    if kinds == {str}:
        return items
    if not kinds <= {bool, int, float}:
        return None
    try:
        return items.astype(float if float in kinds else bool if kinds == {bool} else np.int64)
    except OverflowError:
        return None


def _column(rows: Any, name: str) -> Array:
    if not isinstance(rows, list | np.ndarray):
        raise FedweaveValueError(f"{name}: expected a list of rows, found {reprlib.repr(rows)}.")
    if (packed := _packed(rows) if isinstance(rows, list) else rows) is not None:
        return packed
    odd = next(k for k, row in enumerate(rows) if _packed([rows[0], row]) is None)
    raise FedweaveValueError(
        f"{name}: expected rows of one shape, all numbers or all text, with nothing missing. "
        f"Row {odd} is {reprlib.repr(rows[odd])}"
        + (f", but row 0 is {reprlib.repr(rows[0])}." if odd else ".")
    )


def _is_whole(labels: Array) -> bool:
    if labels.dtype.kind != "f":
        return labels.dtype.kind == "i"
    return bool(np.all((labels == np.trunc(labels)) & (abs(labels) < 2**31)))
