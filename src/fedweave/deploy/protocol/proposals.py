"""What a coordinator proposes to ask over several manifests, so that one approval covers them all.

A site enforces each scope. Only the titles are taken on the coordinator's word.
"""

import hashlib
from typing import Annotated

import msgspec

from fedweave.deploy.protocol.manifest import Record
from fedweave.frames.frame import Census

MOST_SCOPES, LONGEST_TITLE = 200, 500

Title = Annotated[str, msgspec.Meta(max_length=LONGEST_TITLE)]


class AnalysisScope(Record, frozen=True, tag="analysis", tag_field="kind"):
    """One call of `fw.stats`. Its `census` names the rows and the variables that it may read."""

    data: str
    method: Title
    title: Title
    census: Census
    secure: bool


Scope = AnalysisScope


class Proposal(Record, frozen=True):
    title: Title  # why it is asked
    scopes: Annotated[tuple[Scope, ...], msgspec.Meta(min_length=1, max_length=MOST_SCOPES)]

    @property
    def hash(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()
