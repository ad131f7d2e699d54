"""Fedweave's `fed_avg`, with its defaults."""

import jax
import optax

import fedweave as fw
from benchmarks.peers.job import given
from benchmarks.rounds import dealt
from benchmarks.workloads import Char, loss

job = given()
data = dealt(job.columns, job.sizes)
model = fw.learning.Model(job.params(), Char.loss if job.is_text else loss, data.batch_type)
process = fw.learning.fed_avg(model, optax.sgd(job.rate))
state = process.initialize()
for cohort in job.cohorts:
    state, _ = jax.block_until_ready(process.next(state, data.select(cohort).batches(job.batch)))
    job.lap()
job.report(process.get_params(state)[-1][-1])
