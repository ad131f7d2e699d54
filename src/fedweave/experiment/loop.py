"""The training loop: it checks what it is given, runs the rounds, and has the report written."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fedweave as fw
from fedweave.aggregators import is_private
from fedweave.data.remote import Data, RemoteData
from fedweave.data.samplers import as_sampler, everyone
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count
from fedweave.experiment import progress as showing
from fedweave.experiment import scores
from fedweave.experiment.ending import Ending
from fedweave.experiment.rounds import Batching, Evaluate, Rounds
from fedweave.experiment.stepping import Run
from fedweave.experiment.storage import folder as files
from fedweave.experiment.storage import manifests
from fedweave.experiment.storage.accounts import Account, amplifying_rate, require_deployable
from fedweave.experiment.storage.folder import Row


@dataclass(frozen=True)
class Result:
    """How a run ended: its `params`, `state`, `history`, `client_states` and `privacy`.

    `history` has a flat dict for each round, as `metrics.jsonl` does.
    """

    params: Any
    state: Any
    history: list[Row]
    client_states: Any
    privacy: "fw.privacy.Spend | None"


def train(
    process: fw.IterativeProcess,
    data: Data,
    rounds: int,
    *,
    batch_size: int = 32,
    epochs: int = 1,
    steps: int | None = None,
    shuffle: bool = True,
    sampler: Callable[[Sequence[str], int], Any] | None = None,
    test: Data | None = None,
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
    With `baselines`, the folder's report sets the model beside training alone and pooled.
    """
    _require_trainable(process, data)
    last = require_count("rounds", rounds, 1)
    every = require_count("evaluate_every", evaluate_every, 1)
    seed = None if seed is None else require_count("seed", seed)
    # Bad arguments are refused before a folder is made, and not after the last round.
    data.batches(batch_size, epochs, steps)
    _require_storable(config or {}, metadata or {})
    if out is None and (resume or tensorboard or baselines):
        raise FedweaveValueError("resume, tensorboard and baselines need a run folder. Give out=.")
    if tensorboard:
        showing.tensorboard_writer()
    chooser = everyone() if sampler is None else as_sampler(sampler)
    aggregator = getattr(process, "aggregator", None)
    if private := is_private(aggregator):
        fw.privacy.spent(aggregator, delta=delta, rounds=0)
        if isinstance(data, RemoteData):
            require_deployable(seed, chooser)
    federated = Rounds(process, data, Batching(batch_size, epochs, steps, bool(shuffle)), seed)
    run = Run(federated, _evaluation(federated, test, evaluate), every)
    if not resume:
        federated.start(warm_start)

    with contextlib.ExitStack() as stack:
        folder = None
        if out is not None:
            settings = manifests.loop_settings(federated, chooser, every, delta)
            warm = warm_start is not None
            manifest = manifests.manifest(federated, test, settings, config or {}, warm)
            config = config or manifests.default_config(settings, last)
            folder = stack.enter_context(files.writing(Path(out), resume, manifest, config))
        if private:
            rate = amplifying_rate(aggregator, chooser, seed is not None)
            path = folder.path if folder else None
            run.account = Account(aggregator, rate, delta, seed is not None, path)
        if folder:
            if isinstance(data, RemoteData):
                data.record(folder.path)
            run.begin(folder, last, warm_start)
            folder.write_config(config or {})
        with contextlib.ExitStack() as shown:
            if progress:
                run.shows.append(shown.enter_context(showing.progress_bar(len(run.history), last)))
            if tensorboard and folder:
                events = showing.tensorboard(folder.path / "tensorboard", run.history)
                run.shows.append(shown.enter_context(events))
            started = time.monotonic()
            for number in range(len(run.history) + 1, last + 1):
                run.advance(number, chooser(data.client_ids, number), number == last)
            run.end(metadata or {})
        if folder:
            seconds = time.monotonic() - started
            Ending(run, folder, test, warm_start, metadata or {}, seconds).write(baselines)
    spend = run.account.spent() if run.account else None
    return Result(federated.params, federated.state, run.history, federated.client_states, spend)


def _require_trainable(process: Any, data: Any) -> None:
    if not isinstance(process, fw.IterativeProcess):
        raise FedweaveTypeError(f"Expected a process, such as fed_avg gives, found {process!r}.")
    if not isinstance(data, Data):
        raise FedweaveTypeError(f"Expected ClientData, such as fw.data.load gives, found {data!r}.")


def _require_storable(config: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    files.as_toml(config)
    for name, text in metadata.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise FedweaveTypeError(f"metadata must map text to text, found {name!r}: {text!r}.")


def _evaluation(rounds: Rounds, test: Any, evaluate: Evaluate | None) -> Evaluate | None:
    if test is None:
        return evaluate
    process = rounds.process
    _require_trainable(process, test)
    if is_private(getattr(process, "aggregator", None)) and not {*test}.isdisjoint(rounds.data):
        raise FedweaveValueError(
            "test has clients that train, and their exact scores would void the privacy guarantee. "
            "Hold out whole clients, with fw.data.split_clients."
        )
    if evaluate is not None:
        return evaluate
    if isinstance(test, RemoteData):
        raise FedweaveTypeError(
            "Sites run only what they approved. Give evaluate=, which calls that."
        )
    if getattr(process, "model", None) is None:
        raise FedweaveTypeError("This process has no .model to score on test. Give evaluate= too.")
    return lambda params: scores.pooled(rounds, params, test)
