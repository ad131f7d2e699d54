"""Replaying a jaxpr without rows gives what JAX gives, whether or not it is rewritten."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from fedweave.kernels.jax.masking.padding import LiveRows
from fedweave.kernels.jax.replay import replay

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def replayed(f, *args):
    closed = jax.make_jaxpr(f)(*args)
    return jax.jit(lambda *args: replay(closed, args))


def assert_same(f, *args, tolerance=1e-4):
    expected = jax.tree.leaves(jax.jit(f)(*args))
    for result, wanted in zip(replayed(f, *args)(*args), expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            np.asarray(result, float), np.asarray(wanted, float), tolerance, tolerance
        )


def with_gradients(f):
    def both(*args):
        out, pull_back = jax.vjp(f, *args)
        return out, pull_back(jnp.arange(1, out.size + 1).reshape(out.shape).astype(out.dtype) % 7)

    return both


def convolution(strides=(1, 1), padding="SAME", layout=NHWC, **options):
    options.update(window_strides=strides, padding=padding, dimension_numbers=layout)
    return partial(lax.conv_general_dilated, **options)


def max_pool(window, strides, padding="VALID", **options):
    return lambda x: lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **options)


IMAGES = (2, 7, 6, 4)
UNEVEN = {"padding": [(2, -1), (0, 3)], "lhs_dilation": (2, 1), "rhs_dilation": (1, 2)}
CONVOLUTIONS = {
    "plain": (convolution(), IMAGES, (3, 2, 4, 5)),
    "strided": (convolution((2, 3), "VALID"), IMAGES, (3, 2, 4, 5)),
    "dilated": (convolution(**UNEVEN), IMAGES, (3, 2, 4, 5)),
    "grouped": (convolution(feature_group_count=2), IMAGES, (3, 2, 2, 6)),
    "batch groups": (convolution(batch_group_count=2), (6, 5, 5, 3), (3, 2, 3, 4)),
    "depthwise": (convolution(feature_group_count=4), IMAGES, (3, 2, 1, 4)),
    "depthwise, dilated": (
        convolution((2, 3), feature_group_count=4, **UNEVEN),
        IMAGES,
        (3, 2, 1, 4),
    ),
    "depthwise, multiplied": (convolution(feature_group_count=4), IMAGES, (3, 2, 1, 8)),
    "channels first": (convolution(layout=None), IMAGES, (5, 7, 3, 2)),
    "odd layout": (convolution(layout=("WCNH", "OWIH", "CHWN")), IMAGES, (5, 2, 7, 3)),
    "no spatial axes": (convolution((), layout=None), (2, 3), (4, 3)),
    "1-D": (convolution((2,), layout=None), (2, 3, 9), (4, 3, 3)),
    "3-D": (convolution((1, 2, 1), layout=None), (2, 3, 4, 5, 4), (4, 3, 2, 2, 2)),
    "few weights": (convolution(), (2, 7, 6, 3), (3, 3, 3, 8)),
    "few weights, dilated": (convolution((2, 3), **UNEVEN), IMAGES, (3, 2, 4, 9)),
    "no images": (convolution(), (0, 7, 6, 4), (3, 2, 4, 5)),
}

POOLS = {
    "halving": max_pool((1, 2, 2, 1), (1, 2, 2, 1)),
    "padded": max_pool((1, 3, 4, 1), (1, 3, 4, 1), "SAME"),
    "channels first": max_pool((1, 1, 2, 3), (1, 1, 2, 3), "SAME"),
    "overlapping": max_pool((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    "with gaps": max_pool((1, 2, 1, 1), (1, 3, 4, 1)),
    "sliding": max_pool((1, 1, 2, 3), (1, 1, 1, 1), [(0, 0), (0, 0), (1, 0), (1, 1)]),
    "large": max_pool((1, 7, 6, 4), (1, 1, 1, 1)),
    "larger than the image": max_pool((1, 8, 1, 1), (1, 1, 1, 1)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_and_their_gradients(name):
    f, lhs, rhs = CONVOLUTIONS[name]
    assert_same(with_gradients(f), normal(*lhs), normal(*rhs))


@pytest.mark.parametrize("name", ["plain", "depthwise"])
def test_convolutions_keep_their_element_type(name):
    f, lhs, rhs = CONVOLUTIONS[name]
    args = [(30 * normal(*shape)).astype(np.int8) for shape in (lhs, rhs)]
    assert_same(partial(f, preferred_element_type=jnp.int32), *args, tolerance=0)


@pytest.mark.parametrize("padding", [[(2, 2), (2, -1)], [(-1, 1), (1, -1)], [(0, -2), (-1, 3)]])
@pytest.mark.parametrize(("stride", "precision"), [(1, "highest"), (2, "highest"), (1, None)])
def test_negative_padding_crops(padding, stride, precision):
    """Against NumPy, since XLA's own routine misreads some of these."""
    x, w = normal(1, 7, 8, 32) / 8, normal(5, 5, 32, 32) / 8
    padded = np.pad(x.astype(float), [(0, 0), *np.maximum(padding, 0), (0, 0)])
    kept = [slice(max(-low, 0), high if high < 0 else None) for low, high in padding]
    windows = np.lib.stride_tricks.sliding_window_view(padded[:, *kept], (5, 5), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], w)
    f = convolution((stride, stride), padding, precision=precision)
    np.testing.assert_allclose(replayed(f, x, w)(x, w)[0], expected, atol=2e-5)


