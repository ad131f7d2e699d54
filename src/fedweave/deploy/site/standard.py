"""Standard requests: whether a manifest is a step of a proposal, and its minimum counts.

A program is standard only if the site built it itself, from a blueprint. No claim makes it so.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.messages import WITHHELD, Violation
from fedweave.deploy.protocol.programs import OfferedProgram
from fedweave.deploy.protocol.proposals import AnalysisScope, Proposal
from fedweave.frames import minimums
from fedweave.frames.cells import Concealment
from fedweave.frames.fields import FollowUp, Spellings
from fedweave.frames.frame import Census, Derived, Frame
from fedweave.frames.minimums import Minimum


class Method(NamedTuple):
    """One of `fw.stats`: its queries, and in the operator's words what it is and what leaves."""

    queries: tuple[str, ...]
    what: str
    leaves: str
    is_timed: bool = False  # whether the coordinator learns the events' times


_FIT = "sums of products of the variables, at each step of the fit"
METHODS = {
    "describe": Method(
        ("CellCounts", "Deviations", "NextBytes"),
        "A table of descriptive statistics",
        "counts, means, variances, and the counts of values near each quartile",
    ),
    "crosstab": Method(("CellCounts",), "A cross table", "the count of each cell"),
    "t_test": Method(("Deviations",), "A t-test", "each group's count, mean and variance"),
    "glm": Method(("Products", "GlmSums"), "A regression", _FIT),
    "mixed": Method(("Products", "GlmSums", "ClientMeans"), "A mixed model", _FIT),
    "cox by site": Method(("Products", "OwnRiskSets"), "A Cox model, stratified by site", _FIT),
    "cox": Method(
        ("Products", "SharedRiskSets", "SharedHazards"),
        "A Cox model",
        "EACH EVENT'S TIME, and sums of the variables at each, which MAY BE ONE PATIENT'S VALUES",
        is_timed=True,
    ),
    "kaplan_meier": Method(
        ("AtRisk",),
        "Survival curves",
        "EACH EVENT'S TIME, with its group, which MAY BE OF ONE PATIENT",
        is_timed=True,
    ),
}
_ALWAYS = "RowCounts", "LabelSketch"
_CONSTANTS = "0", "True"


class Guarded(NamedTuple):
    """A derived table, the variables that it is without, and whether a time has few units."""

    rows: ClientData
    withheld: frozenset[str] = frozenset()
    has_small_times: bool = False


def scope_of(
    manifest: Manifest, proposal: Proposal | None, programs: Iterable[OfferedProgram]
) -> AnalysisScope | None:
    """The part of the proposal that the manifest is within, if there is one."""
    if proposal is None or manifest.proposal != proposal.hash:
        return None
    analyses = [each for each in proposal.scopes if isinstance(each, AnalysisScope)]
    if len(analyses) < len(proposal.scopes):  # A training run is proposed alone.
        return None
    return next((each for each in analyses if _is_step(manifest, each, [*programs])), None)


def guarded(
    table: Derived, rows: ClientData, minimum: Minimum | None, scope: AnalysisScope | None
) -> Guarded:
    """A description goes on without some variables. Any other statistic is withheld whole."""
    if minimum is None:
        return Guarded(table.apply(rows))
    withheld = frozenset[str]()
    if scope and scope.method == "describe":
        withheld = minimums.withheld_variables(scope.census, rows, minimum)
    concealment = Concealment(withheld, minimum.is_few)
    derived, cells = table.apply(rows, concealment), table.selection.cells(rows, concealment)
    for why in minimums.breaches(table, cells, derived, minimum):
        raise Violation(f"{WITHHELD}{why}.")
    return Guarded(derived, withheld, minimums.has_small_times(table, cells, derived, minimum))


def _is_step(manifest: Manifest, scope: AnalysisScope, programs: list[OfferedProgram]) -> bool:
    method, source = METHODS.get(scope.method), manifest.sources.get(scope.data)
    if not (method and source and source.derived and len(manifest.sources) == 1):
        return False
    if manifest.table or manifest.local:
        return False
    if any((b.epochs, b.steps, b.drop_last) != (1, None, False) for b in source.batchings):
        return False  # A sum over some of the batches may be over one row.
    for blueprint in (program.blueprint for program in programs):
        if blueprint is None or blueprint.batch_type != source.batch_type:
            return False
        if type(blueprint.query).__name__ not in (*_ALWAYS, *method.queries):
            return False
        if scope.secure and (blueprint.singly or not blueprint.secure):
            return False
    if isinstance(table := source.derived, Census):
        return table == scope.census
    allowed = {*scope.census.variables, *_CONSTANTS}
    times = {*scope.census.selection.needed[:1]} if method.is_timed else set()
    spans = [field for field in table.fields.values() if isinstance(field, FollowUp)]
    if method.is_timed and any(each.times is None for each in spans):
        return False  # Its sums would be by this site's own times, which are judged as unsent.
    is_within = table.expressions <= allowed and {*_times_in(table)} <= times
    return table.selection == scope.census.selection and is_within


def _times_in(table: Frame) -> Iterator[str]:
    """The durations whose values the coordinator learns. An analysis needs its own first."""
    for field in table.fields.values():
        if isinstance(field, Spellings) and field.is_of_times:
            yield field.expression
        elif isinstance(field, FollowUp) and field.times is not None:
            yield field.duration
