"""Types and values, as records and blobs."""

import hashlib
import io
import itertools
import json
import math
import weakref
from typing import Any

import numpy as np

from fedweave.backends.arguments import Arguments, to_result
from fedweave.backends.shards import tables
from fedweave.compiler.storage import envelope, records
from fedweave.errors import FedweaveError, FedweaveTypeError, FedweaveValueError
from fedweave.types import (
    TEXT,
    AbstractType,
    Array,
    FederatedType,
    FunctionType,
    PlacementType,
    Ragged,
    SequenceType,
    Sparse,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    containers,
    infer_type,
    require_assignable,
    to_type,
    transform_type,
)

_NO_VALUES = {FunctionType, AbstractType, PlacementType}
_LARGE = 1 << 16  # bytes of a blob that is worth not copying

# The large constants of every program that is loaded, by their hashes.
_constants = weakref.WeakValueDictionary[Any, Array]()


def encode_value(value: Any, type_spec: Any = None) -> bytes:
    """Turns data into bytes that hold its type and no Python.

    Args:
        value: Arrays, text or sequences, in any containers.
        type_spec: Its type, in any form that `fw.to_type` takes. By default it is inferred.

    Returns:
        Bytes for `decode_value`.

    Raises:
        TypeError: If the type is that of a function, or the value does not have it.

    Examples:
        >>> data = fw.compiler.encode_value({"rows": 3}, "<rows=int64>")
        >>> print(fw.compiler.decode_value(data).rows)
        3
    """
    type_ = infer_type(value) if type_spec is None else to_type(type_spec)
    if type_.kinds & _NO_VALUES:
        raise FedweaveTypeError(f"{type_} is not data. Store a computation with fw.save.")
    given, blobs = Arguments(value, type_), Blobs()
    leaves = [
        blobs.put_all(own.member, ([leaf[k]] for k in range(given.num_clients or 0)))
        if isinstance(own, FederatedType) and own.per_client
        else blobs.put(_member(own), leaf)
        for own, leaf in zip(type_.leaves, given.leaves, strict=True)
    ]
    record = records.ValueRecord(write_type(type_), leaves, given.num_clients)
    return b"".join(envelope.seal(record, blobs.data).pieces)


def decode_value(data: bytes) -> Any:
    """Turns the bytes of `encode_value` back into data.

    Args:
        data: What `encode_value` gave.

    Returns:
        The value. Structs come back as `fw.Struct`, `fw.Ragged` or `fw.Sparse`.

    Raises:
        ValueError: If the bytes are damaged, or hold something else.
    """
    try:
        _, record, stored = envelope.unseal(io.BytesIO(data), records.ValueRecord)
        type_, blobs = read_type(record.type), Blobs(stored)
        if type_.kinds & _NO_VALUES or len(record.leaves) != len(type_.leaves):
            raise FedweaveValueError(f"it does not hold a value of type {type_}")
        leaves = []
        for own, leaf in zip(type_.leaves, record.leaves, strict=True):
            if isinstance(own, FederatedType) and own.per_client:
                leaves.append([member for [member] in blobs.get(SequenceType(own.member), leaf)])
                if len(leaves[-1]) != record.clients:
                    raise FedweaveValueError("its values disagree on the number of clients")
            else:
                leaves.append(blobs.get(_member(own), leaf))
        return to_result(type_, leaves, lambda: record.clients or 0)
    except FedweaveError as error:
        raise FedweaveValueError(f"Cannot decode the value: {error.message.rstrip('.')}.") from None


def _member(leaf: Type) -> Type:
    return leaf.member if isinstance(leaf, FederatedType) else leaf


def write_type(type_: Type) -> records.TypeRecord:
    kinds: list[type] = []

    def note(part: Type) -> None:
        if isinstance(part, StructType):
            kinds.append(containers.python_class(part.container))

    transform_type(type_, note)
    ragged, sparse = (
        [n for n, kind in enumerate(kinds) if kind is own] for own in (Ragged, Sparse)
    )
    return records.TypeRecord(str(type_), ragged, sparse)


