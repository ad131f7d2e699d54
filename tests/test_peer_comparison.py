import math

import numpy as np
import pytest

from benchmarks.peers.comparison import Comparison, Run


@pytest.mark.parametrize(
    ("seconds", "norm", "failures", "ending"),
    [
        (4, 1.001, {}, "| pfl | 4.00 | 3 | met |"),
        (2, 1.0, {}, "| pfl | 2.00 | 3 | MISSED |"),
        (4, 1.02, {}, "| met; pfl did DIFFERENT WORK |"),
        (4, math.nan, {}, "| met; pfl did DIFFERENT WORK |"),
        (4, 1.0, {"flower": "could not run"}, "| met; Flower could not run |"),
    ],
)
def test_only_equal_work_at_the_target_speed_passes(seconds, norm, failures, ending):
    runs = {
        "fedweave": Run([50, 51], 0, 1.0),
        "tff": Run([1, 10], 0, 1.0),
        "pfl": Run([9, 9 + seconds], 0, norm),
    }
    passed, row = Comparison("mlp", np.ones(2), runs, failures).verdict()
    assert row.endswith(ending)
    assert passed == ending.endswith("| met |")
