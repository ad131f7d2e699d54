"""Newton's method for a convex loss, in an orthonormal basis.

There a step's length is the root of the summed squares of the changes in the rows' linear
predictors. At a minimum the steps vanish. Under separation the loss levels off too, but each step
still moves some row by about 1, and its direction names the coefficients that are infinite.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedweave.stats.regression.basis import Basis, NoFit
from fedweave.types import Array

MOST_CALLS = 100

_TOLERANCE = 1e-10  # of the loss. A step that is expected to gain less is the last.
_NEGLIGIBLE = 1e-14  # gain, which is that of a step of 1e-7 standard errors
_LONG_STEP = 0.1
_SHORT, _ROUNDING = 1e-7, 1e-14  # of `theta`, which is as long as a linear model's outcome
_AS_FLAT = 100  # times the curvature along a step that diverges
_BLOCKED = 1e-3  # of a step that still overflows


class Point(NamedTuple):
    """The negative log-likelihood, less its gradient, and its Hessian."""

    loss: float
    score: Array
    information: Array
    sums: Any = None  # whatever else was totalled with them


class Optimum(NamedTuple):
    """In the basis. `diverging` marks the design's own columns that have no finite estimate."""

    theta: Array
    point: Point
    diverging: Array


def minimise(
    evaluate: Callable[[Array], Point], theta: Array, point: Point, basis: Basis, may_separate: bool
) -> Optimum:
    """From `theta`, where the loss is at `point`."""
    is_close, share = False, 1.0
    if not _is_finite(point):
        raise NoFit(
            "The fit did not converge: the likelihood overflows at its start. "
            "Check the outcome's unit, and that an offset is on the scale of the link."
        )
    for _ in range(MOST_CALLS - 2):
        step = inverse(point.information, basis) @ point.score
        gain, slack = point.score @ step, _TOLERANCE * (abs(point.loss) + 1)
        if is_close or gain < _NEGLIGIBLE:
            break
        trial = evaluate(theta + share * step)
        length, size = np.linalg.norm(step), 0 if may_separate else np.linalg.norm(theta)
        # A short step always descends, though the losses' rounding may hide it.
        is_short = length < max(_LONG_STEP, _SHORT * size)
        if _is_finite(trial) and (is_short or trial.loss <= point.loss + slack):
            is_close = share == 1 and bool(gain < slack or length < _ROUNDING * size)
            theta, point, share = theta + share * step, trial, min(2 * share, 1)
        elif may_separate and share < _BLOCKED and not _is_finite(trial):
            # Separation by a column of numbers can reach a float's limits before it levels off.
            return Optimum(theta, point, np.ones(len(theta), bool))
        else:
            share /= 4
    else:
        raise NoFit(
            f"The fit did not converge in {MOST_CALLS} steps. Look for extreme values, "
            "or try a simpler model."
        )
    if may_separate and np.linalg.norm(step) > _LONG_STEP:
        return Optimum(theta, point, _unbounded(step, point.information, basis))
    return Optimum(theta + step, point, np.zeros(len(theta), bool))


def is_exact(squares: float, theta: Array) -> bool:
    """Whether residuals with this sum of squares are only the predictor's rounding."""
    return bool(squares <= _ROUNDING**2 * (theta @ theta))


def inverse(information: Array, basis: Basis) -> Array:
    """Among the active columns. Where rounding has left no curvature, it is huge."""
    among, whole = np.ix_(basis.active, basis.active), np.zeros_like(information)
    values, vectors = np.linalg.eigh(information[among])
    whole[among] = vectors / np.maximum(values, max(1e-16 * values[-1], 1e-150)) @ vectors.T
    return whole


def _unbounded(step: Array, information: Array, basis: Basis) -> Array:
    """The columns of that step, and of any direction as flat, such as a slope with no events."""
    values, vectors = np.linalg.eigh(information)
    flat = vectors[:, values < _AS_FLAT * (step @ information @ step) / (step @ step)]
    free = np.linalg.norm(basis.matrix @ flat, axis=1)
    return basis.involved(basis.matrix @ step) | basis.involved(free)


def _is_finite(point: Point) -> bool:
    return all(np.isfinite(part).all() for part in point[:3])
