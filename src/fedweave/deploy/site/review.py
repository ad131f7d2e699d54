"""A site's check of an offer's programs, against its policy and its data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import fedweave as fw
from fedweave.compiler.storage import files
from fedweave.data import ClientData
from fedweave.deploy.identity.roster import Roster
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.messages import Offer, Violation
from fedweave.deploy.protocol.programs import OfferedProgram, offered
from fedweave.deploy.site import plain_words
from fedweave.deploy.site.account import SiteAccount
from fedweave.deploy.site.costs import paid_for, privacy_lines
from fedweave.deploy.site.description import described, wrapped
from fedweave.deploy.site.folder import SiteFolder
from fedweave.deploy.site.plain_words import RequestKind
from fedweave.deploy.site.policy import Policy, budget_of, objections
from fedweave.deploy.site.proofs import Proof, proved, units_at_sites
from fedweave.deploy.site.recipes import require_units_apart
from fedweave.deploy.site.uses import OWN, ServedData, use_of_data, use_of_table
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.kernels.base import LocalFunction
from fedweave.names import listed, printable, quoted
from fedweave.tabular.recipe import TableRecipe
from fedweave.types import FunctionType


@dataclass(frozen=True, repr=False)
class Review:
    """Printed, it is what the operator approves. `request` is the hash of all that this covers."""

    manifest: Manifest
    programs: dict[str, OfferedProgram]
    data: dict[str, ClientData]
    proofs: dict[str, Proof]
    account: SiteAccount | None
    kind: RequestKind
    request: str
    needs_operator: bool  # even if a policy approves its kind
    withheld: tuple[str, ...]
    fault: Exception | None  # A refusal that the rows cause tells of them, so it needs approval.
    table: ClientData | None  # the columns that an experiment reads
    _lines: Callable[[], Iterable[str]]

    @property
    def hash(self) -> str:
        return self.manifest.hash

    @property
    def bypasses_budget(self) -> bool:
        covered = {*self.proofs, *self.manifest.local}
        return self.account is not None and not self.programs.keys() <= covered

    @property
    def text(self) -> str:
        return "\n".join(wrapped(self._lines()))

    def __repr__(self) -> str:
        return self.text


def reviewed(
    offer: Offer,
    site: str,
    roster: Roster,
    policy: Policy,
    host: Mapping[str, Any],
    data: Any,
    folder: SiteFolder,
) -> Review:
    """A `Violation` may be sent to the coordinator. Any other error is for the operator alone."""
    manifest, budget = offer.manifest, budget_of(policy)
    if budget is None and folder.has_ledgers:
        raise Violation(
            "The site's folder holds a privacy ledger, and the policy has no budget. "
            "Give the policy that has it, or nothing would be charged."
        )
    programs = {program.hash: program for program in _programs(offer, host)}
    doubts = [*_require_same_code(offer, programs.values())]
    table = None if isinstance(data, Mapping) else manifest.table
    verdicts = _verdicts(manifest, programs, policy.unit, table)
    proofs = {digest: each for digest, each in verdicts.items() if isinstance(each, Proof)}
    wanted = [name for name, source in manifest.sources.items() if site in source.sites]
    faults = [*objections(policy, manifest, [*programs.values()], site)]
    account = None
    if budget:
        costs = frozenset(proof.price.gaussians for proof in proofs.values()) - {()}
        account = SiteAccount(budget, folder, manifest, _names(wanted, data), costs)
        faults += _refusals(account, programs, verdicts, policy.unverified)
    if faults:
        raise Violation(" ".join(["The site's policy forbids it.", *faults]))

    is_derived = any(source.derived for source in manifest.sources.values())
    is_private = programs.keys() <= {*proofs, *manifest.local} and not is_derived
    if table:
        use = use_of_table(offer, wanted, data, site, policy, folder, programs, is_private)
    else:
        use = use_of_data(offer, wanted, data, site, policy, programs)
    if use.fault and not isinstance(data, ServedData) and not isinstance(use.fault, Violation):
        raise use.fault  # which stops a site that only joined
    kind: RequestKind = "standard" if use.proposal else "private" if is_private else "other"

    def lines() -> Iterator[str]:
        asker, is_one_step = roster.coordinator.name, use.request != manifest.hash
        yield from plain_words.heading(asker, manifest, use.proposal, kind)
        if fault := use.fault:
            why = fault.message if isinstance(fault, FedweaveError) else repr(fault)
            yield f"If you approve, the site will still refuse this step, and say so: {why}"
        yield from use.lines()
        yield from ("", *plain_words.recipients(asker, manifest, site))
        yield from privacy_lines(manifest, verdicts, account)
        yield from (*doubts, "", "In detail" + ", for the first step" * is_one_step)
        yield from described(manifest, programs.values(), use.data, policy, verdicts, account)

    about = kind, use.request, use.needs_operator, (*sorted(use.withheld),), use.fault, use.table
    return Review(manifest, programs, use.data, proofs, account, *about, lines)


def _verdicts(
    manifest: Manifest,
    programs: Mapping[str, OfferedProgram],
    unit: str | None,
    table: TableRecipe | None,
) -> dict[str, Proof | str]:
    """A proof, or why there is none. With no `unit`, only for programs that name one themselves."""
    verdicts = dict[str, Proof | str]()
    for digest, program in programs.items():
        claimed = unit or next(iter(units_at_sites(program)), None)
        if claimed and program.blueprint:
            verdicts[digest] = "It is a statistic, which adds no noise."
        elif claimed and digest not in manifest.local:
            try:
                proof = verdicts[digest] = proved(program, claimed)
                if any(source.derived for source in manifest.sources.values()):
                    raise FedweaveValueError("In a derived table, one unit can move others' rows.")
                if table and proof.rows:
                    require_units_apart(table, manifest.sources, claimed)
            except FedweaveError as error:  # whose `str` would quote a line of this site's files
                verdicts[digest] = error.message
    return verdicts


def _refusals(
    account: SiteAccount,
    programs: Mapping[str, OfferedProgram],
    verdicts: Mapping[str, Proof | str],
    unverified: bool,
) -> Iterator[str]:
    """A run that was approved may have spent it all, and come back only to hand out its model."""
    ledgers = account.ledgers(account.names)
    is_new = account.manifest.hash not in account.folder.log.memory.approvals
    for digest, verdict in verdicts.items():
        name = quoted(programs[digest].computation.__name__)
        if isinstance(verdict, str):
            if not unverified:
                yield f"{name} is not private, and unverified is false. {printable(verdict)}"
        elif is_new and (cost := verdict.price.gaussians):
            left = [ledger.calls_left(account.budget, cost) for ledger in ledgers]
            if left and not any(left):
                said = paid_for(account, ledgers[0], cost)
                yield f"The privacy budget cannot pay for {name}. {said}"


def _names(wanted: list[str], data: Any) -> dict[str, list[str]]:
    """The site's own names for each source's rows. Only its operator can give a second budget."""
    if not isinstance(data, Mapping):
        return {name: [data.name if isinstance(data, ServedData) else OWN] for name in wanted}
    return {
        name: [key for key, rows in data.items() if rows.fingerprint == data[name].fingerprint]
        for name in wanted
        if name in data
    }


def _programs(offer: Offer, host: Mapping[str, Any]) -> list[OfferedProgram]:
    supplied, absent = {**fw.analytics.HOST_KERNELS, **host}, list[LocalFunction]()

    def hosts(name: str, type_: FunctionType) -> LocalFunction:
        if name in supplied:
            return files.supplier(supplied)(name, type_)
        absent.append(files.absent_host(name, type_))  # which is fine if only the server runs it
        return absent[-1]

    try:
        programs = [offered(file, hosts) for file in offer.programs]
    except FedweaveError as error:
        raise Violation(f"A program cannot be loaded: {error.message.rstrip('.')}.") from None
    if [program.hash for program in programs] != offer.manifest.programs:
        raise Violation("The programs are not those that the manifest names.")
    run_here = {step.op for program in programs for step in program.steps_at_sites()}
    if lacking := [kernel.name for kernel in absent if kernel in run_here]:
        raise Violation(
            f"It needs the host kernel {listed(lacking)}, which this site was not given."
        )
    return programs


def _require_same_code(offer: Offer, programs: Iterable[OfferedProgram]) -> Iterator[str]:
    """Gives the review's lines about what may differ, where that is not sure."""
    own = {name: kernel for program in programs for name, kernel in program.hosts.items()}
    for name in sorted(own.keys() & offer.kernels.keys()):
        found, theirs = own[name].fingerprint(), offer.kernels[name]
        if changes := found.changes_from(theirs):
            raise Violation(
                f"This site's {quoted(name)} differs from the coordinator's, in "
                f"{', '.join(sorted(changes))}. Give it the same code."
            )
        if theirs.parts and found.software != theirs.software:
            yield f"CHECK {quoted(name)}: other versions of its libraries hide any difference."
        if doubts := found.doubts_about(theirs):
            yield f"CHECK {quoted(name)}: the coordinator's has other values of {listed(doubts)}."
