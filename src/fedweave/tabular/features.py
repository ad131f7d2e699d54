"""How a row becomes a model's inputs and target. It is plain data, and is stored with the weights.

Nothing here looks beyond the row in hand, so each client can apply it alone.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from fedweave.data import ClientData
from fedweave.data.tables.spellings import label_key
from fedweave.errors import FedweaveValueError
from fedweave.names import quoted
from fedweave.types import Array

Rows = Mapping[str, Array]
Positive = Annotated[float, msgspec.Meta(gt=0)]

UNKNOWN, ABSENT = -1, -2  # the codes of a label that is not listed, and of none
_FARTHEST = 1e6  # from the centre, in scales, so that float32 arithmetic stays finite


class _Encoding(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="kind"
):
    column: str


class Number(_Encoding, frozen=True, tag="number"):
    """A number, a date in days, or an array. What is missing is put at the centre."""

    centre: tuple[float, ...]  # one for all of an array's elements, or one for each
    scale: tuple[Positive, ...]
    shape: tuple[int, ...] = ()
    bounds: tuple[float, float] | None = None
    periods: tuple[Positive, ...] = ()  # each adds a sine and a cosine
    gaps: bool = False  # adds an input that is 1 where the value is missing

    def __post_init__(self) -> None:
        if not {len(self.centre), len(self.scale)} <= {1, math.prod(self.shape)}:
            raise ValueError("The centre and the scale do not fit the shape")

    @property
    def width(self) -> int:
        return math.prod(self.shape) * (1 + 2 * len(self.periods)) + self.gaps

    def encode(self, values: Array) -> Array:
        x = _numbers(self.column, values, self.shape)
        absent = np.isnan(x)
        x = x if self.bounds is None else np.clip(x, *self.bounds)
        parts = [np.clip((x - self.centre) / self.scale, -_FARTHEST, _FARTHEST)]
        parts += [wave(2 * np.pi * x / days) for days in self.periods for wave in (np.sin, np.cos)]
        parts = [np.where(absent, 0, part) for part in parts]
        return np.hstack(parts + [absent.any(1, keepdims=True)] * self.gaps, dtype=np.float32)


class Category(_Encoding, frozen=True, tag="category"):
    """An input for each label. Any other label sets none of them."""

    labels: tuple[str, ...]
    gaps: bool = False

    @property
    def width(self) -> int:
        return len(self.labels) + self.gaps

    def encode(self, values: Array) -> Array:
        codes = codes_of(self.column, values, self.labels)
        return codes[:, None] == [*range(len(self.labels)), *[ABSENT] * self.gaps]


class Quantity(_Encoding, frozen=True, tag="quantity"):
    """The target of a regression."""

    centre: float
    scale: Positive

    def encode(self, values: Array) -> Array:
        scaled = (_numbers(self.column, values, ())[:, 0] - self.centre) / self.scale
        return np.clip(scaled, -_FARTHEST, _FARTHEST).astype(np.float32)


class Classes(_Encoding, frozen=True, tag="classes"):
    """The target of a classification. With `positive`, those values are class 1, and the rest 0."""

    labels: Annotated[tuple[str, ...], msgspec.Meta(min_length=2)]
    positive: tuple[str, ...] = ()

    def encode(self, values: Array) -> Array:
        codes = codes_of(self.column, values, self.positive or self.labels)
        return (codes >= 0).astype(np.int32) if self.positive else codes


class Features(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    inputs: Annotated[tuple[Number | Category, ...], msgspec.Meta(min_length=1)]
    target: Quantity | Classes

    @property
    def width(self) -> int:
        return sum(each.width for each in self.inputs)

    def x(self, rows: Rows) -> Array:
        return np.hstack([each.encode(rows[each.column]) for each in self.inputs], dtype=np.float32)

    def encode(self, rows: Rows) -> dict[str, Array]:
        return {"x": self.x(rows), "y": self.target.encode(rows[self.target.column])}

    def apply(self, data: ClientData) -> ClientData:
        """The same clients and rows, with the columns `x` and `y`."""
        return data.map(self.encode)


def present(values: Array) -> Array:
    found: Array = values != "" if values.dtype == object else np.isfinite(values)
    return found


def as_labels(values: Array) -> Array:
    """Text as it is, and numbers spelled out, with "" for a missing one."""
    if values.dtype == object:
        return values
    distinct, inverse = np.unique(values, return_inverse=True)
    if values.dtype.kind in "biu":
        spelled = [str(int(number)) for number in distinct]
    else:  # Adding zero turns -0 into 0.
        spelled = [np.format_float_positional(number + 0, trim="-") for number in distinct]
    return np.where(present(distinct), np.array(spelled, object), "")[inverse]


def codes_of(name: str, values: Array, labels: Sequence[str]) -> Array:
    _require_shape(name, values, ())
    return np.fromiter(map(_coder(labels), as_labels(values.ravel())), np.int32, len(values))


def _coder(labels: Sequence[str]) -> Callable[[str], int]:
    exact = {label: code for code, label in enumerate(labels)} | {"": ABSENT}
    loose = {label_key(label): code for label, code in exact.items()}
    return functools.cache(lambda text: exact.get(text, loose.get(label_key(text), UNKNOWN)))


def _numbers(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    if values.dtype == object:
        raise FedweaveValueError(f"The column {quoted(name)} must hold numbers, but holds text.")
    _require_shape(name, values, shape)
    x = values.reshape(len(values), math.prod(shape)).astype(np.float64)
    return np.where(np.isfinite(x), x, np.nan)


def _require_shape(name: str, values: Any, shape: tuple[int, ...]) -> None:
    if math.prod(values.shape[1:]) != math.prod(shape):
        raise FedweaveValueError(
            f"The column {quoted(name)} must have the shape {list(shape)} in each row, "
            f"found {list(values.shape[1:])}."
        )
