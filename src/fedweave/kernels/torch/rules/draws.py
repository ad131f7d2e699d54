"""Random numbers, from the step's key. They have PyTorch's distributions, but not its values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.table import RuleContext, Unsupported, rule, widened


def _drawn(sampler: Callable[..., Array], shape: Sequence[Any], step: RuleContext) -> Array:
    """With the rows first, so that a row gets the same numbers however its batch is padded."""
    axis = next(iter(step.rows), None)
    if not axis:
        return sampler(step.key(), tuple(shape), jnp.float32)
    found = sampler(step.key(), (shape[axis], *shape[:axis], *shape[axis + 1 :]), jnp.float32)
    return jnp.moveaxis(found, 0, axis)


def dropped(x: Array, chance: float, step: RuleContext) -> Array:
    return _dropout(x, chance, True, step=step)[0]


@rule("native_dropout", "elementwise")
def _dropout(
    x: Array, chance: float, train: bool | None, *, step: RuleContext
) -> tuple[Array, Array]:
    if train is False or chance == 0:
        return x, jnp.ones(x.shape, bool)
    kept = _drawn(jax.random.uniform, x.shape, step) >= chance
    return x * jnp.where(kept, 1 / (1 - chance) if chance < 1 else 0, 0).astype(x.dtype), kept


@rule("rand rand_like")
def _rand(*_: Any, step: RuleContext) -> Array:
    """Rounded down, so that 16 bits do not make it 1."""
    levels = 2.0 ** min(jnp.finfo(step.dtype).nmant + 1, 24)
    return jnp.floor(_drawn(jax.random.uniform, step.shape, step) * levels) / levels


@rule("uniform")
def _uniform(_: Array, low: float, high: float, __: None, *, step: RuleContext) -> Array:
    return low + (high - low) * _rand(step=step)


@rule("randn randn_like")
def _randn(*_: Any, step: RuleContext) -> Array:
    return _drawn(jax.random.normal, step.shape, step)


@rule("normal")
def _normal(mean: Any, deviation: Any, *_: Any, step: RuleContext) -> Array:
    return lax.stop_gradient(mean + deviation * _randn(step=step))


@rule("normal_functional")
def _normal_like(_: Array, mean: float, deviation: float, __: None, *, step: RuleContext) -> Array:
    return _normal(mean, deviation, step=step)


@rule("exponential")
def _exponential(_: Array, rate: float, __: None, *, step: RuleContext) -> Array:
    """Never zero, since Gumbel noise is its logarithm."""
    found = _drawn(jax.random.exponential, step.shape, step)
    return jnp.maximum(found, jnp.finfo(jnp.float32).tiny) / rate


@rule("bernoulli")
def _bernoulli(x: Array, chance: Any, *_: None, step: RuleContext) -> Array:
    return _drawn(jax.random.uniform, step.shape, step) < (x if chance is None else chance)


@rule("randint.default randint.low randint_like.default randint_like.low_dtype")
def _randint(*args: Any, step: RuleContext) -> Array:
    bounds = args[1:] if "_like" in step.operation else args
    low, high = bounds[:2] if ".low" in step.operation else (0, bounds[0])
    if any(isinstance(end, int) and abs(end) >= 2**31 for end in (low, high)):
        raise Unsupported("with a bound beyond 32 bits")
    low, high = (jnp.asarray(end).astype(jnp.int32) for end in (low, high))

    def sampler(key: Array, shape: Sequence[Any], _: Any) -> Array:
        return jax.random.randint(key, shape, low, high, jnp.int32)

    with jax.enable_x64(False):
        return _drawn(sampler, step.shape, step)


@rule("randperm")
def _randperm(*_: Any, step: RuleContext) -> Array:
    return jnp.argsort(jax.random.bits(step.key(), step.shape, jnp.uint32))


@rule("multinomial")
def _multinomial(weights: Array, count: int, replace: bool, _: None, *, step: RuleContext) -> Array:
    step.require(weights >= 0)
    scores = lax.stop_gradient(jnp.log(weights))
    if not replace:
        return lax.top_k(scores + _drawn(jax.random.gumbel, scores.shape, step), count)[1]
    noise = _drawn(jax.random.gumbel, (*step.shape, scores.shape[-1]), step)
    return lax.argmax(scores[..., None, :] + noise, scores.ndim, jnp.int32)


@rule("rrelu_with_noise_functional")
def _rrelu(
    x: Array, _: Array, low: float, high: float, train: bool, __: None, *, step: RuleContext
) -> Any:
    slope = _uniform(x, low, high, None, step=step) if train else (low + high) / 2
    slopes = jnp.where(x > 0, 1, slope).astype(widened(step.dtype))
    return x * slopes, slopes


@rule("_sample_dirichlet")
def _dirichlet(concentration: Array, _: None, *, step: RuleContext) -> Array:
    return jax.random.dirichlet(step.key(), lax.stop_gradient(concentration), dtype=jnp.float32)
