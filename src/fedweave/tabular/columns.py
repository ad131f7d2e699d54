"""Which columns of a table a model can use, and which rows have a usable target."""

import fedweave as fw
from fedweave.data import ClientData
from fedweave.errors import FedweaveValueError
from fedweave.names import Names, quoted
from fedweave.tabular.features import UNKNOWN, Classes, present
from fedweave.types import TEXT, Array, StructType


def usable_columns(data: ClientData) -> dict[str, fw.TensorType]:
    """Those of numbers, or of one text in each row. A table's come in the order of its file."""
    elements = data.batch_type.elements if isinstance(data.batch_type, StructType) else ()
    types = {
        name: type_
        for name, type_ in elements
        if name is not None and isinstance(type_, fw.TensorType) and all(type_.shape[1:])
        if type_.dtype.kind != "c" and (type_.dtype != TEXT or len(type_.shape) == 1)
    }
    return {name: types[name] for name in (data.schema.columns if data.schema else types)}


def text_columns(data: ClientData) -> list[str]:
    return [name for name, type_ in usable_columns(data).items() if type_.dtype == TEXT]


def with_target(data: ClientData, target: str, labels: tuple[str, ...] = ()) -> ClientData:
    """The rows that have a target, and one of `labels` if there are any."""
    return data if (kept := has_target(data, target, labels)).all() else data.take(kept)


def has_target(data: ClientData, target: str, labels: tuple[str, ...] = ()) -> Array:
    missing, unlisted = _unusable(data, target, labels)
    return ~(missing | unlisted)


def left_out(data: ClientData, target: str, labels: tuple[str, ...] = ()) -> list[str]:
    """Says how many rows `with_target` leaves out, and raises if that is all of them."""
    missing, unlisted = _unusable(data, target, labels)
    if (missing | unlisted).all():
        raise FedweaveValueError(f"No row has a usable value of the target {quoted(target)}.")
    return [
        f"Left out {count:,} row{'s' * (count > 1)} with {why} of {quoted(target)}."
        for lost, why in [(missing, "no value"), (unlisted, "an undeclared label")]
        if (count := int(lost.sum()))
    ]


def _unusable(data: ClientData, target: str, labels: tuple[str, ...]) -> tuple[Array, Array]:
    Names(list(usable_columns(data)), "The data").find(target, "which is the target")
    values = data.column(target)
    if values.size != len(values):
        raise FedweaveValueError(
            f"The target {quoted(target)} has the shape {list(values.shape[1:])} in each row. "
            "A built-in model predicts one number or label."
        )
    missing = ~present(values.ravel())
    return missing, Classes(target, labels).encode(values) == UNKNOWN if labels else missing & False
