"""gRPC over mutual TLS: the settings of both ends, and the dialling one."""

import collections
import contextlib
import os
import queue
import re
import time
import urllib.request
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import grpc

from fedweave.deploy.identity.keys import TLS_NAME, Identity
from fedweave.deploy.identity.roster import Roster
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.messages import Hello, Message, PiecedOffer, Status, Violation
from fedweave.deploy.protocol.offers import HOLDS, NOTHING, RELEASE, STANDING, assembled
from fedweave.errors import FedweaveRuntimeError, FedweaveValueError, require_number

_PARTING, _SETTLING = 5, 0.25  # seconds
_WINDOW = 1 << 19  # bytes that may be under way, beyond the chunk that is being read
_PROXIES = "grpc_proxy", "https_proxy", "http_proxy"  # in the order in which gRPC tries them
_CLOSED = re.compile("handshake|SSL|certificate|Socket closed|Broken pipe|reset by peer", re.I)
_FINAL = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION


class Disconnected(FedweaveRuntimeError):
    """It may help to dial again."""


def options(idle: float) -> list[tuple[str, int]]:
    """gRPC's own threads ping, and answer pings, so a party that is busy computing is not idle."""
    half = max(int(500 * require_number("idle", idle, "(0, 86400]")), 1)
    return [
        ("grpc.max_receive_message_length", messages.CHUNK_BYTES + 8),
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
        # A ping waits behind all that is under way, so a slow link must not have much of that.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW),
        ("grpc.so_reuseport", 0),
    ]


def server_credentials(identity: Identity, roster: Roster) -> Any:
    """They admit the roster's parties, and a change to it holds from the next handshake.

    gRPC asks at each handshake, under a lock. Given a new configuration, it frees the old one,
    which a handshake that has just left the lock may be about to use, and the process crashes.
    So it is given one only for a change, and only once those handshakes have had time to move on.
    """
    pair, trusted = (identity._pem, identity.certificate.pem), b""

    def changed() -> Any:
        nonlocal trusted
        roots = b"".join(each.pem for each in (identity.certificate, *roster.sites.values()))
        if roots == trusted:
            return None
        if trusted:
            time.sleep(_SETTLING)
        trusted = roots
        return grpc.ssl_server_certificate_configuration([pair], roots)

    return grpc.dynamic_ssl_server_credentials(changed(), changed, True)


def require_address(address: object) -> str:
    found = isinstance(address, str) and re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise FedweaveValueError(f"The address must be HOST:PORT, got {address!r}.")
    return found[0]


class Connection:
    """One stream to the coordinator. Iterating gives its messages, until the stream ends."""

    def __init__(self, channel: Any, address: str, limit: int, headers: dict[str, str]) -> None:
        self._outbox = queue.SimpleQueue[bytes | None]()
        chunks = (c for data in iter(self._outbox.get, None) for c in messages.chunks(data))
        self._stream = channel.stream_stream(messages.METHOD)(chunks, metadata=[*headers.items()])
        self._address, self._limit = address, limit

    def send(self, data: bytes) -> None:
        self._outbox.put(data)

    def hang_up(self) -> None:
        """Waits until the coordinator has read all that was sent."""
        self._outbox.put(None)
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._stream.exception(_PARTING)

    def close(self) -> None:
        self._stream.cancel()
        self._outbox.put(None)

    def __iter__(self) -> Iterator[Message]:
        return self.requests()

    def requests(self, refuse: Callable[[str, Violation], None] | None = None) -> Iterator[Message]:
        """With `refuse`, it is given the ticket of any that cannot be read, and the rest follow."""
        try:
            for arrival in messages.arrivals(self._stream):
                try:
                    yield from self._whole(arrival.message(self._limit))
                except Violation as violation:
                    if not (refuse and arrival.ticket):
                        raise
                    refuse(arrival.ticket, violation)
                    collections.deque(arrival, maxlen=0)
        except grpc.RpcError as error:
            details = (error.details() or "")[:300]
            if error.code() in _FINAL:
                raise FedweaveRuntimeError(f"The coordinator refuses: {details}") from None
            raise Disconnected(_explained(details, self._address)) from None

    def _whole(self, message: Message | None) -> list[Message]:
        if message and isinstance(message.body, PiecedOffer):
            return [Message(message.ticket, assembled(message.body, self._limit))]
        return [message] if message else []


def _proxy_for(address: str) -> str | None:
    """The variable that names it, if gRPC dials this address through one."""
    exempt = next(filter(None, map(os.environ.get, ["no_grpc_proxy", "no_proxy"])), "")
    if urllib.request.proxy_bypass_environment(address, {"no": exempt}):  # type: ignore[attr-defined]
        return None
    return next((name for name in _PROXIES if os.environ.get(name)), None)


def _explained(details: str, address: str) -> str:
    if (proxy := _proxy_for(address)) and not _CLOSED.search(details):
        return (
            f"No tunnel could be made through the proxy that {proxy} names. Check that it is up "
            f"and allows this port, or list the coordinator in no_proxy. ({details})"
        )
    if "Connection refused" in details:
        return "Nothing is listening there."
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return (
            "What answers there lacks the key of this roster's coordinator. Either a load balancer "
            "or firewall ends TLS, and must forward plain TCP instead, or the coordinator has "
            "another key, and this roster is not its latest."
        )
    if _CLOSED.search(details):
        return (
            "The connection closed. If it never lasts, one side's roster lacks the other's "
            f"certificate, or has revoked it. ({details})"
        )
    return details


@contextlib.contextmanager
def dialled(
    address: str,
    identity: Identity,
    roster: Roster,
    purpose: Any,
    limit: int = 1 << 30,
    idle: float = 60,
    holds: str = NOTHING,
    is_standing: bool = False,
) -> Iterator[Connection]:
    """Only the roster's coordinator is trusted, whatever the address."""
    trust = grpc.ssl_channel_credentials(
        roster.coordinator.pem, identity._pem, identity.certificate.pem
    )
    # With a shared pool, gRPC's own back-off would outlive this channel.
    own = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.use_local_subchannel_pool", 1)]
    headers = {HOLDS: holds, RELEASE: version("fedweave")} | (
        {STANDING: "1"} if is_standing else {}
    )
    with (
        grpc.secure_channel(
            f"dns:///{require_address(address)}", trust, [*options(idle), *own]
        ) as channel,
        contextlib.closing(Connection(channel, address, limit, headers)) as connection,
    ):
        hello = Hello(messages.PROTOCOL, identity.name, purpose)
        connection.send(messages.encode(Message("", hello)))
        yield connection


def status_of(address: str, identity: Identity, roster: Roster) -> Status:
    with dialled(address, identity, roster, "status") as connection:
        for message in connection:
            if isinstance(message.body, Status):
                return message.body
    raise FedweaveRuntimeError("The coordinator gave no status. Its run may just have ended.")
