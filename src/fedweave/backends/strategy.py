"""How the compiled backend will run a phase's clients, worked out with no data."""

from typing import Any

import jax
import jax.numpy as jnp

from fedweave.backends.base import Backend
from fedweave.backends.shards.blocks import Unbatchable, side_by_side
from fedweave.backends.shards.work import ClientWork
from fedweave.backends.shards.xla_routines import Elements, Stage
from fedweave.errors import FedweaveError
from fedweave.kernels.base import Padded
from fedweave.kernels.jax.masking.padding import Unmaskable
from fedweave.types import TEXT, SequenceType

_ROWS = 8  # any capacity will do, since no rule of masking refuses one


def strategy(work: ClientWork, backend: Backend) -> str:
    """A few words on it, for `explain`."""
    if work.obstacle:
        return f"driven from the host, because of {work.obstacle}"
    phase, masked = work.phase, []

    def stand_in(type_: Any, own: jax.Array | None) -> Any:
        """A client's `own` number stands for all that differs between clients."""
        if isinstance(type_, SequenceType):
            live = jnp.int32(1) if own is None else own
            return Elements(0, live, lambda _: [stand_in(t, live) for t in type_.element.leaves])
        if type_.dtype == TEXT:  # which no step reads, or it would be an obstacle
            return None
        shape = [_ROWS if size is None else size for size in type_.shape]
        array = jnp.full(shape, 0 if own is None else own, type_.dtype)
        if own is None or None not in type_.shape:
            return array
        masked.append(type_)
        return Padded(array, own)

    def client(stage: Stage, own: jax.Array) -> Any:
        inputs = [stand_in(v.type, own if v.per_client else None) for v in phase.client.inputs]
        return stage.run(phase.client, inputs)

    def folded() -> None:
        sent = client(stage := Stage({}), jnp.int32(1))[: len(phase.sent)]
        carry, captured = (
            [stand_in(v.type, None) for v in vs] for vs in (phase.zero, phase.captured)
        )
        stage.run(phase.accumulate, [*carry, *sent, *captured])

    way, caveat = "one compiled loop", ""
    try:
        with jax.enable_x64(True):
            jax.eval_shape(folded)
            if backend.strategy == "vmap":
                jax.eval_shape(lambda: side_by_side(client, {}, jnp.ones(2, jnp.int32)))
                way = "blocks of clients under vmap"
    except Unbatchable as refusal:
        caveat = f", and not vmap, because of {refusal}"
    except (Unmaskable, FedweaveError) as refusal:
        reason = refusal.message if isinstance(refusal, FedweaveError) else refusal
        at = f", at {refusal.location}" if refusal.location else ""
        return f"driven from the host at exact shapes where sizes differ, because of {reason}{at}"
    return way + (", with short batches masked" if masked else "") + caveat
