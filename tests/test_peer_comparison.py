import math

import numpy as np
import pytest

from benchmarks.measuring import Row
from benchmarks.peers.comparison import Comparison, Run, summary


def compared(name="mlp", seconds=4, norm=1.0, torch_norm=1.0, failures=()):
    runs = {
        "fedweave": Run([50, 51], 0, 1.0),
        "fedweave_torch": Run([50, 50.5], 0, torch_norm),
        "tff": Run([1, 10], 0, 1.0),
        "pfl": Run([9, 9 + seconds], 0, norm),
    }
    return Comparison(name, np.ones(2), runs, dict(failures))


@pytest.mark.parametrize(
    ("changes", "ending"),
    [
        ({"norm": 1.001}, "| pfl (PyTorch) | 8.00 | 4.00 | 3 | met |"),
        ({"seconds": 2}, "| pfl (PyTorch) | 4.00 | 2.00 | 3 | MISSED |"),
        ({"norm": 1.02}, "| met; pfl (PyTorch) did DIFFERENT WORK |"),
        ({"norm": math.nan}, "| met; pfl (PyTorch) did DIFFERENT WORK |"),
        ({"torch_norm": 1.02}, "| met; Fedweave (PyTorch, compiled) did DIFFERENT WORK |"),
        ({"failures": {"flower": "could not run"}}, "| met; Flower (PyTorch) could not run |"),
        ({"name": "resnet", "seconds": 0.25}, "| 0.50 | 0.25 |  | no target |"),
        ({"name": "resnet", "norm": 2}, "| no target; pfl (PyTorch) did DIFFERENT WORK |"),
    ],
)
def test_only_equal_work_at_the_target_speed_passes(changes, ending):
    passed, row = compared(**changes).verdict()
    assert row.endswith(ending)
    assert passed == ending.endswith(("| met |", "| no target |"))


def test_the_summary_names_each_columns_framework():
    comparison = compared(failures={"flower": "could not run"})
    assert summary([comparison], ["fedweave_torch", "flower", "pfl"]) == [
        "| Workload | Fedweave (PyTorch, compiled) | Flower (PyTorch) | pfl (PyTorch) |",
        "|---|--:|--:|--:|",
        "| `mlp` | 0.5 | could not run | 4 |",
    ]


@pytest.mark.parametrize(("at_least", "met"), [(False, [1, 2]), (True, [2, 3])])
def test_a_target_is_a_ceiling_or_a_floor(at_least, met):
    rows = [Row("speed", figure, 2, at_least=at_least) for figure in (1, 2, 3, math.nan)]
    assert [row.figure for row in rows if row.met] == met
    assert ("at least 2" if at_least else "at most 2") in str(rows[0])
