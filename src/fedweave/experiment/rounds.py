"""One round of any process, and the row of metrics that it gives.

In a seeded run, every random choice depends on the seed and the round's number alone, so a round
is the same whether or not the run was interrupted before it.
"""

import hashlib
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData
from fedweave.data.remote import Data, RemoteData
from fedweave.errors import FedweaveTypeError
from fedweave.experiment.divergence import Recount, search_for
from fedweave.experiment.storage.checkpoints import Checkpoint
from fedweave.experiment.storage.folder import Row
from fedweave.experiment.storage.weights import load_weights
from fedweave.language.process import fits
from fedweave.learning.weights import names_of
from fedweave.types import containers, values

Evaluate = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Batching:
    batch_size: int
    epochs: int
    steps: int | None
    shuffle: bool


class Rounds:
    """A process, with the server's and the clients' state."""

    def __init__(self, process: Any, data: Data, batching: Batching, seed: int | None) -> None:
        self.process, self.data, self.batching, self.seed = process, data, batching, seed
        self.client_states: Any = None
        if getattr(process, "initialize_client", None) is not None:
            store = data.client_states if isinstance(data, RemoteData) else fw.learning.ClientStates
            self.client_states = store(process)
        self.state: Any = None
        self._state_alone = fits(process.state_type, process.next.type_signature.result)

    @property
    def rows(self) -> ClientData:
        """The data, for what only a simulation may do with it."""
        assert isinstance(self.data, ClientData)
        return self.data

    @property
    def params(self) -> Any:
        return self.process.get_params(self.state) if self.has_params else self.state

    @property
    def has_params(self) -> bool:
        return isinstance(self.process, fw.learning.LearningProcess)

    def start(self, warm_start: Any) -> None:
        with self.seeded("start", 0):
            self.state = self.process.initialize()
        if warm_start is None:
            return
        if not self.has_params:
            raise FedweaveTypeError("A warm start needs a LearningProcess, for its set_params.")
        stored = isinstance(warm_start, str) or hasattr(warm_start, "__fspath__")
        like = self.process.model or self.params
        params = load_weights(warm_start, like) if stored else warm_start
        self.state = self.process.set_params(self.state, params)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.state = checkpoint.state
        if self.client_states is not None:
            arrays = {
                name: checkpoint.client_states[name] for name in dir(checkpoint.client_states)
            }
            self.client_states = self.client_states.from_arrays(self.process, arrays)

    def snapshot(self, history: list[Row], ledger_lines: int) -> Checkpoint:
        arrays = () if self.client_states is None else self.client_states.to_arrays()
        return Checkpoint(self.state, history, ledger_lines, arrays)

    def advance(self, number: int, ids: Sequence[str]) -> tuple[Row, Recount | None]:
        """The round's metrics and, if it left clients out, any way to find them."""
        order = secrets.randbits(63) if self.seed is None else self._derived("shuffle", number)
        before, store = self.state, self.client_states
        with self.seeded("round", number):
            result = self._next(before, ids, order)
        if self._state_alone:
            self.state = result
            return {}, None
        self.state, metrics, *after = containers.unpack(result)[2]  # type: ignore[index]
        if store is not None:
            store.put(ids, after[0])  # A client that was left out has kept its state.

        def recount(some: Sequence[str]) -> int:
            with fw.using(seed=0):  # so that the run's own draws stay as they are
                again = containers.unpack(self._next(before, some, order))[2]  # type: ignore[index]
            return row_of(again[1])["num_non_finite"]

        row = row_of(metrics)
        if not row.get("num_non_finite") or isinstance(self.data, RemoteData):
            return row, None
        return row, search_for(self.process, self.rows, recount, ids, row["num_non_finite"])

    def _next(self, state: Any, ids: Sequence[str], order: int | None) -> Any:
        batching, store = self.batching, self.client_states
        cohort = self.data.select(ids).batches(
            batching.batch_size,
            batching.epochs,
            batching.steps,
            order if batching.shuffle else None,
        )
        return self.process.next(state, cohort, *([] if store is None else [store.get(ids)]))

    def evaluated(self, evaluate: Evaluate, number: int) -> Row:
        params = self.params
        with self.seeded("evaluation", number):
            row = row_of(evaluate(params))
        return {f"test_{name.removeprefix('test_')}": value for name, value in row.items()}

    def seeded(self, purpose: str, number: int) -> AbstractContextManager[Any]:
        return fw.using(seed=self._derived(purpose, number))

    def _derived(self, purpose: str, number: int) -> int | None:
        if self.seed is None:
            return None
        digest = hashlib.sha256(f"{purpose} {self.seed} {number}".encode()).digest()
        return int.from_bytes(digest[:7])


def row_of(metrics: Any) -> Row:
    """Metrics as a flat JSON object. What is not finite is None."""
    type_ = fw.infer_type(metrics)
    leaves = values.flatten(metrics, type_, "metrics", lambda leaf, *_: np.asarray(leaf))
    return dict(zip(names_of(type_), map(_plain, leaves), strict=True))


def _plain(array: Any) -> Any:
    if array.ndim:
        return [_plain(array[index, ...]) for index in range(len(array))]
    if array.dtype.kind in "biuUO":
        return array.item()
    number = float(str(array))  # a float32's own digits, and not those of its float64
    return number if math.isfinite(number) else None
