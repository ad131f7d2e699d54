"""Keeps the custom derivatives in a jaxpr, for when it is inlined into other JAX code.

JAX runs a derivative's Python only when it differentiates, and then at the jaxpr's own sizes. So
each rule is traced by itself, and the call is made anew from that trace.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, primitives

from fedweave.kernels.jax import internals
from fedweave.kernels.jax.jaxprs import Freezer, Specialiser, equations
from fedweave.kernels.jax.sizes import Size
from fedweave.kernels.jax.sources import library_files

_CUSTOM = "custom_jvp_call", "custom_vjp_call"


class Derivatives:
    """The user's own rules are traced at once, so that they too mean what they first meant."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._traces: dict[JaxprEqn, ClosedJaxpr] = {}
        calls = [eqn for eqn in equations(closed.jaxpr) if eqn.primitive.name in _CUSTOM]
        libraries = library_files() if calls else set()
        for eqn in calls:
            if not libraries.issuperset(internals.derivative_files(eqn)):
                with contextlib.suppress(Exception):  # It is raised if the rule is ever needed.
                    self.of(eqn)

    def of(self, eqn: JaxprEqn) -> ClosedJaxpr:
        """From operands and tangents to results and tangents, or cotangents to cotangents."""
        if eqn not in self._traces:
            self._traces[eqn] = Freezer()(_rule(eqn))
        return self._traces[eqn]

    def specialised(self, closed: ClosedJaxpr, sizes: Mapping[str, Size]) -> ClosedJaxpr:
        return _Rebuilder(sizes, self)(closed)


def _rule(eqn: JaxprEqn) -> ClosedJaxpr:
    def call(*operands: Any) -> Any:
        return internals.bind(eqn.primitive, operands, eqn.params)

    def forward(operands: Any, tangents: Any) -> Any:
        return jax.jvp(call, operands, tangents)

    def backward(operands: Any, cotangents: Any) -> Any:
        closed_over, own = operands[: (count := eqn.params["num_consts"])], operands[count:]
        return jax.vjp(functools.partial(call, *closed_over), *own)[1](cotangents)

    reverse = eqn.primitive.name == "custom_vjp_call"
    tangents = [*map(internals.tangent_type, eqn.outvars if reverse else eqn.invars)]
    with internals.settings_of(eqn):
        trace = jax.make_jaxpr(backward if reverse else forward)
        return trace([atom.aval for atom in eqn.invars], tangents)


class _Rebuilder(Specialiser):
    def __init__(self, sizes: Mapping[str, Size], derivatives: Derivatives) -> None:
        super().__init__(sizes)
        self._derivatives = derivatives

    def equation(self, old: JaxprEqn, new: JaxprEqn) -> JaxprEqn:
        if new.primitive.name == "dim_as_value" and is_symbolic_dim(new.params["dim"]):
            return _with_its_dtype(new)
        if old.primitive.name not in _CUSTOM:
            return super().equation(old, new)
        primal = jaxpr_as_fun(new.params["call_jaxpr"])

        def rule(operands: Any, tangents: Any) -> Any:
            return jaxpr_as_fun(self(self._derivatives.of(old)))(*operands, *tangents)

        def forward(operands: Any, tangents: Any) -> Any:
            both = rule(operands, tangents)
            return both[: len(new.outvars)], both[len(new.outvars) :]

        def backward(operands: Any, cotangents: Any) -> Any:
            return (*[None] * old.params["num_consts"], *rule(operands, cotangents))

        call: Any
        if old.primitive.name == "custom_jvp_call":
            call = jax.custom_jvp(lambda *operands: primal(*operands))
            call.defjvp(forward)
        else:
            call = jax.custom_vjp(lambda *operands: primal(*operands))
            call.defvjp(lambda *operands: (call(*operands), operands), backward)
        (made,) = jax.make_jaxpr(call)(*(atom.aval for atom in new.invars)).eqns
        return new.replace(params=made.params)


def _with_its_dtype(eqn: JaxprEqn) -> JaxprEqn:
    """A size as a number. Bound again, it would take the dtype that the caller's setting gives."""
    aval: Any = eqn.outvars[0].aval
    cast = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}

    def size() -> Any:
        return primitives.convert_element_type_p.bind(eqn.primitive.bind(**eqn.params), **cast)

    (call,) = jax.make_jaxpr(jax.jit(size))().eqns
    return eqn.replace(primitive=call.primitive, params=call.params)
