"""Generalised linear models, by Newton's method on the clients' summed scores and Hessians."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from fedweave.analytics.protection import Protection
from fedweave.errors import FedweaveValueError, require_choice
from fedweave.frames.fields import Codes, Matrix
from fedweave.frames.frame import Frame, RowSelection
from fedweave.names import listed, quoted
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import levels_of
from fedweave.stats.pooling.pool import Pool, PooledTable
from fedweave.stats.pooling.queries import Arrays, Query
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.regression import newton
from fedweave.stats.regression.basis import Basis, NoFit, Products, basis_of, predictor
from fedweave.stats.regression.design import design_of, model_terms, outcome_of
from fedweave.stats.regression.families import FAMILIES
from fedweave.stats.regression.fit import (
    Estimate,
    RegressionFit,
    coefficients,
    require_sites_apart,
    site_estimates,
)
from fedweave.stats.results import concluded, degrees, figure
from fedweave.types import Array


@analysis
def glm(
    data: Any,
    formula: str,
    family: str = "gaussian",
    *,
    offset: str | None = None,
    cov_type: str = "nonrobust",
    each_site: bool = False,
    where: str | None = None,
    protection: Protection | None = None,
) -> "GlmFit":
    """Fits a linear, logistic, Poisson or gamma regression to the clients' pooled rows.

    Tests and intervals are from Student's t for `gaussian` and `gamma`, whose scale is Pearson's
    estimate. Otherwise, and with robust standard errors, they are from the normal distribution.

    Args:
        data: A `ClientData`, or the data of real sites.
        formula: The outcome and the terms, as in `"died ~ age * sex + C(ecog)"`. A `binomial`
            outcome is 0 or 1, or a category of two labels, of which the second is the event.
        family: `"gaussian"`, `"binomial"`, `"poisson"`, or `"gamma"`, which has the log link.
        offset: A column or an expression to add to the linear predictor, such as `"log(days)"`.
        cov_type: `"nonrobust"`, or `"HC0"` or `"HC1"` for sandwich standard errors.
        each_site: Whether also to fit each site alone, for `sites` and `heterogeneity`.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The fit. Separation and very rare levels give warnings.

    Raises:
        FedweaveError: If columns are collinear, or the fit does not converge.

    Examples:
        >>> rows = {"smoker": [0] * 8 + [1] * 8, "ill": [0, 0, 0, 1] * 2 + [0, 1, 1, 1] * 2}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "b"] * 8)
        >>> fit = fw.stats.glm(data, formula="ill ~ smoker", family="binomial")
        >>> print(fit.to_frame().loc["smoker", "ratio"].round(6))
        9.0
    """
    kind = FAMILIES[require_choice("family", family, FAMILIES)]
    require_choice("cov_type", cov_type, ["nonrobust", "HC0", "HC1"])
    require_sites_apart(pool := Pool(data, protection), each_site)
    variables = Variables(pool, where)
    offset = None if offset is None else variables.number("offset", offset)
    terms = model_terms(variables, formula, [offset])
    y = outcome_of(terms, variables, may_be_category=family == "binomial")
    selection, faults = variables.selection(y, offset, *terms.variables), {}
    if kind.invalid and not variables.is_category(y):
        condition, rule = kind.invalid
        faults[f"({y}) {condition}"] = f"The {family} outcome {quoted(y)} must be {rule}."
    counts = census(pool, selection, faults=faults)

    title, outcome = f"{kind.title}: {formula}", Matrix.of(y, offset or "0")
    if variables.is_category(y):
        labels = _two_labels(pool, selection, y)
        title += f", for the odds of {quoted(labels[1])}"
        outcome = Matrix((Codes(y, labels), offset or "0"), (((0, 1),), ((1, None),)))
    design = design_of(pool, variables, terms, selection)
    frame = Frame(selection, {"x": design.matrix, "y": outcome})
    calls = newton.MOST_CALLS * (1 + each_site * len(pool.clients))
    query = GlmSums(len(design.names), family, cov_type != "nonrobust")
    pooled = pool.open(frame, Products(query.width), query, calls=calls)
    fitted = functools.partial(fit_glm, query, cov_type)

    (basis := basis_of(pooled, design)).require_full_rank(design.names)
    estimate, fields = fitted(pooled, basis)
    fields |= coefficients(pool, design.names, estimate)
    if each_site:
        fields["sites"] = site_estimates(pooled, design, design.names, fitted)
    return concluded(GlmFit, pool, counts, title, ratio=kind.ratio, cov_type=cov_type, **fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlmFit(RegressionFit):
    """A `RegressionFit` of a generalised linear model.

    Attributes:
        deviance: The residual deviance.
        pearson_chi2: The sum of the squared Pearson residuals.
        df_resid: The number of rows, less that of the coefficients.
        scale: The dispersion, which is 1 for `binomial` and `poisson`.
        cov_type: The kind of standard errors.
    """

    deviance: float
    pearson_chi2: float
    df_resid: int
    scale: float
    cov_type: str

    @property
    def aic(self) -> float:
        """Akaike's criterion. As in statsmodels, the scale is not counted as a parameter."""
        return 2 * len(self.params) - 2 * self.llf

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        yield from super()._shown()
        robust = f" Standard errors are robust ({self.cov_type})." * (self.cov_type != "nonrobust")
        df = degrees(self.df_resid)
        yield f"Deviance {figure(self.deviance)} on {df}, AIC {figure(self.aic)}.{robust}"


