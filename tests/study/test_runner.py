import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedweave as fw
from fedweave.clients import LocalClients
from fedweave.errors import FedweaveRuntimeError
from fedweave.study import file, runner
from tests import needs
from tests.deploy.federations import federation
from tests.experiment.experiments import command
from tests.study.studies import (
    AGES,
    DATA,
    GOLDEN,
    HERE,
    LINEAR,
    NAMES,
    results_in,
    rows_of,
    study_of,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_holds(found, golden, where="results"):
    """A later release may add keys."""
    if isinstance(golden, dict):
        for key, value in golden.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(golden, list):
        for k, pair in enumerate(zip(found, golden, strict=True)):
            assert_holds(*pair, f"{where}[{k}]")
    else:
        assert found == (pytest.approx(golden) if isinstance(golden, float) else golden), where


def test_a_failure_is_named_and_the_rest_is_written_as_in_the_golden_results(capsys):
    assert command("study", GOLDEN) == 2
    printed, out = capsys.readouterr(), Path("runs/golden_study_v1-1")
    assert "Analysis 5 (glm) failed: The columns are collinear" in printed.err
    assert "1 of 8 analyses failed: 5 (glm)" in printed.err
    assert "Log-rank" in printed.out
    assert "The columns are collinear" in (out / "report.html").read_text("utf-8")

    found, golden = results_in(out), json.loads((HERE / "golden_results_v1.json").read_bytes())
    assert {*golden.pop("files")} <= {*found["files"]}
    assert {path.name for path in out.iterdir()} == {*found["files"], "results.json"}
    assert "collinear" in golden["analyses"][4].pop("error")  # Its words are no part of the format.
    del golden["fedweave"]
    assert_holds(found, golden)

    pooled = smf.ols("days ~ arm + age", pd.read_csv(DATA["path"]).query("age >= 50")).fit()
    written = pd.read_csv(out / "04-glm.csv", index_col="term", dtype=str).map(float)
    np.testing.assert_allclose(written.estimate, pooled.params[written.index], 1e-10)
    main = pd.DataFrame(**found["analyses"][3]["tables"]["main"]).set_index("term")
    assert written.values.tolist() == main.values.tolist()
    index = pd.read_csv(out / "analyses.csv", index_col="number")
    assert (index.nobs[3], index.nmissing[3], index.error.count()) == (47, 1, 1)
    counts = pd.crosstab(*(pd.read_csv(DATA["path"])[name] for name in ("arm", "died")))
    assert (
        pd.read_csv(out / "02-crosstab.csv", index_col=0).values.tolist() == counts.values.tolist()
    )


def test_from_python_a_failure_is_a_warning_and_nothing_is_written_unasked():
    with pytest.warns(UserWarning, match="Analysis 1 failed: .*no column 'agee'"):
        found = fw.study.run(study_of(AGES | {"column": "agee"}, AGES))
    assert [each.number for each in found.failures] == [1]
    assert found.analyses[1].result.nobs == 47
    assert not [*Path().iterdir()]


def test_a_fault_late_in_the_file_stops_it_before_anything_runs(capsys):
    Path("s.toml").write_text(GOLDEN.read_text() + "entyr = 0\n")
    assert command("study", "s.toml", "--set", f"data.path={DATA['path']}", "--out", "o") == 2
    printed = capsys.readouterr()
    assert "Analysis 8: There is no key kaplan_meier.entyr. Did you mean 'entry'?" in printed.err
    assert not printed.out
    assert not Path("o").exists()


def test_secure_sums_reach_the_function():
    """Only under them is a table by site refused."""
    by_site = {"name": "crosstab", "rows": "site", "columns": "arm"}
    with pytest.warns(UserWarning, match="Analysis 2 failed: .*secure sum"):
        found = fw.study.run(study_of(by_site, by_site | {"protection": "secure"}))
    assert len(found.failures) == 1


@pytest.mark.parametrize(
    ("sites", "keys", "why"),
    [
        (3, {}, None),
        (3, {"protection": "secure"}, "secure sums hide them"),
        (3, {"each_site": False}, "the study sets each_site = false"),
        (1, {}, "there is only one site"),
        (201, {}, "there are more than 200 sites"),
    ],
)
def test_each_site_is_fitted_unless_a_reason_is_given(sites, keys, why):
    rng, owners = np.random.default_rng(0), np.arange(402) % sites
    rows = {"days": rng.random(402), "age": rng.random(402), "arm": rng.choice(["a", "b"], 402)}
    clients = LocalClients(fw.data.ClientData.from_arrays(rows, owners))
    [found] = runner.conducted(file.read(study_of(LINEAR | keys)), clients).analyses
    assert (found.why_no_sites, found.result.sites is None) == (why, why is not None)


class Reticent(LocalClients):
    def select(self, ids):
        raise FedweaveRuntimeError("No site answers alone.")


def test_the_pooled_fit_survives_a_failure_of_fits_that_nobody_asked_for():
    study = file.read(study_of(LINEAR, LINEAR | {"each_site": True}))
    unasked, asked = runner.conducted(study, Reticent(runner.local_data(study)[0].rows)).analyses
    assert unasked.result.nobs == 47
    assert unasked.why_no_sites == "fitting them failed (No site answers alone)"
    assert asked.error == "No site answers alone."


@pytest.mark.slow
def test_real_sites_give_what_a_simulation_does(tmp_path):
    study = file.read(study_of(LINEAR))
    local, _ = runner.local_data(study)
    with federation(tmp_path, local.client_ids, local.rows) as running:
        running.start(policy=fw.deploy.Policy(min_cohort=1))
        [real], [simulated] = (runner.conducted(study, c).analyses for c in (running.data, local))
    assert (real.error, real.why_no_sites) == (None, None)
    pd.testing.assert_frame_equal(real.result.to_frame(), simulated.result.to_frame())
    pd.testing.assert_frame_equal(real.result.sites, simulated.result.sites)


def test_names_stay_text_and_warnings_reach_every_output(capsys):
    rows = [(k % 2, NAMES[k % 7], -9999 if k < 3 else 50 + k % 11) for k in range(70)]
    with open("t.csv", "w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("h", "@ward", "age"), *rows])
    Path("s.toml").write_text(
        'data = { path = "t.csv", client = "h" }\n[[analysis]]\nname = "crosstab"\n'
        'title = "=../\\u001b[2J"\nrows = "@ward"\ncolumns = "@ward"\n'
    )
    out = Path("o")
    assert command("study", "s.toml", "--out", out) == 0
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    head, *body = rows_of(out / "01-crosstab.csv")
    guarded = {"'=1+1", *NAMES} - {"=1+1"}
    assert (head[0], {*head[1:]}, {row[0] for row in body}) == ("'@ward / @ward", guarded, guarded)
    index = dict(zip(*rows_of(out / "analyses.csv"), strict=True))
    assert index["title"] == "'=../\x1b[2J"

    found, page = results_in(out), (out / "report.html").read_text("utf-8")
    assert {*found["analyses"][0]["tables"]["main"]["columns"][1:]} == {*NAMES}
    assert all("-9999" in text for text in (printed.err, page, found["warnings"][0]))
    for text in printed.out, page, index["warnings"], found["analyses"][0]["warnings"][0]:
        assert text.count("cells expect fewer than 5") == 1


def test_the_manuals_study_runs():
    [block] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/studies.md").read_text("utf-8"), re.S)
    Path("study.toml").write_text(block)
    Path("patients.csv").write_bytes(DATA["path"].read_bytes())
    assert command("study", "study.toml", "--out", "results") == 0
    named = re.findall(
        r"`([\w-]+\.(?:csv|html|json))`", (ROOT / "docs/studies.md").read_text("utf-8")
    )
    assert len(named) > 5
    assert {*named} <= {path.name for path in Path("results").iterdir()}


@pytest.mark.slow
def test_the_heart_example_equals_the_pooled_analysis():
    heart, example = needs.public_data("heart"), ROOT / "examples/study/heart.toml"
    found = fw.study.run(example, out="o", overrides={"data.path": heart})
    assert (found.nsites, found.failures) == (4, [])
    files = heart.glob("processed.*.data")
    rows = pd.concat(pd.read_csv(path, header=None, na_values="?") for path in files)
    rows = rows.rename(columns={0: "age", 1: "sex", 4: "chol"}).assign(ill=1 * (rows[13] > 0))
    pooled = smf.logit("ill ~ I(chol / 50) + age + sex", rows[rows.chol > 0]).fit(disp=False)
    np.testing.assert_allclose(found.analyses[4].result.params, pooled.params, 1e-6)
    assert found.analyses[4].result.sites.dropna().site.nunique() == 3  # all but Switzerland
