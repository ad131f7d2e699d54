"""What a nest of aggregators has spent, for the sampler that really ran."""

import dataclasses
import math
from typing import Any

import fedweave as fw
from fedweave.errors import FedweaveValueError, require_count, require_number
from fedweave.privacy import accounting, composition


@dataclasses.dataclass(frozen=True)
class Spend:
    """The `epsilon` and `delta` that some rounds spent. Its text states all that they rest on."""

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
    aggregator: Any,
    *,
    delta: float,
    rounds: int,
    sampling_rate: float | None = None,
    participations: int | None = None,
    simulated: bool = False,
) -> Spend:
    """The guarantee after `rounds` rounds, every attempt at one included.

    Give `sampling_rate` only if each client joined each round with that probability, in secret.
    Otherwise, and always for `dp_ftrl`, the account goes by `participations`: the most rounds
    that any one client joined, by default all. `simulated` labels a run whose noise was seeded.
    """
    layer = _private_layer(aggregator)
    epsilon, method = _account(
        layer, layer.noise_multiplier, delta, rounds, sampling_rate, participations
    )
    hidden = composition.ends_in_secure_sum(layer)
    sees = "only the sum of the clipped values" if hidden else "each clipped value"
    trusted = f"the coordinator, which adds the noise and sees {sees}"
    return Spend(epsilon, float(delta), "one whole client", trusted, method, simulated)


def calibrated(
    aggregator: Any,
    *,
    epsilon: float,
    delta: float,
    rounds: int,
    sampling_rate: float | None = None,
    participations: int | None = None,
) -> Any:
    """A copy of the nest, with the least noise for which `spent` gives at most `epsilon`."""
    layer, terms = _private_layer(aggregator), (delta, rounds, sampling_rate, participations)
    if _account(layer, 0.0, *terms)[0] == 0:
        raise FedweaveValueError("No client takes part, so there is no noise to calibrate.")
    noise = accounting.least_noise(lambda noise: _account(layer, noise, *terms)[0], epsilon)
    return composition.with_private_layer(
        aggregator, dataclasses.replace(layer, noise_multiplier=noise)
    )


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
    if period := getattr(layer, "restart_every", None):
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


def _private_layer(aggregator: Any) -> Any:
    if (layer := composition.private_layer(aggregator)) is None:
        raise FedweaveValueError(
            f"{aggregator!r} has no DP, and so no guarantee. Use fw.aggregators.dp, and let any "
            "wrapper of your own keep what it wraps as `.inner`."
        )
    composition.require_accounted(aggregator, fw.to_type("float32[2]"))
    return layer
