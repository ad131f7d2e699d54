"""The primitives that may see symbolic rows, and how each is kept from reading padding.

If the live part of every operand is right, then so is the live part of every result, whatever the
padding holds. Each rule keeps that true: it finds that rows do not mix, or it writes an identity
over the padding where they do. Whatever has no rule is refused, so a new primitive is safe.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from fedweave.kernels import indexing
from fedweave.kernels.padding import (
    Operation,
    Rows,
    Shape,
    Size,
    Unmaskable,
    factor,
    padded_size,
    row_axes,
)

__all__ = ["ELEMENTWISE", "RULES", "Rows", "Unmaskable", "has_symbol", "mask"]

Rule = Callable[[Operation], None]

# The parameters that may hold a symbol. Each is a size, and becomes the padded size.
_SIZES = {"shape", "new_sizes", "slice_sizes", "limit_indices"}
_SIZES |= {"feature_group_count", "batch_group_count"}


def mask(
    eqn: JaxprEqn, args: Sequence[Any], rows: Mapping[str, Rows]
) -> tuple[list[Any], dict[str, Any]]:
    """The operands and parameters with which an equation's primitive runs on padded rows."""
    name = eqn.primitive.name
    if name not in ELEMENTWISE and name not in RULES:
        raise Unmaskable(f"{name} of an array with rows")
    shapes, out_shapes = ([v.aval.shape for v in vs] for vs in (eqn.invars, eqn.outvars))  # type: ignore[attr-defined]
    op = Operation(name, list(args), dict(eqn.params), shapes, out_shapes, rows)
    if name in RULES:
        RULES[name](op)
    for shape in out_shapes:
        _pad(shape, rows)  # Refuses a size that has no padded form.
    for key, value in eqn.params.items():
        if has_symbol(value):
            if key not in _SIZES:
                raise op.refusal()
            op.params[key] = _pad(value, rows)
    return op.args, op.params


def has_symbol(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(has_symbol, value))
    return is_symbolic_dim(value)


def _pad(sizes: Size | Shape, rows: Mapping[str, Rows]) -> Size | Shape:
    if isinstance(sizes, tuple | list):
        return tuple(padded_size(size, rows) for size in sizes)
    return padded_size(sizes, rows)


def _as_is(op: Operation) -> None:
    """Axes are added, dropped or reordered, and every row stays where it is."""


def _along(axes: Callable[[Operation], Iterable[int]]) -> Rule:
    """The rule for a primitive that moves data along some axes, none of which may be rows."""
    return lambda op: op.require_fixed(axes(op), op.shapes + op.out_shapes)


def _named(key: str) -> Callable[[Operation], list[int]]:
    return lambda op: np.ravel(op.params[key]).tolist()


def _sliced(op: Operation) -> list[int]:
    (shape,), params = op.shapes, op.params
    strides = params["strides"] or [1] * len(shape)
    cuts = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    return [axis for axis, cut in enumerate(cuts) if cut != (0, shape[axis], 1)]


def _padded(op: Operation) -> list[int]:
    return [axis for axis, pad in enumerate(op.params["padding_config"]) if tuple(pad) != (0, 0, 0)]


def _tiled(op: Operation) -> list[int]:
    return [axis for axis, count in enumerate(op.params["reps"]) if count != 1]


def _windowed(op: Operation) -> list[int]:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = [op.params[key] for key in keys if key in op.params]
    return [
        axis
        for axis, pad in enumerate(op.params["padding"])
        if tuple(pad) != (0, 0) or any(step[axis] != 1 for step in steps)
    ]


def _reshape(op: Operation) -> None:
    """The live rows stay a prefix as long as nothing moves into or out of the axes before them."""

    def layout(shape: Shape) -> list[tuple[Size, str]]:
        return [(math.prod(shape[:axis]), factor(shape[axis])[1]) for axis in row_axes(shape)]

    (shape,), order = op.shapes, op.params["dimensions"]
    if order is not None:
        shape = tuple(shape[axis] for axis in order)
    if layout(shape) != layout(op.out_shapes[0]):
        raise Unmaskable("a reshape that interleaves the rows")


def _combining(key: str, identity: Callable[[Any], Any]) -> Rule:
    """The rule for a reduction, cumulative or not, over the axes in a parameter."""

    def rule(op: Operation) -> None:
        if axes := set(_named(key)(op)).intersection(row_axes(op.shapes[0])):
            op.fill(0, axes, identity(op.args[0].dtype))

    return rule


def _zero(dtype: Any) -> Any:
    return np.zeros((), dtype)


def _one(dtype: Any) -> Any:
    return np.ones((), dtype)


def _all_bits(dtype: Any) -> Any:
    return ~np.zeros((), dtype)


