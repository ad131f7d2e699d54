"""Makes a `Model` of any function from rows to outputs: the loss and metrics of its target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.tabular.features import Classes, Quantity
from fedweave.tabular.models.classifier import Classifier

# Of the parameters and a batch. For each row, the logits of the classes, or one scaled number.
Outputs = Callable[[Any, Any], jax.Array]


def model_of(
    target: Quantity | Classes, params: Any, outputs: Outputs, batch_type: Any
) -> "fw.learning.Model":
    if isinstance(target, Classes):
        return Classifier(params, outputs, batch_type)

    def squared_error(params: Any, batch: Any) -> Any:
        return (outputs(params, batch)[:, 0] - batch["y"]) ** 2

    r2 = _RSquared(lambda params, batch: (squared_error(params, batch), batch["y"]))
    return fw.learning.Model(params, squared_error, batch_type, {"r2": r2}, outputs)


@dataclass(frozen=True)
class _RSquared:
    """R² of the pooled rows, which no mean of the clients' own gives. NaN if `y` is constant."""

    measure: Callable[..., Any]

    def tally(self, measured: Any) -> Any:
        errors, y = measured
        return jnp.stack([jnp.ones_like(y), y, y * y, errors], 1).sum(0)

    def report(self, total: Any) -> Any:
        count, sum_, squares, errors = total
        spread = squares - sum_**2 / count
        return jnp.where(spread > 1e-5 * squares, 1 - errors / spread, jnp.nan)
