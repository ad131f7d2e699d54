"""Operations of our own, which say in a graph what `torch.export` would lose or unroll."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("fedweave::stop_gradient", mutates_args=())
def _stop_gradient(x: Tensor) -> Tensor:
    return x.clone()


@torch.library.custom_op("fedweave::cotangent", mutates_args=())
def _cotangent(x: Tensor) -> Tensor:
    """Stands for the gradient with respect to `x`, which a custom backward pass is traced on."""
    return torch.zeros_like(x)


@torch.library.custom_op("fedweave::with_gradient", mutates_args=())
def _with_gradient(
    outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor], gradients: list[Tensor]
) -> list[Tensor]:
    """`outputs`, whose `cotangents` give `inputs` these `gradients`."""
    return [x.clone() for x in outputs]


@torch.library.custom_op("fedweave::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: Tensor,
    first: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    """`torch.lstm` and its kin, whose shapes PyTorch would find by going through every step."""
    state = first if kind == "lstm" else first[0]
    options = biased, layers, dropout, train, both_ways, batch_first
    return [y.contiguous() for y in getattr(torch, kind)(x, state, weights, *options)]


@_recurrent.register_fake
def _recurrent_shapes(kind: str, x: Tensor, first: list[Tensor], *options: Any) -> list[Tensor]:
    width = first[0].shape[-1] * (1 + options[-2])
    return [x.new_empty(*x.shape[:-1], width), *(part.new_empty(part.shape) for part in first)]


def _loss_shape(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, *_: Any
) -> Tensor:
    rows = (*x.shape[:1], *x.shape[2:]) if x.ndim > 1 else ()
    return x.new_empty(() if reduction else rows)


def _twin(loss: Any) -> Any:
    """PyTorch 2.13 gives these losses a scalar's shape when it is told not to decompose them."""
    name, parenthesis, signature = str(loss._schema).replace("aten::", "fedweave::").partition("(")
    torch.library.define(name, parenthesis + signature)
    torch.library.impl(name, "default", loss)
    torch.library.register_fake(name, _loss_shape)
    return getattr(torch.ops.fedweave, name.partition("::")[2]).default


_LOSSES = ("cross_entropy_loss", "nll_loss_nd")
TWINS = {loss: _twin(loss) for loss in (getattr(torch.ops.aten, n).default for n in _LOSSES)}

_stop_gradient.register_fake(lambda x: torch.empty_like(x))
_cotangent.register_fake(lambda x: torch.empty_like(x))
_with_gradient.register_fake(lambda outputs, *_: [*map(torch.empty_like, outputs)])

cotangent = torch.ops.fedweave.cotangent.default
with_gradient = torch.ops.fedweave.with_gradient.default
recurrent = torch.ops.fedweave.recurrent.default


def stop_gradient(x: Tensor) -> Tensor:
    return torch.ops.fedweave.stop_gradient.default(x.detach())
