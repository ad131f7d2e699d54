"""Federated k-means."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

import fedweave as fw
from fedweave.aggregators import Aggregator, is_private
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_number
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.local import Local
from fedweave.learning.model import Model
from fedweave.learning.server import Server
from fedweave.learning.text_columns import without_text
from fedweave.types import values


def k_means(
    centroids: ArrayLike,
    batch_type: Any,
    points: Callable[[Any], Any] | None = None,
    server_optimizer: optax.GradientTransformation | None = None,
    aggregator: Aggregator | None = None,
    *,
    damping: float | None = None,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """Federated k-means clustering, with one iteration of Lloyd's algorithm in each round.

    For each centroid `c`, with `x` the points that are nearest to it, the update rule is

        client:  n = the number of its x,  r = sum(c - x)
        server:  c = ServerOpt(c, mean(r) / (mean(n) + damping))

    With the defaults, that moves each centroid to the mean of its points. One with no points stays
    where it is. The reported loss is the mean squared distance to the nearest centroid.

    Args:
        centroids: The initial centroids, one in each row.
        batch_type: The type of one batch, usually `data.batch_type`.
        points: `points(batch)` gives one row for each example. By default, the batch's only column.
        server_optimizer: The optax optimizer of the server. By default, SGD with learning rate 1.
        aggregator: Combines each client's `r` and `n`, as one value. By default,
            `fw.aggregators.mean()`.
        damping: Keeps a noisy count near zero from moving its centroid far. By default 0, and 1
            under DP.
        server_schedule: A JAX function of the round's number, from 0, that multiplies the server's
            learning rate.

    Returns:
        A process whose parameters are the centroids.

    References:
        Lloyd, "Least Squares Quantization in PCM", 1982.

    Examples:
        >>> x = np.array([[0.0], [2.0], [10.0], [12.0]])
        >>> data = fw.data.ClientData.from_arrays({"x": x}, clients=[0, 1, 0, 1])
        >>> process = fw.learning.k_means([[3.0], [8.0]], data.batch_type)
        >>> state, metrics = process.next(process.initialize(), data.batches(2))
        >>> process.get_params(state).tolist()
        [[1.0], [11.0]]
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
                f"k_means needs points of type float32[?,{first.shape[1]}], got "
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
        @fw.federated_computation
        def add(totals: fw.Value, batch: fw.Value) -> Any:
            return assign(centroids, totals, without_text(batch, model.batch_type))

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
