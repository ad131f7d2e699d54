"""Made-up trials, as pandas has them pooled and as clients have them."""

import numpy as np
import pandas as pd

import fedweave as fw

SECURE = fw.analytics.secure()


def trial(seed=0, rows=400):
    """Four sites of unequal size. The last has no usable row, since it never measured `dose`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"clinic": rng.choice([*"abcd"], rows, p=[0.5, 0.3, 0.15, 0.05])})
    table["age"], table["dose"] = rng.normal(60, 10, rows).round(), rng.gamma(4, 1, rows)
    table["sex"] = rng.choice(["female", "male"], rows)
    table["arm"] = rng.choice(["high", "low", "placebo"], rows)
    table["stage"] = rng.choice([1.0, 2.0, 10.0], rows)
    eta = 0.03 * (table.age - 60) + 0.5 * (table.sex == "male") - 0.1 * table.dose
    table["days"] = rng.uniform(1, 5, rows)
    table["score"] = eta + table.clinic.map(ord) * 0.7 + rng.normal(size=rows)
    table["ill"] = 1.0 * (rng.random(rows) < 1 / (1 + np.exp(-eta)))
    table["visits"] = 1.0 * rng.poisson(table.days * np.exp(eta))
    table["cost"] = rng.gamma(3, np.exp(eta) / 3)
    table["start"] = rng.integers(0, 6, rows) + 0.5
    table["time"] = np.ceil(table.start + rng.exponential(12 * np.exp(-eta)))  # with many ties
    table["died"] = 1.0 * (rng.random(rows) < 0.7)
    table.loc[(table.clinic == "d") | (rng.random(rows) < 0.05), "dose"] = np.nan
    return table


def dealt(table, clients="clinic"):
    owners = table[clients] if isinstance(clients, str) else clients
    columns = {name: table[name] for name in table if not np.array_equal(name, clients)}
    numbers = {name: "float64" for name in columns if table[name].dtype.kind == "f"}
    arrays = {
        n: c.to_numpy() if n in numbers else c.fillna("").to_numpy() for n, c in columns.items()
    }
    return fw.data.ClientData.from_arrays(arrays, np.asarray(owners), numbers)


def assert_same_fit(ours, theirs, rtol=1e-7, names=None):
    names = [*theirs.params.index] if names is None else names
    assert sorted(ours.params.index) == sorted(names)
    np.testing.assert_allclose(ours.params[names], theirs.params, rtol=rtol)
    np.testing.assert_allclose(ours.bse[names], theirs.bse, rtol=rtol)
