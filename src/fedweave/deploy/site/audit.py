"""A site's audit log: a hash chain of what it approved and sent, which is also its memory.

The chain's head after a line is the SHA-256 of the head before it and that line. Each entry holds
the head before it, so a line that is changed, added or removed shows at the next entry. Every line
counts, even one that a crash cut short or that release 0.1.0 wrote. A new file begins with a
`carried` entry, which goes on from the last file's head and holds all that the site must remember.
"""

import contextlib
import datetime
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec

from fedweave.errors import FedweaveValueError
from fedweave.files import append, write_atomically, writing_to
from fedweave.names import printable

AUDIT = "audit.jsonl"
VERSION, CARRIED_VERSION = 1, 2  # Release 0.1.0 would forget what is carried, so it must refuse it.


class SiteMemory(msgspec.Struct, forbid_unknown_fields=True):
    """What a site must not forget at a restart."""

    approvals: dict[str, set[str]] = {}  # each manifest's policies. "" is any, from release 0.1.0.
    calls: set[str] = set()
    counts: dict[str, dict[str, int]] = {}  # of calls, by run and then by program
    private: dict[str, set[str]] = {}  # the calls that a proof covered, by program
    charged: dict[str, int] = {}  # of calls, by the name of the data
    data: dict[str, str] = {}  # the fingerprint of the rows that each run began with

    def count(self, run: str, program: str) -> int:
        return self.counts.get(run, {}).get(program, 0)

    def note(self, entry: "Entry") -> None:
        if entry.event == "approved":
            self.approvals.setdefault(entry.manifest, set()).add(entry.policy)
        elif entry.event == "began":
            self.calls.add(entry.call)
            count = self.count(entry.run, entry.program)
            self.counts.setdefault(entry.run, {})[entry.program] = count + 1
        elif entry.event == "data":
            self.data[entry.run] = entry.sha256
        elif entry.event == "private":
            self.private.setdefault(entry.program, set()).add(entry.call)
            self.charged = {**Counter(self.charged) + Counter(entry.content)}


class Entry(msgspec.Struct, omit_defaults=True):
    """`event` is "approved", "data", "began", "private", "carried", or a message's kind."""

    version: int
    time: str
    event: str
    run: str = ""
    manifest: str = ""
    policy: str = ""
    program: str = ""
    call: str = ""
    phase: int | None = None
    bytes: int = 0
    sha256: str = ""
    content: list[str] = []
    memory: SiteMemory | None = None
    previous: str | None = None  # the chain's head


class ChainLink(NamedTuple):
    """A line, with the chain's head on each side of it."""

    entry: Entry | None  # None if it was cut short
    before: str
    after: str
    is_whole: bool


class AuditLog:
    """Another process may rotate it at any time."""

    def __init__(self, folder: Path) -> None:
        self.path, self.memory = folder / AUDIT, SiteMemory()
        self._lock = filelock.FileLock(folder / ".audit.lock")
        self._head, self._is_whole, self._stamp = "", True, self._file_stamp()

    def read(self) -> None:
        with self._lock:
            self.memory = self._walked()

    def add(self, event: str, durable: bool = True, **fields: Any) -> None:
        with self._lock:
            if not self._file_stamp()[1] and self._head:  # It was moved away, or emptied.
                self._begin_again()
            if self._file_stamp() != self._stamp:
                self._walked()
            entry = _entry(VERSION, event, previous=self._head, **fields)
            line = msgspec.json.encode(entry)
            append(self.path, b"\n" * (not self._is_whole) + line + b"\n", durable)
            self._head, self._is_whole = _extended(self._head, line), True
            self._stamp = self._file_stamp()
        self.memory.note(entry)

    def rotate(self) -> Path:
        """Returns the file that now has the entries so far. At no moment is there no log."""
        with self._lock:
            self.memory = self._walked()
            now = datetime.datetime.now(datetime.UTC)
            archive = self.path.with_name(f"audit-{now:%Y%m%dT%H%M%S.%fZ}.jsonl")
            with writing_to(archive):
                os.link(self.path, archive)
            try:
                self._begin_again()
            except OSError:
                archive.unlink()
                raise
        return archive

    def _begin_again(self) -> None:
        entry = _entry(CARRIED_VERSION, "carried", memory=self.memory, previous=self._head)
        write_atomically(self.path, [msgspec.json.encode(entry, order="deterministic"), b"\n"])

    def _walked(self) -> SiteMemory:
        memory, self._head, self._is_whole = SiteMemory(), "", True
        for link in chain_of(self.path) if self.path.exists() else ():
            self._head, self._is_whole = link.after, link.is_whole
            if link.entry:
                memory = link.entry.memory or memory
                memory.note(link.entry)
        self._stamp = self._file_stamp()
        return memory

    def _file_stamp(self) -> tuple[int, int]:
        with contextlib.suppress(FileNotFoundError):
            return (found := self.path.stat()).st_ino, found.st_size
        return 0, 0


def chain_of(path: Path) -> Iterator[ChainLink]:
    head = ""
    with open(path, "rb") as file:
        for number, line in enumerate(file):
            entry = None
            with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                entry = msgspec.json.decode(line, type=Entry)
            if entry and entry.version != (CARRIED_VERSION if entry.memory else VERSION):
                raise FedweaveValueError(
                    f"{printable(path)} is from a later release. Upgrade Fedweave."
                )
            before = entry.previous or "" if entry and entry.memory and not number else head
            head = _extended(before, line.removesuffix(b"\n"))
            yield ChainLink(entry, before, head, line.endswith(b"\n"))


def _entry(version: int, event: str, **fields: Any) -> Entry:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return Entry(version, now, event, **fields)


def _extended(head: str, line: bytes) -> str:
    return hashlib.sha256(head.encode() + line).hexdigest()
