"""Scores a process's model on held-out clients."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import fedweave as fw
from fedweave.aggregators import is_secure
from fedweave.clients import Clients, Request
from fedweave.errors import FedweaveTypeError
from fedweave.experiment.history import row_of
from fedweave.experiment.storage.summaries import Group
from fedweave.tabular.models.classifier import Classifier

_HEADLINES = ("accuracy", "r2", "auc")

# So that a sweep over one process compiles its evaluation once.
_traced = weakref.WeakKeyDictionary[Any, dict[Any, tuple[fw.Computation, bool]]]()


@dataclass(frozen=True)
class Scorer:
    """`client_states` serves where each client keeps some layers to itself."""

    process: Any
    training_batch_size: int
    client_states: Any

    def pooled(self, params: Any, clients: Clients) -> Any:
        """The metrics over all the rows."""
        evaluation, arguments = self.call(params, clients)
        return clients.run(evaluation, *arguments)

    def score(self, params: Any, clients: Clients, metric: str) -> Any:
        return row_of(self.pooled(params, clients)[metric])["value"]

    def by_client(self, params: Any, clients: Clients, metric: str) -> list[Any]:
        evaluation, arguments = self.call(params, clients, per_client=True)
        return [row_of(each[metric])["value"] for each in clients.run(evaluation, *arguments)]

    def request(self, clients: Clients) -> Request:
        return self._evaluation(clients, False)[0], self._cohort(clients)

    def call(
        self, params: Any, clients: Clients, per_client: bool = False
    ) -> tuple[fw.Computation, list[Any]]:
        evaluation, is_personal = self._evaluation(clients, per_client)
        own = [self.client_states.get(clients.client_ids)] if is_personal else []
        return evaluation, [params, self._cohort(clients), *own]

    def _cohort(self, clients: Clients) -> Any:
        """Batches of only a few times training's size are known to fit in memory."""
        return clients.batches(min(8 * self.training_batch_size, 256))

    def _evaluation(self, clients: Clients, per_client: bool) -> tuple[fw.Computation, bool]:
        # Scores are exact even under DP. Where rows are hidden, they are as secure as the rounds.
        secure = clients.rows is None and is_secure(self.process.aggregator)
        known, key = _traced.setdefault(self.process, {}), (self.process.model, per_client, secure)
        if key not in known:
            aggregator = fw.aggregators.secure(1.0) if secure else None
            known[key] = evaluation_of(self.process, per_client, aggregator)
        return known[key]


class HeldOutScores:
    """Gives a model's metrics for the history, and keeps its latest calibration for the report."""

    def __init__(self, scorer: Callable[[], Scorer], clients: Clients) -> None:
        self._scorer, self._clients = scorer, clients
        self.calibration: list[Group] | None = None

    def __call__(self, params: Any) -> Any:
        scorer = self._scorer()  # A resumed run replaces the clients' states.
        metrics = scorer.pooled(params, self._clients)
        if isinstance(scorer.process.model, Classifier):
            groups = row_of(metrics.pop("calibration"))["value"]
            self.calibration = [Group(round(rows), *shares) for rows, *shares in groups if rows]
        return metrics


def headline(names: Iterable[str]) -> str:
    """The one metric that stands for a model."""
    present = set(names)
    return next((name for name in _HEADLINES if name in present), "loss")


def evaluation_of(
    process: Any, per_client: bool = False, aggregator: Any = None
) -> tuple[fw.Computation, bool]:
    """And whether it takes client states, as it must where each client keeps some layers."""
    model, options = process.model, {"aggregator": aggregator, "per_client": per_client}
    if isinstance(model, Classifier) and not per_client:
        model = model.scoring
    try:
        return fw.learning.personal_evaluation(model, process, **options), True
    except FedweaveTypeError:
        return fw.learning.evaluation(model, **options), False
