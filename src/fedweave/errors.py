"""The errors that a user can cause, and the user's line that each one names."""

import contextlib
import functools
import inspect
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from types import FrameType
from typing import Any, NamedTuple

_FRAMEWORKS = {"flax", "jax", "keras", "numpy", "optax", "tensorflow", "torch"}
LIBRARIES = {"fedweave", *_FRAMEWORKS, *sys.stdlib_module_names}


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    @staticmethod
    def of(function: Callable[..., Any]) -> "Location | None":
        """Where a Python function is defined."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        return code and Location(code.co_filename, code.co_firstlineno)

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


def user_line(error: BaseException | None = None) -> Location | None:
    """The innermost line outside our libraries: on the way to `error`, or else to here."""
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe(1))
    if error is not None:
        below = reversed(list(traceback.walk_tb(error.__traceback__)))
        # Other installed packages come last, but are not ruled out: the user's may be one.
        frames = [*sorted(below, key=lambda at: "-packages" in at[0].f_code.co_filename), *frames]
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            return Location(frame.f_code.co_filename, line)
    return None


def printable(text: object) -> str:
    """With control characters escaped, so that a terminal shows them as text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class FedweaveError(Exception):
    """The base of every error that a program, its arguments or its data can cause.

    Each error is also the built-in that Python would raise, such as `TypeError`, `ValueError` or
    `KeyError`, so either kind of `except` catches it. Its text ends with the line of your code
    that led to it.

    Attributes:
        message: What is wrong, and usually how to fix it.
        location: The `file` and `line` in your code, or None if there is none.

    Examples:
        >>> try:
        ...     fw.to_type("<a=int32>")["b"]
        ... except fw.FedweaveError as error:
        ...     print(isinstance(error, KeyError), error.message)
        True No field of <a=int32> is named 'b'.
    """

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location or user_line()

    def add_context(self, where: str) -> None:
        self.message += f"\n  {where}"

    def __reduce__(self) -> Any:
        """Without `__init__`, whose arguments differ in an adopted error. Ray's workers send it."""
        return type(self).__new__, (type(self), *self.args), vars(self)

    def __str__(self) -> str:
        text = self.message + (f"\n  at {self.location}" if self.location else "")
        return "\n".join(map(printable, text.split("\n")))  # It may quote any path or value.


class FedweaveTypeError(FedweaveError, TypeError):
    """An ill-typed program, or an argument of the wrong type."""


class FedweaveValueError(FedweaveError, ValueError):
    """An argument or data of the right type, with a value that cannot be used."""


class FedweaveIndexError(FedweaveError, IndexError):
    """A position that is out of range."""


class FedweaveKeyError(FedweaveError, KeyError):
    """An unknown name of a field, a column or a client."""


class FedweaveAttributeError(FedweaveError, AttributeError):
    """An unknown field, asked for as an attribute."""


class FedweaveRuntimeError(FedweaveError, RuntimeError):
    """A failure that no single argument causes, such as a closed executor or a full disk."""


class _MissingAttributeError(FedweaveTypeError, AttributeError):
    """A program selects a field that its type lacks, as an attribute."""


class _MissingIndexError(FedweaveTypeError, IndexError):
    """A program selects a field that its type lacks, by position."""


class _MissingKeyError(FedweaveTypeError, KeyError):
    """A program selects a field that its type lacks, by name."""


class _UnfitValueError(FedweaveTypeError, ValueError):
    """A type is written with a dtype, a shape or notation that is not valid."""


def ill_typed(usual: type[BaseException]) -> type[FedweaveTypeError]:
    """The TypeError for an ill-typed program that is also the `usual` error, such as KeyError."""
    kinds = (_MissingAttributeError, _MissingIndexError, _MissingKeyError, _UnfitValueError)
    return next((k for k in kinds if issubclass(usual, k.__bases__[1])), FedweaveTypeError)


def adopted(error: Exception, message: str, location: Location | None) -> FedweaveError:
    """A FedweaveError for what a user's own code raised, of that class too, with its attributes."""
    try:
        kind = _also(type(error))  # type: ignore[arg-type]
        twin = kind.__new__(kind, *error.args)
    except TypeError:  # a class that allows no subclass
        return FedweaveRuntimeError(message, location)
    for name, _ in inspect.getmembers(type(error), inspect.ismemberdescriptor):
        with contextlib.suppress(AttributeError):  # unset or read-only
            setattr(twin, name, getattr(error, name))
    vars(twin).update(vars(error), message=message, location=location)
    twin.args = error.args
    return twin


@functools.cache
def _also(kind: type) -> type[FedweaveError]:
    if issubclass(kind, StopIteration):  # it would quietly end whichever loop it met first
        return FedweaveRuntimeError
    return type(kind.__name__, (FedweaveError, kind), {"__module__": kind.__module__})


def require_count(name: str, value: object, least: int = 0) -> int:
    """`value`, which a user gave for `name`, as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise FedweaveTypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < least:
        raise FedweaveValueError(f"{name} must be at least {least}, got {value}.")
    return int(value)


def require_number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """`value`, which a user gave for `name`, as a float in an interval such as `"[0, 1)"`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FedweaveTypeError(f"{name} must be a number, got {value!r}.")
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    closed = (number == low and interval[0] == "[") or (number == high and interval[-1] == "]")
    if not (low < number < high or closed):
        raise FedweaveValueError(f"{name} must lie in {interval}, got {value}.")
    return number


def require_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which a user gave for `name`, as one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise FedweaveValueError(f"{name} must be {', '.join(others)} or {last}, got {value!r}.")
    return value
