import errno
import json
import os
import shutil

import pytest

import fedweave as fw
from fedweave.study import folder
from tests.study.studies import AGES, HERE, contents, results_in, study_of

ONE = {"01-t_test.csv", "01-t_test-groups.csv", "01-t_test-statistics.csv"}
ONE |= {"analyses.csv", "report.html", "results.json"}


@pytest.fixture
def out(tmp_path):
    """It holds a study of two analyses."""
    fw.study.run(study_of(AGES, AGES), out=tmp_path / "a" / "b")
    return tmp_path / "a" / "b"


def test_a_rerun_leaves_no_old_table_and_keeps_other_files(out):
    mine = {"notes.txt": b"a", "02-t_test-mine.csv": b"b", "study.toml": b"c"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    assert (out / "02-t_test.csv").exists()
    with pytest.warns(UserWarning, match="Analysis 2 failed"):
        fw.study.run(study_of(AGES, AGES | {"by": "site"}), out=out)
    assert {*contents(out)} == ONE | {*mine}
    assert contents(out).items() >= mine.items()


@pytest.mark.parametrize(
    "name", ["02-t_test.csv", "07-cox-sites.csv", "Report.HTML", "report.html", "results.json"]
)
def test_a_file_that_a_person_wrote_or_edited_is_never_replaced(out, name):
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(fw.FedweaveError, match=f"'{name}'.* another folder"):
        folder.require_usable(out)
    with pytest.raises(fw.FedweaveError, match="another folder"):
        fw.study.run(study_of(AGES), out=out)
    assert contents(out) == before


def test_a_file_is_no_folder(out):
    with pytest.raises(fw.FedweaveError, match="is not a folder"):
        folder.require_usable(out / "report.html")
    with pytest.raises(fw.FedweaveError, match="Cannot write"):
        folder.require_usable(out / "report.html" / "below")


def test_the_record_of_files_cannot_name_others_to_remove(out):
    results = results_in(out)
    for name in "../01-t_test.csv", "copy.csv":
        shutil.copy(out / "01-t_test.csv", out / name)
        results["files"][name] = results["files"]["01-t_test.csv"]
    (out / "results.json").write_text(json.dumps(results))
    fw.study.run(study_of(AGES), out=out)
    assert (out / "../01-t_test.csv").exists()
    assert {*contents(out)} == ONE | {"copy.csv"}


def test_the_golden_results_are_known_as_a_studys(tmp_path):
    shutil.copy(HERE / "golden_results_v1.json", tmp_path / "results.json")
    fw.study.run(study_of(AGES), out=tmp_path)
    assert len(results_in(tmp_path)["analyses"]) == 1


def test_a_full_disk_leaves_the_earlier_study_whole(out, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(out)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fw.FedweaveError, match="No space left"):
        fw.study.run(study_of(AGES), out=out)
    assert contents(out) == before


@pytest.mark.parametrize("moves", [0, 1, 3])
def test_a_study_stopped_among_its_files_mixes_none_and_can_be_rerun(out, monkeypatch, moves):
    replace, done, old = os.replace, [], contents(out)

    def stopping(source, target):
        if target.parent == out:
            done.append(target)
        if len(done) > moves:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", stopping)
        with pytest.raises(KeyboardInterrupt):
            fw.study.run(study_of(AGES | {"column": "days"}), out=out)
    assert {name for name, _ in contents(out).items() & old.items()} <= {"results.json"}
    fw.study.run(study_of(AGES), out=out)
    assert {*contents(out)} == ONE
