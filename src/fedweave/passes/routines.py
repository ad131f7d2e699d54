"""Routines: straight-line code over leaves, with no structs, closures or placements left."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fedweave.errors import Location
from fedweave.ir.expressions import Binding
from fedweave.ir.private.mechanisms import Claim, OverClients, OverUnits
from fedweave.kernels.base import LocalFunction, Traceable
from fedweave.types import Leaves, Type


@dataclass(frozen=True, eq=False)
class Var:
    """A tensor or a sequence: one for each client, or else one that the server holds."""

    type: Type
    per_client: bool = False


Vars = tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Reduce:
    """Reads `(sequence, *zero, *captured)`. Its body takes `(*carry, *element, *captured)`."""

    body: "Routine"


@dataclass(frozen=True, eq=False)
class Map:
    """Reads `(sequence, *captured)`. Its body takes `(*element, *captured)`."""

    body: "Routine"


@dataclass(frozen=True, eq=False)
class Stack:
    """Reads a sequence, and gives an array for each leaf, with a row for each element."""


@dataclass(frozen=True, eq=False)
class Unstack:
    """Reads a tensor, and gives the sequence of its rows."""


@dataclass(frozen=True, eq=False)
class UnitLoop:
    """The private operator over units. It reads `(batches, secret, clip, *carry, *captured)`.

    `contribution` takes `(*carry, *rows, entropy, *captured)`, and `update` takes
    `(*carry, *total, *captured)`.
    """

    mechanism: OverUnits
    contribution: "Routine"
    update: "Routine"

    @property
    def is_plain(self) -> bool:
        """Whether the contribution is only JAX code that cannot raise."""
        kernels = (step.op for step in self.contribution.steps)
        return all(isinstance(kernel, Traceable) and kernel.is_silent for kernel in kernels)


@dataclass(frozen=True, eq=False)
class Disclosure:
    """A private operator over clients, in a graph that is verified and not run.

    It reads `protected`, `public`, `entropy` and `tree`. Its last outputs are the next tree.
    """

    operator: str
    mechanism: OverClients | Claim
    protected: Vars
    public: Vars = ()  # the clip, and then whatever the decoding captures
    entropy: Vars = ()
    tree: Vars = ()


@dataclass(frozen=True, eq=False)
class Aggregation:
    """A trip from the clients to the server. It reads `(*sent, *zero, *captured)`.

    `accumulate` takes `(*carry, *sent, *captured)` and `merge` takes `(*carry, *carry, *captured)`.
    The step gives the final carry, from which later steps at the server compute `reported`.
    A collection has no `zero` and empty routines, and gives one sequence.
    """

    operator: str
    sent_type: Type
    sent: Vars
    zero: Vars
    captured: Vars
    accumulate: "Routine"
    merge: "Routine"
    reported: Vars
    parameters: Vars = ()  # of a secure sum, one for each of `sent`


@dataclass(frozen=True, eq=False)
class Step:
    op: LocalFunction | Reduce | Map | Stack | Unstack | UnitLoop | Disclosure | Aggregation
    inputs: Vars
    outputs: Vars
    location: Location | None = None

    @property
    def operator(self) -> str | None:
        """The name of the aggregation that it is, if it is one."""
        return self.op.operator if isinstance(self.op, Aggregation) else None


@dataclass(frozen=True, eq=False)
class Routine:
    inputs: Vars = ()
    steps: tuple[Step, ...] = ()
    outputs: Vars = ()

    def run(self, arguments: Leaves, apply: Callable[[Step, Leaves], Leaves]) -> list[Any]:
        """Carries out each step with `apply`, and lets go of a value after its last use."""
        held = dict(zip(self.inputs, arguments, strict=True))
        for step, spent in zip(self.steps, self._spent, strict=True):
            results = apply(step, [held[var] for var in step.inputs])
            held.update(zip(step.outputs, results, strict=True))
            for var in spent:
                del held[var]
        return [held[var] for var in self.outputs]

    def all_steps(self) -> Iterator[Step]:
        """Its steps, and those inside its loops."""
        for step in self.steps:
            yield step
            if isinstance(step.op, Reduce | Map):
                yield from step.op.body.all_steps()
            elif isinstance(step.op, UnitLoop):
                yield from (*step.op.contribution.all_steps(), *step.op.update.all_steps())

    @cached_property
    def _spent(self) -> list[set[Var]]:
        later, spent = set(self.outputs), []
        for step in reversed(self.steps):
            spent.append({*step.inputs, *step.outputs} - later)
            later.update(step.inputs)
        return spent[::-1]


def unique(variables: Iterable[Var]) -> Vars:
    return tuple(dict.fromkeys(variables))


Line = TypeVar("Line", Step, Binding)


def needed(steps: Sequence[Line], wanted: Iterable[Any], known: Container[Any] = ()) -> list[Line]:
    """Those of `steps` that it takes to compute the variables `wanted` from those `known`."""
    missing, kept = {var for var in wanted if var not in known}, []
    for step in reversed(steps):
        if not missing.isdisjoint(step.outputs):
            missing.update(var for var in step.inputs if var not in known)
            kept.append(step)
    return kept[::-1]


def routine(steps: Sequence[Step], outputs: Iterable[Var], parameters: Vars = ()) -> Routine:
    """A routine of `parameters`, followed by whatever else the steps and outputs read."""
    outputs = tuple(outputs)
    own = {*parameters, *(var for step in steps for var in step.outputs)}
    read = [*(var for step in steps for var in step.inputs), *outputs]
    return Routine((*parameters, *unique(v for v in read if v not in own)), tuple(steps), outputs)
