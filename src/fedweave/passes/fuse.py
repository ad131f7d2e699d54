"""Joins each run of adjacent traceable kernels into one."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from fedweave.errors import FedweaveValueError, Location
from fedweave.kernels.base import Traceable
from fedweave.passes.routines import Map, Reduce, Routine, Step, UnitLoop, Var, routine
from fedweave.passes.split import Plan
from fedweave.types import FunctionType, Leaves, StructType, is_static

# XLA's time to compile, and even to run, grows faster than the length of a chain of calls.
MAX_FUSED = 50


class Fused(Traceable):
    name = "fused"

    def __init__(self, body: Routine) -> None:
        self.body = body
        inputs, outputs = (StructType(v.type for v in side) for side in (body.inputs, body.outputs))
        self.type = FunctionType(inputs, outputs)
        self.cost = sum(_kernel(step).cost for step in body.steps)
        self.calls_back = any(_kernel(step).calls_back for step in body.steps)
        self.needs_sizes = any(_kernel(step).needs_sizes for step in body.steps)
        self.checks = tuple(
            check.at(step.location) for step in body.steps for check in _kernel(step).checks
        )

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        return self.body.run(
            leaves, lambda step, x: _kernel(step).run(x, step.location or location)
        )

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        held: list[jax.Array] = []

        def apply(step: Step, inputs: Leaves) -> Leaves:
            try:
                results, more = _kernel(step).stage(inputs)
            except FedweaveValueError as error:  # sizes that the kernel cannot take
                error.location = step.location or error.location
                raise
            held.extend(more)
            return results

        return self.body.run(leaves, apply), held


def fuse_plan(plan: Plan) -> Plan:
    fuse = Fuser()
    phases = tuple(
        dataclasses.replace(
            phase,
            server=fuse(phase.server),
            client=fuse(phase.client),
            accumulate=fuse(phase.accumulate),
            merge=fuse(phase.merge),
        )
        for phase in plan.phases
    )
    return Plan(plan.graph, phases, fuse(plan.finish))


class Fuser:
    """Fuses routines. Runs that are alike get the same kernel, which is then compiled once."""

    def __init__(self, limit: int | None = MAX_FUSED) -> None:
        self.limit = limit
        self.kernels: dict[Hashable, Fused] = {}

    def __call__(self, whole: Routine) -> Routine:
        reads = Counter([*(var for step in whole.steps for var in step.inputs), *whole.outputs])
        steps: list[Step] = []
        for fusible, run in itertools.groupby(whole.steps, lambda s: isinstance(s.op, Traceable)):
            if not fusible:
                steps += map(self._inside, run)
                continue
            while piece := list(itertools.islice(run, self.limit)):
                steps.append(self._joined(piece, reads))
        return dataclasses.replace(whole, steps=tuple(steps))

    def _inside(self, step: Step) -> Step:
        if isinstance(step.op, Reduce | Map):
            return dataclasses.replace(step, op=type(step.op)(self(step.op.body)))
        if isinstance(loop := step.op, UnitLoop):
            fused = UnitLoop(loop.mechanism, self(loop.contribution), self(loop.update))
            return dataclasses.replace(step, op=fused)
        return step

    def _joined(self, piece: list[Step], reads: Counter[Var]) -> Step:
        inside = Counter(var for step in piece for var in step.inputs)
        body = routine(piece, (v for step in piece for v in step.outputs if reads[v] > inside[v]))
        key = _shape(body)
        if key not in self.kernels:
            self.kernels[key] = Fused(body)
        return Step(self.kernels[key], body.inputs, body.outputs)


def _shape(body: Routine) -> Hashable:
    """What a routine does, whatever its variables are."""
    variables = [*body.inputs, *(var for step in body.steps for var in step.outputs)]
    number = {var: position for position, var in enumerate(variables)}
    steps: list[Any] = [
        (step.op, step.location if _may_raise(step) else None, *map(number.get, step.inputs))
        for step in body.steps
    ]
    return *(var.type for var in body.inputs), *steps, *map(number.get, body.outputs)


def _may_raise(step: Step) -> bool:
    return bool(_kernel(step).checks) or not all(is_static(var.type) for var in step.inputs)


def _kernel(step: Step) -> Traceable:
    assert isinstance(step.op, Traceable)
    return step.op
