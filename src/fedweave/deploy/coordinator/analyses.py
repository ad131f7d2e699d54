"""Statistics at real sites. Each step of an analysis makes its own offer, within one proposal."""

import contextlib
import copy
import dataclasses
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from fedweave.clients import Clients, LeftOut, Request, with_retries
from fedweave.deploy.coordinator.references import SiteData
from fedweave.deploy.protocol.proposals import LONGEST_TITLE, AnalysisScope, Proposal
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.frames.frame import Census, Derived
from fedweave.names import listed, quoted


@dataclasses.dataclass
class _Asking:
    """One attempt at an analysis. Its first step settles its `scope`."""

    method: str
    title: str
    run: str = dataclasses.field(default_factory=lambda: f"statistics {secrets.token_hex(8)}")
    scope: AnalysisScope | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


class _Planned(Exception):
    """Ends an analysis that was begun only to learn its scope."""


class AnalysableSites(SiteData):
    """The sites' data, as `fw.stats` asks about it."""

    _asking: _Asking | None = None
    _proposal: Proposal | None = None
    _planned: list[AnalysisScope] | None = None
    _left_out: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        return [*self._left_out, *(self._asking.notes if self._asking else ())]

    def proposing(self, title: str, analyses: Iterable[Callable[[Clients], Any]]) -> Self:
        planner, whole = copy.copy(self), copy.copy(self)
        planner._planned = scopes = list[AnalysisScope]()
        for analysis in analyses:
            with contextlib.suppress(_Planned, FedweaveError):  # which its own run will show
                analysis(planner)
        whole._proposal = Proposal(title[:LONGEST_TITLE], (*scopes,)) if scopes else None
        return whole

    def asking(self, method: str, title: str) -> Self:
        new = copy.copy(self)
        new._asking = _Asking(method, title[:LONGEST_TITLE])
        return new

    def without(self, reasons: Mapping[str, str]) -> Self:
        new = self.select(name for name in self if name not in reasons)
        new._left_out += (*(f"{quoted(n)} is left out: {why}" for n, why in reasons.items()),)
        if not new.client_ids:
            raise FedweaveValueError("\n  ".join(["No site can take part.", *new._left_out]))
        return new

    def derive(self, table: Derived) -> "_DerivedAtSites":
        return _DerivedAtSites(self, table)


class _DerivedAtSites(SiteData):
    def __init__(self, whole: AnalysableSites, table: Derived) -> None:
        super().__init__(whole._coordinator, whole.name, table.batch_type, whole.client_ids)
        self._whole, self.derived = whole, table

    def request(
        self,
        requests: Iterable[Request],
        calls: int,
        local: Iterable[Request] = (),
        run: str | None = None,
    ) -> None:
        blueprints, cohorts = zip(*requests, strict=True)
        asking, coordinator = self._whole._asking or _Asking("", ""), self._coordinator
        if isinstance(self.derived, Census):
            about = self.name, asking.method, asking.title, self.derived
            asking.scope = AnalysisScope(*about, all(each.secure for each in blueprints))
        if (planned := self._whole._planned) is not None and asking.scope:
            planned.append(asking.scope)
            raise _Planned
        proposal = self._whole._proposal
        if not (proposal and asking.scope in proposal.scopes):
            proposal = Proposal("", (asking.scope,)) if asking.scope else None
        coordinator._offer(asking.run, blueprints, cohorts, with_retries(calls), proposal=proposal)
        if reasons := coordinator._await_approval(may_withhold=True):
            raise LeftOut(reasons)
        asking.notes += [
            f"{quoted(name)} withheld {listed(variables)}, which would show too few of its "
            "patients. All its rows count as missing there."
            for name, variables in coordinator._hub.withheld(self.client_ids).items()
        ]
