"""The coordinator's end of every site's stream.

A site is whoever its certificate says, and only while the roster agrees. It has at most one open
request, which is sent again if it reconnects. An answer counts only if it bears that request's
ticket, and only once, so one that is late, repeated or replayed changes nothing. A site that is
late is sent nothing until it has answered, so it never falls further behind.
"""

import collections
import datetime
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import grpc
from msgspec.structs import replace

from fedweave.deploy import transport
from fedweave.deploy.identity.keys import Certificate, Identity
from fedweave.deploy.identity.roster import Roster
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.messages import (
    PROTOCOL,
    Body,
    Catalogue,
    Contact,
    Hello,
    Inquiry,
    Message,
    Pending,
    Ready,
    Refused,
    Status,
    Violation,
)
from fedweave.deploy.protocol.offers import HOLDS, NOTHING, RELEASE, STANDING, Offering
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.files import writing_temporary_files
from fedweave.names import printable, quoted

READY, ABSENT, LATE = "ready", "not connected", "no answer by the deadline"
BUSY, UNKNOWN = "still working on an earlier request", "not in the roster"

IN_MEMORY = 1 << 27  # bytes of all the sites' answers together. Any more wait in temporary files.

_UNCONCERNED = "connected, and not in this request"
_TOO_OLD = "refused: It runs Fedweave 0.1.0, which cannot read this request. Upgrade that site."

_FIRST_RELEASE = "0.1.0"  # which sets no header

_MOST_STREAMS = 4096
_MOST_STRAYS = 100  # unasked messages in a row, before a stream is closed
_LEAST_LIMIT, _CATALOGUE_LIMIT = 1 << 16, 1 << 22
_POLL = 0.5  # seconds between looks at the roster, while waiting

_Code = grpc.StatusCode

Accept = Callable[[str, Body], None]  # takes a site's answer, or raises a Violation


def is_decided(state: str) -> bool:
    """Whether a site in this state has approved the manifest, or never will."""
    return state in (READY, UNKNOWN) or state.startswith("refused")


def reasons(states: Mapping[str, str]) -> str:
    """A line for each site that is not ready, to follow a message."""
    return "".join(f"\n  {quoted(name)}: {why}" for name, why in states.items() if why != READY)


@dataclass(eq=False)
class _Link:
    certificate: Certificate
    holds: str | None  # the manifest that it ran when it dialled, if it is a site that says
    release: str
    is_standing: bool
    inquired: str = ""
    catalogue: Catalogue | None = None  # in answer to that
    pending: str | None = None
    withheld: tuple[str, ...] = ()
    heard: float = 0.0
    name: str | None = None  # once it has said hello
    purpose: str = "join"
    offered: str = ""
    state: str = "has not approved the manifest yet"
    asked: str = ""
    owes: bool = False  # an answer to what it was asked
    end: tuple[Any, str] | None = None


def _contact(link: _Link, pending: str | None) -> Contact:
    heard = datetime.datetime.fromtimestamp(link.heard, datetime.UTC)
    return Contact(link.release, heard.isoformat(timespec="seconds"), pending)


