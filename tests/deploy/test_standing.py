"""Sites that stay up: harmonising, approvals, and data that changes."""

import json
from concurrent.futures import ThreadPoolExecutor

import optax
import pandas as pd
import pytest

import fedweave as fw
from fedweave.deploy import Roster, transport
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.proposals import Proposal
from fedweave.deploy.standing import inbox
from tests.deploy.federations import PATIENCE, until
from tests.deploy.operators import command
from tests.deploy.standing_sites import consortium, write_site
from tests.stats.trials import SECURE, dealt, trial

TABLE = trial().query("clinic != 'd'")[
    ["clinic", "age", "sex", "arm", "dose", "ill", "time", "died"]
]
OWN = {name: own.drop(columns="clinic") for name, own in TABLE.groupby("clinic")}
TWO = {name: OWN[name] for name in "ab"}
OUTCOME = {"duration": "time", "event": "died"}


@pytest.fixture
def later():
    """Runs the analyst's side while the test plays the operators."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Site b is German and has names, and c has codes and one more column."""
    b = OWN["b"].rename(columns={"sex": "Geschlecht"}).replace({"male": "M", "female": "w"})
    b = b.assign(dose=b.dose / 4, Nachname=[f"Zwiebel{k}" for k in range(len(b))])
    c = OWN["c"].assign(sex=1 + (OWN["c"].sex == "male"), ill=OWN["c"].ill.map({0: "no", 1: "yes"}))
    data = {
        "b": {
            "rename": {"Geschlecht": "sex", "Nachname": "surname"},
            "recode": {"sex": {"M": "male", "W": "female"}},
            "scale": {"dose": 4},
            "hide": ["surname"],
        },
        "c": {"recode": {"sex": {"1": "female", "2": "male"}, "ill": {"no": 0, "yes": 1}}},
    }
    tables = {"a": OWN["a"].assign(weight=OWN["a"].age), "b": b, "c": c.assign(weight=c.age)}
    policy = {"approve": ["standard", "private"], "epsilon": 8, "delta": 1e-5}
    with consortium(tmp_path_factory.mktemp("sites"), tables, data, **policy) as running:
        yield running


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (fw.stats.describe, {"columns": ["dose", "ill", "arm"], "by": "sex"}),
        (fw.stats.glm, {"formula": "ill ~ sex + dose", "family": "binomial", "each_site": True}),
        (fw.stats.cox, {**OUTCOME, "formula": "sex + dose", "by_site": True, "protection": SECURE}),
    ],
)
def test_harmonised_sites_give_the_pooled_result(three, function, options, monkeypatch):
    sent, encode = [], messages.encode
    monkeypatch.setattr(messages, "encode", lambda m: sent.append(encode(m)) or sent[-1])
    with three.hub() as hub:
        visits = hub.dataset("visits")
        assert {*visits.batch_type.names} == {*OWN["a"]}
        found, pooled = function(visits, **options), function(dealt(TABLE), **options)
    pd.testing.assert_frame_equal(found.to_frame(), pooled.to_frame(), rtol=1e-8)
    if options.get("each_site"):
        pd.testing.assert_frame_equal(found.sites, pooled.sites, rtol=1e-8)
    assert b"dose" in (wire := b"".join(sent))
    assert not [word for word in (b"Zwiebel", b"Nachname", b"surname") if word in wire]


def test_a_site_that_lacks_a_column_is_named_and_left_out(three):
    with three.hub() as hub:
        with pytest.warns(UserWarning, match="'b' is left out: It has no column 'weight'"):
            found = fw.stats.t_test(hub.dataset("visits"), "weight", "sex")
        assert found.nobs == len(OWN["a"]) + len(OWN["c"])
        assert [*hub.dataset("visits", ["weight"])] == ["a", "c"]
        with pytest.raises(fw.FedweaveError, match="no column 'surname'"):
            fw.stats.describe(hub.dataset("visits"), "surname")
        with pytest.raises(fw.FedweaveError, match="They serve 'visits'"):
            hub.dataset("wards")


