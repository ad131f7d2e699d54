"""Convolutions in any number of dimensions, with the channels last."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.layouts import ChannelsLast, channels_last, plain
from fedweave.kernels.torch.table import rule


def per_axis(sizes: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """PyTorch lets one size stand for all of an image's axes."""
    listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return listed * rank if len(listed) == 1 else listed


@rule("convolution", "any")
def _convolution(
    x: Any,
    weight: Any,
    bias: Array | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> ChannelsLast:
    weight = plain(weight)
    rank = weight.ndim - 2
    strides, padding, dilation, extra = (
        per_axis(sizes, rank) for sizes in (strides, padding, dilation, extra)
    )
    edges, gaps = [(pad, pad) for pad in padding], (1,) * rank
    if transposed:
        reach = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
        edges = [
            (r - pad, r - pad + more) for r, pad, more in zip(reach, padding, extra, strict=True)
        ]
        grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(lax.collapse(grouped, 0, 2), range(2, rank + 2))
        strides, gaps = gaps, strides
    pixels = range(1, rank + 1)
    image = (0, rank + 1, *pixels)
    found = lax.conv_general_dilated(
        channels_last(x),
        weight.transpose(*range(2, rank + 2), 1, 0),
        strides,
        edges,
        gaps,
        dilation,
        lax.ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image),
        groups,
    )
    return ChannelsLast(found if bias is None else found + plain(bias))
