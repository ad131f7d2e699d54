"""Complex numbers, Fourier transforms, and the factorisations whose results are unique."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.table import RuleContext, rule

rule("complex", "elementwise")(
    lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary))
)
rule("polar", "elementwise")(lambda size, angle: size * lax.complex(jnp.cos(angle), jnp.sin(angle)))
rule("angle", "elementwise")(lambda x: jnp.angle(x))
rule("_conj", "elementwise")(lambda x: jnp.conj(x))
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
rule("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))


def _scaled(x: Array, sizes: Sequence[int], normalisation: int) -> Array:
    """PyTorch numbers them: none, by the root of the size, and by the size."""
    return x * math.prod(sizes) ** (-normalisation / 2)


@rule("_fft_r2c")
def _real_fft(x: Array, axes: Sequence[int], normalisation: int, one_sided: bool) -> Array:
    found = (jnp.fft.rfftn if one_sided else jnp.fft.fftn)(x, axes=axes)
    return _scaled(found, [x.shape[axis] for axis in axes], normalisation)


@rule("_fft_c2r")
def _inverse_real_fft(
    x: Array, axes: Sequence[int], normalisation: int, _: int, *, step: RuleContext
) -> Array:
    sizes = [step.shape[axis] for axis in axes]
    return _scaled(jnp.fft.irfftn(x, sizes, axes, norm="forward"), sizes, normalisation)


@rule("_fft_c2c")
def _fft(x: Array, axes: Sequence[int], normalisation: int, forward: bool) -> Array:
    found = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return _scaled(found, [x.shape[axis] for axis in axes], normalisation)


rule("linalg_inv")(lambda x: jnp.linalg.inv(x))
rule("linalg_det")(lambda x: jnp.linalg.det(x))
rule("linalg_slogdet")(lambda x: tuple(jnp.linalg.slogdet(x)))
rule("linalg_cholesky")(lambda x, upper: jnp.linalg.cholesky(x, upper=upper))


@rule("linalg_solve")
def _solve(a: Array, b: Array, left: bool) -> Array:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return jnp.linalg.solve(a, b[..., None])[..., 0]
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


@rule("linalg_solve_triangular")
def _solve_triangular(
    a: Array, b: Array, upper: bool, left: bool, unit: bool, *, step: RuleContext
) -> Any:
    a, b = (jnp.broadcast_to(x, (*step.shape[:-2], *x.shape[-2:])) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unit)
