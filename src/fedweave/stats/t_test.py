"""Welch's test of two groups' means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedweave.analytics.protection import Protection
from fedweave.errors import FedweaveValueError
from fedweave.frames.fields import Codes, Matrix
from fedweave.frames.frame import Frame
from fedweave.names import listed, quoted
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import levels_of
from fedweave.stats.pooling.moments import Deviations, moments
from fedweave.stats.pooling.pool import Pool
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.results import (
    StatsResult,
    concluded,
    critical_value,
    figure,
    interval,
    p_value,
    two_sided,
)


@analysis
def t_test(
    data: Any,
    column: str,
    by: str,
    *,
    where: str | None = None,
    protection: Protection | None = None,
) -> "MeanDifference":
    """Compares the means of two groups by Welch's test, which allows unequal variances.

    Args:
        data: A `ClientData`, or the data of real sites.
        column: The column or expression to compare.
        by: The column or expression whose two labels name the groups.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The test, of the mean of the first label in sorted order less that of the second.

    Raises:
        FedweaveError: Unless there are two groups, each of two rows or more, and some spread.

    Examples:
        >>> rows = {"age": [50.0, 60.0, 64.0, 74.0], "arm": ["drug", "drug", "placebo", "placebo"]}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "b", "a", "b"])
        >>> test = fw.stats.t_test(data, column="age", by="arm")
        >>> print(test.difference, round(test.statistic, 2), round(test.df, 2))
        -14.0 -1.98 2.0
    """
    variables = Variables(pool := Pool(data, protection), where)
    value, group = variables.number("column", column), variables.checked("by", by)
    counts = census(pool, selection := variables.selection(value, group))
    if len(sizes := levels_of(pool, selection, [group])[group]) != 2:
        raise FedweaveValueError(
            f"A t-test compares two groups, and {quoted(by)} has {len(sizes)}: {listed(sizes)}. "
            "Choose two with `where`."
        )
    if few := [label for label, size in sizes.items() if size < 2]:
        raise FedweaveValueError(f"Each group needs two rows, and {quoted(few[0])} has one.")

    frame = Frame(selection, {"values": Matrix.of(value), "group": Codes(group, (*sizes,))})
    found = moments(pool.open(frame, query := Deviations(2, 1), calls=2), query)
    rows, means, variances = found.n[:, 0], found.mean[:, 0], found.variance[:, 0]
    if (error := math.sqrt((variances / rows).sum())) <= 1e-15 * np.abs(means).max():
        raise FedweaveValueError(f"{quoted(column)} is constant within each group.")
    groups = pd.DataFrame({"n": rows, "mean": means, "sd": np.sqrt(variances)}, [*sizes])
    df = 1 / float(((variances / rows / error**2) ** 2 / (rows - 1)).sum())
    fields = {"groups": groups, "difference": means[0] - means[1], "std_err": error, "df": df}
    return concluded(MeanDifference, pool, counts, f"Welch's t-test: {column} by {by}", **fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MeanDifference(StatsResult):
    """The result of Welch's test.

    Attributes:
        groups: The `n`, `mean` and `sd` of each group.
        difference: The first group's mean less the second's.
        std_err: That difference's standard error.
        df: The Welch-Satterthwaite degrees of freedom.
    """

    groups: pd.DataFrame
    difference: float
    std_err: float
    df: float

    @property
    def statistic(self) -> float:
        """The difference divided by its standard error."""
        return self.difference / self.std_err

    @property
    def pvalue(self) -> float:
        """Of the two-sided test."""
        return float(two_sided(self.statistic, self.df))

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Gives a confidence interval of the difference.

        Args:
            alpha: One less the interval's level.

        Returns:
            Its lower and its upper end.
        """
        margin = critical_value(alpha, self.df) * self.std_err
        return self.difference - margin, self.difference + margin

    def to_frame(self) -> pd.DataFrame:
        """Gives the test as one row.

        Returns:
            The columns `first` and `second`, with the groups' labels, and `difference`, `std_err`,
                `lower`, `upper`, `statistic`, `df` and `pvalue`.
        """
        (first, second), (lower, upper) = self.groups.index, self.conf_int()
        row = {"first": first, "second": second, "difference": self.difference}
        row |= {"std_err": self.std_err, "lower": lower, "upper": upper}
        row |= {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue}
        return pd.DataFrame([row])

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        yield self.groups.map(figure).assign(n=self.groups.n.map("{:,}".format))
        yield (
            f"Difference {figure(self.difference)} (95% interval {interval(*self.conf_int())}), "
            f"t {figure(self.statistic)} on {self.df:.1f} degrees of freedom, "
            f"p {p_value(self.pvalue)}."
        )
