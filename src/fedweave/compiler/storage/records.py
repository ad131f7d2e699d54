"""The headers of stored programs and values, which `docs/format.md` explains.

What is released here is read forever: change nothing without a new version and a migration.
A record's stored tag is its class's name without `Record`, in lower case.
"""

from typing import Annotated, Literal

import msgspec

from fedweave.ir.private.mechanisms import Mechanism

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Tagged(_Strict, tag_field="is", tag=lambda name: name.removesuffix("Record").lower()):
    pass


class TypeRecord(_Strict):
    """`ragged` and `sparse` count the structs in `notation`, in the order in which they close."""

    notation: str
    ragged: list[Index] = []
    sparse: list[Index] = []


class TensorRecord(_Tagged):
    shape: list[Index]
    dtype: str
    blob: Index


class SequenceRecord(_Tagged):
    """The elements of a sequence, or the members of a value at the clients, each as its leaves."""

    elements: "list[list[Leaf]]"


Leaf = TensorRecord | SequenceRecord


class ValueRecord(_Tagged):
    type: TypeRecord
    leaves: list[Leaf]
    clients: Index | None = None


class ModuleRecord(_Strict):
    blob: Index
    constants: list[TensorRecord]
    inputs: list[tuple[str, list[Index | str]]]
    outputs: list[tuple[str, list[Index | str]]]
    kept: list[Index]
    convention: Index


class StableHloRecord(_Tagged):
    name: str
    type: Index
    signature: list[list[Index | str]]
    exact: ModuleRecord
    masked: ModuleRecord | str
    checks: list[str] = []
    cost: float | None = None


class HostRecord(_Tagged):
    name: str
    type: Index


class VariableRecord(_Tagged):
    number: Index


class SelectionRecord(_Tagged):
    source: "ExpressionRecord"
    index: Index


class StructRecord(_Tagged):
    elements: "list[tuple[str | None, ExpressionRecord]]"


class KernelRecord(_Tagged):
    number: Index


class IntrinsicRecord(_Tagged):
    name: str
    parameter: Index | None
    placement: Literal["SERVER", "CLIENTS"] | None = None
    shape: list[Index] | None = None
    all_equal: bool = False
    mechanism: Mechanism | None = None  # since version 2


Callee = VariableRecord | SelectionRecord | KernelRecord | IntrinsicRecord


class FunctionRecord(_Tagged):
    """Its parameter and then each call's result take the next free numbers as variables."""

    type: Index
    calls: "list[tuple[Callee, ExpressionRecord | None]]"
    result: "ExpressionRecord"


ExpressionRecord = Callee | StructRecord | TensorRecord | FunctionRecord


class ComputationRecord(_Strict):
    """`arguments` name those of a Python call. If `spread`, they are the parameter's fields."""

    name: str
    body: FunctionRecord | KernelRecord
    arguments: list[str | None]
    spread: bool


AnyKernel = StableHloRecord | HostRecord


class ProgramRecord(_Tagged):
    kind: Literal["computation", "iterative_process", "learning_process"]
    computations: dict[str, ComputationRecord]
    types: list[TypeRecord]
    kernels: list[AnyKernel]
