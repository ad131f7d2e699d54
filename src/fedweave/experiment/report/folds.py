"""The page of a leave-one-site-out validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedweave.experiment.history import Row
from fedweave.experiment.report import calibration
from fedweave.experiment.report.markup import Html, joined, named, note, number, section, table, tag
from fedweave.experiment.report.page import write_page
from fedweave.experiment.storage.summaries import Calibration, shortened

_LEAD = "Each site is scored by a model whose features and weights were fitted on the other sites."
_OVERALL = (
    "The overall row is the mean over the sites that have a score, weighted by their rows. "
    "A score is undefined where a site's target has only one value."
)
_CALIBRATED = (
    "predicted is the mean probability, and observed is the share that came true. "
    "calibration_error is the mean gap between them, over the groups that are plotted."
)
_CALIBRATION = ("predicted", "observed", "calibration_error")


@dataclass(frozen=True)
class SiteScores:
    site: str
    scores: Row
    calibration: Calibration | None
    warnings: list[str]


def write_folds(rows: Sequence[Sequence[Any]], folds: Sequence[SiteScores], out: Path) -> None:
    """`rows` are those of the CSV file, with its header."""
    scores = [name for name in rows[0][1:] if name not in _CALIBRATION]
    parts = [section("Scores by site", _table(rows, scores), note(_OVERALL))]
    if curves := [(fold.site, fold.calibration) for fold in folds if fold.calibration]:
        figures = (
            calibration.figure(found, named(shortened(site)), ". ", calibration.subject(found))
            for site, found in curves
        )
        shown = tag("div", *figures, class_="figures"), note(calibration.EXPLANATION)
        parts.append(section("Calibration", _table(rows, _CALIBRATION), note(_CALIBRATED), *shown))
    said = (
        tag("p", "Holding out ", named(shortened(fold.site)), ": ", text, class_="warning")
        for fold in folds
        for text in fold.warnings
    )
    parts.append(section("Warnings", joined(said)))
    write_page(out, "Leave-one-site-out validation", [tag("p", _LEAD)], parts)


def _table(rows: Sequence[Sequence[Any]], names: Sequence[str]) -> Html:
    head, *body = rows
    shown = [head.index(name, 1) for name in names]
    cells = [
        [
            named(shortened(row[0])),
            *("undefined" if row[k] is None else number(row[k]) for k in shown),
        ]
        for row in body
    ]
    return table(["Site", *(named(shortened(name)) for name in names)], cells)
