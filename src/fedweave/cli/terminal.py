"""Prints, with escapes for what a terminal would obey or cannot encode."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

from fedweave.errors import FedweaveError
from fedweave.names import printable


def say(line: str, stream: TextIO | None = None) -> None:
    """One line, even if a user's text in it has line breaks."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    safe = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    print(safe, file=stream, flush=True)


def show(text: str) -> None:
    for line in text.split("\n"):
        say(line)


def warn(text: str) -> None:
    say(f"Warning: {text}", sys.stderr)


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Warnings come with no line of our source, and errors with nothing that a terminal obeys."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            yield
        except FedweaveError as error:
            error.message = "\n".join(map(printable, error.message.split("\n")))
            raise
