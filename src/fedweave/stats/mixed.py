"""A linear model with a random intercept for each client, by restricted maximum likelihood.

With `ratio` the clients' variance over the residual one, a client's `n` rows have the covariance
`I + ratio * J`, whose inverse is `I - J * ratio / (1 + n * ratio)`. So given `ratio`, each client's
part of the likelihood follows from its own sums, and the server searches for that one number.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy

from fedweave.analytics.protection import Protection
from fedweave.frames.fields import Matrix
from fedweave.frames.frame import Frame
from fedweave.stats.glm import GlmSums, fit_glm
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.pool import Pool, PooledTable
from fedweave.stats.pooling.queries import Arrays, Query
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.regression import newton
from fedweave.stats.regression.basis import Basis, NoFit, Products, basis_of, predictor
from fedweave.stats.regression.design import design_of, model_terms, outcome_of
from fedweave.stats.regression.fit import (
    Estimate,
    RegressionFit,
    coefficients,
    require_sites_apart,
    site_estimates,
)
from fedweave.stats.results import concluded, figure
from fedweave.types import Array

_RATIOS = 0.0, *(10.0 ** np.arange(-3, 9))  # among which the best is first bracketed


@analysis
def mixed(
    data: Any,
    formula: str,
    *,
    each_site: bool = False,
    where: str | None = None,
    protection: Protection | None = None,
) -> "MixedFit":
    """Fits a linear mixed model with a random intercept for each client, by REML.

    Tests and intervals are from the normal distribution, so with few clients they are too narrow
    for a term that varies only between clients.

    Args:
        data: A `ClientData`, or the data of real sites.
        formula: The outcome and the fixed effects, as in `"score ~ ses + sex"`.
        each_site: Whether also to fit a linear regression at each site alone.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The fit. It warns if the clients' variance is estimated as zero.

    Raises:
        FedweaveError: If columns are collinear, or the two variances cannot be told apart.

    Examples:
        >>> scores = {"score": [1.0, 3.0, 5.0, 7.0, 9.0, 11.0]}
        >>> data = fw.data.ClientData.from_arrays(scores, clients=["a", "a", "b", "b", "c", "c"])
        >>> fit = fw.stats.mixed(data, formula="score ~ 1")
        >>> print(round(fit.site_variance, 6), round(fit.scale, 6))
        15.0 2.0
    """
    require_sites_apart(pool := Pool(data, protection), each_site)
    variables = Variables(pool, where)
    y = outcome_of(terms := model_terms(variables, formula), variables)
    counts = census(pool, selection := variables.selection(y, *terms.variables))
    design = design_of(pool, variables, terms, selection)
    frame, width = Frame(selection, {"x": design.matrix, "y": Matrix.of(y, "0")}), len(design.names)
    queries = [Products(width), ClientMeans(width), *[GlmSums(width)] * each_site]
    calls = newton.MOST_CALLS * (2 + each_site * len(pool.clients))
    pooled = pool.open(frame, *queries, calls=calls)

    (basis := basis_of(pooled, design)).require_full_rank(design.names)
    best = _best(pooled, basis)
    if not best.ratio:
        pool.warnings.append("The sites' variance is estimated as 0, as in a plain regression.")
    estimate = Estimate.of(basis, best.theta, best.scale * best.inverse)
    fields = coefficients(pool, design.names, estimate)
    fields["llf"] = float(np.log(basis.matrix.diagonal()).sum()) - best.criterion / 2
    fields |= {"site_variance": best.ratio * best.scale, "scale": best.scale, "nsites": best.sites}
    if each_site:
        alone = functools.partial(fit_glm, GlmSums(width), "nonrobust")
        fields["sites"] = site_estimates(pooled, design, design.names, alone)
    return concluded(MixedFit, pool, counts, f"Linear mixed model: {formula}", **fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixedFit(RegressionFit):
    """A `RegressionFit` of a mixed model.

    Attributes:
        site_variance: The variance of the clients' intercepts.
        scale: The residual variance.
        nsites: The number of clients with a row that was used.
    """

    site_variance: float
    scale: float
    nsites: int

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        yield from super()._shown()
        share = self.site_variance / (self.site_variance + self.scale)
        yield (
            f"Variance {figure(self.site_variance)} between {self.nsites:,} sites, and "
            f"{figure(self.scale)} within them. Intraclass correlation {share:.3f}."
        )


class ClientMeans(Query, frozen=True):
    """Of the design and the residuals at `theta`. A slope is in `ratio`, negated for products."""

    width: int

    @property
    def given(self) -> dict[str, str]:
        return predictor(self.width) | {"ratio": "float64"}

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        x = batch["x"] @ given["basis"]
        z = jnp.hstack([x, batch["y"][:, :1] - x @ given["theta"][:, None]])
        return {"rows": jnp.ones_like(z[:, 0]).sum(), "sums": z.sum(0), "products": z.T @ z}

    def finish(self, own: Arrays, given: Arrays) -> Arrays:
        rows, ratio, outer = own["rows"], given["ratio"], jnp.outer(own["sums"], own["sums"])
        spread = 1 + rows * ratio
        return {
            "rows": rows,
            "sites": jnp.minimum(rows, 1),
            "log_spread": jnp.log(spread),
            "log_slope": rows / spread,
            "products": own["products"] - outer * ratio / spread,
            "slopes": outer / spread**2,
        }


class _Profile(NamedTuple):
    """The best fit at one `ratio`. `criterion` is -2 times its likelihood, with this `slope`."""

    ratio: float
    theta: Array
    inverse: Array
    scale: float
    criterion: float
    slope: float
    sites: int


def _best(pooled: PooledTable, basis: Basis) -> _Profile:
    query = ClientMeans(width := len(basis.active))
    plain = pooled.total(query, basis=basis.matrix, theta=np.zeros(width), ratio=0.0)
    start, sites, df = plain["products"][:-1, -1], int(plain["sites"]), plain["rows"] - width
    unexplained = 1 - np.trace(plain["slopes"][:-1, :-1]) / plain["rows"]
    if not (1 < sites < plain["rows"] and df > 1 and unexplained > 1e-9):
        raise NoFit(
            "The variance between sites cannot be told from the rest. It needs at least two sites "
            "with rows, some with several, and terms that do not determine each row's site."
        )

    @functools.cache
    def at(ratio: float) -> _Profile:
        found = pooled.total(query, basis=basis.matrix, theta=start, ratio=ratio)
        products, slopes = found["products"], found["slopes"]
        inverse = np.linalg.inv(products[:-1, :-1])
        weights = np.append(-inverse @ products[:-1, -1], 1)
        if newton.is_exact(df * (scale := float(weights @ products @ weights / df)), start):
            raise NoFit("The fit did not converge: the outcome has no residual variance.")
        determinants = found["log_spread"] - np.linalg.slogdet(inverse)[1]
        criterion = determinants + df * (math.log(2 * math.pi * scale) + 1)
        explained = np.vdot(inverse, slopes[:-1, :-1]) + weights @ slopes @ weights / scale
        slope = found["log_slope"] - explained
        return _Profile(ratio, start - weights[:-1], inverse, scale, criterion, slope, sites)

    # With unequal clients the criterion can have several minima, one of which may be at zero.
    minima = [0.0] * bool(at(0.0).slope >= 0)
    for low, high in itertools.pairwise(_RATIOS):
        if at(low).slope < 0 <= at(high).slope:
            minima.append(scipy.optimize.brentq(lambda r: at(r).slope, low, high, rtol=1e-9))
    if not minima:
        raise NoFit("The fit did not converge: the outcome hardly varies within the sites.")
    return min(map(at, minima), key=lambda profile: profile.criterion)
