"""What a site keeps on its disk: its audit log, its ledgers, and the results that stay with it.

Whatever leaves is in the log first. The log is also the site's memory of what its operator approved
and which calls it has answered, so a restart neither asks again nor answers twice. It also
counts each ledger's charges, so a ledger that was lost or replaced by an older copy is noticed.
"""

import contextlib
import datetime
import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec

from fedweave.compiler.storage import envelope, records
from fedweave.deploy.protocol.messages import Kept, Values, Violation
from fedweave.deploy.site.ledger import SiteLedger, read_ledger, write_ledger
from fedweave.errors import FedweaveError, FedweaveRuntimeError, FedweaveValueError
from fedweave.files import append, write_atomically
from fedweave.names import printable, quoted

VERSION = 1
AUDIT, KEPT, LEDGERS = "audit.jsonl", "kept", "ledgers"


class Entry(msgspec.Struct, omit_defaults=True):
    """`event` is "approved", "began", "private", or the kind of a message that was sent."""

    version: int
    time: str
    event: str
    run: str = ""
    manifest: str = ""
    program: str = ""
    call: str = ""
    phase: int | None = None
    bytes: int = 0
    sha256: str = ""
    content: list[str] = []


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.approved, self.calls = set[str](), set[str]()
        self.counts = Counter[tuple[str, str]]()  # of calls, by run and program
        self.private = defaultdict[str, set[str]](set)  # the calls that a proof covered, by program
        self._charged = Counter[str]()  # of calls, by the name of the data
        self._torn = False

    @property
    def has_ledgers(self) -> bool:
        return bool(self._charged) or any((self.path / LEDGERS).glob("*.json"))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise FedweaveRuntimeError(f"Another site is using {printable(self.path)}.") from None
        with lock, open(self.path / AUDIT, "a+b") as log:
            log.seek(0)
            self.counts.clear()
            self._charged.clear()
            for line in log:
                self._torn = not line.endswith(b"\n")
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # cut short by a crash
                    self._remember(msgspec.json.decode(line, type=Entry))
            yield

    def audit(self, event: str, durable: bool = True, **fields: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = Entry(VERSION, now, event, **fields)
        append(self.path / AUDIT, b"\n" * self._torn + msgspec.json.encode(entry) + b"\n", durable)
        self._torn = False
        self._remember(entry)

    def ledger(self, data: str) -> SiteLedger | None:
        path = self._ledger(data)
        found = read_ledger(path) if path.exists() else None
        if (found.calls if found else 0) < self._charged[data] or (found and found.data != data):
            raise FedweaveValueError(
                f"The audit log has charges to the data {quoted(data)} that the privacy ledger "
                f"{printable(path)} lacks. Restore that file."
            )
        return found

    def record(self, ledger: SiteLedger) -> None:
        (self.path / LEDGERS).mkdir(exist_ok=True)
        write_ledger(self._ledger(ledger.data), ledger)

    def propose(self, run: str, call: str, results: Values) -> None:
        """They become the site's state only if a later call names them."""
        (folder := self._kept(run)).mkdir(parents=True, exist_ok=True)
        write_atomically(folder / call, envelope.seal(results.leaves, results.blobs).pieces)

    def kept(self, run: str, wanted: Kept) -> Values:
        try:
            with open(self._kept(run) / wanted.call, "rb") as file:
                _, leaves, blobs = envelope.unseal(file, list[records.Leaf])
        except (OSError, FedweaveError):
            raise Violation(f"This site has lost its state from the call {wanted.call}.") from None
        return Values(leaves[wanted.result : wanted.result + 1], blobs)

    def keep_only(self, run: str, calls: Collection[str]) -> None:
        for file in self._kept(run).glob("*"):
            if file.name not in calls:
                file.unlink()

    def _kept(self, run: str) -> Path:
        return self.path / KEPT / _file_name(run)

    def _ledger(self, data: str) -> Path:
        return self.path / LEDGERS / f"{_file_name(data)}.json"

    def _remember(self, entry: Entry) -> None:
        if entry.version != VERSION:
            raise FedweaveValueError(
                f"{printable(self.path / AUDIT)} is from a later release. Upgrade Fedweave."
            )
        if entry.event == "approved":
            self.approved.add(entry.manifest)
        elif entry.event == "began":
            self.calls.add(entry.call)
            self.counts[entry.run, entry.program] += 1
        elif entry.event == "private":
            self.private[entry.program].add(entry.call)
            self._charged.update(entry.content)


def _file_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
