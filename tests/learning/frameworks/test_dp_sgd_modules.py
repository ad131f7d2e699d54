"""DP-SGD, and batches with text, for a module of each framework."""

import copy
import functools

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

import fedweave as fw
from fedweave.learning import Model, evaluation, fed_avg
from tests.learning import patients
from tests.learning.frameworks import kinds
from tests.learning.patients import COHORT, COLUMNS, DATA, MODEL, expected, local, noisy, trained
from tests.learning.problem import PARAMS, assert_close


def cross_entropy(module, batch):
    return nn.functional.cross_entropy(module(batch["x"]), batch["y"])


def compiled(module, loss=cross_entropy, batch_type=DATA.batch_type, **options):
    return Model.from_torch(module, loss, batch_type, compile=True, **options)


def model_of(name, module, **options):
    if name == "torch":
        return compiled(module, **options)
    build = Model.from_keras if name == "keras" else Model.from_flax
    return build(module, kinds.loss, DATA.batch_type, **options)


@functools.cache
def linear(name):
    return model_of(name, kinds.KINDS[name].linear(), predict=kinds.logits)


def line(name, weights):
    return kinds.KINDS[name].line(linear(name).export(weights))


every_kind = pytest.mark.parametrize("name", kinds.KINDS)


@every_kind
def test_a_round_is_the_formula_and_verifies(name):
    assert_close(line(name, trained(fed_avg(linear(name), local()))), expected())
    spend = fw.privacy.verify(fed_avg(linear(name), noisy()), delta=1e-5)
    assert spend.epsilon == pytest.approx(fw.privacy.epsilon(1.5, 0.5, patients.STEPS, 1e-5))
    assert (spend.unit, spend.verified) == ("one patient", True)


@every_kind
def test_beside_text_it_trains_evaluates_and_predicts_with_a_plain_optimizer(name):
    model, [batch] = linear(name), DATA["1"].batches(100)
    assert_close(evaluation(model)(model.params, COHORT), evaluation(MODEL)(PARAMS, COHORT))
    assert_close(model.predict(model.params, batch), batch["x"] @ PARAMS["w"] + PARAMS["b"])
    found, wanted = (trained(fed_avg(each, optax.sgd(0.1))) for each in (model, MODEL))
    assert_close(line(name, found), wanted)


def test_a_pytorch_loss_that_reads_text_is_refused():
    with pytest.raises(fw.FedweaveError, match=r"batch\.patient is text"):
        compiled(nn.Linear(4, 3), lambda m, b: cross_entropy(m, b) * len(b["patient"][0]))


@every_kind
def test_batch_norm_is_refused_unless_its_statistics_are_frozen(name):
    with pytest.raises(fw.FedweaveError, match=r"mean.*GroupNorm"):
        fed_avg(model_of(name, kinds.KINDS[name].normed()), local())
    model = model_of(name, kinds.KINDS[name].normed(), frozen="state")
    assert fw.privacy.verify(fed_avg(model, noisy()), delta=1e-5).verified


@every_kind
def test_dropout_is_fresh_for_each_unit(name):
    """With one mask, or none, equal rows would move the last layer by a matrix of rank one."""
    if name == "torch":
        module = nn.Sequential(nn.Dropout(0.5), kinds.KINDS[name].linear())
    else:
        module = kinds.KINDS[name].normed(0.5)
    model = model_of(name, module, frozen=lambda path: path.startswith("state"))
    data = fw.data.ClientData.from_arrays({n: x[[0] * 80] for n, x in COLUMNS.items()}, [0] * 80)
    process = fed_avg(model, local(unit=None, steps=1))
    moved = optax.tree.sub(trained(process, data.batches(1)), model.params)
    [last] = [x for x in jax.tree.leaves(moved) if x.size == 12]
    assert np.linalg.matrix_rank(last, tol=1e-4) > 1


def test_native_pytorch_is_refused_with_the_way_out():
    with pytest.raises(fw.FedweaveError, match="compile=True"):
        fed_avg(Model.from_torch(nn.Linear(4, 3), cross_entropy, DATA.batch_type), local())


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    "make",
    [functools.partial(torch.optim.SGD, lr=0.5, momentum=0.9), torch.optim.AdamW],
    ids=["sgd", "adamw"],
)
def test_with_no_noise_and_every_row_its_steps_are_those_of_opacus(make):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    first, model = convolutional()
    wrapped = GradSampleModule(module := copy.deepcopy(first))
    settings = {"noise_multiplier": 0.0, "expected_batch_size": 11}
    optimizer = DPOptimizer(make(module.parameters()), max_grad_norm=2.0, **settings)
    batch = {name: torch.tensor(COLUMNS[name][patients.OWNERS == 0]) for name in "xy"}
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(wrapped, batch).backward()
        norms = sum(x.grad_sample.flatten(1).square().sum(1) for x in module.parameters()).sqrt()
        assert norms.min() < 2.0 < norms.max()
        optimizer.step()
    process = fed_avg(model, local(make, clip=2.0, steps=3, unit=None, **settings))
    wanted = {name: x.detach().numpy() for name, x in module.named_parameters()}
    assert_close(trained(process, DATA.select(["0"]).batches(4)), wanted)


@functools.cache
def convolutional():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 2), nn.GroupNorm(2, 4), nn.Tanh()
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3))
    return module, compiled(module)


class Attention(nn.Module):
    """It has tied weights, dropout, and buffers that training only reads."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(5, 8), nn.Embedding(4, 8)
        self.values, self.head = nn.Linear(8, 8), nn.Linear(8, 5)
        self.head.weight = self.tokens.weight
        self.register_buffer("positions", torch.arange(4))
        self.register_buffer("mask", torch.ones(4, 4).triu(1) * -1e4)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(self.positions)
        x = nn.functional.scaled_dot_product_attention(x, x, self.values(x), self.mask, 0.1)
        return self.head(x)


def test_a_language_model_with_constant_buffers_learns_and_runs_after_saving(tmp_path):
    def next_token(module, batch):
        logits = module(batch["tokens"][:, :-1]).transpose(1, 2)
        each = nn.functional.cross_entropy(logits, batch["tokens"][:, 1:], reduction="none")
        return fw.learning.Total(each.sum(), each.numel())

    torch.manual_seed(0)
    rows, module = np.arange(240), Attention()
    columns = {"tokens": (rows[:, None] + np.arange(5)) % 5, "patient": (rows // 2).astype(str)}
    data = fw.data.ClientData.from_arrays(columns, rows // 120)
    model, cohort = compiled(module, next_token, data.batch_type), data.batches(120)
    settings = {"steps": 60, "expected_batch_size": 30, "noise_multiplier": 0.5}
    process = fed_avg(model, noisy(torch.optim.Adam(module.parameters(), 0.1), **settings))
    weights = trained(process, cohort)
    logits = model.export(weights).eval()(torch.tensor(columns["tokens"][:5, :-1]))
    assert (logits.argmax(-1).numpy() == columns["tokens"][:5, 1:]).mean() > 0.7
    assert_close(weights.non_trainable, model.state, atol=0)
    fw.save(process, tmp_path / "process.fw")
    loaded = fw.load(tmp_path / "process.fw")
    assert fw.privacy.verify(loaded, delta=1e-5) == fw.privacy.verify(process, delta=1e-5)
    assert_close(trained(loaded, cohort)[0]["head.bias"], weights[0]["head.bias"], atol=1e-2)
