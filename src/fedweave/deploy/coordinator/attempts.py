"""One attempt at a call: the coordinator follows the plan, and each phase's clients are sites."""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import jax
import msgspec
from msgspec.structs import replace

from fedweave.backends.base import Invocation
from fedweave.backends.columns import CohortColumn
from fedweave.backends.shards.work import ClientWork, Held
from fedweave.deploy.coordinator.hub import IN_MEMORY, READY, Accept, Hub, reasons
from fedweave.deploy.coordinator.references import AtSites, SiteCohort
from fedweave.deploy.identity.roster import Roster
from fedweave.deploy.protocol.masks import Terms
from fedweave.deploy.protocol.messages import (
    Body,
    Given,
    Kept,
    Masked,
    Upload,
    Values,
    Violation,
    Work,
)
from fedweave.deploy.protocol.programs import Cut, OfferedProgram, bytes_of, packed, unpacked
from fedweave.deploy.protocol.secure_server import Requests, SecureServer
from fedweave.errors import FedweaveRuntimeError, FedweaveValueError
from fedweave.files import writing_temporary_files
from fedweave.passes.routines import Step, Var, Vars
from fedweave.passes.split import aggregation, is_collection
from fedweave.types import Leaves

_SLACK = 1 << 16  # bytes of a message beside its values
_EACH = 256  # and for each site or tensor that it names


@dataclass(frozen=True)
class Rules:
    hub: Hub
    roster: Roster
    manifest: str
    quorum: int | None
    deadline: float
    most_bytes: int
    keep: Callable[[str], list[str]]
    uploads: dict[str, Values] | None = None  # to be filled with what each site sends in the clear


class Failed(FedweaveRuntimeError):
    """Nothing came of the attempt. Another may succeed."""


class _Uploads:
    """The sites' plain values until all are in. Past `IN_MEMORY`, they wait in a temporary file."""

    def __init__(self, variables: Vars) -> None:
        self._variables, self._bytes = variables, 0
        self._held, self._spans = dict[str, Held](), dict[str, tuple[int, int]]()
        self._file: IO[bytes] | None = None

    def add(self, name: str, values: Values) -> None:
        found = unpacked(self._variables, values)  # which checks them
        self._bytes += sum(map(len, values.blobs))
        if self._bytes <= IN_MEMORY:
            self._held[name] = found
            return
        with writing_temporary_files():
            self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._spans[name] = file.tell(), file.write(msgspec.msgpack.encode(values))
            file.flush()

    def take(self, name: str) -> Held:
        if name in self._held or self._file is None:
            return self._held.pop(name)
        start, size = self._spans[name]
        self._file.seek(start)
        return unpacked(self._variables, msgspec.msgpack.decode(self._file.read(size), type=Values))

    def close(self) -> None:
        if self._file:
            self._file.close()


