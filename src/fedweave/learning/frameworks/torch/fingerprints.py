"""Digests of a PyTorch model and its optimizer, for the fingerprint of a host kernel."""

import hashlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

import fedweave as fw
from fedweave.kernels.fingerprints import Fingerprint, digest, settings_of
from fedweave.learning.frameworks.torch.batches import BatchConverter
from fedweave.learning.frameworks.torch.dry_runs import dry_run
from fedweave.learning.frameworks.torch.replicas import Replicas
from fedweave.learning.functions import Function
from fedweave.types import values

_DRY_RUNS = 3  # which must agree, since a function may have a generator or a counter of its own


def of_model(
    replicas: Replicas, batches: BatchConverter, functions: Mapping[str, Function]
) -> Fingerprint:
    """Weights that train are no part of it, since a checkpoint replaces them."""
    module, roles = replicas.original.module, replicas.original.roles
    layers = [
        (path, type(layer).__name__, layer.extra_repr() if _library(layer) == "torch" else "")
        for path, layer in module.named_modules()
    ]
    dtypes = [tensor.dtype for tensor in module.parameters()]
    frozen = [*map(module.get_parameter, roles.frozen)]
    frozen += map(module.get_buffer, roles.frozen_buffers)
    parts = {"the module's layers": digest((layers, dtypes, roles))}
    parts["the frozen weights"] = digest(_plain(frozen))
    settings: dict[str, str] = {}
    for name, function in functions.items():
        if traced := _trace(function, replicas, batches, training=name == "loss"):
            parts[f"the operations of the model's {name}"] = traced
        else:
            settings |= settings_of(function)
    libraries = sorted({"torch", *map(_library, module.modules())})
    versions = ((name, getattr(sys.modules.get(name), "__version__", None)) for name in libraries)
    return Fingerprint(parts, settings, ", ".join(f"{n} {v}" for n, v in versions if v))


def of_optimizer(optimizer: torch.optim.Optimizer, parameters: Mapping[str, torch.Tensor]) -> str:
    names = {id(tensor): name for name, tensor in parameters.items()}
    groups = [
        g | {"params": sorted(names[id(x)] for x in g["params"])} for g in optimizer.param_groups
    ]
    state = {names[id(tensor)]: slots for tensor, slots in optimizer.state.items() if slots}
    return digest((type(optimizer).__name__, _plain(groups), _plain(state)))


def of_jax(function: Callable[[Any], Any], type_: fw.Type) -> str:
    """The argument may have unknown sizes, and any size stands for those."""

    def example(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct([2 if n is None else n for n in leaf.shape], leaf.dtype)

    leaves = [*map(example, type_.leaves)]
    flat = jax.jit(lambda *arrays: function(values.unflatten(type_, arrays)))
    return digest(flat.lower(*leaves).as_text())


def _trace(
    function: Function, replicas: Replicas, batches: BatchConverter, training: bool
) -> str | None:
    def once() -> str:
        replica = replicas.fresh()
        with torch.no_grad():  # The code may branch on the weights, and the initial ones may vary.
            for tensor in (replica.trained | replica.buffers).values():
                tensor.fill_(0.01)
        return dry_run(function, replica, batches, training).digest

    try:
        found = {once() for _ in range(_DRY_RUNS)}
    except Exception:  # It need not take a dummy batch.
        return None
    return found.pop() if len(found) == 1 else None


def _library(layer: torch.nn.Module) -> str:
    return type(layer).__module__.partition(".")[0]


def _plain(value: Any) -> Any:
    """What `digest` can take. An object of another kind is known only by its class."""
    match value:
        case torch.Tensor():
            dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
            raw = dense.cpu().contiguous().view(-1).view(torch.uint8)
            return hashlib.sha256(raw.numpy()).digest()
        case Mapping():
            return sorted((str(key), repr(_plain(inner))) for key, inner in value.items())
        case list() | tuple():
            return [*map(_plain, value)]
        case int() | float():
            return float(value)
    return value if value is None or isinstance(value, str) else type(value).__name__
