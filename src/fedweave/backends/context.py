"""`using`: the backend, the seed and the number of clients for the calls in a block."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from fedweave.backends.base import Backend
from fedweave.backends.compiled import Compiled
from fedweave.backends.entropy import Entropy
from fedweave.errors import FedweaveTypeError, require_count


@dataclass(frozen=True)
class Context:
    backend: Backend
    seed: int | None = None
    steps: Iterator[int] | None = None
    num_clients: int | None = None

    def next_step(self) -> int:
        return 0 if self.steps is None else next(self.steps)

    def next_entropy(self) -> Entropy:
        return Entropy() if self.seed is None else Entropy.seeded(self.seed, self.next_step())


_DEFAULT = Context(Compiled())
_context: ContextVar[Context] = ContextVar("context")


def current() -> Context:
    return _context.get(_DEFAULT)


@contextlib.contextmanager
def using(
    backend: Backend | None = None,
    *,
    seed: int | None = None,
    step: int = 0,
    num_clients: int | None = None,
) -> Iterator[Backend]:
    """Runs the calls in this block, on this thread or task, on `backend`.

    With a `seed`, entropy is repeatable: the first call takes `step`, and each later one the next.
    `num_clients` serves calls in which no argument shows it. What is not given stays as it is
    outside the block.
    """
    outer = current()
    if backend is not None and not isinstance(backend, Backend):
        raise FedweaveTypeError(
            f"Expected a backend, such as fw.backends.Reference(), found {backend!r}."
        )
    step = require_count("step", step)
    context = Context(
        backend or outer.backend,
        outer.seed if seed is None else require_count("seed", seed),
        outer.steps if seed is None and not step else itertools.count(step),
        outer.num_clients if num_clients is None else require_count("num_clients", num_clients),
    )
    token = _context.set(context)
    try:
        yield context.backend
    finally:
        _context.reset(token)
