"""What R gives on the pooled rows of public tables."""

import json
import re
import warnings
from pathlib import Path

import numpy as np

import fedweave as fw
from tests.needs import public_data

CASES = json.loads((Path(__file__).parents[1] / "vectors/studies.json").read_text())


def name_of(case):
    return f"{CASES.index(case)}-{case['call']}"


def table_of(case):
    return fw.data.load(public_data(f"studies/{case['table']}"), case["client"], dtypes="float64")


def as_in_r(name):
    name = re.sub(r"\[T\.(.*?)\]", r"\1", name).replace("C(", "factor(")
    return name.replace("Intercept", "(Intercept)")


def check(case, data, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The level '3' of 'C.ecog.' is very rare")
        found = getattr(fw.stats, case["call"])(data, **case["args"], **options)
    rtol = 1e-4 if case["call"] == "mixed" else 1e-6
    for key, expected in case["expected"].items():
        ours = getattr(found, key)
        if key == "groups":
            assert [*ours] == [*expected]
            for label, curve in expected.items():
                own, at = ours[label], curve["at"]
                np.testing.assert_allclose(own.survival(at), curve["survival"], rtol)
                np.testing.assert_allclose(own.std_err(at), curve["std_err"], rtol)
                assert own.median == curve["median"]
        elif isinstance(expected, dict):
            assert [*map(as_in_r, ours.index)] == [*expected]
            np.testing.assert_allclose(ours, [*expected.values()], rtol)
        else:
            np.testing.assert_allclose(ours.statistic if key == "logrank" else ours, expected, rtol)
