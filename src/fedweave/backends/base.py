"""What a backend is, and what it is told of a call."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

from fedweave.backends.entropy import Entropy
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.ir.expressions import Expression
from fedweave.types import Leaves


@dataclass(frozen=True)
class Invocation:
    """One call's circumstances. `client_ids` are known if a cohort was passed.

    If these clients are a stretch of a larger cohort, errors count them from `first_client`.
    """

    entropy: Entropy
    given_clients: int | None = None
    client_ids: Sequence[str] | None = None
    first_client: int = 0

    @property
    def num_clients(self) -> int:
        if self.given_clients is None:
            raise FedweaveValueError(
                "The computation works at the clients, but no argument shows how many there are. "
                "Call it inside `with fw.using(num_clients=...)`."
            )
        return self.given_clients

    def blame(self, error: FedweaveError, position: int) -> None:
        """Names the client at which `error` arose."""
        name = "" if self.client_ids is None else f" ({self.client_ids[position]!r})"
        error.add_context(f"at client {self.first_client + position}{name}")


class Backend(abc.ABC):
    @abc.abstractmethod
    def run(self, program: Expression, arguments: Leaves, invocation: Invocation) -> Leaves:
        """Calls a closed, first-order function on the leaves of its argument.

        A leaf that differs between clients is a column: `column[k]` is that of client `k`.
        """
