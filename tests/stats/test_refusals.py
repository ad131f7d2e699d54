import builtins

import pytest

import fedweave as fw
from fedweave.stats import cox, describe, glm, kaplan_meier, t_test
from tests.stats.trials import SECURE, dealt, trial

DATA = dealt(trial())
MANY = [f"I(age + {k})" for k in range(40)]

HOSTILE = [
    "__import__('os').system('touch ran')",
    "open('ran', 'w')",
    "I(open('ran', 'w'))",
    "{open('ran', 'w')}",
    "C(arm, open('ran', 'w'))",
    "I(age.__class__.__mro__)",
    "I((lambda: open('ran', 'w'))())",
    "I([open('ran', 'w') for age in [1]])",
    'I(f\'{open("ran", "w")}\')',
    "np.savetxt('ran', age)",
    "I(age[0])",
    "I(age if 1 else 2)",
    "I((x := 1))",
    "I(age); open('ran', 'w')",
    "I(9**9**9**9)",
    "I('a' * 10**10)",
    "I(\0)",
    "(" * 4000 + "age" + ")" * 3999,
    "I(" + "(" * 4000 + "age" + ")" * 4001,
    "I(" + "-" * 9000 + "age)",
    "I(" + "age+" * 2000 + "1)",
    "I(" + "1 < abs(" * 60 + "age" + ") < 2" * 60 + ")",
    "age + " * 100_000 + "1",
]


@pytest.mark.parametrize("text", HOSTILE, ids=lambda text: ascii(text[:30]))
def test_a_hostile_formula_or_filter_runs_no_code(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in {"formula": f"score ~ {text}"}, {"formula": "score ~ age", "where": text}:
        with pytest.raises(fw.FedweaveError) as caught:
            glm(DATA, **options)
        assert len(caught.value.message) < 600
    assert not [*tmp_path.iterdir()]


def test_no_part_of_a_formula_reaches_eval(monkeypatch):
    seen, real = [], builtins.eval
    monkeypatch.setattr(
        builtins, "eval", lambda code, *a, **k: seen.append(code) or real(code, *a, **k)
    )
    assert len(glm(DATA, "score ~ log(dose) * C(arm) + I(age^2)").params) == 7
    assert not [code for code in seen if "dose" in str(getattr(code, "co_names", code))]


@pytest.mark.parametrize(
    ("formula", "said"),
    [
        ("score ~ agee", "no column 'agee'.*Did you mean 'age'"),
        ("score ~ . - agee", "no column 'agee'"),
        ("score ~ age + Score", "outcome 'score' is also among the terms"),
        ("age + sex", "needs an outcome"),
        ("score + age ~ sex", "one outcome and then its terms"),
        ("score ~", "one outcome and then its terms"),
        ("score ~ 0", "no terms"),
        ("score ~ age +", "Cannot read the formula"),
        ("score ~ age dose", "Cannot read the formula"),
        ("score ~ 2:age", "inside I"),
        ("score ~ age > 3", "inside I"),
        ("score ~ age + (1 | site)", "implied in `mixed`"),
        ("score ~ bs(age)", "no function 'bs'"),
        ("score ~ log(sex)", "text stands where a number is needed"),
        ("sex ~ age", "must be a number, but is a category"),
        ("score ~ C(arm, reference='none')", "levels are 'high', 'low', 'placebo'"),
        ("score ~ C(arm, Sum)", "takes only its reference"),
        ("score ~ C(age > 0)", "only the level '1'"),
        ("score ~ log(visits)", r"'log\(visits\)' is infinite or undefined in \d+ rows"),
        ("score ~ sqrt(age - 50)", "is infinite or undefined"),
        ("score ~ I(days * 1e200)", "too large"),
        ("score ~ " + " * ".join(MANY), "more than 500 coefficients"),
        (f"score ~ ({' + '.join(MANY)})^30", "more than 500 coefficients"),
        ("score ~ C(days):C(cost)", "more than 500 coefficients"),
        (None, "formula must be a string"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_bad_formula(formula, said):
    with pytest.raises(fw.FedweaveError, match=said):
        glm(DATA, formula)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "said"),
    [
        (glm, ["ill ~ age", "logit"], {}, "'poisson' or 'gamma', got 'logit'"),
        (glm, ["ill ~ age"], {"cov_type": "HC9"}, "cov_type must be"),
        (glm, ["visits ~ age", "binomial"], {}, r"must be 0 or 1.* fails in \d+ rows"),
        (glm, ["arm ~ age", "binomial"], {}, "must have two labels"),
        (glm, ["I(-visits) ~ age", "poisson"], {}, "must be 0 or more"),
        (glm, ["visits ~ age", "gamma"], {}, "must be positive"),
        (glm, ["ill ~ age"], {"where": "age"}, "must be true or false"),
        (glm, ["ill ~ age"], {"where": "sex = 'male'"}, "To compare, write `==`"),
        (glm, ["ill ~ age"], {"where": "sex == 'mael'"}, "No row is left.*label 'mael' in 'sex'"),
        (glm, ["ill ~ dose"], {"where": "site == 'd'"}, "No row is left.*lack a value"),
        (glm, ["ill ~ age"], {"where": "age > 'old'"}, "no date"),
        (glm, ["ill ~ age"], {"where": "days >= 2024-01-31"}, "looks like a date"),
        (glm, ["ill ~ age"], {"where": "days >= 31/1/2024"}, "looks like a date"),
        (glm, ["ill ~ site"], {"protection": SECURE}, "each site sums of its own"),
        (glm, ["ill ~ age"], {"protection": SECURE, "each_site": True}, "secure sums hide"),
        (glm, ["ill ~ I(age * 1e-30)"], {"protection": SECURE}, "too small for a secure sum"),
        (glm, ["ill ~ age"], {"protection": "secure"}, "expected None, fw.analytics.secure"),
        (cox, ["died ~ age", "time", "died"], {}, "no outcome"),
        (cox, ["age", "time", "died + 1"], {}, "must be 1, or 0 if"),
        (cox, ["age", "time", "sex"], {}, "compare it"),
        (cox, ["age", "time", "died > 1"], {}, "no events"),
        (cox, ["age", "time", "died"], {"entry": "time"}, "must be later than the entry"),
        (cox, ["age", "time", "died"], {"ties": "exact"}, "'efron' or 'breslow'"),
        (kaplan_meier, ["-time", "died"], {}, "must not be negative"),
        (t_test, ["age", "arm"], {}, "two groups, and 'arm' has 3"),
        (t_test, ["ill", "ill"], {}, "constant within each group"),
        (describe, [["age", 3]], {}, "a column's name or an expression"),
    ],
)
def test_a_bad_argument(function, arguments, options, said):
    with pytest.raises(fw.FedweaveError, match=said):
        function(DATA, *arguments, **options)


def test_differential_privacy_is_refused():
    with pytest.raises(fw.FedweaveError, match="does not offer differential privacy"):
        describe(DATA, protection=fw.analytics.dp(1.0, delta=1e-6, unit="row"))


@pytest.mark.parametrize(("typed", "label"), [("'mael'", "mael"), ("1", "1"), ("True", "TRUE")])
def test_a_misspelled_label_in_a_filter_warns(typed, label):
    with pytest.warns(UserWarning, match=f"No row has the label '{label}' in 'sex'"):
        assert glm(DATA, "score ~ age", where=f"sex != {typed}").nobs == 400
