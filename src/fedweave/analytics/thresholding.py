"""What makes the release of strings from a sketch differentially private.

Each client gives one vote to each of at most `votes` strings in a column. Delta has three shares:

- A half is the Gaussian noise's, on the counts.
- A quarter is the chance that a string which one client alone holds passes the threshold.
- A quarter is for the sketch. One client could make it unreadable, and that would show.
  So it is read only if the noisy number of occupied cells in its first table is low. With at most
  as many strings as a table has cells, peeling all but never fails; with more, the test all but
  never passes. The chances are over the hash key and the noise, whatever the data. A mechanism that
  is within `p` of a private one, in total variation, spends `(1 + exp(epsilon)) * p` more.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedweave.analytics.protection import Budget
from fedweave.analytics.statistic import Noise
from fedweave.errors import FedweaveValueError

MOST_WORDS = 2**27  # in one sketch


class Release(NamedTuple):
    """The size of a sketch, and the rule by which it is read."""

    tables: int
    cells: int
    threshold: float = 0.0
    most_occupied: float = math.inf
    occupied_noise: float = 0.0  # in units of the counts' noise


def open_release(capacity: int) -> Release:
    # `log_stall` puts the chance of failing below 1 in 10,000 at this size.
    return Release(5, math.ceil(0.4 * capacity) + 70)


def private_release(
    budget: Budget, capacity: int, votes: int, columns: int, words: int
) -> tuple[Release, Noise]:
    # One client moves the occupied cells by `votes`, which is `sqrt(votes) / 2` at this scale.
    scale = 2 * math.sqrt(votes)
    noise = Noise(*budget.calibrated(budget.delta / 2), math.sqrt(1.25 * votes * columns))
    share = budget.delta / 4 / columns
    threshold = 1 - noise.stddev * NormalDist().inv_cdf(share / votes)
    log_failure = math.log(share) - float(np.logaddexp(0, noise.epsilon))

    def deviation(strings: int) -> float:
        """The noisy occupancy is sub-Gaussian with this parameter, by McDiarmid's inequality."""
        return math.sqrt(strings / 4 + (scale * noise.stddev) ** 2)

    def most_occupied(cells: int) -> float:
        return _occupied(cells, cells) - math.sqrt(-2 * log_failure) * deviation(cells)

    cells = capacity + 1
    while most_occupied(cells) < _occupied(capacity, cells) + 5 * deviation(capacity):
        cells = math.ceil(1.05 * cells)
    tables = 3
    while log_stall(cells, tables, require_fit(tables, cells, words)) > log_failure:
        tables += 1
    return Release(tables, cells, threshold, most_occupied(cells), scale), noise


def require_fit(tables: int, cells: int, words: int) -> int:
    """`cells`, unless the sketch is too large."""
    if tables * cells * words > MOST_WORDS:
        raise FedweaveValueError(
            "Each client's sketch would take more than a GiB. "
            "Lower capacity or max_bytes, or under DP per_client."
        )
    return cells


def log_stall(strings: int, tables: int, cells: int) -> float:
    """The log of a bound on the chance that peeling so many strings stalls.

    It stalls only if some `j` of them have no cell to themselves. In one table that has the chance
    `j! / cells**j` times the coefficient of `x**j` in `(exp(x) - x)**cells`, which any `x` bounds.
    """
    j = np.arange(2, strings + 1)
    log_factorials = np.append(0, np.cumsum(np.log(np.arange(1, strings + 1))))
    x = np.sqrt(j / cells)
    crowded = log_factorials[j] - j * np.log(cells * x) + cells * np.log1p(np.expm1(x) - x)
    subsets = log_factorials[strings] - log_factorials[j] - log_factorials[strings - j]
    return float(np.logaddexp.reduce(subsets + tables * crowded))


def _occupied(strings: int, cells: int) -> float:
    """The expected number of a table's cells that hold any string."""
    return -cells * math.expm1(strings * math.log1p(-1 / cells))
