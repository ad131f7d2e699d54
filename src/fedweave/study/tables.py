"""A finding as plain tables and numbers, from which both its CSV files and its JSON are made."""

import math
from typing import Any

import numpy as np
import pandas as pd

from fedweave.stats.cox import CoxFit
from fedweave.stats.crosstab import CrossTable
from fedweave.stats.describe import TableOne
from fedweave.stats.glm import GlmFit
from fedweave.stats.kaplan_meier import SurvivalCurves
from fedweave.stats.mixed import MixedFit
from fedweave.stats.regression.fit import RegressionFit
from fedweave.stats.results import StatsResult
from fedweave.stats.t_test import MeanDifference

Rows = list[list[Any]]  # The first is the header.

MAIN, STATISTICS = "main", "statistics"
#: Every other table that an analysis may have.
OTHERS = STATISTICS, "printed", "groups", "sites", "heterogeneity", "at_risk"

_STATISTICS: dict[type, tuple[str, ...]] = {
    CrossTable: ("statistic", "df", "pvalue"),
    MeanDifference: ("statistic", "df", "pvalue"),
    GlmFit: ("ratio", "llf", "aic", "deviance", "pearson_chi2", "df_resid", "scale", "cov_type"),
    CoxFit: ("ratio", "llf", "llnull", "nevents"),
    MixedFit: ("llf", "site_variance", "scale", "nsites"),
}


def statistics_of(result: StatsResult) -> dict[str, Any]:
    """What describes the result as a whole, such as its test."""
    if isinstance(result, SurvivalCurves):
        found = result.logrank._asdict() if result.logrank else {}
    else:
        found = {name: getattr(result, name) for name in _STATISTICS.get(type(result), ())}
    return {name: _plain(value) for name, value in found.items()}


def tables_of(result: StatsResult) -> dict[str, Rows]:
    main = result.to_frame()
    match result:
        case TableOne():
            return {MAIN: _rows(main), "printed": _rows(result.table, "variable")}
        case CrossTable():
            return {MAIN: _rows(main, f"{main.index.name} / {main.columns.name}")}
        case MeanDifference():
            return {MAIN: _rows(main), "groups": _rows(result.groups, "group")}
        case SurvivalCurves():
            at_risk = [[*key, count] for key, count in result.at_risk.stack().items()]
            others = {"groups": _medians(result)}
            others["at_risk"] = pd.DataFrame(at_risk, columns=["group", "time", "at_risk"])
            return {name: _rows(table) for name, table in ({MAIN: main} | others).items()}
        case RegressionFit() if result.sites is not None:
            by_site = {"sites": _rows(result.sites)}
            by_site["heterogeneity"] = _rows(result.heterogeneity, "term")
            return {MAIN: _rows(main, "term")} | by_site
    return {MAIN: _rows(main, "term")}


def _medians(curves: SurvivalCurves) -> pd.DataFrame:
    rows = [
        (label, curve.nobs, curve.nevents, curve.median, *curve.median_conf_int())
        for label, curve in curves.groups.items()
    ]
    return pd.DataFrame(rows, columns=["group", "n", "events", "median", "lower", "upper"])


def _rows(table: pd.DataFrame, index: str | None = None) -> Rows:
    """`index` heads a first column, of the table's own index."""
    body = table.itertuples(index=index is not None, name=None)
    return [[*filter(None, [index]), *table.columns], *([*map(_plain, row)] for row in body)]


def _plain(value: Any) -> Any:
    """Of Python's own types, with None for NaN."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value
