"""A batch's text columns, such as a patient's id, as code that JAX traces sees them.

JAX has no text. So each such column keeps its place in the batch, and holds a stand-in that has no
arrays and raises if it is used.
"""

from typing import Any, NoReturn

import jax

import fedweave as fw
from fedweave.errors import FedweaveTypeError, ill_typed, user_line
from fedweave.types import TEXT, containers, field_path, values


class UnreadableText:
    """Unlike None, it does not compare unequal to every string, which would be silently wrong."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FedweaveTypeError(self._message(), user_line())

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ill_typed(AttributeError)(self._message(), user_line())

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse
    __len__ = __iter__ = __getitem__ = __contains__ = __array__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __matmul__ = __rmatmul__ = __truediv__ = __rtruediv__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<the text column {self._path}, which a compiled model cannot read>"

    def _message(self) -> str:
        return (
            f"{self._path} is text, which a compiled model cannot read. Give it as numbers: "
            "categories as codes, and texts as tokens padded to one length beside a mask."
        )


jax.tree_util.register_pytree_node(
    UnreadableText, lambda text: ((), text._path), lambda path, _: UnreadableText(path)
)


def is_text(type_: fw.Type) -> bool:
    return isinstance(type_, fw.TensorType) and type_.dtype == TEXT


def without_text(batch: Any, batch_type: fw.Type, path: str = "batch") -> Any:
    """`batch`, which may be a `Value`, with a stand-in for each text column of `batch_type`."""
    if is_text(batch_type):
        return UnreadableText(path)
    if not isinstance(batch_type, fw.StructType) or not any(map(is_text, batch_type.leaves)):
        return batch
    fields = batch if isinstance(batch, fw.Value) else values.fields(batch, batch_type, path)
    children = [
        without_text(fields[index], type_, field_path(path, name, index))
        for index, (name, type_) in enumerate(batch_type.elements)
    ]
    return containers.pack(batch_type.container, batch_type.names, children)


def traced_type(batch_type: fw.Type, path: str = "batch") -> fw.Type:
    """The type of what `without_text` gives."""
    if is_text(batch_type):
        return fw.infer_type(UnreadableText(path))
    if not isinstance(batch_type, fw.StructType) or not any(map(is_text, batch_type.leaves)):
        return batch_type
    return batch_type.with_children(
        traced_type(type_, field_path(path, name, index))
        for index, (name, type_) in enumerate(batch_type.elements)
    )


def numeric_columns(batch: Any, batch_type: fw.Type) -> list[Any]:
    """The columns that are not text, whether `batch` holds its text or stand-ins for it."""
    columns = values.flatten(batch, batch_type, "the model's argument", lambda leaf, *_: leaf)
    return [x for x, type_ in zip(columns, batch_type.leaves, strict=True) if not is_text(type_)]
