"""Fedweave's `fed_avg`, with its defaults, on JAX functions or, for `resnet`, a Flax module."""

import jax
import optax

import fedweave as fw
from benchmarks.peers.job import given
from benchmarks.rounds import dealt
from benchmarks.workloads import Char, loss

job = given()
data = dealt(job.columns, job.sizes)
if job.name == "resnet":
    from benchmarks.flax_resnet import from_flax

    model = from_flax(job.params(), data.batch_type)
else:
    losses = Char.loss if job.name == "char" else loss
    model = fw.learning.Model(job.params(), losses, data.batch_type)
process = fw.learning.fed_avg(model, optax.sgd(job.rate))
state = process.initialize()
for cohort in job.cohorts:
    state, _ = jax.block_until_ready(process.next(state, data.select(cohort).batches(job.batch)))
    job.lap()
params, _ = model.split(process.get_params(state))
job.report(params["head.bias"] if job.name == "resnet" else params[-1][-1])
