"""A round of FedAvg, ours and a user's own, against the hand-tuned baseline."""

import collections
from collections.abc import Iterator

import jax
import numpy as np
import optax

import fedweave as fw
from benchmarks.baseline import ByHand
from benchmarks.measuring import Row, timed
from benchmarks.workloads import CNN, LINEAR, MLP, RATE, Workload, fashion_mnist, loss


def linear() -> Iterator[Row]:
    return compare(LINEAR, passes=6)


def mlp() -> Iterator[Row]:
    return compare(MLP, passes=4)


def cnn() -> Iterator[Row]:
    return compare(CNN, passes=3)


def variants() -> Iterator[Row]:
    def private(model):
        noised = fw.aggregators.dp(1.0, 1.0, MLP.cohort)
        return fw.learning.fed_avg(model, optax.sgd(RATE), aggregator=noised)

    def proximal(model):
        return fw.learning.fed_prox(model, optax.sgd(RATE), proximal_strength=0.01)

    return against_fed_avg("mlp", MLP, {"DP": (1.15, private), "FedProx": (1.3, proximal)}, 6)


def compare(workload: Workload, passes: int) -> Iterator[Row]:
    columns, params = fashion_mnist(), jax.device_put(workload.params())
    sizes, cohorts = workload.draw()
    data = dealt(columns, sizes)
    model = fw.learning.Model(params, loss, data.batch_type)
    process, own = fw.learning.fed_avg(model, optax.sgd(RATE)), bare_operators(params, data)

    def batches(ids):
        return data.select(ids).batches(workload.batch)

    baselines = {"looped": (params, ByHand(columns, sizes, workload.batch, looped=True))}
    if workload is CNN:
        baselines["stepped"] = params, ByHand(columns, sizes, workload.batch, looped=False)
    ours = {
        "fed_avg": contender(process, data, workload.batch),
        "bare operators": (params, lambda p, ids: own(p, batches(ids), sizes[ids].tolist())),
    }
    seconds, ends = race(baselines | ours, cohorts, passes)
    ends["fed_avg"] = process.get_params(ends["fed_avg"])
    norms = {name: float(np.linalg.norm(end[-1][1])) for name, end in ends.items()}
    best = min(baselines, key=lambda name: np.median(seconds[name]))
    for name in ours:
        ratios = np.divide(seconds[name], seconds[best])
        medians = [f"{np.median(seconds[k]):.3g} s" for k in (name, best)]
        detail = f"{' against '.join(medians)} {best}, {len(ratios)} pairs"
        yield Row(f"{name}: round over baseline's", np.median(ratios), 1.25, "x", detail)
        gap, detail = (
            abs(norms[name] / norms[best] - 1),
            f"{norms[name]:.5f} against {norms[best]:.5f}",
        )
        yield Row(f"{name}: bias_norm off by", 100 * gap, 1, "%", detail)


def dealt(columns, sizes):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return fw.data.ClientData.from_arrays({k: v[: len(owners)] for k, v in columns.items()}, owners)


def against_fed_avg(name: str, workload: Workload, variants, passes: int) -> Iterator[Row]:
    """Other processes against FedAvg. A variant is a limit, and what makes one of a model."""
    sizes, cohorts = workload.draw()
    data = dealt(fashion_mnist(), sizes)
    model = fw.learning.Model(workload.params(), loss, data.batch_type)

    processes = {what: make(model) for what, (_, make) in variants.items()}
    processes["fed_avg"] = fw.learning.fed_avg(model, optax.sgd(RATE))
    contenders = {what: contender(each, data, workload.batch) for what, each in processes.items()}
    seconds, _ = race(contenders, cohorts, passes)
    for what, (limit, _) in variants.items():
        ratios = np.divide(seconds[what], seconds["fed_avg"])
        medians = " against ".join(f"{np.median(seconds[k]):.3g} s" for k in (what, "fed_avg"))
        detail = f"{medians}, {len(ratios)} pairs"
        yield Row(f"{name}: {what} over fed_avg", np.median(ratios), limit, "x", detail)


def contender(process, data, batch):
    def advance(state, ids):
        return process.next(state, data.select(ids).batches(batch))[0]

    return process.initialize(), advance


def race(contenders, cohorts, passes):
    """Each contender's times and last state. A contender is a first state and a round.

    They take turns at every round, in an order that reverses, so that drift falls on all alike.
    """
    for first, advance in contenders.values():
        timed(advance, advance(first, cohorts[0]), cohorts[1])
    seconds, order = collections.defaultdict(list), list(contenders)
    for _ in range(passes):
        states = {name: first for name, (first, _) in contenders.items()}
        for cohort in cohorts:
            order.reverse()
            for name in order:
                taken, states[name] = timed(contenders[name][1], states[name], cohort)
                seconds[name].append(taken)
    return seconds, states


def bare_operators(params, data):
    """The FedAvg of examples/01_own_fed_avg.py, with weights so that it does the same sums."""

    @fw.jax_computation
    def step(params, batch):
        grads = jax.grad(lambda p: loss(p, batch).mean())(params)
        return jax.tree.map(lambda p, g: p - RATE * g, params, grads)

    @fw.federated_computation
    def train(params, batches):
        return fw.sequence_reduce(batches, params, step)

    cohort_type = fw.at_clients(fw.SequenceType(data.batch_type))

    @fw.federated_computation(fw.at_server(fw.infer_type(params)), cohort_type, "{float32}@CLIENTS")
    def one_round(params, cohort, weights):
        trained = fw.federated_map(train, (fw.federated_broadcast(params), cohort))
        return fw.federated_mean(trained, weights)

    return one_round
