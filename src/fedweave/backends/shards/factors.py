"""Units' contributions as factors, which are clipped and summed without being multiplied out.

A dense layer's gradient for one row is an outer product of two vectors. Its norm is the product of
theirs, and a weighted sum of many is one matrix product. This is known as ghost clipping. Any other
result is its own only factor. Norms and sums are taken in float64, from the same factors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from fedweave.kernels.jax import internals, norms
from fedweave.kernels.jax.rewrites.table import plain_products
from fedweave.types import Leaves

_MOVES = "transpose", "reshape", "squeeze"


class _Result(NamedTuple):
    """The outer product of `factors`, in `shape`, and then rearranged by `moves`."""

    factors: Sequence[Any]
    shape: tuple[int, ...]
    moves: tuple[JaxprEqn, ...] = ()


class Factored:
    """`function(unit)`, which gives leaves, for units like this one."""

    def __init__(self, function: Callable[[Leaves], Leaves], unit: Leaves) -> None:
        with plain_products():
            traced = jax.make_jaxpr(function)(unit)
        opened = jax.make_jaxpr(lambda unit: _opened(traced, unit))(unit)
        makers = {var: eqn for eqn in opened.jaxpr.eqns for var in eqn.outvars}
        self._results = [_factorised(atom, makers) for atom in opened.jaxpr.outvars]
        factors = [atom for result in self._results for atom in result.factors]
        self.jaxpr, self._consts = _pruned(opened.jaxpr, factors), opened.consts
        self.factors = [atom.aval for atom in factors]

    def __call__(self, unit: Leaves) -> Leaves:
        """All the factors of one unit, as vectors."""
        found = zip(jax.core.eval_jaxpr(self.jaxpr, self._consts, *unit), self.factors, strict=True)
        return [jnp.asarray(x, aval.dtype).ravel() for x, aval in found]

    def clipped_sum(self, factors: Leaves, real: jax.Array, limit: Any) -> Leaves:
        """Over the `real` ones of the units whose factors are stacked, if they are finite."""
        norm = jax.vmap(self._norm, axis_size=len(real))(factors)
        keep = real & jnp.isfinite(norm)
        weights = jnp.where(keep, norms.clip_factor(norm, limit), 0)
        kept = [x.astype(jnp.float64) for x in jax.vmap(norms.kept_if)(keep, factors)]
        sums = []
        for result, (*left, right) in zip(self._results, self._grouped(kept), strict=True):
            total = (weights * left[0].T if left else weights) @ right
            sums.append(_moved(total.reshape(result.shape), result.moves))
        return sums

    def _norm(self, factors: Leaves) -> jax.Array:
        groups = [*self._grouped(factors)]
        squares = norms.l2_norm([group for group in groups if len(group) == 1]) ** 2
        for left, right in (group for group in groups if len(group) == 2):
            largest = jnp.abs(left).max() * jnp.abs(right).max()  # which may overflow float32
            product = (norms.l2_norm(left) * norms.l2_norm(right)) ** 2
            squares += jnp.where(jnp.isfinite(largest), product, jnp.inf)
        return jnp.sqrt(squares)

    def _grouped(self, factors: Leaves) -> Iterator[Leaves]:
        rest = iter(factors)
        return ([next(rest) for _ in result.factors] for result in self._results)


def _factorised(atom: Any, makers: dict[Any, JaxprEqn]) -> _Result:
    whole = _Result([atom], atom.aval.shape)
    if isinstance(atom, Literal) or (eqn := makers.get(atom)) is None:
        return whole
    if eqn.primitive.name in _MOVES:
        inner = _factorised(eqn.invars[0], makers)
        return inner._replace(moves=(*inner.moves, eqn)) if len(inner.factors) == 2 else whole
    if eqn.primitive.name == "dot_general":
        avals: list[Any] = [each.aval for each in (*eqn.invars, atom)]
        left, right, product = avals
        # The square of a float32 neither overflows nor underflows in float64.
        narrow = left.dtype == right.dtype == product.dtype == jnp.float32
        if narrow and left.size * right.size == product.size > 0:
            return _Result(eqn.invars, product.shape)
    return whole


def _moved(array: jax.Array, moves: Sequence[JaxprEqn]) -> jax.Array:
    for eqn in moves:
        array = internals.bind(eqn.primitive, [array], eqn.params)
    return array


def _opened(closed: ClosedJaxpr, arguments: Leaves) -> Leaves:
    """Evaluates it with its calls inlined."""
    jaxpr = closed.jaxpr
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> Leaves:
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            results = _opened(eqn.params["jaxpr"], read(eqn.invars))
        else:
            with internals.origin_of(eqn), internals.settings_of(eqn):
                found = internals.bind(eqn.primitive, read(eqn.invars), eqn.params)
            results = found if eqn.primitive.multiple_results else [found]
        env.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _pruned(jaxpr: Any, results: Sequence[Any]) -> Any:
    """With these results, and only the equations that they need or that have an effect."""
    needed, kept = {*map(id, results)}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1], outvars=results)
