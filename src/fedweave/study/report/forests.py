"""Forest plots of a regression: all its terms, and then each term at each site.

Positions are on the coefficients' own scale, which for a ratio is its logarithm. So a ratio too
large for a float still has a place, and the line of no effect is always at zero.
"""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from fedweave.experiment.report.markup import Html, counted, joined, named, note, table, tag
from fedweave.stats.regression.design import INTERCEPT
from fedweave.stats.regression.fit import RegressionFit
from fedweave.stats.results import critical_value, figure, p_value
from fedweave.study.report.axes import Axis, tick

MOST_PLOTS = 20  # of single terms, for one regression
MOST_NAMED = 30  # sites in a plot. More are drawn as thin lines, in order of their estimates.

_LARGEST_LOG = 700.0  # whose exponential is a float


class Effect(NamedTuple):
    name: str
    estimate: float
    lower: float
    upper: float

    def is_finite(self, ratio: str | None) -> bool:
        """Under separation, a ratio's interval is from zero to infinity."""
        return all(abs(x) < (_LARGEST_LOG if ratio else 1e300) for x in self[1:])


def figures(fit: RegressionFit, why_no_sites: str | None) -> Iterator[Html]:
    found = fit.to_frame()[["estimate", "lower", "upper"]]
    effects = [Effect(*row) for row in found.itertuples(name=None)]
    if terms := [each for each in effects if each.name != INTERCEPT]:
        plot = _Forest(terms, fit.ratio)
        rows = [plot.row(each, plot.square(each, 8)) for each in terms]
        yield plot.figure(f"{plot.measure}s, with 95% intervals", "term", rows)
    if fit.sites is None:
        yield note(f"The sites' own estimates are not shown, since {why_no_sites}.")
    else:
        # Alone, the intercept is the estimate of interest. Its exponential is no ratio.
        yield from _by_site(fit, terms or effects, fit.ratio if terms else None)


def _by_site(fit: RegressionFit, terms: list[Effect], ratio: str | None) -> Iterator[Html]:
    sites: pd.DataFrame = fit.sites
    tests: pd.DataFrame = fit.heterogeneity
    margin = critical_value(0.05) * sites.std_err
    sites = sites.assign(lower=sites.estimate - margin, upper=sites.estimate + margin)
    by_term, known = sites.groupby("term"), sites.groupby("term").estimate.count()
    yield tag("h3", "Each site alone")
    rows = ([named(t.name), str(known[t.name]), *_cochran(tests.loc[t.name])] for t in terms)
    yield table(["term", "sites", "Cochran's Q", "p", "I²"], rows, "results")
    yield note(
        "The same formula is fitted to each site's own rows, with normal intervals. A site has no "
        "estimate if its rows give no finite one, as when it lacks a level or has too few events. "
        "A larger square is a more precise estimate. The diamond is the fit to the pooled rows, "
        "and not an average of the sites' estimates."
    )
    drawn = [each for each in terms if known[each.name]]
    for term in drawn[:MOST_PLOTS]:
        own = by_term.get_group(term.name)[["site", "estimate", "lower", "upper"]]
        effects = [Effect(*row) for row in own.itertuples(index=False, name=None)]
        yield _one_term(term, effects, ratio, tests.loc[term.name])
    if drawn[MOST_PLOTS:]:
        yield note(f"Only the first {MOST_PLOTS} terms are drawn. The table of sites has them all.")


def _cochran(test: pd.Series) -> list[str]:
    share = "NA" if math.isnan(test.i_squared) else f"{test.i_squared:.0%}"
    return [figure(test.q, 3), p_value(test.pvalue), share]


def _one_term(term: Effect, sites: list[Effect], ratio: str | None, test: pd.Series) -> Html:
    plot, sites = _Forest([*sites, term], ratio), sorted(sites, key=_natural)
    finite = [each for each in sites if each.is_finite(ratio)]
    if len(finite) > MOST_NAMED:
        rows = [plot.crowd(sorted(finite, key=lambda each: each.estimate))]
    else:
        narrowest = min((each.upper - each.lower for each in finite), default=0)
        # A square's area is its weight, down to the least that can be seen.
        sides = (max(11 * narrowest / (each.upper - each.lower or math.inf), 4) for each in finite)
        rows = [plot.row(s, plot.square(s, side)) for s, side in zip(finite, sides, strict=True)]
    rows.append(plot.row(term._replace(name="All sites, pooled"), plot.diamond(term), "pooled"))
    q, p, share = _cochran(test)
    said = "Heterogeneity cannot be tested with one site's estimate."
    if test.df >= 1:
        freedom = f"{counted(int(test.df), 'degree')} of freedom"
        said = f"Heterogeneity: Q = {q} on {freedom}, p {'= ' * (p[0] != '<')}{p}, I² = {share}."
    caption, notes = joined([named(term.name), ", by site"]), [said]
    if absent := [named(each.name) for each in sites if not each.is_finite(ratio)]:
        lead = f"No finite estimate at {counted(len(absent), 'site')}: "
        notes.append(joined([lead, Html(", ".join(absent)), "."]))
    return plot.figure(caption, "site", rows, *notes)


