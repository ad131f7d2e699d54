"""Four `fedweave site run` processes, of which one reads PostgreSQL, and what befalls them."""

import contextlib
import hashlib
import os
import random
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import optax
import pandas as pd
import pytest

import fedweave as fw
from fedweave.deploy.protocol import messages
from fedweave.deploy.site.audit import chain_of
from fedweave.deploy.site.folder import SiteFolder
from tests.deploy import analyst_process
from tests.deploy.operators import LONG, ROOT, command, lines_of, python, until
from tests.deploy.standing_sites import Consortium
from tests.stats.trials import SECURE, dealt, trial

TABLE = trial(rows=500).dropna()[["age", "sex", "arm", "dose", "ill", "time", "died"]]
TABLE = TABLE.assign(clinic=["abcd"[k % 7 % 4] for k in range(len(TABLE))])
OWN = {name: own.drop(columns="clinic") for name, own in TABLE.groupby("clinic")}
POOLED = dealt(TABLE)

# One that is killed, or whose disk is full, might leave half an entry in the compilation cache.
MORTAL, CACHES_NOTHING = "ad", {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}


class Hospitals(Consortium):
    def __init__(self, stack, password, *arguments, **policy):
        self._stack, self._password = stack, password
        super().__init__(*arguments, **policy)

    def start(self, name):
        more = {"FEDWEAVE_DB_PASSWORD": self._password} | (CACHES_NOTHING if name in MORTAL else {})
        words = "-m", "fedweave", "site", "run", self.files[name]
        self.sites[name] = self.launched(f"{name}.log", words, more)

    def launched(self, log, words, more):
        with open(self.folder / log, "a") as file:
            options = {"stdout": file, "stderr": file, "env": os.environ | more, "cwd": ROOT}
            return self._stack.enter_context(python(*words, **options))

    def said(self, name):
        return (self.folder / f"{name}.log").read_text()

    def audit(self, name):
        return self.folder / f"at-{name}/audit.jsonl"

    def logged(self, name):
        return [link.entry for link in chain_of(self.audit(name)) if link.entry]

    def are_up(self):
        return all(site.poll() is None for site in self.sites.values())


@pytest.fixture(scope="module")
def four(tmp_path_factory, postgresql):
    """Site b is German, c has codes, and d is a database with another unit of time."""
    b = OWN["b"].rename(columns={"sex": "Geschlecht"}).replace({"male": "M", "female": "w"})
    c = OWN["c"].assign(sex=1 + (OWN["c"].sex == "male"), ill=OWN["c"].ill.map({0: "no", 1: "yes"}))
    d = OWN["d"].assign(time=OWN["d"].time / 8, sex=OWN["d"].sex.str.upper())
    rows = ", ".join(str((k, *row)) for k, row in enumerate(d.itertuples(index=False)))
    postgresql.run(f"""
        create table stays (mrn int, years float8, gender text, arm text, dose float8, ill float8,
                            stay float8, died float8);
        insert into stays values {rows}""")
    data = {
        "b": {
            "rename": {"Geschlecht": "sex"},
            "recode": {"sex": {"M": "male", "W": "female"}},
            "scale": {"dose": 4},
        },
        "c": {"recode": {"sex": {"1": "female", "2": "male"}, "ill": {"no": 0, "yes": 1}}},
        "d": {
            "url": postgresql.url,
            "query": "select * from stays order by mrn",
            "rename": {"years": "age", "gender": "sex", "stay": "time"},
            "scale": {"time": 8},
            "hide": ["mrn"],
        },
    }
    tables = {"a": OWN["a"], "b": b.assign(dose=b.dose / 4), "c": c, "d": None}
    policy = {"approve": ["standard", "private"], "epsilon": 30, "delta": 1e-5}
    with contextlib.ExitStack() as stack:
        stack.callback(postgresql.run, "drop table stays")
        folder = tmp_path_factory.mktemp("hospitals")
        yield Hospitals(stack, postgresql.password, folder, tables, data, **policy)


@pytest.fixture
def later():
    pool = ThreadPoolExecutor(1)
    yield pool.submit
    pool.shutdown(wait=False)


def t_test(data):
    return fw.stats.t_test(data, "dose", "ill").statistic


def test_a_study_and_a_training_run_give_the_pooled_results(four, later):
    def trained(data):
        model = fw.learning.Model(0.0, lambda w, batch: (batch["time"] - w) ** 2, data.batch_type)
        process = fw.learning.fed_avg(model, optax.sgd(0.1))
        return fw.experiment.train(process, data, 3, shuffle=False, progress=False).params

    outcome = {"duration": "time", "event": "died"}
    for function, options in [
        (fw.stats.describe, {"columns": ["age", "dose", "arm"], "by": "sex"}),
        (fw.stats.glm, {"formula": "ill ~ sex + dose", "family": "binomial"}),
        (fw.stats.cox, {**outcome, "formula": "sex + dose", "by_site": True}),
    ]:
        with four.hub() as hub:
            found = function(hub.dataset("visits", wait=LONG), **options)
        pooled = function(POOLED, **options)
        pd.testing.assert_frame_equal(found.to_frame(), pooled.to_frame(), rtol=1e-8)
    with four.hub() as hub:
        params = later(trained, hub.dataset("visits", ["time"], wait=LONG))
        four.decide("approve")
        assert params.result(LONG) == pytest.approx(trained(POOLED))
    assert four.are_up()


