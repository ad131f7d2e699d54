"""Flower's simulation on PyTorch: a node for each place in a cohort, a Ray actor for each core."""

import functools
import sys

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.peers.job import Job, given
from benchmarks.peers.torch_models import mean_loss, model_of

client_app, server_app = ClientApp(), ServerApp()


@functools.cache
def held(folder):
    """What an actor keeps between clients."""
    job = Job(folder, mmap_mode="r")
    return job, model_of(job)


@client_app.train()
def train(message, context):
    config = message.content["config"]
    job, module = held(config["folder"])
    client = job.cohorts[config["server-round"] - 1, context.node_config["partition-id"]]
    xs, ys = (torch.tensor(column).split(job.batch) for column in job.rows(client).values())
    module.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(module.parameters(), lr=job.rate)
    for x, y in zip(xs, ys, strict=True):
        optimizer.zero_grad()
        mean_loss(module, x, y).backward()
        optimizer.step()
    weight = MetricRecord({"num-examples": int(job.sizes[client])})
    reply = RecordDict({"arrays": ArrayRecord(module.state_dict()), "metrics": weight})
    return Message(reply, reply_to=message)


def simulate():
    job = given(mmap_mode="r")
    rounds, nodes = job.cohorts.shape

    @server_app.main()
    def serve(grid, _context):
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=nodes, min_available_nodes=nodes)
        result = strategy.start(
            grid,
            ArrayRecord(model_of(job).state_dict()),
            rounds,
            train_config=ConfigRecord({"folder": sys.argv[1]}),
            evaluate_fn=lambda number, _arrays: job.lap() if number else None,
        )
        job.report(result.arrays.to_numpy_ndarrays()[-1])

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"include_dashboard": False},
    }
    run_simulation(server_app, client_app, nodes, backend_config=backend)


if __name__ == "__main__":
    # Ray sends an imported module's functions by name, so that `held` lasts in each actor.
    from benchmarks.peers import on_flower

    on_flower.simulate()