class Hub:
    def __init__(self, address: str, identity: Identity, roster: Roster, idle: float) -> None:
        self.activity, self.calls, self.changes = "starting", 0, 0
        self.round: int | None = None
        self._inquiry = secrets.token_hex(8)  # its ticket
        self._identity, self._roster = identity, roster
        self._changed = threading.Condition()
        self._links: dict[str, _Link] = {}
        self._offer: Offering | None = None
        self._ticket = ""  # the offer's
        self._requests: dict[str, Message] = {}
        self._answers: dict[str, Body | Violation] = {}
        self._refused = collections.deque[str](maxlen=20)
        self._limit, self._encoder = _LEAST_LIMIT, messages.SharingEncoder()
        # Each thread's heap keeps what it once held, so one thread reads all the large answers.
        self._reader = ThreadPoolExecutor(1)
        service, method = messages.METHOD[1:].split("/")
        methods = {method: grpc.stream_stream_rpc_method_handler(self._stream)}
        handler = grpc.method_handlers_generic_handler(service, methods)
        threads = ThreadPoolExecutor(_MOST_STREAMS)
        self._server = grpc.server(threads, [handler], options=transport.options(idle))
        trust = transport.server_credentials(identity, roster)
        try:
            port = self._server.add_secure_port(transport.require_address(address), trust)
        except RuntimeError:
            raise FedweaveValueError(
                f"Cannot listen at {address}. It is in use, or is not this machine's."
            ) from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        self._server.start()

    def close(self) -> None:
        self._server.stop(None).wait()

    def dismiss(self) -> None:
        """Tells the sites that are connected that the run is over."""
        with self._changed:
            for link in self._links.values():
                link.end = link.end or (_Code.OK, "")
            self._changed.notify_all()
        self._server.stop(2).wait()

    def offer(self, offer: Offering) -> None:
        with self._changed:
            self._offer, self._ticket = offer, offer.manifest.hash
            self.round = None
            for link in self._links.values():
                if link.is_standing and link.state.startswith("refused"):  # Its cause may be gone.
                    link.offered = ""
            self._changed.notify_all()

    def states(self, names: Collection[str]) -> dict[str, str]:
        with self._changed:
            sites = self._roster.sites
            return {name: self._state(name, sites) for name in names}

    def inquire(self) -> None:
        """Asks the standing sites for their catalogues again."""
        with self._changed:
            self._inquiry = secrets.token_hex(8)
            self._changed.notify_all()

    def catalogues(self) -> dict[str, Catalogue]:
        """Of the sites that have answered the latest inquiry. One that only joined has no data."""
        return {
            name: link.catalogue or Catalogue({})
            for name, link in self._connected().items()
            if not link.is_standing or (link.catalogue and link.inquired == self._inquiry)
        }

    def standing(self) -> set[str]:
        return {name for name, link in self._connected().items() if link.is_standing}

    def joined(self) -> dict[str, str]:
        """Why each site that is not a standing one serves no named data."""
        old = "It runs Fedweave 0.1.0. Upgrade that site, and start it with `fedweave site run`."
        new = "It only joined. Start it with `fedweave site run`."
        links = (pair for pair in self._connected().items() if not pair[1].is_standing)
        return {name: old if link.release == _FIRST_RELEASE else new for name, link in links}

    def pending(self) -> dict[str, str]:
        """The id of the offer in the inbox of each site whose operator has yet to decide."""
        links = self._connected().items()
        return {
            n: link.pending for n, link in links if link.pending and link.offered == self._ticket
        }

    def withheld(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Even of a site that has lost its connection, since it will withhold the same again."""
        with self._changed:
            links = ((name, self._links.get(name)) for name in names)
            return {name: link.withheld for name, link in links if link and link.withheld}

    def status(self, in_full: bool = True) -> Status:
        with self._changed:
            run = self._offer.manifest.run if self._offer else ""
            states = self.states(self._roster.sites)
            brief = Status(run, self.activity, self.calls, states, [*self._refused])
            pending, known = self.pending(), (each for each in states if each in self._links)
            contacts = {name: _contact(self._links[name], pending.get(name)) for name in known}
            return replace(brief, round=self.round, contacts=contacts) if in_full else brief

    def wait(self, seconds: float, seen: int) -> None:
        """For a message, unless one has come since `changes` was `seen`."""
        with self._changed:
            if self.changes == seen:
                self._changed.wait(min(seconds, _POLL))

    def exchange(
        self,
        ticket: str,
        requests: Mapping[str, Body],
        accept: Accept,
        enough: int,
        seconds: float,
        limit: int,
    ) -> dict[str, str]:
        """Gives each answer to `accept`, which may refuse it. Returns who is out, and why.

        It waits for all who are ready, and for the others too while they could make up `enough`.
        If nobody is needed, there is no hurry, and it waits for those who are busy as well.
        """
        deadline, waiting, out = time.monotonic() + seconds, {*requests}, dict[str, str]()
        awaited = {READY} if enough else {READY, BUSY}
        for body in [*requests.values()][:1]:  # What they share is then in this thread's heap.
            self._encoder.pieces(Message(ticket, body))
        with self._changed:
            self._limit = max(self._limit, limit)  # or a late answer would be cut off
            self._requests = {name: Message(ticket, body) for name, body in requests.items()}
            self._changed.notify_all()
        try:
            while waiting:
                with self._changed:
                    states, left = self.states(waiting), deadline - time.monotonic()
                    needed = 0 < enough - (len(requests) - len(out) - len(waiting)) <= len(waiting)
                    hopeful = left > 0 and (needed or not awaited.isdisjoint(states.values()))
                    if not (self._answers or hopeful):
                        return out | {n: LATE if s == READY else s for n, s in states.items()}
                    if not self._answers:
                        self._changed.wait(min(left, _POLL))
                    answers, self._answers = self._answers, {}
                    self._changed.notify_all()
                waiting -= answers.keys()
                while answers:
                    name, answer = answers.popitem()
                    if reason := self._fault(name, answer, accept):
                        out[name] = reason
            return out
        finally:
            with self._changed:
                self._requests, self._answers = {}, {}
                self._encoder = messages.SharingEncoder()
                self._changed.notify_all()

    def _connected(self) -> dict[str, _Link]:
        with self._changed:
            states = self.states(self._links)
            return {
                n: link for n, link in self._links.items() if not link.end and states[n] != UNKNOWN
            }

    def _fault(self, name: str, answer: Body | Violation, accept: Accept) -> str | None:
        if isinstance(answer, Refused):
            return f"refused: {printable(answer.reason)}"
        if isinstance(answer, Violation):
            return f"its answer was refused: {printable(answer.message)}"
        try:
            accept(name, answer)
        except Violation as violation:
            return f"its answer was refused: {self._refuse(name, violation.message)}"
        return None

    def _refuse(self, name: str, reason: str) -> str:
        with self._changed:
            self._refused.append(f"{quoted(name)}: {printable(reason)}")
        return printable(reason)

    def _state(self, name: str, sites: Mapping[str, Certificate]) -> str:
        link = self._links.get(name)
        if link and not link.end and not self._admits(link, sites):
            link.end = _Code.PERMISSION_DENIED, "This certificate has been revoked."
            self._changed.notify_all()
        if name not in sites:
            return UNKNOWN
        if link is None:
            return ABSENT
        state = link.state if self._offer and link.offered == self._ticket else _Link.state
        if link.end:  # A site that refuses the manifest says why, and leaves.
            return state if state.startswith("refused") else ABSENT
        return BUSY if state == READY and link.owes and not self._is_open(link) else state

    def _is_open(self, link: _Link) -> bool:
        """Whether what it was last asked is still waited for."""
        request = self._requests.get(link.certificate.name)
        return request is not None and request.ticket == link.asked

    def _admits(self, link: _Link, sites: Mapping[str, Certificate]) -> bool:
        own = link.purpose == "status" and link.certificate.pem == self._identity.certificate.pem
        known = sites.get(link.certificate.name)
        return own or (known is not None and known.pem == link.certificate.pem)

    def _stream(self, chunks: Iterator[bytes], context: Any) -> Iterator[bytes]:
        certificate = Certificate(context.auth_context()["x509_pem_cert"][0])
        headers = dict(context.invocation_metadata())
        release = printable(headers.get(RELEASE, _FIRST_RELEASE)[:32])
        link = _Link(certificate, headers.get(HOLDS), release, STANDING in headers)
        threading.Thread(target=self._listen, args=(link, chunks), daemon=True).start()
        if not context.add_callback(lambda: self._end(link, _Code.CANCELLED, "")):
            return
        while True:
            with self._changed:
                while not link.end and not (message := self._due(link)):
                    self._changed.wait()
                encoder = self._encoder
            if link.end:
                break
            yield from messages.chunks(*encoder.pieces(message))  # type: ignore[arg-type]
            del message, encoder
            if link.purpose != "join":
                return
        context.set_code(link.end[0])
        context.set_details(link.end[1])

    def _due(self, link: _Link) -> Message | None:
        if link.name is None:
            return None
        if link.purpose == "status":
            return Message("", self.status(in_full=link.release != _FIRST_RELEASE))
        if link.is_standing and link.inquired != self._inquiry:
            link.inquired, link.catalogue = self._inquiry, None
            return Message(self._inquiry, Inquiry())
        if self._offer and link.offered != self._ticket:
            link.offered, link.state = self._ticket, _Link.state
            link.pending, link.withheld = None, ()
            if link.is_standing and link.name not in self._offer.manifest.sites:
                link.state = _UNCONCERNED
                return None
            holds, link.holds = link.holds, link.holds and NOTHING
            if holds is None and self._offer.manifest.is_past_first_release:
                link.state = _TOO_OLD
                self._changed.notify_all()
                return None
            return Message(self._ticket, self._offer.for_site(holds))
        request = self._requests.get(link.name)
        if request and not link.owes and link.state == READY:
            link.asked, link.owes = request.ticket, True
            return request
        return None

    def _listen(self, link: _Link, chunks: Iterator[bytes]) -> None:
        def limit() -> int:
            least = _CATALOGUE_LIMIT if link.inquired else _LEAST_LIMIT
            return max(self._limit, least) if link.asked else least

        strays, name = 0, link.certificate.name
        try:
            for arrival in messages.arrivals(chunks):
                strays = 0 if self._taken_in(link, arrival, limit()) else strays + 1
                if strays > _MOST_STRAYS:
                    raise Violation(f"It sent {strays} messages in a row that nobody asked for.")
        except FedweaveError as error:
            code = _Code.INVALID_ARGUMENT if link.name else _Code.PERMISSION_DENIED
            with self._changed:
                if not link.end and self._is_open(link):  # or it would redial, and say it again
                    self._answered(name, Violation(error.message))
                self._end(link, code, self._refuse(name, error.message))
        except grpc.RpcError:
            pass
        if link.purpose == "join":
            self._end(link, _Code.CANCELLED, "")

    def _taken_in(self, link: _Link, arrival: messages.Arrival, limit: int) -> bool:
        """No site waits for another to send, and yet few large answers are in memory at once."""

        def told(message: Message | None) -> bool:
            with self._changed:
                self.changes += 1
                self._changed.notify_all()
                return message is not None and self._heard(link, message)

        def read(file: IO[bytes]) -> bool:
            with self._changed:
                self._changed.wait_for(lambda: not self._answers)
            return told(None if arrival.lacks else messages.decode(file.read()))

        if arrival.size <= max(IN_MEMORY // max(len(self._links), 1), messages.CHUNK_BYTES):
            return told(arrival.message(limit))
        arrival.require_within(limit)
        with writing_temporary_files(), tempfile.TemporaryFile() as file:
            file.writelines(arrival)
            file.seek(0)
            return self._reader.submit(read, file).result()

    def _heard(self, link: _Link, message: Message) -> bool:
        """Whether the message was one that is waited for."""
        body, name, link.heard = message.body, link.certificate.name, time.time()
        if link.name is None:
            self._greet(link, body)
        elif link.purpose != "join" or link.end or not self._admits(link, self._roster.sites):
            return False
        elif message.ticket == link.inquired and isinstance(body, Catalogue) and not link.catalogue:
            link.catalogue = body
        elif message.ticket == link.offered and isinstance(body, Pending) and not link.pending:
            link.pending = printable(body.id)
            link.state = f"waiting for its operator to approve the request {link.pending}"
        elif message.ticket == link.offered and link.state == _Link.state:
            link.withheld = body.withheld if isinstance(body, Ready) else ()
            reason = body.reason if isinstance(body, Refused) else "it gave no reason"
            link.state = READY if isinstance(body, Ready) else f"refused: {printable(reason)}"
        elif message.ticket == link.asked and self._is_open(link):
            link.owes = False
            self._answered(name, body)
        else:
            link.owes &= message.ticket != link.asked
            self._refuse(name, f"Its {type(body).__name__} is late, repeated or replayed.")
            return False
        return True

    def _answered(self, name: str, answer: Body | Violation) -> None:
        self._answers[name] = answer
        del self._requests[name]

    def _greet(self, link: _Link, hello: Body) -> None:
        if not isinstance(hello, Hello):
            raise Violation("A stream begins with Hello.")
        if hello.protocol != PROTOCOL:
            raise Violation(f"It speaks protocol {hello.protocol}, and the coordinator {PROTOCOL}.")
        if hello.name != link.certificate.name:
            raise Violation(f"That is not the certificate of {quoted(hello.name[:64])}.")
        link.purpose = hello.purpose
        if not self._admits(link, self._roster.sites):
            raise Violation("That certificate is not a site's in the roster.")
        link.name = hello.name
        if hello.purpose == "join":
            if earlier := self._links.get(hello.name):
                self._end(earlier, _Code.FAILED_PRECONDITION, "The same site has joined again.")
            self._links[hello.name] = link

    def _end(self, link: _Link, code: Any, details: str) -> None:
        with self._changed:
            link.end = link.end or (code, details)
            self._changed.notify_all()
