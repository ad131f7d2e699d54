"""The training loop.

A round is charged to the ledger, run, checkpointed and then reported, in that order. So whenever
the run is killed, the ledger holds at least what was released. A checkpoint's history never has
the evaluation that only a last round gets, so a run that is extended equals one that never stopped.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

import fedweave as fw
from fedweave.aggregators import is_private, is_secure
from fedweave.data import ClientData
from fedweave.data.samplers import Sampler, as_sampler, everyone
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count
from fedweave.experiment import folder as files
from fedweave.experiment import progress as showing
from fedweave.experiment.accounts import Account, recorded
from fedweave.experiment.checkpoints import Checkpoints
from fedweave.experiment.folder import Manifest, Row, RunFolder, Summary
from fedweave.experiment.rounds import Batching, Evaluate, Rounds
from fedweave.experiment.weights import save_weights
from fedweave.files import append
from fedweave.privacy.nests import private_layer

_CHECKPOINT_SHARE = 0.1  # of a run's time, at most, unless each round must be kept
_EVALUATION_ROWS = 256


@dataclass(frozen=True)
class Result:
    """`history` has a flat dict for each round, as `metrics.jsonl` does."""

    params: Any
    state: Any
    history: list[Row]
    client_states: Any
    privacy: "fw.privacy.Spend | None"


def train(
    process: fw.IterativeProcess,
    data: ClientData,
    rounds: int,
    *,
    batch_size: int = 32,
    epochs: int = 1,
    steps: int | None = None,
    shuffle: bool = True,
    sampler: Callable[[Sequence[str], int], Any] | None = None,
    test: ClientData | None = None,
    evaluate: Evaluate | None = None,
    evaluate_every: int = 10,
    seed: int | None = None,
    delta: float = 1e-6,
    warm_start: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    baselines: bool = False,
    progress: bool = True,
    tensorboard: bool = False,
    config: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Result:
    """Runs `process.next(state, cohort)` up to round `rounds`, on the clients that `sampler` picks.

    The process's model is scored on `test`, or `evaluate(params)` gives metrics, every so many
    rounds and after the last. `out` is a new run folder or, with `resume`, one to go on in.
    `config` is recorded there and compared on resuming, and `metadata` is stored with the weights.
    """
    _require_trainable(process, data)
    rounds, every = (
        require_count("rounds", rounds, 1),
        require_count("evaluate_every", evaluate_every, 1),
    )
    seed = None if seed is None else require_count("seed", seed)
    data.batches(batch_size, epochs, steps)  # Bad arguments are refused before a folder is made.
    if out is None and (resume or tensorboard):
        raise FedweaveValueError("resume and tensorboard need a run folder. Give out= as well.")
    if tensorboard:
        showing.tensorboard_writer()
    chooser = everyone() if sampler is None else as_sampler(sampler)
    aggregator = getattr(process, "aggregator", None)
    if private := is_private(aggregator):
        fw.privacy.spent(aggregator, delta=delta, rounds=0)
    batching = Batching(batch_size, epochs, steps, bool(shuffle))
    run = _Run(
        Rounds(process, data, batching, seed), _evaluation(process, data, test, evaluate), every
    )
    if not resume:
        run.rounds.start(warm_start)

    with contextlib.ExitStack() as stack:
        if out is not None:
            settings = asdict(batching) | {"seed": seed, "evaluate_every": every}
            settings |= _claims(chooser, len(data), aggregator if private else None, delta)
            manifest = _manifest(process, [data, test], settings, config or {})
            written = config or {
                "rounds": rounds,
                **{k: v for k, v in settings.items() if v is not None},
            }
            run.folder = stack.enter_context(files.writing(Path(out), resume, manifest, written))
            run.checkpoints = Checkpoints(run.folder.path / files.CHECKPOINTS, process.state_type)
        if private:
            run.account = Account(
                aggregator, chooser, delta, seed is not None, None if out is None else Path(out)
            )
        run.begin(rounds, warm_start)
        if progress:
            run.shows.append(stack.enter_context(showing.progress_bar(len(run.history), rounds)))
        if tensorboard and run.folder:
            events = showing.tensorboard(run.folder.path / "tensorboard", run.history)
            run.shows.append(stack.enter_context(events))
        for number in range(len(run.history) + 1, rounds + 1):
            # A redone round costs privacy unless it is seeded.
            keep = number == rounds or (private and seed is None)
            run.advance(number, chooser(data.client_ids, number), len(data), keep)
        return run.end(process, metadata or {})


class _Run:
    def __init__(self, rounds: Rounds, evaluate: Evaluate | None, every: int) -> None:
        self.rounds, self._evaluate, self._every = rounds, evaluate, every
        self.history: list[Row] = []
        self.folder: RunFolder | None = None
        self.checkpoints: Checkpoints | None = None
        self.account: Account | None = None
        self.shows: list[showing.Show] = []
        self._due = 0.0

    def begin(self, rounds: int, warm_start: Any) -> None:
        if self.folder is None or self.checkpoints is None:
            return
        if checkpoint := self.checkpoints.newest():
            if len(checkpoint.history) > rounds:
                raise FedweaveValueError(
                    f"{self.folder.path} has {len(checkpoint.history)} rounds already, "
                    f"so it cannot end at {rounds}."
                )
            self.rounds.restore(checkpoint)
            self.history = checkpoint.history
            if self.account:
                self.account.require_lines(checkpoint.ledger_lines)
        elif self.folder.history:
            raise FedweaveValueError(f"{self.folder.path} has no checkpoint left to resume from.")
        else:
            if self.rounds.state is None:
                self.rounds.start(warm_start)
            self._checkpoint()
        # From here on, these would understate what the run has spent.
        for name in (files.SUMMARY, files.REPORT):
            (self.folder.path / name).unlink(missing_ok=True)
        self.folder.write_history(self.history)

    def advance(self, number: int, cohort: Sequence[str], population: int, keep: bool) -> None:
        if self.account:
            self.account.charge(number, cohort, population)
        row: Row = {"round": number}
        row |= self.rounds.advance(number, cohort) | row
        if self.account is None:  # Under DP, not even the size of a cohort is released.
            row["clients"] = len(cohort)
        elif number.bit_count() == 1:  # Accounting takes longer than most rounds.
            row |= _spend_row(self.account.spent(number))
        if self._evaluate and number % self._every == 0:
            row |= self.rounds.evaluated(self._evaluate, number)
        if row.get("num_non_finite") and not row.get("num_examples"):
            warnings.warn(_DIVERGED, stacklevel=3)
        self.history.append(row)
        if keep or time.monotonic() >= self._due:
            self._checkpoint()
        if self.folder:
            append(self.folder.path / files.METRICS, msgspec.json.encode(row) + b"\n")
        for show in self.shows:
            show(row)

    def end(self, process: Any, metadata: Mapping[str, str]) -> Result:
        last, spend = self.history[-1], self.account.spent() if self.account else None
        if self._evaluate and last["round"] % self._every:
            last |= self.rounds.evaluated(self._evaluate, last["round"])
        last |= _spend_row(spend) if spend else {}
        for show in self.shows:
            show(last)
        params = self.rounds.params
        if self.folder:
            self.folder.write_history(self.history)
            if self.rounds.has_params:
                save_weights(params, self.folder.path / files.MODEL, metadata)
            self.folder.write_summary(_summary(process, len(self.history), spend))
        return Result(params, self.rounds.state, self.history, self.rounds.client_states, spend)

    def _checkpoint(self) -> None:
        if self.checkpoints:
            started, lines = time.monotonic(), self.account.ledger.lines if self.account else 0
            self.checkpoints.save(self.rounds.snapshot(self.history, lines))
            self._due = started + (time.monotonic() - started) / _CHECKPOINT_SHARE


_DIVERGED = "No client's update was finite. Lower the learning rate, or look for NaN in the data."


def _require_trainable(process: Any, data: Any) -> None:
    if not isinstance(process, fw.IterativeProcess):
        raise FedweaveTypeError(f"Expected a process, such as fed_avg gives, found {process!r}.")
    if not isinstance(data, ClientData):
        raise FedweaveTypeError(f"Expected ClientData, such as fw.data.load gives, found {data!r}.")


def _evaluation(
    process: Any, data: ClientData, test: Any, evaluate: Evaluate | None
) -> Evaluate | None:
    if test is None:
        return evaluate
    _require_trainable(process, test)
    if is_private(getattr(process, "aggregator", None)) and not {*test}.isdisjoint(data):
        raise FedweaveValueError(
            "test has clients that train, and their exact scores would void the privacy guarantee. "
            "Hold out whole clients, with fw.data.split_clients."
        )
    if evaluate is not None:
        return evaluate
    if (model := getattr(process, "model", None)) is None:
        raise FedweaveTypeError("This process has no .model to score on test. Give evaluate= too.")
    pooled, cohort = fw.learning.evaluation(model), test.batches(_EVALUATION_ROWS)
    return lambda params: pooled(params, cohort)


def _claims(sampler: Sampler, population: int, private: Any, delta: float) -> dict[str, Any]:
    """What the ledger's account rests on, which must not change in mid-run."""
    claims = {
        "cohort_size": sampler.expected_size(population),
        "sampling_rate": sampler.sampling_rate,
        "secret_cohorts": sampler.secret,
        "sampler_seed": getattr(sampler, "seed", None),
    }
    if private is not None:
        layer = private_layer(private)
        claims |= {"noise_multiplier": float(layer.noise_multiplier), "delta": float(delta)}
        claims["restart_every"] = getattr(layer, "restart_every", None)
    return claims


def _manifest(process: Any, sets: list[Any], settings: Row, config: Mapping[str, Any]) -> Manifest:
    try:
        program = fw.compiler.content_hash(process.next)
    except fw.FedweaveError:  # A round that cannot be saved can still be trained.
        program = None
    declared = {
        k: v for k, v in files.flattened(config).items() if k.rpartition(".")[2] != "rounds"
    }
    data = " ".join(each.fingerprint for each in sets if each is not None)
    return Manifest.of({"loop": settings} | declared, data, program)


def _spend_row(spend: "fw.privacy.Spend") -> Row:
    privacy = recorded(spend)
    return {"epsilon": privacy.epsilon, "delta": privacy.delta}


def _summary(process: Any, rounds: int, spend: "fw.privacy.Spend | None") -> Summary:
    phases = fw.explain(process).phases
    down = [item.bytes for phase in phases for item in phase.broadcast]
    up = [item.bytes for phase in phases for upload in phase.uploads for item in upload.items]
    sizes = [None if None in side else sum(filter(None, side)) for side in (down, up)]
    secure = is_secure(getattr(process, "aggregator", None))
    return Summary(rounds, sizes[0], sizes[1], secure, recorded(spend) if spend else None)
