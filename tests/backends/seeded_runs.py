"""Seeded runs of a model of many tensors. Release 0.1.0 gave the weights in seeded_runs_v1.json."""

import numpy as np
import optax

import fedweave as fw
from fedweave import aggregators

RUNS = {
    "dp": aggregators.dp(0.5, 1.0, 3, metrics_clip=10.0),
    "dp_ftrl": aggregators.dp_ftrl(0.5, 1.0, 3),
    "secure": aggregators.dp(0.5, 1.0, 3, aggregators.secure(0.5)),
    "quantised": aggregators.quantised(4),
}


def weights_after(name):
    x = np.sin(np.arange(34.0)).reshape(17, 2)
    data = fw.data.ClientData.from_arrays({"x": x}, np.arange(17) % 3)
    params = {f"w{k}": np.full([(2,), (1, 2), ()][k % 3], k / 20) for k in range(18)}

    def loss(params, batch):
        return (sum((batch["x"] * w).sum(1) for w in params.values()) - 1) ** 2

    model = fw.learning.Model(params, loss, data.batch_type)
    process = fw.learning.fed_avg(model, optax.sgd(0.01), aggregator=RUNS[name])
    return fw.experiment.train(process, data, 2, batch_size=2, seed=7, progress=False).params
