"""Writes files so that a crash or a full disk loses nothing that was there."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from fedweave.errors import FedweaveError, adopted


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with open(partial, "xb") as file:
            try:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
                os.replace(partial, path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None


def append(path: Path, data: bytes, durable: bool = False) -> None:
    """Adds to the end of a file. If `durable`, the bytes are on the disk when it returns."""
    try:
        with open(path, "ab") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> FedweaveError:
    return adopted(error, f"Cannot write {path}: {error.strerror}.", None)
