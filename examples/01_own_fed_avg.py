"""Federated averaging from the bare operators, on scikit-learn's handwritten digits."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import fedweave as fw

rng = np.random.default_rng(0)
pixels, labels = load_digits(return_X_y=True)
x, held_out = pixels / 16, rng.random(len(labels)) < 0.2
data = fw.data.ClientData.from_arrays(
    {"x": x[~held_out], "y": labels[~held_out]}, clients=rng.integers(20, size=sum(~held_out))
)
params = {"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)}


def loss(params, batch):
    logits = batch["x"] @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


# Local work is ordinary JAX. With no types given, it is traced for whatever it is called with.
@fw.jax_computation
def step(params, batch):
    grads = jax.grad(lambda p: loss(p, batch).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


@fw.federated_computation
def train(params, batches):
    return fw.sequence_reduce(batches, params, step)


@fw.federated_computation(
    fw.at_server(fw.infer_type(params)), fw.at_clients(fw.SequenceType(data.batch_type))
)
def one_round(params, cohort):
    return fw.federated_mean(fw.federated_map(train, (fw.federated_broadcast(params), cohort)))


print(one_round.type_signature)
for _ in range(200):
    ids = rng.choice(data.client_ids, 10, replace=False)
    params = one_round(params, data.select(ids).batches(10))

accuracy = np.mean((x[held_out] @ params["w"] + params["b"]).argmax(1) == labels[held_out])
print(f"Held-out accuracy: {accuracy:.1%}")
assert accuracy > 0.9
