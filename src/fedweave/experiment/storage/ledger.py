"""The privacy ledger: a line for every attempt at a round, on disk before that round runs.

It stands outside the checkpoints, so going back to an earlier one forgets nothing. Where a line
cannot be read, or a round has none, it is charged to every client.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from fedweave.files import append


class Charge(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """With no `clients`, any of them may have taken part. A seeded run has the `cohort`'s hash.

    A round is `simulated` if its run has no seed, but `fw.using` gave its noise one.
    """

    round: Annotated[int, msgspec.Meta(ge=1, le=10**8)]
    clients: list[str] | None
    cohort: str | None = None
    simulated: bool = False


class Ledger:
    """With `replays`, the run is seeded: a round redone on the same cohort is free.

    Nothing is written before the first charge, so a ledger can be read while its run goes on.
    """

    def __init__(self, path: Path | None, replays: bool) -> None:
        self._path, self._replays = path, replays
        self.lines = 0
        self.simulated = False  # whether any round was
        self.restarts = 0  # how often a run went back to redo a round, and paid for it
        self.participations: list[int] = []  # after each attempt, the most that any client has
        self._cohorts: list[str | None] = []  # of each round so far, if known
        self._most = self._anyone = 0
        self._counts: Counter[str] = Counter()
        data = path.read_bytes() if path and path.exists() else b""
        self._torn = data[-1:] not in (b"", b"\n")
        for line in data.splitlines():
            self._add(_parsed(line))

    def charge(self, charge: Charge) -> None:
        if self._path is not None:
            line = b"\n" * self._torn + msgspec.json.encode(charge) + b"\n"
            append(self._path, line, durable=True)
            self._torn = False
        self._add(charge)

    def cover(self, number: int) -> None:
        """Rounds up to `number` have run, whether or not their lines can be read."""
        while len(self._cohorts) < number:
            self._count(None)
            self._cohorts.append(None)

    def _add(self, charge: Charge | None) -> None:
        self.lines += 1
        if charge is None:
            # Seeded, it is a line cut short, whose round never ran, or one that `cover` will meet.
            if not self._replays:
                self.restarts += 1
                self.cover(len(self._cohorts) + 1)
            return
        self.simulated |= charge.simulated
        self.cover(charge.round - 1)
        if charge.round <= len(self._cohorts):
            if self._replays and self._cohorts[charge.round - 1] in (None, charge.cohort):
                return
            self.restarts += 1
            del self._cohorts[charge.round - 1 :]  # The later rounds will differ as well.
        self._count(charge.clients)
        self._cohorts.append(charge.cohort)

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
