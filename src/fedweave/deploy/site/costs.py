"""What a manifest's programs cost in privacy, in words for the operator."""

import math
from collections.abc import Iterator, Mapping

from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.site.account import SiteAccount
from fedweave.deploy.site.ledger import Cost, SiteLedger
from fedweave.deploy.site.proofs import EACH_ROW, Proof
from fedweave.names import quoted
from fedweave.privacy.accounting import composed

_USUAL_DELTA = 1e-5  # for a site with no budget


def privacy_lines(
    manifest: Manifest, verdicts: Mapping[str, Proof | str], account: SiteAccount | None
) -> Iterator[str]:
    proofs = [verdicts.get(each) for each in manifest.programs if each not in manifest.local]
    if all(isinstance(each, Proof) for each in proofs):
        cost = tuple(g for each in proofs if isinstance(each, Proof) for g in each.price.gaussians)
        delta = account.budget.delta if account else _USUAL_DELTA
        epsilon = _up(composed(cost, manifest.rounds, delta)) if cost else 0
        yield f"Cost in privacy: at most epsilon {epsilon}, at delta {delta:g}."
    else:
        yield "Cost in privacy: it has no bound, since not all that leaves has this site's noise."
    yield from _budget_lines(account) if account else ()


def _budget_lines(account: SiteAccount) -> Iterator[str]:
    budget = account.budget
    unit = "row" if budget.unit == EACH_ROW else quoted(budget.unit)
    yield f"Privacy budget: epsilon {budget.epsilon:g} at delta {budget.delta:g}, for each {unit}."
    yield "  It covers private requests only. Whatever else this site answers is outside it."
    for ledger in account.ledgers(account.names):
        percent = math.ceil(100 * ledger.share_spent(budget))
        yield f"  Data {quoted(ledger.data)}: {percent}% is spent, and {100 - percent}% is left."
        if ledger.is_reserved(budget):
            yield (
                f"    ALL of it goes to {ledger.reserved:,} calls at the first run's cost, which "
                "fit in no other way. It pays for nothing else, even if that run stops early."
            )


def cost_lines(
    verdict: Proof | str, manifest: Manifest, account: SiteAccount | None
) -> Iterator[str]:
    """`verdict` is a program's proof, or why it has none."""
    if isinstance(verdict, str):
        lead = "NOT PRIVATE, and OUTSIDE THE BUDGET" if account else "NOT PRIVATE"
        yield f"  {lead}: it may reveal any row. It does not verify: {' '.join(verdict.split())}"
        return
    if not (cost := verdict.price.gaussians):
        yield "  Verified here: nothing that leaves depends on this site's rows."
        return
    delta = account.budget.delta if account else _USUAL_DELTA
    one, whole = (_up(composed(cost, calls, delta)) for calls in (1, manifest.rounds))
    yield f"  Private for {verdict.price.unit}, verified here, with this site's own noise."
    yield (
        f"    At delta {delta:g}, one call costs epsilon {one}, "
        f"and all {manifest.rounds:,} that are allowed cost epsilon {whole}."
    )
    if account is None:
        yield "    This site has no budget, so nothing adds that to the cost of other runs."
        return
    for ledger in account.ledgers(account.names):
        yield f"    {paid_for(account, ledger, cost)}"


def paid_for(account: SiteAccount, ledger: SiteLedger, cost: Cost) -> str:
    left, planned = ledger.calls_left(account.budget, cost), account.manifest.planned
    said = f"What is left for {quoted(ledger.data)} pays for {left:,} call{'s' * (left != 1)}."
    if (
        left >= planned or account.manifest.hash in account.folder.log.memory.approvals
    ):  # and partly run
        return said
    needed = _up(account.epsilon_needed(ledger, cost))
    return f"{said} The {planned:,} planned would need a budget of epsilon {needed}."


def _up(epsilon: float) -> str:
    """Rounded up, since a printed guarantee must be true."""
    return f"{math.ceil(epsilon * 1000) / 1000 if epsilon < math.inf else epsilon}"
