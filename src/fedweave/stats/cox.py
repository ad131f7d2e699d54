"""Cox's proportional hazards model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedweave.analytics.protection import Protection
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_choice
from fedweave.frames.frame import Frame
from fedweave.names import listed, quoted
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import event_times
from fedweave.stats.pooling.pool import Pool, PooledTable
from fedweave.stats.pooling.risk_sets import Observation
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.regression import newton
from fedweave.stats.regression.basis import Basis, NoFit, Products, basis_of
from fedweave.stats.regression.design import Design, design_of, model_terms
from fedweave.stats.regression.fit import (
    Estimate,
    RegressionFit,
    coefficients,
    require_sites_apart,
    site_estimates,
)
from fedweave.stats.regression.formulas import FormulaTerms
from fedweave.stats.regression.partial_likelihood import PartialLikelihood
from fedweave.stats.results import concluded, degrees, figure, p_value


@analysis
def cox(
    data: Any,
    formula: str,
    duration: str,
    event: str,
    *,
    entry: str | None = None,
    ties: str = "efron",
    by_site: bool = False,
    each_site: bool = False,
    where: str | None = None,
    protection: Protection | None = None,
) -> "CoxFit":
    """Fits Cox's proportional hazards model to the clients' pooled rows.

    Unless `by_site`, the coordinator learns every event's time, and the sum of the covariates of
    the events at each. Where one event is alone at its time, **those are one row's covariates**,
    even under secure sums.

    Args:
        data: A `ClientData`, or the data of real sites.
        formula: The terms, with no outcome, as in `"age + sex"`.
        duration: The column or expression with the time of each row's event or censoring.
        event: The column or condition that is 1 for an event, and 0 for censoring.
        entry: The time after which each row is at risk, for late entry or repeated events.
        ties: `"efron"` or `"breslow"`.
        by_site: Whether to stratify by client, so that each has a baseline hazard of its own.
        each_site: Whether also to fit each site alone, for `sites` and `heterogeneity`.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The fit. A group with no events and a very rare level give warnings.

    Raises:
        FedweaveError: If there are no events, columns are collinear, or the fit does not converge.

    Examples:
        >>> rows = {"days": [1, 2, 3, 4], "died": [1, 1, 1, 0], "smoker": [1, 0, 1, 0]}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "a", "b", "b"])
        >>> fit = fw.stats.cox(data, formula="smoker", duration="days", event="died")
        >>> print(fit.params["smoker"].round(4), fit.nevents)
        0.9406 3
    """
    is_efron = require_choice("ties", ties, ["efron", "breslow"]) == "efron"
    if not isinstance(by_site, bool):
        raise FedweaveTypeError(f"by_site must be True or False, got {by_site!r}.")
    require_sites_apart(pool := Pool(data, protection), each_site)
    variables = Variables(pool, where)
    observed = Observation.of(variables, duration, event, entry)
    terms = _with_intercept(model_terms(variables, formula, observed))
    selection = variables.selection(*observed, *terms.variables)
    counts = census(pool, selection, faults=observed.faults, counted=[observed.event])
    if not (events := int(counts.holding[0])):
        raise FedweaveValueError(f"There are no events: {quoted(event)} is 0 in every row.")

    design = design_of(pool, variables, terms, selection)
    times = None if by_site else event_times(pool, selection, observed.duration, observed.event)
    frame = Frame(selection, {"x": design.matrix, "follow_up": observed.on(times)})
    width, names = len(design.names), design.names[1:]
    likelihood = PartialLikelihood(
        width, len(times) if times else None, is_efron, entry is not None
    )
    calls = newton.MOST_CALLS * (1 + each_site * len(pool.clients))
    pooled = pool.open(frame, Products(width), *likelihood.queries, calls=calls)
    fitted = functools.partial(_fit, likelihood, design)

    (basis := basis_of(pooled, design)).require_full_rank(design.names)
    estimate, fields = fitted(pooled, basis)
    fields |= coefficients(pool, names, estimate)
    if each_site:
        fields["sites"] = site_estimates(pooled, design, names, fitted)
    title = f"Cox regression{', stratified by site' * by_site}: {formula}"
    return concluded(CoxFit, pool, counts, title, ratio="hazard ratio", nevents=events, **fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CoxFit(RegressionFit):
    """A `RegressionFit` of Cox's model.

    Attributes:
        nevents: The number of events.
        llnull: The partial log-likelihood with every coefficient at zero.
    """

    nevents: int
    llnull: float

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        yield from super()._shown()
        statistic, df = max(2 * (self.llf - self.llnull), 0), len(self.params)
        yield (
            f"{self.nevents:,} events. Likelihood ratio {figure(statistic)} on {degrees(df)}, "
            f"p {p_value(scipy.special.chdtrc(df, statistic))}."
        )


def _with_intercept(terms: FormulaTerms) -> FormulaTerms:
    """It is never estimated, but categories are coded and columns are centred as if it were."""
    if terms.outcome or not terms.variables:
        raise FedweaveValueError(
            "A Cox model's formula has terms and no outcome, as in 'age + sex'. "
            "Give the outcome as `duration` and `event`."
        )
    return FormulaTerms(None, terms.variables, [(), *filter(None, terms.terms)])


def _fit(
    likelihood: PartialLikelihood, design: Design, pooled: PooledTable, basis: Basis
) -> tuple[Estimate, dict[str, Any]]:
    basis = basis.without_first()
    evaluate = functools.partial(likelihood.at, pooled, basis.matrix)
    null = evaluate(zero := np.zeros(len(basis.active)))
    values, vectors = np.linalg.eigh(null.information + np.diag(~basis.active))
    # In this basis, the curvature is about the events' share of the rows.
    if values[0] < 1e-12 or not basis.active.any():
        flat = np.array(design.names, object)[1:][basis.involved(basis.matrix @ vectors[:, 0])[1:]]
        raise NoFit(
            f"The columns are collinear within the risk sets: {listed(flat)} does not vary "
            "among the rows at risk, as a property of a site does not under by_site."
        )
    theta, point, diverging = newton.minimise(evaluate, zero, null, basis, may_separate=True)
    estimate = Estimate.of(basis, theta, newton.inverse(point.information, basis), diverging)
    return estimate, {"llf": -float(point.loss), "llnull": -float(null.loss)}
