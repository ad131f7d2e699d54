"""What all results have in common: the rows that they rest on, and how they are shown."""

import abc
import html
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd
import scipy

from fedweave.errors import printable, require_number
from fedweave.frames.frame import CensusCounts
from fedweave.stats.pooling.census import rows
from fedweave.stats.pooling.pool import Pool

_Result = TypeVar("_Result", bound="StatsResult")


class Printout(str):
    """Lines and tables of text, which a notebook shows as HTML."""

    parts: Sequence[str | pd.DataFrame]

    @staticmethod
    def of(parts: Iterable[str | pd.DataFrame]) -> "Printout":
        parts = [*parts]
        texts = (printable(p) if isinstance(p, str) else f"\n{_aligned(p)}\n" for p in parts)
        made = Printout("\n".join(texts).replace("\n\n\n", "\n\n").strip("\n"))
        made.parts = parts
        return made

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        blocks = (
            f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.to_html(border=0)
            for part in self.parts
        )
        # These classes keep a notebook from reading a label's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StatsResult(abc.ABC):
    """What every function of `fw.stats` gives. It prints as its `summary()`.

    Attributes:
        title: What was computed, in a line.
        nobs: The number of rows that were used.
        nmissing: The number of rows that were left out for a missing value.
        warnings: What a reader of the result must know. Each was also raised as a warning.
    """

    title: str
    nobs: int
    nmissing: int
    warnings: Sequence[str]

    @abc.abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Gives the result as a table.

        Returns:
            A new pandas data frame, with numbers that are not rounded.
        """

    @abc.abstractmethod
    def _shown(self) -> Iterable[str | pd.DataFrame]:
        """Lines, and tables whose cells are text."""

    def summary(self) -> Printout:
        """Lays the result out for reading.

        Returns:
            Text, which a notebook shows as tables.
        """
        left_out = f", and {self.nmissing:,} left out for missing values" * bool(self.nmissing)
        head = self.title, f"{rows(self.nobs)}{left_out}."
        return Printout.of([*head, *self._shown(), *(f"Warning: {w}" for w in self.warnings)])

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def concluded(
    kind: type[_Result], pool: Pool, counts: CensusCounts, title: str, /, **fields: Any
) -> _Result:
    """Call it from a public function, so that its warnings name that function's caller."""
    said = (*dict.fromkeys([*pool.clients.notes, *pool.warnings]),)
    for line in said:
        warnings.warn(printable(line), stacklevel=4)
    return kind(title=title, nobs=counts.kept, nmissing=counts.incomplete, warnings=said, **fields)


def critical_value(alpha: float, df: float = math.inf) -> float:
    """Of a two-sided interval, from Student's t, which with infinite `df` is the normal."""
    return -float(scipy.special.stdtrit(df, require_number("alpha", alpha, "(0, 1)") / 2))


def two_sided(statistic: Any, df: float = math.inf) -> Any:
    return 2 * scipy.special.stdtr(df, -abs(statistic))


def figure(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "NA"
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def p_value(value: float) -> str:
    return "NA" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def degrees(df: int) -> str:
    return f"{df:,} degree{'s' * (df != 1)} of freedom"


def interval(low: float, high: float, digits: int = 4) -> str:
    return f"{figure(low, digits)} to {figure(high, digits)}"


def _aligned(table: pd.DataFrame) -> str:
    names = [table.index.name or "", *table.index]
    columns = [[name, *cells] for name, cells in zip(table.columns, table.values.T, strict=True)]
    first, *rest = ([*map(printable, column)] for column in (names, *columns))
    padded = [[cell.ljust(max(map(len, first))) for cell in first]]
    padded += [[cell.rjust(max(map(len, column))) for cell in column] for column in rest]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
