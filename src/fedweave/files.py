"""Writes a file so that a crash or a full disk leaves the old one, or the new one, whole."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from fedweave.errors import adopted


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
        raise adopted(error, f"Cannot write {path}: {error.strerror}.", None) from None
