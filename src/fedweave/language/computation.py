"""Computations, and what calling one does: it is recorded, inlined or run."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fedweave.errors import FedweaveTypeError, ill_typed
from fedweave.ir.expressions import Expression, Kernel, signature
from fedweave.kernels.base import LocalFunction, Traceable, inside_kernel
from fedweave.kernels.jax.function import to_array
from fedweave.language import invocation
from fedweave.language.coercion import name_of
from fedweave.language.parameters import Packing, packing_for, packing_for_call
from fedweave.language.tracer import CLOSED_OVER, Symbolic, is_tracing, require_in_scope
from fedweave.language.value import Value, call
from fedweave.types import (
    FunctionType,
    StructType,
    containers,
    require_assignable,
    runtime,
    tensorflow,
    to_type,
    values,
)


class Computation(Symbolic):
    """A typed function, which `federated_computation`, `jax_computation` and the like make.

    Call it on data to run it on the current backend. A value at the clients is a list with an
    entry for each client, or a cohort. Call it on `Value`s, while another computation is traced,
    to make it a part of that one. `print` shows its program.

    Examples:
        >>> total = fw.federated_computation(fw.federated_sum, "{int32}@CLIENTS")
        >>> total
        <computation federated_sum: ({int32}@CLIENTS -> int32@SERVER)>
        >>> print(total([1, 2, 3]))
        6
    """

    autograph_info__ = None  # which keeps a tf.function from rewriting this class's code

    def __init__(self, expression: Expression, packing: Packing | None = None) -> None:
        self._expression = expression
        self._packing = packing or Packing(signature(expression).parameter)
        self.__name__ = "computation"

    @property
    def type_signature(self) -> FunctionType:
        """The types of its parameter and result. A polymorphic computation has none, and raises."""
        return signature(self._expression)

    def for_types(self, *types: Any) -> "Computation":
        """Traces a polymorphic computation for these types.

        Args:
            *types: The parameters' types, as the decorator takes them.

        Returns:
            The computation that the decorator would have given. One whose types were declared
                returns itself.

        Raises:
            FedweaveError: It cannot take arguments of these types.

        Examples:
            >>> double = fw.jax_computation(lambda x: 2 * x)
            >>> print(double.for_types("float32[3]").type_signature)
            (float32[3] -> float32[3])
        """
        given = to_type(types[0]) if len(types) == 1 else StructType(map(to_type, types))
        parameter = self.type_signature.parameter or StructType([])
        require_assignable(parameter, given, f"{self.__name__}'s argument")
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argument = self._packing.pack(self.__name__, args, kwargs)
        local = self._expression.function if isinstance(self._expression, Kernel) else None
        if inside_kernel.get() or (isinstance(local, Traceable) and _has_tracers(argument)):
            return self._inline(local, argument)
        if is_tracing():
            return call(self._expression, argument, f"{self.__name__}'s argument")
        require_in_scope(self._expression)
        return invocation.run(self._expression, argument, Computation)

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"

    def _inline(self, local: LocalFunction | None, argument: Any) -> Any:
        type_ = self.type_signature
        given, path = type_.parameter or StructType([]), f"{self.__name__}'s argument"
        if any(isinstance(part, Value) for part in containers.contents(argument)):
            raise FedweaveTypeError(CLOSED_OVER)
        if tensorflow.is_tracing():
            from fedweave.kernels.tensorflow.function import in_graph

            return in_graph(local, self.__name__, argument)
        if isinstance(local, Traceable):
            with jax.enable_x64(True):
                leaves = values.flatten(argument, given, path, to_array)
            return values.unflatten(type_.result, local.inline(leaves))
        if local is None or _has_tracers(argument):
            raise FedweaveTypeError(
                f"{self.__name__} is a {'Python' if local else 'federated'} computation, so it "
                f"cannot be called inside {'JAX code' if local else 'a local one'}. "
                "Call both from a federated_computation."
            )
        return runtime.to_python(type_.result, local.run(runtime.to_leaves(argument, given, path)))


class Polymorphic(Computation):
    """A function that is traced once for each type of argument that it meets."""

    _is_polymorphic = True

    def __init__(
        self, fn: Callable[..., Any], make: Callable[[Packing], Computation], inlines: bool
    ) -> None:
        self._fn, self._make, self._inlines = fn, make, inlines
        self._made: dict[Any, Computation] = {}
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = name_of(fn)

    def for_types(self, *types: Any) -> Computation:
        return self._concrete(packing_for(self._fn, [to_type(spec) for spec in types]))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inlines and (inside_kernel.get() or _has_tracers((args, kwargs))):
            return self._fn(*args, **kwargs)
        concrete, args, kwargs = self._for_call(args, kwargs)
        return concrete(*args, **kwargs)

    def _for_call(self, args: Any, kwargs: Any) -> tuple[Computation, Any, Any]:
        """The computation for these arguments, and the arguments as it takes them."""
        packing, args, kwargs = packing_for_call(self._fn, args, kwargs)
        return self._concrete(packing), args, kwargs

    def _concrete(self, packing: Packing) -> Computation:
        key = packing.parameter, packing.by_position
        return self._made.get(key) or self._made.setdefault(key, self._make(packing))

    @property
    def _expression(self) -> Expression:  # type: ignore[override]
        raise ill_typed(AttributeError)(
            f"{self.__name__} is polymorphic, so it has no single type. "
            "Declare its types, or choose them with .for_types(...)."
        )

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"

    __str__ = __repr__


def _has_tracers(argument: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in containers.contents(argument))
