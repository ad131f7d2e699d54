"""A resumed run notices a change inside a host kernel, and only a change that matters."""

import argparse
import functools
import json
import random
import subprocess
import sys

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.optim import SGD

import fedweave as fw
from fedweave.experiment.storage.manifests import _host_kernels
from fedweave.kernels.fingerprints import settings_of
from fedweave.learning import Model, fed_avg, fed_prox, local_training
from tests.learning.frameworks.test_torch import loss
from tests.learning.problem import DATA

PAIR = DATA.select([*"23"])


def build(rate=0.1, optimizer=None, schedule=None, strength=0.5, **changes):
    options = {"middle": nn.Dropout(0.1), "smoothing": 0.0, "classes": [1.0, 1, 1], "scale": 1.0}
    given = argparse.Namespace(**options | {"aside": lambda losses: losses} | changes)
    torch.seed()  # Initial weights need not be the same.
    module = nn.Sequential(nn.Linear(4, 4), given.middle, nn.Linear(4, 3))
    nn.init.constant_(module[0].bias, given.scale).requires_grad_(False)
    weight = torch.tensor(given.classes)

    def weighted(module, batch):
        losses = nn.functional.cross_entropy(
            module(batch["x"]), batch["y"], weight, label_smoothing=given.smoothing
        )
        return given.aside(losses) * random.uniform(1, 2)

    model = Model.from_torch(module, weighted, DATA.batch_type)
    optimizer = optimizer or SGD(module.parameters(), rate)
    return fed_prox(model, optimizer, proximal_strength=strength, client_schedule=schedule)


def fingerprint(process):
    [found] = _host_kernels(process.next).values()
    return found


def train(process, out, rounds):
    return fw.experiment.train(process, PAIR, rounds, out=out, resume=rounds > 1, progress=False)


@pytest.mark.slow
def test_a_changed_learning_rate_is_refused_unless_the_folder_is_older(tmp_path):
    train(build(), tmp_path, 1)
    with pytest.raises(fw.FedweaveError, match="differs in the clients' optimizer"):
        train(build(rate=5), tmp_path, 2)
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert len(train(same := build(), tmp_path, 2).history) == 2
    del manifest["kernels"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    assert len(train(same, tmp_path, 3).history) == 3


def logged(losses):
    print(losses.item(), losses * 2)
    return losses


STEP, LOSS = "the clients' optimizer, schedule or algorithm", "the operations of the model's loss"


@pytest.mark.parametrize(
    ("first", "second", "parts"),
    [
        ({}, {"aside": logged}, []),
        ({}, {"aside": lambda losses: losses * np.random.default_rng().random()}, []),
        ({}, {"optimizer": lambda params: SGD(params, 0.1, 0.9)}, [STEP]),
        ({}, {"strength": 0.4}, [STEP]),
        ({"schedule": lambda n: 0.9**n}, {"schedule": lambda n: 0.8**n}, [STEP]),
        ({"optimizer": optax.adam(0.1)}, {"optimizer": optax.adam(0.2)}, [STEP]),
        ({}, {"smoothing": 0.1}, [LOSS]),
        ({}, {"classes": [1.0, 2, 0]}, [LOSS]),
        ({}, {"middle": nn.Dropout(0.2)}, ["the module's layers", LOSS]),
        ({}, {"scale": 2.0}, ["the frozen weights"]),
    ],
)
def test_what_a_fingerprint_tells_apart(first, second, parts):
    old, new = fingerprint(build(**first)), fingerprint(build(**second))
    assert sorted(new.changes_from(old)) == parts


def digests():
    return repr([fingerprint(build(optimizer=each)) for each in (None, optax.adam(0.1))])


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    code = f"from {__name__} import digests; print(digests())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == digests()


def test_a_number_that_changes_around_a_users_own_loop_is_warned_of(tmp_path):
    args = argparse.Namespace(lr=0.1, unread=0.5)

    def fit(module, dataset, number):
        SGD(module.parameters(), args.lr).step()
        return len(dataset), {"loss": 0}

    process = fed_avg(Model.from_torch(nn.Linear(4, 3), loss, DATA.batch_type), local_training(fit))
    train(process, tmp_path, 1)
    args.unread = 0.6
    train(process, tmp_path, 2)
    args.lr = 5
    with pytest.warns(UserWarning, match=r"have changed: args\.lr in fit\."):
        train(process, tmp_path, 3)


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda factor: lambda x: x * factor,
        lambda factor: lambda x, factor=factor: x * factor,
        lambda factor: functools.partial(lambda x, by: x * by, by=factor),
        lambda factor: (lambda config: lambda x: x * config["by"])({"by": factor}),
        {0.5: lambda x: x * 0.5, 0.25: lambda x: x * 0.25}.get,
    ],
)
def test_the_settings_of_a_plain_function(make):
    assert settings_of(make(0.5)) == settings_of(make(0.5)) != settings_of(make(0.25))
