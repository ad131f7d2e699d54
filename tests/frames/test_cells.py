import numpy as np
import pytest

import fedweave as fw
from fedweave.frames.cells import Cells
from fedweave.frames.syntax import backticked

NAN = np.nan
COLUMNS = {
    "x": np.array([1, 2, 3, NAN]),
    "dose": np.array([0.1, 0.3, NAN, 0.1], np.float32),
    "id": 2**60 + np.arange(4),
    "day": np.array([0.0, 19_752, 19_753, 19_754]),
    "sex": ["Male", "female", "", "Male"],
    "gene": ["AA", "Aa", "aa", "AA"],
    "flag": ["TRUE", "FALSE", "", "it's"],
    "a `b`": [5, 6, 7, 8],
}
ROWS = fw.data.ClientData.from_arrays(COLUMNS, [*"aabb"], {"x": "float64"})
KINDS = dict.fromkeys(COLUMNS, "number") | {
    "sex": "text",
    "gene": "text",
    "flag": "text",
    "site": "site",
}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-x^2 + 2 * x", [1, 0, -3, NAN]),
        ("x ** 0", [1, 1, 1, NAN]),
        ("36e5/60/60/1000", [1] * 4),
        ("1 / 2 + 007", [7.5] * 4),
        ("np.log2(pmax(x, 2)) + ceiling(.5)", [2, 2, 1 + np.log2(3), NAN]),
        ("x >= 2 & x != 3", [0, 1, 0, NAN]),
        ("1 < x <= 2", [0, 1, 0, NAN]),
        ("!(x == 1) && TRUE", [0, 1, 1, NAN]),
        ("x > 2 | dose == 0.1", [1, 0, 1, 1]),
        ("x > 5 and dose > 0.2", [0, 0, 0, 0]),
        ("dose <= 0.1", [1, 0, NAN, 1]),
        ("x in [1, 3]", [1, 0, 1, NAN]),
        ("x not in (-1, 3)", [1, 1, 0, NAN]),
        ("sex %in% c('female')", [0, 1, NAN, 0]),
        ("isna(sex) + is.na(x)", [0, 0, 1, 1]),
        ("day >= '2024-01-31'", [0, 0, 1, 1]),
        ("SEX == 'male'", [1, 0, NAN, 1]),
        ("gene == 'aa'", [0, 0, 1, 0]),
        ("flag != TRUE", [0, 1, NAN, 1]),
        ("flag in [False, 'it''s']", [0, 1, NAN, 1]),
        ("C(x > 1) == TRUE", [0, 1, 1, NAN]),
        ("(x == TRUE) + TRUE - (-TRUE)", [3, 2, 2, NAN]),
        ("gene == gene", [1] * 4),
        ("C(x) == 2", [0, 1, 0, NAN]),
        ("site != 'a'", [0, 0, 1, 1]),
        (f"id == {2**60 + 1}", [0, 1, 0, 0]),
        (backticked("a `b`"), [5, 6, 7, 8]),
    ],
)
def test_an_expression(expression, expected):
    np.testing.assert_allclose(Cells(ROWS, KINDS).numbers(expression), expected)


def test_only_the_listed_columns_can_be_read():
    with pytest.raises(fw.FedweaveError, match="The request has no column 'id'"):
        Cells(ROWS, {"x": "number"}).numbers("x + id")


def test_a_column_of_another_kind_is_refused():
    with pytest.raises(fw.FedweaveError, match="'sex' must have one number in each row"):
        Cells(ROWS, {"sex": "number"}).value("sex")


def test_random_text_is_evaluated_or_refused_clearly():
    words = "x sex C log I in not ( ( ) ) [ ] , + - * ^ < == = & | ! 1 .5 1e999 'a' ` \" . ref é"
    rng, evaluated = np.random.default_rng(0), 0
    for _ in range(5000):
        try:
            Cells(ROWS, KINDS).labels(" ".join(rng.choice(words.split(), rng.integers(0, 7))))
            evaluated += 1
        except fw.FedweaveError:
            pass
    assert evaluated > 100
