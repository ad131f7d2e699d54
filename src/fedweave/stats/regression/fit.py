"""A fitted regression: its coefficients, and each site's own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.names import listed
from fedweave.stats.pooling.pool import Pool, PooledTable
from fedweave.stats.regression.basis import Basis, NoFit, basis_of
from fedweave.stats.regression.design import INTERCEPT, Design
from fedweave.stats.results import (
    StatsResult,
    critical_value,
    figure,
    interval,
    p_value,
    two_sided,
)
from fedweave.types import Array

MOST_SITES = 200  # that are also fitted alone


class Estimate(NamedTuple):
    """Of the design's own columns. The `unsure` ones have no finite, or no single, estimate."""

    params: Array
    covariance: Array
    unsure: Array

    @staticmethod
    def of(basis: Basis, theta: Array, covariance: Array, diverging: Any = False) -> "Estimate":
        aliased = [*map(basis.involved, basis.dependencies.values())]
        unsure = np.any([np.broadcast_to(diverging, theta.shape), *aliased], axis=0)
        return Estimate(basis.matrix @ theta, basis.matrix @ covariance @ basis.matrix.T, unsure)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionFit(StatsResult):
    """A fitted regression, with statsmodels' names. Each series is indexed by the terms' names.

    Attributes:
        params: The coefficients.
        llf: The log-likelihood: partial for `cox`, and restricted for `mixed`.
        ratio: What the exponential of a coefficient is, such as `"odds ratio"`, or None.
        sites: With `each_site`, a table of `estimate` and `std_err` for each `term` and `site`.
            They are NaN where a site's own rows give no finite estimate. Otherwise None.
    """

    params: pd.Series
    llf: float
    ratio: str | None = None
    sites: pd.DataFrame | None = None
    _covariance: Array
    _df: float = math.inf  # of the tests and intervals

    @property
    def bse(self) -> pd.Series:
        """The coefficients' standard errors."""
        return pd.Series(np.sqrt(np.abs(self._covariance.diagonal())), self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient divided by its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Of the two-sided Wald test that each coefficient is zero."""
        return two_sided(self.tvalues, self._df)

    @property
    def heterogeneity(self) -> pd.DataFrame | None:
        """With `each_site`, each term's Cochran's `q`, with `df`, `pvalue` and `i_squared`."""
        if self.sites is None:
            return None
        by_term = self.sites.groupby("term", sort=False)
        return pd.DataFrame({term: _cochran(own.dropna()) for term, own in by_term}).T

    def cov_params(self) -> pd.DataFrame:
        """Gives the coefficients' covariance.

        Returns:
            A square data frame, with the terms' names on both sides.
        """
        return pd.DataFrame(self._covariance, self.params.index, self.params.index, copy=True)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Gives Wald confidence intervals of the coefficients.

        Args:
            alpha: One less the intervals' level.

        Returns:
            A data frame with the lower end in column `0`, and the upper end in column `1`.
        """
        margin = critical_value(alpha, self._df) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Gives a row for each term.

        Args:
            alpha: One less the intervals' level.

        Returns:
            The columns `estimate`, `std_err`, `statistic`, `pvalue`, `lower` and `upper`. If there
                is a `ratio`, also `ratio`, `ratio_lower` and `ratio_upper`.
        """
        low, high = self.conf_int(alpha).T.values
        table = pd.DataFrame({"estimate": self.params, "std_err": self.bse})
        table = table.assign(statistic=self.tvalues, pvalue=self.pvalues, lower=low, upper=high)
        if self.ratio:
            with np.errstate(over="ignore"):
                table[["ratio", "ratio_lower", "ratio_upper"]] = np.exp([self.params, low, high]).T
        return table.rename_axis("term")

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        found = self.to_frame()
        table = pd.DataFrame({"estimate": found.estimate, "std. error": found.std_err}).map(figure)
        if self.ratio:
            table[self.ratio] = found.ratio.map(figure)
        ends = (found.ratio_lower, found.ratio_upper) if self.ratio else (found.lower, found.upper)
        table["95% interval"], table["p"] = [*map(interval, *ends)], found.pvalue.map(p_value)
        if self.ratio and INTERCEPT in table.index:  # whose exponential is no ratio
            table.loc[INTERCEPT, [self.ratio, "95% interval"]] = ""
        yield table.rename_axis(None)


def coefficients(pool: Pool, names: list[str], estimate: Estimate) -> dict[str, Any]:
    """A `RegressionFit`'s fields, for the design's last columns, which have these `names`."""
    own = slice(len(estimate.params) - len(names), None)
    if infinite := [name for name, bad in zip(names, estimate.unsure[own], strict=True) if bad]:
        pool.warnings.append(
            f"Separation: the likelihood keeps rising as {listed(infinite)} grow"
            f"{'s' * (len(infinite) == 1)} without bound, as when a group has no events or only "
            "events, or a column has an extreme value. Those estimates, and their intervals and "
            "p-values, mean nothing."
        )
    if np.isnan(estimate.covariance).all():
        pool.warnings.append("The terms fit the outcome exactly, so there are no standard errors.")
    params = pd.Series(estimate.params[own], names)
    return {"params": params, "_covariance": estimate.covariance[own, own]}


def require_sites_apart(pool: Pool, each_site: Any) -> None:
    if not isinstance(each_site, bool):
        raise FedweaveTypeError(f"each_site must be True or False, got {each_site!r}.")
    if each_site and pool.protection.secure:
        raise FedweaveValueError("each_site shows each site's own fit, which secure sums hide.")
    if each_site and len(pool.clients) > MOST_SITES:
        raise FedweaveValueError(f"each_site takes at most {MOST_SITES} sites.")
    pool.singly = each_site and pool.clients.rows is None


def site_estimates(
    pooled: PooledTable,
    design: Design,
    names: list[str],
    fit: Callable[[PooledTable, Basis], tuple[Estimate, Any]],
) -> pd.DataFrame:
    """Of the design's last columns. Each site's rows keep the pooled design, and its references."""
    records = []
    for site in pooled.clients:
        try:
            (params, covariance, unsure), _ = fit(own := pooled.only(site), basis_of(own, design))
            errors = np.sqrt(np.abs(covariance.diagonal()))
            found = np.where(unsure | ~(errors > 0), np.nan, [params, errors])[:, -len(names) :]
        except NoFit:
            found = np.full((2, len(names)), np.nan)
        records += [(k, names[k], site, *pair) for k, pair in enumerate(found.T)]
    ordered = [record[1:] for record in sorted(records)]
    return pd.DataFrame(ordered, columns=["term", "site", "estimate", "std_err"])


def _cochran(sites: pd.DataFrame) -> dict[str, float]:
    if (df := len(sites) - 1) < 1:
        return dict.fromkeys(["q", "df", "pvalue", "i_squared"], math.nan)
    weights = sites.std_err**-2
    q = float(weights @ (sites.estimate - np.average(sites.estimate, weights=weights)) ** 2)
    share = 1 - df / q if q > df else 0.0
    return {"q": q, "df": df, "pvalue": scipy.special.chdtrc(df, q), "i_squared": share}
