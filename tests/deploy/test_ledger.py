"""The arithmetic and the file of a site's privacy ledger."""

import json
from pathlib import Path

import dp_accounting
import pytest

import fedweave as fw
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.site.folder import SiteFolder
from fedweave.deploy.site.ledger import (
    SiteBudget,
    SiteCharge,
    SiteLedger,
    read_ledger,
    write_ledger,
)
from fedweave.privacy.accounting import Gaussian, event_of

GOLDEN = Path(__file__).with_name("golden_ledger_v1.json")
ONE = SiteBudget("row", 1.0, 1e-5)
PLAIN, SAMPLED = (Gaussian(20.0),), (Gaussian(4.0, 0.05, 10),)


def fresh(budget=ONE):
    return SiteLedger("data", budget.unit, budget.best_order)


def charged(ledger, *costs):
    for cost in costs:
        ledger = ledger.charged(cost)
    return ledger


def rdp_epsilon(delta, *counted):
    accountant = dp_accounting.rdp.RdpAccountant(range(2, 200))
    for cost, calls in counted:
        accountant.compose(event_of(cost, calls))
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    "budget", [ONE, SiteBudget("row", 0.3, 1e-6), SiteBudget("row", 4.0, 1e-3)]
)
def test_one_order_pays_for_as_many_gaussians_as_the_best_of_all(budget):
    left = fresh(budget).calls_left(budget, PLAIN)
    within, past = (rdp_epsilon(budget.delta, (PLAIN, calls)) for calls in (left, left + 1))
    assert within <= budget.epsilon < past


def test_different_costs_add_up():
    ledger = charged(fresh(), SAMPLED, PLAIN, SAMPLED)
    left = ledger.calls_left(ONE, PLAIN)
    assert 0 < left < fresh().calls_left(ONE, PLAIN) - 1
    assert 0.95 < rdp_epsilon(1e-5, (SAMPLED, 2), (PLAIN, left + 1)) <= 1
    assert ledger.calls_left(ONE, (Gaussian(0.0),)) == 0


def test_what_was_spent_counts_against_a_changed_budget():
    ledger = charged(fresh(), *[PLAIN] * fresh().calls_left(ONE, PLAIN))
    assert (
        ledger.calls_left(ONE, PLAIN) == ledger.calls_left(SiteBudget("row", 1, 1e-6), PLAIN) == 0
    )
    needed = ledger.epsilon_for(ONE, PLAIN, 7)
    assert ledger.calls_left(SiteBudget("row", needed + 1e-9, 1e-5), PLAIN) == 7
    assert rdp_epsilon(1e-5, (PLAIN, ledger.calls + 7)) <= needed + 1e-9


def test_a_first_run_that_fits_only_by_pld_reserves_the_budget():
    cost = (Gaussian(fw.privacy.noise_multiplier(1.0, 1.0, 20, 1e-5)),)
    assert fresh().calls_left(ONE, cost) < 20
    ledger = charged(fresh().opened_for(ONE, cost, 20, 32), cost)
    assert ledger.calls_left(ONE, cost) == 19
    assert ledger.calls_left(ONE, (Gaussian(1e6),)) == 0
    assert ledger.calls_left(SiteBudget("row", 0.9, 1e-5), cost) < 19
    assert ledger.calls_left(SiteBudget("row", 1.02, 1e-5), PLAIN) == 0
    assert ledger.calls_left(SiteBudget("row", 1.2, 1e-5), PLAIN) > 0

    for earlier, planned in (fresh(), 10), (fresh(), 21), (charged(fresh(), (Gaussian(1e6),)), 20):
        assert earlier.opened_for(ONE, cost, planned, 32) == earlier


def test_the_planned_rounds_are_those_before_the_allowance_for_retries():
    for rounds in range(1, 200):
        assert Manifest("run", [], {}, rounds + rounds // 10 + 10, table=True).planned == rounds
    assert Manifest("run", [], {}, 32).planned == 32


def test_version_1_is_read_and_written(tmp_path):
    ledger = SiteLedger("visits", "patient", 18, (SiteCharge(SAMPLED, 2), SiteCharge(PLAIN, 1)), 3)
    assert read_ledger(GOLDEN) == ledger
    write_ledger(tmp_path / "again", ledger)
    assert json.loads((tmp_path / "again").read_bytes()) == json.loads(GOLDEN.read_bytes())


def test_no_cut_or_changed_byte_is_read(tmp_path):
    whole = GOLDEN.read_bytes().rstrip()
    for at, byte in enumerate(whole):
        for damaged in whole[:at], whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]:
            (tmp_path / "ledger").write_bytes(damaged)
            with pytest.raises(fw.FedweaveError, match="is damaged, or from a later release"):
                read_ledger(tmp_path / "ledger")


@pytest.mark.parametrize("name", ["../../up", "a/b\0", "", "ü" * 500])
def test_any_name_has_its_own_file_in_the_folder(tmp_path, name):
    folder = SiteFolder(tmp_path)
    folder.record(ledger := SiteLedger(name, "row", 18).charged(PLAIN))
    assert folder.ledger(name) == ledger and folder.ledger(name + " ") is None
    assert len([*(tmp_path / "ledgers").iterdir()]) == 1
