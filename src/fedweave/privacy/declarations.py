"""The privacy that an aggregator declares, checked against a round that is traced from it."""

import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

import fedweave as fw
from fedweave.errors import FedweaveValueError
from fedweave.privacy import accounting, composition
from fedweave.privacy.accounting import Gaussian
from fedweave.privacy.price import Price
from fedweave.privacy.spend import Spend
from fedweave.privacy.verification import price_of

if TYPE_CHECKING:
    from fedweave.aggregators.base import Aggregator

A = TypeVar("A", bound="Aggregator | None")


def spent(
    aggregator: "Aggregator | None",
    *,
    delta: float,
    rounds: int,
    sampling_rate: float | None = None,
    participations: int | None = None,
    simulated: bool = False,
) -> Spend:
    """Computes the privacy guarantee of a DP aggregator after some rounds.

    The arguments must describe the sampling that really happened. With `sampling_rate`, the
    guarantee is amplified by sampling. Without it, and always for `dp_ftrl`, it goes by
    `participations`.

    It covers what the aggregator releases. `verify` covers a whole process.

    Args:
        aggregator: `dp`, `dp_adaptive` or `dp_ftrl`, or wrappers around one, such as a learning
            process's `aggregator`.
        delta: The delta of the guarantee, in (0, 1).
        rounds: The number of rounds. Count every attempt at a round whose result anyone saw.
        sampling_rate: The probability with which each client joined each round. Give it only for
            Poisson sampling whose cohorts are secret.
        participations: The most rounds that any one client joined. By default, all of them.
        simulated: Whether to label the guarantee as that of a run whose noise was seeded.

    Returns:
        The guarantee, for adding or removing one whole client.

    Raises:
        FedweaveError: If the aggregator has no DP, or a wrapper releases something beside it.

    Examples:
        >>> private = fw.aggregators.dp(clip=0.5, noise_multiplier=5.0, clients_per_round=100)
        >>> spend = fw.privacy.spent(private, delta=1e-5, rounds=1000, participations=25)
        >>> print(round(spend.epsilon, 2), spend.unit)
        4.38 one whole client
    """
    return _price(aggregator).spend(
        delta=delta,
        rounds=rounds,
        sampling_rate=sampling_rate,
        participations=participations,
        simulated=simulated,
    )


def calibrated(
    aggregator: A,
    *,
    epsilon: float,
    delta: float,
    rounds: int,
    sampling_rate: float | None = None,
    participations: int | None = None,
) -> A:
    """Sets a DP aggregator's noise to the least for which `spent` gives at most `epsilon`.

    Args:
        aggregator: `dp`, `dp_adaptive` or `dp_ftrl`, or wrappers around one. It is not changed.
        epsilon: The most that all the rounds together may spend.
        delta: The delta of the guarantee, in (0, 1).
        rounds: The number of rounds.
        sampling_rate: As for `spent`.
        participations: As for `spent`.

    Returns:
        A copy of the aggregator, with the new `noise_multiplier`.

    Raises:
        FedweaveError: If the aggregator has no DP, no client takes part, or no noise is enough.

    Examples:
        >>> private = fw.aggregators.dp(clip=0.5, noise_multiplier=1.0, clients_per_round=100)
        >>> tuned = fw.privacy.calibrated(private, epsilon=1.0, delta=1e-5, rounds=1)
        >>> round(tuned.noise_multiplier, 1)
        3.7
    """
    price = _price(aggregator)

    def spend(noise: float) -> float:
        noisier = replace(price, gaussians=(Gaussian(noise),))
        return noisier.spend(
            delta=delta, rounds=rounds, sampling_rate=sampling_rate, participations=participations
        ).epsilon

    if spend(0.0) == 0:
        raise FedweaveValueError("No client takes part, so there is no noise to calibrate.")
    layer: Any = composition.private_layer(aggregator)
    tuned = dataclasses.replace(layer, noise_multiplier=accounting.least_noise(spend, epsilon))
    return composition.with_private_layer(aggregator, tuned)


def require_as_declared(process: fw.IterativeProcess) -> Price:
    """Raises if a round leaks, or spends more than `process.aggregator` says. Gives that price."""
    declared, derived = composition.declared_price(process.aggregator), price_of(process)
    assert declared is not None
    said = declared.gaussians[0].noise_multiplier
    if derived.claims or any(noise < said * (1 - 1e-9) for noise, _, _ in derived.gaussians):
        raise FedweaveValueError(
            "A round has more private sums than its aggregator accounts for, so no guarantee would "
            "hold. Call aggregate once, and give it whatever else is to be sent: as extra= to a "
            "Server, or through side_sum."
        )
    return replace(declared, reason=derived.reason)


def _price(aggregator: Any) -> Price:
    if (declared := composition.declared_price(aggregator)) is None:
        raise FedweaveValueError(
            f"{aggregator!r} has no DP for whole clients. Use fw.aggregators.dp, and let any "
            "wrapper of your own keep what it wraps as `.inner`. For dp_sgd, give the process to "
            "fw.privacy.verify."
        )
    try:
        probe = _probe(aggregator, fw.to_type("float32[2]"))
    except FedweaveValueError:
        raise
    except Exception:  # A user's own layer may need a value of another type.
        return replace(declared, reason="the aggregator cannot be traced apart from its process")
    return require_as_declared(probe)


def _probe(aggregator: Any, value: fw.Type) -> fw.IterativeProcess:
    initialize = fw.federated_computation(lambda: aggregator.initialize(value))

    @fw.federated_computation(initialize.type_signature.result, fw.at_clients([value, "float32"]))
    def one_round(state: fw.Value, weighted: fw.Value) -> Any:
        return aggregator.aggregate(state, *weighted)

    probe = fw.IterativeProcess(initialize, one_round)
    probe.aggregator = aggregator
    return probe
