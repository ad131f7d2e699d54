"""FedJAX's `federated_averaging`, on the JAX functions that Fedweave gets, but for `resnet`."""

import fedjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.peers.job import given
from benchmarks.workloads import Char, loss

jax.tree_map = jax.tree.map  # FedJAX calls it by a name that JAX has dropped.
job = given()


def resnet_loss(params, batch, fresh):
    """FedJAX's FedAvg has no state, so batch normalisation keeps no running statistics."""

    def convolved(x, w, stride=1):
        padding, layout = [(len(w) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (stride,) * 2, padding, dimension_numbers=layout)

    def normalised(x, scale, offset):
        where = fresh[:, None, None, None]
        return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5, where=where) * scale + offset

    (w, b), *blocks, (head, bias) = params
    x = convolved(jnp.moveaxis(batch["x"], 1, -1), w) + b
    for (first, second, *shortcut), norms in blocks:
        inner = jax.nn.relu(normalised(convolved(x, first, 2 if shortcut else 1), *norms[0]))
        passed = convolved(x, *shortcut, 2) if shortcut else x
        x = jax.nn.relu(normalised(convolved(inner, second), *norms[1]) + passed)
    scores = x.mean((1, 2)) @ head + bias
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"])


def with_norms(filters):
    ones = np.ones(filters[0].shape[-1], np.float32)
    return filters, [(ones, 0 * ones)] * 2


def mean_loss(params, batch, _key):
    """FedJAX fills a short batch by starting again at the first row. Those rows weigh nothing."""
    fresh = batch["row"] == batch["row"][0] + jnp.arange(job.batch)
    if job.name == "resnet":
        return jnp.mean(resnet_loss(params, batch, fresh), where=fresh)
    return jnp.mean((Char.loss if job.name == "char" else loss)(params, batch), where=fresh)


def client(number):
    rows = job.rows(number) | {"row": np.arange(job.sizes[number], dtype=np.int32)}
    return b"%d" % number, fedjax.ClientDataset(rows), key


algorithm = fedjax.algorithms.fed_avg.federated_averaging(
    jax.jit(jax.grad(mean_loss)),
    client_optimizer=fedjax.optimizers.sgd(job.rate),
    server_optimizer=fedjax.optimizers.sgd(1.0),
    client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(job.batch, skip_shuffle=True),
)
params = job.params()
if job.name == "resnet":
    params[1:-1] = map(with_norms, params[1:-1])
state, key = algorithm.init(jax.device_put(params)), jax.random.PRNGKey(0)
for cohort in job.cohorts:
    state, _ = algorithm.apply(state, [client(number) for number in cohort])
    jax.block_until_ready(state.params)
    job.lap()
job.report(state.params[-1][-1])
