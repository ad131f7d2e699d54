"""A result of ours, beside the one that it should reach."""

from typing import NamedTuple

HEADER = "| Experiment | Figure | Fedweave | Reference | Met |\n|---|---|--:|--:|---|"


class Finding(NamedTuple):
    experiment: str
    figure: str
    ours: str
    reference: str
    met: bool

    def __str__(self) -> str:
        return f"| {' | '.join(self[:-1])} | {'Yes' if self.met else 'NO'} |"
