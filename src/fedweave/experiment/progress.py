"""Callbacks that show a run as it goes: a progress bar, and TensorBoard."""

from pathlib import Path
from typing import Any

from fedweave import extras
from fedweave.experiment.callbacks import Callback, TrainingStep
from fedweave.experiment.history import Row

_SHOWN = ("loss", "test_auc", "test_accuracy", "test_r2", "test_loss")


class ProgressBar(Callback):
    def __init__(self, done: int, rounds: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        columns = "Round", MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._bar = self._progress.add_task("compiling", total=rounds, completed=done)
        self._latest: Row = {}
        self._progress.start()

    def on_round(self, step: TrainingStep) -> None:
        latest = self._latest = self._latest | step.metrics
        figures = [f"{k} {latest[k]:.4g}" for k in _SHOWN if isinstance(latest.get(k), float)]
        self._progress.update(self._bar, completed=step.round, description=", ".join(figures[:2]))

    def on_end(self, step: TrainingStep) -> None:
        self.on_round(step)
        self.close()  # before the report, whose warnings would else be drawn over

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


class TensorBoard(Callback):
    """Starts the events afresh from `history`, so that a redone round is plotted once."""

    def __init__(self, run: Path, history: list[Row]) -> None:
        folder = run / "tensorboard"
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = tensorboard_writer()(str(folder))
        for row in history:
            self._write(row["round"], row)

    def on_round(self, step: TrainingStep) -> None:
        self._write(step.round, step.metrics)

    def on_end(self, step: TrainingStep) -> None:
        written = step._history[-1]
        self._write(step.round, {k: v for k, v in step.metrics.items() if k not in written})

    def close(self) -> None:
        self._writer.close()

    def _write(self, number: int, row: Row) -> None:
        for name, value in row.items():
            if name != "round" and isinstance(value, int | float):
                self._writer.add_scalar(name, float(value), step=number)


def tensorboard_writer() -> Any:
    return extras.require("tensorboard.summary", "Writing events").Writer
