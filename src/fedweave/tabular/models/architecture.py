"""What a kind of built-in model must do, and the kind that a config or a stored model names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import msgspec

import fedweave as fw
from fedweave.clients import Clients
from fedweave.data import Schema
from fedweave.errors import FedweaveValueError
from fedweave.privacy.price import Unit
from fedweave.tabular.features import Features
from fedweave.tabular.inputs import Known
from fedweave.tabular.metadata import Stored
from fedweave.tabular.models.config import Defaults, ModelConfig
from fedweave.tabular.models.network import HIDDEN, Network
from fedweave.tabular.models.objectives import Outputs
from fedweave.tabular.survey import Survey
from fedweave.tabular.trees.model import Trees
from fedweave.types import Array

Algorithm = Callable[..., "fw.learning.LearningProcess"]

_OF_TREES = "depth", "learning_rate", "min_leaf_rows", "l2"


class Architecture(Protocol):
    """A kind of built-in model, with its settings. The last of the `columns` is the target."""

    #: Whether `encoding` asks the survey for the edges of bins.
    is_binned: ClassVar[bool]

    def encoding(self, features: Features, columns: list[Known], survey: Survey | None) -> Features:
        """What the model reads, in place of standardised numbers and one-hot labels."""

    def initial_params(self, features: Features, seed: int) -> Any: ...

    def outputs(self, features: Features) -> Outputs: ...

    def model(self, features: Features, params: Any, batch_type: Any) -> "fw.learning.Model": ...

    def defaults(
        self, features: Features, columns: list[Known], train: Clients, unit: Unit | None
    ) -> Defaults:
        """`unit` is that of any DP."""

    def algorithm(
        self, features: Features, columns: list[Known], train: Clients
    ) -> Algorithm | None:
        """`(model, aggregator) -> process`, unless those of `fw.learning` can train the model."""

    def metadata(self, schema: Schema, features: Features) -> dict[str, str]:
        """What `architecture_in` needs, to store with the weights."""

    def params_in(self, features: Features, tensors: Mapping[str, Array]) -> Any:
        """From a file. If it holds another model's, None. If they are damaged, it raises."""


def architecture_of(config: ModelConfig) -> Architecture:
    given = {key: x for key in _OF_TREES if (x := getattr(config, key)) is not None}
    if config.kind != "mlp" and config.hidden:
        what = "Trees have" if config.kind == "trees" else "A linear model has"
        raise FedweaveValueError(f'{what} no hidden layers. Set kind = "mlp".')
    if config.kind == "trees":
        return Trees(**given)
    if key := next(iter(given), None):
        other = ", or set algorithm.client_optimizer.learning_rate" * (key == "learning_rate")
        raise FedweaveValueError(f'model.{key} is for trees. Set kind = "trees"{other}.')
    return Network((tuple(config.hidden) or HIDDEN) if config.kind == "mlp" else ())


def architecture_in(stored: Stored) -> Architecture:
    return Trees(stored.depth) if stored.depth else Network(stored.hidden)


def settled(config: ModelConfig) -> ModelConfig:
    """With the defaults of trees written out, so that a run's `config.toml` is complete."""
    if not isinstance(architecture := architecture_of(config), Trees):
        return config
    return msgspec.structs.replace(config, **dataclasses.asdict(architecture))
