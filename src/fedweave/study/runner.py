"""Runs a study in two steps: `local_data` reads the rows, and `conducted` asks any `Clients`."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedweave.analytics import secure
from fedweave.clients import Clients, LocalClients
from fedweave.data import ClientData
from fedweave.data.missing_codes import missing_code_warnings
from fedweave.errors import FedweaveError, FedweaveValueError, printable
from fedweave.experiment.config.kinds import declares
from fedweave.stats.regression.fit import MOST_SITES
from fedweave.stats.results import StatsResult
from fedweave.study import file, folder
from fedweave.study.file import FUNCTIONS, Analysis, Study
from fedweave.study.findings import Finding, Findings
from fedweave.tabular import sources
from fedweave.tabular.roles import declared_schema


def run(
    study: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Findings:
    """Runs a study's analyses, as `fedweave study` does.

    An analysis that fails gives a warning, and is among the `failures`. The others still run.

    Args:
        study: The path of a TOML file, or a dict of the same content.
        out: The folder for the tables and the report, which replace those of an earlier study.
            With none, nothing is written.
        overrides: Values by dotted key, such as `{"data.path": "export.csv"}`.

    Returns:
        Each analysis's result, or its error.

    Raises:
        FedweaveError: If the file or the data cannot be read, or writing to `out` would replace a
            file that no study wrote. Nothing has run by then.

    Examples:
        >>> with open("trial.csv", "w") as file:
        ...     rows = "a,50,drug", "b,60,drug", "a,64,placebo", "b,74,placebo"
        ...     print("hospital,age,arm", *rows, sep="\\n", file=file)
        >>> data = {"path": "trial.csv", "client": "hospital"}
        >>> ages = {"name": "t_test", "column": "age", "by": "arm"}
        >>> found = fw.study.run({"data": data, "analysis": [ages]})
        >>> print(found.analyses[0].result.difference)
        -14.0
    """
    parsed = file.read(study, (overrides or {}).items())
    path = None if out is None else Path(out).expanduser()
    if path:
        folder.require_usable(path)
    findings = conducted(parsed, *local_data(parsed))
    if path:
        folder.write(findings, path)
    lines = [*findings.warnings]
    for each in findings.analyses:
        lines += [f"Analysis {each.number}: {text}" for text in each.warnings]
    lines += [f"Analysis {each.number} failed: {each.error}" for each in findings.failures]
    for line in lines:
        warnings.warn(printable(line), stacklevel=2)
    return findings


def local_data(study: Study) -> tuple[Clients, list[str]]:
    """The study's rows as simulated clients, and the warnings about them."""
    config = study.data
    with warnings.catch_warnings(record=True) as caught, study.reader.code.blaming():
        warnings.simplefilter("always", UserWarning)  # A reader's doubts belong in the report.
        if part := study.source:
            rows = part.gives(part.build(seed=0), ClientData, "ClientData")
        elif (config.drop or config.schema) and not config.names_a_table:
            raise FedweaveValueError("data.drop and data.schema are for a table, such as a CSV.")
        else:
            rows = sources.read(config, declared_schema(config, None))
    said = dict.fromkeys(str(each.message) for each in caught)
    return LocalClients(rows), [*said, *missing_code_warnings(rows)]


def conducted(
    study: Study,
    clients: Clients,
    about_data: Sequence[str] = (),
    show: Callable[[Finding], None] = lambda _: None,
) -> Findings:
    """Runs each analysis, and shows its finding at once. It never reads the study's `[data]`."""
    calls = (functools.partial(_called, analysis) for analysis in study.analyses)
    found, clients = [], clients.proposing(study.title, calls)
    for analysis in study.analyses:
        found.append(_finding(analysis, clients))
        show(found[-1])
    return Findings(title=study.title, nsites=len(clients), warnings=about_data, analyses=found)


def _finding(analysis: Analysis, clients: Clients) -> Finding:
    if not declares(FUNCTIONS[analysis.name], "each_site"):
        return _attempt(analysis, clients)
    why = _why_no_sites(analysis, len(clients))
    found = _attempt(analysis, clients, each_site=why is None)
    if found.error and why is None and "each_site" not in analysis.arguments:
        # The sites' own fits were the study's idea, so they must not cost the pooled one.
        why = f"fitting them failed ({' '.join(found.error.split()).removesuffix('.')})"
        found = _attempt(analysis, clients, each_site=False)
    return dataclasses.replace(found, why_no_sites=why) if found.result else found


def _called(analysis: Analysis, clients: Clients, **added: Any) -> StatsResult:
    keywords = analysis.arguments | added | {"protection": secure() if analysis.secure else None}
    return FUNCTIONS[analysis.name](clients, **keywords)


def _attempt(analysis: Analysis, clients: Clients, **added: Any) -> Finding:
    result = error = None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # The result holds them too.
        try:
            result = _called(analysis, clients, **added)
        except FedweaveError as failure:
            error = failure.message
        except Exception as failure:  # Even an unforeseen fault must not cost the other results.
            error = f"{type(failure).__name__}: {failure}"
    return Finding(
        number=analysis.number,
        name=analysis.name,
        title=analysis.title or (result.title if result else analysis.name),
        arguments=analysis.arguments,
        secure=analysis.secure,
        result=result,
        error=error,
        warnings=result.warnings if result else (),
        why_no_sites=None,
    )


def _why_no_sites(analysis: Analysis, sites: int) -> str | None:
    if (asked := analysis.arguments.get("each_site")) is not None:
        return None if asked else "the study sets each_site = false"
    if analysis.secure:
        return "secure sums hide them"
    if sites > MOST_SITES:
        return f"there are more than {MOST_SITES} sites"
    return "there is only one site" if sites == 1 else None
