"""A model: its first parameters, its loss and its metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError

PerExample = Callable[[Any, Any], jax.Array]
Tally = dict[str, jax.Array]


class Model:
    """`loss(params, batch)` gives one loss for each example, and a metric has the same form.

    A *tally* holds sums over examples. Tallies add up across batches and clients, and `report`
    turns one into metrics.
    """

    def __init__(
        self,
        params: Any,
        loss: PerExample,
        batch_type: Any,
        metrics: Mapping[str, PerExample] | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        self.params = jax.tree.map(jnp.asarray, params)
        self.loss, self.metrics, self.predict = loss, dict(metrics or {}), predict
        self.params_type, self.batch_type = fw.infer_type(self.params), fw.to_type(batch_type)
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
        found, rows = fn(params, batch), jax.tree.leaves(batch)[0].shape[0]
        if getattr(found, "shape", None) != (rows,):
            raise FedweaveTypeError(
                f"The model's {name} must give one number for each example, found "
                f"{fw.infer_type(found)}. Leave the mean over the batch out, and reduce other axes."
            )
        return found
