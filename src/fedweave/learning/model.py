"""A model: its first weights, its loss and its metrics."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning import local
from fedweave.learning.local import Local, Start
from fedweave.learning.metrics import Metric
from fedweave.learning.weights import (
    Choice,
    ModelWeights,
    by_name,
    chosen,
    filled,
    is_float,
    leaves_of,
    pytree_of,
    without,
)
from fedweave.types import values

Function = Callable[..., Any]
Tally = dict[str, Any]


class Model:
    """`loss(params, batch)` gives one loss for each example, and a mean metric has the same form.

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

    def __init__(
        self,
        params: Any,
        loss: Function,
        batch_type: Any,
        metrics: Mapping[str, Function | Metric] | None = None,
        predict: Function | None = None,
        state: Any = None,
        *,
        frozen: Choice = (),
    ) -> None:
        self.loss, self.metrics = loss, _checked_metrics({} if metrics is None else metrics)
        self.batch_type, self.has_state = _batch_type(batch_type), state is not None
        measures = {name: getattr(fn, "measure", fn) for name, fn in self.metrics.items()}
        self._functions: dict[str, Any] = {"loss": loss, **measures}
        declared = [_keywords(name, fn, self.has_state) for name, fn in self._functions.items()]
        if self.has_state and "state" not in declared[0]:
            raise FedweaveTypeError(
                "The model has state, but its loss does not take it. Write "
                "loss(params, batch, *, state), and return (losses, state)."
            )
        self.wants_key = any("key" in keywords for keywords in declared)
        self.predict = None
        if predict is not None:
            _keywords("predict", predict, self.has_state)
            self.predict = functools.partial(self._call, predict)

        self._whole_type, self._whole = pytree_of(params, "params")
        self._state_type, self.state = pytree_of(state if self.has_state else (), "state")
        names = chosen("frozen", frozen, by_name(params=self._whole))
        self.params = _trainable(without(self._whole, "params", names))
        kept = jax.tree.leaves(
            jax.tree.map(lambda _, own: own is not None, self._whole, self.params)
        )
        pairs = zip(jax.tree.leaves(self._whole), kept, strict=True)
        own = values.unflatten(self._whole_type, (x if keep else None for x, keep in pairs))
        self._trained_type = fw.infer_type(own)
        self.params_type = fw.to_type(self.join(self._trained_type, self._state_type))

    def join(self, params: Any, state: Any) -> Any:
        """The weights that have these parameters and this state."""
        return ModelWeights(params, state) if self.has_state else params

    def split(self, weights: Any) -> tuple[Any, Any]:
        """The parameters and the state in these weights, as pytrees."""
        like = jax.tree.structure((self.params, self.state))
        return jax.tree.unflatten(like, leaves_of(weights, self.params_type))

    def with_frozen(self, weights: Any) -> Any:
        """These weights with the frozen parameters put back, in the user's own containers."""
        return self.join(*self._outward(weights))

    def train(
        self,
        start: Start,
        cohort: fw.Value,
        optimizer: Any,
        *,
        schedule: Function | None = None,
        proximal_strength: float = 0.0,
        correction: fw.Value | None = None,
        optimizer_state: fw.Value | None = None,
    ) -> Local:
        """Each client takes a step for each batch, from `start`.

        `schedule(round)` multiplies the steps. Each gradient gains `correction`, and
        `proximal_strength * (q - p)`. With `optimizer_state`, every step starts from that state.
        """
        extras = {"correction": correction, "optimizer_state": optimizer_state}
        given = {name: value for name, value in extras.items() if value is not None}
        return local.train(self, start, cohort, optimizer, schedule, proximal_strength, given)

    def mean_gradient(self, start: Start, cohort: fw.Value) -> Local:
        """Each client's `delta` is its gradient at `start`, as a mean over its examples."""
        return local.mean_gradient(self, start, cohort)

    def evaluate(self, start: Start, cohort: fw.Value) -> fw.Value:
        """Each client's tally, with `train=False`."""
        return local.evaluate(self, start, cohort)

    def tally(self, weights: Any, batch: Any, key: Any = None, train: bool = False) -> Tally:
        losses, _ = self._losses(weights, batch, key, train)
        return self._tally(losses, weights, batch, key, train)

    def gradient(self, weights: Any, batch: Any, key: Any = None) -> tuple[Any, Any, Tally]:
        """The gradient of the batch's mean loss, the next state, and the batch's tally."""
        params, state = self.split(weights)

        def mean_loss(params: Any) -> tuple[jax.Array, Any]:
            losses, after = self._losses(self.join(params, state), batch, key, True)
            return losses.mean(), (losses, after)

        grads, (losses, after) = jax.grad(mean_loss, has_aux=True)(params)
        return grads, after, self._tally(losses, weights, batch, key, True)

    def empty_tally(self) -> Tally:
        return values.build(self._tally_type, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))

    def report(self, tally: Tally) -> dict[str, Any]:
        """The metrics. Means are NaN if `num_examples` is 0, or noise took it below."""
        count = jnp.where(tally["num_examples"] > 0, tally["num_examples"], jnp.nan)
        found = {"loss": tally["loss"] / count, "num_examples": tally["num_examples"]}
        for name, metric in self.metrics.items():
            total = tally[name]
            found[name] = metric.report(total) if isinstance(metric, Metric) else total / count
        return found

    @functools.cached_property
    def _tally_type(self) -> fw.Type:
        if not any(isinstance(metric, Metric) for metric in self.metrics.values()):
            means = dict.fromkeys(["loss", *self.metrics], "float32")
            return fw.to_type(means | {"num_examples": "int32"})

        def tally(weights: Any, batch: Any) -> Tally:
            return self.tally(weights, batch, jax.random.key(0))

        return fw.jax_computation(tally, self.params_type, self.batch_type).type_signature.result

    def _tally(self, losses: jax.Array, weights: Any, batch: Any, key: Any, train: bool) -> Tally:
        sums = {"loss": losses.sum(dtype=jnp.float32)}
        for name, metric in self.metrics.items():
            found = self._call(self._functions[name], weights, batch, key, train)
            if isinstance(metric, Metric):
                sums[name] = metric.tally(found)
            else:
                sums[name] = self._per_example(name, found, batch).sum(dtype=jnp.float32)
        return sums | {"num_examples": jnp.asarray(losses.shape[0], jnp.int32)}

    def _losses(self, weights: Any, batch: Any, key: Any, train: bool) -> tuple[jax.Array, Any]:
        found, state = self._call(self.loss, weights, batch, key, train), ()
        if self.has_state:
            if not (isinstance(found, tuple) and len(found) == 2):
                raise FedweaveTypeError(
                    f"A loss with state returns (losses, state), found {fw.infer_type(found)}."
                )
            found, state = found
        leaves = values.flatten(state, self._state_type, "the loss's state", _same_type)
        after = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
        return self._per_example("loss", found, batch), after

    def _call(
        self, fn: Function, weights: Any, batch: Any, key: Any = None, train: bool = False
    ) -> Any:
        params, state = self._outward(weights)
        offered = {"key": key, "train": train, "state": state}
        return fn(params, batch, **{name: offered[name] for name in _declared(fn)})

    def _outward(self, weights: Any) -> tuple[Any, Any]:
        params, state = self.split(weights)
        return (
            values.unflatten(self._whole_type, jax.tree.leaves(filled(params, self._whole))),
            values.unflatten(self._state_type, jax.tree.leaves(state)),
        )

    def _per_example(self, name: str, found: Any, batch: Any) -> jax.Array:
        if getattr(found, "shape", None) != leaves_of(batch, self.batch_type)[0].shape[:1]:
            raise FedweaveTypeError(
                f"The model's {name} must give one number for each example, found "
                f"{fw.infer_type(found)}. Leave the mean over the batch out, and reduce other axes."
            )
        return found


