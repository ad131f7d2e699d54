"""The mean and spread of readings that never leave their sensors, in two exchanges."""

import jax.numpy as jnp
import numpy as np

import fedweave as fw


def average(terms):
    """The mean of all the clients' arrays together. Each client sends a sum and a count."""
    parts = fw.federated_map(lambda x: (x.sum(), x.shape[0]), terms)
    return fw.federated_map(lambda total, count: total / count, fw.federated_sum(parts))


@fw.federated_computation("{float32[?]}@CLIENTS")
def describe(readings):
    mean = average(readings)
    # This broadcast depends on a sum, so it opens a second phase.
    squares = fw.federated_map(lambda x, m: (x - m) ** 2, (readings, fw.federated_broadcast(mean)))
    return {"mean": mean, "std": fw.federated_map(lambda x: jnp.sqrt(x), average(squares))}


sensors = [[68.0, 71.5], [70.2], [69.0, 72.4, 66.1]]
found = describe(sensors)
print(describe.type_signature)
print(f"mean {found['mean']:.2f}, standard deviation {found['std']:.2f}")
assert np.isclose(found["std"], np.concatenate(sensors).std())
