"""Every aggregator, several compositions of them, and the means to run one alone."""

import functools

import jax
import numpy as np

import fedweave as fw
from fedweave import aggregators as a

PLAIN = {
    "mean": a.mean(),
    "finite": a.finite(),
    "clipped": a.clipped(2.0),
    "adaptive_clipped": a.adaptive_clipped(2.0),
    "zeroed": a.zeroed(3.0),
    "adaptive_zeroed": a.adaptive_zeroed(1.0),
    "quantised": a.quantised(4),
    "top_k": a.top_k(0.3),
    "geometric_median": a.geometric_median(3),
    "median": a.median(),
    "trimmed_mean": a.trimmed_mean(0.2),
}
SECURE = {
    "secure": a.secure(8.0),
    "adaptive_over_secure": a.finite(
        a.adaptive_zeroed(inner=a.adaptive_clipped(2.0, a.secure(8.0)))
    ),
    "geometric_median_over_secure": a.geometric_median(2, a.secure(8.0, max_weight=10)),
}
PRIVATE = {
    "dp": a.dp(2.0, 0.5, 4),
    "dp_adaptive": a.dp_adaptive(2.0, 0.5, 4),
    "dp_ftrl": a.dp_ftrl(2.0, 0.5, 4, restart_every=6),
    "dp_over_quantised": a.finite(a.zeroed(9.0, a.dp(2.0, 0.5, 4, a.quantised(2)))),
    "dp_over_top_k": a.clipped(3.0, a.dp(2.0, 0.5, 4, a.clipped(1.9, a.top_k(0.5)))),
    "dp_over_secure": a.dp(2.0, 0.5, 4, a.secure(2.0, bits=4)),
    "dp_adaptive_over_secure": a.dp_adaptive(2.0, 0.5, 4, a.secure(4.0, bits=16)),
    "dp_ftrl_over_secure": a.dp_ftrl(2.0, 0.5, 4, a.secure(2.0)),
}
AGGREGATORS = PLAIN | SECURE | PRIVATE

# For those with no MapReduce form, the function whose docstring says why.
NO_MAP_REDUCE = {
    "geometric_median": a.geometric_median,
    "geometric_median_over_secure": a.geometric_median,
    "median": a.median,
    "trimmed_mean": a.trimmed_mean,
}

TYPE = fw.to_type({"b": "float32", "w": "float32[2,3]"})
ROWS = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
WEIGHTS = np.array([1, 2, 3, 4, 5], np.float32)


@functools.cache
def process_of(aggregator, type_=TYPE):
    """A round is `next(state, [(value, weight), ...]) -> (state, (result, metrics))`."""
    initialize = fw.federated_computation(lambda: aggregator.initialize(type_))

    @fw.federated_computation(initialize.type_signature.result, fw.at_clients((type_, "float32")))
    def next_round(state, sent):
        state, result, metrics = aggregator.aggregate(state, sent[0], sent[1])
        return state, fw.federated_zip((result, metrics or fw.federated_value({}, fw.SERVER)))

    return fw.IterativeProcess(initialize, next_round)


def cohort(rows, weights=None, type_=TYPE):
    rows = np.asarray(rows, np.float32)
    values = [{"b": x[0], "w": x[1:].reshape(2, 3)} for x in rows] if type_ == TYPE else rows
    return list(
        zip(values, np.ones(len(rows), np.float32) if weights is None else weights, strict=True)
    )


def vector(tree):
    return np.concatenate([[], *map(np.ravel, jax.tree.leaves(tree))])


def run(aggregator, rows, weights=None, rounds=1, type_=TYPE, seed=0):
    """Each round's result, as a vector, and its metrics."""
    process, outputs = process_of(aggregator, fw.to_type(type_)), []
    state = process.initialize()
    with fw.using(seed=seed):
        for _ in range(rounds):
            state, (result, metrics) = process.next(state, cohort(rows, weights, type_))
            outputs.append((vector(result), metrics))
    return outputs


def once(aggregator, rows, weights=None, **options):
    return run(aggregator, rows, weights, **options)[0]


def uploads(program):
    return [upload for phase in fw.explain(program).phases for upload in phase.uploads]


def upload_bytes(aggregator, type_):
    sent = uploads(process_of(aggregator, fw.to_type(type_)))
    return sum(item.bytes for upload in sent for item in upload.items)


def clip(rows, norm):
    lengths = np.linalg.norm(np.asarray(rows, float), axis=1, keepdims=True)
    return rows * (norm / np.maximum(lengths, norm))
