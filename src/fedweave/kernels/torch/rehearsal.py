"""Runs a call in PyTorch itself, on made-up batches, to catch what an export would get wrong.

A graph is made once, from the module as it is now and for two rows or more. So the call must not
depend on Python's state, or on its generators, and it must agree with the graph on one row too.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.errors import FedweaveError, Location, user_line
from fedweave.kernels.torch import python_draws
from fedweave.kernels.torch.attributes import attributes
from fedweave.kernels.torch.calls import ModuleCall
from fedweave.kernels.torch.graph import refusal

ROWS = 3


def compare(
    call: ModuleCall,
    tensors: Sequence[Tensor],
    generators: python_draws.Generators,
    graph: Callable[[list[Tensor]], Sequence[Tensor]],
) -> None:
    """Refuses the exported `graph` unless it gives what the call gives."""
    try:
        with call.on(tensors, call.stand_ins(tensors)), python_draws.undecided_draws():
            results = _Rehearsal(call, generators).results()
    finally:
        generators.restore()
    for rows, expected in results.items():
        torch.default_generator.manual_seed(0)
        try:
            with torch.no_grad():
                agrees = all(map(_close, graph(call.batch(rows)), expected))
        except (RuntimeError, ValueError, IndexError):
            agrees = False
        if not agrees and rows == 1:
            raise refusal("its code takes another path for a batch of one row", call.location)
        if not agrees:
            cause = "its result changes from call to call, by something that Python keeps or draws"
            raise refusal(cause, call.location)


class _Rehearsal:
    """Of a call whose module has been lent."""

    def __init__(self, call: ModuleCall, generators: python_draws.Generators) -> None:
        self._call, self._generators = call, generators
        self._state = [x.clone() for x in call.buffers()]

    def results(self) -> dict[int, list[Tensor]]:
        """By the number of rows. Where PyTorch raises, there is nothing to differ from."""
        found: dict[int, list[Tensor]] = {}
        with _passed_over():
            self._run(ROWS)  # which may fill caches
            before = self._held()
            self._generators.restore()
            found[ROWS] = self._run(ROWS)
            self._require_no_draws()
            self._require_unchanged(before)
            if all(shape[0] is None for shape, _ in self._call.columns):
                found[1] = self._run(1)
        self._require_no_draws()
        return found

    def _require_no_draws(self) -> None:
        if self._generators.moved():
            self._generators.restore()
            raise python_draws.refused(self._line_where(self._generators.moved))

    def _require_unchanged(self, before: dict[str, Any]) -> None:
        after = self._held()
        if path := next((path for path in after if not _same(before.get(path), after[path])), None):
            raise refusal(
                f"each call changes {path.removesuffix('[:]')}, which compiled code would not see",
                self._line_where(lambda: not _same(self._held().get(path), after[path])),
                "Keep what changes in a tensor, with register_buffer, and do not freeze it.",
            )

    def _run(self, rows: int) -> list[Tensor]:
        with torch.no_grad():
            for name, first in zip(self._call.state, self._state, strict=True):
                self._call.module.get_buffer(name).detach().copy_(first)
        torch.default_generator.manual_seed(0)
        return [x.detach().clone() for x in self._call.results(self._call.batch(rows))[0]]

    def _held(self) -> dict[str, Any]:
        weights = {*map(id, self._call.module.parameters())}
        return {
            path: x.detach().to_dense().clone() if isinstance(x, Tensor) else copy.copy(x)
            for path, x in attributes(self._call.module).items()
            if id(x) not in weights
        }

    def _line_where(self, happened: Callable[[], bool]) -> Location | None:
        """Runs the call again, and stops looking at the first of the user's lines that does it."""
        lines, usual = [self._call.location], sys.gettrace()

        def follow(frame: FrameType, event: str, _: Any) -> Any:
            here = Location(frame.f_code.co_filename, frame.f_lineno)
            if event == "call":
                return follow if user_line() == here else None
            if happened():
                sys.settrace(None)
            else:
                lines.append(here)
            return follow

        sys.settrace(follow)
        try:
            with _passed_over():
                self._run(ROWS)
        finally:
            sys.settrace(usual)
        return lines[-1]


@contextlib.contextmanager
def _passed_over() -> Iterator[None]:
    """The call may fail on made-up values, or on one row, as a batch norm does."""
    try:
        yield
    except FedweaveError:
        raise
    except Exception:
        return


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(torch.isclose(one, other, equal_nan=True).all())
    return type(one) is type(other) and (np.array_equal(one, other) or repr(one) == repr(other))


def _close(found: Tensor, expected: Tensor) -> bool:
    """Up to rounding. A `squeeze()` drops the axis of a single row, which does no harm."""
    if found.numel() != expected.numel():
        return False
    found, expected = (x.flatten().to(torch.complex64) for x in (found, expected))
    finite = expected[expected.isfinite()].abs()
    scale = finite.max().item() if len(finite) else 0.0
    return torch.allclose(found, expected, 0, 1e-4 * scale + 1e-6, equal_nan=True)
