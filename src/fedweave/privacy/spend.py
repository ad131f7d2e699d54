"""The privacy that an aggregator has spent, for the sampler that really ran."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, TypeVar

import fedweave as fw
from fedweave.errors import FedweaveValueError, require_count, require_number
from fedweave.privacy import accounting, composition

if TYPE_CHECKING:
    from fedweave.aggregators.base import Aggregator, PrivateAggregator

A = TypeVar("A", bound="Aggregator | None")


@dataclasses.dataclass(frozen=True)
class Spend:
    """A differential privacy guarantee, with all that it rests on. `str` gives it as a sentence.

    Attributes:
        epsilon: An upper bound on epsilon, which may be infinite.
        delta: The delta at which `epsilon` holds.
        unit: What neighbouring data sets differ by: one whole client.
        trusted: Who must be trusted, and what they see.
        method: The accountant, and what it assumed about the cohorts.
        simulated: Whether the noise was seeded, so that whoever knows the seed can remove it.
    """

    epsilon: float
    delta: float
    unit: str
    trusted: str
    method: str
    simulated: bool

    def __str__(self) -> str:
        # Rounded up, since a printed guarantee must be true.
        shown = math.ceil(self.epsilon * 1000) / 1000 if self.epsilon < math.inf else math.inf
        label = " Simulated: whoever knows the seed can remove the noise." if self.simulated else ""
        return (
            f"epsilon {shown} at delta {self.delta}, for adding or removing {self.unit} "
            f"({self.method}). Trusted: {self.trusted}.{label}"
        )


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
    layer, terms = _private_layer(aggregator), (delta, rounds, sampling_rate, participations)
    epsilon, method = _account(layer, layer.noise_multiplier, *terms)
    hidden = composition.is_secure(layer)
    sees = "only the sum of the clipped values" if hidden else "each clipped value"
    trusted = f"the coordinator, which adds the noise and sees {sees}"
    return Spend(epsilon, float(delta), "one whole client", trusted, method, simulated)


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
    layer, terms = _private_layer(aggregator), (delta, rounds, sampling_rate, participations)
    if _account(layer, 0.0, *terms)[0] == 0:
        raise FedweaveValueError("No client takes part, so there is no noise to calibrate.")
    noise = accounting.least_noise(lambda noise: _account(layer, noise, *terms)[0], epsilon)
    tuned = dataclasses.replace(layer, noise_multiplier=noise)  # type: ignore[type-var]
    return composition.with_private_layer(aggregator, tuned)


def _account(
    layer: Any, noise: float, delta: float, rounds: int, rate: float | None, joined: int | None
) -> tuple[float, str]:
    delta, rounds = accounting.require_delta(delta), require_count("rounds", rounds)
    joined = rounds if joined is None else require_count("participations", joined)
    require_number("participations", joined, f"[0, {rounds}]")
    if rate is not None:
        require_number("sampling_rate", rate, "[0, 1]")
    # A client that took the place of the one removed would move the sum as far again.
    counted = f"at most {joined} of {rounds} rounds for any client, with no other in its place"
    if period := composition.tree_period(layer):
        squared = _tree_sensitivity_squared(min(rounds, period), joined)
        epsilon = accounting.rdp_epsilon(noise / math.sqrt(squared), delta) if squared else 0.0
        return epsilon, f"RDP, tree aggregation, {counted}"
    if rate is None:
        return accounting.epsilon(noise, 1.0, joined, delta), f"PLD, {counted}"
    method = f"PLD, {rounds} secret Poisson cohorts at rate {rate:g}"
    return accounting.epsilon(noise, rate, rounds, delta), method


def _tree_sensitivity_squared(leaves: int, joined: int) -> int:
    """A bound for any pattern of rounds. At each level, the worst fills one node after another."""
    widths = (2**level for level in range(leaves.bit_length()))
    return sum(joined // width * width**2 + (joined % width) ** 2 for width in widths)


def _private_layer(aggregator: "Aggregator | None") -> "PrivateAggregator":
    if aggregator is None or (layer := composition.private_layer(aggregator)) is None:
        raise FedweaveValueError(
            f"{aggregator!r} has no DP, and so no guarantee. Use fw.aggregators.dp, and let any "
            "wrapper of your own keep what it wraps as `.inner`."
        )
    composition.require_accounted(aggregator, fw.to_type("float32[2]"))
    return layer
