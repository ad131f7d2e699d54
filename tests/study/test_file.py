import re
import sqlite3

import pytest

import fedweave as fw
from fedweave.study import file, runner
from tests.study.studies import AGES, DATA, GOLDEN, HERE, LINEAR, study_of

CURVES = {"name": "kaplan_meier", "duration": "days", "event": "died"}


def test_the_golden_file_reads_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = file.read(GOLDEN)
    assert (study.title, study.data.path) == ("A small trial", str((HERE / "trial.csv").resolve()))
    assert {each.name for each in study.analyses} == {*fw.stats.__all__}
    assert [each.number for each in study.analyses if each.secure] == [2]
    assert study.analyses[-1].arguments["at"] == [0, 180, 360]


@pytest.mark.parametrize(
    "top",
    [
        {"protection": "secure"},
        {"protection": {"name": "Secure"}},
        {"aggregator": "secure"},
        {"privacy": {"secure": True}},
        {"privacy": {"secure": False}, "protection": "secure"},
    ],
)
def test_secure_sums_at_the_top_hold_for_every_analysis(top):
    assert [a.secure for a in file.read(study_of(AGES, LINEAR, **top)).analyses] == [True, True]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (study_of(AGES, version=2, future=1), "version is 2, and this release reads 1"),
        (study_of(AGES, version=True), "version must be a whole number"),
        (study_of(AGES, analyses=[]), "no key analyses. Did you mean 'analysis'?"),
        (study_of(AGES, path="t.csv"), "Did you mean 'data.path'?"),
        (study_of(AGES, title="x" * 301), "more than 300 characters"),
        (study_of(), "1 to 200 [[analysis]] tables, found 0"),
        (study_of(*[AGES] * 201), "found 201"),
        (study_of(analysis=AGES), "in double brackets"),
        (study_of(AGES, {"formula": "y ~ x"}), "Analysis 2: name is missing"),
        (study_of(AGES | {"name": "kaplan"}), "Did you mean 'kaplan_meier'?"),
        (study_of(AGES | {"name": "Main model"}), "a heading of your own is a `title`"),
        (study_of(LINEAR | {"famly": "gamma"}), "no key glm.famly. Did you mean 'family'?"),
        (study_of(LINEAR | {"family": "binomal"}), "Did you mean 'binomial'?"),
        (study_of(LINEAR | {"data": "t.csv"}), "no key glm.data"),
        (study_of(LINEAR | {"each_site": "yes"}), "glm.each_site must be true or false"),
        (study_of(LINEAR | {"formula": ["y ~ x"]}), "glm.formula must be text"),
        (study_of({"name": "cox", "formula": "x"}), "duration is missing: cox needs it"),
        (study_of(CURVES | {"at": [1, "a"]}), "kaplan_meier.at[1] must be a number"),
        (study_of(LINEAR | {"each_site": True}, protection="secure"), "secure sums hide"),
        (study_of(AGES | {"protection": "dp"}), 'protection must be "secure"'),
        (study_of(AGES | {"protection": False}, protection="secure"), 'must be "secure"'),
        (study_of(AGES, aggregator={"name": "secure", "bound": 4}), "need no bounds"),
        (study_of(AGES, privacy={"epsilon": 1}), "no differential privacy"),
        (study_of(AGES, privacy={"secure": "no"}), "must be true or false"),
        (study_of(AGES, data={}), "data.path is missing"),
        (study_of(AGES, data=DATA | {"target": "died"}), "A study has no data.target"),
        (study_of(AGES, data=DATA | {"test": 0.2}), "No rows are held out"),
        (study_of(AGES, data=DATA | {"protection": "secure"}), "Put protection at the top"),
        (study_of(AGES, data=DATA | {"shema": {}}), "Did you mean 'schema'?"),
        (study_of(AGES, data={"function": "m.py:f", "drop": "x"}), "data.drop has no effect"),
        (3, "A study is a TOML file or a dict"),
    ],
)
def test_a_faulty_study_is_refused_with_its_cause(study, message):
    with pytest.raises(fw.FedweaveError, match=re.escape(message)):
        file.read(study)


def test_a_large_file_or_a_folder_is_no_study(tmp_path):
    (tmp_path / "s.toml").write_text("#" * (file.MOST_BYTES + 1))
    for path in tmp_path / "s.toml", tmp_path:
        with pytest.raises(fw.FedweaveError, match="at most 1,000,000 bytes"):
            file.read(path)


def test_the_rows_may_come_from_a_query_or_a_function(tmp_path):
    database = sqlite3.connect(tmp_path / "t.db")
    database.executescript("create table t (h, x); insert into t values ('a', 0.5), ('b', 2);")
    database.close()
    (tmp_path / "rows.py").write_text(
        "import numpy, fedweave as fw\n"
        "def rows():\n"
        "    return fw.data.ClientData.from_arrays({'x': numpy.array([0.5, 2])}, ['a', 'b'])\n"
    )
    query = 'url = "sqlite:///t.db"\nquery = "select * from t"\nclient = "h"'
    for data in query, 'function = "rows.py:rows"':
        (tmp_path / "s.toml").write_text(f'[data]\n{data}\n[[analysis]]\nname = "describe"')
        clients, _ = runner.local_data(file.read(tmp_path / "s.toml"))
        assert (clients.client_ids, clients.rows.column("x").tolist()) == (["a", "b"], [0.5, 2])
