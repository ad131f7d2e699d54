"""Three rounds of each architecture, compiled, against PyTorch itself."""

import jax
import numpy as np
import pytest
import torch

import fedweave as fw
from tests.learning.frameworks.architectures import ARCHITECTURES, DATA

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:enable_nested_tensor")]


def three_rounds(module, loss, compile):
    model = fw.learning.Model.from_torch(module, loss, DATA.batch_type, compile=compile)
    process = fw.learning.fed_avg(model, torch.optim.SGD(module.parameters(), 0.02, 0.5))
    state, losses = process.initialize(), []
    first = process.get_params(state)
    for _ in range(3):
        state, metrics = process.next(state, DATA.batches(4))
        losses.append(metrics["loss"])
    return process, losses, jax.tree.map(np.subtract, process.get_params(state), first)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_trains_as_in_pytorch(name):
    torch.manual_seed(0)
    module, loss = ARCHITECTURES[name]()
    process, losses, changes = three_rounds(module, loss, compile=True)
    _, expected_losses, expected = three_rounds(module, loss, compile=False)
    assert "one compiled loop" in fw.explain(process).phases[0].strategy
    np.testing.assert_allclose(losses, expected_losses, 1e-4)
    assert jax.tree.structure(changes) == jax.tree.structure(expected)
    for found, wanted in zip(*map(jax.tree.leaves, (changes, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, 0, 2e-3 * np.abs(wanted).max() + 1e-6)
    assert max(np.abs(x).max() for x in jax.tree.leaves(expected)) > 1e-3
