"""MNIST, where a fifth of each cohort sends its update reversed and ten times as long."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

import fedweave as fw
from fedweave import aggregators
from fedweave.data import partitioners, samplers
from reproductions import mnist
from reproductions.findings import Finding

COHORT, HOSTILE, ROUNDS = 10, 2, 20


@dataclass(frozen=True)
class Hostile:
    """Stands outside the aggregator, so it changes what a client hands in."""

    inner: Any

    def initialize(self, value_type):
        return self.inner.initialize(value_type)

    def aggregate(self, state, value, weight):
        def forge(value, index):
            return jax.tree.map(lambda x: jnp.where(index < HOSTILE, -10 * x, x), value)

        forged = fw.federated_map(forge, (value, fw.federated_client_index()))
        return self.inner.aggregate(state, forged, weight)


def reproduce(folder):
    pooled, test = mnist.load(folder)
    data, model = partitioners.iid(pooled, 100), mnist.network(pooled.batch_type, 0)
    for name, aggregator, robust in [
        ("mean()", aggregators.mean(), False),
        ("median()", aggregators.median(), True),
        ("trimmed_mean(0.2)", aggregators.trimmed_mean(0.2), True),
        ("geometric_median()", aggregators.geometric_median(), True),
    ]:
        process = fw.learning.fed_avg(model, optax.sgd(0.1), None, "uniform", Hostile(aggregator))
        sampler, state = samplers.uniform(COHORT, 0), process.initialize()
        for number in range(ROUNDS):
            cohort = data.select(sampler(data.client_ids, number))
            state, _ = process.next(state, cohort.batches(10, shuffle=number))
        scores = fw.learning.evaluation(model)(process.get_params(state), test.batches(1000))
        accuracy = float(scores["accuracy"])
        expected, met = ("Over 0.9", accuracy > 0.9) if robust else ("Under 0.2", accuracy < 0.2)
        experiment = f"MNIST, a fifth hostile, `{name}`"
        yield Finding(experiment, "Accuracy", f"{accuracy:.3f}", expected, met)
