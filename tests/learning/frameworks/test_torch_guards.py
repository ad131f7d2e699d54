"""What a PyTorch program can get wrong without an error from PyTorch."""

import copy
import pickle

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.optim import SGD

import fedweave as fw
from fedweave.learning import Model, evaluation, fed_avg, fed_prox, fed_sgd, local_training
from fedweave.learning.frameworks.torch.streams import Streams
from tests.learning.frameworks.test_torch import correct, linear, loss, model_of, network, trained
from tests.learning.problem import DATA, assert_close

PAIR = DATA.select([*"23"]).batches(4)


@pytest.fixture(autouse=True)
def one_worker():
    with fw.using(fw.backends.Compiled(1)):
        yield


def one_round(process):
    return trained(process, PAIR, rounds=1)[0]


def fit(module, dataset, number, optimizer=None):
    optimizer = optimizer or SGD(module.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(dataset, 4):
        optimizer.zero_grad()
        loss(module, batch).mean().backward()
        optimizer.step()
    return len(dataset), {"loss": 0}


def choosy(function):
    """So that only a real batch can show the mistake."""

    def checked(module, batch):
        assert not batch["x"].eq(1).all()
        return function(module, batch)

    return checked


class Lambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 3)
        self.f = lambda x: self.a(x)

    def forward(self, x):
        return self.b(self.f(x))


@pytest.mark.parametrize(
    ("build", "function"),
    [
        (lambda model: fed_avg(model, SGD), loss),
        (lambda model: fed_prox(model, SGD, proximal_strength=1), choosy(loss)),
        (lambda model: fed_avg(model, optax.sgd(0.1)), choosy(loss)),
        (fed_sgd, choosy(loss)),
        (lambda model: fed_avg(model, local_training(fit)), loss),
    ],
)
def test_a_layer_that_closes_over_the_original_is_an_error(build, function):
    with pytest.raises(fw.FedweaveError, match=r"a\.bias and 1 more goes to your original module"):
        one_round(build(Model.from_torch(Lambda(), function, DATA.batch_type)))


def test_a_function_that_ignores_its_argument():
    module = linear()
    with pytest.raises(fw.FedweaveError, match="would never train"):
        fed_avg(
            Model.from_torch(module, lambda _, batch: loss(module, batch), DATA.batch_type), SGD
        )
    with pytest.warns(UserWarning, match="model's accuracy uses bias and 1 more of your original"):
        evaluation(model_of(module, metrics={"accuracy": lambda _, b: correct(module, b)}))
    with pytest.warns(UserWarning, match="model's predict uses"):
        evaluation(model_of(module, predict=lambda _, batch: module(batch["x"])))


def test_the_original_may_be_a_reference():
    module = linear()

    def anchored(reference):
        def function(own, batch):
            return loss(own, batch) + (own.weight - reference).square().sum()

        return one_round(fed_avg(Model.from_torch(module, function, DATA.batch_type), SGD))

    expected = anchored(module.weight.detach())
    with pytest.warns(UserWarning, match="loss uses weight of your original"):
        assert_close(anchored(module.weight), expected, atol=0)


def test_a_loop_that_steps_an_optimizer_from_outside_is_an_error():
    module = linear()
    for owner, whose in (module, "your original module"), (linear(), "another module"):
        outer = SGD(owner.parameters(), 0.1)
        own = local_training(lambda *given, outer=outer: fit(*given, outer))
        with pytest.raises(fw.FedweaveError, match=f"steps an optimizer of {whose}"):
            one_round(fed_avg(model_of(module), own))
    assert torch.equal(module.weight, linear().weight)


def test_a_loop_may_train_a_copy_or_replace_a_layer():
    def through_a_copy(module, dataset, number):
        reported = fit(twin := copy.deepcopy(module), dataset, number)
        for own, new in zip(module.parameters(), twin.parameters(), strict=True):
            own.data.copy_(new)
        return reported

    def replacing(module, dataset, number):
        module[0] = copy.deepcopy(module[0])
        return fit(module, dataset, number)

    model = model_of(network())
    loops = fit, through_a_copy, replacing
    first, *rest = (one_round(fed_avg(model, local_training(loop))) for loop in loops)
    assert_close(rest, [first] * 2, atol=0)


