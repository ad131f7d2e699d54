"""Interpolation and adaptive averages.

Each is a linear map along one axis after another. Its weights are read off PyTorch's own kernel, by
resizing unit vectors, so every mode has PyTorch's rounding of positions and its edges.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from fedweave.kernels.torch.rules.pools import Sizes, on_images
from fedweave.kernels.torch.table import RuleContext, rule

# Up to this many inputs, a matrix product is faster than gathering the few that count.
_DENSE = 256
Taps = tuple[Any, Any]  # for each output, the positions that it reads and their weights


def _taps(resize: Callable[[Any], Any], size: int, axis: int, rank: int) -> Taps:
    # Some kernels take a short cut for an axis of length 1, so the others have two.
    shape, found = [size if each == axis else 1 for each in range(rank)], []
    for first in range(0, size, _DENSE):
        units = torch.arange(first, min(first + _DENSE, size))[:, None] == torch.arange(size)
        images = units.float().view(-1, 1, *shape).expand(-1, 1, *(max(n, 2) for n in shape))
        resized = resize(images if size > 1 else images.narrow(axis + 2, 0, 1))
        weights = resized.movedim(axis + 2, 1).flatten(2)[..., 0].numpy().T
        outputs, inputs = np.nonzero(weights)
        found.append((outputs, inputs + first, weights[outputs, inputs]))
    outputs, inputs, weights = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(outputs, kind="stable")
    outputs, counts = outputs[order], np.bincount(outputs)
    slots = np.arange(len(outputs)) - (np.cumsum(counts) - counts)[outputs]
    taps = np.zeros((len(counts), counts.max()), np.int32), np.zeros((len(counts), counts.max()))
    taps[0][outputs, slots], taps[1][outputs, slots] = inputs[order], weights[order]
    return taps


def _mixed(x: Array, axis: int, positions: Any, weights: Any) -> Array:
    size, (outputs, width) = x.shape[axis], positions.shape
    if width == 1 and np.array_equal(positions[:, 0], np.arange(size).repeat(outputs // size)):
        return jnp.repeat(x, outputs // size, axis)
    if width == 1:
        return jnp.take(x, positions[:, 0], axis, mode="clip")
    if size > _DENSE:
        spread = np.expand_dims(weights, tuple(range(2, x.ndim - axis + 1))).astype(x.dtype)
        return (jnp.take(x, positions, axis, mode="clip") * spread).sum(axis + 1)
    matrix = np.zeros((outputs, size), x.dtype)
    np.add.at(matrix, (np.arange(outputs)[:, None], positions), weights)
    return jnp.moveaxis(lax.dot_general(x, matrix, (((axis,), (1,)), ((), ()))), -1, axis)


@rule(
    """upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec
    _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec
    _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec""",
    "any",
)
@on_images
def _interpolate(x: Array, out: Sizes, _: Any, *options: Any, step: RuleContext) -> Array:
    *corners, scales = options
    kernel, rank = getattr(torch.ops.aten, step.operation.split(".")[1]).vec, len(out)

    def resize(axis: int, images: Any) -> Any:
        if scales:
            factors = [scale if each == axis else 1.0 for each, scale in enumerate(scales)]
            return kernel(images, None, *corners, factors)
        return kernel(images, _only(out, axis), *corners, None)

    for axis, size in enumerate(x.shape[1:-1]):
        x = _mixed(x, axis + 1, *_taps(functools.partial(resize, axis), size, axis, rank))
    return x


def _only(out: Sizes, axis: int) -> Sequence[int]:
    return [size if each == axis else 2 for each, size in enumerate(out)]


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", "any")
@on_images
def _adaptive_avg_pool(x: Array, out: Sizes, _: Sizes, *, step: RuleContext) -> Array:
    sizes = [*zip(x.shape[1:-1], out, strict=True)]
    if all(size % n == 0 for size, n in sizes):
        blocks = [part for size, n in sizes for part in (n, size // n)]
        return x.reshape(x.shape[0], *blocks, x.shape[-1]).mean(range(2, len(blocks) + 1, 2))
    for axis, (size, n) in enumerate(sizes):
        resize = functools.partial(torch.adaptive_avg_pool1d, output_size=n)
        x = _mixed(x, axis + 1, *_taps(resize, size, 0, 1))
    return x
