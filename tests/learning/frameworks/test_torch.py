"""What is particular to PyTorch. test_alike.py has what all the frameworks share."""

import copy
import functools
import threading

import numpy as np
import optax
import pytest
import torch
from torch import nn

import fedweave as fw
from fedweave.compiler.storage.files import host_kernels
from fedweave.learning import ClientStates, Model, evaluation, fed_avg, local_training
from tests.learning.problem import BATCH_SIZE, DATA, MODEL, PARAMS, assert_close

COHORT = DATA.batches(BATCH_SIZE)
ONE = DATA.select(["3"]).batches(BATCH_SIZE)


def loss(module, batch):
    return nn.functional.cross_entropy(module(batch["x"]), batch["y"], reduction="none")


def correct(module, batch):
    return module(batch["x"]).argmax(1) == batch["y"]


def linear():
    module = nn.Linear(4, 3)
    module.load_state_dict(
        {"weight": torch.tensor(PARAMS["w"].T), "bias": torch.tensor(PARAMS["b"])}
    )
    return module


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 3))


def model_of(module, **options):
    return Model.from_torch(module, loss, DATA.batch_type, **options)


def trained(process, cohort=COHORT, rounds=2):
    state = process.initialize()
    own = [ClientStates(process).get(cohort.client_ids)] if process.initialize_client else []
    for _ in range(rounds):
        state, metrics, *own = process.next(state, cohort, *own)
    return process.get_params(state), metrics


def tensors(batch):
    return {"x": torch.tensor(batch["x"]), "y": torch.tensor(batch["y"]).long()}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("fed_avg", {"client_schedule": lambda number: 0.5**number}),
        ("fed_prox", {"proximal_strength": 0.7}),
        ("scaffold", {"num_clients": 7}),
        ("fed_nova", {}),
        ("mime_lite", {}),
    ],
)
def test_a_torch_optimizer_follows_the_jax_model(algorithm, options):
    build = functools.partial(getattr(fw.learning, algorithm), **options)
    expected, metrics = trained(build(MODEL, optax.sgd(0.1, 0.9)))
    module = linear()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    found, own = trained(build(model_of(module, metrics={"accuracy": correct}), optimizer))
    assert_close(found, {"weight": expected["w"].T, "bias": expected["b"]})
    assert_close(own, metrics)
    assert not optimizer.state
    assert_close(module.bias.detach().numpy(), PARAMS["b"], atol=0)


def test_metrics_see_the_weights_of_their_own_step():
    _, metrics = trained(fed_avg(model_of(linear(), metrics={"again": loss}), optax.sgd(0.5)), ONE)
    assert_close(metrics["again"], metrics["loss"])


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.Adagrad(params, 0.1, initial_accumulator_value=0.5),
        lambda params: torch.optim.LBFGS(params, max_iter=3),
        lambda params: torch.optim.AdamW(
            [{"params": params[:1], "lr": 0.1}, {"params": params[1:]}]
        ),
    ],
)
def test_each_round_starts_from_the_optimizer_as_it_was_given(make):
    module = linear()
    found, metrics = trained(fed_avg(model_of(module), make), ONE)
    for _ in range(2):
        optimizer = make([module.bias, module.weight])
        for batch in ONE[0]:

            def closure(batch=batch):
                module.zero_grad()
                (mean := loss(module, tensors(batch)).mean()).backward()
                return mean

            optimizer.step(closure)
    assert_close(found, {name: x.numpy() for name, x in module.state_dict().items()}, atol=1e-4)
    assert metrics["num_examples"] == 10


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 3).requires_grad_(False)
        self.first, self.second, self.named = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("constant", torch.ones(3), persistent=False)
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.seen = self.seen + 1
        return self.named(self.second(self.first(self.frozen(x)).tanh())) * self.constant


def test_tied_frozen_and_unused_weights_and_buffers(backend):
    module, memory = Tied(), set()

    def watched(copied, batch):
        memory.add((copied.frozen.weight.data_ptr(), copied.named.weight.data_ptr()))
        assert copied is not module and copied.first.weight is copied.second.weight
        return loss(copied, batch)

    model = Model.from_torch(module, watched, DATA.batch_type, frozen="named")
    before = copy.deepcopy(module.state_dict())
    weights, _ = trained(fed_avg(model, optax.sgd(0.1)), DATA.batches(2, steps=3))
    assert [*weights.trainable] == ["first.bias", "first.weight", "second.bias", "unused"]
    assert weights.non_trainable == {"seen": 6}
    assert memory == {(module.frozen.weight.data_ptr(), module.named.weight.data_ptr())}

    assert model.export(weights) is module
    moved = {name for name, x in module.state_dict().items() if not torch.equal(x, before[name])}
    assert moved == {"first.bias", "first.weight", "second.bias", "second.weight", "seen"}
    assert moved | {"unused"} == {*model.to_arrays(weights)}
    assert_close(model.from_arrays(module.state_dict()), weights, atol=0)


