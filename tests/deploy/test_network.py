"""What stands between a site and its coordinator: slow links, proxies and load balancers."""

import contextlib
import queue
import socket
import ssl
import threading
import time

import jax.numpy as jnp
import pytest

import fedweave as fw
from fedweave.deploy import Identity, Roster, transport
from fedweave.deploy.protocol.manifest import Manifest, Source
from fedweave.deploy.protocol.offers import Offering
from fedweave.frames.frame import Census, RowSelection
from tests.deploy.federations import COHORT, NUMBERS, federation, own_total, parties, until
from tests.deploy.operators import free_address


def in_background(function, *arguments):
    def quietly():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=quietly, daemon=True).start()


@contextlib.contextmanager
def listening(serve):
    """Gives its address, and the connections that it has accepted."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        accepted = []

        def accept():
            while True:
                accepted.append(stack.enter_context(server.accept()[0]))
                in_background(serve, accepted[-1], stack)

        in_background(accept)
        yield f"127.0.0.1:{server.getsockname()[1]}", accepted


def relay(address, rate):
    """It takes bytes as fast as they come, and passes them on at `rate` a second."""

    def pipe(source, sink):
        held = queue.SimpleQueue()
        in_background(lambda: [held.put(data) for data in iter(lambda: source.recv(1 << 14), b"")])
        for data in iter(held.get, None):
            time.sleep(len(data) / rate)
            sink.sendall(data)

    def serve(near, stack):
        far = stack.enter_context(socket.create_connection(("127.0.0.1", address.split(":")[1])))
        in_background(pipe, far, near)
        pipe(near, far)

    return listening(serve)


def test_a_long_answer_arrives_over_a_slow_link_with_deep_buffers(tmp_path):
    """At ten times the speed of 80 kB a second, and so with a tenth of the usual `idle`."""
    size, idle = 7_000_000 // 4, 6
    wide = fw.jax_computation(lambda total: jnp.full(size, total), "int32")
    program = fw.federated_computation(
        lambda cohort: fw.federated_sum(
            fw.federated_map(wide, fw.federated_map(own_total, cohort))
        ),
        COHORT,
    )
    with (
        federation(tmp_path, ["a"], idle=idle) as real,
        relay(real.coordinator.address, 800_000) as (real.coordinator.address, accepted),
    ):
        real.begin(program, policy=fw.deploy.Policy(min_cohort=1))
        assert real.call(program, real.cohort).tolist() == [2] * size
        assert len(accepted) == 1 and not real.logs["a"]


def refusal(folder, address):
    identities, roster = parties(folder, ["a"])
    with pytest.raises(transport.Disconnected) as caught:
        transport.status_of(address, identities["a"], Roster(roster))
    return caught.value.message


@pytest.mark.parametrize("is_exempt", [False, True])
def test_a_dead_proxy_is_named(tmp_path, monkeypatch, is_exempt):
    for name in "grpc_proxy", "http_proxy", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://{free_address()}")
    monkeypatch.setenv("no_proxy", "127.0.0.1" if is_exempt else "")
    said = "Nothing is listening" if is_exempt else "the proxy that https_proxy names"
    assert said in refusal(tmp_path, free_address())


def test_a_balancer_that_ends_tls_is_named(tmp_path):
    Identity.create("balancer", own := tmp_path / "balancer")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own / "certificate.pem", own / "key.pem")
    context.set_alpn_protocols(["h2"])
    with listening(lambda near, _: context.wrap_socket(near, True).close()) as (address, _):
        assert "a load balancer or firewall ends TLS" in refusal(tmp_path, address)


def test_a_site_of_the_first_release_is_told_apart_and_not_sent_what_it_cannot_read(
    tmp_path, monkeypatch
):
    """Such a site sets no header."""
    monkeypatch.setattr(transport, "HOLDS", "another-header")
    source = Source(
        str(NUMBERS.batch_type), ["a", "b"], [], Census(RowSelection({}, None, ()), (), ())
    )
    with federation(tmp_path, ["a", "b"]) as real:
        real.coordinator._hub.offer(Offering(Manifest("run", [], {"data": source}, 1), []))
        real.start()
        until(lambda: all("Upgrade that site" in state for state in real.states().values()))
        real.offer(
            fw.federated_computation(
                lambda c: fw.federated_sum(fw.federated_map(own_total, c)), COHORT
            )
        )
        real.ready()
