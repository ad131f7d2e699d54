"""The one argument that says how a statistic protects its clients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.analytics.columns import Columns
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count, require_number
from fedweave.privacy.accounting import require_delta
from fedweave.types import Array

Ranges = Mapping[str, tuple[float, float]]

_MOST_ROWS = 2**29  # with 32 bits after the point and an offset, a client's sums fill 62 bits


@dataclass(frozen=True)
class Budget:
    """One of `epsilon` and `noise_multiplier`, and a delta."""

    epsilon: float | None
    noise_multiplier: float | None
    delta: float

    def calibrated(self, delta: float) -> tuple[float, float]:
        """The epsilon and the multiplier of one Gaussian release that may spend this `delta`."""
        if self.noise_multiplier is not None:
            epsilon = fw.privacy.epsilon(self.noise_multiplier, 1, 1, delta)
            if not math.isfinite(epsilon):
                raise FedweaveValueError(f"{self} gives no finite epsilon. Add more noise.")
            return epsilon, self.noise_multiplier
        assert self.epsilon is not None
        return self.epsilon, fw.privacy.noise_multiplier(self.epsilon, 1, 1, delta)


@dataclass(frozen=True)
class Protection:
    """What a statistic hides from the server. `secure` and `dp` each make one."""

    secure: bool
    budget: Budget | None
    max_rows: int
    ranges: Ranges

    def __post_init__(self) -> None:
        if require_count("max_rows", self.max_rows, 1) > _MOST_ROWS:
            raise FedweaveValueError(f"max_rows is at most {_MOST_ROWS:,}, found {self.max_rows}.")

    @property
    def plain(self) -> bool:
        return not (self.secure or self.budget)

    def ends(self, columns: Columns) -> tuple[Array, Array]:
        """The low and the high end of the range of each of the matrix's columns."""
        if absent := [name for name in columns.types if name not in {*self.ranges, *columns.text}]:
            raise FedweaveValueError(
                f"A protected statistic of {absent} needs a public range for each. "
                f"Declare it in the protection, as in ranges={{{absent[0]!r}: (0, 100)}}."
            )
        pairs = [(0, 1) if name in columns.text else self.ranges[name] for name in columns.types]
        low, high = np.repeat(np.array(pairs, np.float64), columns.widths, axis=0).T
        return low, high


def secure(ranges: Ranges | None = None, *, max_rows: int = 2**24) -> Protection:
    """A statistic's `protection`, under which the server sees only sums over the clients.

    `ranges` gives each column's public `(low, high)`, for the statistics that need one. A value
    outside its range, or a client with more than `max_rows` rows, makes the call raise.
    """
    return Protection(True, None, max_rows, _ranges(ranges))


def dp(
    epsilon: float | None = None,
    *,
    delta: float,
    max_rows: int,
    ranges: Ranges | None = None,
    noise_multiplier: float | None = None,
    secure: bool = False,
) -> Protection:
    """A statistic's `protection`: each call is `(epsilon, delta)`-private for whole clients.

    A client with more than `max_rows` rows is scaled down to weigh as much as that many, and values
    are clipped into their public `ranges`. The server adds Gaussian noise, calibrated to `epsilon`
    or given as a `noise_multiplier`. With `secure`, it sees only sums before it does.
    """
    if (epsilon is None) == (noise_multiplier is None):
        raise FedweaveValueError("Give one of epsilon and noise_multiplier, and not both.")
    budget = Budget(
        None if epsilon is None else require_number("epsilon", epsilon),
        None if epsilon is not None else require_number("noise_multiplier", noise_multiplier),
        require_delta(delta),
    )
    if not isinstance(secure, bool):
        raise FedweaveTypeError(f"secure must be True or False, found {secure!r}.")
    return Protection(secure, budget, max_rows, _ranges(ranges))


def resolved(protection: Protection | None) -> Protection:
    if protection is None:
        return Protection(False, None, _MOST_ROWS, {})
    if not isinstance(protection, Protection):
        raise FedweaveTypeError(
            "protection: expected None, fw.analytics.secure(...) or fw.analytics.dp(...), "
            f"found {protection!r}."
        )
    return protection


def numbers_of(name: str, given: Any) -> Array:
    """What a user gave for `name`, as float64."""
    try:
        return np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise FedweaveTypeError(f"{name}: expected numbers, found {given!r}.") from None


def _ranges(given: Ranges | None) -> Ranges:
    if not isinstance(given, Mapping | None):
        raise FedweaveTypeError(f"ranges must map columns' names to (low, high), found {given!r}.")
    checked = {}
    for name, pair in (given or {}).items():
        ends = numbers_of(f"ranges[{name!r}]", pair)
        if ends.shape != (2,) or not 1e-150 < float(ends[1]) - float(ends[0]) < 1e150:
            raise FedweaveValueError(
                f"ranges[{name!r}]: expected finite (low, high) with low < high, found {pair!r}."
            )
        checked[name] = float(ends[0]), float(ends[1])
    return checked
