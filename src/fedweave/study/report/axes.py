"""A horizontal axis: where a value lies along it, and its ticks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedweave.experiment.report.markup import Html, tag

_CHARACTER = 0.03  # of an axis's length, where that is shortest


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    def share(self, value: Any) -> Any:
        """From 0 to 1. A value past an end is at that end."""
        return np.clip((value - self.low) / (self.high - self.low), 0, 1)

    def at(self, value: float) -> str:
        return f"{self.share(value):.2%}"

    def round_values(self, steps: int) -> list[float]:
        """The multiples of a round step, of which the axis is at most `steps` long."""
        power = 10.0 ** math.floor(math.log10(least := (self.high - self.low) / steps))
        step = next(each * power for each in (1, 2, 5, 10, 20) if each * power >= least)
        return [k * step for k in range(math.ceil(self.low / step), int(self.high // step) + 1)]

    def apart(self, labels: Iterable[tuple[float, str]]) -> list[tuple[float, str]]:
        """The labels on the axis that have room beside those before them."""
        kept: list[tuple[float, str]] = []
        for value, text in labels:
            if self.low <= value <= self.high and all(
                abs(self.share(value) - self.share(other))
                >= _CHARACTER * (len(text + theirs) / 2 + 1)
                for other, theirs in kept
            ):
                kept.append((value, text))
        return sorted(kept)

    def labels(self, labels: Sequence[tuple[float, str]], kind: str) -> Html:
        """A line of texts, each centred on its value."""
        spans = (tag("span", text, style=f"left:{self.at(value)}") for value, text in labels)
        return tag("div", *spans, class_=f"along {kind}")


def tick(value: float, digits: int = 6) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 and value % 1 == 0 else f"{value:.{digits}g}"
