"""A model: its first parameters, its loss and its metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.types import values

PerExample = Callable[[Any, Any], jax.Array]
Tally = dict[str, jax.Array]


class Model:
    """`loss(params, batch)` gives one loss for each example, and a metric has the same form.

    A *tally* holds sums over examples. Tallies add up across batches and clients, and `report`
    turns one into metrics.

    `params` is always a pytree, as JAX and optax need: a `fw.Struct` stands in for any dataclass
    or attrs class that JAX does not know. The loss still gets the containers of `params_type`.
    """

    def __init__(
        self,
        params: Any,
        loss: PerExample,
        batch_type: Any,
        metrics: Mapping[str, PerExample] | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        metrics = {} if metrics is None else metrics
        if not callable(loss):
            raise FedweaveTypeError(f"loss must be a function of (params, batch), found {loss!r}.")
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise FedweaveTypeError(f"metrics must map names to functions, found {metrics!r}.")
        self.loss, self.metrics, self.predict = loss, dict(metrics), predict
        self.batch_type = _batch_type(batch_type)
        given = fw.infer_type(params)
        leaves = values.flatten(params, given, "params", _trainable)
        self.params_type = fw.infer_type(values.unflatten(given, leaves))
        self.params = values.unflatten(fw.transform_type(given, _as_pytree), leaves)
        if taken := {"loss", "num_examples"} & self.metrics.keys():
            raise FedweaveValueError(f"{sorted(taken)} is always reported. Rename that metric.")

    def tally(self, params: Any, batch: Any) -> Tally:
        return self._tally(self._per_example("loss", self.loss, params, batch), params, batch)

    def gradient(self, params: Any, batch: Any) -> tuple[Any, Tally]:
        """The gradient of the batch's mean loss, and the batch's tally."""

        def mean_loss(params: Any) -> tuple[jax.Array, jax.Array]:
            losses = self._per_example("loss", self.loss, params, batch)
            return losses.mean(), losses

        grads, losses = jax.grad(mean_loss, has_aux=True)(params)
        return grads, self._tally(losses, params, batch)

    def empty_tally(self) -> Tally:
        sums = {name: jnp.float32(0) for name in ("loss", *self.metrics)}
        return sums | {"num_examples": jnp.int32(0)}

    def report(self, tally: Tally) -> dict[str, jax.Array]:
        """Means over the examples, which are NaN if `num_examples` is 0."""
        count = tally["num_examples"]
        return {name: total / count for name, total in tally.items()} | {"num_examples": count}

    def _tally(self, losses: jax.Array, params: Any, batch: Any) -> Tally:
        found = {
            name: self._per_example(name, fn, params, batch) for name, fn in self.metrics.items()
        }
        sums = {name: x.sum(dtype=jnp.float32) for name, x in (found | {"loss": losses}).items()}
        return sums | {"num_examples": jnp.asarray(losses.shape[0], jnp.int32)}

    def _per_example(self, name: str, fn: PerExample, params: Any, batch: Any) -> jax.Array:
        params = values.unflatten(self.params_type, _leaves(params, self.params_type))
        found, rows = fn(params, batch), _leaves(batch, self.batch_type)[0].shape[0]
        if getattr(found, "shape", None) != (rows,):
            raise FedweaveTypeError(
                f"The model's {name} must give one number for each example, found "
                f"{fw.infer_type(found)}. Leave the mean over the batch out, and reduce other axes."
            )
        return found


def require_model(given: object) -> None:
    if not isinstance(given, Model):
        raise FedweaveTypeError(f"model must be a fw.learning.Model, found {given!r}.")


def _batch_type(given: Any) -> fw.Type:
    type_ = fw.to_type(given)
    if not type_.leaves or not all(isinstance(t, fw.TensorType) and t.shape for t in type_.leaves):
        raise FedweaveTypeError(
            f"batch_type must hold columns with a leading axis of rows, found {type_}. "
            "Give data.batch_type."
        )
    return type_


def _trainable(value: Any, type_: fw.Type, path: str) -> jax.Array:
    if not (isinstance(type_, fw.TensorType) and jnp.issubdtype(type_.dtype, jnp.inexact)):
        raise FedweaveTypeError(
            f"{path}: expected floats, found {type_}. Let the loss close over what is not trained."
        )
    return jnp.array(value)


def _as_pytree(type_: fw.Type) -> fw.Type:
    if isinstance(type_, fw.StructType) and jax.tree_util.all_leaves(
        [values.build(type_, lambda _: 0)]
    ):
        return fw.StructType(type_.elements)
    return type_


def _leaves(value: Any, type_: fw.Type) -> list[Any]:
    return values.flatten(value, type_, "the model's argument", lambda leaf, *_: leaf)
