"""The top of a review: who asks and why, what is computed on what, and what leaves for whom."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from fedweave.compiler.explanation import SECURE
from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.programs import OfferedProgram
from fedweave.deploy.protocol.proposals import AnalysisScope, Proposal
from fedweave.deploy.site.standard import METHODS
from fedweave.errors import FedweaveError
from fedweave.frames.minimums import Minimum
from fedweave.frames.syntax import shown
from fedweave.names import listed, quoted

RequestKind = Literal["standard", "private", "other"]

_KINDS = {
    "standard": "a standard one. This site builds its programs itself, so it knows what they do.",
    "private": "a private one. This site has verified that all it sends has its own noise.",
    "other": "NEITHER STANDARD NOR PRIVATE. The coordinator wrote it, and it may reveal any row.",
}


def heading(asker: str, manifest: Manifest, proposal: Proposal | None, kind: str) -> Iterator[str]:
    yield f"Who asks: the coordinator {quoted(asker)}."
    why = proposal.title if proposal else manifest.run
    yield f"Why, in its own words: {why!r}." if why else "Why: it does not say."
    yield f"The request is {_KINDS[kind]}"


def proposed(
    proposal: Proposal, data: Mapping[str, ClientData], minimum: Minimum | None
) -> Iterator[str]:
    yield from ("", "What is computed. One approval covers all of it.")
    for number, scope in enumerate(proposal.scopes, 1):
        assert isinstance(scope, AnalysisScope)
        first, *rest = _analysis(scope, data.get(scope.data))
        yield from (f"  {number}. {first}", *(f"     {line}" for line in rest))
    if minimum:
        yield f"A subset or a cell of {minimum} is withheld, unless it says otherwise above."
    else:
        yield "This site has no minimum count, so a label or a sum may be of one row."


def unproposed(
    manifest: Manifest, programs: Iterable[OfferedProgram], data: Mapping[str, ClientData]
) -> Iterator[str]:
    called = [program for program in programs if program.hash not in manifest.local]
    count = f"{len(called)} program{'s' * (len(called) != 1)}"
    yield from ("", f"What is computed: {count}, each at most {manifest.rounds:,} times.")
    columns = manifest.table.columns if manifest.table else _columns_read(called)
    rows = max((int(each.sizes.sum()) for each in data.values()), default=0)
    if not any(source.derived for source in manifest.sources.values()):
        yield f"  On the columns {listed(columns, 100) or 'that it is sent'}, in {rows:,} rows."
    uploads = (u for program in called for p in program.explanation.phases for u in p.uploads)
    is_secure = all(upload.protection == SECURE for upload in uploads)
    yield f"  What leaves: the numbers that are listed below, {visibility(is_secure)}."


def recipients(asker: str, manifest: Manifest, site: str) -> Iterator[str]:
    others = [name for name in manifest.sites if name != site]
    yield f"Who receives it: {quoted(asker)}."
    if others:
        yield f"  It may pass results and labels on to the other sites: {listed(others)}."


def _analysis(scope: AnalysisScope, rows: ClientData | None) -> Iterator[str]:
    if not (method := METHODS.get(scope.method)):
        yield f"{quoted(scope.method)}, which this site does not know, and will not run."
        return
    selection = scope.census.selection
    variables = [shown(each) for each in scope.census.variables if each != selection.where]
    yield f"{method.what}, of {listed(variables, len(variables))}."
    yield f"It is described as: {scope.title}"
    read = selection.read
    yield f"Columns: {listed(read, len(read))}, of the data {quoted(scope.data)}."
    where = f", where {selection.where}" if selection.where else ""
    try:
        if rows is None:
            raise KeyError
        used = selection.masks(selection.cells(rows))[1]
        yield f"Rows: {used.sum():,} of this site's {len(used):,}{where}."
    except (FedweaveError, KeyError):
        yield f"Rows: those of the data{where}."
    yield f"What leaves: each category's labels; {method.leaves}; {visibility(scope.secure)}."


def visibility(is_secure: bool) -> str:
    if is_secure:
        return "in secure sums, so that only totals over the sites are seen"
    return "with this site's own share visible"


def _columns_read(programs: Iterable[OfferedProgram]) -> list[str]:
    return [*dict.fromkeys(name for program in programs for name in program.columns_read)]
