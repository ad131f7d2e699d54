"""A program as both ends cut it: for each phase, what goes down and what comes back.

Each end loads the same file and derives the plan itself, so a value on the wire needs no name:
its position says what it is. What follows from the program's constants never travels, so the
coordinator cannot change a clip or a bound that the operator approved.
"""

import functools
import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from fedweave.backends.shards.work import Held
from fedweave.backends.walk import executable_of
from fedweave.compiler.explanation import Item, explain
from fedweave.compiler.storage import files
from fedweave.compiler.storage.reader import Hosts
from fedweave.compiler.transfers import varying_of
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.messages import Rows, Values, Work
from fedweave.deploy.protocol.rings import Rings
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.kernels.base import Traceable
from fedweave.kernels.host import HostFunction
from fedweave.language.computation import Computation
from fedweave.passes.routines import Map, Reduce, Step, Var, Vars, needed, routine, unique
from fedweave.passes.split import Phase, aggregation, is_secure_sum
from fedweave.privacy.flow import unit_secrets, units_of
from fedweave.privacy.price import CLIENT
from fedweave.types import SequenceType, TensorType, leaf_paths

if TYPE_CHECKING:
    from fedweave.stats.pooling.blueprints import Blueprint

FAILED = "A kernel failed. The site's operator has the error."
BLUEPRINT = b"fedweave blueprint\n"  # and then its JSON

_MOST_BLUEPRINT_BYTES = 1 << 17


@dataclass(frozen=True)
class Cut:
    """One phase, as it travels."""

    down: Vars  # what is broadcast
    constants: Vars  # the rest of what a site reads that is not its own
    plain: list[Step]
    secure: list[Step]
    clear: Vars  # what a site sends for the `plain` aggregations
    masked: Vars  # and for the `secure` ones
    failures: int  # the slots of a secure sum that count them

    def rings(self, held: Held, sites: int) -> Rings:
        return Rings([*map(aggregation, self.secure)], held, sites, self.failures)


class OfferedProgram:
    """`file` is a saved computation, or else a `blueprint` from which this party builds one."""

    def __init__(self, file: bytes, hosts: Hosts) -> None:
        self.blueprint = _blueprint_in(file) if file.startswith(BLUEPRINT) else None
        if self.blueprint:
            program, self.hash = self.blueprint.computation, hashlib.sha256(file).hexdigest()
            self.custom_calls = set[str]()
        else:
            loaded = files.opened(io.BytesIO(file), hosts)
            if not isinstance(loaded.program, Computation):
                raise FedweaveValueError("it holds a process, and not one computation")
            program, self.hash, self.custom_calls = (
                loaded.program,
                loaded.hash,
                {*loaded.custom_calls},
            )
        self.computation, self.explanation = program, explain(program)
        self.executable = executable_of(program._expression)
        self.graph = graph = self.executable.plan.graph
        varying = varying_of(graph)
        self.cuts = [_cut(phase, varying) for phase in self.executable.plan.phases]
        constants = unique(var for cut in self.cuts for var in cut.constants)
        self._constants = routine(needed(graph.steps, constants), constants)
        self.inputs = tuple(var for var in graph.parameters if var.per_client)
        self.common = tuple(var for var in graph.parameters if not var.per_client)
        self.kept = unique(v for v in graph.results if v.per_client and v not in self.inputs)
        self._units = units_of(program._expression)
        self.site_units = [unit for unit in self._units if unit != CLIENT]  # noised at the sites
        self.secrets = unit_secrets(graph)  # the draws that no seed decides at a site
        drawn = (var for _, var in self.executable.draws if var.per_client)
        self.takes_seed = any(var not in self.secrets for var in drawn)

    @cached_property
    def is_noisy(self) -> bool:
        """Whether it adds noise for privacy that a seed would decide."""
        draws = {*self.graph.draws} - self.secrets
        return CLIENT in self._units or any(_is_noise(step, draws) for step in self.graph.steps)

    @cached_property
    def constants(self) -> Held:
        """What a site works out for itself, once for all calls."""
        held: Held = {**self.graph.constants}
        self.executable.advance(self._constants, held)
        return held

    def steps_at_sites(self) -> list[Step]:
        routines = [self._constants, *(phase.client for phase in self.executable.plan.phases)]
        return [step for each in routines for step in each.all_steps()]

    @property
    def hosts(self) -> dict[str, HostFunction]:
        """The Python that a site must have its own copy of, by name."""
        kernels = (step.op for step in self.steps_at_sites())
        return {each.name: each for each in kernels if isinstance(each, HostFunction)}

    @property
    def columns_read(self) -> list[str]:
        """Of the site's rows. A loop's body may leave some alone, and anything else reads all."""
        names = list[str]()
        for var in (var for var in self.inputs if isinstance(var.type, SequenceType)):
            paths = [path.lstrip(".") for path in leaf_paths(var.type.children[0])]
            for step in (step for step in self.graph.steps if var in step.inputs):
                names += paths if var in step.inputs[1:] else _read_by(step, paths)
        return [*dict.fromkeys(names)]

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


