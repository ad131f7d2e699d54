"""Activations. At a kink, the gradient is PyTorch's choice, and a NaN passes through."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.table import RuleContext, rule

rule("sigmoid", "elementwise", "result")(jax.nn.sigmoid)
rule("tanh", "elementwise", "result")(jnp.tanh)
rule("relu", "elementwise")(jax.nn.relu)
rule("silu", "elementwise")(jax.nn.silu)
rule("mish", "elementwise")(jax.nn.mish)
rule("log_sigmoid", "elementwise")(jax.nn.log_sigmoid)


@rule("leaky_relu _prelu_kernel", "elementwise")
def _leaky_relu(x: Array, slope: Any) -> Array:
    return jnp.where(x > 0, x, x * slope)


@rule("hardtanh", "elementwise")
def _hardtanh(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@rule("hardsigmoid", "elementwise")
def _hardsigmoid(x: Array) -> Array:
    return _hardtanh(x + 3, 0, 6) / 6


@rule("hardswish", "elementwise")
def _hardswish(x: Array) -> Array:
    return x * _hardsigmoid(x)


@rule("elu", "elementwise")
def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    below = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, below)


@rule("celu", "elementwise")
def _celu(x: Array, alpha: float) -> Array:
    return _elu(x, alpha, 1, 1 / alpha)


@rule("gelu", "elementwise")
def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


@rule("softplus", "elementwise")
def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@rule("_softmax _log_softmax")
def _softmax(x: Array, axis: int, _: bool, *, step: RuleContext) -> Array:
    function = jax.nn.log_softmax if "log" in step.operation else jax.nn.softmax
    return function(x, axis if x.ndim else None)
