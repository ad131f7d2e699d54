"""Writes files so that a crash or a full disk loses nothing, and a failed write names its file."""

import contextlib
import errno
import functools
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedweave.errors import FedweaveError, adopted, printable

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Replaces a file, so that it always holds either its old content or all of the new."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    with writing_to(path):
        _create(partial, pieces)  # It is closed by now: Windows cannot rename an open file.
        try:
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def write_new(path: Path, pieces: Iterable[bytes], mode: int = 0o666) -> None:
    """Writes a file that must not exist yet. If that fails part of the way, no file is left."""
    with writing_to(path):
        _create(path, pieces, mode)
        _sync_folder(path.parent)


def append(path: Path, data: bytes, durable: bool = False) -> None:
    """Adds to the end of a file. If `durable`, the bytes are on the disk when it returns."""
    with writing_to(path), open(path, "ab") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
            _sync_folder(path.parent)  # The file may be new.


@contextlib.contextmanager
def writing_to(target: Path | str) -> Iterator[None]:
    """Names `target` in an `OSError`. The system's own error for a failed write names no file."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FedweaveError):
            raise
        raise adopted(error, f"Cannot write {printable(target)}: {error.strerror}.", None) from None


@contextlib.contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Names the temporary folder if it runs out of room. Other errors may come from reading."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FedweaveError) or error.errno not in _NO_ROOM:
            raise
        message = (
            f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space, or point TMPDIR at a larger disk."
        )
        raise adopted(error, message, None) from None


def _create(path: Path, pieces: Iterable[bytes], mode: int = 0o666) -> None:
    # Opened outside the `try`, so that a file which was there already is never removed.
    file = open(path, "xb", opener=functools.partial(os.open, mode=mode))  # noqa: SIM115
    try:
        with file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _sync_folder(folder: Path) -> None:
    """Until its folder is synced, a power cut may undo a file's creation or renaming."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
