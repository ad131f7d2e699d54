"""DP-SGD as one would write it with Opacus. It uses nothing of Fedweave's."""

import copy
import itertools
import warnings

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

# Opacus warns of its default source of noise, and PyTorch of Opacus's hook on a first layer.
warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")


def by_opacus(module, columns, *, batch, rate, clip, noise_multiplier, steps, mode="hooks"):
    """A first state, and a round of `steps` steps. The state is a list of the parameters.

    Each step samples a row with the chance `batch / rows`, which Opacus needs to be one over a
    whole number.
    """
    rows = TensorDataset(torch.tensor(columns["x"]), torch.tensor(columns["y"]).long())
    assert len(rows) % batch == 0
    module, criterion = copy.deepcopy(module), torch.nn.CrossEntropyLoss()
    weights = list(module.parameters())
    module, optimizer, *own, loader = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(weights, rate),
        criterion=criterion,
        data_loader=DataLoader(rows, batch),
        noise_multiplier=noise_multiplier,
        max_grad_norm=clip,
        grad_sample_mode=mode,
    )
    [criterion] = own or [criterion]  # Ghost clipping has its own.
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def advance(start, _=None):
        with torch.no_grad():
            torch._foreach_copy_(weights, start)
        for x, y in itertools.islice(batches, steps):
            optimizer.zero_grad()
            criterion(module(x), y).backward()
            optimizer.step()
        return [x.detach().clone() for x in weights]

    return [x.detach().clone() for x in weights], advance
