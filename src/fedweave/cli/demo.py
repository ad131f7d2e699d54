"""`fedweave demo`: FedAvg on real handwritten digits."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from fedweave.errors import FedweaveValueError


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for metrics.jsonl.")
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Decides the split, the weights and cohorts.")
    ] = 0,
) -> None:
    """Train on handwritten digits with federated averaging."""
    started = time.perf_counter()
    with _recording(out) as record:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        from fedweave.cli.digits import COHORT, ROUNDS, Digits

        digits = Digits(seed)
        sizes = [len(digits.train[client]) for client in digits.train]
        print(
            f"{sum(sizes):,} handwritten digits, spread over {len(sizes)} clients that hold "
            f"{min(sizes)} to {max(sizes)} each. {COHORT} clients train in each round."
        )
        status = TextColumn("{task.description}", markup=False)
        with Progress("Round", MofNCompleteColumn(), BarColumn(), status) as progress:
            bar = progress.add_task("compiling", total=ROUNDS)
            for row in digits.rounds():
                record(row)
                summary = f"loss {row['loss']:.3f}, held-out accuracy {row['test_accuracy']:.1%}"
                progress.update(bar, advance=1, description=summary)
    print(
        f"Accuracy on {len(digits.test['held out'])} held-out images: {row['test_accuracy']:.1%}, "
        f"in {time.perf_counter() - started:.1f} s."
    )
    if out is not None:
        print(f"Metrics: {typer.format_filename(out / 'metrics.jsonl')}")


@contextlib.contextmanager
def _recording(out: Path | None) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function that adds a line to `metrics.jsonl`, at once, so that a kill loses none."""
    if out is None:
        yield lambda row: None
        return
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedweaveValueError(f"{out} already exists. Give --out a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    with (out / "metrics.jsonl").open("x") as file:
        yield lambda row: print(json.dumps(row), file=file, flush=True)
