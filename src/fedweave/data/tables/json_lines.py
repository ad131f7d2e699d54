"""Reads JSON Lines: each line is an object, and a key that a line lacks is missing there."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedweave.data.tables.headers import Hints, checked_names
from fedweave.data.tables.lines import lines_of
from fedweave.data.tables.spellings import spelled
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, printable, quoted


class JsonLines:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.where, self._encoding = path, printable(path), hints.encoding
        keys = dict.fromkeys(key for _, record in self._objects() for key in record)
        if not keys:
            raise FedweaveValueError(f"{self.where} is empty.")
        # Keys come and go from line to line, so two that fold alike and never meet are one.
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(folded(key), []).append(key)
        self._keys = list(spellings.values())
        if len(self._keys) < len(keys) and any(
            len(set(map(folded, record))) < len(record) for _, record in self._objects()
        ):
            self._keys = [[key] for key in keys]
        self.names = checked_names([alike[0] for alike in self._keys], self.where)

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        position = {key: k for k, alike in enumerate(self._keys) for key in alike}
        for line, record in self._objects():
            cells: list[Any] = [""] * len(self._keys)
            for key, value in record.items():
                cells[position[key]] = value if isinstance(value, list | dict) else spelled(value)
            yield line, cells

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        decode = json.JSONDecoder(object_pairs_hook=_object).decode
        for line, text in enumerate(lines_of(self.path, self._encoding), 1):
            if not text.strip():
                continue
            try:
                record = decode(text)
                if not isinstance(record, dict):
                    raise ValueError(f"found {quoted(text.strip())}")
            except (ValueError, RecursionError) as error:
                raise FedweaveValueError(
                    f"{self.where}, line {line}: expected one whole JSON object on each line "
                    f"({getattr(error, 'msg', error)})."
                ) from None
            yield line, record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quoted(max(record, key=keys.count))} recurs")
    return record
