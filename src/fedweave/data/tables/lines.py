"""The lines of a text file, gzipped or not, with errors that name the file."""

import contextlib
import gzip
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

from fedweave.errors import FedweaveValueError, adopted
from fedweave.names import printable

MAX_LINE = 2_000_000  # characters


def first_bytes(path: Path) -> bytes:
    with _reading(path), path.open("rb") as file:
        return file.read(4)


def is_zipped(path: Path) -> bool:
    return first_bytes(path).startswith(b"\x1f\x8b")


def lines_of(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Every kind of line end becomes a newline."""
    opened = gzip.open if is_zipped(path) else open
    with _reading(path, encoding), opened(path, "rt", encoding=encoding or "utf-8-sig") as file:
        for line, text in enumerate(iter(lambda: str(file.readline(MAX_LINE)), ""), 1):
            if len(text) == MAX_LINE:
                raise FedweaveValueError(
                    f"{printable(path)}, line {line}: a line must have fewer than {MAX_LINE:,} "
                    "characters."
                )
            yield text


@contextlib.contextmanager
def _reading(path: Path, encoding: str | None = None) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise FedweaveValueError(
            f"{printable(path)} is not {encoding or 'UTF-8'} text. Save it "
            "as UTF-8, or give its encoding, such as encoding='cp1252' or --encoding utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FedweaveValueError(f"{printable(path)} is damaged: {error}.") from None
    except OSError as error:
        raise adopted(error, f"Cannot read {printable(path)}: {error.strerror}.", None) from None