def test_private_requests_are_approved_by_policy_until_the_budget_is_spent(three):
    with three.hub() as hub:
        visits = hub.dataset("visits", ["age"])
        protection = fw.analytics.dp(4.0, delta=1e-5, unit="row")
        count = fw.analytics.count(visits.batch_type, protection=protection)
        for _ in range(2):
            assert abs(count(visits.batches(100))["age"] - len(TABLE)) < 20
        with pytest.raises(fw.FedweaveError, match="budget cannot pay"):
            for _ in range(3):
                count(visits.batches(100))
        assert fw.stats.t_test(hub.dataset("visits"), "age", "sex").nobs == len(TABLE)


def test_any_other_program_waits_for_the_operator(three, later):
    with three.hub() as hub:
        visits = hub.dataset("visits")
        mean = later(fw.analytics.mean(visits.batch_type, "age"), visits.batches(100))
        until(lambda: len(hub._hub.pending()) == 3)
        status = transport.status_of(hub.address, three.identities["hub"], Roster(three.roster))
        assert status.contacts["a"].pending == three.waiting("a")[0].id[:12]
        assert status.contacts["a"].version >= "0.2"
        review, *_ = three.decide("approve")
        assert mean.result(PATIENCE)["age"] == pytest.approx(TABLE.age.mean())
    assert "NEITHER STANDARD NOR PRIVATE" in review
    assert f"On the columns 'age', in {len(OWN['a'])} rows" in review


def test_a_model_of_ones_own_trains_after_one_approval(three, later, tmp_path):
    def trained(data, **options):
        model = fw.learning.Model(0.0, lambda w, batch: (batch["age"] - w) ** 2, data.batch_type)
        process = fw.learning.fed_avg(model, optax.sgd(0.1))
        return fw.experiment.train(process, data, 3, shuffle=False, progress=False, **options)

    with three.hub() as hub:
        result = later(trained, hub.dataset("visits", ["age"]), out=tmp_path / "run")
        three.decide("approve")
        assert result.result(PATIENCE).params == pytest.approx(trained(dealt(TABLE)).params)
        assert hub._hub.status().round == 3


def test_a_request_that_calls_itself_standard_is_not_approved_by_policy(three, later, monkeypatch):
    """It has an honest proposal, and other programs, rows or variables."""
    with three.hub() as hub:
        offers, offer = [], hub._offer
        monkeypatch.setattr(hub, "_offer", lambda *a, **k: offers.append((a, k)) or offer(*a, **k))
        visits = hub.dataset("visits")
        for column in "age", "dose":
            fw.stats.t_test(visits, column, "sex")
        (run, [blueprint], cohorts, calls), honest = offers[2]
        [scope] = honest["proposal"].scopes
        secure = Proposal("", (type(scope)(scope.data, "t_test", "", scope.census, True),))
        other = Proposal("", (type(scope)(scope.data, "crosstab", "", scope.census, False),))
        for programs, own, proposal in [
            ([blueprint.computation], cohorts, honest["proposal"]),
            ([blueprint, blueprint.computation], cohorts, honest["proposal"]),
            ([blueprint], offers[-1][0][2], honest["proposal"]),
            ([blueprint], cohorts, secure),
            ([blueprint], cohorts, other),
            ([blueprint], cohorts, None),
        ]:
            offer(run, programs, own, calls, proposal=proposal)
            assert all("NEITHER STANDARD" in review for review in three.decide("reject"))
            with pytest.raises(fw.FedweaveError, match="operator rejected"):
                until(lambda: not hub._hub.pending() and hub.wait(PATIENCE))


