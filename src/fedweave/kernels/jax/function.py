"""A user's JAX function as a kernel.

It is typed by one trace with symbolic sizes or, if it needs exact ones, by traces at a few sizes.
Every backend runs its traces, and `traces.py` keeps them to one meaning. Everything around the
function runs with 64-bit types enabled, so that nothing is narrowed; the function itself sees them
enabled only if its parameter has one, since the setting changes the default dtype of its arrays.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import (
    ClosedJaxpr,
    InconclusiveDimensionOperation,
    Jaxpr,
    jaxpr_as_fun,
    jaxprs_in_params,
)

from fedweave.errors import FedweaveError, FedweaveTypeError, Location, ill_typed, user_line
from fedweave.kernels.base import Check, Traceable, inside_kernel
from fedweave.kernels.jax import jaxprs, symbols
from fedweave.kernels.jax.internals import SYMBOLIC_SIZE
from fedweave.kernels.jax.masking.padding import Unmaskable
from fedweave.kernels.jax.replay import replay
from fedweave.kernels.jax.traces import NEEDS_SIZES, Shapes, Traces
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
_TRIAL_SIZES = 8, 24, 96, 160  # for a `?`, until two have worked. Many reshapes divide them.
_ABOUT_SYMBOLS = re.compile(f"{SYMBOLIC_SIZE.__name__}|constant size|(?i:symbolic|polymorphi)")
_QUICK_TO_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older emitters take a third less time.
    _QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False

# True while a function runs on real arrays, for the sake of its `print` and `pdb`.
_showing: ContextVar[bool] = ContextVar("showing", default=False)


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
        self._typed = False
        _require_arrays(name, parameter, "take")
        self._wide = jax.config.jax_enable_x64 or any(  # type: ignore[attr-defined]
            leaf.dtype.name in _WIDE for leaf in symbols.tensors(parameter)
        )
        self.signature, self.traces = self._first_trace()
        self.type, self._typed = FunctionType(parameter, self._result), True
        self._compiled = functools.lru_cache(maxsize=32)(self._compile)
        self.cost = math.inf if self.traces.obstacle else _cost(self.traces.first.jaxpr)
        self.calls_back = jaxprs.calls_back(self.traces.first.jaxpr)
        self.needs_sizes = bool(self.traces.obstacle)

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        with jax.enable_x64(True), jax.core.eval_context():
            arrays = [jnp.asarray(leaf) for leaf in leaves]
            shapes = tuple(array.shape for array in arrays)
            symbols.require_ties(self.name, self._parameter, self.signature, shapes, location)
            self._show(self.traces.at(shapes), arrays)
            results, held = self.apart(self._compiled(shapes)(*arrays))
        self.enforce(held, location)
        return results

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        arrays, shapes, given = symbols.unpad(leaves)
        symbols.require_ties(self.name, self._parameter, self.signature, shapes)
        sizes = symbols.solved(self.signature, shapes)
        rows = {name: given[size] for name, size in sizes.items() if isinstance(size, str)}
        if rows:
            jaxpr = self.traces.partly({n: size for n, size in sizes.items() if n not in rows})
        elif given:
            raise Unmaskable("short rows where a fixed number is declared")
        else:
            jaxpr = self.traces.at(tuple(shapes))
        outputs = zip(replay(jaxpr, arrays, rows), jaxpr.out_avals, strict=True)
        return self.apart([symbols.repad(array, aval.shape, rows) for array, aval in outputs])

    def inline(self, leaves: Leaves) -> Leaves:
        with jax.enable_x64(True):
            closed = self.traces.inlined(tuple(leaf.shape for leaf in leaves))
            if _showing.get():
                self._show(closed, leaves)
                closed = _quiet(closed)
            return [jnp.asarray(x) for x in jaxpr_as_fun(closed)(*leaves)]

    def _compile(self, shapes: Shapes) -> Callable[..., Leaves]:
        """Its trace, with no mask and no rewrite."""
        closed = _quiet(self.traces.at(shapes))
        steps = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        return functools.partial(jax.jit(steps, compiler_options=_QUICK_TO_COMPILE), closed.consts)

    def _show(self, closed: ClosedJaxpr, arrays: Leaves) -> None:
        """Runs the Python for what it prints, unless that would repeat some other effect."""
        if jaxprs.acts(closed.jaxpr):
            return
        token = _showing.set(True)
        try:
            self._invoke(arrays)
        except Exception:
            if self.traces.unchanged():
                raise
        finally:
            _showing.reset(token)

    def _first_trace(self) -> tuple[symbols.Signature, Traces]:
        trace = functools.partial(Traces, self.name, self._call, self._parameter)
        for signature in (signatures := symbols.candidates(self._parameter)):
            try:
                self._result = None
                traces = trace(signature)
            except Exception as error:  # What is not a matter of ties comes again in the last try.
                failure = error
                continue
            if traces.obstacle:  # Another branch may give other sizes.
                with contextlib.suppress(Exception):
                    self._exact_trace(traces.obstacle.location)
            return signature, traces
        if not symbols.solved(signature, signature):
            raise failure
        line = failure.location if isinstance(failure, FedweaveError) else user_line(failure)
        try:
            self._result = None
            return signatures[0], self._exact_trace(line)
        except Exception as error:
            # Where the symbols were all that stood in the way, this is the user's own mistake.
            at = error.location if isinstance(error, FedweaveError) else user_line(error)
            failure = error if at != line or _ABOUT_SYMBOLS.search(str(failure)) else failure
        raise failure

    def _exact_trace(self, line: Location | None) -> Traces:
        """Tries a few sizes. The result's type gets a `?` wherever they show a difference."""

        def trace(size: int) -> Traces:
            shapes, obstacle = symbols.filled(self._parameter, size), Unmaskable(NEEDS_SIZES, line)
            return Traces(self.name, self._call, self._parameter, shapes, obstacle)

        found, errors = [], []
        for size in _TRIAL_SIZES:
            try:
                found.append(trace(size))
            except Exception as error:
                errors.append(error)
            if len(found) == 2:
                with contextlib.suppress(Exception):  # One row shows the effect of min(2, rows).
                    trace(1)
                return found[0]
        raise errors[0]

    def _call(self, *arrays: jax.Array) -> list[jax.Array]:
        token = _showing.set(False)
        try:
            result, held = self._invoke(arrays) if self.checks else (self._invoke(arrays), ())
        finally:
            _showing.reset(token)
        path = f"the result of {self.name}"
        found, known = infer_at(result, path), self._result
        if known is None:
            _require_arrays(self.name, known := found, "return")
        elif not self._typed:
            known = symbols.joined(known, found)
        require_assignable(known, found, path)
        self._result = known
        return [*values.flatten(result, known, path, to_array), *held]

    def _invoke(self, arrays: Leaves) -> Any:
        arguments = [] if self._parameter is None else [values.unflatten(self._parameter, arrays)]
        token = inside_kernel.set(True)
        try:
            with jax.enable_x64(self._wide):
                return self._function(*arguments)
        except FedweaveError:
            raise
        except _MISTAKES as error:
            message = f"{self.name} fails on {self._parameter or 'no argument'}: {error}"
            raise ill_typed(type(error))(message, user_line(error)) from error
        finally:
            inside_kernel.reset(token)


def _quiet(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Without what `_show` has printed already."""
    return jaxprs.Silencer()(closed) if closed.effects and not jaxprs.acts(closed.jaxpr) else closed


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
