"""A paper's Table 1: each variable's distribution, overall and in each group."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedweave.analytics.protection import Protection
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.frames.fields import MOST_TERMS, Codes, Field, Matrix
from fedweave.frames.frame import Frame
from fedweave.frames.syntax import ColumnName, Syntax, shown
from fedweave.names import listed
from fedweave.stats.pooling import ranks
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import MOST_LEVELS, levels_of, some_levels_of
from fedweave.stats.pooling.moments import Deviations, moments, ratio
from fedweave.stats.pooling.pool import Pool, PooledTable
from fedweave.stats.pooling.tables import CellCounts
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.results import StatsResult, concluded, figure

OVERALL = "Overall"

_MOST_SUMMARIES = 5000  # columns of numbers by groups
_KEYS = ["variable", "level", "group"]
_NUMBERS = ["n", "missing", "percent", "mean", "sd", "q1", "median", "q3"]

_Records = list[dict[str, Any]]


@analysis
def describe(
    data: Any,
    columns: str | Sequence[str] | None = None,
    by: str | None = None,
    *,
    where: str | None = None,
    protection: Protection | None = None,
) -> "TableOne":
    """Describes the clients' pooled rows, as a paper's Table 1 does.

    A number gets its mean, standard deviation and exact quartiles, and a category the count and
    percentage of each label. Each variable is described over the rows that have it.

    Args:
        data: A `ClientData`, or the data of real sites.
        columns: Columns or expressions. `"C(stage)"` treats a number as a category. By default,
            every column but `by`, and but those with too many labels, which give a warning.
        by: The column or expression whose labels name the groups.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The table.

    Examples:
        >>> rows = {"age": [50.0, 60.0, np.nan, 73.0], "sex": ["male", "female", "male", "male"]}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "a", "b", "b"])
        >>> print(fw.stats.describe(data).table.loc[["age, mean (SD)", "sex = male, n (%)"]])
                               Overall
        age, mean (SD)     61.0 (11.5)
        sex = male, n (%)    3 (75.0%)
    """
    variables = Variables(pool := Pool(data, protection), where)
    group = None if by is None else variables.checked("by", by)
    chosen = _chosen(variables, columns, group)
    counts = census(pool, selection := variables.selection(group), optional=chosen)
    sizes = levels_of(pool, selection, [group])[group] if group else {}
    categories = [*filter(variables.is_category, chosen)]
    levels = (levels_of if columns is not None else some_levels_of)(pool, selection, categories)
    if skipped := [shown(each) for each in categories if each not in levels]:
        pool.warnings.append(
            f"Left out {listed(skipped)}, with more than {MOST_LEVELS} labels or very long ones."
        )
    numbers = [each for each in chosen if each not in categories]
    if len(numbers) > MOST_TERMS or len(numbers) * len(sizes) > _MOST_SUMMARIES:
        raise FedweaveValueError(
            f"A table describes at most {MOST_TERMS} columns of numbers, and {_MOST_SUMMARIES:,} "
            "over all its groups. Choose some with `columns`."
        )

    codes = [Codes(each, (*levels[each],)) for each in categories if each in levels]
    fields: dict[str, Field] = {"group": Codes(group, (*sizes,)) if group else Codes("0", ("0",))}
    fields |= {f"category{k}": each for k, each in enumerate(codes)}
    fields |= {"values": Matrix.of(*numbers)} if numbers else {}
    cells = CellCounts(len(sizes) or 1, tuple(len(each.levels) for each in codes))
    spread = Deviations(len(sizes) or 1, len(numbers)), ranks.NextBytes(len(sizes), len(numbers))
    queries = [cells] * bool(codes) + [*spread] * bool(numbers)
    if not queries:
        raise FedweaveValueError("There is no column to describe.")
    pooled = pool.open(Frame(selection, fields), *queries, calls=ranks.CALLS)

    overall = OVERALL + " (all groups)" * (OVERALL in sizes)
    sizes = {overall: counts.kept} | sizes
    found = _of_numbers(pooled, *spread, numbers, sizes) if numbers else {}
    found |= _of_categories(pooled, cells, codes, sizes) if codes else {}
    records = [record for each in chosen for record in found.get(each, [])]
    title = "Description" + f" by {by}" * bool(group)
    table = pd.DataFrame(records, columns=_KEYS + _NUMBERS)
    return concluded(TableOne, pool, counts, title, sizes=sizes, _records=table)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableOne(StatsResult):
    """A description of some variables.

    Attributes:
        sizes: The number of rows in `"Overall"`, and then in each group.
    """

    sizes: Mapping[str, int]
    _records: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        """The table as a paper prints it: rounded text, with a column for each group."""
        lines = [("n", [f"{size:,}" for size in self.sizes.values()])]
        for name, own in self._records.groupby("variable", sort=False):
            for level, each in own.groupby("level", sort=False):
                lines += _lines(name, level, [*each.itertuples()])
            if (missing := own.missing[: len(self.sizes)]).any():
                lines.append((f"{name}, missing", [f"{count:,}" for count in missing]))
        names, cells = zip(*lines, strict=True)
        return pd.DataFrame([*cells], [*names], [*self.sizes])

    def to_frame(self) -> pd.DataFrame:
        """Gives a row for each variable and group, and for a category each of its labels.

        Returns:
            The columns `variable`, `level`, `group`, `n` and `missing`. A label has its `percent`
                of the rows that have one. A number has its `mean`, `sd`, `q1`, `median` and `q3`,
                and an empty `level`.
        """
        return self._records.copy()

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        yield self.table


def _chosen(variables: Variables, columns: Any, group: str | None) -> list[str]:
    if columns is None:
        grouping = group and variables.meaning("by", group)
        columns = [name for name in variables.columns if ColumnName(name) != grouping]
    if not isinstance(columns, Iterable):
        raise FedweaveTypeError(f"columns must be a list of columns' names, got {columns!r}.")
    given = [columns] if isinstance(columns, str) else columns
    chosen = dict[Syntax, str]()
    for each in (variables.checked("columns", each) for each in given):
        chosen.setdefault(variables.meaning("columns", each), each)
    return [*chosen.values()]


def _of_numbers(
    pooled: PooledTable,
    deviations: Deviations,
    next_bytes: ranks.NextBytes,
    numbers: list[str],
    sizes: Mapping[str, int],
) -> dict[str, _Records]:
    found = moments(pooled, deviations).with_overall()
    quartiles = ranks.quartiles(pooled, next_bytes, found.n[: len(sizes)])
    return {
        variable: [
            {"variable": shown(variable), "level": "", "group": label}
            | {"n": found.n[g, k], "missing": size - found.n[g, k]}
            | {"mean": found.mean[g, k], "sd": math.sqrt(found.variance[g, k])}
            | dict(zip(["q1", "median", "q3"], quartiles[g, k], strict=True))
            for g, (label, size) in enumerate(sizes.items())
        ]
        for k, variable in enumerate(numbers)
    }


def _of_categories(
    pooled: PooledTable, query: CellCounts, categories: list[Codes], sizes: Mapping[str, int]
) -> dict[str, _Records]:
    found, records = pooled.total(query), {}
    for k, category in enumerate(categories):
        cells = np.vstack([found[f"category{k}"].sum(0), found[f"category{k}"]])
        percent = 100 * ratio(cells, cells[:, :-1].sum(1, keepdims=True))
        records[category.expression] = [
            {"variable": shown(category.expression), "level": level, "group": label}
            | {"n": cells[g, j], "missing": cells[g, -1], "percent": percent[g, j]}
            for j, level in enumerate(category.levels)
            for g, label in enumerate(sizes)
        ] or [
            {"variable": shown(category.expression), "level": "", "group": label}
            | {"n": 0, "missing": size}
            for label, size in sizes.items()
        ]
    return records


def _lines(name: str, level: str, groups: list[Any]) -> Iterator[tuple[str, list[str]]]:
    if level:
        cells = [f"{g.n:,}" + f" ({g.percent:.1f}%)" * (g.percent >= 0) for g in groups]
        yield f"{name} = {level}, n (%)", cells
        return
    # Three digits of the spread, so that a year keeps its decimals and an income loses them.
    spread = next((x for x in (groups[0].sd, abs(groups[0].mean)) if x > 0), 1)
    decimals = max(2 - math.floor(math.log10(spread)), 0)

    def rounded(x: float) -> str:
        return f"{x:,.{decimals}f}" if abs(x) < 1e12 and decimals < 8 else figure(x)

    yield f"{name}, mean (SD)", [f"{rounded(g.mean)} ({rounded(g.sd)})" for g in groups]
    ranges = [f"{rounded(g.median)} [{rounded(g.q1)}, {rounded(g.q3)}]" for g in groups]
    yield f"{name}, median [Q1, Q3]", ranges
