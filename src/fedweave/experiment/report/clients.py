"""The sections on single clients and pooled data, which a private run has none of."""

import itertools
from collections.abc import Sequence

import numpy as np

from fedweave.experiment.report import plots
from fedweave.experiment.report.markup import Html, counted, joined, named, note, number, table, tag
from fedweave.experiment.storage.summaries import Baselines, Skew, Spread, TargetSummary

_MOST_NAMED = 24
_QUARTILES = ("Least", "Lower quartile", "Median", "Upper quartile", "Greatest")


def baselines(found: Baselines) -> Html:
    scores = [each.score for each in found.alone if each.score is not None]
    rows = [("Federated", found.federated), ("Pooled", found.pooled)]
    if scores:
        rows.append((f"Alone: the median of {len(scores)}", float(np.median(scores))))
        rows.append(("Alone: the best", (min if found.metric == "loss" else max)(scores)))
    if found.majority is not None:
        rows.append(("None: always the commonest label", found.majority))
    head = ["Client", "Rows", "Alone, on all"]
    each = [[named(one.client), number(one.rows), number(one.score)] for one in found.alone]
    own = [(one.own_score, one.federated_own_score) for one in found.alone]
    if any(pair != (None, None) for pair in own):
        head += ["Alone, on its own", "Federated, on its own"]
        for row, pair in zip(each, own, strict=True):
            row += ["" if value is None else number(value) for value in pair]
    parts = [
        tag("p", f"{_metric(found.metric)}, on {counted(found.test_rows, 'held-out row')}."),
        _scores("Training", found.metric, rows),
        tag(
            "p", f"Each client's own model, scored on held-out rows. {_drawn(each, found.clients)}"
        ),
        table(head, each),
        note(
            "Each baseline is this run's own process with a single client, from the same initial "
            "parameters and for as many rounds. A lone client trains in every round. The pooled "
            "one takes as many of everyone's rows in a round as a cohort did. No setting was tuned "
            "for them, and each was trained once, so a small difference may be chance. Trees do "
            "not depend on how rows are dealt, so their pooled model is the federated one."
        ),
    ]
    return joined(parts)


def spread(found: Spread) -> Html:
    rows = "held-out" if found.held_out else "training"
    finite = [score for _, score in found.scores if score is not None]
    text = f"{_metric(found.metric)}, for the saved model on each client's {rows} rows. "
    parts = [tag("p", text, _drawn(found.scores, found.clients))]
    if len(found.scores) <= _MOST_NAMED:
        ranked = sorted(found.scores, key=lambda pair: (pair[1] is None, pair[1]))
        parts.append(_scores("Client", found.metric, [(named(c), s) for c, s in ranked]))
    elif finite:
        varies = min(finite) < max(finite)
        quartiles = map(number, np.quantile(finite, np.linspace(0, 1, 5)).tolist())
        summary = table(["", found.metric], zip(_QUARTILES, quartiles, strict=True))
        figure = plots.histogram(finite, f"Clients, by {found.metric}", "score") if varies else None
        parts.append(tag("div", figure, summary, class_="figures"))
    if lacking := len(found.scores) - len(finite):
        parts.append(note(f"The score is not finite for {counted(lacking, 'client')}."))
    return joined(parts)


def skew(found: Skew) -> Html:
    sizes = found.sizes
    span = " to ".join(map(number, sorted({min(sizes, default=0), max(sizes, default=0)})))
    held = f"{counted(found.rows, 'training row')} at {counted(found.clients, 'client')}"
    text = f"{held}, with {span} each."
    parts = [tag("p", text)]
    if len(found.targets) < found.clients:
        ranks = np.linspace(1, found.clients, len(sizes)).tolist()
        figure = plots.lines(
            [[*zip(ranks, sizes, strict=True)]], "Rows of each client", "client, largest first"
        )
        parts.append(tag("div", figure, class_="figures"))
        parts.append(tag("p", _drawn(found.targets, found.clients)))
    targets, largest = found.targets, max([1, *(each.rows for each in found.targets)])
    head: list[object] = ["Client", "Rows"]
    rows = [[named(each.client), number(each.rows)] for each in targets]
    every = [value for each in targets for value in each.values]
    if found.labels:
        parts.append(plots.legend(found.labels))
        head.append(joined(["Share of each label of ", named(found.target)]))
        bars = [_shares(each, found.labels) for each in targets]
    elif every:
        low, high = min(every), max(every)
        head.append(joined([named(found.target), f", from {number(low)} to {number(high)}"]))
        parts.append(note("A bar shows a client's range, its middle half and its median."))
        bars = [_box(each, low, high) for each in targets]
    else:
        head.append("")
        bars = [plots.bar([(0, each.rows / largest, 0)], number(each.rows)) for each in targets]
    parts.append(table(head, [[*row, bar] for row, bar in zip(rows, bars, strict=True)], "bars"))
    return joined(parts)


def _scores(what: str, metric: str, rows: Sequence[tuple[object, float | None]]) -> Html:
    """Bars start at zero, so their lengths are in proportion."""
    every = [0.0, *(score for _, score in rows if score is not None)]
    low, span = min(every), (max(every) - min(every)) or 1.0

    def bar(score: float) -> Html:
        start, end = sorted((-low / span, (score - low) / span))
        return plots.bar([(start, end, int(score < 0))], number(score))

    cells = [[name, number(score), None if score is None else bar(score)] for name, score in rows]
    return table([what, metric, ""], cells, "bars")


def _shares(target: TargetSummary, labels: list[str]) -> Html:
    edges = itertools.pairwise(itertools.accumulate(target.values, initial=0.0))
    parts = [(start, end, color) for color, (start, end) in enumerate(edges) if end > start]
    pairs = zip(labels, target.values, strict=False)
    return plots.bar(parts, ", ".join(f"{label}: {share:.0%}" for label, share in pairs if share))


def _box(target: TargetSummary, low: float, high: float) -> Html:
    if not target.values:
        return Html()
    least, lower, median, upper, most = ((v - low) / (high - low or 1) for v in target.values)
    mark = min(max(median - 0.004, 0), 0.992)
    parts = [(least, most, 9), (lower, upper, 4), (mark, mark + 0.008, 0)]
    return plots.bar(parts, ", ".join(map(number, target.values)))


def _metric(name: str) -> str:
    return f"The score is {name} ({'lower' if name == 'loss' else 'higher'} is better)"


def _drawn(shown: Sequence[object], clients: int) -> str:
    if len(shown) == clients:
        return ""
    return f"Shown: {len(shown):,} of {clients:,} clients, drawn at random from those with rows."
