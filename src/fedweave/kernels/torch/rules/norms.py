"""Batch, group, layer and RMS normalisation. PyTorch writes instance norms as batch norms."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.layouts import ChannelsLast, channels_last, plain
from fedweave.kernels.torch.rules.reductions import count
from fedweave.kernels.torch.table import rule


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalised(x: Array, mean: Array, variance: Array, eps: float, weight: Any, bias: Any) -> Any:
    scale = _affine(lax.rsqrt(variance + eps), weight, None)
    found = _affine(x - mean, scale, bias)
    return ChannelsLast(found) if found.ndim > 2 else found


@rule("_native_batch_norm_legit_no_training", "any")
def _batch_norm_in_evaluation(
    x: Any, weight: Any, bias: Any, mean: Array, variance: Array, _: float, eps: float
) -> Any:
    return _normalised(channels_last(x), mean, variance, eps, weight, bias)


@rule("_native_batch_norm_legit.no_stats", "any")
def _batch_norm_alone(x: Any, weight: Any, bias: Any, _: bool, __: float, eps: float) -> Any:
    x = channels_last(x)
    return _normalised(x, *_moments(x, range(x.ndim - 1)), eps, weight, bias)


@rule("_native_batch_norm_legit_functional", "any")
def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    old_mean: Array,
    old_variance: Array,
    train: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """With one value for each channel, where PyTorch raises, it uses the running statistics."""
    x = channels_last(x)
    axes = range(x.ndim - 1)
    mean, variance = (moment.ravel() for moment in _moments(x, axes))
    values = count(x, axes)
    fresh = (values > 1) & train
    unbiased = variance * values / jnp.maximum(values - 1, 1)
    running = (
        lax.stop_gradient(jnp.where(fresh, (1 - momentum) * old + momentum * new, old))
        for old, new in ((old_mean, mean), (old_variance, unbiased))
    )
    mean, variance = jnp.where(fresh, mean, old_mean), jnp.where(fresh, variance, old_variance)
    return _normalised(x, mean, variance, eps, weight, bias), None, None, *running


@rule("group_norm", "any")
def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Any:
    x = channels_last(x)
    pixels = range(1, x.ndim - 1)

    def group_mean(y: Array) -> Array:
        """By way of each channel's mean, so that the long sum runs along whole vectors."""
        means = y.mean(pixels, keepdims=True)
        grouped = means.reshape(*means.shape[:-1], groups, -1).mean(-1)
        return jnp.repeat(grouped, x.shape[-1] // groups, -1)

    mean = group_mean(x)
    return _normalised(x, mean, group_mean(jnp.square(x - mean)), eps, plain(weight), plain(bias))


@rule("layer_norm")
def _layer_norm(
    x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float, _: Any
) -> Array:
    mean, variance = _moments(x, range(-len(shape), 0))
    return _affine((x - mean) * lax.rsqrt(variance + eps), weight, bias)


@rule("rms_norm")
def _rms_norm(x: Array, shape: Sequence[int], weight: Any, eps: Any) -> Array:
    squares = jnp.square(x).mean(range(-len(shape), 0), keepdims=True)
    eps = jnp.finfo(x.dtype).eps if eps is None else eps
    return _affine(x * lax.rsqrt(squares + eps), weight, None)
