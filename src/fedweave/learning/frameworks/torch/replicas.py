"""Copies of a PyTorch module, one for each worker. All share the memory of frozen parameters."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedweave.backends.shards.accumulators import RELEASE_BYTES, release_freed_memory
from fedweave.errors import FedweaveTypeError
from fedweave.learning.frameworks.torch import guards
from fedweave.learning.frameworks.torch.tensors import (
    ModuleTensors,
    Tensors,
    array_of,
    roles_of,
    tensor_of,
)
from fedweave.learning.weights import Choice
from fedweave.types import Array

_LARGE_BYTES = 1 << 20  # a smaller tensor is quicker to copy than to replace


class Replica(ModuleTensors):
    """A copy of the user's module, for one client at a time."""

    def __init__(self, module: torch.nn.Module, original: ModuleTensors) -> None:
        super().__init__(module, original.roles)
        self.original = original
        self.kept: dict[object, Any] = {}  # what an optimizer has made for this copy
        self._training: bool | None = None
        self._released: Tensors = {}  # the shapes and strides of those that have no memory now

    def set_training(self, training: bool | None) -> None:
        """None says that the user's code has had the module, and may have changed its mode."""
        if training is not None and not training == self._training == self.module.training:
            self.set_mode(training)
        self._training = training

    @contextlib.contextmanager
    def on_one_row(self) -> Iterator[None]:
        """A BatchNorm that gets one value for each channel uses its running statistics."""

        def check(layer: torch.nn.Module, inputs: Any) -> None:
            if inputs and inputs[0].numel() == layer.num_features:
                layer.eval()

        norms = (layer for layer in self.module.modules() if isinstance(layer, _BatchNorm))
        with contextlib.ExitStack() as hooks:
            hooks.callback(self.set_training, None)
            for layer in norms:
                hooks.enter_context(layer.register_forward_pre_hook(check))
            yield

    def begin(self, params: Mapping[str, Any], state: Any) -> None:
        """Makes it ready for a client, which also finds the frozen buffers as they were given."""
        self._tidy()  # The last client's result has been added up by now.
        while self._released:
            name, like = self._released.popitem()
            self.trained[name].data = torch.empty_like(like, device="cpu")
        self.load(params, state)
        with torch.no_grad():
            for name in self.roles.frozen_buffers:
                self.module.get_buffer(name).copy_(self.original.module.get_buffer(name))

    def backward(self, loss: torch.Tensor) -> None:
        before = guards.gradient_marks(self.original)
        loss.backward()
        guards.require_own_gradients(self, self.original, before)

    def gradient_of(self, loss: torch.Tensor) -> None:
        """Leaves only its gradient, though the loss may have run a backward pass of its own."""
        self.drop_gradients()
        self.backward(loss)

    def drop_gradients(self) -> None:
        for tensor in self.trained.values():
            tensor.grad = None

    def params_from(self, start: Mapping[str, Any]) -> dict[str, Array]:
        """Where training has taken `start`. The arrays may be views, good until the next step."""
        return _moved(self.trained, start, copied=False)

    def take_params(self, start: Mapping[str, Any]) -> dict[str, Array]:
        """The same, to keep. Large tensors are not copied, but released."""
        large = {name: x for name, x in self.trained.items() if _is_large(x)}
        small = {name: x for name, x in self.trained.items() if name not in large}
        arrays = _moved(small, start, copied=True) | _moved(large, start, copied=False)
        self.release()
        return {name: arrays[name] for name in self.trained}

    def release(self) -> None:
        """Gives up the gradients, and the memory of large parameters until the next `begin`."""
        self.drop_gradients()
        for name, tensor in self.trained.items():
            if _is_large(tensor):
                self._released[name] = torch.empty_like(tensor, device="meta")
                tensor.data = tensor.new_empty(0)
        self._tidy()

    def state_from(self, start: Any) -> Any:
        return _moved(self.buffers, start, copied=True) or ()

    def _tidy(self) -> None:
        if sum(like.nbytes for like in self._released.values()) >= RELEASE_BYTES:
            release_freed_memory()


class Replicas:
    """Lends out copies of `module`, and makes one only when all the others are in use."""

    def __init__(self, module: torch.nn.Module, frozen: Choice) -> None:
        self.original = ModuleTensors(module, roles_of(module, frozen))
        # The layers as they are now, around the user's own tensors. It is never run.
        tensors = itertools.chain(module.parameters(), module.buffers())
        self._pattern = _copy_of(module, {id(tensor): tensor for tensor in tensors})
        self._idle: list[Replica] = []

    def __getstate__(self) -> dict[str, Any]:
        """A Ray worker makes its own copies."""
        return vars(self) | {"_idle": []}

    @contextlib.contextmanager
    def lent(self) -> Iterator[Replica]:
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = self.fresh()
        try:
            yield replica
        finally:
            replica.drop_gradients()
            self._idle.append(replica)

    def fresh(self) -> Replica:
        """A copy that no code has had yet."""
        frozen = {name: self._pattern.get_parameter(name) for name in self.original.roles.frozen}
        with torch.inference_mode(False):
            shared = {id(x): guards.untrainable(name, x) for name, x in frozen.items()}
            replica = Replica(_copy_of(self._pattern, shared), self.original)
        for name, tensor in replica.trained.items():
            tensor.requires_grad_(True)
            for hook in (self.original.trained[name]._backward_hooks or {}).values():
                tensor.register_hook(hook)  # which deepcopy leaves out
        return replica


def _is_large(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes >= _LARGE_BYTES)


def _copy_of(module: torch.nn.Module, shared: dict[int, Any]) -> torch.nn.Module:
    try:
        return copy.deepcopy(module, shared)
    except (RuntimeError, TypeError) as error:
        raise FedweaveTypeError(
            f"Each worker needs a copy of the module, and copy.deepcopy fails on it: {error}"
        ) from None


def _moved(tensors: Tensors, start: Mapping[str, Any], copied: bool) -> dict[str, Array]:
    """A 16-bit tensor began at a rounding of `start`, which is no part of its update."""

    def array(name: str, tensor: torch.Tensor) -> Array:
        if not tensor.is_floating_point() or tensor.itemsize >= 4:
            return array_of(tensor, copied)
        first = tensor_of(start[name]).to(tensor.device)
        change = tensor.detach().float() - first.to(tensor.dtype).float()
        return array_of(change.add_(first), copied=False)

    return {name: array(name, tensor) for name, tensor in tensors.items()}
