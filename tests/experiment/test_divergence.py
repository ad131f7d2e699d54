"""A client that is left out of every round is not left out silently."""

import numpy as np
import optax
import pytest

import fedweave as fw


def run(spoiled, clients=9, algorithm=fw.learning.fed_avg, through=lambda p: p, **options):
    x, owners = np.ones((4 * clients, 2)), np.arange(4 * clients) % clients
    x[spoiled, 0] = np.nan
    data = fw.data.ClientData.from_arrays({"x": x}, [f"c{k}" for k in owners])
    model = fw.learning.Model(np.ones(2), lambda w, b: (b["x"] @ w) ** 2, data.batch_type)
    process = through(algorithm(model, optax.sgd(0.1), **options))
    return fw.experiment.train(process, data, 3, progress=False, seed=0)


@pytest.mark.parametrize("options", [{}, {"algorithm": fw.learning.scaffold, "num_clients": 9}])
def test_the_clients_are_named_once(options):
    with pytest.warns(UserWarning, match="Round 1 left out the clients 'c2', 'c7'") as said:
        result = run([2, 7], **options)
    assert len(said) == 1
    assert [row["num_non_finite"] for row in result.history] == [2, 2, 2]
    assert np.isfinite(result.params).all()


def test_of_many_only_the_first_are_named():
    with pytest.warns(
        UserWarning, match="7 of its 9 clients, among them 'c0'.*'c4', whose"
    ) as said:
        run([*range(7)])
    assert len(said) == 1


@pytest.mark.parametrize("loaded", [False, True])
def test_a_secure_sum_names_nobody(loaded, tmp_path):
    def through(process):
        return (
            fw.save(process, tmp_path / "p.fw") and fw.load(tmp_path / "p.fw")
            if loaded
            else process
        )

    with pytest.warns(UserWarning, match="left out 1 of its 9 clients, whose") as said:
        run([2], through=through, aggregator=fw.aggregators.secure(8.0))
    assert len(said) == 1


def test_under_dp_not_even_the_count_is_told(recwarn):
    result = run([2], aggregator=fw.aggregators.dp(1.0, 1.0, 9))
    assert not recwarn
    assert "num_non_finite" not in result.history[-1]
