"""`fedweave train`: from an experiment file, or a table alone, to a run folder."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli import options
from fedweave.cli.runs import overrides_of, simulate, source_of


def train(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="EXPERIMENT.toml|DATA|RUN",
            help="An experiment, the data alone, or a run's folder for its experiment.",
        ),
    ],
    client: options.Client = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict.")
    ] = None,
    rounds: options.Rounds = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Decides every random choice.")
    ] = None,
    out: options.Out = None,
    resume: options.Resume = False,
    drop: options.Drop = None,
    columns: options.Columns = None,
    positive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="VALUE", help="A value of the target that means yes. May be repeated."
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Rows that share its value are held out together."),
    ] = None,
    schema: options.SchemaFile = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    assignments: options.Assignments = None,
) -> None:
    """Train a model, and write it with its metrics and a report."""
    name, source = source.absolute().stem, source_of(source)
    is_file = source.suffix.lower() == ".toml"
    data = {"path": None if is_file else source, "client": client, "target": target, "drop": drop}
    data |= {"columns": options.column_names(columns), "positive": positive, "group": group}
    data |= {"schema": schema, "sheet": sheet, "encoding": encoding}
    flags = {f"data.{key}": value for key, value in data.items()} | {"rounds": rounds, "seed": seed}
    simulate(source if is_file else {}, overrides_of(flags, assignments), out, resume, name)
