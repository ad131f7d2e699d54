"""How the compiled backend will run a phase's clients, worked out with no data."""

from typing import Any

import jax
import jax.numpy as jnp

from fedweave.backends.shards import ClientWork
from fedweave.backends.staging import Elements, Stage
from fedweave.errors import FedweaveError
from fedweave.kernels.base import Padded
from fedweave.kernels.padding import Unmaskable
from fedweave.types import SequenceType, Type

_ROWS = 8  # any capacity will do, since no rule of masking looks at it


def strategy(work: ClientWork) -> str:
    """A few words on it, for `explain`."""
    if work.obstacle:
        return f"driven from the host, because of {work.obstacle}"
    masked = []

    def stand_in(type_: Any, live: jax.Array | None) -> Any:
        if isinstance(type_, SequenceType):
            return Elements(0, 1, lambda _: element(type_.element))
        array = jnp.zeros([_ROWS if size is None else size for size in type_.shape], type_.dtype)
        if live is None or None not in type_.shape:
            return array
        masked.append(type_)
        return Padded(array, live)

    def element(type_: Type) -> list[Any]:
        live = jnp.int32(1)
        return [stand_in(leaf, live) for leaf in type_.leaves]

    def client() -> None:
        phase, stage, live = work.phase, Stage({}), jnp.int32(1)
        inputs = [stand_in(v.type, live if v.per_client else None) for v in phase.client.inputs]
        sent = stage.run(phase.client, inputs)[: len(phase.sent)]
        carry, captured = (
            [stand_in(v.type, None) for v in vs] for vs in (phase.zero, phase.captured)
        )
        stage.run(phase.accumulate, [*carry, *sent, *captured])

    try:
        with jax.enable_x64(True):
            jax.eval_shape(client)
    except (Unmaskable, FedweaveError) as refusal:
        reason = getattr(refusal, "message", refusal)
        return f"driven from the host at exact shapes where sizes differ, because of {reason}"
    return "one compiled loop" + (", with short batches masked" if masked else "")
