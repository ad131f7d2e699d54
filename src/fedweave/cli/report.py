"""`fedweave report`: a run's report again, or several runs compared."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli.terminal import say
from fedweave.errors import FedweaveValueError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default RUN/report.html, or comparison.html."),
    ] = None,
) -> None:
    """Write the HTML report of a run, or compare several."""
    if out is not None and out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise FedweaveValueError(f"{out} already exists, and is no report. Name an .html file.")

    from fedweave.experiment.report import write_report
    from fedweave.experiment.storage.folder import REPORT

    out = out or (Path("comparison.html") if runs[1:] else runs[0] / REPORT)
    write_report(runs, out)
    say(f"Report: {out}")
