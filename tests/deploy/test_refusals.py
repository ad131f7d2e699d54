"""What a coordinator refuses while its run goes on, what a site refuses, and the audit log."""

import hashlib
import secrets

import grpc
import numpy as np
import pytest
from msgspec.structs import replace

import fedweave as fw
from fedweave.deploy import Identity, Policy, Roster
from fedweave.deploy.identity.keys import TLS_NAME
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.manifest import AllowedBatching
from fedweave.deploy.protocol.messages import (
    METHOD,
    PROTOCOL,
    Finish,
    Given,
    Hello,
    Kept,
    Message,
    Ready,
    Rows,
    Upload,
    Values,
    Work,
)
from tests.deploy.federations import (
    COHORT,
    PATIENCE,
    federation,
    own_total,
    plain_total,
    secure_total,
    total_of,
)

NAMES = ["a", "b", "c"]
ROWS = Rows("data", AllowedBatching(2, 1, None, False), None)


@fw.federated_computation(COHORT)
def noisy(cohort):
    noise = fw.privacy.gaussian_noise("float32", 1.0, fw.CLIENTS)
    return fw.federated_sum(noise), fw.federated_map(own_total, cohort)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with federation(tmp_path_factory.mktemp("refusals"), NAMES, quorum=2) as made:
        made.begin(plain_total, secure_total, noisy)
        yield made


@pytest.fixture
def real(shared):
    yield shared
    shared.coordinator._quorum = 2
    shared.restore()
    assert shared.call(plain_total, shared.cohort) == total_of(NAMES)  # The run goes on.


def greeted(real, identity, hello):
    """The error that ends a stream to the test's own coordinator."""
    own = () if identity is None else (identity._pem, identity.certificate.pem)
    trust = grpc.ssl_channel_credentials(real.identities["hub"].certificate.pem, *own)
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(real.coordinator.address, trust, options) as channel:
        chunks = messages.chunks(messages.encode(Message("", hello)))
        with pytest.raises(grpc.RpcError) as caught:
            next(channel.stream_stream(METHOD)(chunks, timeout=PATIENCE))
    return caught.value


@pytest.mark.parametrize("name", [None, "stranger", "a"])
def test_no_certificate_or_an_unknown_one(real, tmp_path, name):
    error = greeted(real, name and Identity.create(name, tmp_path), Hello(PROTOCOL, "a", "join"))
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    assert not real.refused()  # TLS let nothing through.


@pytest.mark.parametrize(
    ("who", "hello", "said"),
    [
        ("a", Hello(PROTOCOL, "b", "join"), "not the certificate of 'b'"),
        ("hub", Hello(PROTOCOL, "hub", "join"), "not a site's in the roster"),
        ("a", Hello(PROTOCOL + 1, "a", "join"), "speaks protocol 2"),
        ("a", Ready(), "begins with Hello"),
    ],
)
def test_a_party_that_poses_as_another_or_breaks_the_protocol(real, who, hello, said):
    error = greeted(real, real.identities[who], hello)
    assert error.code() == grpc.StatusCode.PERMISSION_DENIED
    assert said in error.details() and said in real.refused()
    assert not real.logs["a"] and not real.logs["b"]  # Their own streams were left alone.


def test_a_revoked_site(tmp_path):
    with federation(tmp_path, NAMES, quorum=2) as real:
        real.begin(secure_total)
        Roster(real.roster).revoke("b")
        assert real.call(secure_total, real.cohort, 400) == total_of("ac")
        assert real.logs["hub"] == ["Going on without 'b': not in the roster"]
        assert "has been revoked" in real.ended("b").message
        error = greeted(real, real.identities["b"], Hello(PROTOCOL, "b", "join"))
        assert error.code() == grpc.StatusCode.UNAVAILABLE

        Roster(real.roster).revoke("c")
        with pytest.raises(fw.FedweaveError, match="1 of 3 sites can take part, and 2 must"):
            real.call(secure_total, real.cohort, 400)
        assert real.ended("c")


def test_a_replayed_answer(real):
    site = real.sites["c"]
    real.call(plain_total, real.cohort)
    earlier = messages.encode(replace(site._last, body=upload(np.int32(7))))
    site.trick = lambda request, answer: site._connection.send(earlier) or answer(request)
    assert real.call(plain_total, real.cohort) == total_of(NAMES)
    assert "'c': Its Upload is late, repeated or replayed" in real.refused()


def upload(*arrays):
    return Upload(messages.packed([*map(fw.infer_type, arrays)], arrays))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (upload(np.zeros(2, np.int32)), "does not have its type"),
        (upload(np.float32(0)), "does not have its type"),
        (upload(), "Expected 1 values, found 0"),
        (Ready(), "out of turn"),
        (upload(np.zeros(1 << 19, np.int32)), "past the limit"),
    ],
    ids=["shape", "dtype", "count", "kind", "size"],
)
def test_a_wrong_or_oversized_answer(real, body, said):
    asked = []
    real.sites["c"].trick = lambda request, _: asked.append(1) or Message(request.ticket, body)
    assert real.call(plain_total, real.cohort) == total_of("ab")
    assert said in real.refused() and said in real.logs["hub"][0]
    assert len(asked) == 1


def asked(real, body):
    """Why the site "a" refuses a request that no honest coordinator makes, if it does."""
    ticket, hub = secrets.token_hex(4), real.coordinator._hub
    return hub.exchange(ticket, {"a": body}, lambda *_: None, 1, PATIENCE, 0).get("a", "")