def _natural(site: Effect) -> str:
    """So that site 2 comes before site 10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), site.name)


class _Forest:
    """The rows of one plot, on an axis that suits `effects`."""

    def __init__(self, effects: Sequence[Effect], ratio: str | None) -> None:
        self._ratio, self.measure = ratio, (ratio or "coefficient").capitalize()
        self._axis = _axis([each for each in effects if each.is_finite(ratio)], ratio)

    def figure(self, caption: object, what: str, rows: Sequence[Html], *said: str) -> Html:
        head = what, None, f"{self.measure.lower()} (95% interval)"
        top = tag("tr", *(tag("th", cell, scope="col") for cell in head))
        scale = tag("p", self.measure + " (log scale)" * bool(self._ratio), class_="title")
        ticks = self._axis.labels(self._axis.apart(self._ticks()), "ticks")
        foot = tag("tr", tag("td"), tag("td", ticks, scale), tag("td"))
        whole = tag("table", tag("thead", top), tag("tbody", *rows), tag("tfoot", foot))
        return tag("figure", tag("figcaption", caption), whole, *map(note, said), class_="forest")

    def row(self, effect: Effect, marks: Html, kind: str = "") -> Html:
        is_finite = effect.is_finite(self._ratio)
        drawn = self._drawing(marks if is_finite else None)
        text = self._text(effect) if is_finite else note("no finite estimate")
        name = tag("th", named(effect.name), scope="row")
        return tag("tr", name, drawn, tag("td", text), class_=kind)

    def square(self, effect: Effect, side: float) -> Html:
        place = {"x": self._axis.at(effect.estimate), "y": "50%"}
        size = {"width": f"{side:.1f}", "height": f"{side:.1f}"}
        square = tag(
            "rect", **place, **size, transform=f"translate({-side / 2:.1f} {-side / 2:.1f})"
        )
        return joined([self._line(effect, "50%"), square, *self._arrows(effect)])

    def diamond(self, effect: Effect) -> Html:
        middle, left, right = (f"{self._axis.share(x):.4f}" for x in effect[1:])
        shape = tag("polygon", points=f"{left},.5 {middle},.25 {right},.5 {middle},.75")
        stretched = tag("svg", shape, viewBox="0 0 1 1", preserveAspectRatio="none")
        return joined([stretched, *self._arrows(effect)])

    def crowd(self, effects: Sequence[Effect]) -> Html:
        marks = []
        for k, each in enumerate(effects):
            y = f"{(k + 1) / (len(effects) + 1):.2%}"
            dot = tag("circle", cx=self._axis.at(each.estimate), cy=y, r=1.6)
            name = tag("title", each.name, ": ", self._text(each))
            marks.append(tag("g", name, self._line(each, y), dot))
        name = tag("th", f"{counted(len(effects), 'site')}, in order of estimate", scope="row")
        height = f"height:{2.5 * len(effects):.0f}px"
        return tag(
            "tr", name, self._drawing(joined(marks)), tag("td"), class_="crowd", style=height
        )

    def _drawing(self, marks: Html | None) -> Html:
        zero = self._axis.at(0)
        no_effect = tag("line", x1=zero, x2=zero, y1="0", y2="100%", class_="no-effect")
        return tag("td", tag("svg", no_effect, marks, aria_hidden="true"))

    def _line(self, effect: Effect, y: str) -> Html:
        ends = {"x1": self._axis.at(effect.lower), "x2": self._axis.at(effect.upper)}
        return tag("line", **ends, y1=y, y2=y, class_="interval")

    def _arrows(self, effect: Effect) -> Iterator[Html]:
        """At each end of the axis that the interval runs past."""
        for x, back, gap in [
            ("0", 6, self._axis.low - effect.lower),
            ("100%", -6, effect.upper - self._axis.high),
        ]:
            if gap > 0:
                head = tag("path", d=f"M0 0L{back} -4V4Z", class_="arrow")
                yield tag("svg", head, x=x, y="50%")

    def _text(self, effect: Effect) -> Html:
        """With the fewest digits that tell the estimate from its ends, and them from no effect."""
        values = [math.exp(x) if self._ratio else x for x in (*effect[1:], 0)]
        for digits in 3, 4, 5, 6:
            estimate, lower, upper, none = (figure(x, digits) for x in values)
            if len({estimate, lower, upper}) == 3 and none not in (lower, upper):
                break
        return joined([tag("span", estimate), " ", tag("span", f"({lower} to {upper})")])

    def _ticks(self) -> list[tuple[float, str]]:
        """The more important come first."""
        axis = self._axis
        if not self._ratio:
            return [(x, tick(x)) for x in sorted(axis.round_values(6), key=abs)]
        if axis.high - axis.low < math.log(5):
            ratios = Axis(math.exp(axis.low), math.exp(axis.high)).round_values(6)
            ratios.sort(key=lambda ratio: abs(ratio - 1))
        else:
            decades = Axis(axis.low / math.log(10), axis.high / math.log(10)).round_values(6)
            ratios = [10.0**k for k in sorted(decades, key=abs) if k % 1 == 0 and abs(k) < 308]
            ratios += [2, 0.5, 5, 0.2, 20, 0.05] * (axis.high - axis.low < math.log(500))
        return [(math.log(ratio), tick(ratio, 14)) for ratio in [1, *ratios] if ratio > 0]


def _axis(effects: Sequence[Effect], ratio: str | None) -> Axis:
    """It has zero and every estimate. One very wide interval is cut, lest it flatten the rest."""
    estimates = [0, *(each.estimate for each in effects)]
    low, high = min(estimates), max(estimates)
    typical = statistics.median([each.upper - each.lower for each in effects] or [0])
    reach = max(high - low, 2 * typical)
    low = max(min([low, *(each.lower for each in effects)]), low - reach)
    high = min(max([high, *(each.upper for each in effects)]), high + reach)
    least = 1e-12 if ratio else 1e-300  # below which its ticks would all be one float
    margin = 0.06 * (high - low) if high - low > least else 1
    return Axis(low - margin, high + margin)
