"""What is particular to `compile=True`: it behaves as PyTorch does, or it refuses."""

import copy
import functools
import gc
import random

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedweave as fw
from fedweave.errors import FedweaveValueError
from fedweave.learning import ClientStates, Model, Total, fed_avg
from fedweave.learning.frameworks.torch import compiled as torch_compiled
from tests.learning.problem import BATCH_SIZE, DATA, MODEL, PARAMS, assert_close

pytestmark = pytest.mark.slow  # An export takes seconds.
COHORT = DATA.batches(BATCH_SIZE)
_RNG = np.random.default_rng(0)
BATCH = {"x": _RNG.normal(size=(5, 4)).astype(np.float32), "y": np.int32([0, 1, 2, 1, 0])}
UNEVEN = fw.data.ClientData.from_arrays(BATCH, clients=[0] * 5).batches(4)  # 4 rows, and then 1


def loss(module, batch):
    return F.cross_entropy(module(batch["x"]), batch["y"], reduction="none")


def correct(module, batch):
    return module(batch["x"]).argmax(1) == batch["y"]


def logits(module, batch):
    return module(batch["x"])


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 3))


class Layer(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def compiled(module, loss=loss, **options):
    return Model.from_torch(module, loss, DATA.batch_type, compile=True, **options)


def trained(process, cohort=COHORT, rounds=2):
    state = process.initialize()
    own = [ClientStates(process).get(cohort.client_ids)] if process.initialize_client else []
    for _ in range(rounds):
        state, metrics, *own = process.next(state, cohort, *own)
    return process.get_params(state), metrics


def assert_trains_as_in_pytorch(module, loss=loss, optimizer=None, **options):
    optimizer = optimizer or functools.partial(torch.optim.SGD, lr=0.1)
    ours = compiled(module, loss, **options)
    theirs = Model.from_torch(module, loss, DATA.batch_type, **options)
    assert ours.params_type == theirs.params_type
    found, expected = (trained(fed_avg(model, optimizer), UNEVEN) for model in (ours, theirs))
    assert_close(found, expected, 2e-5)
    return ours, found[0]


@pytest.fixture(scope="module")
def linear():
    module = nn.Linear(4, 3)
    arrays = {"weight": PARAMS["w"].T, "bias": PARAMS["b"]}
    module.load_state_dict({name: torch.tensor(x) for name, x in arrays.items()})
    return module, compiled(module, metrics={"accuracy": correct}, predict=logits)


def assert_follows_the_jax_model(found, expected):
    (params, metrics), (wanted, wanted_metrics) = found, expected
    assert_close(params["weight"].T, wanted["w"])
    assert_close(metrics, wanted_metrics, 1e-4)


@pytest.mark.parametrize(
    ("algorithm", "options", "theirs"),
    [
        ("fed_avg", {"client_schedule": lambda number: 0.5**number}, {}),
        ("fed_prox", {"proximal_strength": 0.7}, {}),
        ("scaffold", {"num_clients": 7}, {}),
        ("fed_nova", {}, {}),
        ("mime_lite", {}, {}),
        ("fed_per", {"personal": "bias"}, {"personal": "b"}),
    ],
)
def test_every_algorithm_takes_a_torch_optimizer(linear, algorithm, options, theirs):
    module, model = linear
    build = getattr(fw.learning, algorithm)
    found = trained(build(model, torch.optim.SGD(module.parameters(), 0.1, 0.9), **options))
    expected = trained(build(MODEL, optax.sgd(0.1, 0.9), **options | theirs))
    assert_follows_the_jax_model(found, expected)


def test_fed_sgd_and_evaluation(linear):
    found, expected = (trained(fw.learning.fed_sgd(m, optax.sgd(0.5))) for m in (linear[1], MODEL))
    assert_follows_the_jax_model(found, expected)
    scores = fw.learning.evaluation(linear[1])(found[0], COHORT)
    assert_close(scores, fw.learning.evaluation(MODEL)(expected[0], COHORT), 1e-4)


@pytest.mark.parametrize(
    "aggregator",
    [
        lambda: fw.aggregators.clipped(0.05, fw.aggregators.secure(8.0)),
        lambda: fw.aggregators.dp(clip=0.05, noise_multiplier=0.0, clients_per_round=7),
        lambda: fw.aggregators.median(),
    ],
)
def test_the_aggregators_work(linear, aggregator):
    found, expected = (
        trained(fed_avg(model, optax.sgd(0.1), aggregator=aggregator()))[0]
        for model in (linear[1], MODEL)
    )
    assert_close(found["weight"].T, expected["w"])


def test_a_saved_process_trains_alike(tmp_path):
    module = network(nn.BatchNorm1d(4))
    module[0].requires_grad_(False)
    process = fed_avg(compiled(module), torch.optim.AdamW(module.parameters(), 0.01))
    fw.save(process, tmp_path / "round.fw")
    loaded = fw.load(tmp_path / "round.fw")
    assert_close(*(jax.tree.leaves(trained(each, UNEVEN)) for each in (loaded, process)), 1e-4)


def test_nothing_is_exported_again_for_a_process(linear, monkeypatch):
    monkeypatch.delattr(torch_compiled, "export")
    module, model = linear
    fed_avg(model, optax.sgd(0.1))
    fw.learning.evaluation(model)
    for rows in 5, 1:
        batch = jax.tree.map(lambda x, rows=rows: x[:rows], BATCH)
        assert_close(model.predict(model.params, batch), module(torch.tensor(batch["x"])).detach())


@pytest.mark.parametrize("momentum", [0.3, None])
def test_a_batch_norm_keeps_its_statistics_on_one_row(momentum):
    module = network(nn.BatchNorm1d(4, momentum=momentum))
    _, weights = assert_trains_as_in_pytorch(module, metrics={"accuracy": correct})
    assert weights.non_trainable["1.num_batches_tracked"] == 2


def test_frozen_tied_and_unused_tensors():
    module = network(nn.BatchNorm1d(4).requires_grad_(False).eval(), nn.Linear(4, 4))
    module.insert(1, Layer(lambda self, x: x * self.scale, spare=nn.Linear(2, 2)))
    module[1].register_buffer("scale", torch.arange(4.0), persistent=False)
    module[3].weight = module[0].weight
    decaying = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=1.0)
    model, weights = assert_trains_as_in_pytorch(module, optimizer=decaying, frozen="params.0.bias")
    assert "0.bias" not in weights.trainable
    assert_close(weights.trainable["1.spare.weight"], model.params["1.spare.weight"], 0)
    assert_close(weights.non_trainable, model.state, 0)

    arrays = model.to_arrays(weights)
    assert arrays["3.weight"] is arrays["0.weight"]
    assert model.export(weights) is module
    assert_close(model.from_arrays({n: x.numpy() for n, x in module.state_dict().items()}), weights)


