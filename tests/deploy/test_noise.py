"""Which programs take no seed, since it would decide their noise. No name plays a part."""

import jax
import pytest

import fedweave as fw
from fedweave.compiler.storage import files
from fedweave.deploy.protocol.programs import OfferedProgram


def gaussian_noise(key):
    return jax.random.bernoulli(key, shape=(2,)).astype("float32")


def unnamed(words):
    with jax.enable_x64(True):
        return words[0].astype("float64") + words[1] * 2.0**32


@pytest.mark.parametrize(
    ("draw", "is_noisy"),
    [
        (lambda x: fw.privacy.gaussian_noise({"a": "float32", "b": "int32[3]"}, 1.0), True),
        (lambda x: fw.privacy.sum_over_clients(x, clip=1.0, noise_multiplier=1.0), True),
        (lambda x: fw.federated_map(unnamed, fw.federated_entropy(fw.CLIENTS, (2, 5))), True),
        (lambda x: fw.federated_map(gaussian_noise, fw.federated_entropy(fw.CLIENTS)), False),
        (fw.federated_sum, False),
    ],
    ids=["gaussian_noise", "an operator", "the same under any name", "only its name", "none"],
)
def test_noise_is_told_by_its_structure(draw, is_noisy):
    program = fw.federated_computation("{float32}@CLIENTS")(lambda x: draw(x))
    file = b"".join(files.seal(program).pieces)
    assert OfferedProgram(file, files.supplier(program)).is_noisy == is_noisy