@pytest.mark.parametrize("name", POOLS)
def test_max_pools_break_ties_as_xla_does(name):
    values = np.array([-np.inf, -np.inf, 0, 0, 1, 1, 1, np.nan], np.float32)
    x = np.random.default_rng(0).choice(values, IMAGES)
    assert_same(with_gradients(POOLS[name]), x, tolerance=0)


@pytest.mark.parametrize("option", ["base_dilation", "window_dilation"])
def test_dilated_max_pools(option):
    assert_same(max_pool((1, 2, 2, 1), (1, 2, 1, 1), **{option: (1, 2, 2, 1)}), normal(*IMAGES))


def network(x, w):
    return POOLS["halving"](jax.nn.relu(convolution()(x, w))).sum()


def step(x, w):
    return w - 0.01 * jax.grad(jax.checkpoint(network), 1)(x, w)


def counted(x, w, steps):
    return lax.fori_loop(0, steps, lambda _, w: step(x, w), w)


def with_reference(x, w):
    ref = jax.new_ref(w)

    def update(i, _):
        ref[...] = step(x, ref[...])

    lax.fori_loop(0, 2, update, None)
    return ref[...]


NESTINGS = {
    "scan": lambda x, w: lax.scan(lambda w, x: (step(x, w), network(x, w)), w, x[:, None]),
    "while": lambda x, w: counted(x, w, jnp.int32(2)),
    "batched while": lambda x, w: jax.vmap(partial(counted, x, w))(jnp.arange(3)),
    "cond": lambda x, w: lax.cond(x.sum() > 0, step, lambda x, w: -step(x, w), x, w),
    "mutable reference": with_reference,
    "nothing to rewrite": lambda x, w: (jax.nn.relu(x), jnp.linalg.inv(w[0, 0, :, :4]), 1, W),
}
X, W = normal(*IMAGES), normal(3, 2, 4, 5)


@pytest.mark.parametrize("name", NESTINGS)
def test_nested_jaxprs(name):
    assert_same(NESTINGS[name], X, W)


def test_results_are_arrays():
    results = replay(jax.make_jaxpr(lambda: (1, 2.0, W))(), [])
    assert all(isinstance(result, jax.Array) for result in results)
    assert [result.dtype for result in results] == [np.int32, np.float32, np.float32]


@pytest.mark.parametrize("name", ["scan", "while", "cond"])
def test_only_the_cpu_is_rewritten(name):
    def operations(f, platform):
        text = export.export(f, platforms=[platform])(X, W).mlir_module()
        return set(
            re.findall(r"select_and_scatter|reduce_window|dim_numbers = \S.*?->\[.*?\]", text)
        )

    f = NESTINGS[name]
    assert operations(replayed(f, X, W), "cuda") == operations(jax.jit(f), "cuda")
    assert operations(replayed(f, X, W), "cpu") == {
        "dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    }


LINES, VOLUMES = ("NHC", "HIO", "NHC"), ("NHWDC", "HWDIO", "NHWDC")
# The last number counts those that keep the plain sum, of the convolution and its two gradients.
TILED = {
    "3 by 3": (convolution(), (5, 12, 12, 24), (3, 3, 24, 32), 0),
    "5 by 5": (convolution(), (4, 9, 10, 64), (5, 5, 64, 72), 0),
    "uneven": (convolution(padding=[(3, 0), (1, 2)]), (3, 14, 11, 48), (4, 3, 48, 40), 0),
    "channels first": (
        convolution(padding="VALID", layout=None),
        (3, 32, 18, 14),
        (40, 32, 3, 3),
        0,
    ),
    "cropped": (convolution(padding=[(1, 1), (3, -1)]), (3, 16, 16, 32), (3, 3, 32, 32), 0),
    "1-D": (convolution((1,), layout=LINES), (3, 64, 96), (3, 96, 96), 0),
    "3-D": (convolution((1, 1, 1), layout=VOLUMES), (5, 8, 8, 8, 16), (3, 3, 3, 16, 16), 3),
    "strided": (convolution((1, 2)), (5, 12, 12, 24), (3, 3, 24, 32), 3),
    "one small image": (convolution(), (1, 4, 4, 32), (3, 3, 32, 32), 3),
    "a precision": (convolution(precision="highest"), (5, 12, 12, 24), (3, 3, 24, 32), 3),
}


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "name",
    [name if name == "3 by 3" else pytest.param(name, marks=pytest.mark.slow) for name in TILED],
)
def test_a_wide_convolution_is_taken_by_minimal_filtering(name):
    f, images, filters, plain = TILED[name]
    f, args = with_gradients(f), (normal(*images), normal(*filters))
    lowered = replayed(f, *args).lower(*args)
    assert lowered.as_text().count("stablehlo.convolution") == plain
    with jax.enable_x64(True):
        exact = jax.tree.leaves(jax.jit(f)(*(x.astype(float) for x in args)))
    for result, expected in zip(lowered.compile()(*args), exact, strict=True):
        assert_close(result, np.asarray(expected))


