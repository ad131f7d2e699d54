"""Checks on what a user gives for a model: its functions, its metrics and its type of batch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.metrics import Metric

Function = Callable[..., Any]
Metrics = Mapping[str, Function | Metric]


def declared(fn: Function) -> set[str]:
    """The keywords of ours that `fn` takes after `(params, batch)`, unless a partial set them."""
    later = [*inspect.signature(fn).parameters][2:]
    return {"key", "train", "state"}.intersection(later).difference(getattr(fn, "keywords", ()))


def keywords(name: str, fn: Any, has_state: bool) -> set[str]:
    if not callable(fn):
        raise FedweaveTypeError(f"{name} must be a function of (params, batch), found {fn!r}.")
    if "state" in (found := declared(fn)) and not has_state:
        raise FedweaveTypeError(f"The model's {name} takes state. Give its first value as state=.")
    return found


def checked_metrics(given: Any) -> dict[str, Function | Metric]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and (callable(metric) or isinstance(metric, Metric))
        for name, metric in given.items()
    ):
        raise FedweaveTypeError(f"metrics must map names to functions or Metrics, found {given!r}.")
    if taken := {"loss", "num_examples"} & given.keys():
        raise FedweaveValueError(f"{sorted(taken)} is always reported. Rename that metric.")
    return dict(given)


def checked_batch_type(given: Any) -> fw.Type:
    type_ = fw.to_type(given)
    if not type_.leaves or not all(isinstance(t, fw.TensorType) and t.shape for t in type_.leaves):
        raise FedweaveTypeError(
            f"batch_type must hold columns with a leading axis of rows, found {type_}. "
            "Give data.batch_type."
        )
    return type_
