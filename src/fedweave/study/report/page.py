"""A section for each analysis, with the tables that its result prints, and then its figures."""

import itertools
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from fedweave.experiment.config.settings import Table
from fedweave.experiment.report.markup import Html, counted, joined, named, note, table, tag
from fedweave.experiment.report.page import write_page
from fedweave.stats.crosstab import CrossTable
from fedweave.stats.describe import TableOne
from fedweave.stats.kaplan_meier import SurvivalCurves
from fedweave.stats.regression.fit import RegressionFit
from fedweave.study.findings import Finding, Findings
from fedweave.study.report import forests, survival

_LONGEST_WORD = 15


def write_report(findings: Findings, out: Path) -> None:
    sites, analyses = counted(findings.nsites, "site"), findings.analyses
    lead: list[Html | None] = [
        note(
            f"Each result is that of the pooled rows of {sites}, computed from their sums by "
            f"Fedweave {version('fedweave')}. Tests are two-sided, and p-values are not adjusted "
            "for multiple comparisons."
        ),
        *map(_warning, findings.warnings),
    ]
    if failures := findings.failures:
        lead.append(_failure(f"{len(failures)} of {len(analyses)} analyses failed."))
    lead.append(tag("nav", tag("ol", *map(_entry, analyses))) if analyses[1:] else None)
    style = Path(__file__).with_name("study.css").read_text("utf-8")
    write_page(out, findings.title, lead, [*map(_section, analyses)], style)


def _entry(finding: Finding) -> Html:
    link = tag("a", named(finding.title), href=f"#analysis-{finding.number}")
    return tag("li", link, None if finding.result else tag("strong", " (failed)"))


def _section(finding: Finding) -> Html:
    heading = tag("h2", f"{finding.number}. ", named(finding.title))
    body = _results(finding) if finding.result else [_failure("This failed. ", finding.error)]
    call = note(f"{finding.name}: ", *_keywords({**finding.arguments}))
    return tag("section", heading, *body, call, id=f"analysis-{finding.number}")


def _results(finding: Finding) -> Iterator[Html | None]:
    result, given = finding.result, finding.arguments
    title, rows, *shown = result.summary().parts
    where = given.get("where")
    yield None if title == finding.title else tag("p", named(title), class_="subtitle")
    yield tag(
        "p",
        where and joined(["Only where ", named(where), ". "]),
        rows,
        " Sums were secure." * finding.secure,
    )
    yield from map(_warning, finding.warnings)  # before the numbers that they qualify
    if isinstance(result, TableOne):
        yield from _table_one(result)
        return
    for part in shown[: len(shown) - len(result.warnings)]:
        yield tag("p", part) if isinstance(part, str) else _table(part, given.get("by"))
    match result:
        case CrossTable():
            yield note("Percentages are within each row. The test has no continuity correction.")
        case SurvivalCurves():
            yield from survival.figures(result, given["duration"], "entry" in given)
        case RegressionFit():
            yield from forests.figures(result, finding.why_no_sites)


def _table(cells: pd.DataFrame, down: str | None) -> Html:
    """`down` is what the rows' names are labels of."""
    across = cells.columns.name
    head = [joined([named(across), ": ", named(c)]) if across else named(c) for c in cells.columns]
    rows = ([named(name), *map(_cell, rest)] for name, *rest in cells.itertuples(name=None))
    return table([named(cells.index.name or down or ""), *head], rows, "results")


def _table_one(result: TableOne) -> Iterator[Html]:
    """The lines of its `table`, with each variable's name once, above its own."""
    printed, blank = result.table, [None] * len(result.sizes)
    lines = ((name, [*map(_cell, cells)]) for name, *cells in printed.itertuples(name=None))
    rows: list[list[object]] = [["n", *next(lines)[1]]]
    for variable, own in result.to_frame().groupby("variable", sort=False):
        rows.append([tag("b", named(variable)), *blank])
        count = own.level.nunique() if own.level.iloc[0] else 2  # a number's mean and median
        for name, cells in itertools.islice(lines, count + int(own.missing.any())):
            rest = re.sub("^(, | = )", "", name.removeprefix(variable))
            rows.append([tag("div", named(rest), class_="indented"), *cells])
    yield table(["", *map(_heading, printed.columns)], rows, "results wide")
    yield note("A percentage is of the rows that have a value. Q1 and Q3 are the quartiles.")


def _heading(name: str) -> Html:
    """A name of short words, as a file's often is, may break after a dot or an underscore."""
    words = re.split("(?<=[._])", name)
    if max(map(len, words)) > _LONGEST_WORD:
        return named(name)
    return tag("bdi", *(joined([word, Html("<wbr>")]) for word in words))


def _cell(text: str) -> Html:
    """Where room is short, it breaks after its first number and nowhere else."""
    first, space, rest = text.partition(" ")
    return joined([tag("span", first), space, tag("span", rest) if rest else None])


def _keywords(arguments: Table) -> Iterator[object]:
    for k, (key, value) in enumerate(arguments.items()):
        text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        yield "; " * bool(k) + f"{key} = "
        yield tag("code", named(text.lower() if isinstance(value, bool) else text))


def _warning(text: str) -> Html:
    return tag("p", text, class_="warning")


def _failure(*texts: object) -> Html:
    return tag("p", *texts, class_="warning failure")