def test_one_approval_covers_a_study_and_outlasts_restarts(tmp_path, later, capsys):
    (study := tmp_path / "study.toml").write_text("""
        title = "Sex and survival"
        data.name = "visits"
        analysis = [
            { name = "t_test", column = "age", by = "sex", where = "dose > 1" },
            { name = "kaplan_meier", duration = "time", event = "died" },
        ]""")
    with consortium(tmp_path, TWO) as two:
        who = "--identity", tmp_path / "hub", "--roster", two.roster
        words = "study", study, "--listen", two.address, *who, "--out", tmp_path / "out"
        status = later(command, *words)
        [letter] = until(lambda: two.waiting("a"))
        two.stop("a")
        assert command("site", "pending", two.files["a"]) == 0
        assert f"Request {letter.id[:12]}" in capsys.readouterr().out
        [review] = two.decide("approve", "a")
        two.start("a")
        two.decide("approve", "b")
        assert status.result(PATIENCE) == 0

        two.stop("a"), two.start("a")
        assert command(*words) == 0 and not two.waiting("a")
        two.stop("a")
        write_site(tmp_path, "a", two.address, TWO["a"], min_cell=2)
        two.start("a")
        status = later(command, *words)
        two.decide("reject", "a")
        assert status.result(PATIENCE) == 2 and "operator rejected" in capsys.readouterr().err

    rows = f"Rows: {(OWN['a'].dose > 1).sum()} of this site's {len(OWN['a'])}, where dose > 1."
    said = ["coordinator 'hub'", "'Sex and survival'", "A t-test, of 'age', 'sex'", rows]
    said += ["EACH EVENT'S TIME", "Who receives it", "Cost in privacy", "Manifest", "int64["]
    assert sorted(said, key=review.index) == said


def test_data_that_changes_during_a_run_is_noticed(tmp_path, later):
    with consortium(tmp_path, TWO, approve=["standard"]) as two, two.hub() as hub:
        visits = hub.dataset("visits", ["age"])
        count, cohort = fw.analytics.count(visits.batch_type), visits.batches(100)
        hub.offer("counting", [count], [cohort], 5)
        two.decide("approve")
        hub.wait(PATIENCE)
        TWO["a"][5:].to_csv(tmp_path / "a.csv", index=False)
        assert count(cohort)["age"] == sum(map(len, TWO.values()))
        assert "'visits' has changed. 'counting' keeps the earlier rows." in two.logs["a"]
        two.stop("a"), two.start("a")
        with pytest.raises(fw.FedweaveError, match="data has changed since this run began"):
            until(lambda: "refused" in hub._hub.states(["a"])["a"] and hub.wait(PATIENCE))
        found = fw.stats.t_test(hub.dataset("visits"), "age", "sex")
        assert found.nobs == sum(map(len, TWO.values())) - 5


def test_a_refusal_is_heard_at_once_and_the_site_stays_up(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "MOST_PENDING", 1)
    with consortium(tmp_path, TWO, approve=["standard"], plain=False) as two, two.hub() as hub:
        visits = hub.dataset("visits", wait=PATIENCE)
        with pytest.raises(fw.FedweaveError, match=r"(?s)Too few sites.*plain is false"):
            fw.stats.t_test(visits, "age", "sex")
        secure = fw.analytics.count(visits.batch_type, protection=SECURE)
        hub.offer("first", [secure], [visits.batches(9)], 1)
        until(lambda: len(hub._hub.pending()) == 2)
        with pytest.raises(fw.FedweaveError, match="inbox is full"):
            hub.offer("second", [secure], [visits.batches(9)], 1)
            hub.wait(PATIENCE)
        assert fw.stats.t_test(visits, "age", "sex", protection=SECURE).nobs
    assert command("audit", "verify", tmp_path / "at-a") == 0


def test_an_inbox_of_version_1_is_read(tmp_path):
    letter = {
        "version": 1,
        "id": "ab",
        "received": "2027-01-02",
        "review": "",
        "decision": "pending",
    }
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/ab.json").write_text(json.dumps(letter))
    assert inbox.Inbox(tmp_path).find("a").decision == "pending"
