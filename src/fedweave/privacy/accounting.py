"""Epsilon from noise and noise from epsilon, by dp-accounting, which is slow to import.

Neighbouring data sets differ by adding or removing one whole client.
"""

import functools
import math
from collections.abc import Callable

from fedweave.errors import FedweaveValueError, require_count, require_number

_LEAST_NOISE, _MOST_NOISE = 2.0**-6, 2.0**20


def epsilon(noise_multiplier: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """Computes the epsilon of repeated Gaussian releases over Poisson-sampled cohorts.

    It uses the privacy loss distribution (PLD) accountant of dp-accounting, for adding or removing
    one whole client. To account for an aggregator, use `spent`.

    Args:
        noise_multiplier: The noise's standard deviation, divided by the sensitivity.
        sampling_rate: The probability with which each client joins each round, independently and in
            secret. Give 1 to claim no amplification by sampling.
        rounds: The number of rounds.
        delta: The delta of the guarantee, in (0, 1).

    Returns:
        An upper bound on epsilon. It is infinite with no noise, or too little to account for.

    Examples:
        >>> round(fw.privacy.epsilon(1.0, sampling_rate=1.0, rounds=1, delta=1e-5), 2)
        4.38
    """
    noise = require_number("noise_multiplier", noise_multiplier, "[0, inf)")
    rate = require_number("sampling_rate", sampling_rate, "[0, 1]")
    return _pld(noise, rate, require_count("rounds", rounds), require_delta(delta))


def noise_multiplier(epsilon: float, sampling_rate: float, rounds: int, delta: float) -> float:
    """Computes the smallest noise multiplier that spends at most `epsilon`.

    It is the inverse of `fw.privacy.epsilon`. To set an aggregator's noise, use `calibrated`.

    Args:
        epsilon: The most that all the rounds together may spend.
        sampling_rate: The probability with which each client joins each round, independently and in
            secret. Give 1 to claim no amplification by sampling.
        rounds: The number of rounds.
        delta: The delta of the guarantee, in (0, 1).

    Returns:
        The noise multiplier, rounded up by at most 0.1%, and no less than 1/64.

    Raises:
        FedweaveError: If no multiplier up to `2**20` is enough.
    """
    rate = require_number("sampling_rate", sampling_rate, "(0, 1]")
    rounds, delta = require_count("rounds", rounds, 1), require_delta(delta)
    return least_noise(lambda noise: _pld(noise, rate, rounds, delta), epsilon)


def require_delta(delta: float) -> float:
    return require_number("delta", delta, "(0, 1)")


def least_noise(spend: Callable[[float], float], epsilon: float) -> float:
    """Bisects `spend`, which falls as the noise grows. The answer errs towards more noise."""
    target = require_number("epsilon", epsilon)
    low, high = _LEAST_NOISE, _MOST_NOISE
    if spend(high) > target:
        raise FedweaveValueError(f"No noise is enough for epsilon {target}. Raise it, or delta.")
    while high > low * 1.001:
        # Little noise is slow to account for, so the search comes down to it by halves.
        middle = max(math.sqrt(low * high), min(high / 2, 2.0))
        low, high = (low, middle) if spend(middle) <= target else (middle, high)
    return high


def rdp_epsilon(noise: float, delta: float) -> float:
    """The epsilon of one Gaussian release, by the RDP accountant."""
    import dp_accounting

    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(noise))
    return float(accountant.get_epsilon(delta))


@functools.lru_cache(maxsize=256)
def _pld(noise: float, rate: float, rounds: int, delta: float) -> float:
    import dp_accounting

    if rate == 0 or rounds == 0:
        return 0.0
    if noise == 0:
        return math.inf
    if rate == 1:  # Gaussian releases compose into one
        noise, rounds = noise / math.sqrt(rounds), 1
    event: dp_accounting.DpEvent = dp_accounting.GaussianDpEvent(noise)
    if rate < 1:
        event = dp_accounting.PoissonSampledDpEvent(rate, event)
    # For a huge privacy loss, the default grid would need gigabytes. A coarser one errs upward.
    reach = max(1.0, 0.25 / noise**2, rounds * (rate / noise) ** 2 / 20)
    if reach > 1e5:
        return math.inf
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-4 * reach)
    return float(accountant.compose(event, rounds).get_epsilon(delta))