def read_type(record: records.TypeRecord) -> Type:
    kinds = dict.fromkeys(record.ragged, Ragged) | dict.fromkeys(record.sparse, Sparse)
    numbers = itertools.count()

    def restore(part: Type) -> Type | None:
        if isinstance(part, StructType) and (kind := kinds.get(next(numbers))):
            if kind is Ragged and len(part) == 2 and isinstance(splits := part[1], StructType):
                part = part.with_children([part[0], StructWithPythonType(splits, tuple)])
            return StructWithPythonType(part, kind)
        return None

    return transform_type(record.notation, restore) if kinds else to_type(record.notation)


class Blobs:
    """The bytes that records point to. Equal tensors are stored once, and read once."""

    def __init__(self, data: list[Any] | None = None) -> None:
        self.data = data or []
        self._numbers: dict[Any, int] = {}
        self._texts: dict[int, Array] = {}

    def put(self, type_: Type, leaf: Any) -> Any:
        if isinstance(type_, SequenceType):
            return self.put_all(type_.element, leaf)
        assert isinstance(type_, TensorType)
        text = type_.dtype == TEXT
        array = np.asarray(leaf, object if text else type_.dtype.newbyteorder("<"))
        blob: Any
        key: Any
        if text or array.nbytes < _LARGE:
            key = blob = json.dumps(array.ravel().tolist()).encode() if text else array.tobytes()
        else:
            blob = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data.toreadonly()
            key = len(blob), hashlib.sha256(blob).digest()
        if key not in self._numbers:
            self._numbers[key] = self.add(blob)
        return records.TensorRecord(list(array.shape), type_.dtype_name, self._numbers[key])

    def put_all(self, element: Type, elements: Any) -> records.SequenceRecord:
        stored = [list(map(self.put, element.leaves, each)) for each in elements]
        return records.SequenceRecord(stored)

    def add(self, blob: bytes) -> int:
        self.data.append(blob)
        return len(self.data) - 1

    def get(self, type_: Type, record: records.Leaf) -> Any:
        if isinstance(record, records.TensorRecord):
            require_assignable(type_, TensorType(record.dtype, record.shape), "a tensor")
            return self.tensor(record)
        if not isinstance(type_, SequenceType):
            raise FedweaveValueError(f"it has a sequence in place of {type_}")
        leaves = type_.element.leaves
        if any(len(element) != len(leaves) for element in record.elements):
            raise FedweaveValueError(f"it has an element that is no {type_.element}")
        return [list(map(self.get, leaves, element)) for element in record.elements]

    def tensor(self, record: records.TensorRecord) -> Array:
        type_, blob = TensorType(record.dtype, record.shape), item(self.data, record.blob, "blob")
        try:
            if type_.dtype == TEXT:
                flat = self._text(record.blob)
            else:
                flat = np.frombuffer(blob, type_.dtype.newbyteorder("<")).view(type_.dtype)
            if flat.size != math.prod(record.shape[:65]):
                raise ValueError(f"it has {flat.size} items")
            if type_.dtype == bool and flat.view(np.uint8).max(initial=0) > 1:
                raise ValueError("a boolean is 0 or 1")
            return flat.reshape(record.shape)
        except (ValueError, RecursionError) as error:
            raise FedweaveValueError(f"a blob does not hold a {type_} ({error})") from None

    def constant(self, record: records.TensorRecord) -> Array:
        """A kernel's tensor. A large one is held once in a process, where XLA can read it."""
        array, blob = self.tensor(record), self.data[record.blob]
        if not isinstance(blob, bytes) or len(blob) < _LARGE or array.dtype == TEXT:
            return array
        key = hashlib.sha256(blob).digest(), array.dtype, array.shape
        if (shared := _constants.get(key)) is None:
            shared = _constants[key] = tables.blank(array.shape, array.dtype)
            shared[...], shared.flags.writeable = array, False
        return shared

    def _text(self, number: int) -> Array:
        if number not in self._texts:
            items = json.loads(self.data[number])
            if not isinstance(items, list) or not all(isinstance(each, str) for each in items):
                raise ValueError("text is a JSON list of strings")
            self._texts[number] = np.array(items, object)
        return self._texts[number]


def item(table: list[Any], number: int, what: str) -> Any:
    if number >= len(table):
        raise FedweaveValueError(f"it refers to {what} {number}, and has only {len(table)}")
    return table[number]
