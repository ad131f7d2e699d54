"""The built-in models, linear and MLP, and the settings under which they train."""

import itertools
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

import fedweave as fw
from fedweave.errors import FedweaveValueError
from fedweave.privacy.price import CLIENT, Unit
from fedweave.tabular.classifier import Classifier
from fedweave.tabular.features import Classes, Features, Number

_HIDDEN = (64,)
_MOST_PARAMETERS = 10**8
_MOST_CLIENTS = 1000  # in a round
_LINEAR_RATE = 0.5  # of DP-SGD, where the gradients' scale is known; hidden layers need less


class ModelConfig(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True
):
    """An experiment's `[model]`."""

    kind: Literal["linear", "mlp"] = "linear"
    hidden: tuple[Annotated[int, msgspec.Meta(ge=1)], ...] = ()
    task: Literal["classification", "regression"] | None = None


@dataclass(frozen=True)
class Defaults:
    """Optimizers are named as in optax. With no `clients_per_round`, everyone takes part."""

    rounds: int
    batch_size: int
    epochs: int
    steps: int | None
    client_optimizer: str
    client_rate: float
    server_optimizer: str
    server_rate: float
    clients_per_round: int | None


def hidden_widths(config: ModelConfig) -> tuple[int, ...]:
    if config.kind == "linear" and config.hidden:
        raise FedweaveValueError('A linear model has no hidden layers. Set kind = "mlp".')
    return (tuple(config.hidden) or _HIDDEN) if config.kind == "mlp" else ()


def layer_shapes(features: Features, hidden: tuple[int, ...]) -> list[tuple[int, int]]:
    last = len(features.target.labels) if isinstance(features.target, Classes) else 1
    return list(itertools.pairwise([features.width, *hidden, last]))


def initial_params(features: Features, hidden: tuple[int, ...], seed: int) -> Any:
    """He's initialisation, but the last layer is zero: an input that never trains has no say."""
    *inner, last = shapes = layer_shapes(features, hidden)
    if (size := sum(rows * columns for rows, columns in shapes)) > _MOST_PARAMETERS:
        raise FedweaveValueError(
            f"The model would have {size:,} parameters, and a built-in one has at most "
            f"{_MOST_PARAMETERS:,}. Make hidden smaller."
        )
    rng = np.random.default_rng(seed)
    fans = [_active_inputs(features), *hidden]
    drawn = [rng.normal(0, (2 / n) ** 0.5, shape) for n, shape in zip(fans, inner, strict=False)]
    weights = [w.astype(np.float32) for w in [*drawn, np.zeros(last)]]
    return {"layers": [{"w": w, "b": np.zeros(w.shape[1], np.float32)} for w in weights]}


def outputs(params: Any, batch: Any) -> jax.Array:
    """For each row, the logits of the classes, or one scaled number."""
    *inner, last = params["layers"]
    x = batch["x"]
    for layer in inner:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return jnp.asarray(x @ last["w"] + last["b"])


def build(features: Features, params: Any, batch_type: fw.Type) -> "fw.learning.Model":
    if isinstance(features.target, Classes):
        return Classifier(params, outputs, batch_type)
    return fw.learning.Model(params, _squared_error, batch_type, {"r2": _RSquared()}, outputs)


def defaults(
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


def for_dp_sgd(server_rate: float, clients_per_round: int | None = None) -> Defaults:
    """A client's step of DP-SGD is in proportion to its number of units, which is secret.

    So each round is one step, and the server uses Adam, which ignores the scale of a gradient.
    The clients' mean is then the noised gradient of all their rows, however many each has.
    """
    return Defaults(100, 32, 1, None, "sgd", 0.1, "adam", server_rate, clients_per_round)


def for_scaled_dp_sgd(defaults: Defaults, built_in: ModelConfig | None) -> Defaults:
    """With an expected batch size, a step's scale is known, so the server can take it as it is."""
    rate = _LINEAR_RATE if built_in and built_in.kind == "linear" else defaults.client_rate
    return replace(defaults, client_rate=rate, server_optimizer="sgd", server_rate=1.0)


def _active_inputs(features: Features) -> int:
    """About the squared norm of a row of `x`. A category sets only one of its inputs."""
    return sum(each.width if isinstance(each, Number) else 1 for each in features.inputs)


def _squared_error(params: Any, batch: Any) -> Any:
    return (outputs(params, batch)[:, 0] - batch["y"]) ** 2


class _RSquared:
    """R² of the pooled rows, which no mean of the clients' own gives. NaN if `y` is constant."""

    @staticmethod
    def measure(params: Any, batch: Any) -> Any:
        return _squared_error(params, batch), batch["y"]

    def tally(self, measured: Any) -> Any:
        errors, y = measured
        return jnp.stack([jnp.ones_like(y), y, y * y, errors], 1).sum(0)

    def report(self, total: Any) -> Any:
        count, sum_, squares, errors = total
        spread = squares - sum_**2 / count
        return jnp.where(spread > 1e-5 * squares, 1 - errors / spread, jnp.nan)