def _extremes(dtype: Any) -> Any:
    if dtype == jnp.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([jnp.iinfo(dtype).min, jnp.iinfo(dtype).max], dtype)
    if dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        return np.array([-np.inf, np.inf], dtype)
    raise Unmaskable(f"comparing {dtype} values along the rows")


def _lowest(dtype: Any) -> Any:
    return _extremes(dtype)[0]


def _highest(dtype: Any) -> Any:
    return _extremes(dtype)[1]


def _dot(op: Operation) -> None:
    # Both sides, since zero times NaN is NaN.
    for operand, contracted in enumerate(op.params["dimension_numbers"][0]):
        op.fill(operand, contracted, 0)


def _convolution(op: Operation) -> None:
    """Rows may be the batch, the contracted features (a filter's gradient) or the groups (vmap)."""
    (lhs, rhs), (lhs_spec, rhs_spec, _) = op.shapes, op.params["dimension_numbers"]
    op.require_fixed(lhs_spec[2:], [lhs])
    op.require_fixed(rhs_spec[2:], [rhs])
    for key, axis in ("batch_group_count", lhs_spec[0]), ("feature_group_count", lhs_spec[1]):
        # Groups of a fixed size keep the live ones first. A fixed number of groups does not.
        groups = op.params[key]
        if groups != 1 and has_symbol([lhs[axis] // groups, rhs[rhs_spec[0]] // groups]):
            raise op.refusal()
    if is_symbolic_dim(rhs[rhs_spec[1]]):
        op.fill(0, [lhs_spec[1]], 0)
        op.fill(1, [rhs_spec[1]], 0)


def _iterative(op: Operation) -> None:
    """These loop until every element has converged, which a wild one may never do."""
    for operand, shape in enumerate(op.shapes):
        op.fill(operand, row_axes(shape), 1)


def _random(op: Operation) -> None:
    """Partitionable threefry hashes each flat position, so a longer draw extends a shorter one."""
    if str(op.args[0].dtype) != "key<fry>" or op.params.get("num_streams", 1) != 1:
        raise Unmaskable("random numbers for rows from a generator other than threefry")
    axes = row_axes(op.params.get("shape", ()))
    if axes and not jax.threefry_partitionable.value:
        raise Unmaskable("random numbers for rows without jax_threefry_partitionable")
    if axes and math.prod(op.params["shape"][: axes[-1]]) != 1:
        raise Unmaskable("random numbers whose first axis is not the rows")


# By name, since each version of JAX has only some of them.
ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    device_put digamma div empty eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd
    ge gt imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min
    mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or polygamma
    polynomial population_count pow random_clone random_seed random_unwrap random_wrap real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
    """.split()  # noqa: SIM905
)

RULES: Mapping[str, Rule] = {
    "bitcast_convert_type": _as_is,
    "broadcast_in_dim": _as_is,
    "iota": _as_is,
    "squeeze": _as_is,
    "stack": _as_is,
    "transpose": _as_is,
    "unstack": _as_is,
    "reshape": _reshape,
    "concatenate": _along(_named("dimension")),
    "pad": _along(_padded),
    "rev": _along(_named("dimensions")),
    "slice": _along(_sliced),
    "sort": _along(_named("dimension")),
    "split": _along(_named("axis")),
    "tile": _along(_tiled),
    "top_k": _along(_named("axis")),
    "reduce_window_max": _along(_windowed),
    "reduce_window_min": _along(_windowed),
    "reduce_window_sum": _along(_windowed),
    "select_and_gather_add": _along(_windowed),
    "select_and_scatter_add": _along(_windowed),
    # A tie goes to the first index, which is live.
    "argmax": _combining("axes", _lowest),
    "argmin": _combining("axes", _highest),
    "reduce_and": _combining("axes", _all_bits),
    "reduce_max": _combining("axes", _lowest),
    "reduce_min": _combining("axes", _highest),
    "reduce_or": _combining("axes", _zero),
    "reduce_prod": _combining("axes", _one),
    "reduce_sum": _combining("axes", _zero),
    "reduce_xor": _combining("axes", _zero),
    "cumlogsumexp": _combining("axis", _lowest),
    "cummax": _combining("axis", _lowest),
    "cummin": _combining("axis", _highest),
    "cumprod": _combining("axis", _one),
    "cumsum": _combining("axis", _zero),
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "igamma": _iterative,
    "igamma_grad_a": _iterative,
    "igammac": _iterative,
    "regularized_incomplete_beta": _iterative,
    "random_bits": _random,
    "random_fold_in": _random,
    "random_split": _random,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "scatter-add": indexing.scatter,
    "scatter-max": indexing.scatter,
    "scatter-min": indexing.scatter,
    "scatter-mul": indexing.scatter,
    "scatter-sub": indexing.scatter,
}
