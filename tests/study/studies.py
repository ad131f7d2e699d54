"""A small trial, and readers for what a study writes."""

import csv
import json
from pathlib import Path

HERE = Path(__file__).parent
GOLDEN = HERE / "golden_study_v1.toml"
DATA = {"path": HERE / "trial.csv", "client": "hospital"}
AGES = {"name": "t_test", "column": "age", "by": "arm"}
LINEAR = {"name": "glm", "formula": "days ~ arm + age"}
NAMES = [
    "<script>",
    "<img src=x onerror=alert(1)>",
    "o'neil\"; --",
    "=1+1",
    "\x1b[2J$x^$",
    "&amp; 医院 مستشفى",
    "W" * 80,
]


def study_of(*analyses, **top):
    return {"data": DATA, "analysis": [*analyses]} | top


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return [*csv.reader(file)]


def results_in(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON.")

    return json.loads((folder / "results.json").read_text("utf-8"), parse_constant=refuse)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
