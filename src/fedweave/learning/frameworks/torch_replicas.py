"""Copies of a PyTorch module, one for each worker, and its tensors as the language's arrays.

Frozen tensors stay out of the arrays, and all copies share the memory of frozen parameters.
A tied tensor is one array, under its first name. Floats travel as `float32`, and integers as
`int32`, whatever the module keeps them in.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.weights import Choice, chosen
from fedweave.types import Array

Tensors = dict[str, torch.Tensor]


class Replica:
    """A module, with the tensors of it that are federated, in the order of their names."""

    def __init__(
        self, module: torch.nn.Module, trained: list[str], buffers: list[str], held: Tensors
    ) -> None:
        self.module, self._buffers = module, buffers
        self._held = held  # frozen buffers, which every client finds as they are here
        self.trained: Tensors = {name: module.get_parameter(name) for name in trained}
        self.kept: dict[object, Any] = {}  # what an optimizer has made for this copy
        self._training: bool | None = None

    @property
    def buffers(self) -> Tensors:
        """Looked up each time, since a module may replace a buffer and not just write to it."""
        return {name: self.module.get_buffer(name) for name in self._buffers}

    def set_training(self, training: bool | None) -> None:
        """None says that the user's code has had the module, and may have changed its mode."""
        if training is not None and not training == self._training == self.module.training:
            self.module.train(training)
            for layer, _, name in (path.rpartition(".") for path in self._held):
                if name == "running_mean":
                    self.module.get_submodule(layer).eval()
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
        with torch.no_grad():
            for name, tensor in self.trained.items():
                tensor.copy_(tensor_of(params[name]))
            for name, tensor in self.buffers.items() if state else ():
                tensor.copy_(tensor_of(state[name]))
            for name, tensor in self._held.items():
                self.module.get_buffer(name).copy_(tensor)

    def params(self) -> dict[str, Array]:
        return {name: array_of(tensor) for name, tensor in self.trained.items()}

    def state(self) -> Any:
        return {name: array_of(tensor) for name, tensor in self.buffers.items()} or ()


class Replicas:
    """Lends out copies of `module`, and makes one only when all the others are in use."""

    def __init__(self, module: torch.nn.Module, frozen: Choice) -> None:
        if not isinstance(module, torch.nn.Module):
            raise FedweaveTypeError(f"Expected a torch.nn.Module, found {module!r}.")
        if isinstance(module, torch.jit.ScriptModule):
            raise FedweaveTypeError(
                "TorchScript is not supported. Give the module as it was before."
            )
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise FedweaveValueError("The module has lazy layers. Call it once on a batch first.")
        params = {f"params.{name}": tensor for name, tensor in module.named_parameters()}
        saved = module.state_dict().keys()
        state = {f"state.{name}": x for name, x in module.named_buffers() if name in saved}
        fixed = {*chosen("frozen", frozen, params | state)}
        fixed.update(name for name, tensor in params.items() if not tensor.requires_grad)
        self._frozen = [params[name] for name in params.keys() & fixed]
        self._trained = sorted(name.removeprefix("params.") for name in params.keys() - fixed)
        self._held = {name.removeprefix("state."): state[name] for name in state.keys() & fixed}
        self._buffers = sorted(name.removeprefix("state.") for name in state.keys() - fixed)
        self.original = Replica(module, self._trained, self._buffers, {})
        for name, tensor in self.original.buffers.items():
            _require_averageable(name, tensor)
        self.device = next(itertools.chain(module.parameters(), [torch.empty(0)])).device
        self._idle = [self._copy()]

    def aliases(self) -> dict[str, str]:
        """The first name of each federated tensor, by each of the names that it has."""
        first = {id(x): name for name, x in (self.original.trained | self.original.buffers).items()}
        named = self.original.module.state_dict(keep_vars=True).items()
        return {name: first[id(tensor)] for name, tensor in named if id(tensor) in first}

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
        shared: dict[int, Any] = {
            id(tensor): torch.nn.Parameter(tensor.detach(), requires_grad=False)
            for tensor in self._frozen
        }
        try:
            module = copy.deepcopy(self.original.module, shared)
        except (RuntimeError, TypeError) as error:
            raise FedweaveTypeError(
                f"Each worker needs a copy of the module, and copy.deepcopy fails on it: {error}"
            ) from None
        return Replica(module, self._trained, self._buffers, self._held)


def _require_averageable(name: str, buffer: torch.Tensor) -> None:
    """One infinity, as in an attention mask, would have every client's update thrown away."""
    buffer = buffer.to_dense()
    if not (buffer == buffer.int() if buffer.dtype == torch.int64 else buffer.isfinite()).all():
        raise FedweaveValueError(
            f"The buffer {name} cannot be averaged: it holds an infinity, a NaN or an integer "
            f"beyond 32 bits. If it is a constant, give frozen={[f'state.{name}']}."
        )


def tensor_of(array: Any) -> torch.Tensor:
    """A view, only to be read."""
    return torch.from_dlpack(np.asarray(array))


def array_of(tensor: torch.Tensor, copied: bool = True) -> Array:
    """Read-only, which tells a host kernel's caller that it need not make a copy of its own."""
    if tensor.is_floating_point():
        dtype = torch.float32
    else:
        dtype = torch.int32 if tensor.dtype == torch.int64 else tensor.dtype
    tensor = tensor.detach().to_dense()
    array = tensor.to("cpu", dtype, copy=copied, memory_format=torch.contiguous_format).numpy()
    array.flags.writeable = False
    return array
