"""A site verifies each program itself, and holds every coordinator to one privacy budget."""

import secrets

import numpy as np
import optax
import pytest
from msgspec.structs import replace

import fedweave as fw
from fedweave.deploy import Policy, Site
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.manifest import AllowedBatching
from fedweave.deploy.protocol.messages import Given, Kept, Rows, Values, Work
from fedweave.deploy.site.calls import SiteCall
from fedweave.deploy.site.folder import SiteFolder
from tests.deploy.federations import PATIENCE, Rigged, federation, until
from tests.deploy.private_programs import (
    BATCHES,
    COHORT,
    NAMES,
    VISITS,
    exact_sum,
    leaky,
    private,
    stateful,
    with_own_noise,
)

BUDGET = Policy(unit="patient", epsilon=1.0, delta=1e-5)
THRICE = private(7.5)  # which is how often BUDGET pays for it
SPENT = "privacy budget is spent"
ROWS = Rows("data", AllowedBatching(2, 1, None, False), None)
ZERO = Given(messages.packed([fw.to_type("float32")], [np.float32(0)]))
ONE = Given(messages.packed([fw.to_type("int32")], [np.int32(1)]))


@pytest.fixture
def real(tmp_path):
    with federation(tmp_path, NAMES, VISITS) as made:
        yield made


def charged(real, data="data", site="a"):
    ledger = SiteFolder(real.out(site)).ledger(data)
    return ledger.calls if ledger else 0


def review(real, *programs, policy=BUDGET, rounds=10):
    real.offer(*programs, rounds=rounds)
    own = real.identities["a"], real.roster, VISITS.select(["a"]), real.out("a")
    found = Site(real.coordinator.address, *own, approve=bool, policy=policy).check()
    return " ".join(str(found).split())


def test_the_budget_outlasts_a_runs_name_and_its_coordinator(real):
    real.begin(THRICE, policy=BUDGET)
    real.call(THRICE, real.cohort)

    real.coordinator.offer("another name", [THRICE], [real.cohort], 10)
    real.coordinator.wait(PATIENCE)
    real.call(THRICE, real.cohort)

    real.close()
    real.coordinator = real.listening("127.0.0.1:0")
    cohort = real.coordinator.data(VISITS.batch_type).batches(3)
    real.coordinator.offer("a third", [THRICE, private(100.0)], [cohort], 10)
    real.start(policy=BUDGET)
    real.ready()
    real.call(THRICE, cohort)
    with pytest.raises(fw.FedweaveError, match=SPENT):
        real.call(THRICE, cohort)
    real.call(private(100.0), cohort)  # for which there is still room
    assert charged(real) == charged(real, site="b") == 4

    spends = (fw.privacy.verify(THRICE, delta=1e-5, rounds=calls).epsilon for calls in (3, 5))
    assert next(spends) < 1 < next(spends)
    real.coordinator.offer("a fourth", [THRICE], [cohort], 10)
    assert all("cannot pay for 'total'" in real.ended(name).message for name in NAMES)


def test_the_review_gives_the_cost_and_what_is_left(real):
    one, ten = (str(fw.privacy.verify(THRICE, delta=1e-5, rounds=n)).split()[1] for n in (1, 10))
    cost = f"one call costs epsilon {one}, and all 10 that are allowed cost epsilon {ten}."
    said = review(real, THRICE)
    assert cost in said and "Private for one patient" in said and "private requests only" in said
    assert "0% is spent, and 100% is left" in said and "pays for 3 calls" in said
    assert f"The 10 planned would need a budget of epsilon {ten}" in said
    said = review(real, THRICE, policy=Policy())
    assert cost in said and "has no budget" in said

    real.begin(THRICE, policy=BUDGET)
    real.call(THRICE, real.cohort)
    said = review(real, THRICE, rounds=1000)
    assert "30% is spent, and 70% is left" in said and "pays for 2 calls" in said


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (lambda: private(10.0, None), "Its unit is 'row', and not 'patient'"),
        (lambda: private(10.0, "ward"), "Its unit is 'ward', and not 'patient'"),
        (lambda: leaky, "federated_sum sends what a client computed from its rows"),
        (lambda: fw.analytics.summary(VISITS.batch_type), "no guarantee would hold"),
    ],
    ids=["rows", "another column", "a leak", "no noise"],
)
def test_what_does_not_verify_needs_the_policys_leave(real, program, said):
    with pytest.raises(fw.FedweaveError, match=said) as caught:
        review(real, program())
    assert "unverified is false" in caught.value.message
    assert ".py" not in caught.value.message  # No line of a site's own files may leave.
    shown = review(real, program(), policy=replace(BUDGET, unverified=True))
    assert "NOT PRIVATE, and OUTSIDE THE BUDGET" in shown and "costs epsilon" not in shown


