"""DP-SGD on MNIST as one client, beside Opacus with the same module and settings."""

import numpy as np
import torch
from torch import nn

import fedweave as fw
from benchmarks.by_opacus import by_opacus
from benchmarks.peers.torch_models import losses
from reproductions.findings import Finding

SEEDS = range(5)
BATCH, RATE = 250, 0.5
TERMS = {"clip": 1.0, "noise_multiplier": 1.0, "steps": 300}


def reproduce(folder):
    train, test = (load(folder, split) for split in ("train", "test"))
    ours, theirs = (
        [accuracy(trained(network(seed), train, seed), test) for seed in SEEDS]
        for trained in (in_fedweave, in_opacus)
    )
    own, other = (f"{np.mean(each):.3f} ± {np.std(each, ddof=1):.3f}" for each in (ours, theirs))
    met = abs(np.mean(ours) - np.mean(theirs)) <= 0.01
    yield Finding("MNIST, DP-SGD at one client", "Accuracy", own, f"Opacus's {other}", met)


def in_fedweave(module, train, seed):
    data = fw.data.ClientData.from_arrays(train, clients=np.zeros(len(train["y"]), int))
    model = fw.learning.Model.from_torch(module, losses, data.batch_type, compile=True)
    local = fw.learning.dp_sgd(
        torch.optim.SGD(module.parameters(), RATE),
        sampling_rate=BATCH / len(train["y"]),
        expected_batch_size=BATCH,
        **TERMS,
    )
    process = fw.learning.fed_avg(model, local)
    with fw.using(seed=seed):
        state, _ = process.next(process.initialize(), data.batches(BATCH))
    return model.export(process.get_params(state))


def in_opacus(module, train, seed):
    torch.manual_seed(seed)
    first, advance = by_opacus(module, train, batch=BATCH, rate=RATE, **TERMS)
    module.load_state_dict(dict(zip(module.state_dict(), advance(first), strict=True)))
    return module


def network(seed):
    """Two convolutions and two dense layers, with 26,010 weights."""
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def load(folder, split):
    """Pixels are scaled by constants, which cost no privacy."""
    data = fw.data.load(folder, split=split, dtypes={"x": "uint8"})
    images = data.column("x").reshape(-1, 1, 28, 28) / np.float32(255)
    return {"x": (images - 0.13) / 0.31, "y": data.column("y")}


@torch.no_grad()
def accuracy(module, test):
    return np.mean(module(torch.tensor(test["x"])).argmax(1).numpy() == test["y"])
