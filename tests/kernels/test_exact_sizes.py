"""Code that cannot be traced with a symbolic size runs at exact shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import fedweave as fw
from tests.language.checks import refused
from tests.programs import assert_same

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:The clients' work leaves the compiled loop")

# Some of these JAX refuses to trace, and for the others it guesses a branch.
LOCAL = {
    "len": lambda x: x.sum() / len(x),
    "order": lambda x: x.sum() if x.shape[0] > 2 else -x.sum(),
    "equality": lambda x: x.sum() if x.shape[0] == 1 else -x.sum(),
    "whole shape": lambda x: x.sum() if x.shape != (3,) else -x.sum(),
    "truth": lambda x: x.sum() if x.size % 2 else -x.sum(),
    "loop": lambda x: sum(k * x[k] for k in range(x.shape[0])),
    "permutation": lambda x: jax.random.permutation(KEY, x)[0],
}


def at_each_client(fn):
    return fw.federated_computation(lambda x: fw.federated_map(fn, x), "{float32[?]}@CLIENTS")


@pytest.mark.parametrize("name", LOCAL)
def test_it_gives_what_the_python_gives(backend, name):
    clients = [jnp.arange(1.0, n + 1) for n in (1, 2, 3)]
    assert at_each_client(LOCAL[name])(clients) == [LOCAL[name](x) for x in clients]


@pytest.mark.parametrize("name", LOCAL)
def test_explain_and_save_name_the_line(name, tmp_path):
    program = at_each_client(LOCAL[name])
    line = f"{__file__}:{LOCAL[name].__code__.co_firstlineno}"
    assert f"needs the exact size of a `?`, at {line}" in fw.explain(program).phases[0].strategy
    with refused(TypeError, "cannot be saved", "declare a fixed size", line=f'"{name}"') as caught:
        fw.save(program, tmp_path / "program.fw")
    assert "_Dim" not in str(caught.value)


def test_comparisons_that_hold_for_every_size_are_no_obstacle():
    def local(x):
        assert x.shape == (2 * x).shape and x.shape[0] != 0 and x.size and x.shape[0] > 0
        return x.sum()

    assert "masked" in fw.explain(at_each_client(local)).phases[0].strategy


def test_a_size_that_varies_is_unknown_in_the_type(backend):
    best = fw.jax_computation(
        lambda x: (lax.top_k(x, min(2, len(x)))[0], x.reshape(len(x), -1), x[0]), "int32[?]"
    )
    assert str(best.type_signature.result) == "<int32[?],int32[?,1],int32>"
    assert (best([4])[0].tolist(), best([4, 9, 5])[0].tolist()) == ([4], [9, 5])


def test_each_later_trace_is_checked_against_the_type(backend):
    kernel = fw.jax_computation(lambda x: x[:2] if len(x) == 3 else x[0], "int32[?]")
    with refused(TypeError, "expected int32, found int32[2]"):
        kernel([1, 2, 3])


def test_it_is_inlined(backend):
    inner = fw.jax_computation(LOCAL["equality"], "float32[?]")
    outer = fw.jax_computation(lambda x: 2 * inner(x), "float32[?]")
    assert (outer([3]), outer([3, 1])) == (6, -8)


def test_mistakes_are_still_found_when_it_is_built():
    def wrong(x):
        flat = x.reshape(len(x), -1)
        return flat @ jnp.ones(5)

    with refused(TypeError, "wrong fails on float32[?,2,2]", "(4,) and (5,)", line="flat @"):
        fw.jax_computation(wrong, "float32[?,2,2]")
    with refused(TypeError, "incompatible shapes", line="jnp.ones(8)"):
        fw.jax_computation(lambda x: x + jnp.ones(8), "float32[?]")


def test_a_change_in_what_it_reads_is_an_error(backend):
    scale = 2
    kernel = fw.jax_computation(lambda x: scale * x.sum() / len(x), "float32[?]")
    assert kernel([1, 3]) == 4
    scale = 3
    assert kernel([2, 4]) == 6
    with refused(ValueError, "shapes [3]", "has changed", line="len(x)"):
        kernel([1, 2, 3])


def errors(w, batch):
    return (batch["x"] @ w - batch["y"]) ** 2


def mixup(w, batch, *, key):
    order = jax.random.permutation(key, batch["y"].shape[0])
    return errors(w, {name: 0.7 * x + 0.3 * x[order] for name, x in batch.items()})


def hardest(w, batch):
    losses = errors(w, batch)
    return losses + lax.top_k(losses, min(2, losses.shape[0]))[0].mean()


def normal(w, batch):
    return -jax.scipy.stats.multivariate_normal.logpdf(batch["x"], w, jnp.eye(2) + 0.5)


LOSSES = {
    "len": lambda w, batch: errors(w, {**batch, "x": batch["x"].reshape(len(batch["x"]), -1)}),
    "mixup": mixup,
    "cumlogsumexp": lambda w, batch: lax.cumlogsumexp(errors(w, batch)),
    "hardest": hardest,
    "normal": normal,
}


def model_of(name):
    return fw.learning.Model(jnp.ones(2), LOSSES[name], {"x": "float32[?,2]", "y": "float32[?]"})


def clients_of(*sizes):
    numbers = np.random.default_rng(0).standard_normal((sum(sizes), 3)).astype(np.float32)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return fw.data.ClientData.from_arrays({"x": numbers[:, :2], "y": numbers[:, 2]}, clients=owners)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_model_trains_and_is_evaluated_on_uneven_clients(name):
    model, cohort = model_of(name), clients_of(1, 3, 4).batches(3)
    process, evaluate = fw.learning.fed_avg(model, optax.sgd(0.1)), fw.learning.evaluation(model)

    def outcome(backend):
        with fw.using(backend, seed=0):
            state, metrics = process.next(process.initialize(), cohort)
            params = process.get_params(state)
            return params, metrics, evaluate(params, cohort)

    expected = outcome(fw.backends.Reference())
    assert not np.allclose(expected[0], 1)
    assert_same(outcome(fw.backends.Compiled(2)), expected)


def test_full_batches_stay_in_the_compiled_loop(monkeypatch):
    monkeypatch.delattr("fedweave.backends.shards.work.ClientWork._driven")
    process = fw.learning.fed_avg(model_of("len"), optax.sgd(0.1))
    state, _ = process.next(process.initialize(), clients_of(3, 6).batches(3))
    assert not np.allclose(process.get_params(state), 1)


@pytest.mark.slow
def test_a_run_folder_needs_no_saved_program(tmp_path):
    process = fw.learning.fed_avg(model_of("len"), optax.sgd(0.1))
    fw.experiment.train(process, clients_of(2, 3), rounds=2, batch_size=3, out=tmp_path / "run")
    assert not np.allclose(fw.experiment.load_weights(tmp_path / "run", like=jnp.ones(2)), 1)
