"""The functions that a user gives for a model: how they are checked, and how they are called."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning import text_columns
from fedweave.learning.metrics import Metric

Function = Callable[..., Any]
Metrics = Mapping[str, Function | Metric]


class ModelFunctions:
    """A model's loss, metrics and `predict`, with the type of the batches that they take.

    `first` is what an error message calls their first argument.
    """

    def __init__(
        self, first: str, loss: Function, batch_type: Any, metrics: Any, predict: Function | None
    ) -> None:
        self.loss, self.metrics, self.predict = loss, _checked_metrics(metrics), predict
        self.batch_type = _checked_batch_type(batch_type)
        measures = {n: m.measure if isinstance(m, Metric) else m for n, m in self.metrics.items()}
        self.tallied: dict[str, Function] = {"loss": loss, **measures}
        self.named = [*self.tallied.items(), *([] if predict is None else [("predict", predict)])]
        for name, fn in self.named:
            if not callable(fn):
                raise not_a_function(name, fn, first)

    @functools.cached_property
    def traced_type(self) -> fw.Type:
        """The type of a batch as JAX sees it, with stand-ins for its text columns."""
        if not (type_ := text_columns.traced_type(self.batch_type)).leaves:
            raise FedweaveValueError(
                "A compiled model reads only numbers, and its batches have text and nothing else: "
                f"{self.batch_type}. Give texts as tokens, padded to one length beside a mask."
            )
        return type_

    def declaring(self, keyword: str) -> list[str]:
        """The names of the functions that take this keyword."""
        return [name for name, fn in self.named if keyword in _declared(fn)]


def call(fn: Function, first: Any, batch: Any, **offered: Any) -> Any:
    """`fn(first, batch)`, with those of the `offered` keywords that it declares."""
    return fn(first, batch, **{name: offered[name] for name in _declared(fn)})


def not_a_function(name: str, given: object, first: str) -> FedweaveTypeError:
    return FedweaveTypeError(f"{name} must be a function of ({first}, batch), got {given!r}.")


def _declared(fn: Function) -> set[str]:
    """The keywords of ours that `fn` takes after `(params, batch)`, unless a partial set them."""
    later = [*inspect.signature(fn).parameters][2:]
    return {"key", "train", "state"}.intersection(later).difference(getattr(fn, "keywords", ()))


def _checked_metrics(given: Any) -> dict[str, Function | Metric]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and (callable(metric) or isinstance(metric, Metric))
        for name, metric in given.items()
    ):
        raise FedweaveTypeError(f"metrics must map names to functions or Metrics, got {given!r}.")
    if taken := {"loss", "num_examples"} & given.keys():
        raise FedweaveValueError(f"{sorted(taken)} is always reported. Rename that metric.")
    return dict(given)


def _checked_batch_type(given: Any) -> fw.Type:
    type_ = fw.to_type(given)
    if not type_.leaves or not all(isinstance(t, fw.TensorType) and t.shape for t in type_.leaves):
        raise FedweaveTypeError(
            f"batch_type must hold columns with a leading axis of rows, got {type_}. "
            "Give data.batch_type."
        )
    return type_