def require_model(given: object) -> None:
    if not isinstance(given, Model):
        raise FedweaveTypeError(f"model must be a fw.learning.Model, found {given!r}.")


def _declared(fn: Function) -> set[str]:
    """The keywords of ours that `fn` takes after `(params, batch)`, unless a partial set them."""
    later = [*inspect.signature(fn).parameters][2:]
    return {"key", "train", "state"}.intersection(later).difference(getattr(fn, "keywords", ()))


def _keywords(name: str, fn: Any, has_state: bool) -> set[str]:
    if not callable(fn):
        raise FedweaveTypeError(f"{name} must be a function of (params, batch), found {fn!r}.")
    if "state" in (declared := _declared(fn)) and not has_state:
        raise FedweaveTypeError(f"The model's {name} takes state. Give its first value as state=.")
    return declared


def _checked_metrics(given: Any) -> dict[str, Function | Metric]:
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and (callable(metric) or isinstance(metric, Metric))
        for name, metric in given.items()
    ):
        raise FedweaveTypeError(f"metrics must map names to functions or Metrics, found {given!r}.")
    if taken := {"loss", "num_examples"} & given.keys():
        raise FedweaveValueError(f"{sorted(taken)} is always reported. Rename that metric.")
    return dict(given)


def _batch_type(given: Any) -> fw.Type:
    type_ = fw.to_type(given)
    if not type_.leaves or not all(isinstance(t, fw.TensorType) and t.shape for t in type_.leaves):
        raise FedweaveTypeError(
            f"batch_type must hold columns with a leading axis of rows, found {type_}. "
            "Give data.batch_type."
        )
    return type_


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
