"""The headers of stored programs and values, in format version 1. `docs/format.md` explains them.

What is released here is read forever: change nothing without a new version and a migration.
"""

from typing import Annotated, Literal

import msgspec

Index = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class _Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Tagged(_Record, tag_field="is", tag=str.lower):
    pass


class Type(_Record):
    """`ragged` and `sparse` count the structs in `notation`, in the order in which they close."""

    notation: str
    ragged: list[Index] = []
    sparse: list[Index] = []


class Tensor(_Tagged):
    shape: list[Index]
    dtype: str
    blob: Index


class Sequence(_Tagged):
    """The elements of a sequence, or the members of a value at the clients, each as its leaves."""

    elements: "list[list[Tensor | Sequence]]"


class Value(_Tagged):
    type: Type
    leaves: list[Tensor | Sequence]
    clients: Index | None = None


class Module(_Record):
    blob: Index
    constants: list[Tensor]
    inputs: list[tuple[str, list[Index | str]]]
    outputs: list[tuple[str, list[Index | str]]]
    kept: list[Index]
    convention: Index


class StableHlo(_Tagged):
    name: str
    type: Index
    signature: list[list[Index | str]]
    exact: Module
    masked: Module | str
    checks: list[str] = []
    cost: float | None = None


class Host(_Tagged):
    name: str
    type: Index


class Variable(_Tagged):
    number: Index


class Selection(_Tagged):
    source: "Expression"
    index: Index


class Struct(_Tagged):
    elements: "list[tuple[str | None, Expression]]"


class Kernel(_Tagged):
    number: Index


class Intrinsic(_Tagged):
    name: str
    parameter: Index | None
    placement: Literal["SERVER", "CLIENTS"] | None = None
    shape: list[Index] | None = None
    all_equal: bool = False


class Function(_Tagged):
    """Its parameter and then each call's result take the next free numbers as variables."""

    type: Index
    calls: "list[tuple[Variable | Selection | Kernel | Intrinsic, Expression | None]]"
    result: "Expression"


Expression = Variable | Selection | Struct | Tensor | Kernel | Intrinsic | Function


class Computation(_Record):
    """`arguments` name those of a Python call. If `spread`, they are the parameter's fields."""

    name: str
    body: Function | Kernel
    arguments: list[str | None]
    spread: bool


class Program(_Tagged):
    kind: Literal["computation", "iterative_process", "learning_process"]
    computations: dict[str, Computation]
    types: list[Type]
    kernels: list[StableHlo | Host]
