"""A kernel that holds StableHLO and no Python.

It has no trace left to mask, so the masked variant is stored beside the exact one. That variant
takes a live count for each symbol of the signature, after the leaves.
"""

import contextlib
import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, InconclusiveDimensionOperation

from fedweave.errors import FedweaveError, FedweaveTypeError, FedweaveValueError, Location
from fedweave.kernels.base import Check, Padded, Traceable
from fedweave.kernels.jax import symbols
from fedweave.kernels.jax.export import stablehlo
from fedweave.kernels.jax.export.stablehlo import HloModule
from fedweave.kernels.jax.function import JaxFunction
from fedweave.kernels.jax.masking.padding import LiveRows, Unmaskable
from fedweave.kernels.jax.replay import replay
from fedweave.types import TEXT, FunctionType, Leaves, TensorType, Type

_HOISTED_ITEMS = 256  # A larger constant is stored once, as a tensor, and not in each module.


@dataclass(eq=False)
class SavedFunction(Traceable):
    name: str
    type: FunctionType
    signature: symbols.Signature
    exact: HloModule
    masked: HloModule | str  # or why there is none
    checks: tuple[Check, ...] = ()
    cost: float = Traceable.cost

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        with jax.enable_x64(True):
            results, held = self._jitted(list(leaves))
        self.enforce(held, location)
        return results

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        arrays, shapes, rows = symbols.unpad(leaves)
        symbols.require_ties(self.name, self.type.parameter, self.signature, shapes)
        return self.apart(self._masked(leaves, arrays) if rows else self._exact(arrays))

    def verify(self) -> set[str]:
        """Raises unless its type, signature and modules agree. Gives their custom calls."""
        parameters = _arrays(self.type.parameter)
        results = [*_arrays(self.type.result), *[TensorType(bool)] * len(self.checks)]
        if len(self.signature) != len(parameters):
            raise FedweaveValueError("a kernel's signature does not fit its type")
        declared = [(leaf.dtype, s) for leaf, s in zip(parameters, self.signature, strict=True)]
        sides = [
            (parameters, declared),
            (parameters, self.exact.inputs),
            (results, self.exact.outputs),
        ]
        modules = [self.exact]
        if isinstance(self.masked, HloModule):
            names = leading(self.signature)
            counts = [TensorType("int32")] * len(names)
            sides += [([*parameters, *counts], self.masked.inputs), (results, self.masked.outputs)]
            modules.append(self.masked)
            if not set(leading([shape for _, shape in self.masked.outputs])) <= set(names):
                raise FedweaveValueError("a masked module gives rows that it does not take")
        for types, specs in sides:
            found = [
                TensorType(t, [None if isinstance(n, str) else n for n in s]) for t, s in specs
            ]
            if len(found) != len(types) or not all(
                map(TensorType.is_assignable_from, types, found)
            ):
                raise FedweaveValueError(f"a kernel's modules do not have its type, {self.type}")
        return set().union(*(module.custom_calls for module in modules))

    @functools.cached_property
    def _jitted(self) -> Any:
        return jax.jit(self.stage)

    def _exact(self, arrays: Leaves) -> Leaves:
        for array, (_, shape) in zip(arrays, self.exact.inputs, strict=True):
            for size, saved in zip(array.shape, shape, strict=True):
                if size == 0 and isinstance(saved, str) and saved.isidentifier():
                    raise FedweaveValueError(
                        f"{self.name} was saved for `?` sizes of at least 1, as it cannot be "
                        f"traced for less, but it is given the shape {array.shape}."
                    )
        return self.exact(*arrays)

    def _masked(self, leaves: Leaves, arrays: Leaves) -> Leaves:
        if isinstance(self.masked, str):
            raise Unmaskable(self.masked)
        if any(0 in array.shape[:1] for array in arrays):
            raise Unmaskable("an array with no rows")
        carrier = {
            shape[0]: leaf for shape, leaf in zip(self.signature, leaves, strict=True) if shape
        }
        counts = [
            leaf.live if isinstance(leaf := carrier[name], Padded) else leaf.shape[0]
            for name in leading(self.signature)
        ]
        outputs = self.masked(*arrays, *(jnp.asarray(count, jnp.int32) for count in counts))
        sources = [
            carrier[s[0]] if s and isinstance(s[0], str) else None for _, s in self.masked.outputs
        ]
        return [
            Padded(array, source.live) if isinstance(source, Padded) else array
            for array, source in zip(outputs, sources, strict=True)
        ]