def work(real, computation, **changes):
    program = real.coordinator._programs[computation._expression].hash
    honest = Work(secrets.token_hex(16), program, 0, NAMES, 2, Values([], []), (ROWS,))
    return replace(honest, **changes)


@pytest.mark.parametrize(
    ("computation", "changes", "said"),
    [
        (plain_total, {"program": "0" * 64}, "program is not in the manifest"),
        (plain_total, {"inputs": (replace(ROWS, source="other"),)}, "data is not in the manifest"),
        (plain_total, {"inputs": ()}, "takes 1 inputs"),
        (plain_total, {"inputs": (Kept("0" * 32, 0),)}, "has lost its state"),
        (plain_total, {"cohort": ["a"]}, "cohort of 1 is below this site's minimum, 2"),
        (plain_total, {"cohort": ["a", "a"]}, "has a name twice"),
        (plain_total, {"cohort": ["a", "puppet"]}, "'puppet' is not a site"),
        (plain_total, {"phase": 1}, "not in that call"),
        (secure_total, {"threshold": 1}, "threshold is below this site's minimum"),
        (noisy, {"seed": bytes(32)}, "a seed would let it be removed"),
    ],
)
def test_a_site_refuses_what_it_did_not_approve(real, computation, changes, said):
    assert said in asked(real, work(real, computation, **changes))
    assert said in real.logs["a"][0] and said in real.audit("a")[-1]["content"][0]


def test_a_site_refuses_another_batching_and_a_coordinator_a_seed_for_noise(real):
    with pytest.raises(fw.FedweaveError, match="'a': refused: That batching is not in the manif"):
        real.call(plain_total, real.data.batches(1))
    with pytest.raises(fw.FedweaveError, match="can remove the noise"):
        real.call(noisy, real.cohort, seed=0)


def test_a_site_answers_a_call_once(real):
    once = work(real, plain_total)
    assert asked(real, once) == ""
    assert "has begun that call before" in asked(real, once)


@pytest.mark.parametrize("phase", [1, 2])
def test_a_site_takes_no_step_past_the_last_phase(real, phase):
    first = work(real, plain_total)
    assert asked(real, first) == ""
    assert "That phase is out of turn" in asked(real, replace(first, phase=phase))


def test_a_refusal_does_not_describe_a_kept_value(real):
    first = work(real, noisy)
    assert asked(real, first) == ""
    said = asked(real, work(real, plain_total, inputs=(Kept(first.call, 0),)))
    assert "does not fit the program" in said and "int32" not in said


def test_scoring_tells_the_coordinator_nothing(real):
    assert asked(real, Finish(b"model", work(real, plain_total, inputs=()))) == ""
    assert "cannot be scored" in real.logs["a"][0]
    assert (real.out("a") / "model.safetensors").read_bytes() == b"model"


def test_a_secure_sum_fails_if_the_others_were_given_no_rows_in_place_of_their_own(real):
    nothing = Given(messages.packed([COHORT.member], [[]]))

    def emptied(request, answer):
        if isinstance(request.body, Work):
            request = replace(request, body=replace(request.body, inputs=(nothing,)))
        return answer(request)

    real.sites["b"].trick = real.sites["c"].trick = emptied
    with pytest.raises(fw.FedweaveError, match="forged, or is for another round"):
        real.call(secure_total, real.cohort, 400)


def test_the_audit_log_lists_everything_that_left(real, monkeypatch):
    heard, hub, before = [], real.coordinator._hub, len(real.audit("b"))

    def overheard(link, message, then=hub._heard):
        heard.extend([messages.encode(message)] * (link.name == "b"))
        return then(link, message)

    monkeypatch.setattr(hub, "_heard", overheard)
    real.call(plain_total, real.cohort), real.call(secure_total, real.cohort, 400)
    with pytest.raises(fw.FedweaveError):
        real.call(plain_total, real.data.batches(1))
    sent = [entry for entry in real.audit("b")[before:] if entry["event"] != "began"]
    assert [(entry["bytes"], entry["sha256"]) for entry in sent] == [
        (len(data), hashlib.sha256(data).hexdigest()) for data in heard
    ]
    contents = {entry["event"]: entry.get("content") for entry in sent}
    assert [*contents] == ["Upload", "Keys", "Shares", "Masked", "Consent", "Revealed", "Refused"]
    [plain], [masked] = contents["Upload"], contents["Masked"]
    assert plain.endswith("int32") and "secure" in masked and "secure" not in plain


def test_the_limit_on_rounds_outlives_a_restart(tmp_path):
    with federation(tmp_path, ["a"]) as real:
        real.offer(plain_total, rounds=2)
        for _ in range(2):
            real.start(policy=Policy(min_cohort=1))
            real.ready()
            assert real.call(plain_total, real.cohort) == total_of("a")
            real.stop("a")
        real.restore()
        with pytest.raises(fw.FedweaveError, match="The 2 rounds that were approved are used up"):
            real.call(plain_total, real.cohort)


def test_a_site_whose_operator_says_no_stops_and_the_coordinator_is_told(tmp_path):
    with federation(tmp_path, ["a"]) as real:
        real.offer(plain_total)
        real.start(approve=lambda review: False, policy=Policy(min_cohort=1))
        assert "did not approve" in real.ended("a").message
        with pytest.raises(fw.FedweaveError, match="'a': refused: The site's operator did not"):
            real.coordinator.wait(0)
        assert [entry["event"] for entry in real.audit("a")] == ["Refused"]