def test_large_weights_leave_a_replica_without_being_overwritten():
    module = network(nn.Linear(8, 2**15), nn.Linear(2**15, 8))  # of a megabyte each
    model, cohort = model_of(module), DATA.select([*"23"]).batches(100)
    with fw.using(fw.backends.Compiled(1)):
        found = trained(fed_avg(model, lambda params: torch.optim.SGD(params, 0.01)), cohort)
        assert_close(found, trained(fed_avg(model, optax.sgd(0.01)), cohort))
    [replica] = model._replicas._idle
    assert all(x.grad is None for x in replica.module.parameters())
    start = {name: np.asarray(x) for name, x in model.params.items()}
    replica.begin(start, ())
    taken = replica.take_params(start)
    replica.begin({name: x + 1 for name, x in start.items()}, ())
    assert_close(taken, start, atol=0)


def test_frozen_buffers_are_constants_and_a_frozen_batch_norm_uses_them():
    def masked(module, batch):
        assert module.seen == 2**40 and not module[1].training
        module.seen += 1
        return loss(module, batch) + module.mask.exp().sum()

    module = network(nn.BatchNorm1d(8))
    module.register_buffer("mask", torch.full([2], -torch.inf))
    module.register_buffer("seen", torch.tensor(2**40))
    for name, other in ("mask", "seen"), ("seen", "mask"):
        with pytest.raises(fw.FedweaveError, match=rf"give frozen=\['state.{name}'\]"):
            model_of(module, frozen=other)
    model = Model.from_torch(module, masked, DATA.batch_type, frozen=["1", "mask", "state.seen"])
    private = fed_avg(model, torch.optim.SGD, aggregator=fw.aggregators.dp(1.0, 1.0, 7))
    weights, _ = trained(private, DATA.batches(2, steps=1), rounds=1)
    assert [*weights] == ["0.bias", "0.weight", "2.bias", "2.weight"]
    assert_close(model.from_arrays(model.export(weights).state_dict()), weights, atol=0)
    assert module.seen == 2**40


def test_batch_norm_takes_a_batch_of_one_row():
    wide = nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()
    process = fed_avg(model_of(network(nn.BatchNorm1d(8), *wide)), torch.optim.SGD)
    weights, metrics = trained(process, DATA.select(["3"]).batches(3))  # 3, 3, 3 and 1, twice
    assert metrics["num_examples"] == 10
    assert [weights.non_trainable[f"{layer}.num_batches_tracked"] for layer in "13"] == [6, 8]


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(2, 4, sparse=True), nn.LSTM(4, 4, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)

    def forward(self, x):
        return self.attend(self.lstm(self.embed((x > 0).long()))[0])[:, -1]


def test_recurrent_attention_and_sparse_layers_train_as_they_do_alone():
    module = Sequences()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    found, _ = trained(fed_avg(model_of(module), optimizer), ONE, rounds=1)
    for batch in ONE[0]:
        optimizer.zero_grad()
        loss(module, tensors(batch)).mean().backward()
        optimizer.step()
    assert_close(found, {name: x.numpy() for name, x in module.state_dict().items()})


def test_an_optimizer_or_a_mode_carries_nothing_to_the_next_client():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
            assert self.param_groups[0]["steps"] == 1

    def meddling(module, batch):
        assert not module.training
        return loss(module.train(), batch)

    model, cohort = model_of(linear(), metrics={"mode": meddling}), DATA.batches(2, steps=1)
    with fw.using(fw.backends.Compiled(1)):
        assert trained(fed_avg(model, Counting), cohort)[1]["num_examples"] > 2
        assert evaluation(model)(model.params, cohort)["num_examples"] > 2


