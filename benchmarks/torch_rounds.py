"""A round of FedAvg on a PyTorch module, against the plain loop that one would write for it."""

import copy
from collections.abc import Iterator

import numpy as np
import optax
import torch
from torch import nn

import fedweave as fw
from benchmarks.measuring import Row
from benchmarks.peers.torch_models import image_model
from benchmarks.rounds import dealt, race
from benchmarks.workloads import CNN, LINEAR, MLP, RATE, Workload, fashion_mnist


def rounds() -> Iterator[Row]:
    yield from compare("linear", LINEAR, 1 / 1.3, passes=3)
    yield from compare("mlp", MLP, 1 / 1.3, passes=3)
    yield from compare("cnn", CNN, 1, passes=2)


def loss(module, batch):
    return nn.functional.cross_entropy(module(batch["x"]), batch["y"], reduction="none")


def plain_loop(module, columns, sizes, batch):
    """A first state and a round: one client after another, on all of PyTorch's threads."""
    params = [*module.parameters()]
    xs = torch.tensor(columns["x"][: sizes.sum()]).split(sizes.tolist())
    ys = torch.tensor(columns["y"][: sizes.sum()]).long().split(sizes.tolist())

    def advance(start, ids):
        mean = [torch.zeros_like(p) for p in start]
        for client in ids:
            with torch.no_grad():
                torch._foreach_copy_(params, start)
            optimizer = torch.optim.SGD(params, RATE)
            for x, y in zip(xs[client].split(batch), ys[client].split(batch), strict=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(x), y).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(mean, params, alpha=sizes[client] / sizes[ids].sum())
        return mean

    return [p.detach().clone() for p in params], advance


def compare(name: str, workload: Workload, limit: float, passes: int) -> Iterator[Row]:
    columns, module = fashion_mnist(), image_model(workload.params())
    sizes, cohorts = workload.draw()
    data = dealt(columns, sizes)
    model = fw.learning.Model.from_torch(module, loss, data.batch_type)
    optimizers = {
        "optax": optax.sgd(RATE),
        "torch.optim": torch.optim.SGD(module.parameters(), RATE),
    }
    processes = {what: fw.learning.fed_avg(model, each) for what, each in optimizers.items()}

    def contender(process):
        def advance(state, ids):
            return process.next(state, data.select(ids).batches(workload.batch))[0]

        return process.initialize(), advance

    contenders = {what: contender(process) for what, process in processes.items()}
    contenders["loop"] = plain_loop(copy.deepcopy(module), columns, sizes, workload.batch)
    seconds, ends = race(contenders, cohorts, passes)
    for what, process in processes.items():
        ratios = np.divide(seconds[what], seconds["loop"])
        medians = " against ".join(f"{np.median(seconds[k]):.3g} s" for k in (what, "loop"))
        detail = f"{medians}, {len(ratios)} pairs"
        yield Row(f"{name}, {what}: over the loop", np.median(ratios), round(limit, 3), "x", detail)
        bias = process.get_params(ends[what])[f"{len(module) - 1}.bias"]
        gap = abs(np.linalg.norm(bias) / float(ends["loop"][-1].norm()) - 1)
        yield Row(f"{name}, {what}: bias_norm off by", 100 * gap, 1, "%")
