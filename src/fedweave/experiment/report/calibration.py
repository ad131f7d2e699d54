"""The calibration plot of a classifier."""

from collections.abc import Mapping

from fedweave.experiment.report import plots
from fedweave.experiment.report.markup import Html, joined, named, note, number, table, tag
from fedweave.experiment.storage.summaries import Calibration, Group, shortened
from fedweave.tabular.features import Classes
from fedweave.tabular.metadata import stored_in

EXPLANATION = (
    "Rows are sorted by probability into ten groups of about one size, and ties stay together. "
    "A calibrated model lies on the diagonal. Each bar is a 95% Wilson interval."
)


def labelled(groups: list[Group] | None, metadata: Mapping[str, str]) -> Calibration | None:
    """With the name of the class, if the model's `metadata` has it."""
    if not groups:
        return None
    stored = stored_in(metadata, "the model")
    if not (stored and isinstance(target := stored.features.target, Classes)):
        return Calibration("", groups)
    label = f"{shortened(target.column)} = {shortened(target.labels[1])}"
    return Calibration(label if len(target.labels) == 2 else None, groups)


def figure(found: Calibration, *caption: object) -> Html:
    """With a `caption`, or else one that says what the probability is of."""
    return plots.calibration(found.groups, joined(caption) or subject(found))


def subject(found: Calibration) -> Html:
    if found.label is None:
        return joined(["The probability of the predicted class"])
    unnamed = "the second of two classes, or else of the predicted class"
    return joined(["The probability of ", named(found.label) if found.label else unnamed])


def calibration(found: Calibration) -> Html:
    rows = [[k, *map(number, group)] for k, group in enumerate(found.groups, 1)]
    groups = table(["Group", "Rows", "Predicted", "Observed"], rows)
    return joined(
        [
            tag("div", figure(found), groups, class_="figures"),
            note(f"For the saved model, on the held-out rows. {EXPLANATION}"),
        ]
    )
