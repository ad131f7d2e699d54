"""The optimizers that can step a PyTorch module: optax's, and those of `torch.optim`.

Each is given a function that runs the module on the next batch and returns its mean loss.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import jax
import numpy as np
import torch

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning import optimizers
from fedweave.learning.adjustments import Adjustment
from fedweave.learning.descent import Descent, Position
from fedweave.learning.frameworks.torch_replicas import Replica, array_of, tensor_of

Forward = Callable[[], torch.Tensor]


class Steps(Protocol):
    def run(self, replica: Replica, given: Any, batches: Iterable[Forward]) -> Position:
        """A step for each batch. The position's `gradient` is their total, after a `correction`."""


def steps_for(original: Replica, optimizer: Any, schedule: Any, adjustment: Adjustment) -> Steps:
    if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        return _Optax(Descent(optimizer, schedule, adjustment))
    if callable(optimizer):
        try:
            inspect.signature(optimizer).bind([])
        except TypeError:
            raise FedweaveTypeError(
                f"{optimizer!r} is no function of the parameters alone. If it trains the module "
                "itself, give fw.learning.local_training(function)."
            ) from None
        optimizer = optimizer([*original.trained.values()])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise FedweaveTypeError(
            "client_optimizer must be an optax optimizer, or one such as "
            f"torch.optim.SGD(module.parameters(), lr=0.1), found {optimizer!r}."
        )
    return _Native(original, optimizer, schedule, adjustment)


def gradients(replica: Replica, loss: torch.Tensor) -> Iterable[torch.Tensor]:
    return torch.autograd.grad(loss, [*replica.trained.values()], materialize_grads=True)


class _Optax:
    """PyTorch gives the gradient, and the rest of the step is the one that JAX models take."""

    def __init__(self, descent: Descent) -> None:
        def step(given: Any, at: Position, grads: Any, loss: Any) -> Position:
            return descent.step(given, at, grads, loss, _no_line_search)

        self.begin, self.step = jax.jit(descent.begin), jax.jit(step)

    def run(self, replica: Replica, given: Any, batches: Iterable[Forward]) -> Position:
        at = self.begin(given)
        for number, forward in enumerate(batches):
            if number:
                replica.load(at.params)
            loss = forward()
            grads = (array_of(grad, copied=False) for grad in gradients(replica, loss))
            named = dict(zip(replica.trained, grads, strict=True))
            at = self.step(given, at, named, np.float32(loss.item()))
        return at._replace(optimizer=())


def _no_line_search(params: Any) -> Any:
    raise FedweaveTypeError(
        "This optax optimizer evaluates the loss itself, and JAX cannot run a PyTorch module. "
        "Use one of torch.optim, such as LBFGS."
    )


class _Native:
    """Each copy of the module has a copy of the optimizer, which a client finds as it was given."""

    def __init__(
        self,
        original: Replica,
        optimizer: torch.optim.Optimizer,
        schedule: Any,
        adjustment: Adjustment,
    ) -> None:
        own = {id(tensor): tensor for tensor in original.module.parameters()}
        if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
            raise FedweaveValueError(
                "The optimizer holds parameters that are not the module's. "
                "Make it from module.parameters()."
            )
        if adjustment.optimizer:
            raise FedweaveTypeError("This algorithm changes the optimizer. Give one of optax's.")
        self._original, self._tracks = original, adjustment.track_gradient
        self._penalty = adjustment.penalty and jax.jit(jax.value_and_grad(adjustment.penalty))
        self._first = _copied(optimizer, own)
        scheduled = optimizers.scheduled("client_schedule", schedule)
        self._factor = jax.jit(lambda number: scheduled(1.0, number))
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._reevaluates = closure is not None and closure.default is closure.empty

    def run(self, replica: Replica, given: Any, batches: Iterable[Forward]) -> Position:
        optimizer, params = self._fresh(replica), replica.trained
        if "round" in given:
            factor = float(self._factor(given["round"]))
            for group, first in zip(optimizer.param_groups, self._first.param_groups, strict=True):
                group["lr"] = first["lr"] * factor

        tracked = params if self._tracks else {}
        total = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in tracked.items()}

        def closure() -> torch.Tensor:
            for tensor in params.values():
                tensor.grad = None
            loss = forward()
            loss.backward()
            for name in tracked if untracked else ():
                total[name] += 0 if params[name].grad is None else params[name].grad
            untracked.clear()
            if self._penalty:
                now = {name: array_of(x, copied=False) for name, x in params.items()}
                added, pull = self._penalty(now, given["values"])
                loss = loss + float(added)
                for name, tensor in params.items():
                    more = tensor_of(pull[name]).to(tensor)
                    tensor.grad = more.clone() if tensor.grad is None else more + tensor.grad
            return loss

        for forward in batches:
            untracked = [forward]
            if self._reevaluates:
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()
        return Position(replica.params(), (), {n: array_of(x) for n, x in total.items()} or ())

    def _fresh(self, replica: Replica) -> torch.optim.Optimizer:
        """PyTorch's own keep all that they learn in `state`. Others may keep it anywhere."""
        foreign = not type(self._first).__module__.startswith("torch.optim.")
        if self not in replica.kept or self._first.state or foreign:
            pairs = zip(
                self._original.module.parameters(), replica.module.parameters(), strict=True
            )
            replica.kept[self] = _copied(self._first, {id(old): new for old, new in pairs})
        else:
            replica.kept[self].state.clear()
        return replica.kept[self]


def _copied(optimizer: torch.optim.Optimizer, parameters: dict[int, Any]) -> torch.optim.Optimizer:
    """Its own `deepcopy` would lose attributes. A `step` among them is a scheduler's wrapper."""
    twin = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(twin).update(copy.deepcopy(attributes, parameters))
    return twin