class GlmSums(Query, frozen=True):
    """Of a frame's design `x`, and its `y`, which has the outcome and the offset."""

    width: int
    family: str = "gaussian"
    is_robust: bool = False

    @property
    def given(self) -> dict[str, str]:
        return predictor(self.width) | {"is_first": "bool"}

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        """The first step is from the family's own start, and not from `theta`."""
        family, x = FAMILIES[self.family], batch["x"] @ given["basis"]
        y, linear = batch["y"][:, 0], batch["y"][:, 1] + x @ given["theta"]
        fit = family.at(y, eta := jnp.where(given["is_first"], family.start(y), linear))
        pearson = jnp.where(fit.score == 0, 0, fit.score**2 / fit.weight)
        meat = {"meat": x.T @ (x * fit.score[:, None] ** 2)} if self.is_robust else {}
        return meat | {
            "totals": jnp.stack([fit.loss, jnp.ones_like(y), pearson, family.constant(y)]).sum(1),
            "score": (fit.score + fit.curvature * (eta - linear)) @ x,
            "information": x.T @ (x * fit.curvature[:, None]),
        }


def fit_glm(
    query: GlmSums, cov_type: str, pooled: PooledTable, basis: Basis
) -> tuple[Estimate, dict[str, Any]]:
    """With the other fields of a `GlmFit`."""
    kind, width = FAMILIES[query.family], query.width

    def evaluate(theta: Array, is_first: bool = False) -> newton.Point:
        sums = pooled.total(query, basis=basis.matrix, theta=theta, is_first=is_first)
        return newton.Point(sums["totals"][0], sums["score"], sums["information"], sums)

    first = evaluate(np.zeros(width), is_first=True)
    start = newton.inverse(first.information, basis) @ first.score
    optimum = newton.minimise(evaluate, start, evaluate(start), basis, not kind.has_scale)
    theta, point, diverging = optimum

    loss, count, pearson, constant = point.sums["totals"].tolist()
    rows, deviance = round(count), 2 * loss
    if (df := rows - int(basis.active.sum())) < 1 and (kind.has_scale or cov_type != "nonrobust"):
        raise NoFit(f"The model has a coefficient for each of its {rows} rows, and so no error.")
    scale = pearson / df if kind.has_scale else 1.0
    # Where there is a scale, the expected information is the identity in this basis.
    bread = np.eye(width) if kind.has_scale else newton.inverse(point.information, basis)
    if cov_type == "nonrobust":
        covariance = scale * bread
    else:
        covariance = bread @ point.sums["meat"] @ bread * (rows / df if cov_type == "HC1" else 1)
    if kind.has_scale and newton.is_exact(pearson, theta):
        covariance = np.full_like(covariance, np.nan)
    fields = {"deviance": deviance, "pearson_chi2": pearson, "df_resid": df, "scale": scale}
    fields["llf"] = kind.likelihood(deviance, rows, scale) + constant
    fields["_df"] = df if kind.has_scale and cov_type == "nonrobust" else np.inf
    estimate = Estimate.of(basis, theta, covariance, diverging)
    # Separated rows have no residual, so a sandwich would give their coefficients tight intervals.
    own = np.flatnonzero(diverging)
    estimate.covariance[own, own] = Estimate.of(basis, theta, bread).covariance[own, own]
    return estimate, fields


def _two_labels(pool: Pool, selection: RowSelection, outcome: str) -> tuple[str, ...]:
    if len(labels := (*levels_of(pool, selection, [outcome])[outcome],)) != 2:
        raise FedweaveValueError(
            f"The binomial outcome {quoted(outcome)} must have two labels, found {listed(labels)}. "
            f"Give a condition, as in I({outcome} == {labels[-1]!r})."
        )
    return labels
