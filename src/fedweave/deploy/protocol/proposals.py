"""What a coordinator proposes to ask over several manifests, so that one approval covers them all.

A site enforces each scope. Only the titles are taken on the coordinator's word.
"""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from fedweave.deploy.protocol.manifest import Count, Record
from fedweave.frames.frame import Census
from fedweave.tabular.models.config import ModelConfig
from fedweave.tabular.recipe import TableRecipe

MOST_SCOPES, LONGEST_TITLE = 200, 500

Title = Annotated[str, msgspec.Meta(max_length=LONGEST_TITLE)]


class AnalysisScope(Record, frozen=True, tag="analysis", tag_field="kind"):
    """One call of `fw.stats`. Its `census` names the rows and the variables that it may read."""

    data: str
    method: Title
    title: Title
    census: Census
    secure: bool


class TrainingDescription(Record, frozen=True, omit_defaults=True):
    """Those of an experiment's tables that decide its programs. None of them says where data is."""

    model: ModelConfig = ModelConfig()
    rounds: Count | None = None
    training: dict[Literal["batch_size", "epochs", "steps"], Count] = msgspec.field(
        default_factory=dict
    )
    algorithm: dict[str, Any] | None = None
    aggregator: dict[str, Any] | None = None
    privacy: dict[str, Any] | None = None
    sampler: dict[str, Any] | None = None


class SurveyFindings(Record, frozen=True):
    """What a survey decides beside the features: a default rate, and all the sites' rows."""

    client_rate: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rows: Count | None = None


class TrainingScope(Record, frozen=True, tag="training", tag_field="kind"):
    """One run of a built-in model. `table` has no features yet, and `fitted` is not approved."""

    run: str
    data: str
    table: TableRecipe
    description: TrainingDescription
    has_survey: bool
    fitted: SurveyFindings = SurveyFindings()


Scope = AnalysisScope | TrainingScope


class Proposal(Record, frozen=True):
    title: Title  # why it is asked
    scopes: Annotated[tuple[Scope, ...], msgspec.Meta(min_length=1, max_length=MOST_SCOPES)]

    @property
    def hash(self) -> str:
        """It is the same before a survey and after it."""
        scopes = tuple(
            replace(each, fitted=SurveyFindings()) if isinstance(each, TrainingScope) else each
            for each in self.scopes
        )
        return hashlib.sha256(msgspec.json.encode(replace(self, scopes=scopes))).hexdigest()
