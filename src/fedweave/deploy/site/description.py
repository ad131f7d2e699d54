"""The end of a review: a manifest in detail, with the type of all that leaves, and its hashes."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedweave.analytics.heavy_hitters import encode
from fedweave.compiler.explanation import COLLECTED, PLAIN, SECURE, ExplainedPhase, Item
from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.programs import Cut, OfferedProgram
from fedweave.deploy.site.account import SiteAccount
from fedweave.deploy.site.costs import cost_lines
from fedweave.deploy.site.policy import USUAL_CALLS, Policy
from fedweave.deploy.site.proofs import Proof
from fedweave.frames.fields import FollowUp, Spellings
from fedweave.frames.frame import Census, Derived
from fedweave.kernels.host import HostFunction
from fedweave.names import listed, printable, quoted
from fedweave.passes.routines import needed, routine
from fedweave.tabular.recipe import LABELS, NUMBERS, TableRecipe
from fedweave.types import SequenceType, TensorType

_LEAVES = {
    COLLECTED: "COLLECTED, so the coordinator receives this site's own",
    PLAIN: "in the clear, so the coordinator sees this site's own",
    SECURE: "in a secure sum, so the coordinator learns only the sites' total",
}
_OWN_SLOT = "That can give it a slot of its own, or zero the others, so its values can leave."
_WIDTH = 100


def described(
    manifest: Manifest,
    programs: Iterable[OfferedProgram],
    data: Mapping[str, ClientData],
    policy: Policy,
    verdicts: Mapping[str, Proof | str],
    account: SiteAccount | None,
) -> Iterator[str]:
    yield from _terms(manifest, data)
    for program in programs:
        yield from ("", f"Program {quoted(program.computation.__name__)}, {program.hash[:16]}")
        if program.hash in verdicts:
            yield from cost_lines(verdicts[program.hash], manifest, account)
        yield from _program(program, program.hash in manifest.local, policy.seeds)


def wrapped(lines: Iterable[str]) -> Iterator[str]:
    """A long line goes on at an indent of its own, so no name can pass for a line."""
    for line in map(printable, lines):
        parts = textwrap.wrap(line, _WIDTH, subsequent_indent=" " * 8, break_on_hyphens=False)
        yield from parts or [""]


def _terms(manifest: Manifest, data: Mapping[str, ClientData]) -> Iterator[str]:
    sites = manifest.sites
    yield f"Manifest {manifest.hash}"
    yield f"Run {quoted(manifest.run)}, at {listed(sites)}."
    yield f"Limit on calls of each program: {manifest.rounds:,}."
    if manifest.table:
        yield from _columns(manifest.table)
    for name, rows in data.items():
        source = manifest.sources[name]
        how = " or ".join(map(str, source.batchings))
        among = f", at {listed(source.sites)}" * (sorted(source.sites) != sites)
        if source.derived:
            yield f"Data {quoted(name)}{among}, for a statistic."
            yield from _derivation(source.derived, rows)
            continue
        what = f" of {source.batch_type}" * (manifest.table is None)
        yield f"Data {quoted(name)}{among}: {rows.sizes.sum():,} rows{what} here, for {how}."
        if manifest.table and name == NUMBERS:
            yield "  The survey learns each column's count, mean, variance, least and greatest."
            if manifest.table.binned:
                yield "  It also counts the numbers in ranges so narrow that they show the values."
        elif manifest.table and name.startswith(LABELS):
            yield "  The survey may learn every value of that column here, with its count."


def _derivation(table: Derived, rows: ClientData) -> Iterator[str]:
    read = table.selection.read
    yield f"  Columns read, and no others: {listed(read, len(read))}."
    if table.selection.where:
        yield f"  Only rows where {table.selection.where}"
    if isinstance(table, Census):
        yield "  It counts the rows that are usable, those with missing values, and invalid ones."
        return
    yield f"  {rows.sizes.sum():,} rows here are used."
    for field in table.fields.values():
        if isinstance(field, Spellings):
            yield f"  The coordinator learns each value of {field.expression}, with its count."
        elif isinstance(field, FollowUp) and field.times is not None:
            yield "  Sums are by the time of an event, so one may be of a single row."


def _columns(table: TableRecipe) -> Iterator[str]:
    roles = {table.target: " (the target)", table.group: " (the group)"}
    roles[table.unit] = " (the unit of privacy)"
    names = ", ".join(quoted(name) + roles.get(name, "") for name in table.columns)
    yield f"Columns read, and no others: {names}."
    if table.test:
        yield f"{table.test:.0%} of the rows are held out, for testing."


def _program(program: OfferedProgram, is_local: bool, seeds: bool) -> Iterator[str]:
    explanation = program.explanation
    if unusual := sorted(program.custom_calls - {*USUAL_CALLS}):
        yield f"  Custom calls: {listed(unusual, len(unusual))}"
    if is_local:
        yield "  Runs only here, to score the final model. Nothing leaves."
        return
    if program.takes_seed and seeds and not program.is_noisy:
        yield (
            "  Draws random bits here, which the coordinator's seed decides if it sends one. It "
            "can then subtract any noise made from them. The policy's seeds = false refuses that."
        )
    elif program.takes_seed:
        yield "  Draws random bits here, from this site's own entropy. A seed is refused."
    for number, phase in enumerate(explanation.phases, 1):
        if len(explanation.phases) > 1:
            yield f"  Phase {number}"
        yield from _phase(phase)
        yield from _caveats(program, program.cuts[number - 1])
    if explanation.kept:
        yield f"  Stays here: {_count(explanation.kept)}"


def _phase(phase: ExplainedPhase) -> Iterator[str]:
    if hosts := [name.removesuffix(" (host)") for name in phase.clients if name.endswith("(host)")]:
        yield f"  Runs this site's own copy of {', '.join(hosts)}"
    for protection, words in _LEAVES.items():
        if items := [i for u in phase.uploads if u.protection == protection for i in u.items]:
            yield f"  Leaves {words}: {_count(items)}"
            yield f"    {', '.join(map(_item, items))}"


def _caveats(program: OfferedProgram, cut: Cut) -> Iterator[str]:
    """The ways in which a secure sum's total can show what one site put in."""
    steps = needed(program.graph.steps, cut.masked)
    read = {*cut.masked, *(var for step in steps for var in step.inputs)}
    if program.graph.client_index in read:
        yield f"    BUT it reads this site's position among the sites. {_OWN_SLOT}"
    if any(var in read and not isinstance(var.type, SequenceType) for var in program.inputs):
        yield f"    BUT it reads a value that the coordinator may set for each site. {_OWN_SLOT}"
    kernels = (step.op for step in routine(steps, cut.masked).all_steps())
    if any(isinstance(op, HostFunction) and op.original is encode for op in kernels):
        yield (
            "    BUT the total is a sketch, from which the coordinator reads every string that any "
            "site has, with its count, even if only one row has it."
        )


def _item(item: Item) -> str:
    name = item.path.removeprefix("value").removeprefix(".value.").removeprefix(".")
    return f"{name}={item.type}" if any(map(str.isalpha, name)) else str(item.type)


def _count(items: Sequence[Item]) -> str:
    shapes = [i.type.shape for i in items if i.bytes is not None and isinstance(i.type, TensorType)]
    if len(shapes) < len(items):
        return "values of any size"
    count = sum(math.prod(size or 0 for size in shape) for shape in shapes)
    return f"{count:,} number{'s' * (count != 1)}"
