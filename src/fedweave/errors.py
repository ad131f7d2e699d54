"""The errors that a user can cause, and the user's line that each one names."""

import contextlib
import functools
import inspect
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable, Iterable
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


class FedweaveError(Exception):
    """A mistake in a program, its arguments or its data. It names the user's line."""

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
        return self.message + (f"\n  at {self.location}" if self.location else "")


class FedweaveTypeError(FedweaveError, TypeError):
    pass


class FedweaveValueError(FedweaveError, ValueError):
    pass


class FedweaveIndexError(FedweaveError, IndexError):
    pass


class FedweaveKeyError(FedweaveError, KeyError):
    pass


class FedweaveAttributeError(FedweaveError, AttributeError):
    pass


class FedweaveRuntimeError(FedweaveError, RuntimeError):
    pass


class _MissingAttributeError(FedweaveTypeError, AttributeError):
    pass


class _MissingIndexError(FedweaveTypeError, IndexError):
    pass


class _MissingKeyError(FedweaveTypeError, KeyError):
    pass


class _UnfitValueError(FedweaveTypeError, ValueError):
    pass


def ill_typed(habit: type[BaseException]) -> type[FedweaveTypeError]:
    """The TypeError of an ill-typed program that is also what Python's `habit` expects."""
    kinds = (_MissingAttributeError, _MissingIndexError, _MissingKeyError, _UnfitValueError)
    return next((k for k in kinds if issubclass(habit, k.__bases__[1])), FedweaveTypeError)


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
        raise FedweaveTypeError(f"{name} must be a whole number, found {value!r}.")
    if int(value) < least:
        raise FedweaveValueError(f"{name} must be at least {least}, found {value}.")
    return int(value)


def require_number(name: str, value: Any, interval: str = "(0, inf)") -> float:
    """`value`, which a user gave for `name`, as a float in an interval such as `"[0, 1)"`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise FedweaveTypeError(f"{name} must be a number, found {value!r}.")
    number, (low, high) = float(value), map(float, interval[1:-1].split(","))
    closed = (number == low and interval[0] == "[") or (number == high and interval[-1] == "]")
    if not (low < number < high or closed):
        raise FedweaveValueError(f"{name} must lie in {interval}, found {value}.")
    return number
