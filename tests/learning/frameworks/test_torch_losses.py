"""Losses as people write them, `collate=`, and adjustments, with PyTorch running the module."""

import collections
import dataclasses
import random
from typing import NamedTuple

import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.optim import SGD

import fedweave as fw
from fedweave.learning import Model, Total, evaluation, fed_avg, fed_prox, fed_sgd
from fedweave.learning.frameworks.torch.batches import BatchConverter
from tests.learning.frameworks.test_torch import (
    COHORT,
    ONE,
    correct,
    linear,
    loss,
    model_of,
    network,
    tensors,
    trained,
)
from tests.learning.problem import DATA, assert_close


@pytest.fixture(autouse=True)
def one_worker():
    with fw.using(fw.backends.Compiled(1)):
        yield


def sgd(params):
    return SGD(params, 0.1)


def with_loss(function, module=None, **options):
    return Model.from_torch(module or linear(), function, DATA.batch_type, **options)


def in_one_pass(module, batch):
    right = correct(module, batch)
    return {"loss": loss(module, batch).mean(), "accuracy": Total(right.sum(), len(right))}


def test_a_mean_and_metrics_from_one_pass_equal_numbers_for_each_example():
    plain, model = model_of(linear(), metrics={"accuracy": correct}), with_loss(in_one_pass)
    assert_close(trained(fed_avg(model, sgd)), trained(fed_avg(plain, sgd)))
    assert_close(*(evaluation(each)(each.params, COHORT) for each in (model, plain)))


def test_a_total_weighs_batches_by_its_count():
    def of_two_classes(module, batch):
        return Total(loss(module, batch) * (batch["y"] > 0), batch["y"] > 0)

    module = linear()
    found, metrics = trained(fed_sgd(with_loss(of_two_classes), optax.sgd(1.0)), ONE, rounds=1)
    rows = tensors({name: DATA.select(["3"]).column(name) for name in "xy"})
    (mean := loss(module, rows)[rows["y"] > 0].mean()).backward()
    assert_close(metrics, {"loss": mean.item(), "num_examples": 10, "num_non_finite": 0})
    assert_close(found, {n: (x - x.grad).detach().numpy() for n, x in module.named_parameters()})


def test_the_made_up_batch_moves_nothing():
    def drawing(module, batch):
        return loss(module, batch) * random.random() * np.random.rand()

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    module = network(nn.BatchNorm1d(8), nn.Dropout())
    before = generators()
    fed_avg(with_loss(drawing, module), sgd)
    assert generators() == before and module[1].num_batches_tracked == 0


def test_a_loss_that_fails_on_the_made_up_batch_may_give_only_a_mean():
    def choosy(function):
        def checked(module, batch):
            assert batch["x"].std() > 0, "constant input"
            return function(module, batch)

        return fed_avg(with_loss(checked), sgd)

    assert_close(trained(choosy(loss)), trained(fed_avg(model_of(linear()), sgd)), atol=0)
    with pytest.raises(fw.FedweaveError, match=r"accuracy as a Total.*failed with.*constant input"):
        trained(choosy(in_one_pass))


def test_a_function_keeps_its_form():
    def fickle(module, batch):
        return in_one_pass(module, batch) if module.training else loss(module, batch)

    def later(module, batch):
        return loss(module, batch) if batch["x"].eq(1).all() else Total(1.0, 2)

    for model in with_loss(fickle), with_loss(loss, metrics={"later": later}):
        with pytest.raises(fw.FedweaveError, match="Give the same for every batch"):
            evaluation(model)(model.params, ONE)


def test_a_line_search_sees_the_penalty():
    def make(params):
        return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")

    module, anchor = linear(), linear().requires_grad_(False)
    found, _ = trained(fed_prox(model_of(module), make, proximal_strength=2), ONE, rounds=1)
    optimizer = make([module.bias, module.weight])
    for batch in ONE[0]:

        def closure(batch=batch):
            module.zero_grad()
            pairs = zip(module.parameters(), anchor.parameters(), strict=True)
            pull = sum((p - q).square().sum() for p, q in pairs)
            (total := loss(module, tensors(batch)).mean() + pull).backward()
            return total

        optimizer.step(closure)
    assert_close(found, {name: x.numpy() for name, x in module.state_dict().items()}, atol=1e-4)


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Pair(NamedTuple):
    record: Record
    names: list


def test_a_collated_batch_keeps_its_containers_and_moves_to_the_device():
    def collate(items):
        x = torch.stack([item["x"] for item in items])
        return {"z": Pair(Record(x), ["a"]), "a": collections.UserDict(x=(x,))}

    batches = BatchConverter(DATA.batch_type, None, torch.device("meta"), collate)
    batch, rows = batches.given(next(iter(ONE[0])))
    assert [*batch] == ["z", "a"] and batch["z"].names == ["a"]
    assert batch["z"].record.x.is_meta and batch["a"]["x"][0].is_meta
    assert batch["z"].record.x.shape == (rows, 4)


TEXTS = ["a b", "b", "c a b b", "a", "c c a", "b a"]
LABELS = [0, 1, 1, 0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("from_dataset", [False, True])
def test_texts_of_different_lengths_train_a_transformer_as_a_plain_loop_does(from_dataset):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: k for k, w in enumerate("_abc")}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    pad = transformers.DataCollatorWithPadding(tokenizer)
    items = [tokenizer(text) | {"label": y} for text, y in zip(TEXTS, LABELS, strict=True)]
    sizes = {"vocab_size": 4, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    rates = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    config = transformers.DistilBertConfig(**sizes, **rates, initializer_range=0.3)
    module = transformers.DistilBertForSequenceClassification(config)

    def scored(module, batch):
        assert isinstance(batch, transformers.BatchEncoding)
        outputs = module(**batch)
        return {"loss": outputs.loss, "accuracy": outputs.logits.argmax(1) == batch["labels"]}

    def tokenise(rows):
        return pad([tokenizer(row["text"]) | {"label": row["label"]} for row in rows])

    columns = np.arange(6) if from_dataset else {"text": np.array(TEXTS), "label": LABELS}
    data = fw.data.ClientData.from_arrays(columns, ["a"] * 6)
    options = {"dataset": items, "collate": pad} if from_dataset else {"collate": tokenise}
    model = Model.from_torch(module, scored, data.batch_type, **options)
    optimizer, total = SGD(module.parameters(), 0.1), 0
    found, metrics = trained(fed_avg(model, optimizer), data.batches(4), rounds=1)
    for batch in torch.utils.data.DataLoader(items, 4, collate_fn=pad):
        optimizer.zero_grad()
        (mean := module(**batch).loss).backward()
        optimizer.step()
        total += mean.item() * len(batch["labels"])
    assert_close(found, {name: x.detach().numpy() for name, x in module.named_parameters()})
    assert metrics["loss"] == pytest.approx(total / 6) and 0 <= metrics["accuracy"] <= 1
