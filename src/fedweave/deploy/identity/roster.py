"""The list of a federation's parties, with their certificates. Each party keeps a copy."""

import contextlib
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
from fedweave.names import folded, listed, printable, quoted

VERSION = 1

Role = Literal["coordinator", "site", "revoked"]

_MOST_BYTES = 16 << 20
_READING = threading.RLock()  # gRPC's threads look at a roster too


class _UnreadableError(FedweaveValueError):
    """The file could not be opened or read, which may pass by itself."""


class _Party(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    role: Role
    certificate: str


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    parties: list[_Party] = []


class Roster:
    """The parties of a federation, with their certificates, in a TOML file.

    Each party keeps a copy, and trusts only the certificates in it. A running party sees changes
    to its file. If the file is then damaged or unreadable, the party warns, and keeps the roster
    that it had. Editors take turns through a lock file beside it, `.NAME.lock`.

    Args:
        path: A file that `create` or `fedweave roster` wrote.

    Attributes:
        path: The file.

    Raises:
        FedweaveError: Also an `OSError` if the file cannot be read, or a `ValueError` if it is
            damaged.

    Examples:
        >>> for name in "hub", "north", "south":
        ...     _ = fw.deploy.Identity.create(name, name)
        >>> roster = fw.deploy.Roster.create("roster.toml", "hub")
        >>> [roster.add(folder).name for folder in ("north", "south")]
        ['north', 'south']
        >>> roster.revoke("north")
        >>> roster.coordinator.name, list(roster.sites)
        ('hub', ['south'])
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._stamp = self._file_stamp()
        self.parties: list[tuple[Role, Certificate]] = self._read()
        self._warned: object = ()

    @classmethod
    def create(cls, path: PathLike, coordinator: PathLike) -> "Roster":
        """Writes a new roster, with the coordinator and no site.

        Args:
            path: The file to write, which must not exist.
            coordinator: The coordinator's `certificate.pem`, or its identity's folder.

        Returns:
            The roster.
        """
        if Path(path).exists():
            raise FedweaveValueError(f"{printable(path)} exists already, and has its coordinator.")
        _write(Path(path), [("coordinator", Certificate.read(coordinator))])
        return cls(path)

    def add(self, certificate: PathLike) -> Certificate:
        """Admits a site. One that was revoked may come back under its name, with a new key.

        Args:
            certificate: The site's `certificate.pem`, or its identity's folder.

        Returns:
            The certificate, with the site's `name` and a `fingerprint` to compare with the site's
            operator by some other channel.

        Raises:
            FedweaveError: If the name is taken, in any letter case or spacing, or the key was
                revoked.
        """
        new = Certificate.read(certificate)
        with self._edited() as parties:
            _require_new(new, parties)
            parties.append(("site", new))
        return new

    def replace(self, certificate: PathLike) -> Certificate:
        """Gives a site or the coordinator a new key, and revokes its old one.

        A site's approvals, counts and privacy budget are in its folder, and outlast any key.

        Args:
            certificate: The new `certificate.pem`, with the party's name, or its identity's folder.

        Returns:
            The certificate, with a `fingerprint` to compare with its owner by some other channel.

        Raises:
            FedweaveError: If no party has that name, or the key is not new.
        """
        new = Certificate.read(certificate)
        with self._edited() as parties:
            known = {c.name: k for k, (role, c) in enumerate(parties) if role != "revoked"}
            if new.name not in known:
                raise FedweaveValueError(f"There is no {quoted(new.name)}, among {listed(known)}.")
            role, old = parties[known[new.name]]
            if old.pem == new.pem:
                raise FedweaveValueError(f"That is the key that {quoted(new.name)} has already.")
            parties[known[new.name]] = "revoked", old
            _require_new(new, parties)
            parties.append((role, new))
        return new

    def revoke(self, name: str) -> None:
        """Shuts a site's key out for good. A running coordinator drops the site.

        Args:
            name: The site's name.
        """
        with self._edited() as parties:
            if name not in (names := [each.name for role, each in parties if role == "site"]):
                raise FedweaveValueError(f"There is no site {quoted(name)}, among {listed(names)}.")
            parties[:] = [("revoked" if c.name == name else role, c) for role, c in parties]

    @property
    def coordinator(self) -> Certificate:
        """The coordinator's certificate, with its `name` and `fingerprint`."""
        return next(each for role, each in self._current() if role == "coordinator")

    @property
    def sites(self) -> dict[str, Certificate]:
        """The certificate of each site that is not revoked, by name, in sorted order."""
        found = {each.name: each for role, each in self._current() if role == "site"}
        return dict(sorted(found.items()))

    def _current(self) -> list[tuple[Role, Certificate]]:
        with _READING:
            if (stamp := self._file_stamp()) != self._stamp:
                try:
                    self.parties, self._stamp = self._read(), stamp
                except FedweaveError as error:  # It may be in the middle of an edit.
                    if not isinstance(error, _UnreadableError):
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

    def _file_stamp(self) -> object:
        try:
            found = self.path.stat()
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
        except OSError as error:
            raise _UnreadableError(f"{where} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise FedweaveValueError(f"{where} cannot be read: {printable(error)}.") from None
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


def _require_new(new: Certificate, parties: list[tuple[Role, Certificate]]) -> None:
    for role, other in parties:
        if role == "revoked" and other.pem == new.pem:
            raise FedweaveValueError(f"That key was revoked. {quoted(new.name)} needs a new one.")
        if role != "revoked" and folded(other.name) == folded(new.name):
            why = f" TLS cannot tell {quoted(new.name)} from that." * (other.name != new.name)
            raise FedweaveValueError(f"The roster has {quoted(other.name)} already.{why}")


def _write(path: Path, parties: list[tuple[Role, Certificate]]) -> None:
    listing = [_Party(each.name, role, each.pem.decode()) for role, each in parties]
    text = tomli_w.dumps(msgspec.to_builtins(_File(VERSION, listing)), multiline_strings=True)
    write_atomically(path, [text.encode()])
