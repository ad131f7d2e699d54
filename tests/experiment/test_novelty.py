"""New rows that are unlike training's are never scored in silence."""

from pathlib import Path

import pytest
import safetensors.numpy

import fedweave as fw
from fedweave.experiment import predictor, runner
from fedweave.experiment.config import file
from fedweave.experiment.storage.weights import read_weights, save_weights
from fedweave.tabular import novelty

GOLDEN = Path(__file__).with_name("golden_seen_v1.json")


def table(path, *rows):
    Path(path).write_text("\n".join(["sex,age,sick", *rows]) + "\n")
    return path


def planned(**data):
    answers = "yes", "no", "maybe"
    rows = [f"{('male', 'female')[k % 2]},{30 + k},{answers[k % 3]}" for k in range(40)]
    data |= {"path": table("t.csv", *rows), "target": "sick"}
    return runner.planned(file.read({"data": data}), None)


def stored(**data):
    task = planned(**data).task
    save_weights(task.model.params, Path("m.safetensors"), task.metadata)
    return "m.safetensors"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_inputs():
    model = stored()
    predictor.predict(model, table("new.csv", "MALE,18,", ",95,"))  # which gives no warning
    for rows, message in [
        (["M,40,", "F,40,", "male,40,"], "'sex' has a label .* in 2 of 3 rows: 'F', 'M'"),
        (["male,480,", "male,-999,", "male,40,"], "'age' is far outside .* in 2 of 3 rows"),
        (["male,0.4,", "male,0.6,", "male,40,"], "'age' is far outside .* in 2 of 3 rows"),
        (["male,,", "female,,"], "'age' is empty in every row"),
    ]:
        with pytest.warns(UserWarning, match=message):
            assert len(predictor.predict(model, table("new.csv", *rows))["sick"]) == len(rows)
    for use in predictor.predict, predictor.evaluate:
        with pytest.raises(fw.FedweaveError, match=r"'F', 'M'\. It knows 'female', 'male'"):
            use(model, table("new.csv", "M,40,yes", "F,50,no", ",50,no"))


@pytest.mark.parametrize(("positive", "effect"), [([], "wrong"), (["yes"], "'not yes'")])
def test_the_target(positive, effect):
    model = stored(positive=positive)
    with pytest.warns(UserWarning, match=f"in 1 of 3 rows: 'Y'.* They count as {effect}"):
        predictor.evaluate(model, table("new.csv", "male,40,Y", "male,40,no", "male,40,maybe"))
    with pytest.raises(fw.FedweaveError, match="2 of 2 rows: 'N', 'Y'"):
        predictor.evaluate(model, table("new.csv", "male,40,Y", "male,40,N"))


def test_a_test_set_of_training_is_checked_too():
    found = planned(test_path=table("test.csv", "M,40,yes", "F,600,no")).task.warnings
    assert [text.split(" ")[4] for text in found] == ["'sex'", "'age'"]


def test_what_is_stored_and_a_model_that_has_none_of_it():
    tensors, metadata = read_weights(stored(positive=["yes"]))
    golden = {novelty.KEY: GOLDEN.read_text()}
    assert novelty.seen_in(metadata, "") == novelty.seen_in(golden, "")
    with pytest.raises(fw.FedweaveError, match="from a later release"):
        novelty.seen_in({novelty.KEY: '{"version":2}'}, "")

    del metadata[novelty.KEY]
    safetensors.numpy.save_file(tensors, "old.safetensors", metadata)
    with pytest.warns(UserWarning) as caught:
        predictor.evaluate("old.safetensors", table("new.csv", "male,480,Y", "male,40,N"))
    far, none = (str(each.message) for each in caught)
    assert "'age' is far" in far and "none of its positive values" in none
