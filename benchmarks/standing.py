"""Standing sites, each a `fedweave site run` process: how soon they answer, and their memory."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import tomli_w

import fedweave as fw
from benchmarks.deploy import parties, resident
from benchmarks.measuring import Row
from fedweave.deploy import Coordinator

ROWS, COLUMNS = 2000, [f"x{k}" for k in range(50)]


def regressions() -> Iterator[Row]:
    """A regression is new if no site has compiled its programs, in memory or on disk."""
    with _standing(4) as (listen, _):
        with listen() as hub:
            visits = hub.dataset("visits")
            first = _seconds(visits, "ill ~ x0 + x1 + sex")
            formulas = [f"ill ~ sex + {' + '.join(COLUMNS[:width])}" for width in (3, 5, 8)]
            new, repeated = ([_seconds(visits, each) for each in formulas] for _ in range(2))
        waits = []
        for _ in range(3):
            time.sleep(8)  # until the sites' pauses are at their longest
            start = time.perf_counter()
            with listen() as hub:
                hub.dataset("visits")
                waits.append(time.perf_counter() - start)
    yield Row("the first regression of four sites", first, None, "s", "with all that it imports")
    yield Row("a new regression", max(new), 5, "s", "the slowest of three")
    yield Row("a repeated regression", max(repeated), 1, "s", "the slowest of three")
    yield Row("until four sites are back", max(waits), 5, "s", "the slowest of three")


def memory(queries: int = 200) -> Iterator[Row]:
    """No two have the same programs, so a site's caches must forget."""
    shapes = itertools.product(range(1, 51), [("gaussian", "x0"), ("binomial", "ill")], range(2))
    shuffled = np.random.default_rng(0).permutation(np.array([*shapes], object))
    with _standing(2) as (listen, pids), listen() as hub:
        visits, sizes = hub.dataset("visits"), []
        for number, (width, (family, y), is_robust) in enumerate(shuffled[:queries]):
            formula = f"{y} ~ {' + '.join(['age', *COLUMNS[1:width]])}"
            errors = "HC0" if is_robust else "nonrobust"
            fw.stats.glm(visits, formula, family, cov_type=errors, where=f"age > {number / 10}")
            sizes.append(resident(pids[0]))
    _, early, _, late = map(np.median, np.array_split(sizes, 4))
    detail = f"from {early:.0f} MB, over {queries} different regressions"
    yield Row("growth of a site's memory", late - early, 50, "MB", detail)


def _seconds(visits: object, formula: str) -> float:
    start = time.perf_counter()
    fw.stats.glm(visits, formula, "binomial")
    return time.perf_counter() - start


@contextlib.contextmanager
def _standing(count: int) -> Iterator[tuple[Callable[[], Coordinator], list[int]]]:
    """Each site has an empty compilation cache of its own, as on its own machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    rng, pids = np.random.default_rng(0), []
    with parties(count) as (folder, roster), contextlib.ExitStack() as running:
        for name in roster.sites:
            table = pd.DataFrame(rng.normal(size=(ROWS, len(COLUMNS))), columns=COLUMNS)
            table["age"], table["sex"] = rng.uniform(0, 90, ROWS), rng.choice(["f", "m"], ROWS)
            table["ill"] = 1 * (table.x0 + table.x1 + rng.logistic(size=ROWS) > 0)
            table.to_csv(folder / f"{name}.csv", index=False)
            top = {"coordinator": address, "identity": name, "out": f"{name}/out"}
            tables = {
                "data": {"visits": {"path": f"{name}.csv"}},
                "policy": {"approve": ["standard"]},
            }
            (file := folder / f"{name}.toml").write_text(tomli_w.dumps(top | tables))
            own = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
            site = subprocess.Popen(
                [sys.executable, "-m", "fedweave", "site", "run", file],
                env=own | {"XDG_CACHE_HOME": str(folder / name)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            running.enter_context(site)
            running.callback(site.terminate)
            pids.append(site.pid)
        yield lambda: Coordinator(address, folder / "hub", roster, tell=lambda _: None), pids
