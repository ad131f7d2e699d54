"""Prints text, escaping control characters and whatever the terminal cannot encode."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO

from fedweave.files import writing_to
from fedweave.names import printable


def say(line: str, stream: TextIO | None = None) -> None:
    """One line, even if a user's text in it has line breaks."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    safe = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    with writing_to("standard error" if stream is sys.stderr else "standard output"):
        print(safe, file=stream, flush=True)


def show(text: str, stream: TextIO | None = None) -> None:
    for line in text.split("\n"):
        say(line, stream)


def warn(text: str) -> None:
    say(f"Warning: {text}", sys.stderr)


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Prints each warning as one line of plain text, without the line of source that gave it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield
