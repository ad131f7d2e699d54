"""The trajectories recorded from TensorFlow Federated."""

import functools

import optax
import pytest

import fedweave as fw
from tests.learning.problem import BATCH_SIZE, DATA, MODEL, VECTORS, assert_close, params_of

CASES = {case["name"]: case for case in VECTORS["cases"]}
AGGREGATORS = {
    "mean": fw.aggregators.mean,
    "clipped_mean": lambda clip: fw.aggregators.clipped(clip),
    "dp_fixed": fw.aggregators.dp,
    "dp_adaptive": fw.aggregators.dp_adaptive,
}


@functools.cache
def process_for(name):
    case = CASES[name]
    arguments = {
        f"{side}_optimizer": getattr(optax, given["name"])(**given["kwargs"])
        for side, given in case["optax"].items()
        if given
    }
    if "proximal_strength" in case:  # The recording has the opposite sign to the paper's.
        arguments["proximal_strength"] = -case["proximal_strength"]
    options = dict(case["aggregator"])
    aggregator = AGGREGATORS[options.pop("name")](**options)
    algorithm = getattr(fw.learning, case["algorithm"])
    return algorithm(MODEL, weighting=case["weighting"], aggregator=aggregator, **arguments)


@pytest.mark.parametrize("name", CASES)
def test_the_recorded_trajectories(backend, name):
    case, process = CASES[name], process_for(name)
    state = process.initialize()
    for expected in case["rounds"]:
        state, metrics = process.next(state, DATA.batches(BATCH_SIZE, epochs=case["epochs"]))
        assert_close(process.get_params(state), params_of(expected))
        if "next_clip" in expected:
            assert_close(metrics["next_clip"], expected["next_clip"])
        if case["aggregator"]["name"].startswith("dp_"):
            assert set(metrics) <= {"next_clip"}
        else:
            assert_close(metrics["loss"], expected["train_loss"])
            assert (metrics["num_examples"], metrics["num_non_finite"]) == (
                expected["num_examples"],
                0,
            )
