"""What a study found: for each analysis, its result or why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The outcome of one analysis.

    Attributes:
        number: Its position in the study, from 1.
        name: The name of its function in `fw.stats`.
        title: Its title in the file, or else one that says what was computed.
        arguments: The keywords that the file gives it.
        secure: Whether its sums were secure.
        result: What the function gave, or None if it failed.
        error: Why it failed, or None.
        warnings: What a reader of the result must know.
        why_no_sites: Why a regression lacks each site's own estimates. Otherwise None.
    """

    number: int
    name: str
    title: str
    arguments: Mapping[str, Any]
    secure: bool
    result: Any
    error: str | None
    warnings: Sequence[str]
    why_no_sites: str | None


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The outcome of a study.

    Attributes:
        title: The study's title, or else its file's name.
        nsites: The number of sites.
        warnings: Those about the data as a whole, such as a code that seems to mean missing.
        analyses: A `Finding` for each analysis, in the file's order.
    """

    title: str
    nsites: int
    warnings: Sequence[str]
    analyses: Sequence[Finding]

    @property
    def failures(self) -> list[Finding]:
        """The analyses that have no result."""
        return [each for each in self.analyses if each.error is not None]
