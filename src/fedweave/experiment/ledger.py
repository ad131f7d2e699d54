"""The privacy ledger: a line for every attempt at a round, on disk before that round runs.

It stands outside the checkpoints, so going back to an earlier one forgets nothing. Where a line
cannot be read, it is charged to every client.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from fedweave.files import append


class Charge(msgspec.Struct, forbid_unknown_fields=True):
    """With no `clients`, any of them may have taken part."""

    round: Annotated[int, msgspec.Meta(ge=1, le=10**8)]
    clients: list[str] | None


class Ledger:
    """With `replays`, the run is seeded: a redone round releases the same bits, and is free."""

    def __init__(self, path: Path | None, replays: bool) -> None:
        self._path, self._replays = path, replays
        self.lines = 0
        self.restarts = 0  # how often a run went back to redo a round
        self.participations: list[int] = []  # after each attempt, the most that any client has
        self._most = 0
        self._last = self._anyone = 0
        self._counts: Counter[str] = Counter()
        if path is not None:
            data = path.read_bytes() if path.exists() else b""
            append(path, b"\n" if data[-1:] not in (b"", b"\n") else b"")
            for line in data.splitlines():
                self._add(_parsed(line))

    def charge(self, number: int, clients: Sequence[str] | None) -> None:
        charge = Charge(number, None if clients is None else list(clients))
        if self._path is not None:
            append(self._path, msgspec.json.encode(charge) + b"\n", durable=True)
        self._add(charge)

    def _add(self, charge: Charge | None) -> None:
        self.lines += 1
        redone = charge is None or charge.round <= self._last
        if not self._replays:
            self.restarts += redone
            self._count(None if charge is None else charge.clients)
        elif charge is not None and not redone:
            for _ in range(self._last + 1, charge.round):  # the rounds whose lines are damaged
                self._count(None)
            self._count(charge.clients)
        if charge is not None and not (redone and self._replays):
            self._last = charge.round

    def _count(self, clients: Sequence[str] | None) -> None:
        self._anyone += clients is None
        self._counts.update(clients)
        self._most = max([self._most, *(self._counts[client] for client in clients or ())])
        self.participations.append(self._anyone + self._most)


def _parsed(line: bytes) -> Charge | None:
    try:
        return msgspec.json.decode(line, type=Charge)
    except (msgspec.DecodeError, UnicodeError):
        return None