@pytest.mark.parametrize(
    ("size", "blank", "spoilt"), [(5, slice(3, 15), 16), (3, slice(2, 17), 20)]
)
def test_minimal_filtering_keeps_a_blank_at_zero_and_a_nan_within_its_tiles(size, blank, spoilt):
    """A ReLU's gradient tells zero from a rounding error."""
    x, w = np.zeros((1, 24, 16, 64), np.float32), normal(size, size, 64, 64)
    x[0, 0], x[0, 17 + (size == 3)], x[0, 23] = 1, 1, np.nan
    again = replayed(convolution(), x, w)
    [out] = again(x, w)
    assert "stablehlo.convolution" not in again.lower(x, w).as_text()
    assert (out[0, blank] == 0).all() and np.isnan(out[0, 23]).all()
    assert_close(out[0, :spoilt], convolution()(x, w)[0, :spoilt])


def test_other_platforms_keep_the_plain_convolution():
    f, images, filters, _ = TILED["3 by 3"]
    f, args = with_gradients(f), (normal(*images), normal(*filters))
    text = export.export(replayed(f, *args), platforms=["cuda"])(*args).mlir_module()
    assert text.count("stablehlo.convolution") == 3 and "stablehlo.while" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("exported", "capacity"), [(False, 9), (True, 9), (True, 2)])
