"""A program as both ends cut it: for each phase, what goes down and what comes back.

Each end loads the same file and derives the plan itself, so a value on the wire needs no name:
its position says what it is. What follows from the program's constants never travels, so the
coordinator cannot change a clip or a bound that the operator approved.
"""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from fedweave.backends.walk import executable_of
from fedweave.compiler.explanation import Item, explain
from fedweave.compiler.storage import files
from fedweave.compiler.storage.reader import Hosts
from fedweave.compiler.transfers import varying_of
from fedweave.deploy.protocol.messages import Rows, Work
from fedweave.deploy.protocol.rings import Rings
from fedweave.errors import FedweaveValueError
from fedweave.kernels.base import Traceable
from fedweave.language.computation import Computation
from fedweave.passes.routines import Step, Var, Vars, needed, routine, unique
from fedweave.passes.split import Phase, aggregation, is_secure_sum
from fedweave.types import Type

FAILED = "A kernel failed. The site's operator has the error."


@dataclass(frozen=True)
class Cut:
    phase: Phase
    down: Vars
    shared: Vars  # all that a site reads which is not its own: `down`, and constants
    plain: list[Step]
    secure: list[Step]
    faults: list[str]  # all that a site may say of a failure

    def rings(self, held: dict[Var, Any], sites: int) -> Rings:
        return Rings([*map(aggregation, self.secure)], held, sites, len(self.faults))


class OfferedProgram:
    def __init__(self, file: bytes, hosts: Hosts) -> None:
        loaded = files.opened(io.BytesIO(file), hosts)
        if not isinstance(loaded.program, Computation):
            raise FedweaveValueError("it holds a process, and not one computation")
        self.hash, self.custom_calls = loaded.hash, loaded.custom_calls
        self.computation, self.explanation = loaded.program, explain(loaded.program)
        self.executable = executable_of(loaded.program._expression)
        self.graph = graph = self.executable.plan.graph
        self._varying, self._constants = varying_of(graph), dict[Var, Any](graph.constants)
        self.cuts = [*map(self._cut, self.executable.plan.phases)]
        self.inputs = tuple(var for var in graph.parameters if var.per_client)
        self.kept = unique(v for v in graph.results if v.per_client and v not in self.inputs)

    @property
    def is_noisy(self) -> bool:
        phases = self.explanation.phases
        names = {*self.explanation.finish, *(n for p in phases for n in (*p.server, *p.clients))}
        return "gaussian_noise" in names

    def steps_at_sites(self) -> list[Step]:
        constants = (var for cut in self.cuts for var in cut.shared if var not in self._varying)
        own = [step for cut in self.cuts for step in cut.phase.client.all_steps()]
        return [*own, *routine(needed(self.graph.steps, constants), ()).all_steps()]

    def about(self, earlier: bytes, work: Work) -> bytes:
        """What a phase's secure sum is bound to. At first, `earlier` is the manifest's hash.

        Sites cannot add up if any phase sent them different values, or if one was to read its own
        rows and the others something else: the sum would then give that site away.
        """
        if not any(cut.secure for cut in self.cuts[work.phase :]):
            return b""
        rows = [each if isinstance(each, Rows) else None for each in work.inputs]
        common = msgspec.structs.replace(work, inputs=(), keep=())
        return hashlib.sha256(msgspec.msgpack.encode([earlier, common, rows])).digest()

    def derive(self, wanted: Iterable[Var], held: dict[Var, Any]) -> None:
        """Adds to `held` those of the server's variables that it lacks."""
        missing = [var for var in wanted if var not in held]
        for variables, known in (
            ([var for var in missing if var not in self._varying], self._constants),
            ([var for var in missing if var in self._varying], held),
        ):
            if new := [var for var in variables if var not in known]:
                steps = routine(needed(self.graph.steps, new, known), new)
                found = self.executable.host.run(steps, [known[v] for v in steps.inputs])
                known.update(zip(new, found, strict=True))
            held.update({var: known[var] for var in variables})

    def _cut(self, phase: Phase) -> Cut:
        secure = [step for step in phase.aggregations if is_secure_sum(step)]
        plain = [step for step in phase.aggregations if not is_secure_sum(step)]
        parameters = (var for step in secure for var in aggregation(step).parameters)
        read = (*phase.broadcast, *sent_by(phase.aggregations), *parameters)
        shared = unique(var for var in read if not var.per_client)
        kernels = (step.op for step in phase.client.all_steps() if isinstance(step.op, Traceable))
        faults = [*dict.fromkeys([FAILED, *(check.message for k in kernels for check in k.checks)])]
        down = tuple(var for var in shared if var in self._varying)
        return Cut(phase, down, shared, plain, secure, faults)


def sent_by(aggregations: Iterable[Step]) -> list[Var]:
    return [var for step in aggregations for var in aggregation(step).sent]


def types_of(variables: Iterable[Var]) -> list[Type]:
    return [var.type for var in variables]


def bytes_of(variables: Iterable[Var]) -> int | None:
    """None if it depends on the data."""
    sizes = [Item("", var.type).bytes for var in variables]
    return None if None in sizes else sum(filter(None, sizes))
