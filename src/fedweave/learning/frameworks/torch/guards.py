"""Checks that a user's code trains the copy that it is given, and leaves the original alone.

`copy.deepcopy` cannot follow a closure or a global. Code that reaches the original module through
one runs without complaint, and trains nothing.
"""

import contextlib
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedweave.errors import FedweaveValueError, Location
from fedweave.learning.frameworks.torch.tensors import ModuleTensors, Tensors
from fedweave.learning.functions import ModelFunctions, not_a_function

_USE_THE_ARGUMENT = (
    "Each client gets a copy of the module as the function's first argument. Use that one, not a "
    "global or a closure, and replace a layer such as `lambda x: self.a(x)` by a method."
)


def require_no_modules(functions: ModelFunctions) -> None:
    """A criterion such as `nn.MSELoss()` is callable, but not with `(module, batch)`."""
    for name, fn in functions.named:
        if isinstance(fn, torch.nn.Module):
            raise not_a_function(name, fn, "module")


def untrainable(name: str, frozen: torch.Tensor) -> torch.Tensor:
    """A parameter in the same memory, which raises if it is unfrozen and gets a gradient."""

    def refuse(gradient: torch.Tensor) -> None:
        raise FedweaveValueError(
            f"{name} is frozen, but a client unfroze it to train it. Frozen weights are shared and "
            "never sent. Leave it trainable in from_torch, and freeze it where it should not train."
        )

    twin = torch.nn.Parameter(frozen.detach(), requires_grad=False)
    if twin.is_floating_point() and not twin.is_inference():
        twin.requires_grad_(True).register_hook(refuse)
    return twin.requires_grad_(False)


def untrained(names: Collection[str], location: Location | None = None) -> FedweaveValueError:
    return FedweaveValueError(
        f"The gradient of {_some(names)} goes to your original module, so it would never train. "
        + _USE_THE_ARGUMENT,
        location,
    )


def warn_of_original(function: str, names: Collection[str]) -> None:
    warnings.warn(
        f"The model's {function} uses {_some(names)} of your original module, which training does "
        f"not change. {_USE_THE_ARGUMENT} If you mean the initial weights, use a frozen "
        "copy.deepcopy of the module.",
        stacklevel=2,
    )


def gradient_marks(original: ModuleTensors) -> list[int | None]:
    """They change when a backward pass reaches `original`."""
    return [None if (g := x.grad) is None else g._version for x in original.trained.values()]


def require_own_gradients(
    replica: ModuleTensors, original: ModuleTensors, before: list[int | None]
) -> None:
    """A gradient that reaches both is only a warning, since the original may be a reference."""
    if (after := gradient_marks(original)) == before:
        return
    marks = zip(original.trained, before, after, strict=True)
    reached = [name for name, old, new in marks if old != new]
    if missed := [name for name in reached if replica.trained[name].grad is None]:
        raise untrained(missed)
    warn_of_original("loss", reached)


@contextlib.contextmanager
def own_loop(
    replica: ModuleTensors, original: ModuleTensors, location: Location | None
) -> Iterator[None]:
    """Watches a user's training function, and then finds the parameters that it left."""
    users = dict(original.module.named_parameters())
    thread, stepped = threading.get_ident(), set[int]()

    def before_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if threading.get_ident() == thread:
            stepped.update(id(x) for group in optimizer.param_groups for x in group["params"])
            if not stepped.isdisjoint(map(id, users.values())):
                raise _foreign_optimizer("your original module", None)

    marks, sums, start = gradient_marks(original), _sums(users), _sums(replica.trained)
    versions = [x._version for x in replica.trained.values()]
    with register_optimizer_step_pre_hook(before_step):
        yield
    now = dict(replica.module.named_parameters(remove_duplicate=False))  # layers may be replaced
    replica.trained = {name: now.get(name, x) for name, x in replica.trained.items()}
    if changed := [name for name, total in _sums(users).items() if total != sums[name]]:
        raise FedweaveValueError(
            f"The training function wrote to {_some(changed)} of your original module, with which "
            "each client's copy shares its frozen weights. Change only the trainable parameters "
            "of its `module` argument.",
            location,
        )
    require_own_gradients(replica, original, marks)
    own = replica.trained.values()
    idle = stepped and stepped.isdisjoint(map(id, own)) and versions == [x._version for x in own]
    if idle and start == _sums(replica.trained):
        raise _foreign_optimizer("another module", location)


def _foreign_optimizer(whose: str, location: Location | None) -> FedweaveValueError:
    return FedweaveValueError(
        f"The training function steps an optimizer of {whose}, so the client's copy would never "
        "train. Make the optimizer inside the function, from its `module` argument.",
        location,
    )


def _sums(tensors: Tensors) -> dict[str, str]:
    """They show a write through `.data` too. As text, a NaN equals itself."""
    return {name: repr(x.detach().sum(dtype=torch.float32).item()) for name, x in tensors.items()}


def _some(names: Collection[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more" if rest else first
