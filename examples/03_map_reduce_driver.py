"""FedAvg from the parts of its MapReduce form alone, as any other system could drive it."""

import functools

import numpy as np
import optax

import fedweave as fw


def run_round(form, state, clients, group_size=3):
    """Each step is one unplaced call, and could run on a machine of its own."""
    broadcast = form.prepare(state)
    partials = []
    for start in range(0, len(clients), group_size):
        partial = form.zero()
        for data in clients[start : start + group_size]:
            plain, _secure = form.work(data, broadcast)
            partial = form.accumulate(partial, plain)
        partials.append(partial)
    total = functools.reduce(form.merge, partials, form.zero())
    return form.update(state, (form.report(total), ()))  # () as there is no secure sum


def loss(weights, batch):
    return (batch["x"] @ weights - batch["y"]) ** 2


rng = np.random.default_rng(0)
x, truth = rng.normal(size=(400, 3)), [2.0, -1.0, 0.5]
data = fw.data.ClientData.from_arrays({"x": x, "y": x @ truth}, clients=rng.integers(8, size=400))
model = fw.learning.Model(np.zeros(3, np.float32), loss, data.batch_type)
process = fw.learning.fed_avg(model, optax.sgd(0.1))

form = fw.compiler.to_map_reduce_form(process)
state = form.initialize()
for number in range(1, 9):
    state, metrics = run_round(form, state, list(data.batches(10)))
    print(f"Round {number}: loss {metrics['loss']:.5f}")
np.testing.assert_allclose(process.get_params(state), truth, atol=0.01)
