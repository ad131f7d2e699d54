import math

import numpy as np
import pytest

import fedweave as fw


def test_noise_is_gaussian_and_independent():
    type_ = {"a": "float32[100,500]", "b": "float16[50000]", "c": "float32"}
    with fw.using(seed=0):
        noise = fw.federated_computation(lambda: fw.privacy.gaussian_noise(type_, 0.1))()
    assert [(x.shape, x.dtype) for x in noise.values()] == [
        (shape, np.float64) for shape in [(100, 500), (50_000,), ()]
    ]
    a, b = noise["a"].ravel() * 10, noise["b"] * 10
    quantiles = np.sort([(1 + math.erf(x / math.sqrt(2))) / 2 for x in (*a, *b)])
    assert abs(quantiles - np.linspace(0, 1, 100_000)).max() < 1.95 / np.sqrt(100_000)  # KS, 0.1%
    assert abs(np.corrcoef(a, b)[0, 1]) < 4 / np.sqrt(50_000)
    assert (a != a.astype(np.float32)).mean() > 0.99


def test_each_client_has_its_own_noise_and_scale(backend):
    draw = fw.federated_computation(
        lambda stddev: fw.privacy.gaussian_noise("float32[10000]", stddev, fw.CLIENTS),
        "{float32}@CLIENTS",
    )
    with fw.using(seed=0):
        noise = np.array(list(draw([1, 3, 0])))
    np.testing.assert_allclose(np.cov(noise), np.diag([1, 9, 0]), atol=0.12, rtol=0.06)


def test_unseeded_noise_is_never_repeated():
    draw = fw.federated_computation(lambda: fw.privacy.gaussian_noise("float32", 1))
    assert draw() != draw()


@pytest.mark.parametrize(("type_", "stddev"), [("float32[?]", 1), ("float32", -1)])
def test_bad_arguments(type_, stddev):
    with pytest.raises(fw.FedweaveError, match=r"known shape|stddev"):
        fw.federated_computation(lambda: fw.privacy.gaussian_noise(type_, stddev))
