import numpy as np
import pytest

from tests.stats.recorded import CASES, check, name_of, table_of
from tests.stats.trials import SECURE

ANY_DEALING = [c for c in CASES if c["call"] != "mixed" and not c["args"].get("by_site")]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_result_is_that_of_r(case, backend):
    check(case, table_of(case))


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_under_secure_sums(case):
    check(case, table_of(case), protection=SECURE)


@pytest.mark.parametrize("case", ANY_DEALING, ids=name_of)
def test_with_the_rows_dealt_to_other_clients(case):
    data, rng = table_of(case), np.random.default_rng(0)
    rows = int(data.sizes.sum())
    check(case, data.take(rng.permutation(rows), rng.integers(0, 9, rows), [*"abcdefghij"]))