def offered(file: bytes, hosts: Hosts) -> OfferedProgram:
    """A blueprint's program is kept, with all that was compiled for it."""
    kept = _kept(file) if file.startswith(BLUEPRINT) else None
    if kept and kept.blueprint and kept.computation is not kept.blueprint.computation:
        _kept.cache_clear()  # It has been built again since.
        return _kept(file)
    return kept or OfferedProgram(file, hosts)


@functools.lru_cache(maxsize=32)
def _kept(file: bytes) -> OfferedProgram:
    return OfferedProgram(file, files.absent_host)


def _blueprint_in(file: bytes) -> "Blueprint":
    from fedweave.stats.pooling.blueprints import Blueprint  # with pandas and formulaic

    if len(file) > _MOST_BLUEPRINT_BYTES:
        raise FedweaveValueError(f"a blueprint has at most {_MOST_BLUEPRINT_BYTES:,} bytes")
    try:
        blueprint = Blueprint.of(file.removeprefix(BLUEPRINT))
        blueprint.computation  # noqa: B018  Its sizes may not fit its type.
    except FedweaveError as error:
        raise FedweaveValueError(f"its blueprint is refused: {error.message[:300]}") from None
    except Exception as error:
        raise FedweaveValueError(
            f"this release cannot build it from its blueprint ({str(error)[:200]}). "
            "If the coordinator's is later, upgrade this site"
        ) from None
    return blueprint


def _read_by(step: Step, paths: list[str]) -> list[str]:
    """Of the columns of its first input, which is a sequence."""
    if not isinstance(step.op, Reduce | Map):
        return paths
    body, start = step.op.body, len(step.outputs) if isinstance(step.op, Reduce) else 0
    used = {*body.outputs, *(var for inner in body.steps for var in inner.inputs)}
    return [path for path, var in zip(paths, body.inputs[start:], strict=False) if var in used]


def _is_noise(step: Step, draws: set[Var]) -> bool:
    """Whether it makes each of its numbers from 64 random bits of its own, as secret noise must.

    Other randomness, such as dropout, expands one short key.
    """
    bits = sum(bytes_of([var]) or 0 for var in step.inputs if var in draws)
    types = [var.type for var in step.outputs]
    is_wide = all(isinstance(each, TensorType) and each.dtype == "float64" for each in types)
    return is_wide and 0 < bits == bytes_of(step.outputs)


def _cut(phase: Phase, varying: set[Var]) -> Cut:
    secure = [step for step in phase.aggregations if is_secure_sum(step)]
    plain = [step for step in phase.aggregations if not is_secure_sum(step)]
    bounds = (var for step in secure for var in aggregation(step).parameters)
    read = unique([*phase.broadcast, *_sent(phase.aggregations), *bounds])
    down = tuple(var for var in read if var in varying and not var.per_client)
    constants = tuple(var for var in read if var not in varying and not var.per_client)
    kernels = (step.op for step in phase.client.all_steps() if isinstance(step.op, Traceable))
    failures = 1 + len({check.message for kernel in kernels for check in kernel.checks})
    return Cut(down, constants, plain, secure, _sent(plain), _sent(secure), failures)


def _sent(aggregations: Iterable[Step]) -> Vars:
    return tuple(var for step in aggregations for var in aggregation(step).sent)


def packed(variables: Vars, held: Held) -> Values:
    return messages.packed([var.type for var in variables], [held[var] for var in variables])


def unpacked(variables: Vars, values: Values) -> Held:
    leaves = messages.unpacked([var.type for var in variables], values)
    return dict(zip(variables, leaves, strict=True))


def bytes_of(variables: Iterable[Var]) -> int | None:
    """None if it depends on the data."""
    sizes = [Item("", var.type).bytes for var in variables]
    return None if None in sizes else sum(filter(None, sizes))
