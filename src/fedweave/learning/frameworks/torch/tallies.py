"""A PyTorch model's loss and metrics, run on batches and added up in a tally."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

import fedweave as fw
from fedweave.errors import FedweaveTypeError, Location
from fedweave.learning import losses
from fedweave.learning.frameworks.torch import guards
from fedweave.learning.frameworks.torch.batches import BatchConverter
from fedweave.learning.frameworks.torch.dry_runs import dry_run
from fedweave.learning.frameworks.torch.replicas import Replica, Replicas
from fedweave.learning.frameworks.torch.tensors import array_of
from fedweave.learning.functions import Function, ModelFunctions
from fedweave.learning.losses import Total
from fedweave.learning.metrics import Metric
from fedweave.learning.model import Tally
from fedweave.types import values

Forward = Callable[[], torch.Tensor]


class Tallies:
    """A host kernel declares its type, so each function has a dry run to see what it gives.

    One that fails on the dummy batch is taken to give a plain mean.
    """

    def __init__(self, given: ModelFunctions, replicas: Replicas, batches: BatchConverter) -> None:
        self._functions, self._batches, metrics = given.tallied, batches, given.metrics
        self._measures = {name: given.tallied[name] for name in metrics}
        self._pooled = {n: jax.jit(m.tally) for n, m in metrics.items() if isinstance(m, Metric)}
        self._failures: dict[str, str] = {}
        self.draws = False  # in training, as far as the dry runs show
        tried = functools.partial(self._tried, replicas.fresh())
        forms: dict[str, Any] = {}
        for name, function in given.tallied.items():
            found = tried(name, function)
            if name in self._pooled:
                forms[name] = jax.eval_shape(self._pooled[name], jax.tree.map(array_of, found))
            elif name == "loss":
                forms |= (own := _forms(losses.named(found, metrics)))
                self._own = own
            else:
                forms |= _forms({name: found})
        if given.predict:
            tried("predict", given.predict)
        self._forms, self.type = forms, fw.to_type(forms | {"num_examples": "int32"})

    def empty(self) -> Tally:
        return values.build(self.type, lambda t: np.zeros(t.shape, t.dtype)[()])

    def evaluated(self, replica: Replica, batches: list[Any]) -> Tally:
        tally = self.empty()
        for batch, rows in map(self._batches.given, batches):
            replica.set_training(False)
            with torch.no_grad():
                self._add(tally, "loss", self._loss(replica, batch), rows)
            self._measure(replica, batch, rows, tally)
            tally["num_examples"] += rows
        return tally

    def forwards(self, replica: Replica, batches: list[Any], tally: Tally) -> Iterator[Forward]:
        """For each batch, what gives its objective in training. The first call is tallied."""
        for batch, rows in map(self._batches.given, batches):
            untallied = [rows]

            def forward(batch: Any = batch, rows: int = rows, first: Any = untallied) -> Any:
                if first:  # only now, when the replica has the weights of this step
                    self._measure(replica, batch, rows, tally)
                replica.set_training(True)
                with replica.on_one_row() if rows == 1 else contextlib.nullcontext():
                    found = self._loss(replica, batch)
                objective = losses.objective(found["loss"], rows, _sum)
                if first:
                    if not isinstance(found["loss"], Total):  # a fast path, for small models
                        tally["loss"] += objective.item() * rows
                        del found["loss"]
                    self._add(tally, "loss", found, rows)
                    tally["num_examples"] += first.pop()
                return objective

            yield forward

    def _loss(self, replica: Replica, batch: Any) -> dict[str, Any]:
        found = losses.named(self._functions["loss"](replica.module, batch), self._measures)
        if _forms(found) != self._own:
            raise self._changed_form("loss", found, self._own)
        return found

    def _measure(self, replica: Replica, batch: Any, rows: int, tally: Tally) -> None:
        """In evaluation mode, so that a metric changes no buffer and draws no random numbers."""
        for name, measure in self._measures.items():
            replica.set_training(False)
            with torch.no_grad():
                found = measure(replica.module, batch)
            if name in self._pooled:
                more = self._pooled[name](jax.tree.map(array_of, found))
                tally[name] = jax.tree.map(np.add, tally[name], more)
            else:
                self._add(tally, name, {name: found}, rows)

    def _add(self, tally: Tally, function: str, found: Mapping[str, Any], rows: int) -> None:
        for name, each in found.items():
            more = losses.summed(name, each, rows, _sum)
            if isinstance(more, Total) != isinstance(old := tally[name], Total):
                raise self._changed_form(function, found, {name: self._forms[name]})
            if isinstance(more, Total):
                tally[name] = Total(old.sum + more.sum.item(), old.count + more.count.item())
            else:
                tally[name] = old + more.item()

    def _tried(self, replica: Replica, name: str, function: Function) -> Any:
        try:
            seen = dry_run(function, replica, self._batches, training=name == "loss")
        except Exception as error:
            if name in self._pooled:
                raise
            self._failures[name] = f"{type(error).__name__}: {error}"
            return None
        if missed := [tensor for tensor, flows in seen.strays.items() if flows]:
            raise guards.untrained(missed, Location.of(function))
        if seen.strays:
            guards.warn_of_original(name, seen.strays)
        self.draws |= seen.draws and name in self._functions
        return seen.result

    def _changed_form(self, name: str, found: Any, expected: Any) -> FedweaveTypeError:
        why = (
            f"it failed with {self._failures[name]}. Let it take such a batch"
            if name in self._failures
            else f"it gave {_spelled(expected)}. Give the same for every batch, in either mode"
        )
        return FedweaveTypeError(
            f"The model's {name} gives {_spelled(_forms(found))}. That must be known in advance, "
            f"so it was run on two dummy rows (ones, or the dataset's first item), and {why}.",
            Location.of(self._functions[name]),
        )


def _forms(found: Mapping[str, Any]) -> dict[str, Any]:
    total = Total("float32", "float32")
    return {name: total if isinstance(x, Total) else "float32" for name, x in found.items()}


def _spelled(forms: Mapping[str, Any]) -> str:
    return ", ".join(f"{n} as a Total" if isinstance(x, Total) else n for n, x in forms.items())


def _sum(numbers: Any) -> torch.Tensor:
    return torch.as_tensor(numbers).sum(dtype=torch.float32)