class Attempt:
    """`absent` says why each site that does not count does not."""

    def __init__(
        self, rules: Rules, program: OfferedProgram, sites: list[str], absent: Mapping[str, str]
    ) -> None:
        self._rules, self.program, self.sites = rules, program, sites
        self.call, self.absent, self.stage = secrets.token_hex(16), dict(absent), 0
        self.quorum, self.phase = min(rules.quorum or len(sites), len(sites)), 0
        self._about, self._threshold = rules.manifest.encode(), self.quorum

    @property
    def counted(self) -> list[str]:
        return [name for name in self.sites if name not in self.absent]

    def run(self, arguments: Leaves, invocation: Invocation) -> Leaves:
        self._require_quorum()
        return self.program.executable.follow(arguments, invocation, self._run_sites)

    def first_request(self, work: Work, name: str, held: Held) -> Work:
        position = self.sites.index(name)
        inputs = [_input(var, held[var], name, position) for var in self.program.inputs]
        return replace(work, inputs=(*inputs,), keep=(*self._rules.keep(name),))

    def why(self, lead: str) -> str:
        return lead + reasons(self.absent)

    def _require_quorum(self) -> None:
        """Leaves out of the cohort the sites that are known to be away, if it can spare them."""
        states, known = self._rules.hub.states(self.counted), self._rules.roster.sites
        away = {name: state for name, state in states.items() if state != READY}
        spared = len(states) - len(away) >= self.quorum
        self.absent |= {name: why for name, why in away.items() if spared or name not in known}
        if (count := len(self.counted)) < self.quorum:
            lead = f"{count} of {len(self.sites)} sites can take part, and {self.quorum} must."
            raise FedweaveRuntimeError(self.why(lead))

    def _run_sites(self, clients: ClientWork, held: Held, invocation: Invocation) -> None:
        program, cohort, number = self.program, self.counted, clients.number
        cut, entropy = program.cuts[number], invocation.entropy
        self.phase = number
        self._threshold = max(self.quorum, len(cohort) // 2 + 1) if cut.secure else self.quorum
        broadcast = packed(cut.down, held)
        work = Work(self.call, program.hash, number, cohort, self._threshold, broadcast)
        requests = dict.fromkeys(cohort, work)
        if number == 0:
            if entropy.is_seeded and program.takes_seed:
                work = replace(work, seed=entropy.secret)
            requests = {name: self.first_request(work, name, held) for name in cohort}
        self._about = program.about(self._about, requests[cohort[0]])
        self._aggregate(cut, {**requests}, held)
        if number and self.counted != cohort:  # or one phase's count would divide another's sum
            raise Failed(self.why("A site dropped out after the first phase."))
        for result, var in enumerate(program.kept if cut is program.cuts[-1] else ()):
            kept = Kept(self.call, result)
            held[var] = AtSites({n: None if n in self.absent else kept for n in self.sites})

    def _aggregate(self, cut: Cut, requests: Requests, held: Held) -> None:
        size, uploads = bytes_of(cut.clear), _Uploads(cut.clear)
        limit = self._rules.most_bytes if size is None else size + _EACH * len(cut.clear) + _SLACK

        def take_plain(name: str, answer: Body) -> None:
            if not isinstance(answer, Masked if cut.secure else Upload):
                raise Violation(f"{type(answer).__name__} is out of turn.")
            uploads.add(name, answer.plain)
            if self._rules.uploads is not None:
                self._rules.uploads[name] = answer.plain

        with contextlib.closing(uploads):
            if cut.secure:
                self._secure_sums(cut, requests, held, take_plain, limit)
            else:
                self._ask(requests, take_plain, limit)
            self.add_up(cut, map(uploads.take, self.counted), held)

    def add_up(self, cut: Cut, uploads: Iterable[Held], held: Held) -> None:
        sent = [aggregation(step).sent for step in cut.plain]
        self._fold(cut.plain, ([[own[v] for v in each] for each in sent] for own in uploads), held)

    def _secure_sums(
        self, cut: Cut, requests: Requests, held: Held, take_plain: Accept, limit: int
    ) -> None:
        cohort, certificates = [*requests], self._rules.roster.sites
        rings = cut.rings(held, len(cohort))
        terms = Terms(self._about, cohort, self._threshold, rings.vectors, certificates)
        server = SecureServer(terms)
        limit += sum(total.nbytes for total in server.totals) + _EACH * len(cohort)

        def accept(name: str, answer: Body) -> None:
            if isinstance(answer, Masked):
                take_plain(name, answer)
            server.accept(name, answer)

        try:
            while requests:
                self._ask(requests, accept, limit)
                requests = server.advance()
        except Violation as violation:
            raise Failed(self.why(violation.message)) from None
        for name in server.counted:  # One that left after its values came is in the sum.
            self.absent.pop(name, None)
        if count := rings.failures(server.totals):
            raise FedweaveValueError(
                f"The program failed at {count} of the sites, whose operators have the error. "
                "A value outside a secure sum's bounds does that."
            )
        totals = iter(rings.unpacked(server.totals))
        sums: list[Leaves] = [[next(totals) for _ in aggregation(step).sent] for step in cut.secure]
        self._fold(cut.secure, [sums], held)

    def _ask(self, requests: Requests, accept: Accept, limit: int) -> None:
        rules, ticket, enough = self._rules, f"{self.call}.{self.stage}", self._threshold
        out = rules.hub.exchange(ticket, requests, accept, enough, rules.deadline, limit)
        self.absent |= out
        if (count := len(requests) - len(out)) < enough:
            lead = f"{count} of {len(self.sites)} sites answered, and {enough} must."
            raise Failed(self.why(lead))
        self.stage += 1

    def _fold(self, steps: list[Step], members: Iterable[list[Leaves]], held: Held) -> None:
        """In the cohort's order, so the result does not depend on who answered first.

        Each of the `members` has its values for every step.
        """
        run, folds = self.program.executable.host.run, [*map(aggregation, steps)]
        carries: list[Any] = [
            [[]] if is_collection(step) else [held[var] for var in fold.zero]
            for step, fold in zip(steps, folds, strict=True)
        ]
        for member in members:
            jax.block_until_ready(carries)  # or XLA's queue would hold every member
            for k, (step, fold, own) in enumerate(zip(steps, folds, member, strict=True)):
                if is_collection(step):
                    carries[k][0].append(own)
                else:
                    captured = [held[var] for var in fold.captured]
                    carries[k] = run(fold.accumulate, [*carries[k], *own, *captured])
        for step, carry in zip(steps, carries, strict=True):
            held.update(zip(step.outputs, carry, strict=True))


def _input(var: Var, column: Any, name: str, position: int) -> Any:
    if isinstance(column, CohortColumn) and isinstance(column.cohort, SiteCohort):
        return column.cohort.request
    entry = column.entries[name] if isinstance(column, AtSites) else column[position]
    return entry if isinstance(entry, Kept) else Given(packed((var,), {var: entry}))
