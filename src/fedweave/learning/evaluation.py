"""A model's metrics: over all the examples of a cohort, or for each of its clients."""

from typing import Any

import optax

import fedweave as fw
from fedweave.aggregators import Aggregator, side_sum
from fedweave.aggregators.base import require_aggregator
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.algorithms.fed_per import Personal, personalised
from fedweave.learning.local import Start
from fedweave.learning.model import Model, require_model
from fedweave.learning.server import cohort_type
from fedweave.learning.weights import by_name


def evaluation(
    model: Model, aggregator: Aggregator | None = None, *, per_client: bool = False
) -> fw.Computation:
    """The computation `(params, cohort) -> metrics`, pooled over all the examples.

    The sums are as secure or as private as `aggregator`, which is not otherwise run. With
    `per_client`, nothing is pooled, and the result is at the clients.
    """
    require_model(model)

    @fw.federated_computation(fw.at_server(model.params_type), cohort_type(model))
    def evaluate(params: fw.Value, cohort: fw.Value) -> fw.Value:
        tallies = model.evaluate(_broadcast(model, params), cohort)
        return _metrics(model, tallies, aggregator, per_client)

    return evaluate


def fine_tuned_evaluation(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    aggregator: Aggregator | None = None,
    *,
    per_client: bool = False,
) -> fw.Computation:
    """`(params, train, test) -> metrics`: each client trains on `train`, and is scored on `test`.

    Both cohorts hold the same clients in the same order. What they learn is thrown away.
    Wang et al., "Federated Evaluation of On-device Personalization", 2019.
    """
    require_model(model)
    batches = cohort_type(model)

    @fw.federated_computation(fw.at_server(model.params_type), batches, batches)
    def evaluate(params: fw.Value, train: fw.Value, test: fw.Value) -> fw.Value:
        tuned = model.train(_broadcast(model, params), train, client_optimizer)
        tallies = model.evaluate(Start(tuned.params, tuned.state), test)
        return _metrics(model, tallies, aggregator, per_client)

    return evaluate


def personal_evaluation(
    model: Model,
    process: LearningProcess,
    aggregator: Aggregator | None = None,
    *,
    per_client: bool = False,
) -> fw.Computation:
    """`(params, cohort, client_states) -> metrics`, with what each client keeps under `fed_per`."""
    require_model(model)
    states = fw.at_clients(_personal_type(model, process))

    @fw.federated_computation(fw.at_server(model.params_type), cohort_type(model), states)
    def evaluate(params: fw.Value, cohort: fw.Value, client_states: fw.Value) -> fw.Value:
        start = personalised(_broadcast(model, params), client_states)
        return _metrics(model, model.evaluate(start, cohort), aggregator, per_client)

    return evaluate


def _broadcast(model: Model, params: fw.Value) -> Start:
    return Start(*fw.federated_broadcast(fw.federated_map(model.split, params)))


def _metrics(model: Model, tallies: fw.Value, aggregator: Any, per_client: bool) -> fw.Value:
    if aggregator is not None:
        require_aggregator("aggregator", aggregator)
        if per_client:
            raise FedweaveValueError(
                "per_client metrics are not pooled, so no aggregator can protect them. "
                "Give one or the other."
            )
    totals = tallies if per_client else side_sum(aggregator, tallies)
    if totals is None:
        raise FedweaveValueError(
            "This aggregator is private, and withholds all metrics. Give it a metrics_clip=."
        )
    return fw.federated_map(model.report, totals)


def _personal_type(model: Model, process: Any) -> fw.Type:
    """With its containers, which a loaded process has lost."""
    if first := getattr(process, "initialize_client", None):
        found, arrays = first.type_signature.result, by_name(params=model.params, state=model.state)
        if getattr(found, "names", ()) == Personal._fields:
            own = {name: arrays[name] for name in found[0].names if name in arrays}
            if (expected := fw.infer_type(Personal(own, 0))).is_equivalent_to(found):
                return expected
    raise FedweaveTypeError(f"process must be what fed_per gave for this model, found {process!r}.")
