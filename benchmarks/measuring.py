"""A figure beside its target, and the clock."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Row(NamedTuple):
    what: str
    figure: float
    limit: float | None  # With none, the figure is only reported.
    unit: str = ""
    detail: str = ""
    at_least: bool = False

    @property
    def met(self) -> bool:
        if self.limit is None:
            return True
        return bool(self.figure >= self.limit if self.at_least else self.figure <= self.limit)

    def __str__(self) -> str:
        figure, target, verdict = f"{self.figure:.3g} {self.unit}", "", ""
        if self.limit is not None:
            target = f"{'at least' if self.at_least else 'at most'} {self.limit:g} {self.unit}"
            verdict = "met" if self.met else "MISSED"
        return f"{self.what:38} {figure:12} {target:18} {verdict:6} {self.detail}".rstrip()


def timed(fn: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """The seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result
