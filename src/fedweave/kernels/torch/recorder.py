"""Watches the user's code while it is exported, and records what `torch.export` alone would lose.

An exported graph is for inference: it does not say where autograd stops. Here, whatever PyTorch
gives no gradient goes through `stop_gradient`. That makes a copy where PyTorch makes a view, so
a write to such a copy is refused.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from fedweave.errors import user_line
from fedweave.kernels.torch import operators
from fedweave.kernels.torch.graph import refusal

_RECURRENT = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag")}
_BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_BELOW = {Tensor.lt, Tensor.__lt__, torch.lt}
_ABOVE = {Tensor.ge, Tensor.__ge__, torch.ge, Tensor.gt, Tensor.__gt__, torch.gt}


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`stand_ins` replace the module's own tensors, by their `id`, wherever a closure kept one."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self._copies: dict[Any, Tensor] = {}  # of tensors that have a gradient, by their memory
        self._uniform: list[Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda x: self._stand_ins.get(id(x), x), (args, kwargs or {})
        )
        if function == Tensor.data.__get__:
            function = Tensor.detach
        elif getattr(function, "__name__", "") == "__get__" and function not in _VIEWS:
            return function(*args)
        with torch.fx.traceback.annotate({"line": tuple(user_line() or ())}):
            return self._special(function, args, kwargs)

    def _special(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in _BACKWARD:
            raise refusal("it runs a backward pass of its own")
        if function is Tensor.register_hook:
            advice = "A torch.autograd.Function can change a gradient, and is compiled."
            raise refusal("it has a hook on a gradient", advice=advice)
        if function == Tensor.data.__set__:
            with torch.no_grad():
                return self._tracked(Tensor.copy_, args, kwargs)
        if function is torch._is_all_true:  # how `torch.distributions` checks its arguments
            self._special(torch._assert_async, (args[0].all(), "invalid argument"), {})
            return torch.tensor(True)
        if function in (torch.take_along_dim, Tensor.take_along_dim):
            function = _take_along_dim
        if function in _RECURRENT:
            function = functools.partial(_recurrent, _RECURRENT[function])
        if function in _BELOW | _ABOVE and self._is_decided(*args):
            return torch.tensor((args[1] >= 1) == (function in _BELOW)).view(args[0].shape)
        found = self._tracked(function, args, kwargs)
        if function is torch.rand and all(isinstance(n, int) and n == 1 for n in found.shape):
            self._uniform.append(found)
        return found

    def _is_decided(self, x: Any = None, bound: Any = None) -> bool:
        """As in LayerDrop at a probability of 0, where a branch on a draw always goes one way."""
        drawn = any(x is draw for draw in self._uniform)
        return drawn and isinstance(bound, int | float) and not 0 < bound < 1

    def _tracked(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Calls a function so that the graph has a gradient just where PyTorch has one."""
        given = _tensors((args, kwargs))
        live = {id(x): x for x in given if x.requires_grad}
        stopped = {} if torch.is_grad_enabled() else {k: self._cut(x) for k, x in live.items()}
        if stopped:
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: stopped.get(id(x), x), (args, kwargs)
            )
        versions = [(x, x._version) for x in _tensors((args, kwargs)) if _memory(x) in self._copies]
        sizes = [n for x in given for n in x.shape if _varies(n)]
        found = function(*args, **kwargs)
        if not all(map(_varies, sizes)) and function is not Tensor.__len__:
            name = getattr(function, "__name__", function)
            raise refusal(f"{name} needs to know the number of rows, and batches differ in that")
        if any(x._version != version for x, version in versions):
            raise refusal(
                "it writes to a tensor behind autograd's back, by .data, detach() or no_grad()",
                advice="Compute a new tensor in its place. Only the optimizer changes parameters.",
            )
        originals = {id(copy): live[key] for key, copy in stopped.items()}

        def settled(x: Tensor) -> Tensor:
            if stopped or x.requires_grad or not (x.is_floating_point() or x.is_complex()):
                return originals.get(id(x), x)
            if any(x is each for each in given):
                return x.copy_(operators.stop_gradient(x)) if id(x) in live else x
            shared = any(_memory(x) == _memory(each) for each in live.values())
            return self._cut(x) if shared else operators.stop_gradient(x)

        return pytree.tree_map_only(Tensor, settled, found) if live and _tensors(found) else found

    def _cut(self, x: Tensor) -> Tensor:
        copy = operators.stop_gradient(x)
        self._copies[_memory(copy)] = copy
        return copy


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """PyTorch's own fixes the number of rows."""
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    shape = [*torch.broadcast_shapes(*(x.narrow(dim, 0, 1).shape for x in (input, indices)))]
    shape[dim] = -1
    wrapped = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(shape).gather(dim, wrapped.expand(shape))


def _memory(x: Tensor) -> int:
    if x.layout != torch.strided:
        raise refusal("it has a sparse tensor", advice="Make it dense with to_dense().")
    return x.untyped_storage()._cdata


def _recurrent(kind: str, x: Tensor, state: Any, weights: Any, *options: Any) -> tuple[Tensor, ...]:
    if not isinstance(options[0], bool):
        raise refusal("it packs sequences", advice="Pad them, and pick each one's last output.")
    first = [state] if isinstance(state, Tensor) else [*state]
    return tuple(operators.recurrent(kind, x, first, weights, *options))


@contextlib.contextmanager
def counting_norms() -> Iterator[None]:
    """Batch norms count their batches in the graph, and not in Python.

    With `momentum=None`, PyTorch reads that count as a float. And a batch of one value for each
    channel, which leaves the statistics alone, is not counted.
    """

    def forward(layer: Any, x: Tensor) -> Tensor:
        if not (is_recording() and layer.training and layer.track_running_stats):
            return usual(layer, x)
        running, momentum = (layer.running_mean, layer.running_var), layer.momentum
        before = [each.clone() for each in running]
        layer.momentum = 1.0 if momentum is None else momentum
        found, layer.momentum = usual(layer, x), momentum
        if layer.num_batches_tracked is None:
            return found
        for now, old in zip(running, before, strict=True) if momentum is None else ():
            now.copy_(old + (now - old) / layer.num_batches_tracked)
        if all(isinstance(size, int) and size == 1 for size in x.shape[2:]):
            layer.num_batches_tracked.sub_((torch.full((), x.shape[0]) == 1).long())
        return found

    usual: Callable[..., Tensor] = _BatchNorm.forward
    with patched(_BatchNorm, "forward", forward):
        yield


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual) if usual else delattr(owner, name)


def is_recording() -> bool:
    """Whether the user's code is being exported here: on this thread, and in no operation."""
    return any(isinstance(x, Recorder) for x in torch.overrides._get_current_function_mode_stack())
