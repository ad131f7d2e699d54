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
    """Chooses the backend, the seed and the number of clients for the calls in a `with` block.

    It holds on this thread or task alone. What is not given stays as it is outside the block.

    Args:
        backend: What runs the calls. Outside every block, that is `fw.backends.Compiled()`.
            It is not closed when the block ends.
        seed: Makes `fw.federated_entropy`, and so all noise, repeatable on every backend. With no
            seed, randomness comes from the operating system.
        step: Under a seed, the number of the block's first call. Each later call takes the next
            number, and has random bits of its own.
        num_clients: The number of clients, for calls in which no argument shows it.

    Yields:
        The backend.

    Examples:
        >>> @fw.federated_computation
        ... def count():
        ...     return fw.federated_sum(fw.federated_value(1, fw.CLIENTS))
        >>> with fw.using(fw.backends.Reference(), num_clients=5):
        ...     print(count())
        5
    """
    outer = current()
    if backend is not None and not isinstance(backend, Backend):
        raise FedweaveTypeError(
            f"`backend` must be a backend, such as fw.backends.Reference(), got {backend!r}."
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
