"""Fedweave's `fed_avg`, on the PyTorch modules that the peers get, compiled."""

import jax
import torch

import fedweave as fw
from benchmarks.peers.job import given
from benchmarks.peers.torch_models import losses, model_of
from benchmarks.rounds import dealt

job = given()
data, module = dealt(job.columns, job.sizes), model_of(job)
model = fw.learning.Model.from_torch(module, losses, data.batch_type, compile=True)
process = fw.learning.fed_avg(model, torch.optim.SGD(module.parameters(), job.rate))
state = process.initialize()
for cohort in job.cohorts:
    state, _ = jax.block_until_ready(process.next(state, data.select(cohort).batches(job.batch)))
    job.lap()
last, _ = [*module.named_parameters()][-1]
params, _ = model.split(process.get_params(state))
job.report(params[last])
