"""The clients of one analysis. Every call of it is answered by the same ones, or it fails."""

import dataclasses
from typing import Any

import numpy as np

from fedweave.analytics.protection import Protection, resolved
from fedweave.clients import Clients, as_clients
from fedweave.errors import FedweaveRuntimeError, FedweaveValueError
from fedweave.frames.frame import Derived, Frame
from fedweave.names import listed
from fedweave.stats.pooling.blueprints import Blueprint
from fedweave.stats.pooling.queries import Query


class Pool:
    """`warnings` gathers what the analysis's reader must be told."""

    def __init__(self, data: Any, protection: Protection | None) -> None:
        self.clients, self.protection = as_clients(data), resolved(protection)
        self.warnings, self._is_settled = list[str](), False
        self.singly = False  # whether clients that are all asked at once must be told apart
        if self.protection.budget:
            raise FedweaveValueError(
                "fw.stats does not offer differential privacy. Give protection=None or "
                "fw.analytics.secure(), or use fw.analytics for private counts and means."
            )
        if not self.clients.client_ids:
            raise FedweaveValueError("The data has no clients.")

    def open(self, table: Derived, *queries: Query, calls: int = 1) -> "PooledTable":
        """Once the clients will answer each query about this table `calls` times."""
        pooled = PooledTable(
            self, self.clients.derive(table), self.singly and isinstance(table, Frame)
        )
        pooled.clients.request([*map(pooled.request_for, queries)], calls)
        return pooled

    def run(self, clients: Clients, blueprint: Blueprint, *arguments: Any) -> Any:
        result = clients.run(blueprint.computation, *arguments)
        if (missed := clients.missed()) and self._is_settled:
            raise FedweaveRuntimeError(
                f"{listed(missed)} dropped out during the analysis, whose sums would then be of "
                "different rows. Run it again."
            )
        if missed:
            self.warnings.append(f"{listed(missed)} did not answer, and so took no part.")
            self.clients = self.clients.select(n for n in self.clients if n not in missed)
        self._is_settled = True
        return result


@dataclasses.dataclass(frozen=True)
class PooledTable:
    """A table that each client has derived from its rows."""

    pool: Pool
    clients: Clients
    singly: bool
    position: int = -1  # of the one client that counts

    def total(self, query: Query, **given: Any) -> dict[str, Any]:
        given |= {"only": self.position} if self.singly else {}
        totals = self.pool.run(self.clients, *self.request_for(query), given)
        return {name: np.asarray(total) for name, total in totals.items()}

    def only(self, client: str) -> "PooledTable":
        """A real site answers no call to itself alone, so all are asked and the rest send zeros."""
        if self.singly:
            return dataclasses.replace(self, position=self.clients.client_ids.index(client))
        return dataclasses.replace(self, clients=self.clients.select([client]))

    def request_for(self, query: Query) -> tuple[Blueprint, Any]:
        about = str(self.clients.batch_type), self.pool.protection.secure, self.singly
        return Blueprint(query, *about), self.clients.batches(query.batch_size)
