"""The training loop takes its guarantee from the program, and says what that leaves out."""

import copy
import functools
import json
import shutil
import warnings

import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.data import samplers
from fedweave.experiment.report import write_report
from fedweave.experiment.storage.accounts import Account
from fedweave.experiment.storage.folder import RunFolder
from tests.experiment.runs import GOLDEN, Killed, dying, loss, process, rows, train

EVERYONE = {"sampler": samplers.everyone(), "test": None}


@functools.cache
def patients():
    """Each has three rows, at one of three clients."""
    index = np.arange(90)
    x = np.stack([index % 5 - 2, index % 7 - 3], 1) / 2
    columns = {"x": x, "y": x @ [2, -1], "patient": [f"p{k}" for k in index // 3]}
    return fw.data.ClientData.from_arrays(columns, index // 30)


@functools.cache
def dp_sgd(noise=2.0, unit=None):
    data = patients() if unit else rows()
    model = fw.learning.Model({"w": np.zeros(2, "f4"), "b": np.float32(0)}, loss, data.batch_type)
    settings = {"clip": 1.0, "sampling_rate": 0.5, "steps": 2, "expected_batch_size": 4}
    local = fw.learning.dp_sgd(optax.sgd(0.1), noise_multiplier=noise, unit=unit, **settings)
    return fw.learning.fed_avg(model, local)


@functools.cache
def only_noise(multiplier=3.0):
    """A user's own algorithm, with no aggregator. Its state is the last round's noise."""

    @fw.federated_computation
    def initialize():
        return fw.federated_value(np.float32(0), fw.SERVER)

    @fw.federated_computation("float32@SERVER", fw.at_clients(fw.SequenceType(rows().batch_type)))
    def one_round(state, cohort):
        zeros = fw.federated_value(np.float32(0), fw.CLIENTS)
        return fw.privacy.sum_over_clients(zeros, clip=1.0, noise_multiplier=multiplier)

    return fw.IterativeProcess(initialize, one_round)


def test_a_users_own_private_algorithm_has_a_ledger_that_the_folder_alone_explains(tmp_path):
    result = train(process=only_noise(), rounds=3, seed=None, out=tmp_path, **EVERYONE)
    assert result.privacy.epsilon == pytest.approx(fw.privacy.epsilon(3.0, 1, 3, 1e-6))
    assert result.privacy.verified and not result.privacy.simulated
    assert str(Account.of(RunFolder(tmp_path)).spent()) == str(result.privacy)


def test_a_loaded_process_resumes_the_run_of_the_one_that_was_saved(tmp_path):
    fw.save(process("dp"), tmp_path / "round.fw")
    loaded, options = fw.load(tmp_path / "round.fw"), EVERYONE | {"out": tmp_path / "run"}
    assert loaded.aggregator is None
    train("dp", rounds=2, **options)
    resumed = train(process=loaded, rounds=4, resume=True, **options)
    assert resumed.privacy == train("dp", rounds=4, **EVERYONE).privacy
    assert resumed.privacy.verified


def test_the_price_is_the_programs_whatever_its_aggregator_says():
    mislabelled = copy.copy(only_noise())
    mislabelled.aggregator = fw.aggregators.dp(1.0, 100.0, 4)
    result = train(process=mislabelled, rounds=1, **EVERYONE)
    assert result.privacy.epsilon == pytest.approx(fw.privacy.epsilon(3.0, 1, 1, 1e-6))


def test_a_round_of_another_price_is_refused_though_its_program_cannot_be_compared(tmp_path):
    train(process=dp_sgd(), rounds=1, out=tmp_path, **EVERYONE)
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('"fedweave ', '"an earlier fedweave '))
    for other, now in [
        (dp_sgd(9.0), "noise multiplier 9 at rate 0.5 in each of 2 steps for one row"),
        (process("dp"), "noise multiplier 4 for one whole client"),
        (process(), "none"),
    ]:
        with pytest.raises(
            ValueError, match=f"privacy was noise multiplier 2 .*, and is now {now}"
        ):
            train(process=other, rounds=2, out=tmp_path, resume=True, **EVERYONE)


def test_an_older_folder_is_charged_what_it_declared_and_takes_no_less_noise(tmp_path):
    folder = shutil.copytree(GOLDEN / "dp", tmp_path / "run")
    assert not Account.of(RunFolder(folder)).spent().verified

    def resumed(noise):
        private = fw.aggregators.dp(1.0, noise, 4)
        model = process().model
        other = fw.learning.fed_avg(model, optax.sgd(0.1), optax.adam(0.3), aggregator=private)
        return train(process=other, rounds=3, out=folder, resume=True)

    with pytest.raises(ValueError, match=r"was noise multiplier 4 .* is now noise multiplier 3"):
        resumed(3.0)
    assert resumed(40.0).privacy.epsilon == train("dp", rounds=3).privacy.epsilon


def test_the_golden_folder_with_a_price_is_read_and_resumed(tmp_path):
    folder = shutil.copytree(GOLDEN / "rows", tmp_path / "run")
    spend = Account.of(RunFolder(folder)).spent()
    assert spend.epsilon == pytest.approx(fw.privacy.epsilon(2.0, 0.5, 4, 1e-6), rel=1e-3)
    assert (spend.unit, spend.verified, spend.simulated) == ("one row", True, True)
    resumed = train(process=dp_sgd(), rounds=3, out=folder, resume=True, **EVERYONE)
    assert resumed.privacy.epsilon == pytest.approx(fw.privacy.epsilon(2.0, 0.5, 6, 1e-6), rel=1e-3)


def test_rows_gain_nothing_from_sampling_clients_and_each_client_pays_for_its_rounds(tmp_path):
    chosen = samplers.poisson(0.3, 0)
    result = train(process=dp_sgd(), sampler=chosen, out=tmp_path, baselines=True)
    cohorts = [chosen(rows().client_ids, number) for number in range(1, 11)]
    most = max(sum(client in cohort for cohort in cohorts) for client in rows())
    assert most < 10
    expected = fw.privacy.epsilon(2.0, 0.5, 2 * most, 1e-6)
    assert result.privacy.epsilon == pytest.approx(expected, rel=1e-3)
    assert (result.privacy.unit, result.privacy.simulated) == ("one row", True)

    folder = RunFolder(tmp_path)
    assert not folder.manifest.counts
    assert json.loads((tmp_path / "summary.json").read_text())["details"] == {}
    assert not {"loss", "num_examples", "clients"} & {key for row in folder.history for key in row}
    for words in "test_ metrics are exact", "Keep run.json", "taken as public":
        assert words in folder.summary.privacy.statement
    assert str(result.privacy) in (tmp_path / "report.html").read_text()


def test_the_test_data_may_share_clients_but_no_unit():
    options = {"process": dp_sgd(unit="patient"), "rounds": 1, "sampler": samplers.everyone()}
    data, test = fw.data.split_rows(patients(), 0.3)
    with pytest.raises(ValueError, match="test has values of 'patient' that train"):
        train(data=data, test=test, **options)
    data, test = fw.data.split_rows(patients(), 0.3, group="patient")
    assert train(data=data, test=test, **options).history[-1]["test_num_examples"] == 27
    with pytest.raises(ValueError, match="test has rows that train"):
        train(process=dp_sgd(), test=rows().select(["c3"]))


def test_a_seed_from_outside_is_labelled_and_gives_no_noise_twice(tmp_path):
    def noise_of(folder):
        drawn = []
        options = EVERYONE | {"process": only_noise(), "seed": None, "out": folder}
        options["callbacks"] = [lambda step: drawn.append(float(step.params))]
        for last in 2, 4, 6:
            with fw.using(seed=0):
                result = train(rounds=last, resume=last > 2, **options)
            assert result.privacy.simulated
        return drawn

    drawn = noise_of(tmp_path / "a")
    assert len({*drawn}) == 6 and noise_of(tmp_path / "b") == drawn
    options = EVERYONE | {"seed": None, "out": tmp_path / "a", "resume": True}
    assert train(process=only_noise(), rounds=7, **options).privacy.simulated
    assert Account.of(RunFolder(tmp_path / "a")).spent().simulated


def test_a_warm_start_stays_in_the_statement_after_a_kill_and_a_resume(tmp_path):
    cold = train("dp", rounds=1)
    options = {"out": tmp_path, "sampler": dying(2, samplers.everyone())}
    with pytest.raises(Killed):
        train("dp", warm_start=cold.params, **options)
    write_report([tmp_path], tmp_path / "report.html")
    assert "warm start" in (tmp_path / "report.html").read_text()
    options["sampler"] = dying(0, samplers.everyone())
    assert "warm start" in str(train("dp", rounds=2, resume=True, **options).privacy)
    assert "warm start" not in str(cold.privacy)


def test_noise_that_must_drown_the_signal_is_announced_before_the_first_round():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first = {"sampler": dying(1, None), "test": None, "rounds": 100}
        four = rows().select(rows().client_ids[:4])
        with pytest.raises(UserWarning, match=r'drown the signal.* about 4.*privacy.unit = "row"'):
            train(process=only_noise(42.0), data=four, **first)
        for quiet in only_noise(3.0), dp_sgd(1000.0):
            with pytest.raises(Killed):
                train(process=quiet, data=four, **first)
