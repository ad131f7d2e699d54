"""The squared error and the cross-entropy, in fixed point.

Scores, gradients and hessians are `int64` multiples of `1 / ONE`. Even the exponential is a table,
so no processor or compiler can round a row's gradient differently from another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedweave.types import Array

BITS = 30  # A target lies in [-1, 1], so the sum over 2**29 rows has room to spare.
ONE = 2**BITS

_STEP_BITS, _WIDEST_GAP = 8, 20  # The table has 256 steps in each unit of log odds.
_DECAY = np.rint(ONE * np.exp(-np.arange(_WIDEST_GAP << _STEP_BITS) / 2**_STEP_BITS))


def fixed(x: jax.Array) -> jax.Array:
    """Exact but for the rounding, since `ONE` is a power of two."""
    return jnp.rint(x * ONE).astype(jnp.int64)


def logits(scores: jax.Array, classes: int) -> jax.Array:
    """A column for each class, or the one of a regression."""
    return jnp.hstack([jnp.zeros_like(scores), scores]) if classes == 2 else scores


def targets(y: jax.Array, classes: int) -> jax.Array:
    """What a perfect model would predict, with a column for each score."""
    if not classes:
        return fixed(jnp.clip(y, -1, 1))[:, None]
    return ONE * (y[:, None] == np.arange(classes == 2, classes)).astype(jnp.int64)


def derivatives(scores: jax.Array, y: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """The gradient and the hessian of each row's loss, for each score."""
    if not classes:
        return scores - targets(y, classes), jnp.full_like(scores, ONE)
    chances = _softmax(logits(scores, classes))[:, -scores.shape[1] :]
    return chances - targets(y, classes), chances * (ONE - chances) >> BITS


def best_constant(total: Array, rows: Any, classes: int) -> Array:
    """The scores with the least loss, for `rows` whose `targets` add up to `total`."""
    if not classes:
        return np.asarray(total / ONE / max(rows, 1), np.float32)
    others = rows - total / ONE if classes == 2 else rows
    # A class with no row is merely unlikely.
    return np.asarray(np.log(np.maximum(total / ONE, 0.5) / np.maximum(others, 0.5)), np.float32)


def _softmax(logits: jax.Array) -> jax.Array:
    gaps, shift = logits.max(1, keepdims=True) - logits, BITS - _STEP_BITS
    steps = (gaps + 2**shift // 2) >> shift
    shares = jnp.asarray(_DECAY, jnp.int64)[jnp.minimum(steps, len(_DECAY) - 1)]
    return lax.div(shares << BITS, shares.sum(1, keepdims=True))
