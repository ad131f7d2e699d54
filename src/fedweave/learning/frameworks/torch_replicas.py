"""Copies of a PyTorch module, one for each worker. All share the memory of frozen parameters."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedweave.errors import FedweaveTypeError
from fedweave.learning.frameworks.torch_tensors import (
    ModuleTensors,
    Roles,
    Tensors,
    array_of,
    roles_of,
    tensor_of,
)
from fedweave.learning.weights import Choice

__all__ = ["Replica", "Replicas", "array_of", "tensor_of"]


class Replica(ModuleTensors):
    """A copy of the module, for one client at a time."""

    def __init__(self, module: torch.nn.Module, roles: Roles, held: Tensors) -> None:
        super().__init__(module, roles)
        self._held = held  # frozen buffers, which every client finds as they are here
        self.kept: dict[object, Any] = {}  # what an optimizer has made for this copy
        self._training: bool | None = None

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

    def load(self, params: Mapping[str, Any], state: Any = ()) -> None:
        super().load(params, state)
        with torch.no_grad():
            for name, tensor in self._held.items():
                self.module.get_buffer(name).copy_(tensor)


class Replicas:
    """Lends out copies of `module`, and makes one only when all the others are in use."""

    def __init__(self, module: torch.nn.Module, frozen: Choice) -> None:
        self.original = Replica(module, roles_of(module, frozen), {})
        self.device, self.aliases = self.original.device, self.original.aliases
        self._idle = [self._copy()]

    @contextlib.contextmanager
    def lent(self) -> Iterator[Replica]:
        try:
            replica = self._idle.pop()
        except IndexError:
            replica = self._copy()
        try:
            yield replica
        finally:
            self._idle.append(replica)

    def _copy(self) -> Replica:
        module, roles = self.original.module, self.original.roles
        shared: dict[int, Any] = {
            id(tensor): torch.nn.Parameter(tensor.detach(), requires_grad=False)
            for tensor in map(module.get_parameter, roles.frozen)
        }
        try:
            twin = copy.deepcopy(module, shared)
        except (RuntimeError, TypeError) as error:
            raise FedweaveTypeError(
                f"Each worker needs a copy of the module, and copy.deepcopy fails on it: {error}"
            ) from None
        return Replica(twin, roles, {n: module.get_buffer(n) for n in roles.frozen_buffers})
