"""What holds for every aggregator, alone or composed."""

import numpy as np
import pytest

import fedweave as fw
from tests.aggregators import catalogue
from tests.aggregators.catalogue import AGGREGATORS, ROWS, WEIGHTS, cohort, process_of, vector

COHORTS = [cohort(ROWS, WEIGHTS), [], cohort(ROWS, 0 * WEIGHTS), cohort(ROWS[::-1], WEIGHTS)]


def outputs(process, backend=None):
    state, found = process.initialize(), []
    with fw.using(backend, seed=0):
        for sent in COHORTS:
            state, (result, metrics) = process.next(state, sent)
            found.append((vector(result), vector(metrics)))
    return found


def assert_same(found, expected):
    np.testing.assert_allclose(vector(found), vector(expected), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", AGGREGATORS)
def test_the_contract(name, tmp_path):
    process = process_of(AGGREGATORS[name])
    expected = outputs(process, fw.backends.Reference())
    assert_same(outputs(process), expected)

    fw.save(process, tmp_path / "round.fw")
    assert_same(outputs(fw.load(tmp_path / "round.fw")), expected)

    if name in catalogue.NO_MAP_REDUCE:
        assert "no MapReduce form" in " ".join(catalogue.NO_MAP_REDUCE[name].__doc__.split())
        with pytest.raises(fw.FedweaveError):
            fw.compiler.to_map_reduce_form(process)
    else:
        assert_same(outputs(fw.compiler.to_map_reduce_form(process).as_process()), expected)

    for result, _ in expected[1:3]:  # no clients, and no weight: only DP's noise
        assert result.all() if name in catalogue.PRIVATE else not result.any()


@pytest.mark.parametrize("name", AGGREGATORS)
def test_an_aggregator_is_as_protected_as_it_says(name):
    aggregator = AGGREGATORS[name]
    protections = {upload.protection for upload in catalogue.uploads(process_of(aggregator))}
    assert fw.aggregators.is_private(aggregator) == (name in catalogue.PRIVATE)
    assert fw.aggregators.is_secure(aggregator) == ("secure" in name)
    collects = name in ("median", "trimmed_mean")
    assert protections == {"secure" if "secure" in name else "collected" if collects else "plain"}


def test_the_catalogue_lists_every_aggregator():
    protocols = {"Aggregator", "BoundedAggregator", "WrappingAggregator"}
    helpers = protocols | {"is_private", "is_secure", "side_sum"}
    assert set(fw.aggregators.__all__) - helpers <= AGGREGATORS.keys()
