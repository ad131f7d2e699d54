"""The contenders' runs of one workload, as rows of a Markdown table and a verdict."""

from typing import NamedTuple

import numpy as np

TITLES = {
    "fedweave": "Fedweave (JAX)",
    "fedweave_torch": "Fedweave (PyTorch, compiled)",
    "tff": "TFF (Keras)",
    "flower": "Flower (PyTorch)",
    "pfl": "pfl (PyTorch)",
    "fedjax": "FedJAX (JAX)",
}
OURS = "fedweave", "fedweave_torch"
# For our JAX over the fastest peer. Those with none are only reported.
TARGETS = {"linear": 15, "mlp": 3, "mlp32": None, "cnn": 1.25, "char": 1.5, "resnet": None}
TOLERANCE = 0.01
RUNS_HEADER = """\
| Workload | System | Round (s) | First round (s) | Peak (MB) | Share of limit | `bias_norm` |
|---|---|--:|--:|--:|--:|--:|"""
VERDICTS_HEADER = """\
| Workload | Fastest peer | Our speed over it: PyTorch | JAX | Target for JAX | Verdict |
|---|---|--:|--:|--:|---|"""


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
        peers = {who: run for who, run in self.runs.items() if who not in OURS}
        (ours, compiled), target = map(self.runs.get, OURS), TARGETS[self.name]
        faults = [f"{TITLES[who]} {why}" for who, why in self.failures.items()]
        if not (ours and peers):
            return False, self.row("", "", "", "", "; ".join(["nothing to compare", *faults]))
        faults += [
            f"{TITLES[who]} did DIFFERENT WORK"
            for who, run in self.runs.items()
            if not abs(run.bias_norm - ours.bias_norm) <= TOLERANCE * ours.bias_norm
        ]
        fastest = min(peers, key=lambda who: peers[who].round)
        speeds = [
            f"{peers[fastest].round / run.round:.2f}" if run else "" for run in (compiled, ours)
        ]
        met = target is None or peers[fastest].round / ours.round >= target
        words = "; ".join(["no target" if target is None else "met" if met else "MISSED", *faults])
        return met and not faults, self.row(TITLES[fastest], *speeds, target or "", words)

    def row(self, *cells) -> str:
        return f"| `{self.name}` | {' | '.join(map(str, cells))} |"


def summary(comparisons: list[Comparison], systems: list[str]) -> list[str]:
    """A table of the seconds for a round, with a column for each system."""
    lines = [
        f"| Workload | {' | '.join(map(TITLES.get, systems))} |",
        "|---|" + "--:|" * len(systems),
    ]
    for each in comparisons:
        cells = {who: f"{run.round:.3g}" for who, run in each.runs.items()} | each.failures
        lines.append(each.row(*(cells[who] for who in systems)))
    return lines