def test_convolutions_of_a_short_batch(exported, capacity):
    """A chunk has four of these images. The first layer is unrolled, and the second is tiled."""

    def gradient(filters, x):
        def loss(filters):
            return jnp.tanh(convolution()(convolution()(x, filters[0]), filters[1])).mean()

        return jax.grad(loss)(filters)

    def masked(filters, x, live):
        return replay(closed, [*filters, x], {"b": LiveRows(x.shape[0], live)})

    filters, x = (normal(3, 3, 1, 24) / 3, normal(3, 3, 24, 32) / 15), normal(capacity, 12, 12, 1)
    traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 12, 12, 1"), x.dtype)
    closed, call = jax.make_jaxpr(gradient)(filters, traced), jax.jit(masked)
    if exported:
        call = jax.jit(export.export(call)(filters, traced, np.int32(0)).call)
    assert call.lower(filters, x, np.int32(1)).as_text().count("stablehlo.convolution") == 1
    for live in {1, capacity // 2 + 1, capacity}:
        padded = np.concatenate([x[:live], np.nan * x[live:]])
        results = call(filters, padded, np.int32(live))
        for result, expected in zip(results, gradient(filters, x[:live]), strict=True):
            assert_close(result, expected)


def test_chunks_of_padding_are_not_convolved():
    f, images, filters, _ = TILED["3 by 3"]
    x, w = normal(9, *images[1:]), normal(*filters)
    traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 12, 12, 24"), x.dtype)
    closed = jax.make_jaxpr(f)(traced, w)
    [out] = jax.jit(lambda *args: replay(closed, args, {"b": LiveRows(9, jnp.int32(3))}))(x, w)
    assert_close(out[:3], f(x[:3], w))
    assert not out[4:].any()
    # Without rows, every image counts, also where their number is symbolic.
    [out] = export.export(replayed(f, traced, w))(traced, w).call(x, w)
    assert_close(out, f(x, w))


@pytest.mark.slow
def test_clients_side_by_side_keep_their_own_live_counts():
    def masked(x, live):
        return replay(closed, [x, w], {"b": LiveRows(6, live)})[0]

    f, images, filters, _ = TILED["3 by 3"]
    gradient = jax.grad(lambda x, w: jnp.square(f(x, w)).mean(), 1)
    x, w, lives = normal(2, 6, *images[1:]), normal(*filters), np.int32([6, 2])
    traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 12, 12, 24"), x.dtype)
    closed = jax.make_jaxpr(gradient)(traced, w)
    for result, own, live in zip(jax.jit(jax.vmap(masked))(x, lives), x, lives, strict=True):
        assert_close(result, gradient(own[:live], w))


def test_symbolic_image_sizes():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n, h + 4, 6, 4"), np.float32)
    exported = export.export(replayed(step, shape, W))(shape, W)
    np.testing.assert_allclose(exported.call(X, W)[0], step(X, W), 1e-4, 1e-4)


@pytest.mark.parametrize(("inputs", "outputs"), [(100, 3), (3, 100), (20, 256)])
def test_the_gradient_of_a_lopsided_layer(inputs, outputs):
    layer, args = with_gradients(jnp.matmul), (normal(5, inputs), normal(inputs, outputs))
    assert_same(layer, *args)
    assert "optimization_barrier" in replayed(layer, *args).lower(*args).as_text()


def descend(w, x, update=lambda gradient: gradient):
    """Its backward pass has a product to unroll, and one to turn round."""
    layer, pull_back = jax.vjp(jnp.matmul, x, w)
    passed_on, gradient = pull_back(jnp.tanh(layer).astype(layer.dtype))
    return w - update(gradient), passed_on


@pytest.mark.parametrize(
    ("rows", "dtype", "update", "unrolled"),
    [
        (1, "float32", jnp.negative, True),
        (12, "float32", jnp.negative, True),
        (13, "float32", jnp.negative, False),
        (12, "float32", lambda gradient: gradient / jnp.abs(gradient).max(), False),
        (12, "bfloat16", jnp.negative, False),
    ],
)
def test_a_small_batchs_gradient_is_unrolled_if_it_is_read_once(rows, dtype, update, unrolled):
    f = partial(descend, update=update)
    args = jnp.asarray(normal(64, 128) / 8, dtype), jnp.asarray(normal(rows, 64), dtype)
    assert_same(f, *args, tolerance=1e-4 if dtype == "float32" else 0.1)
    assert ("stablehlo.while" in replayed(f, *args).lower(*args).as_text()) == unrolled


@pytest.mark.parametrize(("capacity", "live"), [(5, 3), (12, 12), (13, 13), (40, 33)])
def test_an_exported_step_keeps_only_the_product_that_suits_its_rows(capacity, live):
    def masked(w, x, live):
        return replay(closed, [w, x], {"b": LiveRows(x.shape[0], live)})

    w, x = normal(64, 128) / 8, normal(capacity, 64)
    traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 64"), x.dtype)
    closed, expected = jax.make_jaxpr(descend)(w, traced), descend(w, x[:live].copy())
    x[live:] = np.nan
    call = jax.jit(export.export(jax.jit(masked))(w, traced, np.int32(0)).call)
    compiled = call.lower(w, x, np.int32(live)).compile()
    weights, passed_on = compiled(w, x, np.int32(live))
    np.testing.assert_allclose(weights, expected[0], 1e-4, 1e-4)
    np.testing.assert_allclose(passed_on[:live], expected[1], 1e-4, 1e-4)
    assert compiled.as_text().count(" dot(") == (2 if capacity <= 12 else 3)


@pytest.mark.parametrize("live", [None, 2])
def test_a_recurrent_layers_gradient_is_summed_after_the_scan(live):
    def loss(w, x):
        def step(hidden, x):
            return jnp.tanh(hidden @ w + x), ()

        return lax.scan(step, x[:, 0], x.swapaxes(0, 1))[0].sum()

    w, x, gradient = normal(20, 20) / 5, normal(3, 7, 20), jax.grad(loss)
    expected, rows, traced = gradient(w, x[:live]), {}, x
    if live:
        x[live:], rows = np.nan, {"b": LiveRows(3, jnp.int32(live))}
        traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 7, 20"), x.dtype)
    again = jax.jit(lambda *args: replay(jax.make_jaxpr(gradient)(w, traced), args, rows))
    np.testing.assert_allclose(again(w, x)[0], expected, atol=1e-5)
    assert "tensor<21x20xf32>" in again.lower(w, x).as_text()
