"""`fedweave train`: from an experiment file, or a table alone, to a run folder."""

import contextlib
import itertools
import shlex
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fedweave.cli.inspect import Client, Columns, Drop, Encoding, SchemaFile, Sheet, column_names
from fedweave.errors import FedweaveError

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run's folder. By default, a new one in runs/."),
]
Rounds = Annotated[int | None, typer.Option(metavar="N", min=1, help="The round to end at.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any key of an experiment. May be repeated."),
]


def train(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="EXPERIMENT.toml|DATA|RUN",
            help="An experiment, the data alone, or a run's folder for its experiment.",
        ),
    ],
    client: Client = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict.")
    ] = None,
    rounds: Rounds = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Decides every random choice.")
    ] = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with RUN, or --out.")] = False,
    drop: Drop = None,
    columns: Columns = None,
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
    schema: SchemaFile = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
) -> None:
    """Train a model, and write it with its metrics and a report."""
    from fedweave.experiment import folder, settings

    name = source.absolute().stem
    if (source / folder.MANIFEST).is_file():
        source /= folder.CONFIG
    is_file = source.suffix.lower() == ".toml"
    data = {"path": None if is_file else source, "client": client, "target": target, "drop": drop}
    data |= {"columns": column_names(columns), "positive": positive, "group": group}
    data |= {"schema": schema, "sheet": sheet, "encoding": encoding}
    flags = {f"data.{key}": value for key, value in data.items()} | {"rounds": rounds, "seed": seed}
    overrides = [(key, value) for key, value in flags.items() if value is not None]
    overrides += map(settings.override, assignments or ())
    conduct(source if is_file else {}, overrides, out, resume, name)


def conduct(
    source: Any, overrides: list[tuple[str, Any]], out: Path | None, resume: bool, name: str
) -> None:
    """Runs an experiment, and tells of it in the terminal. A new folder is called after `name`."""
    started = time.perf_counter()
    from fedweave.experiment import config, folder, running

    with plain_messages():
        out = running.destination(source, out, resume)
        plan = running.planned(config.read(source, overrides), out if resume else None)
        for note in plan.notes:
            say(note)
        for warning in plan.warnings:
            warn(warning)
        with new_folder(name) if out is None else contextlib.nullcontext(out) as path:
            say(f"Run folder: {path}")
            try:
                result = plan.train(path, resume)
            except KeyboardInterrupt:
                if (path / folder.MANIFEST).exists():
                    again = shlex.quote(str(path))
                    say(f"Stopped. To go on, run: fedweave train {again} --resume", sys.stderr)
                raise typer.Exit(130) from None
    for line in plan.outcome(result):
        say(line)
    say(f"Done in {time.perf_counter() - started:.1f} s. Report: {path / folder.REPORT}")


@contextlib.contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Claimed by making it, so that two runs at once get one each. It goes if it stays empty."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path("runs", f"{name[:40] or 'run'}-{number}")).mkdir()
            break
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.rmdir()


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Warnings come with no line of our source, and errors with nothing that a terminal obeys."""
    from fedweave.names import printable

    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning)
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            yield
        except FedweaveError as error:
            error.message = "\n".join(map(printable, error.message.split("\n")))
            raise


def warn(text: str) -> None:
    say(f"Warning: {text}", sys.stderr)


def say(line: str, stream: Any = None) -> None:
    from fedweave.names import printable

    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    safe = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    print(safe, file=stream, flush=True)
