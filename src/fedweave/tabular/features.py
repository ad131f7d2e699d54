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


class Binned(Number, frozen=True, tag="binned", kw_only=True):
    """A number as trees read it: how many `edges` it has reached. What is missing has the last bin.

    The centre and the scale only describe the column.
    """

    edges: tuple[Annotated[tuple[float, ...], msgspec.Meta(max_length=254)], ...]  # by element

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.periods or self.bounds or not 0 < len(self.edges) == math.prod(self.shape):
            raise ValueError("The edges do not fit the column")
        if not all(np.all(np.less(each[:-1], each[1:])) for each in self.edges):
            raise ValueError("The edges are not in rising order")

    @property
    def bins(self) -> list[int]:
        return [len(each) + 2 for each in self.edges]

    @property
    def width(self) -> int:
        return len(self.edges)

    def encode(self, values: Array) -> Array:
        x = _numbers(self.column, values, self.shape)
        # NaN sorts after infinity, so it alone passes this last edge.
        pairs = zip(self.edges, x.T, strict=True)
        found = [np.searchsorted([*edges, np.inf], each, "right") for edges, each in pairs]
        return np.stack(found, 1)


class CodedLabel(Category, frozen=True, tag="coded"):
    """A label as trees read it: its position. Any other label, or none, has the last bin."""

    @property
    def bins(self) -> list[int]:
        return [len(self.labels) + 1]

    @property
    def width(self) -> int:
        return 1

    def encode(self, values: Array) -> Array:
        codes = codes_of(self.column, values, self.labels)
        return np.where(codes < 0, len(self.labels), codes)[:, None]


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
    inputs: Annotated[
        tuple[Number | Category | Binned | CodedLabel, ...], msgspec.Meta(min_length=1)
    ]
    target: Quantity | Classes

    def __post_init__(self) -> None:
        if any(isinstance(each, Binned | CodedLabel) != self.is_binned for each in self.inputs):
            raise ValueError("Some inputs are binned, and others are not")

    @property
    def width(self) -> int:
        return sum(each.width for each in self.inputs)

    @property
    def is_binned(self) -> bool:
        return isinstance(self.inputs[0], Binned | CodedLabel)

    @property
    def dtypes(self) -> dict[str, Any]:
        """For `ClientData.map`, which would otherwise widen bins to 32 bits."""
        if not self.is_binned:
            return {}
        labels = (len(each.labels) for each in self.inputs if isinstance(each, CodedLabel))
        return {"x": np.min_scalar_type(max(labels, default=0))}

    def x(self, rows: Rows) -> Array:
        parts = [each.encode(rows[each.column]) for each in self.inputs]
        return np.hstack(parts, dtype=self.dtypes.get("x", np.float32), casting="unsafe")

    def encode(self, rows: Rows) -> dict[str, Array]:
        return {"x": self.x(rows), "y": self.target.encode(rows[self.target.column])}

    def apply(self, data: ClientData) -> ClientData:
        """The same clients and rows, with the columns `x` and `y`."""
        return data.map(self.encode, self.dtypes)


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
