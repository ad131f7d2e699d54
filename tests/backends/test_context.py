"""`using`, entropy, and calls from threads and event loops."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedweave as fw
from fedweave.backends.context import current
from tests.backends.workloads import START, client_data, on_reference, training
from tests.programs import assert_same


@fw.federated_computation
def draws():
    fw.federated_entropy(fw.SERVER)
    server = fw.federated_entropy(fw.SERVER)
    first, second = (fw.federated_map(lambda x: x, fw.federated_entropy(fw.CLIENTS)) for _ in "ab")
    return server, first, second


def bits(backend=None, num_clients=3, **options):
    with fw.using(backend, num_clients=num_clients, **options):
        server, first, second = draws()
    return [tuple(pair) for pair in (server, *first, *second)]


def test_seeded_entropy_is_the_same_on_every_backend_and_differs_for_each_draw_and_client():
    expected = bits(fw.backends.Reference(), seed=1)
    assert len(set(expected)) == 7
    for workers in (1, 2, 4):
        assert bits(fw.backends.Compiled(workers), seed=1) == expected


def test_a_clients_entropy_does_not_depend_on_how_many_there_are():
    assert bits(num_clients=5000, seed=1)[:4] == bits(seed=1)[:4]


def test_each_call_takes_the_next_step(backend):
    with fw.using(seed=1, step=4):
        found = [bits(), bits(), bits(seed=2), bits()]
    assert found == [bits(seed=s, step=n) for s, n in [(1, 4), (1, 5), (2, 0), (1, 6)]]
    assert len({pair for call in found for pair in call}) == 28


def test_entropy_with_no_seed_is_fresh(backend):
    assert set(bits()).isdisjoint(bits())


def test_the_number_of_clients_comes_from_an_argument_before_the_block(backend):
    count = fw.federated_computation(lambda xs: fw.federated_client_index(), "{int32}@CLIENTS")
    with fw.using(num_clients=9):
        assert count([5, 5]) == [0, 1]
    with pytest.raises(ValueError, match="num_clients"):
        draws()


def test_a_block_ends_even_by_an_error_and_belongs_to_its_thread():
    outside = current()
    with pytest.raises(KeyError), fw.using(fw.backends.Reference()), ThreadPoolExecutor() as pool:
        assert pool.submit(current).result() is outside
        raise KeyError
    assert current() is outside


@pytest.mark.parametrize(
    "options", [{"backend": "ray"}, {"seed": -1}, {"seed": 0.5}, {"step": -1}, {"num_clients": "3"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(fw.FedweaveError), fw.using(**options):
        pass


def test_calls_from_several_threads_share_a_backend_and_a_cold_program():
    one_round, backend = training(), fw.backends.Compiled(2)
    cohorts = [client_data([3, 5 + k, 2], k).batches(4) for k in range(8)]

    def call(cohort):
        with fw.using(backend):
            return one_round(START, cohort)

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(call, cohorts))
    assert_same(found, [on_reference(one_round, START, cohort) for cohort in cohorts])


def test_calls_inside_an_event_loop_keep_each_tasks_own_seed(backend):
    async def task(seed):
        with fw.using(seed=seed):
            first = bits()
            await asyncio.sleep(0)
            return first, bits()

    async def main():
        return await asyncio.gather(task(1), task(2))

    assert asyncio.run(main()) == [(bits(seed=s), bits(seed=s, step=1)) for s in (1, 2)]


def test_random_delays_change_nothing():
    @fw.python_computation("float32", "uint32[2]", result="float32")
    def noisy(x, key):
        time.sleep(random.random() / 500)
        return x + np.random.default_rng(np.asarray(key)).normal()

    @fw.federated_computation("{float32}@CLIENTS")
    def noise(xs):
        each = fw.federated_map(noisy, (xs, fw.federated_entropy(fw.CLIENTS)))
        add = fw.jax_computation(lambda a, b: a + b, "float32", "float32")  # so that order shows
        return each, fw.federated_aggregate(each, 0.0, add, add, lambda x: x)

    def run(workers):
        with fw.using(fw.backends.Compiled(workers), seed=5):
            return noise(np.linspace(0, 1000, 23, dtype=np.float32))

    alone, shared = run(1), run(4)
    assert alone[0] == shared[0]
    assert_same(alone[1], shared[1])
    assert [run(4) for _ in range(5)] == [shared] * 5
