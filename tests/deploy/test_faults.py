"""Sites that are away, slow, cut off or stopped, and a coordinator that restarts."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import pytest

import fedweave as fw
from fedweave.deploy import Identity, Roster, transport
from fedweave.deploy.coordinator.hub import ABSENT, BUSY, READY
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.messages import AllKeys, Shares, Survivors, Unmask, Work
from fedweave.experiment.storage.checkpoints import KEPT
from tests.deploy.federations import (
    COHORT,
    NAMES,
    PATIENCE,
    federation,
    own_total,
    plain_total,
    secure_total,
    shares,
    total_of,
    until,
)

STEPS = [Work, AllKeys, Shares, Survivors, Unmask]


@fw.federated_computation("int32@SERVER", COHORT, "{int32}@CLIENTS")
def tally(state, cohort, totals):
    """Each site adds its total to its state, so the sum's digits count each site's rounds."""
    totals = fw.federated_map(lambda a, b: a + b, (totals, fw.federated_map(own_total, cohort)))
    return state, fw.federated_sum(totals), totals


TALLY = fw.learning.LearningProcess(
    fw.federated_computation(lambda: fw.federated_value(0, fw.SERVER)),
    tally,
    fw.jax_computation(lambda state: state, "int32"),
    fw.jax_computation(lambda state, params: params, "int32", "int32"),
    fw.jax_computation(lambda: 0),
)


@fw.federated_computation(COHORT)
def noised_then_broadcast(cohort):
    own = fw.federated_map(own_total, cohort)
    noised = fw.federated_sum(own), fw.privacy.gaussian_noise("float32", 1.0)
    sent = fw.federated_broadcast(fw.federated_map(lambda x, z: x + z.astype("float32"), noised))
    return fw.federated_sum(fw.federated_map(lambda x, total: x / total, (own, sent)))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with federation(tmp_path_factory.mktemp("faults"), quorum=3) as made:
        made.begin(plain_total, secure_total, shares, TALLY, noised_then_broadcast)
        made.call(plain_total, made.cohort)  # so that no short deadline has to cover compiling
        yield made


@pytest.fixture
def real(shared):
    yield shared
    shared.coordinator._quorum, shared.coordinator._deadline = 3, PATIENCE
    shared.restore()


def stopping(site, when):
    site.trick = lambda request, answer: site.drop(True) if when(request.body) else answer(request)


def test_a_quorum_goes_on_without_a_site_which_can_come_back(real):
    real.stop("b")
    assert [real.call(plain_total, real.cohort) for _ in range(2)] == [total_of("acd")] * 2
    assert real.coordinator.counted == [*"acd"]
    assert real.logs["hub"] == ["Going on without 'b': not connected"]
    real.restore()
    assert real.call(plain_total, real.cohort) == total_of(NAMES)


def test_without_a_quorum_the_deadline_ends_the_call(real):
    real.stop("b"), real.stop("c")
    real.coordinator._deadline = 0.3
    with pytest.raises(fw.FedweaveError, match=r"3 must\.(\n.*)*\n  'c': not connected"):
        real.call(plain_total, real.cohort)


def test_a_dropout_after_the_first_phase_restarts_the_round(real):
    stopping(real.sites["d"], lambda work: work.phase == 1)
    total, whole = real.call(shares, real.cohort)
    assert total == total_of("abc") and whole == pytest.approx(1)
    assert "The round starts again. A site dropped out" in real.logs["hub"][0]


def test_a_round_that_has_broadcast_noised_totals_is_not_redone_unasked(real):
    stopping(real.sites["d"], lambda work: work.phase == 1)
    with pytest.raises(fw.FedweaveError, match="has spent its privacy budget"):
        real.call(noised_then_broadcast, real.cohort)


def test_a_late_answer_counts_for_nothing_and_holds_up_no_later_round(real):
    released, asked = threading.Event(), []

    def slow(request, answer):
        asked.append(request.ticket)
        released.wait(PATIENCE)
        return answer(request)

    real.sites["a"].trick, real.coordinator._deadline = slow, 1
    try:
        assert real.call(plain_total, real.cohort) == total_of("bcd")
        assert real.logs["hub"] == ["Going on without 'a': no answer by the deadline"]
        real.coordinator._deadline = PATIENCE
        assert real.call(plain_total, real.cohort) == total_of("bcd")
        assert real.states()["a"] == BUSY
    finally:
        released.set()
    real.ready()
    assert "'a': Its Upload is late" in real.refused()
    assert real.call(plain_total, real.cohort) == total_of(NAMES)
    assert len(asked) == 2


def test_an_answer_that_is_sent_twice_counts_once(real):
    def twice(request, answer):
        real.sites["d"]._connection.send(messages.encode(answer(request)))
        return answer(request)

    real.sites["d"].trick = twice
    assert real.call(plain_total, real.cohort) == total_of(NAMES)
    assert real.call(secure_total, real.cohort, 5000) == total_of(NAMES)
    assert "'d': Its Masked is late, repeated" in real.refused()


def test_a_site_that_is_cut_off_at_every_step_reconnects_and_gives_the_same_answers(real):
    site, lost = real.sites["c"], {}

    def cut_once(request, answer):
        if request.ticket not in lost:
            lost[request.ticket] = answer(request)
            site.drop()
        assert answer(request) == lost[request.ticket]
        return answer(request)

    site.trick, real.coordinator._quorum = cut_once, None
    assert real.call(secure_total, real.cohort, 5000) == total_of(NAMES)
    assert len(lost) == 5 and not real.logs["hub"]


@pytest.mark.parametrize("step", STEPS)
def test_a_site_stopped_at_a_step_of_a_secure_round_leaves_the_exact_sum(real, step):
    stopping(real.sites["b"], lambda request: isinstance(request, step))
    counted = NAMES if step in (Survivors, Unmask) else [*"acd"]
    assert real.call(secure_total, real.cohort, 5000) == total_of(counted)
    assert real.coordinator.counted == counted


@pytest.mark.parametrize("step", STEPS)
def test_two_sites_stopped_at_a_step_of_a_secure_round_fail_it(real, step):
    real.call(secure_total, real.cohort, 5000)
    for name in "bc":
        stopping(real.sites[name], lambda request: isinstance(request, step))
    real.coordinator._deadline = 0.3
    with pytest.raises(fw.FedweaveError, match="sites answered, and 3 must"):
        real.call(secure_total, real.cohort, 5000)


def test_a_site_that_restarts_within_a_secure_round_has_the_round_redone(real):
    site = real.sites["b"]

    def forgetful(request, answer):
        if isinstance(request.body, Survivors):
            site._call = site.trick = None
        return answer(request)

    site.trick, real.coordinator._quorum = forgetful, None
    assert real.call(secure_total, real.cohort, 5000) == total_of(NAMES)
    assert "It may have been restarted" in real.logs["hub"][0]


def tallied(real, store, commit=True):
    _, total, states = real.call(tally, 0, real.cohort, store.get(real.names))
    if commit:
        store.put(real.names, states)
    return total


def test_a_sites_state_advances_only_with_committed_rounds(real):
    store = real.data.client_states(TALLY)
    assert tallied(real, store) == total_of(NAMES)
    assert tallied(real, store, commit=False) == tallied(real, store) == 2 * total_of(NAMES)

    site = real.sites["d"]
    site.trick = lambda request, answer: (answer(request), site.drop(True))  # once it has proposed
    assert tallied(real, store) == 3 * total_of("abc")
    real.restore()
    assert tallied(real, store) == 4 * total_of("abc") + 3 * total_of("d")

    for _ in range(KEPT + 2):
        tallied(real, store)
    assert len([*real.out("a").glob("kept/*/*")]) == KEPT + 2


def test_both_ends_restart_from_what_was_committed(tmp_path):
    asked = []

    def approve(review):
        asked.append(review.hash)
        return True

    with federation(tmp_path, ["a", "b"]) as real:
        real.begin(TALLY, approve=approve)
        store = real.data.client_states(TALLY)
        tallied(real, store)
        checkpoint = store.to_arrays()
        tallied(real, store)

        real.stop("a")
        real.coordinator._hub.close()
        real.coordinator = real.listening(real.coordinator.address)
        real.offer(TALLY)
        real.start("a", approve=approve)
        real.ready()
        store = real.coordinator.data(real.local.batch_type).client_states(TALLY)
        assert tallied(real, store.from_arrays(TALLY, checkpoint)) == 2 * total_of("ab")
        assert len(asked) == 2  # once at each site

        real.coordinator.close()
        assert real.ended("a") is real.ended("b") is None


def test_status_says_who_is_missing_and_a_deadline_ends_the_wait(tmp_path):
    with federation(tmp_path, ["a", "b"]) as real:
        real.offer(plain_total)
        real.start("a")
        until(lambda: real.states()["a"] == READY)
        with pytest.raises(fw.FedweaveError, match=r"1 of 2 sites are ready.*\n  'b': not conn"):
            real.coordinator.wait(0.1)
        asking = real.coordinator.address, real.identities["hub"], Roster(real.roster)
        status = transport.status_of(*asking)
    assert (status.run, status.activity) == ("run", "waiting for sites")
    assert status.sites == {"a": READY, "b": ABSENT}


def test_parties_that_dial_at_once_have_the_credentials_replaced_only_for_a_new_roster(tmp_path):
    """gRPC can crash if they are replaced during another party's handshake."""

    def statuses(identity):
        asking = real.coordinator.address, identity, Roster(real.roster)
        with ThreadPoolExecutor(8) as pool:
            return [*pool.map(lambda _: [*transport.status_of(*asking).sites], range(24))]

    make = grpc.ssl_server_certificate_configuration
    with (
        federation(tmp_path, ["a"]) as real,
        mock.patch.object(grpc, make.__name__, wraps=make) as replaced,
    ):
        assert statuses(real.identities["a"]) == [["a"]] * 24
        assert replaced.call_count == 0
        newcomer = Identity.create("b", tmp_path / "b")
        Roster(real.roster).add(tmp_path / "b")
        assert statuses(newcomer) == [["a", "b"]] * 24
        assert replaced.call_count == 1


def test_a_site_may_compute_for_three_times_the_idle_time_out(tmp_path):
    idle, calls = 0.5, []

    def slow(x):
        calls.append(x)
        time.sleep(3 * idle)
        return x

    kernel = fw.python_computation(slow, "int32", result="int32", name="slow")

    @fw.federated_computation(COHORT)
    def program(cohort):
        return fw.federated_sum(fw.federated_map(kernel, fw.federated_map(own_total, cohort)))

    with federation(tmp_path, ["a", "b"], idle=idle) as real:
        real.begin(program, host={"slow": slow})
        assert real.call(program, real.cohort) == total_of("ab")
    assert sorted(calls) == [2, 30] and not real.logs["hub"]