def _arrays(type_: Type | None) -> Sequence[TensorType]:
    leaves = symbols.tensors(type_)
    if not all(isinstance(leaf, TensorType) and leaf.dtype != TEXT for leaf in leaves):
        raise FedweaveValueError(f"a JAX kernel cannot take or give {type_}")
    return leaves


def leading(signature: Sequence[Sequence[int | str]]) -> list[str]:
    return list(dict.fromkeys(s[0] for s in signature if s and isinstance(s[0], str)))


def saved(function: JaxFunction) -> SavedFunction:
    if obstacle := function.traces.obstacle:
        raise FedweaveTypeError(
            f"{function.name} cannot be saved, since this line needs the exact size of a `?`, and "
            "a saved program must take any size. Write x.shape[0] for len(x), jnp.where for an "
            "`if` on a size, and jnp.argsort of random numbers for a permutation, or declare a "
            "fixed size.",
            obstacle.location,
        )
    try:
        modules = _exact(function), _masked(function)
        result = SavedFunction(
            function.name,
            function.type,
            function.signature,
            *modules,
            function.checks,
            function.cost,
        )
        result.verify()
    except Exception as error:
        reason = error.message if isinstance(error, FedweaveError) else error
        raise FedweaveTypeError(
            f"{function.name} cannot be saved as StableHLO: {reason}\n"
            "Take callbacks, such as jax.debug.print, out of it, declare fixed sizes for what "
            "cannot be exported with a `?`, or make it a python_computation."
        ) from error
    return result


def _exact(function: JaxFunction) -> HloModule:
    # A symbol is at least 1. Where the function allows it, `n - 1` admits empty arrays too.
    def from_zero(names: Container[str]) -> ClosedJaxpr:
        return function.traces.again(
            [tuple(f"{n} - 1" if n in names else n for n in shape) for shape in function.signature]
        )

    names = dict.fromkeys(n for shape in function.signature for n in shape if isinstance(n, str))
    if names:
        with contextlib.suppress(Exception):
            return _exported(from_zero(names), [])
    allowed, module = list[str](), _exported(function.traces.first, [])
    for name in names if len(names) > 1 else ():
        with contextlib.suppress(Exception):
            module = _exported(from_zero([*allowed, name]), [])
            allowed.append(name)
    return module


def _masked(function: JaxFunction) -> HloModule | str:
    names = leading(function.signature)
    if not names or any(isinstance(size, str) for s in function.signature for size in s[1:]):
        return "a `?` that is not a leading size"
    try:
        return _exported(function.traces.first, names)
    except Unmaskable as refusal:
        return str(refusal)
    except InconclusiveDimensionOperation:
        return "a size that cannot be padded for every capacity"


def _exported(closed: ClosedJaxpr, masked: Sequence[str]) -> HloModule:
    large = [
        index
        for index, constant in enumerate(closed.consts)
        if np.size(constant) > _HOISTED_ITEMS and isinstance(constant.dtype, np.dtype)
    ]
    count = len(closed.in_avals)

    def function(*arguments: Any) -> Leaves:
        hoisted = dict(zip(large, arguments, strict=False))
        leaves, counts = arguments[len(large) :][:count], arguments[len(large) + count :]
        sizes = {str(leaf.shape[0]): leaf.shape[0] for leaf in leaves if leaf.shape}
        rows = {
            name: LiveRows(sizes[name], live) for name, live in zip(masked, counts, strict=True)
        }
        constants = [hoisted.get(index, constant) for index, constant in enumerate(closed.consts)]
        results = replay(closed, leaves, rows, constants)
        for array, aval in zip(results, closed.out_avals, strict=True):
            symbols.repad(array, aval.shape, rows)
        return results

    counts = [jax.ShapeDtypeStruct((), jnp.int32)] * len(masked)
    constants = [np.asarray(closed.consts[index]) for index in large]
    return stablehlo.export(function, constants, [*closed.in_avals, *counts])
