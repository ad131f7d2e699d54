"""Checks both strategies against the reference on an accelerator, and times them there.

The yardstick is a plain PyTorch loop on the same device. The data is random, so nothing is
downloaded. It exits 1 if a check fails. The speeds have no target.
"""

import argparse
import copy
import os
import sys
from collections.abc import Iterator

import jax
import numpy as np
import torch
from jax.flatten_util import ravel_pytree

import fedweave as fw
from benchmarks import torch_rounds
from benchmarks.measuring import Row
from benchmarks.peers import torch_models
from benchmarks.plain_loop import plain_loop
from benchmarks.rounds import contender, dealt, race
from benchmarks.workloads import CNN, MLP, ResNet

# Each has its number of clients, who all train in every round.
WORKLOADS = {"mlp": (MLP, 200), "cnn": (CNN, 50), "resnet": (ResNet(), 20)}
SMALL = {"small": (CNN._replace(layers=[(3, 3, 1, 2), (392, 8), (8, 10)], batch=4), 3)}
STRATEGIES = "vmap", "loop"
CHECKED = 4  # clients, since the reference is slow


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try it on the CPU, with a tiny model")
    on_cpu = parser.parse_args().cpu
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.
    devices = (jax.devices("cpu")[0], torch.device("cpu")) if on_cpu else accelerator()
    print(f"JAX {jax.__version__} on {devices[0].device_kind}, PyTorch {torch.__version__}")
    met = True
    for name, (workload, clients) in (SMALL if on_cpu else WORKLOADS).items():
        print(name, flush=True)
        for row in compare(workload, clients, *devices):
            print(f"  {row}", flush=True)
            met &= row.met
    return met


def accelerator():
    """The first one, as JAX and as PyTorch know it."""
    faults = []
    if jax.default_backend() == "cpu":
        install = f'pip install "jax[cuda13]=={jax.__version__}"'
        faults.append(f"JAX finds no accelerator. For an NVIDIA GPU and its driver, run: {install}")
    if not torch.accelerator.is_available():
        faults.append("PyTorch finds no accelerator. Install the driver, and a build for it.")
    if faults:
        sys.exit("\n".join([*faults, "Without one, --cpu tries this command at a small size."]))
    return jax.devices()[0], torch.accelerator.current_accelerator()


def compare(workload, clients: int, device, torch_device) -> Iterator[Row]:
    rng, is_resnet = np.random.default_rng(0), isinstance(workload, ResNet)
    sizes = rng.integers(workload.batch // 2, 5 * workload.batch, clients)
    pixels = rng.random((sizes.sum(), *((1, 32, 32) if is_resnet else (784,))), np.float32)
    columns = {"x": pixels, "y": rng.integers(10, size=sizes.sum(), dtype=np.int32)}
    module = (torch_models.resnet if is_resnet else torch_models.image_model)(workload.params())
    data = dealt(columns, sizes)
    backends = {each: fw.backends.Compiled(strategy=each, devices=[device]) for each in STRATEGIES}

    def processes():
        ways = "Flax" if is_resnet else "JAX", "compiled"
        return {way: torch_rounds.fed_avg(way, workload, module, data.batch_type) for way in ways}

    # TF32 has 10 bits, and would hide a fault. Workers' threads see only the global setting.
    jax.config.update("jax_default_matmul_precision", "highest")
    cohort = data.select(range(min(CHECKED, clients))).batches(workload.batch)
    for way, (process, _) in processes().items():
        yield from checks(way, process, cohort, backends)
    jax.config.update("jax_default_matmul_precision", None)

    there = copy.deepcopy(module).to(torch_device, memory_format=torch.channels_last)
    contenders = {
        "plain": awaited(*plain_loop(there, columns, sizes, workload.batch, workload.rate))
    }
    ours = {}
    for way, (process, last_bias) in processes().items():
        first, advance = contender(process, data, workload.batch)
        for strategy, backend in backends.items():
            ours[name := f"{way}, {strategy}"] = process, last_bias
            contenders[name] = first, fw.using(backend)(advance)
    seconds, ends = race(contenders, [np.arange(clients)] * 2, passes=3)
    yield from torch_rounds.against_plain(ours, seconds, ends, targets={})


def checks(way: str, process, cohort, backends) -> Iterator[Row]:
    def update(backend):
        with fw.using(backend):
            start = process.initialize()
            ends = start, process.next(start, cohort)[0]
            before, after = (process.model.split(process.get_params(end))[0] for end in ends)
        return ravel_pytree(after)[0] - ravel_pytree(before)[0]

    expected = update(fw.backends.Reference())
    for strategy, backend in backends.items():
        gap = np.linalg.norm(update(backend) - expected) / np.linalg.norm(expected)
        with fw.using(backend):
            ran = fw.explain(process.next).phases[0].strategy
        yield Row(f"{way}, {strategy}: update off by", 100 * gap, 1, "%", ran)


def awaited(first, advance):
    """The contender, waiting for the device, which otherwise works on behind Python."""

    def waiting(start, ids):
        end = advance(start, ids)
        end[-1].cpu()
        return end

    return first, waiting


if __name__ == "__main__":
    sys.exit(not main())