def test_there_is_a_module_for_each_worker_and_not_for_each_client():
    seen, both = set(), threading.Barrier(2, timeout=60)

    def meeting(module, batch):
        if not batch["x"].eq(1).all():  # the made-up batch
            seen.add((id(module), torch.get_num_threads()))
            both.wait()
        return loss(module, batch)

    threads = torch.get_num_threads()
    process = fed_avg(Model.from_torch(linear(), meeting, DATA.batch_type), optax.sgd(0.1))
    with fw.using(fw.backends.Compiled(2)):
        trained(process, DATA.select([*"0123"]).batches(2, steps=1))
    assert [used for _, used in seen] == [max(threads // 2, 1)] * 2
    assert torch.get_num_threads() == threads


def test_each_client_has_a_random_stream_of_its_own():
    process = fed_avg(model_of(network(nn.Dropout())), optax.sgd(0.1))

    def seeded(backend, seed):
        with fw.using(backend, seed=seed):
            return trained(process)[0]

    first = seeded(fw.backends.Compiled(3), 0)
    users = torch.get_rng_state()
    assert_close(seeded(fw.backends.Reference(), 0), first, atol=1e-6)
    assert not np.allclose(seeded(fw.backends.Compiled(3), 1)["0.bias"], first["0.bias"])
    assert torch.equal(torch.get_rng_state(), users)

    noise = Model.from_torch(linear(), lambda m, b: torch.rand(len(b["y"])), DATA.batch_type)
    each = evaluation(noise, per_client=True)(noise.params, DATA.batches(1, steps=1))
    assert len({float(metrics["loss"]) for metrics in each}) == len(DATA)


@pytest.mark.parametrize(("on_made_up_batch", "calls"), [(True, 2), (False, 3)])
def test_a_client_is_run_again_only_if_its_draws_come_as_a_surprise(on_made_up_batch, calls):
    seen = []

    def drawing(module, batch):
        seen.append(torch.rand(()) if seen or on_made_up_batch else None)
        return loss(module, batch)

    process = fed_avg(Model.from_torch(linear(), drawing, DATA.batch_type), torch.optim.SGD)
    trained(process, DATA.select(["3"]).batches(100), rounds=1)
    assert len(seen) == calls


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_keeps_its_dtype(dtype):
    def cast(module, batch):
        return loss(module, batch | {"x": batch["x"].to(dtype)})

    model = Model.from_torch(linear().to(dtype), cast, DATA.batch_type)
    found, _ = trained(fed_avg(model, optax.sgd(0.1)))
    assert_close(found["bias"], trained(fed_avg(MODEL, optax.sgd(0.1)))[0]["b"], atol=0.01)
    assert model.export(found).bias.dtype == dtype


def test_metrics_that_are_not_means_and_predictions():
    def classes(module, batch):
        return module(batch["x"]).argmax(1), batch["y"]

    metrics = {"confusion": fw.learning.confusion_matrix(classes, 3), "accuracy": correct}
    model = model_of(network(nn.Dropout()), metrics=metrics, predict=classes)
    weights, reported = trained(fed_avg(model, optax.sgd(0.1)))
    assert reported["confusion"].sum() == 35
    found = evaluation(model)(weights, COHORT)
    predicted, labels = model.predict(weights, {name: DATA.column(name) for name in "xy"})
    assert np.trace(found["confusion"]) == (predicted == labels).sum()
    assert found["accuracy"] == pytest.approx((predicted == labels).mean())


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 35

    def __getitem__(self, row):
        return {"x": torch.tensor(DATA.column("x")[row]), "y": int(DATA.column("y")[row])}


POSITIONS = fw.data.ClientData.from_arrays(np.arange(35), np.repeat(DATA.client_ids, DATA.sizes))


def test_a_dataset_is_read_where_the_clients_run():
    model = Model.from_torch(linear(), loss, POSITIONS.batch_type, dataset=Items())
    found = trained(fed_avg(model, optax.sgd(0.1)), POSITIONS.batches(BATCH_SIZE))
    assert_close(found, trained(fed_avg(model_of(linear()), optax.sgd(0.1))))
    beyond = fw.data.ClientData.from_arrays(np.array([35]), ["a"])
    with pytest.raises(fw.FedweaveError, match="no item 35 in a dataset of 35"):
        evaluation(model)(model.params, beyond.batches(1))


@pytest.mark.parametrize(("data", "dataset"), [(DATA, None), (POSITIONS, Items())])
def test_a_users_own_training_function(data, dataset):
    def fit(module, dataset, number):
        optimizer, total = torch.optim.SGD(module.parameters(), 0.1), 0
        for batch in torch.utils.data.DataLoader(dataset, BATCH_SIZE):
            optimizer.zero_grad()
            (losses := loss(module, batch)).mean().backward()
            optimizer.step()
            total += losses.sum()
        return len(dataset), {"loss": total / len(dataset), "number": number}

    model = Model.from_torch(linear(), loss, data.batch_type, dataset=dataset)
    process = fed_avg(model, local_training(fit, metrics=["number"]))
    found, metrics = trained(process, data.batches(100), rounds=3)
    expected, theirs = trained(fed_avg(model_of(linear()), optax.sgd(0.1)), rounds=3)
    assert_close((found, metrics), (expected, theirs | {"number": 2}))
    assert trained(process, data.batches(100, drop_last=True))[1]["num_examples"] == 0


def test_a_training_functions_rows_keep_nested_columns():
    def fit(module, dataset, number):
        [batch] = torch.utils.data.DataLoader(dataset, 3)
        assert batch["name"] == [*"abc"] and batch["x"]["left"].tolist() == [0, 1, 2]
        return len(dataset), {"loss": 0}

    columns = {"x": {"left": np.arange(3), "right": np.ones(3)}, "name": np.array([*"abc"])}
    data = fw.data.ClientData.from_arrays(columns, [*"aaa"])
    process = fed_avg(Model.from_torch(linear(), loss, data.batch_type), local_training(fit))
    assert trained(process, data.batches(2), rounds=1)[1]["num_examples"] == 3


def test_a_saved_process_gets_its_kernels_from_the_site(tmp_path):
    process = fed_avg(model_of(linear()), optax.sgd(0.1))
    fw.save(process, tmp_path / "round.fw")
    with pytest.raises(fw.FedweaveError, match="needs the host kernel 'torch_train'"):
        fw.load(tmp_path / "round.fw")
    loaded = fw.load(tmp_path / "round.fw", host=fed_avg(model_of(linear()), optax.sgd(0.1)))
    assert_close(trained(loaded)[0]["bias"], trained(process)[0]["bias"], atol=0)


@pytest.mark.parametrize(
    ("algorithm", "options", "field"),
    [
        ("fed_prox", {"proximal_strength": 1}, None),
        ("scaffold", {"num_clients": 7}, "correction"),
        ("mime_lite", {}, "optimizer_state"),
    ],
)
def test_a_kernel_has_the_fields_that_older_saved_programs_ask_for(algorithm, options, field):
    process = getattr(fw.learning, algorithm)(model_of(linear()), optax.sgd(1, 0.5), **options)
    [given, *_] = host_kernels(process)["torch_train"].type_signature.parameter
    assert {*given.names} == {"params", "state", field} - {None}


def run(optimizer, function=loss, algorithm=fed_avg, **options):
    model = Model.from_torch(linear(), function, DATA.batch_type)
    trained(algorithm(model, optimizer, **options))


def unfinished(module, dataset, number):
    return len(dataset), {"loss": 0, "other": 1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: model_of(nn.Linear), "Expected a torch.nn.Module"),
        (lambda: model_of(torch.jit.ScriptModule()), "TorchScript"),
        (lambda: model_of(nn.LazyLinear(3)), "lazy layers"),
        (lambda: model_of(linear().requires_grad_(False)), "nothing to train"),
        (lambda: model_of(linear(), frozen="head"), "matches no array"),
        (lambda: model_of(linear(), dataset=Items()), "one column of its indices"),
        (lambda: run(optax.sgd(1), nn.CrossEntropyLoss()), r"function of \(module, batch\)"),
        (lambda: run(optax.sgd(1), lambda m, b: m(b["x"])), "one number for each example"),
        (lambda: run(optax.sgd(1), lambda m, b: m(b["x"].T)), r"(?s)shapes.*test_torch.py.*client"),
        (lambda: run(optax.lbfgs()), "evaluates the loss itself"),
        (lambda: run(torch.optim.SGD(linear().parameters())), "not the module's"),
        (lambda: run(0.1), "must be an optax optimizer, or"),
        (lambda: run(unfinished), "give fw.learning.local_training"),
        (lambda: run(local_training(unfinished)), "Name any other metric"),
        (lambda: run(torch.optim.NAdam, algorithm=fw.learning.mime_lite), "cannot be translated"),
        (lambda: run(local_training(unfinished), loss, fw.learning.fed_nova), "only with fed_avg"),
        (lambda: model_of(linear(), collate="pad"), "collate must be a function"),
        (
            lambda: run(
                local_training(unfinished), loss, fw.learning.fed_prox, proximal_strength=1
            ),
            "changes each step",
        ),
        (lambda: fed_avg(MODEL, local_training(unfinished)), "must be an optax"),
        (lambda: model_of(linear()).gradient(PARAMS, ()), "JAX cannot trace"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(fw.FedweaveError, match=message):
        mistake()
