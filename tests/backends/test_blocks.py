"""The strategy for accelerators, on two devices that XLA makes of the CPU."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.backends import devices
from fedweave.backends.shards import blocks
from tests.learning import test_contract as contract
from tests.learning.problem import DATA, MODEL, assert_close

BLOCKS = fw.backends.Compiled(strategy="vmap", devices=jax.devices())


@pytest.fixture
def widths(monkeypatch):
    """Collects the width of each block that is traced."""
    seen, together = [], blocks.side_by_side
    monkeypatch.setattr(blocks, "side_by_side", lambda *a: seen.append(len(a[2])) or together(*a))
    return seen


def strategy(program, backend):
    with fw.using(backend):
        return fw.explain(program).phases[0].strategy


@pytest.mark.parametrize("name", contract.ARGUMENTS)
def test_every_algorithm(name, widths):
    backend = fw.backends.Compiled(1, strategy="vmap")
    contract.assert_same(
        contract.two_rounds(contract.plain(name), backend), contract.expected(name)
    )
    assert min(widths) > 1


def test_a_block_fits_the_devices_memory_and_holds_clients_of_like_length(widths, monkeypatch):
    sizes = np.tile([1, 9], 16)
    data = fw.data.ClientData.from_arrays(np.ones(sizes.sum()), np.repeat(np.arange(32), sizes))

    def step(total, batch):
        return total + jnp.outer(jnp.full(100, batch.sum()), jnp.ones(100)).max()

    @fw.federated_computation("{float32[?]*}@CLIENTS")
    def counted(cohort):
        return fw.federated_map(lambda batches: fw.sequence_reduce(batches, 0.0, step), cohort)

    cohort, asked = data.batches(1), []
    table = cohort.table
    monkeypatch.setattr(
        cohort, "table", lambda positions: asked.extend(positions) or table(positions)
    )
    monkeypatch.setattr(devices, "_HOST_BYTES", 250_000)
    with fw.using(fw.backends.Compiled(1, strategy="vmap")):
        assert counted(cohort) == data.sizes.tolist()
    assert 2 <= widths[0] <= 250_000 // 40_000
    assert data.sizes[asked].tolist() == [9] * 16 + [1] * 16


def test_shards_go_to_every_device_and_the_data_stays_there():
    data = DATA.take(np.arange(35))
    process = fw.learning.fed_avg(MODEL, optax.sgd(0.1))
    expected, before = process.next(process.initialize(), data.batches(4)), {*devices._resident}
    for _ in range(2):
        with fw.using(BLOCKS):
            assert_close(process.next(process.initialize(), data.batches(4)), expected)
    held = devices._resident.keys() - before
    assert sorted(device.id for _, device in held) == [0, 0, 1, 1]
    del data
    gc.collect()
    assert not held & devices._resident.keys()


def test_a_failed_check_is_raised():
    total = fw.federated_computation(lambda x: fw.federated_secure_sum(x, 7), "{int32}@CLIENTS")
    with fw.using(BLOCKS):
        assert total([1, 2, 3, 4, 5]) == 15
        with pytest.raises(ValueError, match="outside"):
            total([1, 2, 3, 4, 8])


def test_explain_says_which_and_a_loaded_program_falls_back(tmp_path):
    process = contract.plain("fed_sgd")
    assert strategy(process, fw.backends.Compiled()).startswith("one compiled loop, with short")
    assert strategy(process, BLOCKS) == "blocks of clients under vmap, with short batches masked"
    fw.save(process, tmp_path / "round.fw")
    loaded = fw.load(tmp_path / "round.fw")
    assert "one compiled loop, with short batches masked, and not vmap" in strategy(loaded, BLOCKS)
    contract.assert_same(contract.two_rounds(loaded, BLOCKS), contract.expected("fed_sgd"))


@pytest.mark.parametrize("options", [{"strategy": "pmap"}, {"devices": []}, {"devices": ["gpu"]}])
def test_mistakes(options):
    with pytest.raises(fw.FedweaveError, match=next(iter(options))):
        fw.backends.Compiled(**options)
