"""What the federation would see of a site, in words for its operator."""

import datetime
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fedweave.data.missing_codes import missing_code_warnings
from fedweave.deploy.standing.datasets import Snapshot
from fedweave.deploy.standing.site_file import SiteFile
from fedweave.frames.labels import Labelled
from fedweave.frames.minimums import Minimum
from fedweave.names import listed, quoted
from fedweave.types import Array

_MOST_LABELS = 8


def preview(file: SiteFile, name: str, snapshot: Snapshot) -> Iterator[str]:
    config, policy, rows = file.data[name], file.policies[name], snapshot.rows
    minimum = Minimum(policy.min_cell, snapshot.units, snapshot.noun)
    of_units = f" of {len(np.unique(snapshot.units)):,} {snapshot.noun}" * bool(config.unit)
    yield f"Data {quoted(name)}: {rows.sizes.sum():,} rows{of_units}."
    yield "  The coordinator is told these names and kinds. The rest is shown only to you."
    width = max(map(len, map(quoted, snapshot.listing)))
    for column, kind in snapshot.listing.items():
        values = rows.column(column)
        about = _labels(values, minimum) if kind == "category" else range_in_words(values, kind)
        absent = int((values == "" if kind == "category" else np.isnan(values)).sum())
        yield f"  {quoted(column):{width}}  {kind:8}  {about}" + f"; {absent:,} missing" * bool(
            absent
        )
    if config.hide:
        yield f"  Hidden, so that no request can name or read them: {listed(config.hide, 100)}."
    if not config.unit:
        yield "  There is no `unit`, so each row counts as a patient of its own."
    yield f"  Standard requests are refused a subset or a cell of {minimum}."
    if policy.epsilon:
        yield f"  Private requests share epsilon {policy.epsilon:g}, at delta {policy.delta:g}."
    yield from (f"  Warning: {text}" for text in missing_code_warnings(rows))


def _labels(values: Array, minimum: Minimum) -> str:
    rare = minimum.small_cells(Labelled.of_text(values).codes)
    common, few = (Counter(filter(None, values[mask])) for mask in (~rare, rare))
    shown = [f"{quoted(label)} {count:,}" for label, count in common.most_common(_MOST_LABELS)]
    shown += [f"{len(common) - _MOST_LABELS:,} more"] * (len(common) > _MOST_LABELS)
    shown += [f"{len(few):,} too rare to leave, such as {listed([*few][:2])}"] * bool(few)
    return ", ".join(shown) or "no labels"


def range_in_words(values: Array, kind: str) -> str:
    if not (present := values[np.isfinite(values)]).size:
        return "no values"
    ends = np.quantile(present, [0, 1, 0.5])
    if kind == "date":
        days = (datetime.date(1970, 1, 1) + datetime.timedelta(int(day)) for day in ends)
        return "{} to {}, median {}".format(*days)
    return "{:.6g} to {:.6g}, median {:.6g}".format(*ends)
