"""A `torch.autograd.Function` keeps its own backward pass, which `torch.export` would drop.

Both passes are traced into the one graph. The backward pass starts from `cotangent` operations, by
which `lowering` tells its operations from the others.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from fedweave.kernels.torch import operators
from fedweave.kernels.torch.graph import refusal
from fedweave.kernels.torch.recorder import is_recording, patched


class _Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    to_save: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


def custom_gradients() -> contextlib.AbstractContextManager[None]:
    """In the base class that `Function.apply` calls, since users keep that method in variables."""
    return patched(_SingleLevelFunction, "apply", classmethod(_apply))


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_recording():
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    if kwargs:
        raise refusal(f"{function.__name__}.apply is given keywords")
    apart = function.setup_context is not torch.autograd.Function.setup_context
    needed = [torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad for x in args]
    if function is CheckpointFunction:  # It only saves memory.
        with torch.set_grad_enabled(any(needed)):
            return args[0](*args[2:])
    context = _Context(tuple(needed))
    with torch.no_grad():
        found = function.forward(*args) if apart else function.forward(context, *args)
        if apart:
            function.setup_context(context, args, found)
    return _attached(function, context, args, found) if any(needed) else found


def _attached(function: Any, context: _Context, args: Any, found: Any) -> Any:
    results = [*found] if isinstance(found, tuple) else [found]
    moving = [
        at
        for at, x in enumerate(results)
        if isinstance(x, Tensor)
        and x.is_floating_point()
        and not any(x is each for each in context.non_differentiable)
    ]
    with torch.no_grad():
        given = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in results]
        for at in moving:
            given[at] = operators.cotangent(results[at])
        # Copies, since a backward pass may write to what it is given.
        back = function.backward(context, *(x if x is None else x.clone() for x in given))
        triples = zip(args, back if isinstance(back, tuple) else [back], context.needs_input_grad)  # noqa: B905
        pairs = [(x, dx.sum_to_size(x.shape)) for x, dx, need in triples if need and dx is not None]
    outputs = operators.with_gradient(
        [results[at] for at in moving],
        [x for x, _ in pairs],
        [given[at] for at in moving],
        [dx for _, dx in pairs],
    )
    for at, output in zip(moving, outputs, strict=True):
        results[at] = output
    return tuple(results) if isinstance(found, tuple) else results[0]