def test_buffers_may_be_written_or_replaced():
    def centred(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            self.top.data = torch.maximum(self.top, x.max())
            self.steps += 1
        return (x - self.mean) / self.top * self.steps

    module = network(Layer(centred))
    for name, first in ("mean", [0.0] * 4), ("top", 1.0), ("steps", 1):
        module[1].register_buffer(name, torch.tensor(first))
    assert assert_trains_as_in_pytorch(module)[1].non_trainable["1.steps"] == 5


def test_a_loss_may_give_a_dict_of_means_and_totals():
    def several(module, batch):
        each, counted = loss(module, batch), batch["y"] > 0
        return {"loss": each.mean(), "some": Total((each * counted).sum(), counted.sum())}

    assert_trains_as_in_pytorch(network(), several)


def test_what_a_closure_reaches_trains():
    module = network()
    first = module[0].weight

    def closed(_, batch):
        return loss(module, batch) + first.square().sum()

    model = compiled(module, closed)
    gradients = model.gradient(model.params, BATCH)[0]
    closed(
        None, {"x": torch.tensor(BATCH["x"]), "y": torch.tensor(BATCH["y"]).long()}
    ).mean().backward()
    assert_close(gradients, {name: x.grad for name, x in module.named_parameters()})


def test_bfloat16_is_computed_as_such_and_travels_as_float32():
    module = network(nn.LayerNorm(4), nn.GELU()).bfloat16()
    module[0].requires_grad_(False)

    def narrow(module, batch):
        return module(batch["x"].bfloat16()).float().square().sum(1)

    model = compiled(module, narrow)
    gradients, _, tally = model.gradient(model.params, BATCH)
    expected = narrow(module, {"x": torch.tensor(BATCH["x"])})
    expected.mean().backward()
    assert {x.dtype for x in model.params.values()} == {np.dtype("float32")}
    assert tally["loss"] == pytest.approx(expected.sum().item(), rel=1e-6)
    assert_close(gradients["3.weight"], module[3].weight.grad.float(), 0.02)


def test_only_the_loss_in_training_draws():
    model = compiled(network(nn.Dropout(0.5)), metrics={"again": loss})
    one, two = (model.tally(model.params, BATCH, jax.random.key(n), True) for n in (1, 2))
    assert model.wants_key
    assert one["loss"] != two["loss"]
    assert one["again"] == two["again"] == model.tally(model.params, BATCH)["loss"]


def test_a_draw_that_decides_nothing_is_no_obstacle():
    def layer_drop(self, x):
        skipped = random.random() < 0.0 or np.random.uniform(0, 1) < 0 or torch.rand([]) < 0.0
        return x if skipped else x.tanh()

    model, plain = compiled(network(Layer(layer_drop))), compiled(network(nn.Tanh()))
    assert not model.wants_key
    assert model.tally(model.params, BATCH) == plain.tally(plain.params, BATCH)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_pytorch_raises_on_gives_nan(linear, label):
    model = linear[1]
    gradients, _, tally = model.gradient(model.params, BATCH | {"y": np.int32([0, 1, label, 1, 0])})
    assert np.isnan(tally["loss"])
    assert np.isnan(gradients["bias"]).any()


def counter(self, x):
    self.calls += 1  # here
    return x * (self.calls > 1000)


def layer_drop(self, x):
    return x if random.random() < 0.01 else x.tanh()  # here


def private_generator(self, x):
    chance = self.generator.random()  # here
    return x if chance < 1e-9 else x.tanh()


def numpy_noise(self, x):
    noise = np.random.normal(size=4)  # here
    return x + torch.tensor(noise).float()


def branch_on_a_draw(self, x):
    return x if torch.rand([]) < 0.1 else x.tanh()  # here


def branch_on_data(self, x):
    return x if x.sum() > 0 else -x  # here


def shape_from_data(self, x):
    return x - x[x > 0].mean()  # here


def branch_on_rows(self, x):
    return x if x.shape[0] < 16 else -x  # here


def loop_over_rows(self, x):
    return torch.stack([x[row] for row in range(len(x))])  # here


def no_rule(self, x):
    return x * torch.special.bessel_y0(x)  # here


def hook(self, x):
    x.register_hook(torch.neg)  # here
    return x


def clamped_weight(self, x):
    self.inner.weight.data.clamp_(-0.1, 0.1)  # here
    return self.inner(x)


def momentum_encoder(self, x):
    self.frozen.mul_(0.9)  # here
    return x * self.frozen


def masked_write(self, x):
    x[x > 0] = self.frozen  # here
    return x


def inner_gradient(self, x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]  # here


def through_numpy(self, x):
    return x + torch.tensor(x.detach().numpy())  # here


def one_row(self, x):
    return x if x.shape[0] == 1 else x - x.mean(0)


def carried(self, x):
    x, self.last = x + self.last, x.new_ones(4)
    return x


def first_rows(self, x):
    return x + x[:4].mean()  # here


def last_rows(self, x):
    return x + x[-4:].mean()  # here


def later_rows(self, x):
    return x + x[4:].sum()  # here


def written_rows(self, x):
    x[:4] = 0  # here
    return x


def chunks(self, x):
    return x + sum(part.mean() for part in x.flatten().split(128))  # here


def unseeded(self, x):
    return x * np.random.default_rng().normal()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (counter, "each call changes module.1.calls"),
        (layer_drop, "draws from Python's or NumPy's generator"),
        (private_generator, "draws from Python's or NumPy's generator"),
        (numpy_noise, "draws from Python's or NumPy's generator"),
        (branch_on_a_draw, "depends on the values in a tensor"),
        (branch_on_data, "depends on the values in a tensor"),
        (shape_from_data, "shape that aten.index.Tensor gives depends on the values"),
        (branch_on_rows, "depends on the number of rows"),
        (loop_over_rows, "depends on the number of rows"),
        (first_rows, "slice gives another result once a size"),
        (last_rows, "slice gives another result once a size"),
        (later_rows, "slice gives another result once a size"),
        (written_rows, "slice gives another result once a size"),
        (chunks, "split gives another result once a size"),
        (no_rule, "aten.special_bessel_y0.default, for which there is no rule"),
        (hook, "a hook on a gradient"),
        (clamped_weight, "behind autograd's back"),
        (momentum_encoder, "it changes a parameter"),
        (masked_write, "with a mask that selects as many values as the data says"),
        (inner_gradient, "a backward pass of its own"),
        (through_numpy, r"\.numpy\(\) is not supported"),
        (one_row, "another path for a batch of one row"),
        (carried, "changes from call to call"),
        (unseeded, "changes from call to call"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_all_as_it_was(function, cause):
    own = {"calls": 0, "last": 0, "generator": np.random.default_rng(0), "inner": nn.Linear(4, 4)}
    module = network(Layer(function, **own, frozen=nn.Parameter(torch.ones(4), False)))
    module[0].eval()

    def everything():
        generators = (
            random.getstate(),
            np.random.get_state()[1:3],
            own["generator"].bit_generator.state,
        )
        layers = [(layer.training, [*map(id, layer.parameters())]) for layer in module.modules()]
        weights = [x.tolist() for x in (*module.parameters(), torch.get_rng_state())]
        return repr(generators), layers, weights, module[1].calls, module[1].last

    before = everything()
    with pytest.raises(FedweaveValueError, match=f"{cause}.* With compile=False") as caught:
        compiled(module)
    assert everything() == before
    assert caught.value.location.file == __file__
    assert str(caught.value).endswith("# here") or function in (one_row, carried, unseeded)


def test_building_leaves_the_module_and_the_generator_as_they_were():
    module = network(
        nn.BatchNorm1d(4), nn.Dropout(), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    )
    module[2].eval()
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    compiled(module)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [layer.training for layer in module] == [True, True, False, True, True]
    assert_close(dict(module.state_dict()), dict(before), 0)


def test_what_runs_python_for_each_batch_is_refused(linear):
    for option in {"dataset": [1, 2]}, {"collate": list}:
        with pytest.raises(FedweaveValueError, match="padded to one length"):
            compiled(network(), **option)
    with pytest.raises(FedweaveValueError, match="its batches have text"):
        Model.from_torch(network(), loss, {"x": "str[?]"}, compile=True)
    with pytest.raises(FedweaveValueError, match=r"local_training.*compile=False"):
        fed_avg(linear[1], fw.learning.local_training(print))


def test_a_backward_hook_and_a_loss_with_no_gradient_are_refused():
    module = network()
    with pytest.raises(FedweaveValueError, match="no gradient for any parameter"):
        compiled(module, lambda module, batch: loss(module, batch).detach())
    with pytest.raises(FedweaveValueError, match="computed from parameters beforehand"):
        compiled(network(Layer(lambda self, x: x @ self.tied, tied=module[0].weight.T)))
    module[1].register_full_backward_hook(lambda *_: None)
    with pytest.raises(FedweaveValueError, match="1 has a backward hook"):
        compiled(module)


def test_the_model_keeps_one_copy_of_the_weights_and_it_is_its_own():
    module = network(nn.Linear(4, 37), nn.Linear(37, 4))
    model = compiled(module)
    gc.collect()
    assert [x.shape for x in jax.live_arrays()].count((37, 4)) == 1
    before = module[1].weight.detach().numpy().copy()
    nn.init.zeros_(module[1].weight)
    np.testing.assert_array_equal(model.params["1.weight"], before)
