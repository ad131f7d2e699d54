"""The contenders' runs of one workload, as rows of a Markdown table and a verdict."""

from typing import NamedTuple

import numpy as np

TITLES = {
    "fedweave": "Fedweave",
    "tff": "TFF",
    "flower": "Flower",
    "pfl": "pfl",
    "fedjax": "FedJAX",
}
TARGETS = {"linear": 15, "mlp": 3, "cnn": 1.25, "char": 1.5}
TOLERANCE = 0.01
RUNS_HEADER = """\
| Workload | System | Round (s) | First round (s) | Peak (MB) | Share of limit | `bias_norm` |
|---|---|--:|--:|--:|--:|--:|"""
VERDICTS_HEADER = """\
| Workload | Fastest peer | Fedweave's speed over it | Target | Verdict |
|---|---|--:|--:|---|"""


class Run(NamedTuple):
    laps: list[float]  # the seconds from the process's start to the end of each round
    peak: int
    bias_norm: float

    @property
    def round(self) -> float:
        return float(np.median(np.diff(self.laps)))


class Comparison(NamedTuple):
    name: str
    limits: np.ndarray  # the seconds that each round's arithmetic needs
    runs: dict[str, Run]
    failures: dict[str, str]

    def rows(self) -> list[str]:
        rows = []
        for who, run in self.runs.items():
            share = np.median(self.limits[1:] / np.diff(run.laps))
            figures = f"{run.round:.3g}", f"{run.laps[0]:.1f}", f"{run.peak / 1e6:,.0f}"
            rows.append(self.row(TITLES[who], *figures, f"{share:.2%}", f"{run.bias_norm:.5f}"))
        return rows + [self.row(TITLES[who], why, *[""] * 4) for who, why in self.failures.items()]

    def verdict(self) -> tuple[bool, str]:
        """Whether all ran and did the same work, with the target met; and a row that says so."""
        peers, target = dict(self.runs), TARGETS[self.name]
        ours = peers.pop("fedweave", None)
        faults = [f"{TITLES[who]} {why}" for who, why in self.failures.items()]
        if not (ours and peers):
            return False, self.row("", "", target, "; ".join(["nothing to compare", *faults]))
        faults += [
            f"{TITLES[who]} did DIFFERENT WORK"
            for who, run in peers.items()
            if not abs(run.bias_norm - ours.bias_norm) <= TOLERANCE * ours.bias_norm
        ]
        fastest = min(peers, key=lambda who: peers[who].round)
        speed = peers[fastest].round / ours.round
        words = "; ".join(["met" if speed >= target else "MISSED", *faults])
        return words == "met", self.row(TITLES[fastest], f"{speed:.2f}", target, words)

    def row(self, *cells) -> str:
        return f"| `{self.name}` | {' | '.join(map(str, cells))} |"
