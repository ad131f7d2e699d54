"""Finds the sums of thin products in a scan, as the gradient of a recurrent layer's weights is.

Each step would pass over a whole matrix to add a few rows' worth to it. Stacking those rows, and
multiplying once after the scan, is the same sum and several times as fast.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from fedweave.kernels.jax.masking.padding import LiveRows
from fedweave.kernels.jax.rewrites.products import contracts, readers

_MOST_STACKED = 1 << 24  # numbers, for one sum. A scan may be there to save memory.


class Sum(NamedTuple):
    """At each step, this part of the carry gains `product`, or its transpose."""

    carry: int
    product: JaxprEqn
    transposed: bool

    def total(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """From the product's operands, stacked over the steps."""
        lhs, rhs = (rhs, lhs) if self.transposed else (lhs, rhs)
        flat = (x.reshape(-1, x.shape[-1]) for x in (lhs, rhs))
        return self.product.primitive.bind(*flat, **self.product.params)


def layout(scan: JaxprEqn) -> tuple[int, int]:
    """Where the carry starts and ends, among a scan's operands."""
    body = scan.params["jaxpr"]

    # JAX versions count these in different ways, but only what is scanned over changes its rank.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    end = unscanned(scan.invars, body.in_avals)
    return end - unscanned(scan.outvars, body.out_avals), end


def sums(scan: JaxprEqn, rows: Mapping[str, LiveRows]) -> Iterator[Sum]:
    body, (start, end) = scan.params["jaxpr"].jaxpr, layout(scan)
    uses = readers(body)
    makers = {var: eqn for eqn in body.eqns for var in eqn.outvars if uses[var] == 1}

    def made(atom: Any, primitive: str) -> Any:
        eqn = None if isinstance(atom, Literal) else makers.get(atom)
        return eqn if eqn and eqn.primitive.name == primitive else None

    for carry, (before, after) in enumerate(
        zip(body.invars[start:end], body.outvars, strict=False)
    ):
        added = made(after, "add_any")
        if not (added and added.invars[0] is before and uses[before] == 1):
            continue
        flip = made(added.invars[1], "transpose")
        product = made(flip.invars[0] if flip else added.invars[1], "dot_general")
        if product and _is_thin(product, scan.params["length"], rows):
            yield Sum(carry, product, bool(flip) and tuple(flip.params["permutation"]) == (1, 0))


def _is_thin(product: JaxprEqn, steps: Any, rows: Mapping[str, LiveRows]) -> bool:
    lhs, rhs = (atom.aval for atom in product.invars)
    if not contracts(0, product.params, lhs, rhs):
        return False
    (depth, m), (_, n) = lhs.shape, rhs.shape  # type: ignore[attr-defined]
    depth = rows[str(depth)].capacity if str(depth) in rows else depth
    if not all(isinstance(size, int) for size in (steps, depth, m, n)):
        return False
    return depth * (m + n) < m * n and 0 < steps * depth * (m + n) <= _MOST_STACKED
