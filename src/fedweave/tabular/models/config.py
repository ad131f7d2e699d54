"""Which built-in model an experiment asks for, and the settings under which a model trains."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

MOST_DEPTH = 12

_LINEAR_RATE = 0.5  # of DP-SGD, where the gradients' scale is known; hidden layers need less


class ModelConfig(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True
):
    """An experiment's `[model]`. The fields after `task` are for trees, which have defaults."""

    kind: Literal["linear", "mlp", "trees"] = "linear"
    hidden: tuple[Annotated[int, msgspec.Meta(ge=1)], ...] = ()
    task: Literal["classification", "regression"] | None = None
    depth: Annotated[int, msgspec.Meta(ge=1, le=MOST_DEPTH)] | None = None
    learning_rate: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_leaf_rows: Annotated[int, msgspec.Meta(ge=1, le=2**31)] | None = None
    l2: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None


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
