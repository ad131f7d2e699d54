"""From a checked experiment to its sampler, aggregator and process. No row of data is read here.

The number of clients is taken as public: it sets the divisor under DP.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import fedweave as fw
from fedweave.aggregators import Aggregator, is_private, is_secure
from fedweave.backends.base import Backend
from fedweave.data.samplers import Sampler, as_sampler, everyone
from fedweave.errors import FedweaveValueError
from fedweave.experiment.config.file import Experiment
from fedweave.experiment.config.parts import Part, under
from fedweave.experiment.storage.accounts import amplifying_rate
from fedweave.privacy.composition import layers, private_layer

_ROOM_TO_ADAPT = 100  # how far a secure sum lets an adaptive clip grow


def check(experiment: Experiment) -> None:
    """Builds all that needs no data, so that a bad value is refused before any is read."""
    sampler(experiment)
    _composed(experiment, 1.0)
    for argument in experiment.algorithm.arguments.values():
        if isinstance(argument, Part):
            argument.build()


@contextlib.contextmanager
def backend(experiment: Experiment | None) -> Iterator[None]:
    """Runs the block on the backend that the experiment names, if any, and then closes that."""
    with contextlib.ExitStack() as stack:
        if experiment and (part := experiment.backend):
            built = part.gives(part.build(), Backend, "a backend")
            stack.enter_context(fw.using(built))
            stack.callback(built.close)
        yield


def sampler(experiment: Experiment) -> Sampler:
    if (part := experiment.sampler) is None:
        return everyone()
    return as_sampler(part.build(seed=_sampler_seed(experiment, part)))


def _sampler_seed(experiment: Experiment, part: Part) -> int | None:
    """Only Poisson cohorts gain by being secret. Others, known ahead, can be calibrated for."""
    poisson = any(layer.name == "poisson" for layer in part.layers())
    return experiment.seed if poisson else experiment.public_seed


def aggregator(experiment: Experiment, client_ids: Sequence[str]) -> Aggregator | None:
    """The composed aggregator, with its noise calibrated if the experiment has a target epsilon."""
    privacy, budget = experiment.privacy, experiment.budget
    size = sampler(experiment).expected_size(len(client_ids))
    unknown = privacy and privacy.takes("clients_per_round") and size is None
    if privacy and unknown and "clients_per_round" not in privacy.arguments:
        raise FedweaveValueError(
            "privacy.clients_per_round is missing: the size of your sampler's cohorts is unknown."
        )
    composed = _composed(experiment, size)
    if budget.epsilon is None:
        return composed
    terms = _terms(experiment, composed, client_ids, budget.rounds or experiment.rounds or 0)
    with under("privacy"):
        return fw.privacy.calibrated(composed, epsilon=budget.epsilon, **terms)


def forecast(
    experiment: Experiment, composed: Any, client_ids: Sequence[str]
) -> "fw.privacy.Spend":
    """The most that all the rounds will spend, if none has to be redone."""
    terms = _terms(experiment, composed, client_ids, experiment.rounds or 0)
    return fw.privacy.spent(composed, simulated=experiment.seed is not None, **terms)


def _terms(
    experiment: Experiment, composed: Any, ids: Sequence[str], rounds: int
) -> dict[str, Any]:
    """What the ledger will account by, as far as it can be known now."""
    part, chooser = experiment.sampler, sampler(experiment)
    rate = amplifying_rate(composed, chooser, experiment.seed is not None)
    terms = {"delta": experiment.budget.delta, "rounds": rounds, "sampling_rate": rate}
    if rate is not None or part is None or part.name == "everyone":
        return terms
    # Cohorts that cannot be foreseen may hold one client in every round.
    if _sampler_seed(experiment, part) is None or any(layer.is_own for layer in part.layers()):
        return terms
    joined = Counter(client for number in range(rounds) for client in chooser(ids, number + 1))
    return terms | {"participations": max(joined.values(), default=0)}


def _composed(experiment: Experiment, cohort_size: float | None) -> Aggregator | None:
    inner, privacy = None, experiment.privacy
    if part := experiment.aggregator:
        inner = part.gives(part.build(), Aggregator, "an aggregator")
        if is_private(inner):
            raise FedweaveValueError("aggregator: a function that gives DP belongs in [privacy].")
    if privacy is None:
        return inner
    if experiment.budget.secure:
        room = _ROOM_TO_ADAPT if privacy.name == "dp_adaptive" else 1
        if "clip" not in privacy.arguments:
            raise FedweaveValueError("privacy.secure needs privacy.clip, for its bound.")
        with under("privacy.clip"):
            inner = fw.aggregators.secure(privacy.arguments["clip"] * room)
    if inner is not None and not privacy.takes("inner"):
        raise FedweaveValueError("privacy.function must take inner, for the aggregator within it.")
    composed = privacy.build(inner=inner, clients_per_round=cohort_size, noise_multiplier=0.0)
    if not is_private(composed) or is_secure(inner) > is_secure(composed):
        raise FedweaveValueError("privacy.function must give a DP aggregator, around its inner.")
    return composed


def process(
    experiment: Experiment,
    model: "fw.learning.Model",
    composed: Aggregator | None,
    num_clients: int,
) -> Any:
    part = experiment.algorithm
    built = part.build(model, aggregator=composed, num_clients=num_clients)
    part.gives(built, fw.learning.LearningProcess, "a LearningProcess")
    # The ledger goes by `built.aggregator`, and the preparation of the data by the file.
    kept = built.aggregator
    if composed is not None and not any(layer is composed for layer in layers(kept)):
        raise FedweaveValueError(
            "algorithm.function must take aggregator and use it, as Server does, or "
            "[aggregator] and [privacy] would have no effect."
        )
    if is_private(kept) and private_layer(kept) is not private_layer(composed):
        raise FedweaveValueError("algorithm.function has DP of its own. Declare it in [privacy].")
    return built
