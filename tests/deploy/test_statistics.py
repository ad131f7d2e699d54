"""`fw.stats` at real sites."""

import contextlib

import msgspec
import numpy as np
import pandas as pd
import pytest

import fedweave as fw
from fedweave.deploy import Policy
from fedweave.deploy.protocol.manifest import Source
from fedweave.deploy.protocol.messages import Work
from fedweave.frames.fields import Matrix
from fedweave.frames.frame import Frame, RowSelection
from tests.deploy.federations import federation, until
from tests.stats.recorded import CASES, check, name_of, table_of
from tests.stats.trials import SECURE, dealt, trial

TABLE = trial()
DATA, OUTCOME = dealt(TABLE), {"duration": "time", "event": "died"}


@contextlib.contextmanager
def sites(folder, data=DATA, own=None, quorum=None, **options):
    with federation(folder, data.client_ids, data, quorum=quorum) as running:
        running.start(**{"policy": Policy()} | options)
        for name, site in running.sites.items():
            site._data = own[name] if own else site._data
        yield running


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with sites(tmp_path_factory.mktemp("sites")) as running:
        yield running


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (fw.stats.describe, {"columns": ["dose", "arm"], "by": "sex"}),
        (fw.stats.crosstab, {"rows": "arm", "columns": "ill", "protection": SECURE}),
        (fw.stats.t_test, {"column": "dose", "by": "sex", "where": "arm != 'low'"}),
        (
            fw.stats.glm,
            {"formula": "visits ~ sex * dose", "family": "poisson", "protection": SECURE},
        ),
        (fw.stats.mixed, {"formula": "score ~ sex * dose"}),
        (fw.stats.kaplan_meier, {**OUTCOME, "by": "arm"}),
        (fw.stats.cox, {**OUTCOME, "formula": "sex * dose", "entry": "start"}),
        (fw.stats.cox, {**OUTCOME, "formula": "sex * dose", "by_site": True}),
    ],
)
def test_sites_give_what_a_simulation_does(four, function, options):
    found, simulated = (function(data, **options).to_frame() for data in (four.data, DATA))
    pd.testing.assert_frame_equal(found, simulated, rtol=1e-8)


@pytest.mark.parametrize("case", {c["call"]: c for c in reversed(CASES)}.values(), ids=name_of)
def test_sites_give_what_r_does(case, tmp_path):
    data = table_of(case)
    if case["call"] == "mixed":  # whose 160 schools must stay apart, and are too many for threads
        data = data.select(data.client_ids[:4])
        case = case | {"expected": {"scale": fw.stats.mixed(data, **case["args"]).scale}}
    else:
        data = data.take(rows := np.arange(data.sizes.sum()), rows % 2)
    with sites(tmp_path, data) as running:
        check(case, running.data)


def test_sites_that_read_their_own_files_and_spell_a_label_differently(tmp_path):
    table, files = TABLE[TABLE.clinic < "c"], {name: tmp_path / f"{name}.csv" for name in "ab"}
    table[table.clinic == "a"].to_csv(files["a"], index=False)
    table[table.clinic == "b"].replace({"male": "MALE"}).to_csv(files["b"], index=False)
    options, reviews = {"rows": "sex", "columns": "ill", "where": "sex != 'Male' or age > 60"}, []
    with sites(
        tmp_path, dealt(table), files, approve=lambda r: not reviews.append(str(r))
    ) as running:
        found = fw.stats.crosstab(running.data, **options)
    assert found.counts.equals(fw.stats.crosstab(dealt(table), **options).counts)
    assert all("Columns read, and no others: 'sex', 'age', 'ill'." in text for text in reviews)
    assert len(reviews) == 2 and "each category's labels" in reviews[0]  # one for each site


def test_a_site_that_drops_out(tmp_path):
    def leaves_at(site, calls):
        def trick(request, answer):
            if isinstance(request.body, Work) and not (left := calls.pop()):
                site.drop(stop=not left)
            return answer(request)

        site.trick = trick

    with sites(tmp_path, quorum=2) as running:
        leaves_at(running.sites["a"], [0, 1])
        until(lambda: "not connected" not in running.states().values())
        with pytest.raises(fw.FedweaveError, match="'a' dropped out during the analysis"):
            fw.stats.t_test(running.data, "age", "sex")
        running.coordinator._deadline = 5
        with pytest.warns(UserWarning, match="'a' did not answer"):
            found = fw.stats.t_test(running.data, "age", "sex")
    assert found.nobs == (TABLE.clinic != "a").sum()


def test_a_refusal_is_heard_at_once(tmp_path):
    with sites(tmp_path, DATA.select(["a", "b"]), policy=Policy(plain=False)) as running:
        with pytest.raises(fw.FedweaveError, match=r"(?s)Too few sites.*plain is false"):
            fw.stats.t_test(running.data, "age", "sex")
        assert all("plain is false" in str(running.ended(name)) for name in "ab")


def test_no_proof_of_privacy_starts_from_a_derived_table(tmp_path):
    frame = Frame(RowSelection({"age": "number"}, None, ()), {"x": Matrix.of("age")})
    private = fw.analytics.count(
        frame.batch_type, protection=fw.analytics.dp(1, delta=1e-6, unit="row")
    )
    policy = Policy(unit="row", epsilon=8, delta=1e-5)
    with sites(tmp_path, DATA.select(["a", "b"]), policy=policy) as running:
        derived = running.data.derive(frame)
        with pytest.raises(fw.FedweaveError, match="one unit can move others' rows"):
            derived.request([(private, derived.batches(10))], 1)
        assert all(map(running.ended, "ab"))


def test_a_source_that_derives_nothing_is_written_as_it_was():
    assert (
        msgspec.json.encode(Source("int32", [], []))
        == b'{"batch_type":"int32","sites":[],"batchings":[]}'
    )
