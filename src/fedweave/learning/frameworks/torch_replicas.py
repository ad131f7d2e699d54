"""Copies of a PyTorch module, one for each worker, and its tensors as the language's arrays.

Frozen parameters stay out of the arrays, and every copy shares their memory with the original.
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

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.weights import Choice, chosen
from fedweave.types import Array

Tensors = dict[str, torch.Tensor]


class Replica:
    """A module, with the tensors of it that are federated, in the order of their names."""

    def __init__(self, module: torch.nn.Module, trained: list[str], buffers: list[str]) -> None:
        self.module, self._buffers = module, buffers
        self.trained: Tensors = {name: module.get_parameter(name) for name in trained}
        self.kept: dict[object, Any] = {}  # what an optimizer has made for this copy
        self._training: bool | None = None

    @property
    def buffers(self) -> Tensors:
        """Looked up each time, since a module may replace a buffer and not just write to it."""
        return {name: self.module.get_buffer(name) for name in self._buffers}

    def set_training(self, training: bool | None) -> None:
        """None says that the user's code has had the module, and may have changed its mode."""
        if training is not None and training != self._training:
            self.module.train(training)
        self._training = training

    def load(self, params: Mapping[str, Any], state: Any = ()) -> None:
        with torch.no_grad():
            for name, tensor in self.trained.items():
                tensor.copy_(tensor_of(params[name]))
            for name, tensor in self.buffers.items() if state else ():
                tensor.copy_(tensor_of(state[name]))

    def params(self) -> dict[str, Array]:
        return {name: array_of(tensor) for name, tensor in self.trained.items()}

    def state(self) -> Any:
        return {name: array_of(tensor) for name, tensor in self.buffers.items()} or ()


class Replicas:
    """Lends out copies of `module`, and makes one only when all the others are in use."""

    def __init__(self, module: torch.nn.Module, frozen: Choice) -> None:
        if not isinstance(module, torch.nn.Module):
            raise FedweaveTypeError(f"Expected a torch.nn.Module, found {module!r}.")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise FedweaveValueError("The module has lazy layers. Call it once on a batch first.")
        params = {f"params.{name}": tensor for name, tensor in module.named_parameters()}
        fixed = {*chosen("frozen", frozen, params)}
        fixed.update(name for name, tensor in params.items() if not tensor.requires_grad)
        self._frozen = [params[name] for name in fixed]
        self._trained = sorted(name.removeprefix("params.") for name in params.keys() - fixed)
        saved = module.state_dict().keys()
        self._buffers = sorted(name for name, _ in module.named_buffers() if name in saved)
        self.original = Replica(module, self._trained, self._buffers)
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
        return Replica(module, self._trained, self._buffers)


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
