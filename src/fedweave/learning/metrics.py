"""Metrics that are not means. Each is a function of sums, so it can be pooled, even securely."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, require_count

_WIDEST_LOGIT = 20.0  # beyond it, float32 cannot tell a probability from 1
_WIDEST_SCORE = 100.0


@runtime_checkable
class Metric(Protocol):
    """A metric that is not a mean over examples, such as `auc`.

    Any object with these three members is one. It is a function of sums, so it can be pooled
    across clients, even securely. `measure` runs the model, in the model's framework. `tally` and
    `report` are plain JAX.
    """

    @property
    def measure(self) -> Callable[..., Any]:
        """The function of `(params, batch)` that runs the model. It may take a loss's keywords."""

    def tally(self, measured: Any) -> Any:
        """Reduces one batch's measurements to sums.

        Args:
            measured: What `measure` gave for the batch.

        Returns:
            Arrays of fixed shapes, which add up across batches and clients.
        """

    def report(self, total: Any) -> Any:
        """Computes the metric.

        Args:
            total: The sum of the tallies.

        Returns:
            The metric's value.
        """


def auc(measure: Callable[..., Any], bins: int = 2000) -> Metric:
    """The area under the ROC curve of a binary classifier, as a metric for a `Model`.

    Scores are counted in bins, and a positive and a negative in one bin are a tie. A NaN score, or
    a label that is not 0 or 1, is not counted. If either class is absent, the result is NaN.

    Args:
        measure: `measure(params, batch)` gives `(scores, labels)`, of one shape. The scores are
            probabilities or logits.
        bins: The number of bins. A client sends two counts for each.

    Returns:
        A metric to name in a `Model`'s `metrics`.

    Examples:
        >>> metric = fw.learning.auc(lambda params, batch: (batch["score"], batch["y"]))
        >>> scores, labels = jnp.array([0.1, 0.6, 0.4, 0.9]), jnp.array([0, 0, 1, 1])
        >>> print(metric.report(metric.tally((scores, labels))))
        0.75
    """
    return _Auc(measure, require_count("bins", bins, 2))


def confusion_matrix(measure: Callable[..., Any], num_classes: int) -> Metric:
    """The confusion matrix of a classifier, as a metric for a `Model`.

    It has a row for each label, and a column for each predicted class. An example whose label or
    prediction is outside `range(num_classes)` is not counted.

    Args:
        measure: `measure(params, batch)` gives `(predicted_classes, labels)`, of one shape.
        num_classes: The number of classes.

    Returns:
        A metric to name in a `Model`'s `metrics`.
    """
    return _ConfusionMatrix(measure, require_count("num_classes", num_classes, 1))


@dataclasses.dataclass(frozen=True)
class _Auc:
    measure: Callable[..., Any]
    bins: int

    def tally(self, measured: Any) -> Any:
        scores, labels = _pair("auc", measured)
        valid = ~jnp.isnan(scores) & ((labels == 0) | (labels == 1))
        index = jnp.minimum(_spread(scores.astype(jnp.float32)) * self.bins, self.bins - 1)
        return _count(labels, index, valid, (2, self.bins))

    def report(self, total: Any) -> Any:
        counts = total.astype(jnp.float32)
        negatives, positives = counts / counts.sum(1, keepdims=True)
        return jnp.clip(positives @ (jnp.cumsum(negatives) - negatives / 2), 0, 1)


@dataclasses.dataclass(frozen=True)
class _ConfusionMatrix:
    measure: Callable[..., Any]
    size: int

    def tally(self, measured: Any) -> Any:
        predicted, labels = _pair("confusion_matrix", measured)
        if jnp.issubdtype(predicted.dtype, jnp.inexact):
            raise FedweaveTypeError(
                f"confusion_matrix needs predicted classes, got {predicted.dtype}. "
                "Take the argmax of the scores."
            )
        valid = (predicted >= 0) & (predicted < self.size) & (labels >= 0) & (labels < self.size)
        return _count(labels, predicted, valid, (self.size, self.size))

    def report(self, total: Any) -> Any:
        return total


def _spread(scores: jax.Array) -> jax.Array:
    """An increasing map onto [0, 1] that keeps probabilities apart, and logits too.

    Bins of equal width would put all the probabilities for a rare class in the first few.
    """
    inside = jnp.clip(scores, 0, 1)
    odds = jnp.clip(jax.scipy.special.logit(inside), -_WIDEST_LOGIT, _WIDEST_LOGIT)
    excess = jnp.clip(scores - inside, -_WIDEST_SCORE, _WIDEST_SCORE)
    reach = math.asinh(_WIDEST_LOGIT) + math.asinh(_WIDEST_SCORE)
    return jnp.clip((jnp.arcsinh(odds) + jnp.arcsinh(excess)) / reach + 1, 0, 2) / 2


def _count(rows: Any, columns: Any, valid: Any, shape: tuple[int, int]) -> jax.Array:
    at = tuple(jnp.where(valid, index, 0).astype(jnp.int32) for index in (rows, columns))
    return jnp.zeros(shape, jnp.int32).at[at].add(valid.astype(jnp.int32))


def _pair(name: str, measured: Any) -> tuple[jax.Array, jax.Array]:
    match measured:
        case (jax.Array() as found, jax.Array() as labels) if found.shape == labels.shape:
            return found, labels
    raise FedweaveTypeError(
        f"{name} needs a pair of arrays of one shape, the predictions and the labels, "
        f"got {fw.infer_type(measured)}."
    )
