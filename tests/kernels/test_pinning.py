"""A kernel means what it meant when it was traced, however often its Python runs again."""

import pytest

import fedweave as fw

SCALE = 2


def scaled(x, times=2):
    return scaled(x * SCALE, times - 1) if times else x


@pytest.mark.parametrize("member", ["int32[2]", "int32[?]"])
def test_a_loops_variable_keeps_its_value(backend, member, tmp_path):
    @fw.federated_computation(fw.at_clients(member))
    def add_up(values):
        for i in range(3):
            values = fw.federated_map(lambda x: x + 10**i, values)  # noqa: B023
        return fw.federated_sum(fw.federated_map(lambda x: x.sum(), values))

    fw.save(add_up, tmp_path / "program.fw")
    assert add_up([[0, 0]]) == fw.load(tmp_path / "program.fw")([[0, 0]]) == 222


def test_so_does_a_global_that_a_helper_reads(backend, monkeypatch):
    before = fw.jax_computation(lambda x: sum(scaled(x) for _ in range(1)), "int32[?]")
    monkeypatch.setitem(globals(), "SCALE", 3)
    after = fw.jax_computation(lambda x: scaled(x), "int32[?]")
    assert (before([1]), after([1])) == (4, 9)


def test_a_function_may_keep_count_of_its_own_runs():
    runs, shift = 0, 1

    def count(x):
        nonlocal runs
        runs += 1
        return x + shift

    kernel, shift = fw.jax_computation(count, "int32"), 5
    with fw.using(fw.backends.Reference()):
        assert [kernel(0), kernel(0), runs] == [1, 1, 3]
