"""A site's privacy budget at work: which ledgers a call is charged to, and whether they can pay.

Nothing here reads a row, so no refusal depends on the data.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.messages import Violation
from fedweave.deploy.site.folder import SiteFolder
from fedweave.deploy.site.ledger import Cost, SiteBudget, SiteLedger
from fedweave.errors import FedweaveValueError
from fedweave.names import quoted
from fedweave.privacy.accounting import composed


@dataclass(frozen=True)
class SiteAccount:
    """`names` has, for each of the manifest's sources, the site's own names for those rows.

    `costs` are those of the manifest's private programs.
    """

    budget: SiteBudget
    folder: SiteFolder
    manifest: Manifest
    names: Mapping[str, list[str]]
    costs: frozenset[Cost]

    def ledgers(self, sources: Iterable[str]) -> list[SiteLedger]:
        names = {name for source in sources for name in self.names[source]}
        return [*map(self._ledger, sorted(names))]

    def charge(self, sources: Iterable[str], cost: Cost) -> list[str]:
        """Returns the names of the ledgers, once the charge is on the disk in each."""
        ledgers = self.ledgers(sources)
        if not all(ledger.calls_left(self.budget, cost) for ledger in ledgers):
            raise Violation("The site's privacy budget is spent: it cannot pay for this call.")
        for ledger in ledgers:
            self.folder.record(ledger.charged(cost))
        return [ledger.data for ledger in ledgers]

    def epsilon_needed(self, ledger: SiteLedger, cost: Cost) -> float:
        """Of a budget that would pay for the manifest's planned calls of one program."""
        if ledger.calls or len(self.costs) != 1:
            return ledger.epsilon_for(self.budget, cost, self.manifest.planned)
        return composed(cost, self.manifest.planned, self.budget.delta)

    def _ledger(self, name: str) -> SiteLedger:
        budget, manifest = self.budget, self.manifest
        ledger = self.folder.ledger(name) or SiteLedger(name, budget.unit, budget.best_order)
        if ledger.unit != budget.unit:
            raise FedweaveValueError(
                f"The budget of the data {quoted(name)} has been spent with the unit "
                f"{quoted(ledger.unit)}, which gives no bound for {quoted(budget.unit)}. "
                "Restore the policy's unit."
            )
        if len(self.costs) != 1:  # A reservation for one cost would shut the others out.
            return ledger
        [cost] = self.costs
        return ledger.opened_for(budget, cost, manifest.planned, manifest.rounds)
