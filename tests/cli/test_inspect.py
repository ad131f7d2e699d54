import csv
import tomllib

import numpy as np
import pytest

from fedweave.cli import main
from tests.data.tables import write


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["inspect", *map(str, arguments)])
        assert ended.value.code == status
        return "".join(capsys.readouterr())

    return run


def test_it_shows_clients_columns_and_a_schema_that_it_takes_back(inspect, tmp_path):
    table = write(tmp_path / "t.data", "a;1,5;13/01/2024;Yes\na;?;;yes\nb;3;14/01/2024;No\n")
    shown = inspect(table, "--client", "site", "--columns", "site,dose,seen,smoker")
    assert [" ".join(line.split()) for line in shown.splitlines()[:7]] == [
        "3 rows, 2 clients of 1 to 2 rows (median 1.5)",
        "'a' (2), 'b' (1)",
        "",
        "column kind missing examples",
        "dose number 1 1.5, 3 (from 1.5 to 3)",
        "seen date 1 2024-01-13, 2024-01-14 (from 2024-01-13 to 2024-01-14)",
        "smoker category 0 'Yes', 'No'",
    ]
    schema = write(tmp_path / "schema.toml", shown[shown.index("# The schema") :])
    assert inspect(table, "--client", "site", "--schema", schema) == shown


def test_users_text_stays_text(inspect, tmp_path):
    texts = ["<script>", "o'neil\"; --", "=1+1", "[bold]", "\x1b[31mred", "a\u202e\nb"]
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["c", *texts], *([text, *texts] for text in texts)])
    shown = inspect(tmp_path / "t.csv", "--client", "c")
    assert shown.replace("\n", "").isprintable()
    assert all(repr(text) in shown for text in texts)
    columns = tomllib.loads(inspect(tmp_path / "t.csv", "--client", "c", "--toml"))["columns"]
    assert {name: c["labels"] for name, c in columns.items()} == {text: [text] for text in texts}


def test_a_mistake_exits_2_and_obeys_no_escape_code(inspect, tmp_path):
    shown = inspect(write(tmp_path / "\x1b[2J.csv", "x\n1\n2\n\x1b[2J\n"), status=2)
    assert r"\x1b[2J.csv, line 4, column 'x': '\x1b[2J' is not a number" in shown
    assert "\x1b" not in shown


def test_data_that_is_no_table(inspect, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((3, 2), np.float32), c=[1, 1, 2])
    shown = inspect(tmp_path / "a.npz", "--client", "c")
    assert "3 rows, 2 clients" in shown
    assert "x=float32[?,2]" in shown
