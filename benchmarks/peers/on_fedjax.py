"""FedJAX's `federated_averaging`, on the same JAX functions that Fedweave gets."""

import fedjax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.job import given
from benchmarks.workloads import Char, loss

jax.tree_map = jax.tree.map  # FedJAX calls it by a name that JAX has dropped.
job = given()


def mean_loss(params, batch, _key):
    """FedJAX fills a short batch by starting again at the first row. Those rows weigh nothing."""
    fresh = batch["row"] == batch["row"][0] + jnp.arange(job.batch)
    return jnp.mean((Char.loss if job.is_text else loss)(params, batch), where=fresh)


def client(number):
    rows = job.rows(number) | {"row": np.arange(job.sizes[number], dtype=np.int32)}
    return b"%d" % number, fedjax.ClientDataset(rows), key


algorithm = fedjax.algorithms.fed_avg.federated_averaging(
    jax.jit(jax.grad(mean_loss)),
    client_optimizer=fedjax.optimizers.sgd(job.rate),
    server_optimizer=fedjax.optimizers.sgd(1.0),
    client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(job.batch, skip_shuffle=True),
)
state, key = algorithm.init(jax.device_put(job.params())), jax.random.PRNGKey(0)
for cohort in job.cohorts:
    state, _ = algorithm.apply(state, [client(number) for number in cohort])
    jax.block_until_ready(state.params)
    job.lap()
job.report(state.params[-1][-1])
