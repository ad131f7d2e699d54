"""Which gradients reach a PyTorch module's weights, and which weights keep still."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

import fedweave as fw
from fedweave.learning import Model, fed_avg
from tests.learning.frameworks.kinds import trained
from tests.learning.problem import DATA, assert_close

COHORT = DATA.batches(4)


def loss(module, batch):
    return nn.functional.cross_entropy(module(batch["x"]), batch["y"])


@pytest.mark.parametrize("algorithm", [fed_avg, fw.learning.fed_sgd])
def test_a_backward_pass_inside_the_loss_adds_nothing_to_an_optax_step(algorithm):
    def probing(module, batch):
        loss(module, batch).backward()
        return loss(module, batch)

    module = nn.Linear(4, 3)
    models = (Model.from_torch(module, fn, DATA.batch_type) for fn in (probing, loss))
    assert_close(*(trained(algorithm(model, optax.sgd(0.1)), COHORT)[0] for model in models))


def test_a_hook_on_a_parameter_changes_its_gradient():
    module = nn.Linear(4, 3)
    module.weight.register_hook(torch.zeros_like)
    model = Model.from_torch(module, loss, DATA.batch_type)
    params, _ = trained(fed_avg(model, torch.optim.SGD(module.parameters(), 0.1)), COHORT)
    assert_close(params["weight"], model.params["weight"], atol=0)
    assert np.abs(params["bias"] - model.params["bias"]).max() > 1e-3


def test_a_penalty_reaches_a_weight_that_the_loss_does_not():
    def reached(compile):
        model = Model.from_torch(
            module, lambda m, batch: loss(m[0], batch), DATA.batch_type, compile=compile
        )
        optimizer = torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.5)
        return trained(fw.learning.fed_prox(model, optimizer, proximal_strength=1e-9), COHORT)[0]

    module = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3))
    native = reached(False)
    assert np.abs(native["1.weight"] - module[1].weight.detach().numpy()).max() > 1e-3
    assert_close(reached(True), native, atol=1e-4)


def test_a_norm_with_no_parameters_that_was_put_in_eval_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3))
    module[:2].requires_grad_(False).eval()
    model = Model.from_torch(module, loss, DATA.batch_type)
    weights, _ = trained(fed_avg(model, optax.sgd(0.1)), COHORT)
    assert_close(jax.tree.leaves(weights.non_trainable), jax.tree.leaves(model.state), atol=0)


def test_a_client_with_nan_is_named_and_no_loop_is_run_again():
    x, calls = np.ones((8, 1)), []
    x[[2, 6]] = np.nan  # Either may come first.
    data = fw.data.ClientData.from_arrays({"x": x}, np.arange(8) % 4)

    def fit(module, dataset, round):
        calls.append(round)
        module.weight.data += dataset[0]["x"]
        return len(dataset), {"loss": 0.0}

    model = Model.from_torch(nn.Linear(1, 1), lambda m, b: m(b["x"]).mean(), data.batch_type)
    with pytest.warns(UserWarning, match="left out the client '2'"):
        fw.experiment.train(
            fed_avg(model, fw.learning.local_training(fit)), data, 2, progress=False
        )
    assert calls == [0] * 4 + [1] * 4