def test_no_budget_pays_for_no_noise(real):
    with pytest.raises(fw.FedweaveError, match="cannot pay"):
        review(real, private(0.0), policy=replace(BUDGET, unverified=True))


def test_a_call_is_charged_before_it_is_computed_and_is_not_tried_again(real, monkeypatch):
    seen = []

    def failing(call, *_):
        seen.append(charged(real, site=call._setting.identity.name))
        return False

    real.begin(THRICE, policy=BUDGET)
    monkeypatch.setattr(SiteCall, "_computed", failing)
    with pytest.raises(fw.FedweaveError, match="another would spend it again"):
        real.call(THRICE, real.cohort)
    assert until(lambda: len(seen) == 2) and seen == [1, 1]


def test_a_changed_policy_or_a_lost_ledger_never_renews_the_budget(real):
    real.begin(THRICE, policy=BUDGET)
    real.call(THRICE, real.cohort)
    [file] = (real.out("a") / "ledgers").iterdir()
    older = file.read_bytes()
    real.call(THRICE, real.cohort)
    newest = file.read_bytes()
    real.stop("a"), real.stop("b")
    with pytest.raises(fw.FedweaveError, match="has been spent with the unit 'patient'"):
        review(real, private(7.5, None), policy=replace(BUDGET, unit="row"))
    with pytest.raises(fw.FedweaveError, match="holds a privacy ledger, and the policy has no"):
        review(real, THRICE, policy=Policy())

    real.offer(THRICE)
    for content in older, newest[:-9], None:
        file.write_bytes(content) if content else file.unlink()
        real.start("a", policy=BUDGET)
        assert "Restore" in real.ended("a").message


def test_one_data_set_under_two_names_has_one_budget(real):
    names = "first", "same", "other"
    cohorts = {name: real.coordinator.data(VISITS.batch_type, name).batches(2) for name in names}
    real.coordinator.offer("run", [THRICE], cohorts.values(), 10)
    for site, other in NAMES, NAMES[::-1]:
        data = dict(zip(names, ([site], [site], [other]), strict=True))
        data = {name: VISITS.select(ids) for name, ids in data.items()}
        own = real.identities[site], real.roster, data, real.out(site)
        terms = {"approve": bool, "policy": BUDGET, "tell": real.logs[site].append}
        real.sites[site] = Rigged(real.coordinator.address, *own, **terms)
        real._run(site)
    real.ready()
    for name in "first", "same", "first", "other":
        real.call(THRICE, cohorts[name])
    with pytest.raises(fw.FedweaveError, match=SPENT):
        real.call(THRICE, cohorts["same"])
    assert [charged(real, name) for name in names] == [3, 3, 1]


@pytest.fixture(scope="module")
def lenient(tmp_path_factory):
    """A large budget, which lets unverified programs run too."""
    with federation(tmp_path_factory.mktemp("lenient"), NAMES, VISITS) as made:
        policy = replace(BUDGET, epsilon=50.0, unverified=True)
        made.begin(THRICE, stateful, with_own_noise, keeping, policy=policy)
        yield made


@fw.federated_computation(COHORT)
def keeping(cohort):
    own = fw.federated_map(exact_sum, cohort)
    return fw.federated_sum(own), own


def asked(real, computation, *inputs, keep=()):
    """The call's id, and why the site "a" refuses it, if it does."""
    program, call = real.coordinator._programs[computation._expression].hash, secrets.token_hex(16)
    work = Work(call, program, 0, NAMES, 2, Values([], []), inputs, keep)
    out = real.coordinator._hub.exchange(call, {"a": work}, lambda *_: None, 1, PATIENCE, 1 << 16)
    return call, out.get("a", "")


def test_a_private_operator_takes_only_the_sites_own_rows(lenient):
    before, (call, _) = charged(lenient), asked(lenient, keeping, ROWS)
    for given in Kept(call, 0), Given(messages.packed([BATCHES], [[]])):
        assert "only this site's own rows" in asked(lenient, THRICE, given)[1]
    assert charged(lenient) == before


def test_only_a_state_that_is_shown_to_be_public_can_feed_an_operator(lenient):
    other, _ = asked(lenient, keeping, ROWS)
    first, said = asked(lenient, stateful, ROWS, ZERO, ZERO, ONE, keep=(other,))
    assert said == ""

    def refusal(*states):
        return asked(lenient, stateful, ROWS, *states, ONE, keep=(first, other))[1]

    public, secret = Kept(first, 0), Kept(first, 1)
    assert refusal(public, secret) == ""
    assert "A secret state cannot stand for" in refusal(secret, public)
    assert "rows cannot stand for" in refusal(ROWS, secret)
    for states in (Kept(other, 0), secret), (public, Kept(other, 0)), (Kept(first, 2), secret):
        assert "only the state that its own calls kept" in refusal(*states)


