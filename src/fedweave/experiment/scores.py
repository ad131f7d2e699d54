"""Scores a process's model on a data set."""

import weakref
from collections.abc import Iterable
from typing import Any

import fedweave as fw
from fedweave.data import ClientData
from fedweave.errors import FedweaveTypeError
from fedweave.experiment.rounds import Rounds, row_of

_HEADLINES = ("accuracy", "r2", "auc")

# So that a sweep over one process compiles its evaluation once.
_traced: weakref.WeakKeyDictionary[Any, dict[Any, tuple[fw.Computation, bool]]] = (
    weakref.WeakKeyDictionary()
)


def pooled(rounds: Rounds, params: Any, data: ClientData) -> Any:
    """The metrics over all the rows."""
    return _scored(rounds, params, data, per_client=False)


def by_client(rounds: Rounds, params: Any, data: ClientData, metric: str) -> list[Any]:
    return [row_of(each[metric])["value"] for each in _scored(rounds, params, data, True)]


def headline(names: Iterable[str]) -> str:
    """The one metric that stands for a model."""
    present = set(names)
    return next((name for name in _HEADLINES if name in present), "loss")


def score(rounds: Rounds, params: Any, data: ClientData, metric: str) -> Any:
    return row_of(pooled(rounds, params, data)[metric])["value"]


def _scored(rounds: Rounds, params: Any, data: ClientData, per_client: bool) -> Any:
    process = rounds.process
    known, key = _traced.setdefault(process, {}), (process.model, per_client)
    if key not in known:
        known[key] = evaluation_of(process, per_client)
    evaluate, personal = known[key]
    store = rounds.client_states if personal else None
    own = [] if store is None else [store.get(data.client_ids)]
    return evaluate(params, data.batches(rows_for(rounds.batching.batch_size)), *own)


def rows_for(batch_size: int) -> int:
    """In a batch that is scored. Only those of training are known to fit in memory."""
    return min(8 * batch_size, 256)


def evaluation_of(
    process: Any, per_client: bool = False, aggregator: Any = None
) -> tuple[fw.Computation, bool]:
    """And whether it takes client states, as it must where each client keeps some layers."""
    model, options = process.model, {"aggregator": aggregator, "per_client": per_client}
    try:
        return fw.learning.personal_evaluation(model, process, **options), True
    except FedweaveTypeError:
        return fw.learning.evaluation(model, **options), False
