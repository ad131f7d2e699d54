"""Compilations and memory level off, and go when their program does."""

import gc
import sys
import weakref

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

import fedweave as fw
from tests.backends.workloads import START, client_data, rows, training

POPULATION = client_data(np.random.default_rng(0).integers(1, 30, 1000))


def fresh(sizes, rng):
    return client_data(sizes).batches(10)


def selected(sizes, rng):
    ids = rng.choice(POPULATION.client_ids, len(sizes), replace=False)
    return POPULATION.select(ids).batches(10, shuffle=int(rng.integers(1000)))


def listed(sizes, rng):
    batches = [rows(size) for size in range(11)]
    return [[batches[10]] * (size // 10) + [batches[size % 10 + 1]] for size in sizes]


def ragged(sizes, rng):
    return [np.ones(size, np.float32) for size in sizes]


def ragged_mean():
    @fw.federated_computation("float32[3]@SERVER", "{float32[?]}@CLIENTS")
    def mean(w, xs):
        return fw.federated_mean(fw.federated_map(lambda x: x.mean(), xs))

    return mean


def held():
    """Python's blocks, and the bytes of JAX's arrays."""
    gc.collect()
    return sys.getallocatedblocks(), sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize("clients", [fresh, selected, listed, ragged])
def test_200_rounds_of_fresh_clients(clients, compilations):
    one_round = ragged_mean() if clients is ragged else training()
    rng = np.random.default_rng(1)

    def rounds():
        for _ in range(100):
            one_round(START, clients(rng.integers(1, 30, rng.integers(80, 121)), rng))
        return len(compilations), *held()

    with fw.using(fw.backends.Compiled(2)):
        (early, blocks, arrays), (late, later_blocks, later_arrays) = rounds(), rounds()
    assert 0 < early == late <= 6
    assert later_blocks < blocks + 600  # caches of small objects are still filling
    assert later_arrays < arrays + 100  # not a byte a round; the last few may not be freed yet


def test_workers_share_one_compilation_of_the_loop(compilations):
    cohort = client_data([3, 5, 8, 2, 7, 7, 1, 9]).batches(4)

    def count(workers):
        one_round = training()
        before = len(compilations)
        with fw.using(fw.backends.Compiled(workers)):
            one_round(START, cohort)
        return len(compilations) - before

    count(1)
    assert count(4) == count(1) + 1  # which is the merge


def test_a_dropped_program_frees_what_was_compiled_for_it():
    class Owner:
        """Its kernel refers back to it, and so to the program."""

        def __init__(self):
            self.one_round = training(self.summary)

        def summary(self, errors):
            return errors.mean()

    def executables():
        gc.collect()
        return len(get_backend().live_executables())

    cohort = client_data([3, 5]).batches(4)
    training()(START, cohort)
    before, owner = executables(), Owner()
    owner.one_round(START, cohort)
    assert executables() > before
    alive = weakref.ref(owner)
    del owner
    assert executables() <= before
    assert alive() is None


def test_what_the_clients_kept_goes_after_the_last_phase_that_reads_it():
    made, alive = [], []

    @fw.python_computation("float32[?]", "float32", result="float32[?]")
    def renew(x, shift):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(result := x + shift))
        return result

    @fw.federated_computation("{float32[?]}@CLIENTS")
    def iterate(xs):
        for _ in range(6):
            total = fw.federated_sum(fw.federated_map(lambda x: x.sum(), xs))
            xs = fw.federated_map(renew, (xs, fw.federated_broadcast(total)))
        return xs

    iterate([[1.0, 2.0]])
    assert len(alive) == 6
    assert max(alive) <= 2
