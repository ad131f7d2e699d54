"""The primitives that may see symbolic rows, and how each is kept from reading padding.

If the live part of every operand is right, then so is the live part of every result, whatever the
padding holds. Each rule keeps that true: it finds that rows do not mix, or it writes an identity
over the padding where they do, or it moves the live rows to their places. Whatever has no rule is
refused, so a new primitive is safe.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn

from fedweave.kernels.jax.masking import indexing, movement
from fedweave.kernels.jax.masking.padding import (
    LiveRows,
    Operation,
    Unmaskable,
    has_symbol,
    multiple_of,
    row_axes,
)

Rule = Callable[[Operation], None]


def mask(eqn: JaxprEqn, args: Sequence[Any], rows: Mapping[str, LiveRows]) -> Operation:
    """An equation on padded rows: its `results`, or else the operands and parameters to bind."""
    name = eqn.primitive.name
    if name not in ELEMENTWISE and name not in RULES:
        raise Unmaskable(f"{name} of an array with rows")
    shapes, out_shapes = ([v.aval.shape for v in vs] for vs in (eqn.invars, eqn.outvars))  # type: ignore[attr-defined]
    op = Operation(eqn.primitive, list(args), dict(eqn.params), shapes, out_shapes, rows)
    op.padded(out_shapes)  # Refuses a size that has no padded form.
    if name in RULES:
        RULES[name](op)
    if op.results is None:
        op.params = op.padded_params()
    return op


def _as_is(op: Operation) -> None:
    """Axes are added, dropped or reordered, and every row stays where it is."""


def _windowed(op: Operation) -> None:
    """No window may reach along the rows."""
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = [op.params[key] for key in keys if key in op.params]
    axes = [
        axis
        for axis, pad in enumerate(op.params["padding"])
        if tuple(pad) != (0, 0) or any(step[axis] != 1 for step in steps)
    ]
    op.require_fixed(axes, op.shapes + op.out_shapes)


def _combining(identity: Callable[[Any], Any]) -> Rule:
    """The rule for a reduction over some axes, or a cumulative one along one axis."""

    def rule(op: Operation) -> None:
        combined = op.params["axes"] if "axes" in op.params else [op.params["axis"]]
        if axes := set(combined).intersection(row_axes(op.shapes[0])):
            op.fill(0, axes, identity(op.args[0].dtype))

    return rule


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
        if is_symbolic_dim(groups) and not multiple_of(groups):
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
        op.params["shape"] = (count := math.prod(op.params["shape"]),)
        [bits] = op.bind() if op.primitive.multiple_results else [op.bind()]  # as in newer JAX
        op.results = [movement.reshaped(op, bits, (*op.shapes[0], count), op.out_shapes[0])]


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

# Each rule, and the primitives that it serves.
_SERVED: Mapping[Rule, str] = {
    _as_is: "bitcast_convert_type broadcast_in_dim iota squeeze stack transpose unstack",
    movement.concatenate: "concatenate",
    movement.pad: "pad",
    movement.reshape: "reshape",
    movement.rev: "rev",
    movement.slice_: "slice",
    movement.sort: "sort",
    movement.split: "split",
    movement.tile: "tile",
    movement.top_k: "top_k",
    _windowed: """reduce_window_max reduce_window_min reduce_window_sum
        select_and_gather_add select_and_scatter_add""",
    # A tie goes to the first index, which is live.
    _combining(_lowest): "argmax reduce_max cummax cumlogsumexp",
    _combining(_highest): "argmin reduce_min cummin",
    _combining(lambda dtype: np.zeros((), dtype)): "reduce_sum cumsum reduce_or reduce_xor",
    _combining(lambda dtype: np.ones((), dtype)): "reduce_prod cumprod",
    _combining(lambda dtype: ~np.zeros((), dtype)): "reduce_and",
    _dot: "dot_general",
    _convolution: "conv_general_dilated",
    _iterative: "igamma igamma_grad_a igammac regularized_incomplete_beta",
    _random: "random_bits random_fold_in random_split",
    indexing.dynamic_slice: "dynamic_slice",
    indexing.dynamic_update_slice: "dynamic_update_slice",
    indexing.gather: "gather",
    indexing.scatter: "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub",
}
RULES = {name: rule for rule, names in _SERVED.items() for name in names.split()}
