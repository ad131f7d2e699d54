"""A model: its first weights, its loss and its metrics."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave import extras
from fedweave.errors import FedweaveError, FedweaveTypeError, FedweaveValueError
from fedweave.learning import adjustments, functions, local, losses, optimizers, train_keywords
from fedweave.learning.adjustments import Adjustment
from fedweave.learning.descent import Descent
from fedweave.learning.functions import Function, Metrics
from fedweave.learning.local import Local, Start
from fedweave.learning.losses import Total
from fedweave.learning.metrics import Metric
from fedweave.learning.weights import (
    Choice,
    ModelWeights,
    by_name,
    chosen,
    filled,
    from_arrays,
    is_float,
    leaves_of,
    names_of,
    pytree_of,
    to_arrays,
    without,
)
from fedweave.types import Array, values

Tally = dict[str, Any]


class Model:
    """First parameters, a loss and metrics: what an algorithm trains.

    `loss(params, batch)` gives one loss for each example, the batch's mean, or a `Total`, and so
    does a mean metric. The loss may also give a dict of those, with further metrics beside `loss`.

    Each function may declare the keywords `key`, `train` and `state`. With `state`, the loss
    returns `(losses, state)`. *Weights* are what `get_params` gives: the parameters or, for a model
    with state, `ModelWeights`. `frozen` parameters stay in the model, and are None in the weights.

    A *tally* holds sums over examples. Tallies add up across batches and clients, and `report`
    turns one into metrics.

    `params` and `state` are always pytrees, as JAX and optax need: a `fw.Struct` stands in for any
    dataclass or attrs class that JAX does not know. The user's functions get their own containers.

    Algorithms reach the data only through `train`, `mean_gradient` and `evaluate`, so a model that
    runs in another framework overrides those three.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.train is not Model.train:
            cls.train = train_keywords.taking_adjustments(cls.train)  # type: ignore[method-assign]

    def __init__(
        self,
        params: Any,
        loss: Function,
        batch_type: Any,
        metrics: Metrics | None = None,
        predict: Function | None = None,
        state: Any = None,
        *,
        frozen: Choice = (),
    ) -> None:
        self._describe(loss, batch_type, metrics)
        stateful = state is not None
        declared = [functions.keywords(name, fn, stateful) for name, fn in self._functions.items()]
        if stateful and "state" not in declared[0]:
            raise FedweaveTypeError(
                "The model has state, but its loss does not take it. Write "
                "loss(params, batch, *, state), and return (losses, state)."
            )
        self.wants_key = any("key" in keywords for keywords in declared)
        self.predict: Function | None = None
        if predict is not None:
            functions.keywords("predict", predict, stateful)
            self.predict = functools.partial(self._call, predict)
        self._hold(params, state, frozen)

    @staticmethod
    def from_flax(
        module: Any,
        loss: Function,
        batch_type: Any,
        metrics: Metrics | None = None,
        predict: Function | None = None,
        *,
        frozen: Choice = (),
        variables: Any = None,
    ) -> "Model":
        """A Flax NNX or Linen module. The functions take `(module, batch)`.

        A Linen module comes to them bound. Without `variables`, the loss initialises it.
        """
        extras.require("flax", "Model.from_flax")
        from fedweave.learning.frameworks.flax_model import adapted
        from fedweave.learning.frameworks.traced import TracedModel

        own = adapted(module, variables, loss, batch_type)
        return TracedModel(own, loss, batch_type, metrics, predict, frozen)

    @staticmethod
    def from_keras(
        module: Any,
        loss: Function,
        batch_type: Any,
        metrics: Metrics | None = None,
        predict: Function | None = None,
        *,
        frozen: Choice = (),
    ) -> "Model":
        """A built Keras 3 model or layer, on JAX. The functions take `(module, batch)`."""
        extras.require("keras", "Model.from_keras")
        from fedweave.learning.frameworks.keras_model import Keras
        from fedweave.learning.frameworks.traced import TracedModel

        return TracedModel(Keras(module), loss, batch_type, metrics, predict, frozen)

    @staticmethod
    def from_torch(
        module: Any,
        loss: Function,
        batch_type: Any,
        metrics: Metrics | None = None,
        predict: Function | None = None,
        *,
        frozen: Choice = (),
        dataset: Any = None,
        collate: Function | None = None,
        compile: bool = False,
    ) -> "Model":
        """A `torch.nn.Module`. The functions take `(module, batch)`.

        With `compile`, it is translated to JAX, so that it runs in the compiled loop, and its
        saved programs need no PyTorch. Otherwise PyTorch itself runs it.

        With a `dataset`, a batch is one column of positions in it, and the functions get its items.
        `collate` makes a batch of a list of items or rows, as a `DataLoader`'s `collate_fn` does.
        """
        extras.require("torch", "Model.from_torch")
        given = module, loss, batch_type, metrics, predict, frozen, dataset, collate
        if compile:
            from fedweave.learning.frameworks.torch.compiled import CompiledTorchModel

            return CompiledTorchModel(*given)
        from fedweave.learning.frameworks.torch.native import TorchModel

        return TorchModel(*given)

    def join(self, params: Any, state: Any) -> Any:
        """The weights that have these parameters and this state."""
        return ModelWeights(params, state) if self.has_state else params

    def split(self, weights: Any) -> tuple[Any, Any]:
        """The parameters and the state in these weights, as pytrees."""
        like = jax.tree.structure((self.params, self.state))
        return jax.tree.unflatten(like, leaves_of(weights, self.params_type))

    def export(self, weights: Any) -> Any:
        """The whole model with these weights, frozen ones included, in the form that it came in."""
        return self.join(*self._outward(weights))

    def to_arrays(self, weights: Any) -> dict[str, Array]:
        """The weights by the names that they have in `model.safetensors`."""
        return to_arrays(weights, self._array_names(), self.params_type)

    def from_arrays(self, arrays: Mapping[str, Any]) -> Any:
        """The inverse of `to_arrays`."""
        return from_arrays(arrays, self._array_names(), self.params_type)

    def train(
        self,
        start: Start,
        cohort: fw.Value,
        optimizer: Any,
        *,
        schedule: Function | None = None,
        adjust: Adjustment | Sequence[Adjustment] = (),
        proximal_strength: float = 0.0,
        correction: fw.Value | None = None,
        optimizer_state: fw.Value | None = None,
    ) -> Local:
        """Each client takes a step for each batch, from `start`.

        `schedule(round)` multiplies the steps, and `adjust` changes the objective or the step.

        The other keywords stand for three adjustments. Each gradient gains `correction`, and
        `proximal_strength * (q - p)`. With `optimizer_state`, every step starts from that state.
        """
        older = train_keywords.adjustments_for(
            start, proximal_strength, correction, optimizer_state
        )
        adjustment = adjustments.combined([*older, *adjustments.listed(adjust)])
        given = {"values": adjustment.values} if adjustment.values else {}
        if schedule is not None:
            given["round"] = start.round
        if optimizers.is_optax(optimizer) and optimizers.draws(optimizer, self.params):
            given["optimizer_entropy"] = fw.federated_entropy(fw.CLIENTS)
        return self._train(start, cohort, optimizer, schedule, adjustment, given)

    def optax_optimizer(self, optimizer: Any) -> Any:
        """A client's optimizer in optax's form, for an algorithm that works on its state."""
        return optimizer

    def mean_gradient(self, start: Start, cohort: fw.Value) -> Local:
        """Each client's `delta` is its gradient at `start`, as a mean over its examples."""
        return local.mean_gradient(self, start, cohort)

    def evaluate(self, start: Start, cohort: fw.Value) -> fw.Value:
        """Each client's tally, with `train=False`."""
        return local.evaluate(self, start, cohort)

    def tally(self, weights: Any, batch: Any, key: Any = None, train: bool = False) -> Tally:
        found, _ = self._losses(weights, batch, key, train)
        return self._tally(found, weights, batch, key, train)

    def gradient(self, weights: Any, batch: Any, key: Any = None) -> tuple[Any, Any, Tally]:
        """The gradient of the batch's mean loss, the next state, and the batch's tally."""
        params, state = self.split(weights)

        def mean_loss(params: Any) -> tuple[jax.Array, Any]:
            found, after = self._losses(self.join(params, state), batch, key, True)
            loss = losses.named(found, self.metrics)["loss"]
            return losses.objective(loss, self._rows(batch), _sum), (found, after)

        grads, (found, after) = jax.grad(mean_loss, has_aux=True)(params)
        return grads, after, self._tally(found, weights, batch, key, True)

    def empty_tally(self) -> Tally:
        return values.build(self._tally_type, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))

    def report(self, tally: Tally) -> dict[str, Any]:
        """The metrics. Means are NaN if their count is 0, or noise took it below."""
        found = {"num_examples": tally["num_examples"]}
        for name in sorted(tally.keys() - found.keys()):  # or the hash would vary by process
            metric, total = self.metrics.get(name), tally[name]
            if isinstance(metric, Metric):
                found[name] = metric.report(total)
            else:
                total, count = total if isinstance(total, Total) else (total, tally["num_examples"])
                found[name] = total / jnp.where(count > 0, count, jnp.nan)
        return found

    def _describe(self, loss: Function, batch_type: Any, metrics: Metrics | None) -> None:
        self.loss, self.metrics = loss, functions.checked_metrics(metrics)
        self.batch_type = functions.checked_batch_type(batch_type)
        measures = {name: getattr(fn, "measure", fn) for name, fn in self.metrics.items()}
        self._functions: dict[str, Any] = {"loss": loss, **measures}

    def _hold(self, params: Any, state: Any, frozen: Choice) -> None:
        self.has_state = state is not None
        self._whole_type, self._whole = pytree_of(params, "params")
        self._state_type, self.state = pytree_of(state if self.has_state else (), "state")
        names = chosen("frozen", frozen, by_name(params=self._whole))
        self.params = _trainable(without(self._whole, "params", names))
        kept = jax.tree.leaves(
            jax.tree.map(lambda _, own: own is not None, self._whole, self.params)
        )
        pairs = zip(jax.tree.leaves(self._whole), kept, strict=True)
        own = values.unflatten(self._whole_type, (x if keep else None for x, keep in pairs))
        self.params_type = fw.to_type(self.join(fw.infer_type(own), self._state_type))

    def _array_names(self) -> list[str]:
        """A name for each leaf of `params_type`."""
        return names_of(self.params_type)

    def _train(
        self,
        start: Start,
        cohort: fw.Value,
        optimizer: Any,
        schedule: Function | None,
        adjustment: Adjustment,
        given: dict[str, fw.Value],
    ) -> Local:
        descent = Descent(self.optax_optimizer(optimizer), schedule, adjustment)
        return local.train(self, start, cohort, descent, given)

    @functools.cached_property
    def _tally_type(self) -> fw.Type:
        def tally(weights: Any, batch: Any) -> Tally:
            return self.tally(weights, batch, jax.random.key(0))

        try:
            traced = fw.jax_computation(tally, self.params_type, self.batch_type)
        except FedweaveError:  # A subclass may run its loss outside JAX.
            if any(isinstance(metric, Metric) for metric in self.metrics.values()):
                raise
            return tally_of_means(self._functions)
        return traced.type_signature.result

    def _tally(self, found: Any, weights: Any, batch: Any, key: Any, train: bool) -> Tally:
        """`found` is what the loss gave."""
        rows, own = self._rows(batch), losses.named(found, self.metrics)
        sums = {name: losses.summed(name, each, rows, _sum) for name, each in own.items()}
        for name, metric in self.metrics.items():
            found = self._call(self._functions[name], weights, batch, key, train)
            if isinstance(metric, Metric):
                sums[name] = metric.tally(found)
            else:
                sums[name] = losses.summed(name, found, rows, _sum)
        return sums | {"num_examples": jnp.asarray(rows, jnp.int32)}

    def _losses(self, weights: Any, batch: Any, key: Any, train: bool) -> tuple[Any, Any]:
        found, state = self._call(self.loss, weights, batch, key, train), ()
        if self.has_state:
            if isinstance(found, Total) or not (isinstance(found, tuple) and len(found) == 2):
                raise FedweaveTypeError(
                    f"A loss with state returns (losses, state), found {fw.infer_type(found)}."
                )
            found, state = found
        leaves = values.flatten(state, self._state_type, "the loss's state", _same_type)
        after = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
        return found, after

    def _call(
        self, fn: Function, weights: Any, batch: Any, key: Any = None, train: bool = False
    ) -> Any:
        params, state = self._outward(weights)
        offered = {"key": key, "train": train, "state": state}
        return fn(params, batch, **{name: offered[name] for name in functions.declared(fn)})

    def _outward(self, weights: Any) -> tuple[Any, Any]:
        params, state = self.split(weights)
        return (
            values.unflatten(self._whole_type, jax.tree.leaves(filled(params, self._whole))),
            values.unflatten(self._state_type, jax.tree.leaves(state)),
        )

    def _rows(self, batch: Any) -> Any:
        return leaves_of(batch, self.batch_type)[0].shape[0]


def require_model(given: object) -> None:
    if not isinstance(given, Model):
        raise FedweaveTypeError(f"model must be a fw.learning.Model, found {given!r}.")


def tally_of_means(names: Any) -> fw.Type:
    return fw.to_type(dict.fromkeys(names, "float32") | {"num_examples": "int32"})


def _sum(numbers: Any) -> jax.Array:
    return jnp.asarray(numbers).sum(dtype=jnp.float32)


def _trainable(params: Any) -> Any:
    if not (arrays := by_name(params=params)):
        raise FedweaveValueError("The model has nothing to train: params is empty, or all frozen.")
    for name, array in arrays.items():
        if not is_float(array):
            raise FedweaveTypeError(
                f"{name}: expected floats, found {fw.infer_type(array)}. "
                "Name it in frozen=, or move it to state=."
            )
    return params


def _same_type(value: Any, type_: fw.Type, path: str) -> jax.Array:
    if (found := fw.infer_type(array := jnp.asarray(value))) != type_:
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found {found}. State keeps its shapes and dtypes."
        )
    return array
