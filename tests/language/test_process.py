import collections
import dataclasses

import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused

STATE = "int32@SERVER"
start = fw.federated_computation(lambda: fw.federated_value(0, fw.SERVER))


def test_a_process_advances_its_state(backend):
    @fw.federated_computation(STATE, "{int32}@CLIENTS")
    def step(state, data):
        return state + fw.federated_sum(data), data

    process = fw.IterativeProcess(start, step)
    state = process.initialize()
    for _ in range(2):
        state, _ = process.next(state, [1, 2])
    assert (state, str(process.state_type)) == (6, STATE)


@pytest.mark.parametrize(
    ("first", "declared"),
    [
        ((1, 2), "<int32,int32>"),
        (np.zeros(0, "int32"), "int32[?]"),
        ({"a": 1, "b": 2.0}, collections.OrderedDict(b=float, a=int)),
    ],
)
def test_the_state_may_be_the_whole_parameter(first, declared):
    step = fw.federated_computation(lambda state: state, declared)
    process = fw.IterativeProcess(fw.federated_computation(lambda: first), step)
    assert process.state_type == fw.to_type(declared)


@pytest.mark.parametrize(
    ("initialize", "step", "types", "phrase"),
    [
        (start, lambda s: s, ["float32@SERVER"], "as initialize gives it: expected float32"),
        (start, lambda s: fw.federated_broadcast(s), [STATE], "as next gives it"),
        (start, lambda s, x: (x, s), [STATE, float], "expected int32@SERVER, found float32"),
        (start, lambda: 1, [], "next must take the state"),
        (start, lambda s: s, [], "declared types"),
        (lambda: 0, lambda s: s, [int], "initialize must be a computation"),
        (fw.jax_computation(abs, int), lambda s: s, [int], "must take no argument"),
    ],
)
def test_state_types_must_agree(initialize, step, types, phrase):
    step = fw.federated_computation(step, *types)
    with refused(TypeError, phrase, line="IterativeProcess"):
        fw.IterativeProcess(initialize, step)


def test_the_field_of_the_state_that_disagrees_is_named():
    initialize = fw.federated_computation(lambda: {"n": 0, "w": 0.0})
    step = fw.federated_computation(lambda state: state, {"n": int, "w": "float32[2]"})
    with refused(TypeError, ".w: expected float32[2], found float32"):
        fw.IterativeProcess(initialize, step)


def test_a_process_has_no_model_aggregator_or_client_state_by_default():
    process = fw.IterativeProcess(start, fw.federated_computation(lambda state: state, STATE))
    assert (process.model, process.aggregator, process.initialize_client) == (None, None, None)
    with pytest.raises(AttributeError, match="agregator"):
        _ = process.agregator


def test_a_subclass_that_forwards_its_attributes_keeps_its_aggregator():
    class Wrapped(fw.IterativeProcess):
        def __init__(self, inner):
            self.inner = inner
            super().__init__(inner.initialize, inner.next)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    inner = fw.IterativeProcess(start, fw.federated_computation(lambda state: state, STATE))
    inner.aggregator = fw.aggregators.dp(1.0, 1.0, 4)
    assert fw.aggregators.is_private(Wrapped(inner).aggregator)
    assert Wrapped(inner).model is None


def test_a_subclass_may_be_a_dataclass_with_a_model():
    @dataclasses.dataclass
    class Own(fw.IterativeProcess):
        model: str
        rounds: int

    assert (Own("linear", 3).model, Own("linear", 3).aggregator) == ("linear", None)
