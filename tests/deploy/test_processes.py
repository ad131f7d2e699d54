"""Separate processes over mutual TLS give the simulation's results, even when they are killed."""

import contextlib
import json
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest

import fedweave as fw
from tests.deploy import operators
from tests.deploy.operators import LONG, SITES, command, join, lines_of, logged, python, serve

DATA = operators.readings()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A coordinator in this process, and two sites in their own."""
    operators.found_federation(home := tmp_path_factory.mktemp("pair"))
    with contextlib.ExitStack() as stack:
        hub = fw.deploy.Coordinator("127.0.0.1:0", home / "hub", home / "roster.toml", deadline=60)

        def start(name):
            words = "-m", "tests.deploy.site_process", hub.address, name, home
            sites[name] = stack.enter_context(python(*words, cwd=operators.ROOT))

        sites = {}
        with hub:
            for name in SITES:
                start(name)
            yield SimpleNamespace(hub=hub, home=home, sites=sites, start=start)
        assert [site.wait(LONG) for site in sites.values()] == [0, 0]


def learning(algorithm, **options):
    def loss(weights, batch):
        return (batch["x"] @ weights - batch["y"]) ** 2

    model = fw.learning.Model(np.zeros(2, "float32"), loss, DATA.batch_type)
    return algorithm(model, optax.sgd(0.03), **options)


def assert_trains_as_simulated(pair, run, process, rounds=4, sampler=None):
    options = {"batch_size": 5, "seed": 1, "progress": False}
    remote = pair.hub.data(DATA.batch_type)
    pair.hub.offer(run, [process], [remote.batches(5)], rounds + 3)
    assert pair.hub.wait(LONG) == [*SITES]
    with fw.using(pair.hub):
        real = fw.experiment.train(process, remote, rounds, sampler=sampler, **options)
    simulated = fw.experiment.train(process, DATA, rounds, **options)
    assert simulated.params[0] > 0.5
    np.testing.assert_allclose(real.params, simulated.params, atol=1e-5)
    for ours, theirs in zip(real.history, simulated.history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def sent_by(pair, name, run):
    entries = lines_of(pair.home / f"at-{name}/audit.jsonl")
    return {entry["event"] for entry in entries if entry.get("run") == run}


def test_fed_avg(pair):
    assert_trains_as_simulated(pair, "plain", learning(fw.learning.fed_avg))
    assert "Upload" in sent_by(pair, "north", "plain")


def test_secure_fed_avg(pair):
    process = learning(fw.learning.fed_avg, aggregator=fw.aggregators.secure(4.0))
    assert_trains_as_simulated(pair, "secure", process)
    assert sent_by(pair, "north", "secure") & {"Masked", "Upload"} == {"Masked"}


def test_a_program_of_two_phases(pair):
    @fw.jax_computation
    def distances(total, batch):
        return total[0] + ((batch["y"] - total[1]) ** 2).sum(), total[1]

    @fw.federated_computation(fw.at_clients(fw.SequenceType(DATA.batch_type)))
    def spread(cohort):
        @fw.federated_computation
        def total(rows):
            return fw.sequence_reduce(rows, np.float32(0), lambda s, batch: s + batch["y"].sum())

        @fw.federated_computation
        def squares(rows, mean):
            return fw.sequence_reduce(rows, (np.float32(0), mean), distances)[0]

        mean = fw.federated_map(lambda s: s / 37, fw.federated_sum(fw.federated_map(total, cohort)))
        return fw.federated_sum(fw.federated_map(squares, (cohort, fw.federated_broadcast(mean))))

    cohort = pair.hub.data(DATA.batch_type).batches(5)
    pair.hub.offer("two phases", [spread], [cohort], 1)
    pair.hub.wait(LONG)
    with fw.using(pair.hub):
        real = spread(cohort)
    assert real == pytest.approx(spread(DATA.batches(5)), rel=1e-5)
    assert real == pytest.approx(37 * DATA.column("y").var(), rel=1e-5)
    uploads = logged(pair.home / "at-south", "Upload")
    assert [entry["phase"] for entry in uploads if entry["run"] == "two phases"] == [0, 1]


def test_scaffold_with_a_site_that_is_killed_and_started_again(pair):
    def killing(ids, number):
        if number == 3:
            pair.sites["south"].kill()
            pair.sites["south"].wait()
            pair.start("south")
        return ids

    first = pair.sites["south"]
    process = learning(fw.learning.scaffold, num_clients=2)
    assert_trains_as_simulated(pair, "scaffold", process, 6, killing)
    assert first.returncode == -9
    assert (pair.home / "south/asked").read_text().split("\n").count("scaffold") == 1


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operators.found_federation(tmp_path)
    return operators.free_address()


def test_a_budget_survives_a_kill_of_the_site(tmp_path):
    @fw.federated_computation(fw.at_clients(fw.SequenceType(DATA.batch_type)))
    def total(cohort):
        options = {"clip": 1.0, "noise_multiplier": 7.5}
        own = fw.privacy.sum_over_units(cohort, lambda row: row["y"].sum(), **options)
        return fw.federated_sum(own)

    def calls_answered(run, most):
        """By a new process, for a new coordinator. The process is then killed."""
        with fw.deploy.Coordinator(
            "127.0.0.1:0", tmp_path / "hub", tmp_path / "roster.toml"
        ) as hub:
            words = "-m", "tests.deploy.site_process", hub.address, "north", tmp_path, policy
            hub.offer(run, [total], [cohort := hub.data(DATA.batch_type).batches(5)], 100)
            with python(*words, cwd=operators.ROOT) as site, fw.using(hub):
                hub.wait(LONG)
                with contextlib.suppress(fw.FedweaveError):
                    for _ in range(most):
                        total(cohort)
            assert site.returncode == -9
        return len(logged(tmp_path / "at-north", "Upload"))

    operators.found_federation(tmp_path, ["north"])
    policy = tmp_path / "policy.toml"
    policy.write_text('min_cohort = 1\nunit = "row"\nepsilon = 1\ndelta = 1e-5')
    assert [calls_answered("first", 2), calls_answered("second", 5)] == [2, 3]
    assert "budget is spent" in logged(tmp_path / "at-north", "Refused")[0]["content"][0]


def kill_and_resume(address, kills, seed):
    """Each life but the last has no end in sight, and is cut short in a round. Gives the rounds."""
    rng, source = random.Random(seed), ["e.toml", "--out=run", "--rounds=10000"]

    def sent():
        return sum(len(lines_of(f"at-{name}/audit.jsonl")) for name in SITES)

    def done():
        return len(lines_of("run/metrics.jsonl"))

    for life in range(1, kills + 1):  # Each orders its sets differently, which must not matter.
        earlier, env = done(), os.environ | {"PYTHONHASHSEED": str(life)}
        with python("-m", "fedweave", *serve(address, *source), env=env) as hub:
            operators.until(lambda earlier=earlier: done() > earlier or hub.poll() is not None)
            moment = sent() + rng.randrange(1, 12)
            operators.until(lambda moment=moment: sent() >= moment or hub.poll() is not None)
            time.sleep(rng.uniform(0, 0.005))
        assert hub.returncode == -9
        source = ["run", "--resume"]
    rounds = done() + 4
    assert command(*serve(address, *source, "--rounds", rounds)) == 0
    assert [row["round"] for row in lines_of("run/metrics.jsonl")] == [*range(1, rounds + 1)]
    return rounds


def test_serve_and_join_equal_train_though_the_coordinator_is_killed(address):
    operators.write_experiment(algorithm="scaffold")
    with contextlib.ExitStack() as stack:
        joining = (python("-m", "fedweave", *join(address, name, "--yes")) for name in SITES)
        sites = [*map(stack.enter_context, joining)]
        rounds = kill_and_resume(address, kills=2, seed=0)
        assert [site.wait(LONG) for site in sites] == [0, 0]
    operators.assert_simulation_agrees("run", rounds)
    # The whole request, its survey, the run, and the run with its last round brought forward.
    assert len(logged("at-north", "approved")) == 4


def test_a_killed_private_run_is_charged_for_every_call_that_a_site_saw(address):
    privacy = {"clip": 1.0, "noise_multiplier": 2.0}
    operators.write_experiment(data=operators.DECLARED, privacy=privacy)
    Path("alone.toml").write_text("min_cohort = 1")  # One site trains, and the other tests.
    sites = [operators.in_thread(*join(address, n, "--yes", "--policy=alone.toml")) for n in SITES]
    rounds = kill_and_resume(address, kills=1, seed=1)
    assert operators.statuses(sites) == [0, 0]

    training = json.loads(Path("run/manifest.json").read_text())["programs"][0]
    calls = [e for name in SITES for e in logged(f"at-{name}", "began") if e["program"] == training]
    charged = len(lines_of("run/ledger.jsonl"))
    assert rounds <= len(calls) <= charged <= rounds + 1
    spend = fw.privacy.spent(fw.aggregators.dp(1.0, 2.0, 1), delta=1e-6, rounds=charged)
    assert lines_of("run/metrics.jsonl")[-1]["epsilon"] == pytest.approx(spend.epsilon)
    assert not Path("run/survey.fw").exists()
