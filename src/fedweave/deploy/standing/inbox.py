"""The requests that wait for a site's operator. Each is a file, so they outlast the process."""

import datetime
from pathlib import Path
from typing import Literal

import msgspec

from fedweave.deploy.protocol.messages import Violation
from fedweave.errors import FedweaveValueError
from fedweave.files import write_atomically
from fedweave.names import printable, quoted

MOST_PENDING, MOST_BYTES, SHORT_ID = 100, 1_000_000, 12

_MOST_FILE_BYTES = 7 * MOST_BYTES  # JSON may spell a byte with six.

Decision = Literal["pending", "approved", "rejected"]


class Letter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`id` is a hash of the request and of the policy under which it came."""

    version: Literal[1]
    id: str
    received: str
    review: str
    decision: Decision


class Inbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "inbox"

    def letters(self) -> list[Letter]:
        """The oldest first."""
        found = (self.get(path.stem) for path in self._folder.glob("*.json"))
        return sorted(filter(None, found), key=lambda letter: letter.received)

    def get(self, id_: str) -> Letter | None:
        path = self._folder / f"{id_}.json"
        try:
            if path.stat().st_size > _MOST_FILE_BYTES:
                raise ValueError("it is too long")
            if (letter := msgspec.json.decode(path.read_bytes(), type=Letter)).id != id_:
                raise ValueError("it has another request's id")
            return letter
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise FedweaveValueError(
                f"{printable(path)} is damaged, or is of a later release: {printable(error)}. "
                "Delete it, and the request can be made again."
            ) from None

    def add(self, id_: str, review: str) -> None:
        if len(review.encode(errors="replace")) > MOST_BYTES:
            raise Violation(f"The request's review is longer than {MOST_BYTES:,} bytes.")
        if sum(letter.decision == "pending" for letter in self.letters()) >= MOST_PENDING:
            raise Violation(f"The site's inbox is full, with {MOST_PENDING} requests.")
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._write(Letter(1, id_, now, review, "pending"))

    def find(self, start: str) -> Letter:
        """The one whose id begins so."""
        found = [letter for letter in self.letters() if start and letter.id.startswith(start)]
        if len(found) != 1:
            many = "Several requests have an id that begins so. Give more of it."
            raise FedweaveValueError(many if found else f"There is no request {quoted(start)}.")
        return found[0]

    def decide(self, letter: Letter, decision: Decision) -> None:
        self._write(msgspec.structs.replace(letter, decision=decision))

    def remove(self, id_: str) -> None:
        (self._folder / f"{id_}.json").unlink(missing_ok=True)

    def _write(self, letter: Letter) -> None:
        write_atomically(self._folder / f"{letter.id}.json", [msgspec.json.encode(letter)])
