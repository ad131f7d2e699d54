"""Programs that overflow Python's stack, or take exponential time, if they are treated naively."""

import os

import numpy as np
import pytest

import fedweave as fw
from fedweave.backends.shards import xla_routines

VECTOR = "float32[8]"
RAMP = np.arange(8, dtype=np.float32)
blend = fw.jax_computation(lambda x: x * 0.5 + x[::-1] * 0.5, VECTOR)
average = fw.jax_computation(lambda a, b: (a + b) / 2, VECTOR, VECTOR)


@pytest.fixture(autouse=True)
def usual_emitters(monkeypatch):
    """The older ones, which conftest.py chooses, take exponential time on these."""
    if "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]:
        monkeypatch.setitem(xla_routines._OPTIONS, "xla_cpu_use_fusion_emitters", True)


def repeat(function, value, count):
    for _ in range(count):
        value = function(value)
    return value


def chain(length):
    return fw.federated_computation(lambda x: repeat(blend, x, length), VECTOR)


def nested(depth):
    return repeat(lambda f: fw.federated_computation(lambda x: f(blend(x)), VECTOR), blend, depth)


def doubling(depth):
    def around(f):
        return fw.federated_computation(lambda x: average(f(x), f(x)), VECTOR)

    return repeat(around, blend, depth)


@pytest.mark.parametrize(
    ("shape", "size"), [(chain, 2000), (nested, 2000), (doubling, 2000), (chain, 25), (chain, 45)]
)
def test_alone_at_the_clients_and_in_a_loop(shape, size):
    local = shape(size)

    @fw.federated_computation(VECTOR, f"{{{VECTOR}}}@CLIENTS", f"{VECTOR}*")
    def everywhere(x, clients, sequence):
        at_clients = fw.federated_mean(fw.federated_map(local, clients))
        return local(x), at_clients, fw.sequence_sum(fw.sequence_map(local, sequence))

    np.testing.assert_allclose(everywhere(RAMP, [RAMP] * 3, [RAMP]), 3.5)


def test_the_reference_backend_nests_deeply_too():
    with fw.using(fw.backends.Reference()):
        np.testing.assert_allclose(nested(2000)(RAMP), 3.5)


def test_a_long_chain_of_maps_over_a_sequence():
    @fw.federated_computation(f"{VECTOR}*")
    def mapped(xs):
        return repeat(lambda xs: fw.sequence_map(blend, xs), xs, 2000)

    np.testing.assert_allclose(mapped([RAMP, RAMP]), np.full((2, 8), 3.5))
