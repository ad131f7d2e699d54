import numpy as np
import pytest

import fedweave as fw

BACKENDS = [fw.backends.Reference(), *(fw.backends.Compiled(n) for n in (1, 2, 4))]
MOST = 2**31 - 1

mean = fw.federated_computation(lambda xs: fw.federated_mean(xs), "{float32}@CLIENTS")
total = fw.federated_computation(lambda ns: fw.federated_sum(ns), "{int32}@CLIENTS")
secure = fw.federated_computation(lambda ns: fw.federated_secure_sum(ns, 7), "{int32}@CLIENTS")
local_totals = fw.federated_computation(lambda ns: fw.sequence_sum(ns), "{int32*}@CLIENTS")


@fw.federated_computation("{int32[1]}@CLIENTS")
def selected(keys):
    limit, table = (fw.federated_value(x, fw.SERVER) for x in (3, np.arange(3, dtype=np.int32)))
    return fw.sequence_sum(fw.federated_select(keys, limit, table, lambda t, key: t[key]))


@pytest.fixture(params=BACKENDS, ids=repr)
def any_sharding(request):
    with fw.using(request.param):
        yield


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_mean_of_a_million_floats_is_accurate(workers):
    with fw.using(fw.backends.Compiled(workers)):
        assert mean([70.2] * 1_000_000) == np.float32(70.2)


def test_an_integer_sum_raises_exactly_when_the_total_does_not_fit(any_sharding):
    assert total([MOST, MOST, MOST, -MOST, -MOST]) == MOST
    with pytest.raises(ValueError, match="does not fit in int32"):
        total([MOST - 3, 1, 1, 1, 1])


def test_64_bit_sums_are_exact(any_sharding):
    wide = fw.federated_computation(lambda ns: fw.federated_sum(ns), "{int64}@CLIENTS")
    assert wide([2**63 - 1, 2**63 - 1, -(2**63), 1]) == 2**63 - 1
    with pytest.raises(ValueError, match="does not fit in int64"):
        wide([2**62, 2**62])


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize(
    ("computation", "good", "bad", "message"),
    [
        (secure, 7, 8, r"outside \[0, max_input\]"),
        (secure, 0, -1, r"outside \[0, max_input\]"),
        (selected, [2], [3], "key lies outside"),
        (local_totals, [MOST], [MOST, 1], "does not fit"),
    ],
)
def test_one_bad_client_raises_at_the_users_line(
    any_sharding, position, computation, good, bad, message
):
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        computation([bad if k == position else good for k in range(5)])
    assert caught.value.location.file == __file__
    assert "fw." in str(caught.value.location)
    computation([good] * 5)


def test_no_clients(any_sharding):
    assert total([]) == secure([]) == 0
    assert local_totals([]) == []
    with pytest.raises(ValueError, match="no clients"):
        mean([])


def test_a_result_cannot_be_used_to_change_the_program(backend):
    start = fw.federated_computation(lambda: fw.federated_value(np.zeros(2), fw.SERVER))
    with pytest.raises(ValueError, match="read-only"):
        start()[0] = 1