def test_a_site_outlives_a_failed_kernel_and_a_database_that_is_down(four, later, postgresql):
    with four.hub() as hub:
        visits, ages = (hub.dataset("visits", columns, wait=LONG) for columns in (None, ["age"]))

        @fw.federated_computation(fw.at_clients(fw.SequenceType(ages.batch_type)))
        def past_its_bound(cohort):
            rows = fw.federated_computation(
                lambda own: fw.sequence_reduce(own, 0, lambda n, _: n + 1)
            )
            return fw.federated_secure_sum(fw.federated_map(rows, cohort), 1)

        failing = later(past_its_bound, ages.batches(10))
        four.decide("approve")
        with pytest.raises(fw.FedweaveError, match="failed at 4 of the sites"):
            failing.result(LONG)

        with postgresql.stopped():
            with pytest.raises(
                fw.FedweaveError, match="'d': refused: The site cannot read its data"
            ):
                t_test(hub.dataset("visits", wait=LONG))
            assert "'visits' cannot be read" in four.said("d")
        assert t_test(visits) == pytest.approx(t_test(POOLED))
    assert four.are_up()


def test_a_site_whose_disk_is_full_sends_nothing_unlogged_and_recovers(four, later, monkeypatch):
    pid, unlimited, heard = four.sites["a"].pid, resource.RLIM_INFINITY, []
    with four.hub() as hub:
        visits, hear = hub.dataset("visits", wait=LONG), hub._hub._heard

        def overheard(link, message):
            if link.name == "a":
                heard.append(hashlib.sha256(messages.encode(message)).hexdigest())
            return hear(link, message)

        monkeypatch.setattr(hub._hub, "_heard", overheard)
        for room in 0, 150, 700, 1100, 1600, 3000:  # so that it fills at different entries
            limit, said = four.audit("a").stat().st_size + room, four.said("a")
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, unlimited))
            found = later(fw.stats.t_test, visits, "dose", "ill", protection=SECURE)
            until(lambda said=said: "\nCannot write" in "\n" + four.said("a").removeprefix(said))
            assert not found.done()
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
            assert found.result(LONG).statistic == pytest.approx(t_test(POOLED))
    assert heard and {*heard} <= {entry.sha256 for entry in four.logged("a")}
    assert four.are_up() and command("audit", "verify", four.audit("a").parent) == 0


def test_either_end_may_be_killed_at_any_moment(four, request):
    """A moment is a request, and a number of entries that a site has logged since it began."""
    rng, requests, approved = random.Random(15), analyst_process.REQUESTS, []
    (tries := four.folder / "tries.jsonl").touch()
    words = "-m", "tests.deploy.analyst_process", four.address, four.folder
    analyst = four.launched("analyst.log", words, CACHES_NOTHING)

    request.addfinalizer(lambda: analyst.kill())

    def operated(condition):
        for name in analyst_process.SITES:
            for letter in four.waiting(name):
                approved.append((name, letter.id))
                assert command("site", "approve", four.files[name], letter.id) == 0
        assert four.are_up() and analyst.poll() in (None, 0), four.said("analyst")
        return condition()

    def has_begun(number):
        return {"began": number} in lines_of(tries) or analyst.poll() == 0

    def entries(name):
        return four.audit(name).read_bytes().count(b"\n")

    victims = rng.sample([*MORTAL * 3, *["analyst"] * 4], 10)
    doomed = dict(zip(sorted(rng.sample(range(len(requests) - 1), 10)), victims, strict=True))
    for number in range(len(requests)):
        until(lambda number=number: operated(lambda: has_begun(number)))
        if not (victim := doomed.get(number)):
            continue
        watched = victim if victim in four.sites else "a"
        moment = entries(watched) + rng.randrange(
            1, 30 if requests[number][0] in "t_test glm" else 6
        )
        until(
            lambda w=watched, m=moment, n=number: operated(
                lambda: entries(w) >= m or has_begun(n + 1)
            )
        )
        (process := four.sites.get(victim, analyst)).kill()
        process.wait()
        if victim in four.sites:
            four.start(victim)
        else:
            analyst = four.launched("analyst.log", words, CACHES_NOTHING)
    until(lambda: operated(lambda: analyst.poll() == 0))

    answers = [each["answer"] for each in lines_of(tries) if "answer" in each]
    pooled = POOLED.select(analyst_process.SITES)
    for number, ((kind, _), found) in enumerate(zip(requests, answers, strict=True)):
        if kind in ("private", "operator"):
            assert found == pytest.approx(pooled.sizes.sum(), abs=50 * (kind == "private"))
        else:
            assert found == pytest.approx(analyst_process.answer(number, pooled, None), rel=1e-7)
    kinds = [kind for kind, _ in requests]
    assert len(approved) == len({*approved}) == 3 * kinds.count("operator")
    for name in analyst_process.SITES:
        logged = four.logged(name)
        paid = {entry.call: entry.program for entry in logged if entry.event == "private"}
        sent = {
            e.call for e in logged if e.program in paid.values() and e.event in ("Upload", "Masked")
        }
        charged = SiteFolder(four.audit(name).parent).ledger("visits").calls
        assert sent <= paid.keys() and charged >= len(paid) >= kinds.count("private")
        assert command("audit", "verify", four.audit(name).parent) == 0


def test_sigterm_ends_a_site_cleanly_whether_or_not_it_is_connected(four):
    def end(*names):
        for name in names:
            said = four.said(name)
            four.sites[name].send_signal(signal.SIGTERM)
            assert four.sites[name].wait(LONG) == 0
            assert "Traceback" not in four.said(name).removeprefix(said)

    with four.hub() as hub:
        hub.dataset("visits", wait=LONG)
        end("a", "d")
    end("b", "c")
