"""FedAvg as one would write it for a PyTorch module. It uses nothing of Fedweave's."""

import copy

import torch

from benchmarks.peers.torch_models import mean_loss


def plain_loop(module, columns, sizes, batch, rate):
    """A first state and a round: one client after another, on all of PyTorch's threads.

    The state is a list of the running statistics and then the parameters. All of it, and the
    data, stays on the module's device.
    """
    module = copy.deepcopy(module)
    weights = [x for x in (*module.buffers(), *module.parameters()) if x.is_floating_point()]

    def by_client(column):
        rows = torch.tensor(column[: sizes.sum()], device=weights[0].device)
        return (rows if rows.is_floating_point() else rows.long()).split(sizes.tolist())

    xs, ys = by_client(columns["x"]), by_client(columns["y"])

    def advance(start, ids):
        mean = [torch.zeros_like(x) for x in start]
        for client in ids:
            with torch.no_grad():
                torch._foreach_copy_(weights, start)
            optimizer = torch.optim.SGD(module.parameters(), rate)
            for x, y in zip(xs[client].split(batch), ys[client].split(batch), strict=True):
                optimizer.zero_grad()
                mean_loss(module, x, y).backward()
                optimizer.step()
            with torch.no_grad():
                torch._foreach_add_(mean, weights, alpha=sizes[client] / sizes[ids].sum())
        return mean

    return [x.detach().clone() for x in weights], advance
