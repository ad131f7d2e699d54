"""A table of two categories' counts, and Pearson's test of their independence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedweave.analytics.protection import Protection
from fedweave.frames.fields import Codes
from fedweave.frames.frame import Frame
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import levels_of
from fedweave.stats.pooling.pool import Pool
from fedweave.stats.pooling.tables import CellCounts
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.results import StatsResult, concluded, degrees, figure, p_value

_LEAST_EXPECTED = 5


@analysis
def crosstab(
    data: Any,
    rows: str,
    columns: str,
    *,
    where: str | None = None,
    protection: Protection | None = None,
) -> "CrossTable":
    """Counts the rows with each pair of labels, and tests whether the two are independent.

    Args:
        data: A `ClientData`, or the data of real sites.
        rows: The column or expression whose labels name the table's rows.
        columns: That whose labels name its columns.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The counts, and Pearson's chi-square test with no continuity correction. It warns if a
            cell's expected count is below 5.

    Examples:
        >>> rows = {"arm": ["drug", "placebo"] * 12, "died": [0, 0, 0, 1, 1, 1] * 4}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "b", "c"] * 8)
        >>> table = fw.stats.crosstab(data, rows="arm", columns="died")
        >>> print(table.counts.values.tolist(), round(table.pvalue, 3))
        [[8, 4], [4, 8]] 0.102
    """
    variables = Variables(pool := Pool(data, protection), where)
    down, across = variables.checked("rows", rows), variables.checked("columns", columns)
    counts = census(pool, selection := variables.selection(down, across))
    levels = levels_of(pool, selection, [down, across])
    group, category = (Codes(each, (*levels[each],)) for each in (down, across))
    query = CellCounts(len(group.levels), (len(category.levels),))
    pooled = pool.open(Frame(selection, {"group": group, "category0": category}), query)
    cells = pooled.total(query)["category0"][:, :-1]

    expected = np.outer(cells.sum(1), cells.sum(0) / cells.sum())
    df = (len(group.levels) - 1) * (len(category.levels) - 1)
    statistic = float(((cells - expected) ** 2 / expected).sum()) if df else math.nan
    if df and (rare := int((expected < _LEAST_EXPECTED).sum())):
        pool.warnings.append(
            f"{rare} of the {cells.size} cells expect fewer than {_LEAST_EXPECTED} rows, as those "
            "of a very rare level do. The p-value may be inaccurate."
        )
    labels = pd.Index(group.levels, name=rows), pd.Index(category.levels, name=columns)
    fields = {"counts": pd.DataFrame(cells, *labels), "statistic": statistic, "df": df}
    return concluded(CrossTable, pool, counts, f"Cross table: {rows} by {columns}", **fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossTable(StatsResult):
    """Counts by two categories.

    Attributes:
        counts: A data frame of the counts. Its labels are text, in sorted order.
        statistic: Pearson's chi-square, or NaN if a category has only one label.
        df: Its degrees of freedom.
    """

    counts: pd.DataFrame
    statistic: float
    df: int

    @property
    def pvalue(self) -> float:
        """Of the test that the two categories are independent."""
        return float(scipy.special.chdtrc(self.df, self.statistic))

    def to_frame(self) -> pd.DataFrame:
        """Gives the counts.

        Returns:
            A copy of `counts`.
        """
        return self.counts.copy()

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        shares = self.counts.div(self.counts.sum(axis=1), axis=0)
        yield self.counts.map("{:,}".format) + shares.map(" ({:.1%})".format)
        df = degrees(self.df)
        yield f"Pearson's chi-square {figure(self.statistic)} on {df}, p {p_value(self.pvalue)}."