def test_each_client_of_a_loop_finds_the_module_as_it_was_given():
    def meddling(module, dataset, number):
        assert module[0].weight.requires_grad and not module[1]._forward_hooks
        assert not hasattr(module, "mark") and module[0].weight.grad is None
        reported = fit(module, dataset, number)
        module[0].requires_grad_(False)
        module[1].register_forward_hook(lambda layer, given, found: found * 0)
        module.mark = True
        return reported

    model = model_of(module := network())
    module[1].register_forward_hook(lambda layer, given, found: found * 0)  # too late to count
    expected = one_round(fed_avg(model_of(network()), local_training(fit)))
    assert_close(one_round(fed_avg(model, local_training(meddling))), expected, atol=0)
    assert_close(one_round(fed_avg(model, lambda params: SGD(params, 0.1))), expected)


def test_training_a_frozen_weight_is_an_error():
    module = network()
    model = model_of(module, frozen="0.weight")
    thawing = local_training(lambda own, *rest: fit(own.requires_grad_(True), *rest))
    in_the_loss = Model.from_torch(
        module, lambda own, b: loss(own.requires_grad_(True), b), DATA.batch_type, frozen="0.weight"
    )
    for process in fed_avg(model, thawing), fed_avg(in_the_loss, SGD(module.parameters())):
        with pytest.raises(fw.FedweaveError, match=r"0\.weight is frozen, but a client unfroze"):
            one_round(process)
    assert torch.equal(module[0].weight, network()[0].weight)

    def reloading(own, *rest):
        own.load_state_dict(copy.deepcopy(own.state_dict()))
        return fit(own, *rest)

    def shrinking(own, *rest):
        own[0].weight.data.mul_(0.9)
        return fit(own, *rest)

    assert "0.weight" not in one_round(fed_avg(model, local_training(reloading)))
    with pytest.raises(fw.FedweaveError, match=r"wrote to 0\.weight of your original"):
        one_round(fed_avg(model, local_training(shrinking)))


def test_an_attached_scheduler_is_warned_of():
    optimizer = SGD((module := linear()).parameters(), 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.warns(UserWarning, match=r"stays at 0\.1\..*client_schedule"):
        fed_avg(model_of(module), optimizer)


def test_autocast_around_a_run_holds_for_every_step_or_is_an_error():
    def cast(module, batch):
        with torch.autocast("cpu"):
            return loss(module, batch)

    def build(function):
        return fed_avg(Model.from_torch(linear(), function, DATA.batch_type), optax.sgd(0.5))

    process, expected = build(loss), one_round(build(cast))
    assert np.abs(one_round(process)["weight"] - expected["weight"]).max() > 1e-5
    with torch.autocast("cpu"):
        assert_close(one_round(process), expected, atol=0)
        with fw.using(fw.backends.Compiled(2)), pytest.raises(fw.FedweaveError, match="autocast"):
            one_round(process)
        with pytest.raises(fw.FedweaveError, match="inside the loss"):
            pickle.dumps(Streams(torch.device("cpu")))


@pytest.mark.parametrize("around", [torch.no_grad, torch.inference_mode])
def test_a_run_trains_where_the_caller_wants_no_gradients(around):
    model = model_of(linear())
    with around():
        found = one_round(process := fed_avg(model, SGD))
    assert_close(found, one_round(process), atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_is_no_update(dtype):
    def cast(module, batch):
        return loss(module, batch | {"x": batch["x"].to(dtype)})

    module = network()
    module.register_buffer("constant", torch.ones(2))
    model = Model.from_torch(module.to(dtype), cast, DATA.batch_type)
    start = model.join(*({n: x * 1.001 for n, x in d.items()} for d in (model.params, model.state)))
    for process in (
        fed_prox(model, lambda params: SGD(params, 0), proximal_strength=1),
        fed_avg(model, local_training(lambda module, dataset, _: (len(dataset), {"loss": 0}))),
    ):
        state, _ = process.next(process.set_params(process.initialize(), start), PAIR)
        assert_close(process.get_params(state), start, atol=0)


@pytest.mark.parametrize(
    ("prepare", "affine", "kept"),
    [
        (lambda module: module[1].requires_grad_(False).eval(), True, True),
        (lambda module: module[1].requires_grad_(False).eval(), False, True),
        (lambda module: module[1].requires_grad_(False), True, False),
        (lambda module: module.eval(), True, False),
        (lambda module: module.eval(), False, False),
    ],
)
def test_a_frozen_batch_norm_in_eval_mode_keeps_its_statistics(prepare, affine, kept):
    module = network(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=affine)))
    prepare(module)
    state = one_round(fed_avg(model_of(module), SGD)).non_trainable
    assert len(state) == 3
    assert (not state["1.1.running_mean"].any()) == kept
