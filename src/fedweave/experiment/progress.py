"""Where a run's rows are shown as they come: a progress bar, and TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedweave import extras
from fedweave.experiment.storage.folder import Row

Show = Callable[[Row], None]

_SHOWN = ("loss", "test_accuracy", "test_r2", "test_loss")


@contextlib.contextmanager
def progress_bar(done: int, rounds: int) -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    latest: Row = {}
    columns = "Round", MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task("compiling", total=rounds, completed=done)

        def show(row: Row) -> None:
            latest.update(row)
            figures = [f"{k} {latest[k]:.4g}" for k in _SHOWN if isinstance(latest.get(k), float)]
            progress.update(bar, completed=row["round"], description=", ".join(figures[:2]))

        yield show


def tensorboard_writer() -> Any:
    return extras.require("tensorboard.summary", "Writing events").Writer


@contextlib.contextmanager
def tensorboard(folder: Path, history: list[Row]) -> Iterator[Show]:
    """Starts the events afresh from `history`, so that a redone round is plotted once."""
    for old in folder.glob("events.out.tfevents.*"):
        old.unlink()
    with contextlib.closing(tensorboard_writer()(str(folder))) as writer:
        written: set[tuple[str, int]] = set()

        def show(row: Row) -> None:
            for name, value in row.items():
                if (
                    name != "round"
                    and isinstance(value, int | float)
                    and (name, row["round"]) not in written
                ):
                    written.add((name, row["round"]))
                    writer.add_scalar(name, float(value), step=row["round"])

        for row in history:
            show(row)
        yield show
