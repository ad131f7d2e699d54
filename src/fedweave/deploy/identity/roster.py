"""The list of a federation's parties, with their certificates. Each party keeps a copy."""

import contextlib
import os
import threading
import tomllib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import msgspec
import tomli_w

from fedweave.deploy.identity.keys import Certificate, PathLike
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.files import write_atomically
from fedweave.names import listed, printable, quoted

VERSION = 1

Role = Literal["coordinator", "site", "revoked"]

_MOST_BYTES = 16 << 20
_READING = threading.RLock()  # gRPC's threads look at a roster too


class _Party(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    role: Role
    certificate: str


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    parties: list[_Party] = []


class Roster:
    """The roster in a TOML file. A running party sees changes to the file."""

    def __init__(self, path: PathLike) -> None:
        self.path, self._stamp = Path(path), self._stamp_of(Path(path))
        self.parties: list[tuple[Role, Certificate]] = self._read()
        self._warned: object = ()

    @classmethod
    def create(cls, path: PathLike, coordinator: PathLike) -> "Roster":
        """A new roster, with the coordinator's certificate and no site."""
        if Path(path).exists():
            raise FedweaveValueError(f"{printable(path)} exists already, and has its coordinator.")
        _write(Path(path), [("coordinator", Certificate.read(coordinator))])
        return cls(path)

    def add(self, certificate: PathLike) -> Certificate:
        """Admits a site. One that was revoked may come back under its name, with a new key."""
        new = Certificate.read(certificate)
        with self._edited() as parties:
            for role, other in parties:
                if other.pem == new.pem and role == "revoked":
                    raise FedweaveValueError(
                        f"That key was revoked. {quoted(new.name)} needs a new one."
                    )
                if other.name == new.name and role != "revoked":
                    raise FedweaveValueError(f"The roster has {quoted(new.name)} already.")
            parties.append(("site", new))
        return new

    def revoke(self, name: str) -> None:
        with self._edited() as parties:
            if name not in (names := [each.name for role, each in parties if role == "site"]):
                raise FedweaveValueError(f"There is no site {quoted(name)}, among {listed(names)}.")
            parties[:] = [("revoked" if c.name == name else role, c) for role, c in parties]

    @property
    def coordinator(self) -> Certificate:
        return next(each for role, each in self._current() if role == "coordinator")

    @property
    def sites(self) -> dict[str, Certificate]:
        """Those that are not revoked, in the order of their names."""
        found = {each.name: each for role, each in self._current() if role == "site"}
        return dict(sorted(found.items()))

    def _current(self) -> list[tuple[Role, Certificate]]:
        with _READING:
            if (stamp := self._stamp_of(self.path)) != self._stamp:
                try:
                    self.parties, self._stamp = self._read(), stamp
                except FedweaveError as error:  # It may be in the middle of an edit.
                    if not isinstance(error.__context__, OSError):  # which may pass by itself
                        self._stamp = stamp
                    if stamp != self._warned:
                        self._warned = stamp
                        warnings.warn(f"{error.message} The roster stays as it was.", stacklevel=2)
            return self.parties

    @contextlib.contextmanager
    def _edited(self) -> Iterator[list[tuple[Role, Certificate]]]:
        """Editors take turns, or one would undo the other's change."""
        with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock")):
            yield (parties := self._read())
            _write(self.path, parties)
            with _READING:
                self.parties = parties

    @staticmethod
    def _stamp_of(path: Path) -> object:
        try:
            found = os.stat(path)
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    def _read(self) -> list[tuple[Role, Certificate]]:
        where = f"The roster {printable(self.path)}"
        try:
            if self.path.stat().st_size > _MOST_BYTES:
                raise ValueError(f"it has over {_MOST_BYTES:,} bytes")
            tables = tomllib.loads(self.path.read_text("utf-8-sig"))
            if tables.get("version") != VERSION:
                raise ValueError(f"this release reads version = {VERSION}")
            listing = msgspec.convert(tables, _File).parties
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            reason = getattr(error, "strerror", error)
            raise FedweaveValueError(f"{where} cannot be read: {printable(reason)}.") from None
        parties = []
        for party in listing:
            found = Certificate(
                party.certificate.encode(), f"{where}: that of {quoted(party.name)}"
            )
            if found.name != party.name:
                raise FedweaveValueError(
                    f"{where} has {quoted(found.name)}'s certificate under {quoted(party.name)}."
                )
            parties.append((party.role, found))
        names = [each.name for role, each in parties if role != "revoked"]
        if [role for role, _ in parties].count("coordinator") != 1 or len({*names}) < len(names):
            raise FedweaveValueError(f"{where} must have one coordinator, and no name twice.")
        return parties


def _write(path: Path, parties: list[tuple[Role, Certificate]]) -> None:
    listing = [_Party(each.name, role, each.pem.decode()) for role, each in parties]
    text = tomli_w.dumps(msgspec.to_builtins(_File(VERSION, listing)), multiline_strings=True)
    write_atomically(path, [text.encode()])
