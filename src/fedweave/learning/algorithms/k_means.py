"""k-means, with one of Lloyd's iterations in each round.

Lloyd, "Least Squares Quantization in PCM", 1982.

    client:  for each centroid c,  n = how many of its points are nearest to c,  r = sum(c - x)
    server:  c = ServerOpt(c, mean(r) / (mean(n) + damping))

With the defaults, that moves each centroid to the mean of its points.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from fedweave.aggregators import Aggregator, is_private
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_number
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.local import Local
from fedweave.learning.model import Model
from fedweave.learning.server import Server
from fedweave.types import values


def k_means(
    centroids: Any,
    batch_type: Any,
    points: Callable[[Any], Any] | None = None,
    server_optimizer: optax.GradientTransformation | None = None,
    aggregator: Aggregator | None = None,
    *,
    damping: float | None = None,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """Federated k-means, with one of Lloyd's iterations in each round.

    The parameters are the `centroids`, a row for each. One with no points stays where it is.

    `points(batch)` gives a row for each example, and is by default the batch's only column. The
    loss is the squared distance to the nearest centroid. `damping` is 0, or under DP 1, which keeps
    a noisy count near zero from flinging its centroid away.
    """
    first = values.to_tensor(centroids, fw.TensorType("float32", (None, None)), "centroids")
    if not (first.size and np.isfinite(first).all()):
        raise FedweaveValueError("centroids must be finite, with at least one row and one column.")
    damping = float(is_private(aggregator)) if damping is None else damping
    damping = require_number("damping", damping, "[0, inf)")

    def nearest(centroids: jax.Array, batch: Any) -> tuple[jax.Array, jax.Array]:
        """Each point's centroid, and the gap to it."""
        x = batch if points is None else points(batch)
        columns = jax.tree.leaves(x)
        if [jnp.shape(column)[1:] for column in columns] != [first.shape[1:]]:
            raise FedweaveTypeError(
                f"k_means needs points of type float32[?,{first.shape[1]}], found "
                f"{fw.infer_type(x)}. Choose them from the batch with points=."
            )
        # Differences, since |x|^2 - 2xc + |c|^2 cancels to nothing for data far from the origin.
        index = jnp.square(centroids - columns[0][:, None]).sum(-1).argmin(-1)
        return index, (centroids[index] - columns[0]).astype(jnp.float32)

    model = Model(first, lambda c, batch: jnp.square(nearest(c, batch)[1]).sum(-1), batch_type)
    no_points = np.zeros(len(first), np.float32)
    server = Server(
        model, server_optimizer, "uniform", aggregator, server_schedule, extra=lambda _: no_points
    )

    @fw.jax_computation
    def assign(centroids: jax.Array, totals: Any, batch: Any) -> Any:
        index, gaps = nearest(centroids, batch)
        members = jax.nn.one_hot(index, len(first), dtype=jnp.float32)
        found = members.T @ gaps, members.sum(0), model.tally(centroids, batch)
        return jax.tree.map(jnp.add, totals, found)

    def at_client(centroids: fw.Value, batches: fw.Value) -> fw.Value:
        add = fw.federated_computation(lambda totals, batch: assign(centroids, totals, batch))
        zero = np.zeros_like(first), no_points, model.empty_tally()
        return fw.sequence_reduce(batches, zero, add)

    def mean_gaps(gaps: jax.Array, counts: jax.Array) -> jax.Array:
        divisor = jnp.maximum(counts, 0)[:, None] + damping
        return jnp.where(divisor > 0, gaps / divisor, 0)

    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        start = server.broadcast(state)
        gaps, counts, tally = fw.federated_map(at_client, (start.params, cohort))
        local = Local(start.params, start.state, gaps, tally)
        pooled = server.aggregate(state, local, extra=counts)
        delta = fw.federated_map(mean_gaps, (pooled.delta, pooled.extra))
        return server.update(state, pooled._replace(delta=delta)), pooled.metrics

    return server.process(next_round)
