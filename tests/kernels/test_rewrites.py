"""Replaying a jaxpr without rows gives what JAX gives, whether or not it is rewritten."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from fedweave.kernels.padding import Rows
from fedweave.kernels.replay import replay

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


WIDE = {
    "5 by 5": (convolution(), (2, 7, 6, 32), (5, 5, 32, 28), 18),
    "uneven": (convolution((1, 2), [(3, 0), (1, 2)]), (1, 12, 9, 40), (4, 4, 40, 40), 15),
    "3 by 3": (convolution(padding="VALID"), (1, 8, 8, 72), (3, 3, 72, 72), 12),
    "cropped": (convolution(padding=[(2, 2), (2, -1)]), (1, 7, 8, 32), (5, 5, 32, 28), 8),
    "a precision": (convolution(precision="highest"), (2, 7, 6, 32), (5, 5, 32, 28), 3),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_convolution_is_taken_by_minimal_filtering(name):
    f, images, filters, products = WIDE[name]
    f, args = with_gradients(f), (normal(*images) / 8, normal(*filters) / 8)
    assert_same(f, *args)
    assert replayed(f, *args).lower(*args).as_text().count("stablehlo.convolution") == products


def test_minimal_filtering_reads_nothing_outside_a_window():
    """So a blank stays exactly zero, which matters to a ReLU, and a NaN spreads no further."""
    x, w = np.zeros((1, 12, 6, 32), np.float32), normal(5, 5, 32, 32)
    x[0, 0], x[0, 9] = 1, np.nan
    [out] = replayed(convolution(), x, w)(x, w)
    assert np.isfinite(out[0, :3]).all() and (out[0, 3:7] == 0).all() and np.isnan(out[0, 7:]).all()


def test_minimal_filtering_of_a_short_batch_in_an_exported_step():
    def gradient(w, x):
        return jax.grad(lambda w: jnp.tanh(convolution()(x, w)).mean())(w)

    def masked(w, x, live):
        return replay(closed, [w, x], {"b": Rows(x.shape[0], live)})

    w, x = normal(5, 5, 32, 32) / 30, normal(3, 6, 5, 32)
    traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 6, 5, 32"), x.dtype)
    closed, expected = jax.make_jaxpr(gradient)(w, traced), gradient(w, x[:2].copy())
    x[2] = np.nan
    exported = export.export(jax.jit(masked))(w, traced, np.int32(0))
    np.testing.assert_allclose(exported.call(w, x, np.int32(2))[0], expected, atol=1e-7)
    assert exported.mlir_module().count("stablehlo.convolution") == 12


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
        return replay(closed, [w, x], {"b": Rows(x.shape[0], live)})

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
        x[live:], rows = np.nan, {"b": Rows(3, jnp.int32(live))}
        traced = jax.ShapeDtypeStruct(export.symbolic_shape("b, 7, 20"), x.dtype)
    again = jax.jit(lambda *args: replay(jax.make_jaxpr(gradient)(w, traced), args, rows))
    np.testing.assert_allclose(again(w, x)[0], expected, atol=1e-5)
    assert "tensor<21x20xf32>" in again.lower(w, x).as_text()
