"""A PyTorch module's tensors, sorted by their role in a federation, and as the language's arrays.

Frozen tensors stay out of the arrays. A tied tensor is one array, under its first name. Floats
are sent as `float32`, and integers as `int32`, whatever the module keeps them in.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.weights import Choice, chosen
from fedweave.types import Array

Tensors = dict[str, torch.Tensor]


class Roles(NamedTuple):
    """Sorted names, as in `state_dict`. They hold for any copy of the module too."""

    trained: list[str]
    buffers: list[str]
    frozen: list[str]  # parameters
    frozen_buffers: list[str]
    frozen_norms: list[str]  # layers that use their running statistics in training too


def roles_of(module: torch.nn.Module, frozen: Choice) -> Roles:
    """Checks that `module` can be federated. Buffers outside `state_dict` have no role."""
    _require_module(module)
    params = {f"params.{name}": tensor for name, tensor in module.named_parameters()}
    saved = module.state_dict().keys()
    state = {f"state.{name}": x for name, x in module.named_buffers() if name in saved}
    fixed = {*chosen("frozen", frozen, params | state)}
    fixed.update(path for path, tensor in params.items() if not tensor.requires_grad)
    trained, buffers, frozen_params, frozen_buffers = (
        sorted(path.partition(".")[2] for path in paths)
        for paths in (
            params.keys() - fixed,
            state.keys() - fixed,
            params.keys() & fixed,
            state.keys() & fixed,
        )
    )
    for name in buffers:
        _require_averageable(name, module.get_buffer(name))
    norms = _frozen_norms(module, trained, frozen_buffers)
    return Roles(trained, buffers, frozen_params, frozen_buffers, norms)


class ModuleTensors:
    """Reads and writes the federated tensors of a module, in the order of their names."""

    def __init__(self, module: torch.nn.Module, roles: Roles) -> None:
        self.module, self.roles = module, roles
        self.trained: Tensors = {name: module.get_parameter(name) for name in roles.trained}
        self.device = next(itertools.chain(module.parameters(), [torch.empty(0)])).device

    @property
    def buffers(self) -> Tensors:
        """Looked up each time, since a module may replace a buffer and not just write to it."""
        return {name: self.module.get_buffer(name) for name in self.roles.buffers}

    def set_mode(self, training: bool) -> None:
        """`module.train(training)`, but for the frozen norms."""
        self.module.train(training)
        for name in self.roles.frozen_norms:
            self.module.get_submodule(name).eval()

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

    def aliases(self) -> dict[str, str]:
        """The first name of each federated tensor, by each of the names that it has."""
        first = {id(tensor): name for name, tensor in (self.trained | self.buffers).items()}
        named = self.module.state_dict(keep_vars=True).items()
        return {name: first[id(tensor)] for name, tensor in named if id(tensor) in first}

    def with_aliases(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays by their first names, as a `state_dict` that lacks only the frozen tensors."""
        return {name: arrays[first] for name, first in self.aliases().items()}

    def without_aliases(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse. It ignores frozen tensors, and keeps unknown names to be reported."""
        aliases, known = self.aliases(), self.module.state_dict()
        wanted = (name for name in arrays if name in aliases or name not in known)
        return {aliases.get(name, name): arrays[name] for name in wanted}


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


def _frozen_norms(
    module: torch.nn.Module, trained: list[str], frozen_buffers: Collection[str]
) -> list[str]:
    """Those whose statistics are frozen, and those in `eval()` whose parameters are.

    The mode alone says nothing, since pretrained models arrive in `eval()`. A norm that has no
    parameters goes by the nearest layer around it that has some, unless that is in training mode.
    """
    moving = {id(module.get_parameter(name)) for name in trained}

    def is_frozen(path: str) -> bool:
        if (layer := module.get_submodule(path)).training:
            return True  # so the norm inside it was put in eval() on purpose
        own = {*map(id, layer.parameters())}
        return not own & moving if own or not path else is_frozen(path.rpartition(".")[0])

    return sorted(
        path
        for path, layer in module.named_modules()
        if f"{path}.running_mean".removeprefix(".") in frozen_buffers
        or (isinstance(layer, _NormBase) and not layer.training and is_frozen(path))
    )


def _require_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise FedweaveTypeError(f"Expected a torch.nn.Module, found {module!r}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise FedweaveTypeError("TorchScript is not supported. Give the unscripted module.")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise FedweaveValueError("The module has lazy layers. Call it once on a batch first.")


def _require_averageable(name: str, buffer: torch.Tensor) -> None:
    """One infinity, as in an attention mask, would have every client's update thrown away."""
    buffer = buffer.to_dense()
    if not (buffer == buffer.int() if buffer.dtype == torch.int64 else buffer.isfinite()).all():
        raise FedweaveValueError(
            f"The buffer {name} cannot be averaged: it holds an infinity, a NaN or an integer "
            f"beyond 32 bits. If it is a constant, give frozen={[f'state.{name}']}."
        )
