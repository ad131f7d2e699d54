"""`fedweave validate`: each site's scores, under a model that the other sites trained."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedweave.cli import options
from fedweave.cli.runs import Group, Positive, Seed, Source, Target, experiment_of, new_folder
from fedweave.cli.terminal import say


def validate(
    source: Source,
    client: options.Client = None,
    target: Target = None,
    rounds: options.Rounds = None,
    seed: Seed = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. Default: one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on in --out.")] = False,
    drop: options.Drop = None,
    columns: options.Columns = None,
    positive: Positive = None,
    group: Group = None,
    schema: options.SchemaFile = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    assignments: options.Assignments = None,
) -> None:
    """Leave each site out in turn: train on the others, and score on it."""
    from fedweave.experiment import validation
    from fedweave.experiment.config import file

    data: dict[str, object] = {"client": client, "target": target, "drop": drop, "group": group}
    data |= {"positive": positive, "columns": options.column_names(columns), "schema": schema}
    data |= {"sheet": sheet, "encoding": encoding}
    experiment = file.read(
        *experiment_of(source, data, {"rounds": rounds, "seed": seed}, assignments)
    )
    name = f"{source.absolute().stem[:29]}-validation"
    with new_folder(name) if out is None else contextlib.nullcontext(out) as path:
        try:
            found = validation.validated(experiment, path, resume, progress=True)
        except KeyboardInterrupt:
            if (path / validation.FOLDS).exists():
                more = f"--resume --out {shlex.quote(str(path))}"
                say(f"Stopped. To go on, repeat the command with: {more}", sys.stderr)
            raise typer.Exit(130) from None
    _show(found.table())
    say(f"Table: {path / validation.TABLE}. Page: {path / validation.PAGE}")


def _show(rows: list[list[Any]]) -> None:
    from fedweave.experiment.report.markup import number
    from fedweave.experiment.storage.summaries import shortened

    def cell(value: Any) -> str:
        return (
            shortened(value, 30)
            if isinstance(value, str)
            else "-"
            if value is None
            else number(value)
        )

    cells = [[*map(cell, row)] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for site, *scores in cells:
        say("  ".join([site.ljust(first), *map(str.rjust, scores, widths)]))
