"""Adds one client at a time to a phase's totals, where the compiled loop cannot take them.

The client's last kernels and the addition are one compiled call if they can be, so that what it
sends is never stored.
"""

import itertools
import threading

import jax

from fedweave.backends.shards.host_routines import HostRunner
from fedweave.backends.shards.xla_routines import Stage, Staged, obstacle
from fedweave.kernels.base import Traceable
from fedweave.passes.routines import Routine, routine
from fedweave.passes.split import Phase
from fedweave.types import Leaves, TensorType, is_static


class HostFold:
    """With `in_place`, the accumulators that it is given are written over."""

    def __init__(self, phase: Phase, host: HostRunner, in_place: bool) -> None:
        self._phase, self._host, self._in_place = phase, host, in_place
        self._head, self._tail = _cut_before_last_kernels(phase.client)
        static = all(is_static(var.type) for var in phase.totals)
        compiles = static and _takes_arrays(self._tail, phase.accumulate)
        self._compiled = Staged(self._add, in_place) if compiles else None
        self._turn = threading.Lock()

    def added(self, carry: Leaves, inputs: Leaves, captured: Leaves) -> Leaves:
        """The next accumulators, and then what the client that has these `inputs` stores."""
        made = self._host.run(self._head, inputs)
        if self._compiled is None:
            return self._add(self._host, carry, made, captured)
        if not self._in_place:
            return self._compiled(list(carry), made, captured)
        with self._turn:  # Each call may need room for one more copy of a client's values.
            return jax.block_until_ready(self._compiled(list(carry), made, captured))

    def _add(
        self, runner: Stage | HostRunner, carry: Leaves, made: Leaves, captured: Leaves
    ) -> Leaves:
        outputs, sent = runner.run(self._tail, made), len(self._phase.sent)
        carry = runner.run(self._phase.accumulate, [*carry, *outputs[:sent], *captured])
        return [*carry, *outputs[sent:]]


def _cut_before_last_kernels(whole: Routine) -> tuple[Routine, Routine]:
    """Two routines that do its work in turn. The second has only traceable kernels."""
    last = [*itertools.takewhile(lambda step: isinstance(step.op, Traceable), whole.steps[::-1])]
    tail = routine(last[::-1], whole.outputs)
    return Routine(whole.inputs, whole.steps[: len(whole.steps) - len(last)], tail.inputs), tail


def _takes_arrays(*routines: Routine) -> bool:
    tensors = all(isinstance(var.type, TensorType) for each in routines for var in each.inputs)
    return tensors and not obstacle(*routines)
