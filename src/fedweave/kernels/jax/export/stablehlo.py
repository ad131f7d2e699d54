"""Functions as portable StableHLO.

JAX refuses its own exports after about six months, while the StableHLO inside lasts far longer.
So we keep only that, written for a pinned version, with the little that it takes to call it. To
call it, we export a stub of the same signature with the JAX at hand, and swap the module in.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import mlir
from jax.extend.mlir import ir, passmanager

from fedweave.errors import FedweaveValueError
from fedweave.kernels.jax import symbols
from fedweave.kernels.jax.export.trial import vouch_for
from fedweave.kernels.jax.internals import dtype_to_ir_type, make_ir_context, without_gradient
from fedweave.types import Array, Leaves

TARGET = "1.9.0"
PLATFORMS = ("cpu", "cuda")
CONVENTIONS = (9, 10)

# Shape checks, JAX's dynamic operations and its numerical libraries: nothing that reaches Python.
_CUSTOM_CALL = re.compile(
    r"shape_assertion|stablehlo\.dynamic_\w+|mhlo\.(topk|erf|tan)|Sharding|ApproxTopK"
    r"|(lapack|cusolver|cusparse)_\w+_ffi|(cpu|cu)_(digamma|lgamma|threefry2x32)_ffi"
    r"|cu_lu_pivots_to_permutation"
)
_PLATFORM_INDEX = np.dtype("int32"), np.dtype("int64")  # the first argument of every module
_SIZE = re.compile(r"(?!.*\^ *(\d\d|[^\d]))[\w ()+\-*^,]{1,200}")

Spec = tuple[np.dtype[Any], Sequence[int | str]]


@dataclasses.dataclass(frozen=True, eq=False)
class HloModule:
    """A function of `constants` and then `inputs`, of which it reads those that are `kept`."""

    code: bytes
    constants: Sequence[Array]
    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    kept: Sequence[int]
    convention: int

    def __call__(self, *inputs: Any) -> Leaves:
        return self._exported.call(*self.constants, *inputs)

    @functools.cached_property
    def custom_calls(self) -> set[str]:
        """Reads the code for these, and raises unless it has this module's signature."""
        arguments = [*((c.dtype, c.shape) for c in self.constants), *self.inputs]
        if self.convention not in CONVENTIONS:
            raise FedweaveValueError(f"a module has the calling convention {self.convention}")
        if list(self.kept) != sorted(set(self.kept) & set(range(len(arguments)))):
            raise FedweaveValueError("a module keeps arguments that it does not have")
        taken = [arguments[index] for index in self.kept]
        with make_ir_context(), ir.Location.unknown():
            try:
                _stand_ins([*self.inputs, *self.outputs])
                module = mlir.deserialize_portable_artifact(self.code)
                found = cast(Any, ir.SymbolTable(module.operation)["main"]).type
            except Exception as error:
                raise FedweaveValueError(f"a module cannot be read ({error})") from None
            expected = [_ir_type([(index, ()), *taken], self.outputs) for index in _PLATFORM_INDEX]
            if found not in expected:
                raise FedweaveValueError(f"a module has the type {found}, and not {expected[0]}")
            calls = _custom_calls(module)
        if unknown := sorted(call for call in calls if not _CUSTOM_CALL.fullmatch(call)):
            raise FedweaveValueError(f"a module makes the custom calls {unknown}")
        return calls

    @functools.cached_property
    def _exported(self) -> jax.export.Exported:
        given = [*((c.dtype, c.shape) for c in self.constants), *self.inputs]
        specs = _stand_ins([*given, *self.outputs])
        inputs, outputs = specs[: len(given)], specs[len(given) :]
        stub = jax.jit(lambda *_: [jnp.zeros(spec.shape, spec.dtype) for spec in outputs])
        with jax.enable_x64(True):
            exported = jax.export.export(stub, platforms=PLATFORMS)(*inputs)
        return dataclasses.replace(
            without_gradient(exported),  # the stub's gradient is zero
            mlir_module_serialized=self.code,
            module_kept_var_idx=tuple(self.kept),
            calling_convention_version=self.convention,
            uses_global_constants=True,  # the platform's index, at the least
        )


def export(
    function: Callable[..., Leaves], constants: Sequence[Array], inputs: Leaves
) -> HloModule:
    """`function(*constants, *inputs)`, for inputs with these dtypes and shapes."""
    specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (*constants, *inputs)]

    def kernel(*arguments: Any) -> list[Any]:
        return list(function(*arguments))

    with jax.enable_x64(True):
        exported = jax.export.export(jax.jit(kernel), platforms=PLATFORMS)(*specs)
    with make_ir_context():
        module = mlir.deserialize_portable_artifact(exported.mlir_module_serialized)
        # Locations hold the author's paths, which would also make the hash depend on them.
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        code = mlir.serialize_portable_artifact(module, TARGET, use_mixed_serialization=True)
    vouch_for(code)
    return HloModule(
        code,
        constants,
        [_spec(each) for each in inputs],
        [_spec(aval) for aval in exported.out_avals],
        exported.module_kept_var_idx,
        exported.calling_convention_version,
    )


def _spec(aval: Any) -> Spec:
    return aval.dtype, [size if isinstance(size, int) else str(size) for size in aval.shape]


def _stand_ins(specs: Sequence[Spec]) -> list[jax.ShapeDtypeStruct]:
    for size in (size for _, shape in specs for size in shape):
        if isinstance(size, str) and not _SIZE.fullmatch(size):
            raise ValueError(f"the size {size[:40]!r}")
    return symbols.stand_ins(specs)


def _ir_type(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Any:
    def tensor(dtype: np.dtype[Any], shape: Sequence[int | str]) -> Any:
        sizes = [n if isinstance(n, int) else ir.ShapedType.get_dynamic_size() for n in shape]
        return ir.RankedTensorType.get(sizes, dtype_to_ir_type(dtype))

    return ir.FunctionType.get(*([tensor(*spec) for spec in side] for side in (inputs, outputs)))


def _custom_calls(module: Any) -> set[str]:
    found: set[str] = set()

    def visit(operation: Any) -> Any:
        if "call_target_name" in operation.attributes:
            found.add(operation.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found
