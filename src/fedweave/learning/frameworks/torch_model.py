"""A PyTorch module as a `Model`. All of one client's batches are one call of a host kernel."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
import torch

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError, Location
from fedweave.learning import local, losses
from fedweave.learning.adjustments import Adjustment
from fedweave.learning.descent import Position
from fedweave.learning.frameworks.torch_batches import Batches
from fedweave.learning.frameworks.torch_optimizers import Forward, gradients, steps_for
from fedweave.learning.frameworks.torch_replicas import Replica, Replicas, array_of
from fedweave.learning.frameworks.torch_streams import Streams
from fedweave.learning.functions import Function, Metrics
from fedweave.learning.local import Carry, Local, Start
from fedweave.learning.local_training import LocalTraining
from fedweave.learning.metrics import Metric
from fedweave.learning.model import Model, Tally, tally_of_means
from fedweave.learning.weights import Choice, wide_zeros
from fedweave.types import Array, values

Work = Callable[[Replica, Any, list[Any]], Any]


class TorchModel(Model):
    """Parameters, and buffers as the state, are dicts by their names in `state_dict`."""

    def __init__(
        self,
        module: torch.nn.Module,
        loss: Function,
        batch_type: Any,
        metrics: Metrics | None,
        predict: Function | None,
        frozen: Choice,
        dataset: Any,
        collate: Function | None,
    ) -> None:
        self._describe(loss, batch_type, metrics)
        for name, fn in [*self._functions.items(), ("predict", predict or loss)]:
            if not callable(fn) or isinstance(fn, torch.nn.Module):
                raise FedweaveTypeError(
                    f"{name} must be a function of (module, batch), found {fn!r}."
                )
        self._replicas = replicas = Replicas(module, frozen)
        self._batches = Batches(self.batch_type, dataset, replicas.device)
        self._hold(replicas.original.params(), replicas.original.state() or None, ())
        self.wants_key = False
        self.predict = predict and functools.partial(self._predicted, predict)
        self._tallies = {
            n: jax.jit(m.tally) for n, m in self.metrics.items() if isinstance(m, Metric)
        }

    def export(self, weights: Any) -> Any:
        self._replicas.original.load(*self.split(weights))
        return self._replicas.original.module

    def to_arrays(self, weights: Any) -> dict[str, Array]:
        arrays = super().to_arrays(weights)
        return {name: arrays[first] for name, first in self._replicas.aliases().items()}

    def from_arrays(self, arrays: Mapping[str, Any]) -> Any:
        """It also takes a whole `state_dict`, and passes over the frozen tensors in it."""
        aliases, known = self._replicas.aliases(), self._replicas.original.module.state_dict()
        wanted = (name for name in arrays if name in aliases or name not in known)
        return super().from_arrays({aliases.get(name, name): arrays[name] for name in wanted})

    def mean_gradient(self, start: Start, cohort: fw.Value) -> Local:
        def work(replica: Replica, given: Any, batches: list[Any]) -> Carry:
            tally = self._nothing()
            total = [torch.zeros_like(x, dtype=torch.float32) for x in replica.trained.values()]
            for forward in self._forwards(replica, batches, tally):
                before = tally["num_examples"]
                for running, grad in zip(total, gradients(replica, forward()), strict=True):
                    running.add_(grad, alpha=tally["num_examples"] - before)
            at = Position((), (), dict(zip(replica.trained, map(array_of, total), strict=True)))
            return Carry(at, replica.state(), tally, len(batches))

        ends = self._carry_type(Position((), (), self._gradient_type), self._tally_type)
        given, end = self._at_clients("torch_gradient", work, ends, start, cohort, {})
        return Local(*fw.federated_map(local.averaged, (given, end)))

    def evaluate(self, start: Start, cohort: fw.Value) -> fw.Value:
        def work(replica: Replica, given: Any, batches: list[Any]) -> Tally:
            tally = self._nothing()
            for batch, rows in map(self._batches.given, batches):
                self._measure(replica, batch, rows, tally, self._functions)
                tally["num_examples"] += rows
            return tally

        return self._at_clients("torch_evaluate", work, self._tally_type, start, cohort, {})[1]

    def tally(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FedweaveTypeError(
            "JAX cannot trace a PyTorch module. Reach it through the model's train, mean_gradient "
            "and evaluate."
        )

    gradient = tally

    def _array_names(self) -> list[str]:
        return [*self.params, *self.state]

    def _train(
        self,
        start: Start,
        cohort: fw.Value,
        optimizer: Any,
        schedule: Function | None,
        adjustment: Adjustment,
        given: dict[str, fw.Value],
    ) -> Local:
        if isinstance(optimizer, LocalTraining):
            if given:
                raise FedweaveValueError(
                    "This algorithm or schedule changes each step, and local_training takes its "
                    "own. Give an optimizer, or use fed_avg or fed_per with no client_schedule."
                )
            return self._own_training(start, cohort, optimizer)
        steps = steps_for(self._replicas.original, optimizer, schedule, adjustment)

        def work(replica: Replica, given: Any, batches: list[Any]) -> Carry:
            tally = self._nothing()
            at = steps.run(replica, given, self._forwards(replica, batches, tally))
            return Carry(at, replica.state(), tally, len(batches))

        total = self._gradient_type if adjustment.track_gradient else ()
        ends = self._carry_type(Position(fw.infer_type(self.params), (), total), self._tally_type)
        both = self._at_clients("torch_train", work, ends, start, cohort, given)
        return Local(*fw.federated_map(local.trained, both))

    def _own_training(self, start: Start, cohort: fw.Value, own: LocalTraining) -> Local:
        def work(replica: Replica, given: Any, batches: list[Any]) -> Carry:
            tally = dict.fromkeys([*own.metrics, "num_examples"], 0)
            if batches:
                replica.set_training(True)
                replica.set_training(None)
                replica.module.zero_grad()
                dataset = self._batches.together(batches)
                tally = _tally_of(own, own.function(replica.module, dataset, int(given["round"])))
            return Carry(Position(replica.params()), replica.state(), tally, 0)

        ends = self._carry_type(Position(fw.infer_type(self.params)), tally_of_means(own.metrics))
        given = {"round": fw.federated_value(0, fw.CLIENTS) if start.round is None else start.round}
        both = self._at_clients("torch_local_training", work, ends, start, cohort, given, True)
        return Local(*fw.federated_map(local.trained, both))

    def _at_clients(
        self,
        name: str,
        work: Work,
        result: fw.Type,
        start: Start,
        cohort: fw.Value,
        extras: dict[str, fw.Value],
        draws: bool = False,
    ) -> tuple[fw.Value, fw.Value]:
        """What each client is given, and what `work` makes of it on a module that is at `start`."""
        streams = Streams(self._replicas.device, draws)

        def kernel(given: Any, entropy: Array, batches: list[Any]) -> Any:
            def loaded() -> Any:
                with self._replicas.lent() as replica, torch.enable_grad():
                    replica.load(given["params"], given["state"])
                    return work(replica, given, batches)

            return streams.run(loaded, entropy)

        given = fw.federated_zip({"params": start.params, "state": start.state, **extras})
        host = fw.python_computation(kernel, result=result, name=name)
        return given, fw.federated_map(host, (given, fw.federated_entropy(fw.CLIENTS), cohort))

    def _forwards(self, replica: Replica, batches: list[Any], tally: Tally) -> Iterator[Forward]:
        """For each batch, what gives its mean loss in training. The first call is tallied."""
        measures = {name: fn for name, fn in self._functions.items() if name != "loss"}
        for batch, rows in map(self._batches.given, batches):
            self._measure(replica, batch, rows, tally, measures)
            replica.set_training(True)
            untallied = [rows]

            def forward(batch: Any = batch, rows: int = rows, first: Any = untallied) -> Any:
                with replica.on_one_row() if rows == 1 else contextlib.nullcontext():
                    loss = losses.objective(self.loss(replica.module, batch), rows, _sum)
                if first:
                    tally["loss"] += loss.item() * rows
                    tally["num_examples"] += first.pop()
                return loss

            yield forward

    def _measure(
        self, replica: Replica, batch: Any, rows: int, tally: Tally, measures: Mapping[str, Any]
    ) -> None:
        """In evaluation mode, so that a metric neither moves a buffer nor draws."""
        for name, measure in measures.items():
            replica.set_training(False)
            with torch.no_grad():
                found = measure(replica.module, batch)
            if name in self._tallies:
                more = self._tallies[name](jax.tree.map(array_of, found))
                tally[name] = jax.tree.map(np.add, tally[name], more)
            else:
                tally[name] += losses.summed(name, found, rows, _sum).item()

    def _predicted(self, predict: Function, weights: Any, batch: Any) -> Any:
        with self._replicas.lent() as replica, torch.no_grad():
            replica.load(*self.split(weights))
            replica.set_training(False)
            return jax.tree.map(array_of, predict(replica.module, self._batches.given(batch)[0]))

    def _nothing(self) -> Tally:
        return values.build(self._tally_type, lambda t: np.zeros(t.shape, t.dtype)[()])

    def _carry_type(self, at: Position, tally: fw.Type) -> fw.Type:
        return fw.to_type(Carry(at, fw.infer_type(self.state), tally, "int32"))

    @functools.cached_property
    def _gradient_type(self) -> fw.Type:
        return fw.to_type(jax.eval_shape(wide_zeros, self.params))

    @functools.cached_property
    def _tally_type(self) -> fw.Type:
        """A metric's arrays are seen by running it once."""
        types: dict[str, Any] = dict.fromkeys(self._functions, "float32")
        weights = self.join(self.params, self.state)
        for name, tally in self._tallies.items():
            found = self._predicted(self._functions[name], weights, self._batches.example())
            types[name] = jax.eval_shape(tally, found)
        return fw.to_type(types | {"num_examples": "int32"})


def _sum(numbers: Any) -> torch.Tensor:
    return torch.as_tensor(numbers).sum(dtype=torch.float32)


def _tally_of(own: LocalTraining, returned: Any) -> Tally:
    match returned:
        case (numbers.Integral() as count, Mapping() as means) if {*means} == {*own.metrics}:
            if int(count) >= 0:
                sums = {name: torch.as_tensor(x).item() * int(count) for name, x in means.items()}
                return sums | {"num_examples": count}
    raise FedweaveTypeError(
        f"The training function must return its count of examples and a dict of {[*own.metrics]}, "
        f"found {returned!r}. Name any other metric in local_training(function, metrics=[...]).",
        Location.of(own.function),
    )
