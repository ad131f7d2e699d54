"""A user's JAX function as a kernel.

It is typed by one trace with symbolic sizes. Compiled code replays traces: that one where it
fits, and otherwise a new one for the shapes at hand. Everything around the function runs with
64-bit types enabled, so that nothing is narrowed; the function itself sees them enabled only if
its parameter has one, since the setting changes the default dtype of the arrays that it makes.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, InconclusiveDimensionOperation, Jaxpr, jaxprs_in_params

from fedweave.errors import FedweaveError, FedweaveTypeError, Location, ill_typed, user_line
from fedweave.kernels import symbols
from fedweave.kernels.base import Check, Traceable, inside_kernel
from fedweave.kernels.padding import Unmaskable
from fedweave.kernels.replay import replay
from fedweave.types import TEXT, FunctionType, Leaves, TensorType, Type, require_assignable, values
from fedweave.types.inference import infer_at

_MISTAKES = (
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    NotImplementedError,
    InconclusiveDimensionOperation,
)
_WIDE = {"int64", "uint64", "float64", "complex128"}


class JaxFunction(Traceable):
    """With `checks`, `function` returns a pair: its result, and whether each check held."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameter: Type | None,
        name: str,
        checks: Sequence[str] = (),
    ) -> None:
        self.name, self.checks = name, tuple(map(Check, checks))
        self._function, self._parameter = function, parameter
        self._result: Type | None = None
        _require_arrays(name, parameter, "take")
        self._wide = jax.config.jax_enable_x64 or any(  # type: ignore[attr-defined]
            leaf.dtype.name in _WIDE for leaf in symbols.tensors(parameter)
        )
        self._retrace = functools.lru_cache(maxsize=4)(self.trace)
        self.signature, self.jaxpr = self._first_trace()
        self.type = FunctionType(parameter, self._result)
        self.cost = _cost(self.jaxpr.jaxpr)

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        with jax.enable_x64(True):
            arrays = [jnp.asarray(leaf) for leaf in leaves]
            shapes = [array.shape for array in arrays]
            symbols.require_ties(self.name, self._parameter, self.signature, shapes, location)
            results, held = self._split(self._call(*arrays))
        self.enforce(held, location)
        return results

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        arrays, shapes, rows = symbols.unpad(leaves)
        symbols.require_ties(self.name, self._parameter, self.signature, shapes)
        if tuple(shapes) == self.signature:
            jaxpr = self.jaxpr
        elif not rows:
            jaxpr = self._retrace(tuple(shapes))
        else:
            try:
                jaxpr = self._retrace(tuple(shapes))
            except FedweaveError as error:
                raise Unmaskable(error.message, error.location) from None
        outputs = zip(replay(jaxpr, arrays, rows), jaxpr.out_avals, strict=True)
        return self._split([symbols.repad(array, aval.shape, rows) for array, aval in outputs])

    def inline(self, leaves: Leaves) -> Leaves:
        # The function itself, since a replay has lost its custom derivatives.
        with jax.enable_x64(True):
            return self._call(*leaves)

    def _split(self, outputs: Leaves) -> tuple[Leaves, Leaves]:
        count = len(outputs) - len(self.checks)
        return outputs[:count], outputs[count:]

    def _first_trace(self) -> tuple[symbols.Signature, ClosedJaxpr]:
        *looser, tightest = symbols.candidates(self._parameter)
        for signature in looser:
            try:
                return signature, self.trace(signature)
            except Exception:  # Whatever is not a matter of ties is raised by the last try.
                continue
        return tightest, self.trace(tightest)

    def trace(self, shapes: Sequence[Sequence[Any]]) -> ClosedJaxpr:
        """Its trace at these shapes, in which a symbolic size is given as text."""
        with jax.enable_x64(True):
            # A new lambda, since JAX's own cache of traces would keep this kernel's alive.
            return jax.make_jaxpr(lambda *arrays: self._call(*arrays))(
                *symbols.specs(shapes, self._parameter)
            )

    def _call(self, *arrays: jax.Array) -> list[jax.Array]:
        arguments = [] if self._parameter is None else [values.unflatten(self._parameter, arrays)]
        token = inside_kernel.set(True)
        try:
            with jax.enable_x64(self._wide):
                result = self._function(*arguments)
        except FedweaveError:
            raise
        except _MISTAKES as error:
            raise self._explained(error) from error
        finally:
            inside_kernel.reset(token)
        result, held = result if self.checks else (result, ())
        path = f"the result of {self.name}"
        found = infer_at(result, path)
        if self._result is None:
            _require_arrays(self.name, found, "return")
            self._result = found
        require_assignable(self._result, found, path)
        return [*values.flatten(result, self._result, path, to_array), *held]

    def _explained(self, error: Exception) -> FedweaveError:
        message = f"{self.name} fails on {self._parameter or 'no argument'}: {error}"
        if isinstance(error, InconclusiveDimensionOperation) or re.search(
            "_DimExpr|constant size", str(error)
        ):
            message += (
                "\nA `?` size is unknown while tracing, so Python's own control flow, len() and "
                "a few JAX functions cannot use it. Use x.shape[0] in JAX operations, such as "
                "jnp.where, or declare a fixed size."
            )
        return ill_typed(type(error))(message, user_line(error))


def _cost(jaxpr: Jaxpr) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        sizes = [getattr(atom.aval, "size", 0) for atom in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name in ("scan", "while") or not all(isinstance(n, int) for n in sizes):
            return math.inf
        total += sum(sizes) + sum(map(_cost, jaxprs_in_params(eqn.params)))
    return total


def to_array(value: Any, type_: TensorType, path: str) -> jax.Array:
    if not isinstance(value, jax.Array) and not jax.export.is_symbolic_dim(value):
        value = values.to_tensor(value, type_, path)
    elif not getattr(value, "weak_type", False):
        require_assignable(type_, infer_at(value, path), path)
    return jnp.asarray(value, type_.dtype)


def _require_arrays(name: str, type_: Type | None, verb: str) -> None:
    for leaf in type_.leaves if type_ else ():
        if not isinstance(leaf, TensorType):
            raise FedweaveTypeError(
                f"{name} is a JAX computation, and cannot {verb} {leaf}. Apply it to placed values "
                "with federated_map, and to sequences with sequence_map or sequence_reduce."
            )
        if leaf.dtype == TEXT:
            raise FedweaveTypeError(
                f"{name} is a JAX computation, and cannot {verb} text ({type_}). "
                "Use a python_computation for that."
            )
