"""Each rule agrees with PyTorch in value and gradient, on short batches and on batches of one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from fedweave.kernels.jax.masking.padding import LiveRows
from fedweave.kernels.jax.replay import replay
from fedweave.kernels.torch.calls import ModuleCall
from fedweave.kernels.torch.export import export
from fedweave.kernels.torch.lowering import Constants
from fedweave.kernels.torch.rules import RULES
from tests.kernels.torch.layer_cases import DRAWN, LAYERS
from tests.kernels.torch.tensor_cases import EXACT, TENSORS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
GROUPS = TENSORS | LAYERS | EXACT
CAPACITY = 4


def floats(seed, *shape):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 2, shape)
    return np.where(rng.random(shape) < 0.5, np.round(x * 2) / 2, x).astype(np.float32) + 0.0


W = floats(0, 4, 4, 3, 3) / 2
X, LABELS = floats(1, 3, 4, 6, 6), np.random.default_rng(2).integers(0, 4, (3, 6), np.int32)
X[0, 0, 0] = [0, 1, -1, 3, -3, 6]


def listed(found):
    return [*found] if isinstance(found, tuple | list) else [found]


def exported(function, weights, columns):
    module = torch.nn.ParameterList([torch.tensor(w) for w in weights])
    names = [name for name, _ in module.named_parameters()]
    bound = functools.partial(function, module)
    return export(
        ModuleCall("case", None, module, module.train, bound, names, [], columns), Constants()
    )


@functools.cache
def program(group):
    """One export for a group. Each case has its own copy of `x` and `w`, and so a gradient."""
    cases = GROUPS[group].values()

    def function(module, i, *xs):
        zero = 0 * module[-1].sum()  # so that `x` requires a gradient, as an activation does
        return [listed(f(x + zero, w, i)) for f, x, w in zip(cases, xs, module, strict=False)]

    columns = [((None, 6), torch.int64), *[((None, 4, 6, 6), torch.float32)] * len(cases)]
    return exported(function, [W] * (len(cases) + 1), columns)


def score(results, lib):
    """A number that depends on each float, in a way of its own."""
    floats = (y for y in results if "float" in str(y.dtype))
    return sum(lib.sin(y * 0.3 + at).sum() for at, y in enumerate(floats))


@functools.cache
def translated(group):
    """For 3 rows and for 1: each case's results, and its gradients for `x` and `w`."""
    count = len(GROUPS[group])

    def scored(xs, ws, i):
        found = program(group)([*ws, W, i, *xs], None)[0]
        return sum((score(results, jnp) for results in found), 0.0), found

    def run(x, i):
        gradients, found = jax.grad(scored, (0, 1), has_aux=True)([x] * count, [W] * count, i)
        return [*zip(found, *gradients, strict=True)]

    (rows,) = jax.export.symbolic_shape("rows")
    specs = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in (X, LABELS)]
    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*specs)
    if group in EXACT:
        return {live: jax.jit(run)(X[:live], LABELS[:live]) for live in (3, 1)}

    @jax.jit
    def padded(x, i, live):
        found = replay(jaxpr, [x, i], {"rows": LiveRows(CAPACITY, live)})
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def with_junk(x, live, junk):
        return np.concatenate([x[:live], np.full((CAPACITY - live, *x.shape[1:]), junk, x.dtype)])

    return {n: padded(with_junk(X, n, np.nan), with_junk(LABELS, n, 99), n) for n in (3, 1)}


def assert_close(found, expected, what):
    expected = expected.detach().numpy()
    found = np.asarray(found)[tuple(map(slice, expected.shape))]
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1e-3)
    tolerance = 2e-5 * scale if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, expected, 0, tolerance, err_msg=what)


@pytest.mark.parametrize(("group", "name"), [(g, name) for g in GROUPS for name in GROUPS[g]])
def test_a_rule_agrees_with_pytorch(group, name):
    for rows, cases in translated(group).items():
        found, dx, dw = cases[[*GROUPS[group]].index(name)]
        x, w = (torch.tensor(each, requires_grad=True) for each in (X[:rows], W))
        expected = listed(GROUPS[group][name](x + 0, w, torch.tensor(LABELS[:rows]).long()))
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"result {at}, with {rows} rows")
        (score(expected, torch) + 0 * x.sum() + 0 * w.sum()).backward()
        assert_close(dx, x.grad, f"the gradient of x, with {rows} rows")
        assert_close(dw, w.grad, f"the gradient of w, with {rows} rows")


@functools.cache
def drawing():
    def function(module, x):
        return {name: f(x).float() for name, f in DRAWN.items()}

    return exported(function, [], [((None, 2000), torch.float32)])


@functools.cache
def draws():
    """By two keys on 3 rows, and by the first of them on those rows padded."""

    def run(x, key):
        return drawing()([x], lambda: key)[0]

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2000"), np.float32)
    keys = jax.random.split(jax.random.key(0))
    jaxpr = jax.make_jaxpr(run)(spec, keys[0])
    padded = jax.jit(lambda x: replay(jaxpr, [x, keys[0]], {"rows": LiveRows(CAPACITY, 3)}))
    exact = map(functools.partial(jax.jit(run), np.ones((3, 2000), np.float32)), keys)
    return *exact, dict(zip(sorted(DRAWN), padded(np.ones((4, 2000), np.float32)), strict=True))


@pytest.mark.parametrize("name", DRAWN)
def test_a_draw_has_pytorchs_distribution_and_follows_the_key(name):
    found, other, padded = (np.asarray(each[name]) for each in draws())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = DRAWN[name](torch.ones(30, 2000)).float()
    assert drawing().graph.draws
    assert found.mean() == pytest.approx(expected.mean().item(), abs=0.08 * expected.std().item())
    assert found.std() == pytest.approx(expected.std().item(), rel=0.08)
    assert not np.array_equal(found, other)
    np.testing.assert_allclose(padded[:3], found, atol=1e-6)


def test_the_cases_reach_every_rule():
    graphs = [drawing().graph, *(program(group).graph for group in GROUPS)]
    assert RULES.keys() - {node.rule for graph in graphs for node in graph.nodes} == set()
