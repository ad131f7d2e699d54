"""A compiled PyTorch model trains where PyTorch cannot be imported."""

import contextlib
import os
import subprocess
import sys

import jax
import pytest
import torch
from torch import nn

import fedweave as fw
from tests.deploy import operators
from tests.deploy.operators import LONG, SITES, python
from tests.learning.problem import assert_close

DATA = operators.readings()
LOADED = """
import sys, jax, numpy, fedweave as fw
from tests.deploy.operators import readings

process = fw.load(sys.argv[1])
state, _ = process.next(process.initialize(), readings().batches(5))
print(sum(float(numpy.abs(x).sum()) for x in jax.tree.leaves(process.get_params(state))))
"""


@pytest.fixture(scope="module")
def process():
    def loss(module, batch):
        return nn.functional.mse_loss(module(batch["x"])[:, 0], batch["y"])

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(2, 100), nn.GELU(), nn.Linear(100, 200)).requires_grad_(
        False
    )
    module = nn.Sequential(backbone, nn.BatchNorm1d(200), nn.Linear(200, 1))
    model = fw.learning.Model.from_torch(module, loss, DATA.batch_type, compile=True)
    return fw.learning.fed_avg(model, torch.optim.SGD(module.parameters(), 0.001, momentum=0.5))


@pytest.fixture
def no_pytorch(tmp_path, monkeypatch):
    """For child processes."""
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No torch here', name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode


def test_from_a_saved_file(process, no_pytorch, tmp_path):
    fw.save(process, tmp_path / "round.fw")
    command = [sys.executable, "-c", LOADED, tmp_path / "round.fw"]
    found = float(subprocess.check_output(command, cwd=operators.ROOT))
    state, _ = process.next(process.initialize(), DATA.batches(5))
    weights = jax.tree.leaves(process.get_params(state))
    assert found == pytest.approx(sum(float(abs(x).sum()) for x in weights), rel=1e-5)


def test_at_real_sites_with_no_host_kernels(process, no_pytorch, tmp_path):
    operators.found_federation(tmp_path)
    options = {"batch_size": 5, "seed": 1, "progress": False}
    with contextlib.ExitStack() as stack:
        with fw.deploy.Coordinator(
            "127.0.0.1:0", tmp_path / "hub", tmp_path / "roster.toml"
        ) as hub:
            words = [("-m", "tests.deploy.site_process", hub.address, n, tmp_path) for n in SITES]
            sites = [stack.enter_context(python(*own, cwd=operators.ROOT)) for own in words]
            remote = hub.data(DATA.batch_type)
            hub.offer("run", [process], [remote.batches(5)], 3)
            hub.wait(LONG)
            with fw.using(hub):
                real = fw.experiment.train(process, remote, 3, **options)
        assert [site.wait(LONG) for site in sites] == [0, 0]
    assert real.history[-1]["loss"] < real.history[0]["loss"]
    assert_close(real.params, fw.experiment.train(process, DATA, 3, **options).params, atol=1e-4)
