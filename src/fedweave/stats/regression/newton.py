"""Newton's method for a convex loss, in an orthonormal basis.

There a step's length is the root of the summed squares of the changes in the rows' linear
predictors. At a minimum the steps vanish. Under separation the loss levels off too, but each step
still moves some row by about 1, and its direction names the coefficients that are infinite.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedweave.stats.regression.basis import Basis, NoFit
from fedweave.types import Array

MOST_CALLS = 100

_TOLERANCE = 1e-10  # of the loss, in what a step is expected to gain
_LONG_STEP = 0.1
_COLLAPSED = 1e-6  # of the first curvature


class Point(NamedTuple):
    """The negative log-likelihood, less its gradient, and its Hessian."""

    loss: float
    score: Array
    information: Array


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
    first = np.abs(point.information).max()
    for _ in range(MOST_CALLS - 2):
        step = inverse(point.information, basis) @ point.score
        if is_close:
            break
        gain, slack = point.score @ step, _TOLERANCE * (abs(point.loss) + 1)
        trial = evaluate(theta + share * step)
        if _is_finite(trial) and trial.loss <= point.loss + slack:
            theta, point, is_close, share = theta + share * step, trial, gain < slack, 1.0
        else:
            share /= 4
    else:
        # Separation by a column of numbers can reach the limits of a float before it levels off.
        curvature = step @ point.information @ step / (step @ step)
        if not (may_separate and curvature < _COLLAPSED * first):
            raise NoFit(
                f"The fit did not converge in {MOST_CALLS} steps. Look for extreme values, "
                "or try a simpler model."
            )
    if may_separate and np.linalg.norm(step) > _LONG_STEP:
        return Optimum(theta, point, basis.involved(basis.matrix @ step))
    return Optimum(theta + step, point, np.zeros(len(theta), bool))


def inverse(information: Array, basis: Basis) -> Array:
    """Among the active columns. Where rounding has left no curvature, it is huge."""
    among, whole = np.ix_(basis.active, basis.active), np.zeros_like(information)
    values, vectors = np.linalg.eigh(information[among])
    whole[among] = vectors / np.maximum(values, max(1e-16 * values[-1], 1e-150)) @ vectors.T
    return whole


def _is_finite(point: Point) -> bool:
    return all(np.isfinite(part).all() for part in point)