def test_a_seed_decides_a_programs_own_draws_and_never_an_operators(lenient):
    found = [lenient.call(with_own_noise, lenient.cohort, seed=0) for _ in range(3)]
    noised, own = zip(*found, strict=True)
    assert len({*map(float, noised)}) == 3 and len({*map(float, own)}) == 1
    with fw.using(seed=0):
        simulated = with_own_noise(VISITS.batches(2))
    assert own[0] == pytest.approx(simulated[1]) and simulated[0] not in noised


def test_the_review_says_what_a_seed_decides_and_the_policy_can_refuse_it(real):
    warning, strict = "the coordinator's seed decides", Policy(seeds=False)
    assert warning in review(real, with_own_noise, policy=Policy())
    assert warning not in review(real, THRICE, policy=Policy())
    assert "A seed is refused" in review(real, with_own_noise, policy=strict)
    real.begin(with_own_noise, THRICE, policy=strict)
    with pytest.raises(fw.FedweaveError, match="seeds is false"):
        real.call(with_own_noise, real.cohort, seed=0)
    assert real.call(THRICE, real.cohort, seed=0) != real.call(THRICE, real.cohort, seed=0)
    real.call(with_own_noise, real.cohort)


def learner(algorithm, noise, **options):
    def loss(weights, rows):
        return (weights["shared"] + weights["own"] - rows["x"]) ** 2

    model = fw.learning.Model({"shared": 0.0, "own": 0.0}, loss, VISITS.batch_type)
    terms = {"clip": 0.5, "sampling_rate": 0.1, "steps": 5, "expected_batch_size": 200}
    local = fw.learning.dp_sgd(optax.sgd(0.1), unit="patient", **terms, **noise)
    return algorithm(model, local, **options)


def test_dp_sgd_with_a_secure_sum_spends_a_budget_of_exactly_its_epsilon(tmp_path):
    noise = {"epsilon": 1.0, "delta": 1e-5, "rounds": 8}
    process = learner(fw.learning.fed_avg, noise, aggregator=fw.aggregators.secure(4.0))
    columns = {
        "patient": np.arange(8000) // 2,
        "ward": np.ones(8000, int),
        "x": np.full(8000, 0.25),
    }
    data, reviews = fw.data.ClientData.from_arrays(columns, np.repeat(NAMES, 4000)), []
    with federation(tmp_path, NAMES, data) as real:
        cohort = real.data.batches(2, epochs=2**30)  # which would be too long for these rows
        real.coordinator.offer("run", [process], [cohort], 8)
        policy = replace(BUDGET, plain=False)
        real.start(policy=policy, approve=lambda review: not reviews.append(str(review)))
        real.ready()
        assert "ALL of it goes to 8 calls" in reviews[0]
        state = process.initialize()
        for _ in range(8):
            state, _ = real.call(process.next, state, cohort)
        assert sum(process.get_params(state).values()) == pytest.approx(0.25, abs=0.05)
        assert {"Masked"} == {line["event"] for line in real.audit("a")} & {"Masked", "Upload"}

        real.coordinator.offer("more", [process], [cohort], 8)
        assert all("pays for 0 calls" in real.ended(name).message for name in NAMES)


def test_an_algorithm_that_keeps_state_at_the_sites_is_charged_as_any_other(real):
    process = learner(fw.learning.fed_per, {"noise_multiplier": 10.0}, personal=["own"])
    real.begin(process, policy=BUDGET)
    with fw.using(real.coordinator):
        fw.experiment.train(process, real.data, 3, batch_size=2, progress=False, delta=1e-5)
    assert charged(real) == 3 and any((real.out("a") / "kept").rglob("*"))


def test_statistics_for_patients_are_private_requests(real):
    protection = fw.analytics.dp(1.0, delta=1e-5, unit="patient", max_rows=2, ranges={"x": (0, 1)})
    summary = fw.analytics.summary(VISITS.batch_type, columns=["x"], protection=protection)
    real.offer(summary, rounds=1)
    real.start(policy=BUDGET)
    real.ready()
    real.call(summary, real.cohort)
    real.coordinator.offer("again", [summary], [real.cohort], 1)
    assert all("cannot pay" in real.ended(name).message for name in NAMES)
