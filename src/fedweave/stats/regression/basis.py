"""A basis in which the design's columns are orthonormal over all the clients' rows.

A sum of products squares a design's condition number, so a year and its square would lose every
digit. So the clients multiply their rows by a triangular matrix first. Each pass improves it, from
the products that it gave (Fukaya et al., "Shifted Cholesky QR", 2020). That is as accurate as a QR
decomposition of the pooled rows, and usually takes one pass.
"""

from dataclasses import dataclass

import numpy as np

from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.stats.pooling.pool import PooledTable
from fedweave.stats.pooling.queries import Arrays, Query
from fedweave.stats.regression.design import Design
from fedweave.types import Array

MOST_PASSES = 8

_SHIFT = 1e-12  # which keeps rounding from making the products indefinite
_LEAST_SQUARES = 1e-40  # that a secure sum still gives in full
_COLLINEAR = 1e-11  # of a column, in the part that the earlier ones do not explain, as in R's glm
_INVOLVED = 1e-4  # of the largest part in a combination of columns


class NoFit(FedweaveValueError):
    """These rows give no estimate, though other rows might."""


class Products(Query, frozen=True):
    width: int

    @property
    def given(self) -> dict[str, str]:
        return {"basis": f"float64[{self.width},{self.width}]"}

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        x = batch["x"] @ given["basis"]
        return {"products": x.T @ x, "nonzero": (batch["x"] != 0).sum(0)}


@dataclass(frozen=True)
class Basis:
    """`x @ matrix` is orthonormal, but for the columns that are not `active`, which are zeros.

    For each column that is collinear with earlier ones, `dependencies` has the combination that
    vanishes. `norms` are those of the design's own columns.
    """

    matrix: Array
    active: Array
    norms: Array
    dependencies: dict[int, Array]

    def involved(self, combination: Array) -> Array:
        """The design's columns that matter in it."""
        parts = np.abs(combination) * np.where(self.norms > 0, self.norms, 1)
        return parts > _INVOLVED * parts.max()

    def without_first(self) -> "Basis":
        """If the first column is the intercept, the others are then centred."""
        active = self.active & (np.arange(len(self.active)) > 0)
        return Basis(self.matrix * active, active, self.norms, self.dependencies)

    def require_full_rank(self, names: list[str]) -> None:
        for column, combination in self.dependencies.items():
            others = [names[k] for k in np.flatnonzero(self.involved(combination)) if k != column]
            what = f"is determined by {listed(others)}" if others else "is 0"
            raise NoFit(
                f"The columns are collinear: {quoted(names[column])} {what} in all the rows that "
                "are used. Leave out a term, or merge rare levels."
            )


def predictor(width: int) -> dict[str, str]:
    """The types of what a client needs for its linear predictor, `x @ basis @ theta`."""
    return {"basis": f"float64[{width},{width}]", "theta": f"float64[{width}]"}


def basis_of(pooled: PooledTable, design: Design) -> Basis:
    width = len(design.names)
    matrix, active, dependencies = np.eye(width), np.ones(width, bool), dict[int, Array]()
    for _ in range(MOST_PASSES):
        found = pooled.total(Products(width), basis=matrix * active)
        if not np.isfinite(squares := found["products"].diagonal()).all():
            name = design.names[np.isfinite(squares).argmin()]
            raise NoFit(f"{quoted(name)} is too large to square. Change its unit.")
        lengths = np.sqrt(np.maximum(squares, _LEAST_SQUARES))
        cosines = found["products"] / np.outer(lengths, lengths) + np.diag(~active)
        least = np.linalg.eigvalsh(cosines)[0]
        shift = 0 if least > 1e-5 else _SHIFT * width
        factor = np.linalg.cholesky(cosines + shift * np.eye(width), upper=True)
        matrix = matrix @ np.linalg.inv(factor * np.where(active, lengths, 1))

        # The inverse is the R of a QR decomposition, whose diagonal has what is new in each column.
        norms = np.linalg.norm(np.linalg.inv(matrix), axis=0) * (found["nonzero"] > 0)
        parts = np.abs(matrix * active) * norms[:, None]
        lost = active & ((norms == 0) | _collinear(parts, design.rounding))
        dependencies |= {int(k): matrix[:, k].copy() for k in np.flatnonzero(lost)}
        active &= ~lost
        if not active.any():
            raise NoFit(f"The columns are collinear: {listed(design.names)} are 0 in every row.")
        if lost.any():  # The later columns may have been mixed with its rounding errors.
            matrix = np.where(np.outer(active, active), matrix, 0) + np.diag(~active)
        elif not shift:
            return Basis(matrix * active, active, norms, dict(sorted(dependencies.items())))
    raise NoFit("The columns are collinear, or too nearly so. Leave out a term.")


def _collinear(parts: Array, rounding: Array) -> Array:
    """Whether what is new in each column may be mere rounding, as in an age beside its two dates.

    Each column of `parts` has the lengths of the multiples of the design's columns that add up to
    what is new, which has length 1. A stored column that several of those read, as a year's powers
    do, is rounded alike in them all, and so makes nothing new.
    """
    involved = (parts > _INVOLVED * parts.max(0)).T
    alone = involved @ np.sign(rounding) == 1
    own = parts.diagonal() * np.maximum(2 * (rounding * alone).sum(1), _COLLINEAR) > 1
    together = 2 * ((parts.T * involved) @ rounding * alone).sum(1) > 1
    # After the first, a column's parts are swollen by that one's, until the next pass.
    return own | (together & (together.cumsum() == 1))
