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
    """What a statistic hides from the server. Make one with `secure` or `dp`.

    Attributes:
        secure: Whether the server sees only secure sums.
        budget: Under DP, its delta, and its epsilon or noise multiplier. Otherwise None.
        max_rows: The most rows that one client may have or, under DP, that one unit counts as.
        ranges: The public `(low, high)` of each column that has one.
        unit: What DP protects: `"client"`, `"row"`, or the name of a column of ids.
    """

    secure: bool
    budget: Budget | None
    max_rows: int
    ranges: Ranges
    unit: str = "client"

    def __post_init__(self) -> None:
        if require_count("max_rows", self.max_rows, 1) > _MOST_ROWS:
            raise FedweaveValueError(f"max_rows must be at most {_MOST_ROWS}, got {self.max_rows}.")

    @property
    def plain(self) -> bool:
        return not (self.secure or self.budget)

    @property
    def at_clients(self) -> bool:
        """Whether each client adds noise of its own, as it does for any unit within a client."""
        return self.unit != "client"

    @property
    def ids(self) -> str | None:
        """The column that tells the units apart, if one does."""
        return None if self.unit in ("client", "row") else self.unit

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
    """Protects a statistic by secure aggregation: the server sees only sums over the clients.

    A simulation applies the same bounds and rounding, and the cryptography runs only at real sites.

    Args:
        ranges: The public `(low, high)` of each column, which means, variances, covariances and
            quantiles need. A value outside its range makes such a statistic raise.
        max_rows: The most rows that one client may have. A client with more makes the call raise.

    Returns:
        What to give a statistic as its `protection`.

    Examples:
        >>> data = fw.data.ClientData.from_arrays({"age": [25.0, 75.0]}, clients=["a", "b"])
        >>> protection = fw.analytics.secure(ranges={"age": (0, 100)})
        >>> mean_age = fw.analytics.mean(data.batch_type, protection=protection)
        >>> print(mean_age(data.batches(100))["age"])
        50.0
    """
    return Protection(True, None, max_rows, _ranges(ranges))


def dp(
    epsilon: float | None = None,
    *,
    delta: float,
    unit: str = "client",
    max_rows: int | None = None,
    ranges: Ranges | None = None,
    noise_multiplier: float | None = None,
    secure: bool = False,
) -> Protection:
    """Protects a statistic by differential privacy, with Gaussian noise.

    **Each call of the statistic spends the budget again**, and all its columns share it. Choose the
    bounds without looking at the data.

    For whole clients, the server is trusted to add the noise, and a useful result takes many
    clients. For any smaller unit, each client adds all the noise that its own units need, so the
    total's noise grows with the square root of the number of clients. A unit that has rows at
    several clients spends the budget at each.

    Args:
        epsilon: The epsilon of one call, to which the noise is calibrated.
        delta: The delta of one call, in (0, 1).
        unit: What is protected: `"client"`, `"row"`, or the name of a column, such as a patient's
            id, for all of a client's rows that share a value of it. Rows with no id are left out.
        max_rows: A client with more rows is scaled down to weigh as much as this many. Of a unit
            that a column names, only the first `max_rows` rows count. `"row"` does not use it.
        ranges: The public `(low, high)` of each column, which means, variances, covariances and
            quantiles need. Values are clipped into them.
        noise_multiplier: In place of `epsilon`, the noise's standard deviation divided by the
            sensitivity.
        secure: Whether the server sees only secure sums, and no one client's share.

    Returns:
        What to give a statistic as its `protection`.

    Raises:
        FedweaveError: Unless exactly one of `epsilon` and `noise_multiplier` is given, or if the
            unit needs `max_rows` and has none.

    Examples:
        >>> protection = fw.analytics.dp(1.0, delta=1e-6, max_rows=10, ranges={"age": (0, 100)})
        >>> mean_age = fw.analytics.mean("<age=float32[?]>", protection=protection)
        >>> print(mean_age.guarantee.epsilon, round(mean_age.sensitivity, 2))
        1.0 14.14
        >>> protection = fw.analytics.dp(1.0, delta=1e-6, unit="patient", max_rows=5)
        >>> visits = fw.analytics.count("<patient=str[?],age=float32[?]>", protection=protection)
        >>> print(visits.guarantee.unit, visits.sensitivity)
        one patient 5.0
    """
    if (epsilon is None) == (noise_multiplier is None):
        raise FedweaveValueError("Give one of epsilon and noise_multiplier, and not both.")
    budget = Budget(
        None if epsilon is None else require_number("epsilon", epsilon),
        None if epsilon is not None else require_number("noise_multiplier", noise_multiplier),
        require_delta(delta),
    )
    if not isinstance(secure, bool):
        raise FedweaveTypeError(f"secure must be True or False, got {secure!r}.")
    if not isinstance(unit, str):
        raise FedweaveTypeError(f"unit must be 'client', 'row' or a column's name, got {unit!r}.")
    if unit == "row":
        max_rows = 1
    elif max_rows is None:
        raise FedweaveTypeError(
            f"DP with unit={unit!r} needs max_rows, the most rows that one unit may count as."
        )
    return Protection(secure, budget, max_rows, _ranges(ranges), unit)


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
        raise FedweaveTypeError(f"ranges must map columns' names to (low, high), got {given!r}.")
    checked = {}
    for name, pair in (given or {}).items():
        ends = numbers_of(f"ranges[{name!r}]", pair)
        if ends.shape != (2,) or not 1e-150 < float(ends[1]) - float(ends[0]) < 1e150:
            raise FedweaveValueError(
                f"ranges[{name!r}]: expected finite (low, high) with low < high, found {pair!r}."
            )
        checked[name] = float(ends[0]), float(ends[1])
    return checked
