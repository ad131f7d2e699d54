"""Numbers that seem to stand for missing values get a warning, with the line that mends them."""

import pandas as pd
import pytest

from fedweave.data import load
from fedweave.data.missing_codes import missing_code_warnings
from fedweave.experiment.task import DataConfig, ModelConfig, prepare
from tests.data.tables import CASES, write
from tests.experiment.experiments import command

LINE = 'score = { missing = ["-9999"] }'


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([20, 70, 99, 999], '["999"]'),
        ([0, 1, 2, 9, 9], '["9"]'),
        ([20, 80, -9, -9, -8, -8, 998, 999], '["-9", "-8", "998", "999"]'),
        ([0, 1.5, 250_000, -99, -99], '["-99"]'),
        ([36.5, 38.2, 999.9], '["999.9"]'),
        (["5", "8", "NA", "-999"], '["NA", "-999"]'),
        (["2024-01-01", "2024-06-01", "1900-01-01"], '["1900-01-01"]'),
        ([18, 60, 98, 99], None),
        ([-1, 0, 1, -1, 0], None),
        ([-9, -3, 0, 12], None),
        ([0, 99, 0, 99], None),
        ([1, 2, 3, 5000], None),
        ([None, None], None),
        (["a", "b", "c", "-999"], None),
    ],
)
def test_codes_are_told_from_values(values, codes):
    warnings = missing_code_warnings(load(pd.DataFrame({"x": values})))
    assert [text.partition("x = ")[2] for text in warnings] == [f"{{ missing = {codes} }}"] * bool(
        codes
    )


@pytest.mark.parametrize("name", ["inspect", "stats"])
def test_the_commands_warn_until_the_line_is_declared(name, tmp_path, capsys):
    arguments = name, CASES / "missing_codes.csv", "--client", "site"
    assert command(*arguments) == 0
    assert LINE in capsys.readouterr().err
    assert command(*arguments, "--schema", write(tmp_path / "schema.toml", LINE)) == 0
    assert capsys.readouterr().err == ""


def test_training_warns_unless_it_is_private():
    path, ranges = str(CASES / "missing_codes.csv"), {"age": (0, 50), "score": (0, 200)}
    data = DataConfig(path=path, client="site", target="age", ranges=ranges)
    for private in False, True:
        task = prepare(data, ModelConfig(), seed=0, private=private)
        assert any(LINE in warning for warning in task.warnings) != private
