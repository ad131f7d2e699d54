"""Padded rows give the answer of the unpadded function, or are refused."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export, lax
from jax.extend.core import jaxprs_in_params

import fedweave as fw
from fedweave.kernels.jax.masking.padding import LiveRows, Unmaskable, live_size, padded_size
from fedweave.kernels.jax.masking.rules import RULES
from fedweave.kernels.jax.replay import replay
from tests.programs import assert_same

CAPACITY = 7
(B,) = export.symbolic_shape("b")
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((CAPACITY, 12)).astype(np.float32)
Y = np.array([2, 0, 2, 1, 3, 0, 1], np.int32)
W = RANDOM.standard_normal((12, 4)).astype(np.float32)
FILTER = RANDOM.standard_normal((2, 2, 2, 4)).astype(np.float32)
KEY = jax.random.key(0)
MODES = ("clip", "fill", "promise_in_bounds")
# In bounds; past the live rows but within the capacity; past both; and before the start.
PLACES = np.array([0, 5, 9, -20], np.int32)


def gradient(f):
    """The value and the gradients of `f(x, y, w)`, under a loss that weighs outputs unequally."""

    def case(x, y, w=W):
        return jax.value_and_grad(lambda x, w: jnp.sin(f(x, y, w)).mean(), (0, 1))(x, w)

    return case


def images(x):
    return x.reshape(-1, 2, 3, 2)


def convolve(x, w, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout, **options)


def pool(x, start, combine):
    return lax.reduce_window(images(x), start, combine, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")


def per_example_gradients(x, y):
    def loss(w, image):
        return jnp.sin(convolve(image[None], w)).sum()

    return jax.vmap(jax.grad(loss), (None, 0))(FILTER, images(x))


def recurrent(x, y, w):
    def step(state, column):
        state = jnp.tanh(state @ w[:4] + column[:, None] - state.mean(0))
        return state, state.sum(1)

    state, outputs = lax.scan(step, x @ w, x.T[:3], reverse=True)
    return state + outputs.T[:, :1]


def scatters(x, y, mode):
    values = x[:, 0]
    at = jnp.ones(3).at[y]
    into_rows = values.at[PLACES]
    return (
        [f(values, mode=mode) for f in (at.add, at.subtract, at.multiply, at.min, at.max)],
        into_rows.add(W[0], mode=mode),
        values.at[y + 2].add(values, mode=mode),
    )


@jax.custom_vjp
def centred(x):
    return x - x.mean(0)


centred.defvjp(lambda x: (centred(x), None), lambda _, g: (2 * g - g.mean(0),))


def contrastive(x, y, w):
    both = jnp.tanh(jnp.concatenate([x, jnp.cos(x)]) @ w)
    scores = jax.nn.log_softmax(both @ both.T - 9 * jnp.eye(both.shape[0]))
    first, second = jnp.split(scores, 2)
    return jnp.diagonal(first[:, x.shape[0] :]) * jnp.diagonal(second[:, : x.shape[0]])


def attention(x, y, w):
    """With time first and the heads folded into the rows, as PyTorch has it."""
    steps = x.reshape(-1, 3, 4).swapaxes(0, 1)
    heads = (steps.reshape(-1, 4) @ w[:4]).reshape(3, 2 * x.shape[0], 2).swapaxes(0, 1)
    weights = jax.nn.softmax(heads @ heads.mT)
    weights *= jax.random.bernoulli(KEY, 0.8, weights.shape)
    return (weights @ heads).swapaxes(0, 1).reshape(-1, 4).reshape(3, -1, 4).swapaxes(0, 1)


def halves(x, y, w):
    half = x.shape[0] // 2
    return jnp.concatenate([x[half:] @ w, w[:2], 2 * x[:half] @ w, x[::2, :4], x[:3, :4]])


MOVING = {
    "two views": gradient(contrastive),
    "attention": gradient(attention),
    "halves": gradient(halves),
    "neighbours": gradient(lambda x, y, w: jnp.concatenate([x[:1], x[1:] - 2 * x[:-1]]) @ w),
    "roll": gradient(
        lambda x, y, w: (x + 2 * jnp.roll(x, 1, 0) + jnp.roll(x, -3, 0) * jnp.roll(x, y[0], 0)) @ w
    ),
    "reverse": gradient(lambda x, y, w: (x + 2 * x[::-1] + jnp.flip(x)) @ w),
    "shuffle": gradient(lambda x, y, w: x * x[jnp.argsort(jax.random.uniform(KEY, y.shape))]),
    "sort": gradient(lambda x, y, w: jnp.sort(x @ w, 0)),
    "sort with ties": lambda x, y: (jnp.argsort(y), jnp.argsort(y, descending=True)),
    "top k": lambda x, y: [
        lax.top_k(v, k)
        for v in (x.T, y, jnp.where(y == 2, -jnp.nan, -jnp.inf))
        for k in (1, y.size, jax.core.min_dim(3, y.size))
    ],
    "hardest rows": gradient(lambda x, y, w: lax.top_k((x @ w).T, (y.size + 1) // 2)[0]),
    "pad and tile": lambda x, y: (
        jnp.tile(x, (2, 2)),
        jnp.tile(W[0], y.size),
        lax.pad(x, 7.0, [(2, -1, 1), (1, 0, 0)]),
        lax.pad(W[0], 7.0, [(y.size, 1, 0)]),
        lax.slice(x, (y.size - 1, 1), (y.size, 5), (1, 2)),
    ),
    "windows of rows": lambda x, y: [
        f(jnp.tile(x, (3, 1)), start)
        for start in ((y[0], y[3]), (99, 99), (-99, -99))
        for f in (
            lambda z, start: lax.dynamic_slice(z, start, (y.size, 3)),
            lambda z, start: lax.dynamic_update_slice(z, -x[:, :3], start),
        )
    ],
    "interleaving": lambda x, y: (
        x.T.reshape(-1),
        x.reshape(12, -1),
        (y[:, None] - 2 * y).reshape(-1),
        lax.reshape(x, (6, 2 * y.size), (1, 0)),
        x[1:].reshape(-1, 2, 6),
        x[:, :0].T.reshape(y.size, 0),
    ),
    "draws with the rows inside": lambda x, y: (
        jax.random.normal(KEY, (2, y.size, 3)),
        jax.random.bits(KEY, (y.size, y.size + 1), jnp.uint8),
        jax.random.key_data(jax.random.split(KEY, (2, y.size))),
        jax.vmap(lambda key: jax.random.bits(key, (2, y.size)))(jax.random.split(KEY, y.size)),
    ),
    "other sizes": lambda x, y: (jnp.ones(y.size + 1).sum(), jnp.asarray(-y.size // 3 % 5)),
}

CASES = {
    "elementwise": lambda x, y: (jax.nn.gelu(x), jnp.where(x > 0, x**2, 1), y % 3, 5 // y, y << 1),
    "iterative": lambda x, y: (
        [f(abs(x[:, 0]), 1.0) for f in (lax.igamma, lax.igammac, lax.igamma_grad_a)],
        lax.betainc(abs(x[:, 0]), 1.0, 0.5),
    ),
    "layout": lambda x, y: (x.T, x[:, None, :1].squeeze(2), jnp.arange(x.shape[0])),
    "bitcast": lambda x, y: lax.bitcast_convert_type(y, jnp.uint8),
    "float reductions": lambda x, y: [
        f(x, 0) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.std)
    ],
    "integer reductions": lambda x, y: (
        [f(-1 - y) for f in (jnp.sum, jnp.prod, jnp.max, jnp.argmax)],
        [f(y + 1) for f in (jnp.min, jnp.argmin)],
        [f(y + 4, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)],
    ),
    "boolean reductions": lambda x, y: [
        f(p) for f in (jnp.all, jnp.any, jnp.max, jnp.min) for p in (abs(y) < 9, abs(y) > 9)
    ],
    "ties with the identity": lambda x, y: jnp.argmax(x[:, 0] - jnp.inf),
    "cumulative": lambda x, y: [
        f(x, 0, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "sizes": lambda x, y: [jnp.asarray(n) for n in (x.size, 3 - 2 * x.shape[0], x.shape[0] ** 2)],
    "batch statistics": gradient(lambda x, y, w: (x - x.mean(0)) / (1 + x.var(0)) @ w),
    "pairs of rows": gradient(lambda x, y, w: jax.nn.softmax(x @ x.T) @ x @ w),
    "reshape": gradient(lambda x, y, w: (x.reshape(-1, 4) @ w.T).reshape(x.shape[0], 3, 12)),
    "reshape behind an axis": lambda x, y: x.reshape(-1, 3, 4).swapaxes(0, 1).reshape(3, -1),
    "convolution": gradient(lambda x, y, w: convolve(images(x), w[:8].reshape(2, 2, 2, 4))),
    "depthwise": gradient(
        lambda x, y, w: convolve(images(x), w[:4].reshape(2, 2, 1, 4), feature_group_count=2)
    ),
    "per-example gradients": per_example_gradients,
    "max pool": gradient(lambda x, y, w: pool(x, -jnp.inf, lax.max)),
    "min pool": lambda x, y: jax.jvp(lambda x: pool(x, jnp.inf, lax.min), [x], [x + 1]),
    "sum pool": gradient(lambda x, y, w: pool(x, 0.0, lax.add)),
    "columns": gradient(
        lambda x, y, w: jnp.concatenate([x[:, 1:5:2], lax.slice_in_dim(x, 1, 3, axis=1)], 1)
    ),
    "rearranged columns": lambda x, y: (
        jnp.split(x, 2, 1),
        jnp.stack(jnp.unstack(x, axis=1)),
        jnp.tile(x, (2, 1, 2)),
        jnp.pad(jnp.flip(x, 1), ((0, 0), (1, 2))),
        jnp.argsort(x, 1),
        lax.top_k(x, 2),
    ),
    "dynamic columns": gradient(lambda x, y, w: lax.dynamic_slice_in_dim(x, y.sum(), 2, 1)),
    "one row": gradient(lambda x, y, w: x[0] + 2 * x[-1] + lax.dynamic_index_in_dim(x, 5)),
    "take along axis": gradient(lambda x, y, w: jnp.take_along_axis(x @ w, y[:, None], 1)),
    "label of each row": gradient(lambda x, y, w: (x @ w)[jnp.arange(x.shape[0]), y]),
    "embedding": gradient(lambda x, y, w: w[y] + jnp.take(w, y.astype(jnp.uint8), 0)),
    "gather from rows": lambda x, y: [
        x.at[places].get(mode=mode)
        for mode in MODES
        for places in (PLACES, PLACES.astype(np.uint32), y + 2)
    ],
    **{f"scatter with {mode}": partial(scatters, mode=mode) for mode in MODES},
    "scatter with promises": lambda x, y: (
        jnp.zeros((9, 12))
        .at[jnp.arange(x.shape[0])]
        .set(x, unique_indices=True, indices_are_sorted=True)
    ),
    "set columns": gradient(lambda x, y, w: x.at[:, 1].set(w[0, 0]).at[0].set(w[:, 1])),
    "counts": lambda x, y: (jnp.bincount(y, length=4), jax.ops.segment_sum(x, y, 3)),
    "histogram": lambda x, y: jnp.histogram(x[:, 0], 3),
    "allocation": lambda x, y: jnp.empty(x.shape).at[:].set(jax.device_put(x)),
    "dropout": lambda x, y: (
        x * jax.random.bernoulli(KEY, 0.5, x.shape),
        jax.random.normal(KEY, (1, x.size)),
        jax.random.bits(KEY, x.shape, jnp.uint8),
    ),
    "a key for each row": lambda x, y: jax.vmap(
        lambda key, y: jax.random.uniform(jax.random.fold_in(key, y), (2,))
    )(jax.random.split(KEY, x.shape[0]), y),
    "nested calls": gradient(
        lambda x, y, w: jax.checkpoint(jax.jit(lambda x: jax.nn.relu(centred(x) @ w)))(x)
    ),
    "custom derivative, not taken": lambda x, y: centred(x),
    "size inside a call": lambda x, y: jax.jit(lambda: jnp.asarray(x.shape[0]))(),
    "scan": gradient(recurrent),
    "cond": gradient(lambda x, y, w: lax.cond(y.sum() > 2, lambda: centred(x), lambda: x) @ w),
    "platforms": lambda x, y: lax.platform_dependent(x, tpu=lambda x: x, default=centred),
    "while": lambda x, y: lax.while_loop(lambda x: abs(x).sum() < 99, lambda x: 2 * x, x),
    **MOVING,
}


def trace(f):
    rows = [jax.ShapeDtypeStruct((B, *x.shape[1:]), x.dtype) for x in (X, Y)]
    return jax.make_jaxpr(f)(*rows)


def masked(f):
    closed = trace(f)
    return lambda live, x, y: replay(closed, [x, y], {"b": LiveRows(x.shape[0], live)})


def spoiled(live, floats=np.nan, integers=(2**31 - 1, 1, -(2**31), 0)):
    x, y = X.copy(), Y.copy()
    x[live:], y[live:] = floats, np.resize(integers, CAPACITY - live)
    return np.int32(live), x, y


def assert_live_part(results, expected):
    for result, wanted in zip(results, jax.tree.leaves(expected), strict=True):
        assert result.dtype == wanted.dtype
        live = np.asarray(result)[tuple(map(slice, wanted.shape))]
        np.testing.assert_allclose(live, wanted, rtol=1e-4, atol=1e-5)


def primitives(jaxpr):
    """The primitives that see rows."""
    for eqn in jaxpr.eqns:
        if any(export.is_symbolic_dim(n) for v in eqn.invars + eqn.outvars for n in v.aval.shape):
            yield eqn.primitive.name
        for inner in jaxprs_in_params(eqn.params):
            yield from primitives(inner)


@pytest.mark.parametrize("name", CASES)
def test_padding_does_not_reach_live_results(name):
    run, expected = jax.jit(masked(CASES[name])), jax.jit(CASES[name])(X[:4], Y[:4])
    # A comparison hides NaN, so try huge numbers too.
    for floats in (np.nan, 1e30, -np.inf):
        assert_live_part(run(*spoiled(4, floats)), expected)


def test_every_rule_has_a_case():
    seen = {name for f in CASES.values() for name in primitives(trace(f).jaxpr)}
    assert set(RULES) - seen == set()


@pytest.mark.parametrize("live", [1, CAPACITY])
@pytest.mark.parametrize("name", ["label of each row", "one row", "neighbours", "halves", "roll"])
def test_one_live_row_and_no_padding(name, live):
    f = CASES[name]
    assert_live_part(jax.jit(masked(f))(*spoiled(live)), jax.jit(f)(X[:live], Y[:live]))


@pytest.mark.parametrize("wide", [False, True])
def test_dtypes_are_those_of_the_trace(wide):
    names = ["sizes", "label of each row", "counts", "dropout", "max pool", "windows of rows"]

    def f(x, y):
        return [CASES[name](x, y) for name in names]

    with jax.enable_x64(wide):
        run, expected = masked(f), jax.jit(f)(X[:4], Y[:4])
    with jax.enable_x64(True):
        results = jax.jit(lambda *args: jax.enable_x64(wide)(run)(*args))(*spoiled(4))
    assert_live_part(results, expected)


def test_independent_symbols():
    def f(p, q):
        return (p @ q.T).mean(), (p @ q.T).max(0)

    shapes = [jax.ShapeDtypeStruct((n, 12), X.dtype) for n in export.symbolic_shape("m, n")]
    rows = {"m": LiveRows(CAPACITY, jnp.int32(2)), "n": LiveRows(6, jnp.int32(5))}
    results = replay(jax.make_jaxpr(f)(*shapes), [spoiled(2)[1], spoiled(5)[1][:6]], rows)
    assert_live_part(results, f(X[:2], X[:5]))


@pytest.mark.parametrize(
    "names",
    [
        ["label of each row", "reshape", "convolution", "max pool", "dropout"],
        *(pytest.param([name], marks=pytest.mark.slow, id=name) for name in MOVING),
    ],
)
def test_export_with_a_symbolic_capacity(names):
    def f(x, y):
        return [CASES[name](x, y) for name in names]

    (capacity,) = export.symbolic_shape("capacity")
    shapes = [((), np.int32), ((capacity, 12), X.dtype), ((capacity,), Y.dtype)]
    exporter = export.export(jax.jit(masked(f)), platforms=["cpu", "cuda"])
    exported = exporter(*[jax.ShapeDtypeStruct(*shape) for shape in shapes])
    assert_live_part(exported.call(*spoiled(4)), jax.jit(f)(X[:4], Y[:4]))


def test_an_axis_is_long_enough_for_any_live_count():
    sizes = [B - 1, B * B - B, -3 % B, B - -1 % B, B - B // 2, 9 // B, jax.core.min_dim(B, 3)]
    for size, capacity in itertools.product(sizes, range(1, 9)):
        rows = [{"b": LiveRows(capacity, live)} for live in range(1, capacity + 1)]
        assert padded_size(size, rows[0]) >= max(1, *(live_size(size, each) for each in rows))
    with pytest.raises(Unmaskable, match="an axis of size"):
        padded_size(5 % (B - 1), rows[0])


def test_symbols_are_left_alone_without_rows():
    def f(x, y):
        return jnp.sort(x, 0)[1:], CASES["convolution"](x, y), CASES["scan"](x, y)

    closed = trace(f)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals]
    exported = export.export(jax.jit(lambda *args: replay(closed, args)))(*shapes)
    assert_live_part(exported.call(X, Y), jax.jit(f)(X, Y))


def test_printing_a_summary_is_allowed(capsys):
    jax.jit(masked(lambda x, y: jax.debug.print("{}", y.sum())))(*spoiled(4))
    jax.effects_barrier()
    assert capsys.readouterr().out == f"{Y[:4].sum()}\n"


def unpartitioned_draw(x, y):
    with jax.threefry_partitionable(False):
        return jax.random.bits(KEY, x.shape)


REFUSALS = [
    ("scatter along the rows", lambda x, y: x.at[1:].set(0.0)),
    ("fft of an array with rows", lambda x, y: jnp.fft.fft(x)),
    ("reduce_window_sum along", lambda x, y: lax.reduce_window(y, 0, lax.add, [3], [1], [(1, 1)])),
    ("conv_general_dilated along", lambda x, y: convolve(images(x).swapaxes(0, 1), FILTER)),
    ("comparing complex64", lambda x, y: lax.complex(x, x).max()),
    ("threefry", lambda x, y: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape)),
    ("jax_threefry_partitionable", unpartitioned_draw),
    ("scan along the rows", lambda x, y: lax.scan(lambda a, b: (a + b, a), 0, y)),
    ("each row", lambda x, y: jax.vmap(partial(lax.while_loop, lambda n: n < 3, jnp.square))(y)),
    ("debug_print", lambda x, y: jax.debug.print("{}", x)),
    ("pure_callback", lambda x, y: jax.pure_callback(np.sum, np.int32(0), y)),
    ("function of the rows", lambda x, y: jnp.ones(3).at[0].apply(lambda v: v * y.size)),
]


@pytest.mark.parametrize(("reason", "f"), REFUSALS)
def test_refusals(reason, f):
    with pytest.raises(Unmaskable, match=reason) as caught:
        jax.eval_shape(masked(f), *spoiled(4))
    lines = {line for each in (f, convolve) for *_, line in each.__code__.co_lines()}
    assert caught.value.location in {(__file__, line) for line in lines}


@pytest.mark.slow
def test_keras_augmentations_stay_in_the_compiled_loop(monkeypatch):
    from keras import Input, Sequential, layers

    # With three axes, a flip takes the batch for one image, and reverses the rows.
    changes = [layers.RandomFlip(), layers.Reshape((2, 3, 2)), layers.RandomFlip()]
    changes += [layers.RandomTranslation(0.4, 0.4), layers.Flatten(), layers.Dense(1)]
    model = fw.learning.Model.from_keras(
        Sequential([Input((4, 3)), *changes]),
        lambda module, batch: (module(batch["x"])[:, 0] - batch["y"]) ** 2,
        {"x": "float32[?,4,3]", "y": "int32[?]"},
    )
    process = fw.learning.fed_avg(model, optax.sgd(0.01))
    data = fw.data.ClientData.from_arrays({"x": X.reshape(-1, 4, 3), "y": Y}, clients=Y * 0)

    def trained(backend):
        with fw.using(backend, seed=0):
            return process.next(process.initialize(), data.batches(4))

    monkeypatch.delattr("fedweave.backends.shards.work.ClientWork._driven")
    assert_same(trained(fw.backends.Compiled(1)), trained(fw.backends.Reference()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two views", "attention", "roll", "sort", "hardest rows"])
def test_a_saved_program_keeps_the_masks(name, tmp_path):
    def local(x):
        return CASES[name](x, jnp.ones(x.shape[0], jnp.int32))[1][1]

    program = fw.federated_computation(
        lambda x: fw.federated_map(local, x), "{float32[?,12]}@CLIENTS"
    )
    fw.save(program, tmp_path / "program.fw")
    loaded, clients = fw.load(tmp_path / "program.fw"), [X[:1], X[1:], X[2:5]]
    assert "masked" in fw.explain(loaded).phases[0].strategy
    with fw.using(fw.backends.Compiled(1)):
        assert_live_part(loaded(clients), [*map(jax.jit(local), clients)])
