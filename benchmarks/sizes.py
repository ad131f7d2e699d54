"""Large models: start-up with many tensors, and memory with many weights.

Each figure comes from a process of its own, which has compiled and allocated nothing before.
"""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from benchmarks.measuring import Row, timed
from benchmarks.scale import megabytes

WIDTH, LAYERS = 2000, 6
MODEL_MB = 4 * LAYERS * WIDTH**2 / 1e6
AGGREGATORS = {
    "mean": fw.aggregators.mean,
    "DP": lambda: fw.aggregators.dp(1.0, 1.0, 4),
    "a secure sum": lambda: fw.aggregators.secure(1.0),
}


def tensors() -> Iterator[Row]:
    step, few, many = fresh(one_step, 300), fresh(start_up, 300), fresh(start_up, 1000)
    yield Row("300 tensors, over one jitted step", few / step, 4, "x", f"{few:.3g} s, {step:.3g} s")
    yield Row("1,000 tensors, over 300", many / few, 5, "x", f"{many:.3g} s")
    for name in "DP", "a secure sum":
        seconds = fresh(start_up, 300, name)
        yield Row(f"300 with {name}, over the mean", seconds / few, 2, "x", f"{seconds:.3g} s")


def copies() -> Iterator[Row]:
    for kind in "JAX", "native PyTorch", "compiled PyTorch":
        yield Row(f"{MODEL_MB:g} MB in {kind}", fresh(peak, kind), 12, "copies")
    for name, limit in ("DP", 16), ("a secure sum", 20):
        yield Row(f"  JAX with {name}", fresh(peak, "JAX", name), limit, "copies")


def fresh(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def clients(width, rows):
    x = np.random.default_rng(0).normal(size=(rows, width))
    return fw.data.ClientData.from_arrays({"x": x}, np.arange(rows) % 4)


def layers(count, width):
    rng = np.random.default_rng(1)
    weights = (rng.standard_normal((width, width), "f4") / width**0.5 for _ in range(count))
    return [(w, np.zeros(width, "f4")) for w in weights]


def loss(params, batch):
    x = batch["x"]
    for w, b in params:
        x += 0.1 * jnp.tanh(x @ w + b)
    return (x**2).mean(1)


def one_step(count):
    def step(params, batch):
        grads = jax.grad(lambda p: loss(p, batch).mean())(params)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    jax.block_until_ready(jnp.zeros(1))
    return timed(jax.jit(step), layers(count // 2, 8), {"x": np.ones((10, 8), "f4")})[0]


def start_up(count, aggregator="mean"):
    """From the weights to the end of the third round. The last batches are short."""
    data, params, nest = clients(8, 100), layers(count // 2, 8), AGGREGATORS[aggregator]()
    build = fw.learning.Model, fw.learning.fed_avg  # so that importing them is not timed
    jax.block_until_ready(jnp.zeros(1))
    start = time.perf_counter()
    process = build[1](build[0](params, loss, data.batch_type), optax.sgd(0.1), aggregator=nest)
    three_rounds(process, data, 10)
    return time.perf_counter() - start


def three_rounds(process, data, batch):
    state = process.initialize()
    for shuffle in None, 1, 2:
        state, _ = jax.block_until_ready(process.next(state, data.batches(batch, shuffle=shuffle)))


def peak(kind, aggregator="mean"):
    """Beyond the imports, and with the user's own copy of the model."""
    data, make = clients(WIDTH, 40), fw.learning.Model
    if kind != "JAX":
        import torch

        torch.optim.SGD([torch.zeros(1)])  # which imports much of PyTorch
    jax.block_until_ready(jnp.zeros(1))
    before = megabytes("VmRSS")
    if kind == "JAX":
        params = layers(LAYERS, WIDTH)
        model, optimizer = make(params, loss, data.batch_type), optax.sgd(0.1)
    else:
        module = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        model = make.from_torch(
            module,
            lambda module, batch: module(batch["x"]).square().mean(1),
            data.batch_type,
            compile=kind == "compiled PyTorch",
        )
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
    process = fw.learning.fed_avg(model, optimizer, aggregator=AGGREGATORS[aggregator]())
    with fw.using(fw.backends.Compiled(2)):
        three_rounds(process, data, 4)
    return (megabytes("VmHWM") - before) / MODEL_MB
