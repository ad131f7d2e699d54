"""Kaplan-Meier curves with their confidence bands, and the numbers at risk beneath them."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedweave.experiment.report.markup import Html, named, note, tag
from fedweave.stats.kaplan_meier import SurvivalCurves
from fedweave.stats.survival_curve import SurvivalCurve
from fedweave.study.report.axes import Axis, tick
from fedweave.types import Array

MOST_CURVES, MOST_PLOTS = 6, 10  # in one plot, each with a class in study.css; for one analysis

_GRID = 1000  # units along each side of a plot


def figures(curves: SurvivalCurves, duration: str, has_entry: bool) -> Iterator[Html]:
    labels, at_risk = [*curves.groups], curves.at_risk
    times = np.concatenate([[0], at_risk.columns, *(c.times for c in curves.groups.values())])
    axis = Axis(times.min(), times.max() if np.ptp(times) else 1)
    # A time needs room for the widest of its label and its counts.
    widest = ((t, max(tick(t), f"{at_risk[t].max():,}", key=len)) for t in at_risk.columns)
    marks = [time for time, _ in axis.apart(widest)]
    drawn = labels[: MOST_CURVES * MOST_PLOTS]
    for part in np.array_split(range(len(drawn)), -(-len(drawn) // MOST_CURVES)):
        yield _figure(curves, [drawn[k] for k in part], axis, marks, duration)
    yield note(
        "Bands are pointwise 95% intervals, on the log-log scale. The sites do not send times of "
        "censoring, so a curve ends at its last event, or at the last listed time with anyone "
        "at risk. A median of NA was not reached."
    )
    if has_entry:
        yield note("A row is at risk only after its time of entry, and not at that time.")
    if len(drawn) < len(labels):
        yield note(f"Only the first {len(drawn)} groups are drawn. The tables have them all.")


def _figure(
    curves: SurvivalCurves, labels: Sequence[str], axis: Axis, marks: list[float], duration: str
) -> Html:
    bands, lines, counts = [], [], []
    for k, label in enumerate(labels):
        at_risk = curves.at_risk.loc[label]
        band, line = _outlines(curves.groups[label], at_risk, axis)
        bands.append(tag("path", d=band, class_=f"band group{k}"))
        lines.append(tag("path", d=line, class_=f"curve group{k}"))
        key = tag("svg", tag("path", d="M0 5H26", class_=f"curve group{k}"), class_="key")
        numbers = axis.labels([(time, f"{at_risk[time]:,}") for time in marks], "counts")
        counts.append(tag("div", tag("p", key, named(label)), numbers, class_="at-risk"))
    shares = 0, 0.25, 0.5, 0.75, 1
    grid = tag("path", d="".join(f"M0 {_GRID * y:g}H{_GRID}" for y in shares[:-1]), class_="grid")
    box = {"viewBox": f"0 0 {_GRID} {_GRID}", "preserveAspectRatio": "none", "role": "img"}
    drawing = tag("svg", grid, *bands, *lines, **box, aria_label="Survival curves")
    heights = (tag("span", f"{y:.0%}", style=f"bottom:{y:.0%}") for y in shares)
    return tag(
        "figure",
        tag("figcaption", "Probability of being free of the event"),
        tag("div", drawing, *heights, class_="plot"),
        axis.labels([(time, tick(time)) for time in marks], "ticks"),
        tag("p", named(duration), class_="title"),
        tag("p", "Number at risk", class_="heading"),
        *counts,
        class_="survival",
    )


def _outlines(curve: SurvivalCurve, at_risk: pd.Series, axis: Axis) -> tuple[str, str]:
    """The paths of the band and of the curve."""
    end = max([axis.low, *curve.times[-1:], *at_risk.index[at_risk > 0]])
    x = np.rint(_GRID * axis.share(curve.times))
    is_last = np.diff(x, append=np.inf) > 0  # of the steps that fall too close to be told apart
    x, times = np.concatenate([[0], x[is_last], [_GRID * axis.share(end)]]), curve.times[is_last]
    # Once a curve reaches zero it has no interval.
    lower, upper = (_steps(x, np.nan_to_num(ends)) for ends in curve.conf_int(times))
    return f"M{'L'.join(upper + lower[::-1])}Z", "M" + "L".join(_steps(x, curve.survival(times)))


def _steps(x: Array, heights: Array) -> list[str]:
    """The corners of a step function that starts at 1, and changes at each inner `x`."""
    y = _GRID * (1 - np.append(1, heights))
    return [f"{a:.0f} {b:.1f}" for a, b in zip(np.repeat(x, 2)[1:-1], np.repeat(y, 2), strict=True)]
