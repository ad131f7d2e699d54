"""What a site keeps on its disk: its audit log, its ledgers, and the results that stay with it.

Whatever leaves is in the log first. The log is also the site's memory of what its operator approved
and which calls it has answered, so a restart neither asks again nor answers twice. It also
counts each ledger's charges, so a ledger that was lost or replaced by an older copy is noticed.
"""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from fedweave.compiler.storage import envelope, records
from fedweave.deploy.protocol.messages import Kept, Values, Violation
from fedweave.deploy.site.audit import AuditLog
from fedweave.deploy.site.ledger import SiteLedger, read_ledger, write_ledger
from fedweave.errors import FedweaveError, FedweaveRuntimeError, FedweaveValueError
from fedweave.files import write_atomically
from fedweave.names import printable, quoted

KEPT, LEDGERS = "kept", "ledgers"


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.log = path, AuditLog(path)

    @property
    def has_ledgers(self) -> bool:
        return bool(self.log.memory.charged) or any((self.path / LEDGERS).glob("*.json"))

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise FedweaveRuntimeError(f"Another site is using {printable(self.path)}.") from None
        with lock:
            self.log.read()
            yield

    def ledger(self, data: str) -> SiteLedger | None:
        path = self._ledger(data)
        found = read_ledger(path) if path.exists() else None
        charged = self.log.memory.charged.get(data, 0)
        if (found.calls if found else 0) < charged or (found and found.data != data):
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


def _file_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
