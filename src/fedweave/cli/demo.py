"""`fedweave demo`: FedAvg on real handwritten digits."""

from typing import Annotated

import typer

from fedweave.cli import options
from fedweave.cli.runs import simulate
from fedweave.cli.terminal import say

EXPERIMENT = {
    "rounds": 100,
    "data": {"function": "fedweave.cli.digits:images"},
    "partition": {"function": "fedweave.cli.digits:uneven", "clients": 30},
    "model": {"function": "fedweave.cli.digits:network", "inputs": "columns"},
    "training": {"batch_size": 10, "evaluate_every": 1},
    "algorithm": {
        "client_optimizer": {"name": "sgd", "learning_rate": 0.1},
        "server_optimizer": {"name": "sgd", "learning_rate": 1.0, "momentum": 0.8},
    },
    "sampler": {"name": "uniform", "size": 10},
}


def demo(
    out: options.Out = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="Seeds the split, the model and the sampling.")
    ] = 0,
) -> None:
    """Train on handwritten digits with federated averaging."""
    say("Learning to read handwritten digits, with federated averaging.")
    simulate(EXPERIMENT, [("seed", seed)], out, False, "demo")
