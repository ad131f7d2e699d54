"""The losses whose decompositions are slow, or have other gradients than PyTorch's own kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.layouts import Unmerged, plain
from fedweave.kernels.torch.table import RuleContext, rule

_NONE, _MEAN = 0, 1  # PyTorch's numbers for a `reduction`


def _reduced(losses: Array, reduction: int, weights: Array | None = None) -> Array:
    if reduction == _NONE:
        return losses
    if reduction != _MEAN:
        return losses.sum()
    return losses.mean() if weights is None else losses.sum() / weights.sum()


def _classes_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1) if x.ndim > 2 else x


def _of_labels(
    logs: Array,
    labels: Array,
    weight: Any,
    reduction: int,
    ignored: int,
    spread: float,
    step: RuleContext,
) -> Array:
    labels = labels.reshape(logs.shape[:-1])
    counted, classes = labels != ignored, logs.shape[-1]
    labels = step.positions(jnp.where(counted, labels, 0), classes)
    chosen = labels[..., None] == lax.iota(jnp.int32, classes)
    weights = jnp.where(counted, 1 if weight is None else weight[labels], 0).astype(logs.dtype)
    losses = -jnp.where(chosen, logs, 0).sum(-1) * weights
    if spread:
        everything = (logs if weight is None else logs * weight).sum(-1)
        losses = (1 - spread) * losses - spread / classes * everything
    losses = jnp.where(counted, losses, 0)
    if reduction != _MEAN:
        return _reduced(losses, reduction)
    # With every label ignored the mean is NaN, and its gradient zero.
    total = weights.sum()
    return jnp.where(total == 0, jnp.nan, losses.sum() / jnp.where(total == 0, 1, total))


@rule("cross_entropy_loss nll_loss_nd", "any")
def _cross_entropy(
    x: Any,
    target: Any,
    weight: Array | None,
    reduction: int,
    ignored: int,
    spread: float = 0.0,
    *,
    step: RuleContext,
) -> Any:
    soft = x.shape == target.shape and "cross_entropy" in step.operation and len(x.shape) > 0
    apart = len(x.shape) == 2 and all(isinstance(y, Unmerged) and y.axis == 0 for y in (x, target))
    apart = apart and x.array.shape[:2] == target.array.shape[:2]
    scores, labels = (x.array, target.array) if apart else (_classes_last(plain(x)), plain(target))
    logs = jax.nn.log_softmax(scores) if "cross_entropy" in step.operation else scores
    if soft and jnp.issubdtype(labels.dtype, jnp.floating):
        chances = (1 - spread) * (labels if apart else _classes_last(labels))
        terms = logs * (chances + spread / logs.shape[-1])
        found = _reduced(-(terms if weight is None else terms * weight).sum(-1), reduction)
    else:
        found = _of_labels(logs, labels, weight, reduction, ignored, spread, step)
    return Unmerged(found, 0) if apart and reduction == _NONE else found


@jax.custom_jvp
def _binary(chance: Array, target: Array) -> Array:
    yes, no = jnp.maximum(jnp.log(chance), -100), jnp.maximum(jnp.log1p(-chance), -100)
    return -(target * yes + (1 - target) * no)


_binary.defjvps(
    lambda dx, _, chance, target: (
        dx * (chance - target) / jnp.maximum(chance * (1 - chance), 1e-12)
    ),
    lambda dy, _, chance, target: dy * (jnp.log1p(-chance) - jnp.log(chance)),
)


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    x: Array, y: Array, weight: Any, reduction: int, *, step: RuleContext
) -> Array:
    step.require((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1))
    return _reduced(_binary(x, y) if weight is None else _binary(x, y) * weight, reduction)


@rule("binary_cross_entropy_with_logits")
def _with_logits(x: Array, y: Array, weight: Any, positive: Any, reduction: int) -> Array:
    logs = jax.nn.log_sigmoid(x)
    losses = (1 - y) * x - (logs if positive is None else logs * (1 + (positive - 1) * y))
    return _reduced(losses if weight is None else losses * weight, reduction)
