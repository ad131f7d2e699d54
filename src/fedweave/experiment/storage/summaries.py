"""`summary.json`: how a run ended, and the details of its data and model that its report needs.

Every list has a limit, so the file stays small however many clients and rounds there are. A score
that is not finite is None. A private run has no details.
"""

from typing import NamedTuple

import msgspec

from fedweave.names import printable

MOST_RANKS = 200
MOST_TARGETS = 24
MOST_LABELS = 10
MOST_SCORED = 500
MOST_ALONE = 20
LONGEST_NAME = 80


class TargetSummary(msgspec.Struct):
    """One client's `y`: the share of each label or, for numbers, its five quartiles."""

    client: str
    rows: int
    values: list[float]


class Skew(msgspec.Struct):
    """`sizes` are the clients' rows at evenly spaced ranks, from the largest to the smallest."""

    clients: int
    rows: int
    sizes: list[int]
    target: str = "y"
    labels: list[str] | None = None
    targets: list[TargetSummary] = []


class Spread(msgspec.Struct):
    """The final model's score at each of some of the `clients` that have rows."""

    metric: str
    held_out: bool
    clients: int
    scores: list[tuple[str, float | None]]


class Alone(msgspec.Struct):
    """One client's own model on all held-out rows, and beside the federated one on its own."""

    client: str
    rows: int
    score: float | None
    own_score: float | None = None
    federated_own_score: float | None = None


class Baselines(msgspec.Struct):
    """Scores on the same `test_rows`. `alone` has some of the `clients` that have rows."""

    metric: str
    test_rows: int
    federated: float | None
    pooled: float | None
    clients: int
    alone: list[Alone]
    majority: float | None = None  # the accuracy of always giving the commonest label


class Group(NamedTuple):
    """Rows of similar probability: their mean probability, and the share that came true."""

    rows: int
    predicted: float
    observed: float


class Calibration(msgspec.Struct):
    """Of the probability of `label` or, with none, of the predicted class."""

    label: str | None
    groups: list[Group]


class Details(msgspec.Struct, omit_defaults=True):
    """`notes` say why something that was asked for is missing."""

    skew: Skew | None = None
    spread: Spread | None = None
    baselines: Baselines | None = None
    notes: list[str] = []


class Privacy(msgspec.Struct):
    """`epsilon` is None if unbounded. `statement` also names the unit and who is trusted."""

    epsilon: float | None
    delta: float
    simulated: bool
    statement: str
    ledger_lines: int


class Summary(msgspec.Struct):
    """How a run ended. The bytes are for one client in one round, or None where they vary."""

    rounds: int
    bytes_down: int | None
    bytes_up: int | None
    secure: bool = False
    privacy: Privacy | None = None
    details: Details = msgspec.field(default_factory=Details)
    best_round: int | None = None  # whose model was kept, if not simply the last
    calibration: Calibration | None = None  # as public as the test_ metrics, so even under DP


def shortened(name: object, longest: int = LONGEST_NAME) -> str:
    text = printable(str(name)[: longest + 1])
    return text if len(text) <= longest else text[: longest - 1] + "…"
