"""The linear model and the MLP, which any algorithm of `fw.learning` trains."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.clients import Clients
from fedweave.data import Schema
from fedweave.errors import FedweaveValueError
from fedweave.privacy.price import CLIENT, Unit
from fedweave.tabular.features import Classes, Features, Number
from fedweave.tabular.inputs import Known, reach
from fedweave.tabular.metadata import metadata_of
from fedweave.tabular.models.config import Defaults, for_dp_sgd
from fedweave.tabular.models.objectives import Outputs, model_of
from fedweave.tabular.survey import Survey
from fedweave.types import Array

HIDDEN = (64,)

_MOST_PARAMETERS = 10**8
_MOST_CLIENTS = 1000  # in a round


@dataclass(frozen=True)
class Network:
    """An `Architecture` of dense layers. With no `hidden` ones, it is the linear model."""

    hidden: tuple[int, ...]
    is_binned: ClassVar[bool] = False

    def encoding(self, features: Features, columns: list[Known], survey: Survey | None) -> Features:
        return features

    def initial_params(self, features: Features, seed: int) -> Any:
        """He's initialisation, with a last layer of zeros: an untrained input has no say."""
        *inner, last = shapes = self._shapes(features)
        if (size := sum(rows * columns for rows, columns in shapes)) > _MOST_PARAMETERS:
            raise FedweaveValueError(
                f"The model would have {size:,} parameters, and a built-in one has at most "
                f"{_MOST_PARAMETERS:,}. Make hidden smaller."
            )
        rng, fans = np.random.default_rng(seed), [_active_inputs(features), *self.hidden]
        drawn = [rng.normal(0, (2 / n) ** 0.5, each) for n, each in zip(fans, inner, strict=False)]
        weights = [w.astype(np.float32) for w in [*drawn, np.zeros(last)]]
        return {"layers": [{"w": w, "b": np.zeros(w.shape[1], np.float32)} for w in weights]}

    def outputs(self, features: Features) -> Outputs:
        return outputs

    def model(self, features: Features, params: Any, batch_type: Any) -> "fw.learning.Model":
        return model_of(features.target, params, outputs, batch_type)

    def defaults(
        self, features: Features, columns: list[Known], train: Clients, unit: Unit | None
    ) -> Defaults:
        return _defaults(features, self.hidden, reach(features.inputs, columns), len(train), unit)

    def algorithm(self, features: Features, columns: list[Known], train: Clients) -> None:
        return None

    def metadata(self, schema: Schema, features: Features) -> dict[str, str]:
        return metadata_of(schema, features, self.hidden)

    def params_in(self, features: Features, tensors: Mapping[str, Array]) -> Any:
        shapes = self._shapes(features)
        expected: dict[str, Any] = {f"layers.{k}.w": shape for k, shape in enumerate(shapes)}
        expected |= {f"layers.{k}.b": shape[1:] for k, shape in enumerate(shapes)}
        if expected != {name: tensor.shape for name, tensor in tensors.items()}:
            return None
        return {
            "layers": [{p: tensors[f"layers.{k}.{p}"] for p in "wb"} for k in range(len(shapes))]
        }

    def _shapes(self, features: Features) -> list[tuple[int, int]]:
        last = len(features.target.labels) if isinstance(features.target, Classes) else 1
        return list(itertools.pairwise([features.width, *self.hidden, last]))


def outputs(params: Any, batch: Any) -> jax.Array:
    *inner, last = params["layers"]
    x = batch["x"]
    for layer in inner:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return jnp.asarray(x @ last["w"] + last["b"])


def _defaults(
    features: Features, hidden: tuple[int, ...], reach: float, clients: int, unit: Unit | None
) -> Defaults:
    """`reach` bounds the squared norm of a row of `x`, and `unit` is that of any DP.

    Under a squared error, SGD diverges at a learning rate above one over that, if only at the one
    client whose rows are all outliers. So the clients take small steps, and the server uses Adam,
    which moves a rare label's weight as fast as any other. Under DP it would do so for noise too.
    """
    usual = _active_inputs(features)
    if isinstance(features.target, Classes):  # Cross-entropy's gradient is bounded.
        learning_rate = 8 / (usual + sum(hidden))
    else:
        learning_rate = 1 / ((reach + 1) * (1 + max(hidden, default=0) / usual))
    learning_rate = float(f"{np.clip(learning_rate, 1e-5, 0.05):.1g}")
    # Adam moves each of a unit's weights by its learning rate, so a wide unit needs a lower one.
    server_learning_rate = min(0.01 if hidden else 0.05, 4 / max([usual, *hidden]))
    server = "adam", float(f"{server_learning_rate:.1g}")
    cohort = _MOST_CLIENTS if clients > _MOST_CLIENTS else None
    if unit not in (None, CLIENT):
        return for_dp_sgd(min(server[1], 0.03), cohort)
    server = ("sgd", 1.0) if unit else server
    return Defaults(100, 32, 1, None, "sgd", learning_rate, *server, cohort)


def _active_inputs(features: Features) -> int:
    """About the squared norm of a row of `x`. A category sets only one of its inputs."""
    return sum(each.width if isinstance(each, Number) else 1 for each in features.inputs)
