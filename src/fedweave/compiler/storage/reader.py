"""Records to computations, trusting nothing in them.

The records are a tree in call-dominant form, so a file cannot call its own functions, and cannot
make a small header stand for a large program. Only types are shared, and their uses are counted.
An error's message completes "Cannot load X:".
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fedweave.compiler.storage import records
from fedweave.compiler.storage.encoding import Blobs, item, read_type
from fedweave.compiler.storage.writer import as_loaded
from fedweave.errors import FedweaveValueError
from fedweave.ir.checker import check
from fedweave.ir.expressions import (
    Call,
    Expression,
    Intrinsic,
    Kernel,
    Lambda,
    Literal,
    Selection,
    Tuple,
    Variable,
    block,
)
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.placements import CLIENT_INDEX, ENTROPY, EVAL, VALUE, ZIP
from fedweave.kernels.base import Check, LocalFunction
from fedweave.kernels.jax.export.saved_function import SavedFunction
from fedweave.kernels.jax.export.stablehlo import HloModule
from fedweave.kernels.jax.export.trial import screen
from fedweave.language.computation import Computation
from fedweave.language.parameters import Packing
from fedweave.types import (
    AbstractType,
    FunctionType,
    Placement,
    PlacementType,
    StructType,
    TensorType,
    Type,
)
from fedweave.types.notation import MAX_DEPTH

MAX_TYPE_PARTS = 10_000_000  # over all of a program's expressions
MAX_TYPE_TEXT = 8 << 20

Hosts = Callable[[str, FunctionType], LocalFunction]


class Reader:
    def __init__(self, program: records.ProgramRecord, blobs: list[bytes], hosts: Hosts) -> None:
        _require(
            sum(len(record.notation) for record in program.types) <= MAX_TYPE_TEXT,
            f"its types are too large: they have over {MAX_TYPE_TEXT:,} characters",
        )
        self._blobs, self._codes = Blobs(blobs), set[int]()
        self._sizes: dict[int, tuple[int, Type]] = {}
        self._spent = 0
        self._types = list(map(read_type, program.types))
        for type_ in self._types:
            _require(not type_.kinds & {AbstractType, PlacementType}, "a type has no values")
        functions = [self._kernel(record, hosts) for record in program.kernels]
        screen(blobs[number] for number in self._codes)
        self.custom_calls = {
            call for each in functions if isinstance(each, SavedFunction) for call in each.verify()
        }
        self._kernels = list(map(Kernel, functions))
        self._variables: list[Variable] = []

    def computation(self, record: records.ComputationRecord) -> Computation:
        self._variables = []
        program = self._expression(record.body, 0)
        check(program)
        as_loaded.add(program)
        parameter = self._function_type(program.type).parameter
        _require(not record.spread or isinstance(parameter, StructType), "no struct to spread")
        packing = Packing(parameter, record.arguments, 0 if record.spread else None)
        computation = Computation(program, packing)
        computation.__name__ = record.name
        return computation

    def _expression(self, record: records.ExpressionRecord, depth: int) -> Expression:
        _require(depth <= MAX_DEPTH, f"it is nested too deeply: over {MAX_DEPTH} levels")
        expression = self._node(record, depth + 1)
        self._spend(expression.type)
        return expression

    def _node(self, record: records.ExpressionRecord, depth: int) -> Expression:
        match record:
            case records.VariableRecord(number):
                return item(self._variables, number, "variable")
            case records.SelectionRecord(records.VariableRecord(number), index):
                return self._selection(item(self._variables, number, "variable"), index)
            case records.SelectionRecord(source, index):
                return self._selection(self._expression(source, depth), index)
            case records.StructRecord(fields):
                elements = tuple(self._expression(element, depth) for _, element in fields)
                layout = StructType((n, e.type) for (n, _), e in zip(fields, elements, strict=True))
                return Tuple(elements, layout)
            case records.TensorRecord(shape, dtype):
                return Literal(self._blobs.tensor(record), TensorType(dtype, shape))
            case records.KernelRecord(number):
                return item(self._kernels, number, "kernel")
            case records.IntrinsicRecord():
                return self._intrinsic(record)
        return self._function(record, depth)

    def _selection(self, source: Expression, index: int) -> Selection:
        _require(isinstance(source.type, StructType), "it selects from what is no struct")
        return Selection(source, index)

    def _function(self, record: records.FunctionRecord, depth: int) -> Lambda:
        type_ = self._function_type(item(self._types, record.type, "type"))
        parameter, bindings = type_.parameter and self._bind(type_.parameter), []
        for callee, given in record.calls:
            function = self._expression(callee, depth)
            self._function_type(function.type)
            _require(not isinstance(_root(function), Tuple), "it calls a function of its own")
            call = Call(function, None if given is None else self._expression(given, depth))
            bindings.append((self._bind(call.type), call))
        return Lambda(
            parameter, block(bindings, self._expression(record.result, depth)), type_.result
        )

    def _bind(self, type_: Type) -> Variable:
        self._variables.append(Variable(type_))
        return self._variables[-1]

    def _intrinsic(self, record: records.IntrinsicRecord) -> Intrinsic:
        _require(record.name in OPERATORS, f"it calls {record.name[:60]!r}, which is no operator")
        operator = OPERATORS[record.name]
        _require(
            (record.placement is not None) == (operator in (VALUE, EVAL, ENTROPY))
            and (record.shape is not None) == (operator is ENTROPY)
            and (record.parameter is None) == (operator in (ENTROPY, CLIENT_INDEX))
            and (operator is ZIP or not record.all_equal)
            and isinstance(record.mechanism, operator.mechanism or type(None)),
            f"it gives {record.name} the wrong options",
        )
        options: list[Any] = [True] if record.all_equal else []
        options += [] if record.placement is None else [Placement(record.placement)]
        options += [] if record.shape is None else [tuple(record.shape)]
        options += [] if record.mechanism is None else [record.mechanism]
        parameter = (
            None if record.parameter is None else item(self._types, record.parameter, "type")
        )
        return operator.at(parameter, *options)

    def _kernel(self, record: records.AnyKernel, hosts: Hosts) -> LocalFunction:
        type_ = self._function_type(item(self._types, record.type, "type"))
        self._spend(type_)
        if isinstance(record, records.HostRecord):
            return hosts(record.name, type_)
        return SavedFunction(
            record.name,
            type_,
            tuple(map(tuple, record.signature)),
            self._module(record.exact),
            record.masked if isinstance(record.masked, str) else self._module(record.masked),
            tuple(map(Check, record.checks)),
            math.inf if record.cost is None else record.cost,
        )

    def _module(self, record: records.ModuleRecord) -> HloModule:
        _require(record.blob not in self._codes, "two modules share their code")
        self._codes.add(record.blob)

        def specs(side: Sequence[Any]) -> list[Any]:
            return [(TensorType(dtype).dtype, shape) for dtype, shape in side]

        return HloModule(
            item(self._blobs.data, record.blob, "blob"),
            list(map(self._blobs.constant, record.constants)),
            specs(record.inputs),
            specs(record.outputs),
            record.kept,
            record.convention,
        )

    def _function_type(self, type_: Type) -> FunctionType:
        if not isinstance(type_, FunctionType):
            raise FedweaveValueError(f"it has {type_} in place of a function")
        return type_

    def _spend(self, type_: Type) -> None:
        self._spent += self._size(type_)
        _require(
            self._spent <= MAX_TYPE_PARTS,
            f"it is too large: its expressions' types have over {MAX_TYPE_PARTS:,} parts",
        )

    def _size(self, type_: Type) -> int:
        if id(type_) not in self._sizes:  # by identity, since hashing a type takes its whole size
            size = 1 + sum(map(self._size, type_.children))
            self._sizes[id(type_)] = size, type_
        return self._sizes[id(type_)][0]


def _root(expression: Expression) -> Expression:
    while isinstance(expression, Selection):
        expression = expression.source
    return expression


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise FedweaveValueError(fault)
