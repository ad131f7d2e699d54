"""A round of FedAvg on a PyTorch module, against the plain loop that one would write for it."""

from collections.abc import Iterator
from operator import itemgetter

import numpy as np
import optax
import torch

import fedweave as fw
from benchmarks.measuring import Row
from benchmarks.peers import torch_models
from benchmarks.plain_loop import plain_loop
from benchmarks.rounds import contender, dealt, race
from benchmarks.workloads import CNN, LINEAR, MLP, ResNet, Transformer, loss


def native() -> Iterator[Row]:
    for name, workload, target in ("linear", LINEAR, 1.3), ("mlp", MLP, 1.3), ("cnn", CNN, 1):
        targets = {"optax": target, "native": target}
        yield from compare(name, workload, image_model(workload), targets, passes=2)


def linear() -> Iterator[Row]:
    return compare("linear", LINEAR, image_model(LINEAR), {"compiled": 15}, passes=4)


def mlp() -> Iterator[Row]:
    return compare("mlp", MLP, image_model(MLP), {"compiled": 3.5}, passes=4)


def cnn() -> Iterator[Row]:
    return compare("cnn", CNN, image_model(CNN), {"compiled": 1.2}, passes=3)


def transformer() -> Iterator[Row]:
    targets = {"compiled": 1.6, "native": 1}
    return compare("transformer", Transformer(), Gpt(), targets, passes=1)


def resnet() -> Iterator[Row]:
    module = torch_models.resnet(ResNet().params()).to(memory_format=torch.channels_last)
    targets = {"compiled": 0.9, "native": 1, "Flax": 0.9}
    return compare("resnet", ResNet(), module, targets, passes=1)


def image_model(workload):
    return torch_models.image_model(workload.params())


class Gpt(torch.nn.Module):
    """A small GPT-2 over characters, without dropout."""

    def __init__(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
        zeros = "resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"
        self.gpt = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes, **dict.fromkeys(zeros, 0)))

    def forward(self, letters):
        return self.gpt(letters).logits


def fed_avg(way: str, workload, module, batch_type):
    """The process, and what finds the last bias among its parameters."""
    if way == "JAX":
        model = fw.learning.Model(workload.params(), loss, batch_type)
        return fw.learning.fed_avg(model, optax.sgd(workload.rate)), lambda params: params[-1][-1]
    if way == "Flax":
        from benchmarks.flax_resnet import from_flax

        model = from_flax(workload.params(), batch_type)
        return fw.learning.fed_avg(model, optax.sgd(workload.rate)), itemgetter("head.bias")
    model = fw.learning.Model.from_torch(
        module, torch_models.losses, batch_type, compile=way == "compiled"
    )
    own = torch.optim.SGD(module.parameters(), workload.rate)
    process = fw.learning.fed_avg(model, optax.sgd(workload.rate) if way == "optax" else own)
    return process, itemgetter([*module.named_parameters()][-1][0])


def compare(name: str, workload, module, targets: dict[str, float], passes: int) -> Iterator[Row]:
    """`targets` has the least speed for each way to run the workload, as `fed_avg` names them."""
    columns, (sizes, cohorts) = workload.columns(), workload.draw()
    data = dealt(columns, sizes)
    ours = {way: fed_avg(way, workload, module, data.batch_type) for way in targets}
    contenders = {way: contender(each, data, workload.batch) for way, (each, _) in ours.items()}
    contenders["plain"] = plain_loop(module, columns, sizes, workload.batch, workload.rate)
    for row in against_plain(ours, *race(contenders, cohorts, passes), targets):
        yield row._replace(what=f"{name}, {row.what}")


def against_plain(ours, seconds, ends, targets) -> Iterator[Row]:
    """From a race between the contender "plain" and `ours`, each of which `fed_avg` gave."""
    for way, (process, last_bias) in ours.items():
        speeds = np.divide(seconds["plain"], seconds[way])
        medians = " against ".join(f"{np.median(seconds[k]):.3g} s" for k in (way, "plain"))
        detail = f"{medians} in the plain loop, {len(speeds)} pairs"
        yield Row(f"{way}: speed", np.median(speeds), targets.get(way), "x", detail, at_least=True)
        params, _ = process.model.split(process.get_params(ends[way]))
        gap = abs(np.linalg.norm(last_bias(params)) / float(ends["plain"][-1].norm()) - 1)
        yield Row(f"{way}: bias_norm off by", 100 * gap, 1, "%")
