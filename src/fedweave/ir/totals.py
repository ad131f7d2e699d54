"""Adding many tensors without losing any: exactly in NumPy, and as the steps of a compiled fold.

A float32 fold gives 71.06 as the mean of a million times 70.2, so floats add up in float64.
Integers add up in int64, as two halves if they have 64 bits, so that a total is refused exactly
when it does not fit, in whatever order it was reached.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.ir.evaluator import leaves_of, nest
from fedweave.ir.expressions import Call, Expression
from fedweave.ir.operator import Operator, kernel
from fedweave.kernels.jax.symbols import tensors
from fedweave.types import COMPOSITES, Leaves, StructType, TensorType, Type, leaf_paths, values

NUMBERS = ("numbers", (jnp.number,))
REALS = ("integers or floats", (jnp.integer, jnp.floating))
FLOATS = ("floats", (jnp.inexact,))
INTEGERS = ("integers", (jnp.integer,))


class Fold(NamedTuple):
    zero: Expression
    accumulate: Expression
    merge: Expression
    report: Expression


def require(owner: Operator, type_: Type, kind: tuple[str, Sequence[Any]], role: str) -> None:
    """Raises unless every leaf is a tensor of known shape and of this kind."""
    description, dtypes = kind
    if type_.kinds & COMPOSITES:
        owner.refuse(role, description, f"a Ragged or a Sparse in {type_}", "Make it dense first.")
    for path, leaf in zip(leaf_paths(type_, role), type_.leaves, strict=True):
        if not isinstance(leaf, TensorType):
            owner.refuse(path, description, leaf, "Reduce it to a tensor first.")
        if not any(jnp.issubdtype(leaf.dtype, dtype) for dtype in dtypes):
            owner.refuse(path, description, leaf, "Convert it with .astype, or leave it out.")
        if None in leaf.shape:
            owner.refuse(path, "a known shape", leaf, "Reduce or pad it to a fixed size first.")


def require_scalar(owner: Operator, type_: Type, role: str) -> None:
    if not isinstance(type_, TensorType) or type_.shape:
        owner.refuse(role, "one number", type_)
    require(owner, type_, REALS, role)


def flat(value: Any, type_: Type) -> list[Any]:
    """The leaves of a value that a kernel was handed in its containers."""
    return values.flatten(value, type_, "", lambda leaf, *_: leaf)


def is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer)


def wide(dtype: Any) -> np.dtype[Any]:
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def overflows(name: str, type_: Type) -> list[str]:
    return [
        f"{name}: the total of {path} does not fit in {leaf.dtype}. Sum a wider type."
        for path, leaf in zip(leaf_paths(type_, "value"), tensors(type_), strict=True)
        if is_integer(leaf)
    ]


def exact_sums(type_: Type, members: Iterable[Leaves]) -> list[Any]:
    """The total of each leaf, in Python's integers or in 64-bit floats."""
    sums: list[Any] = [
        np.zeros(leaf.shape, np.dtype(object) if is_integer(leaf) else wide(leaf.dtype))
        for leaf in cast(Any, type_.leaves)
    ]
    with np.errstate(all="ignore"):
        for member in members:
            for total, leaf in zip(sums, member, strict=True):
                total += np.asarray(leaf).astype(total.dtype)
    return sums


def rounded(name: str, type_: Type, sums: Leaves, fail: Callable[[str], NoReturn]) -> Any:
    messages = iter(overflows(name, type_))
    leaves = []
    for total, leaf in zip(sums, tensors(type_), strict=True):
        if is_integer(leaf):
            message, limits = next(messages), np.iinfo(leaf.dtype)
            if np.any(total < limits.min) or np.any(total > limits.max):
                fail(message)
        with np.errstate(over="ignore"):
            leaves.append(np.asarray(total).astype(leaf.dtype))
    return nest(type_, leaves)


def exact_total(name: str, type_: Type, members: Iterable[Any], fail: Any) -> Any:
    return rounded(name, type_, exact_sums(type_, map(leaves_of, members)), fail)


def fold(
    name: str,
    type_: Type,
    lift: Callable[[Any], Any],
    finish: Callable[[Any], Any],
    checks: Sequence[str],
    combine: Callable[[Any, Any], Any] = operator.add,
    identity: Callable[[Any], Any] = jnp.zeros_like,
) -> Fold:
    """The kernels that `combine` what `lift` makes of each value, and then `finish`."""

    def start() -> Any:
        zeros = values.build(type_, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))
        return jax.tree.map(identity, lift(zeros))

    def accumulate(pair: Any) -> Any:
        return jax.tree.map(combine, pair[0], lift(pair[1]))

    zero = Call(kernel(f"{name}_zero", start, None))
    carry = zero.type
    return Fold(
        zero,
        kernel(f"{name}_accumulate", accumulate, StructType([carry, type_])),
        kernel(f"{name}_merge", lambda two: jax.tree.map(combine, *two), StructType([carry] * 2)),
        kernel(f"{name}_report", finish, carry, checks),
    )


def summing(name: str, type_: Type) -> Fold:
    checks = overflows(name, type_)

    def finish(sums: Any) -> Any:
        pairs = [_narrow(parts, t.dtype) for parts, t in zip(sums, tensors(type_), strict=True)]
        result = values.unflatten(type_, [total for total, _ in pairs])
        return (result, [fits for _, fits in pairs if fits is not None]) if checks else result

    return fold("sum", type_, lambda value: [*map(_widen, flat(value, type_))], finish, checks)


def _widen(x: jax.Array) -> list[jax.Array]:
    if not is_integer(x):
        return [x.astype(wide(x.dtype))]
    halves = [x] if x.dtype.itemsize < 8 else [x & 0xFFFFFFFF, x >> 32]
    return [half.astype(jnp.int64) for half in halves]


def _narrow(parts: list[jax.Array], dtype: Any) -> tuple[jax.Array, jax.Array | None]:
    if not jnp.issubdtype(dtype, jnp.integer):
        return parts[0].astype(dtype), None
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if len(parts) == 1:
        return parts[0].astype(dtype), jnp.all((least <= parts[0]) & (parts[0] <= most))
    low, high = parts[0] & 0xFFFFFFFF, parts[1] + (parts[0] >> 32)
    fits = jnp.all((least >> 32 <= high) & (high <= most >> 32))
    return high.astype(dtype) << 32 | low.astype(dtype), fits
