"""`fw.stats`: a large regression beside statsmodels, and the wait for a first result."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedweave as fw
from benchmarks.measuring import Row, timed

ROWS, COLUMNS, CLIENTS = 1_000_000, 20, 100
LUNG = Path(__file__).parents[2] / "shared/data/studies/lung.csv"


def cohort(rows: int, columns: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Columns, and each row's linear predictor."""
    rng = np.random.default_rng(0)
    table = {f"x{k}": rng.normal(size=rows) for k in range(columns)}
    return table, sum(x * np.sin(k) / 4 for k, x in enumerate(table.values()))


def dealt(table: dict[str, np.ndarray]) -> fw.data.ClientData:
    clients = np.arange(len(table["x0"])) % CLIENTS
    return fw.data.ClientData.from_arrays(table, clients, dict.fromkeys(table, "float64"))


def logistic() -> Iterator[Row]:
    formula = "y ~ " + " + ".join(f"x{k}" for k in range(COLUMNS))

    def table_of(rows: int) -> dict[str, np.ndarray]:
        table, eta = cohort(rows, COLUMNS)
        return table | {"y": 1.0 * (eta > np.random.default_rng(1).logistic(size=rows))}

    def ours(data: fw.data.ClientData) -> pd.Series:
        return fw.stats.glm(data, formula, "binomial").bse

    def median(fit, *args) -> float:
        return float(np.median([timed(fit, *args)[0] for _ in range(3)]))

    data, pooled = dealt(table := table_of(ROWS)), pd.DataFrame(table)
    fw.stats.glm  # noqa: B018  Neither side's imports are timed.
    first, found = timed(ours, data)
    again = median(ours, data)
    glm, theirs = timed(lambda: smf.glm(formula, pooled, family=sm.families.Binomial()).fit().bse)
    logit = median(lambda: smf.logit(formula, pooled).fit(disp=0).bse)
    np.testing.assert_allclose(found, theirs, rtol=1e-6)
    detail = f"{first:.3g} s with compiling, against {glm:.3g} s"
    yield Row("Logistic fit over statsmodels' glm", first / glm, 1, "times", detail)
    detail = f"{again:.3g} s once compiled, against {logit:.3g} s"
    yield Row("  over its logit", again / logit, 1, "times", detail)
    seconds, _ = timed(ours, dealt(table_of(10 * ROWS)))
    detail = f"{seconds:.3g} s with compiling"
    yield Row("  ten times the rows", seconds / first, 12, "times", detail)


def first_fit() -> Iterator[Row]:
    """A whole new process: its imports, reading the file, compiling and fitting."""
    if not LUNG.exists():
        sys.exit(f"This benchmark needs {LUNG}.")
    script = (
        f"import fedweave as fw; data = fw.data.load({str(LUNG)!r}, 'inst', dtypes='float64');"
        "print(fw.stats.glm(data, 'died ~ age + sex + ecog', 'binomial'))"
    )
    with tempfile.TemporaryFile() as out:
        command = [sys.executable, "-c", script]
        times = [timed(lambda: subprocess.check_call(command, stdout=out))[0] for _ in range(3)]
    yield Row("A first fit on lung.csv", float(np.median(times)), 5, "s")


def cox() -> Iterator[Row]:
    table, eta = cohort(rows := 10_000, 10)
    times = np.random.default_rng(1).exponential(np.exp(-eta))
    data = dealt(table | {"time": times, "died": np.arange(rows) % 2})
    for name, protection, limit in ("plain", None, 20), ("secure", fw.analytics.secure(), None):
        seconds, fit = timed(
            lambda p=protection: fw.stats.cox(data, ".", "time", "died", protection=p)
        )
        yield Row(f"Cox fit, {fit.nevents:,} event times, {name}", seconds, limit, "s")
