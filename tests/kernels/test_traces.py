"""A kernel means what it meant when it was traced, however often its Python runs again."""

import functools
import types

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.kernels.base import Padded
from tests.language.checks import refused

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


class Settings:
    def __init__(self):
        self.scale, self.table, self.scalar = 2.0, np.full(3, 2, np.float32), np.array(2.0, "f4")

    def apply(self, x):
        return x * self.scale

    def change(self):
        self.scale = self.table[:] = self.scalar[...] = 3.0


def of_another_module(settings):
    return types.FunctionType(Settings.apply.__code__, {"__name__": "other"}).__get__(settings)


READERS = {
    "partial": lambda s: functools.partial(Settings.apply, s),
    "method": lambda s: s.apply,
    "another module": of_another_module,
    "array": lambda s: lambda x: (x[:, None] * s.table).mean(1),
    "scalar array": lambda s: lambda x: x * s.scalar,
    "array in a jit": lambda s: jax.jit(lambda x: (x[:, None] * s.table).mean(1)),
}


@pytest.mark.parametrize("reader", READERS)
def test_later_changes_are_not_seen(backend, reader, tmp_path):
    read = READERS[reader](settings := Settings())
    kernel = fw.jax_computation(lambda x: read(x).sum(), "float32[?]")
    each = fw.federated_computation(lambda x: fw.federated_map(kernel, x), "{float32[?]}@CLIENTS")
    settings.change()
    fw.save(kernel, tmp_path / "kernel.fw")
    assert each([[1], [1, 2, 3], [2, 2]]) == [2, 12, 8]
    for call in kernel, fw.load(tmp_path / "kernel.fw"):
        assert (call([1, 2]), call([])) == (6, 0)
    assert jax.jit(kernel)(jnp.ones(4)) == 8


def test_python_that_no_longer_runs_does_not_matter(backend):
    options = {"scale": 2}
    kernel = fw.jax_computation(lambda x: x * options["scale"], "int32[?]")
    options.clear()
    assert kernel([4]) == [8]


def test_an_empty_array_takes_its_own_branch_or_is_refused(backend):
    def mean(x):
        return scale * x.sum() / max(x.shape[0], 1)

    scale = 2.0
    first, second = (fw.jax_computation(mean, "float32[?]") for _ in range(2))
    assert first([]) == 0
    scale = 3.0
    assert second([1, 3]) == 4
    with refused(ValueError, "shapes [0]", "has changed"):
        second([])


def test_the_reference_shows_real_arrays_and_prints_once(capsys):
    @fw.jax_computation("int32[?]")
    def inner(x):
        if not isinstance(x, jax.core.Tracer):
            print("print", x)
        jax.lax.cond(x[0] > 0, lambda: jax.debug.print("debug {}", x), lambda: None)
        return x.sum()

    outer = fw.jax_computation(lambda x: inner(x + 1), "int32[?]")
    with fw.using(fw.backends.Reference()):
        assert outer([1, 2]) == 5
    jax.effects_barrier()
    assert capsys.readouterr().out == "print [2 3]\ndebug [2 3]\n"


def test_a_call_on_data_runs_inside_the_users_jit(backend):
    double = fw.jax_computation(lambda x: 2 * x, "int32")
    assert jax.jit(lambda x: x + double(3))(1) == 7


def test_a_callback_acts_once(backend):
    seen = []

    def record(x):
        return jax.experimental.io_callback(lambda x: seen.append(int(x)) or x, x, x)

    assert fw.jax_computation(record, "int32")(3) == 3 and seen == [3]


@pytest.mark.parametrize("member", ["float32[2]", "float32[?]"])
@pytest.mark.parametrize("reverse", [False, True])
def test_inlined_custom_derivatives_keep_a_loops_variable(member, reverse):
    kernels = []
    for i in 1, 2, 3:

        def local(x):
            if reverse:
                rounded = jax.custom_vjp(lambda x, n: jnp.round(x))
                rounded.defvjp(lambda x, n: (jnp.round(x), n), lambda n, g: (g * n * i, None))  # noqa: B023
            else:
                rounded = jax.custom_jvp(lambda x, n: jnp.round(x))
                rounded.defjvp(lambda x, t: (rounded(*x), t[0] * x[1] * i))  # noqa: B023
            steps = jax.jit(rounded)(x, jnp.full(x.shape, 10))
            return (steps + i * jax.nn.relu(x)).sum()  # noqa: B023

        kernels.append(fw.jax_computation(local, member))
    x = jnp.array([0.25, -0.25])
    assert [jax.grad(kernel)(x).tolist() for kernel in kernels] == [[11, 10], [22, 20], [33, 30]]
    outer = fw.jax_computation(jax.grad(kernels[1]), member)
    assert outer(x).tolist() == [22, 20]


def test_an_inlined_size_keeps_its_dtype(backend, tmp_path):
    inner = fw.jax_computation(lambda y: (y + y.shape[0]).sum(), "int32[?]")
    outer = fw.jax_computation(lambda y: inner(jnp.tile(y, 2)), "int32[?]")
    each = fw.federated_computation(lambda y: fw.federated_map(outer, y), "{int32[?]}@CLIENTS")
    fw.save(each, tmp_path / "each.fw")
    assert each([[1], [1, 2]]) == fw.load(tmp_path / "each.fw")([[1], [1, 2]]) == [6, 22]


def test_saving_runs_the_python_once_more(tmp_path):
    runs = []
    mean = fw.jax_computation(lambda x: runs.append(x) or x.mean(), "float32[?]")
    fw.save(mean, tmp_path / "mean.fw")
    assert len(runs) == 2


def test_the_compiled_backend_runs_the_python_once():
    runs = []

    def total(batch):
        runs.append(batch)
        return batch.x.sum() * batch.y.mean()

    kernel = fw.jax_computation(total, "<x=float32[?],y=float32[?]>")
    each = fw.federated_computation(
        lambda x: fw.federated_map(kernel, x), fw.at_clients(kernel.type_signature.parameter)
    )
    assert each([([1], [2]), ([1, 2], [3, 5])]) == [2, 12]
    assert each([([1], [2]), ([1, 2], [3])]) == [2, 9]
    assert kernel(([1, 2, 3], [1])) == 6 and len(runs) == 1


@pytest.mark.parametrize("padded", [False, True])
def test_constants_reach_the_outer_trace_as_they_are(padded):
    weights, table = jnp.ones((3, 500)), np.ones((500, 2), np.float32)

    def local(x):
        def step(total, _):
            return total + jax.jit(lambda: (weights @ table).sum())(), ()

        return x.sum() + jax.lax.scan(step, 0.0, length=2)[0]

    def constants():
        function = fw.jax_computation(local, "float32[?]")._expression.function
        with jax.enable_x64(True):
            stage = jax.make_jaxpr(lambda x, n: function.stage([Padded(x, n) if padded else x]))
            return {each.shape: each for each in stage(np.ones(4, "f4"), np.int32(2)).consts}

    first, second = constants(), constants()
    assert first[3, 500] is second[3, 500] is weights
    assert first[500, 2] is second[500, 2]


@pytest.mark.parametrize("rows", [1, 5])
def test_a_specialised_trace_gives_what_the_python_gives(rows):
    def local(x):
        gram = x @ x.T + jnp.eye(x.shape[0])
        summary = jax.ShapeDtypeStruct(x.shape[:1], x.dtype)
        return (
            jax.grad(lambda x: jnp.linalg.solve(gram, jnp.roll(x, 1, 0)).var())(x),
            jax.lax.scan(lambda last, row: (row, last / x.shape[0]), x[-1], x)[1],
            jax.pure_callback(lambda x: np.sum(x, 1), summary, x),
            jnp.searchsorted(jnp.arange(-1.0, 2.0), x[:, 1]),
            jnp.fft.fft(x).real[x.shape[0] // 2 :],
            x.at[1:].apply(jnp.sin),
        )

    x = np.random.default_rng(0).standard_normal((rows, 3)).astype(np.float32)
    kernel = fw.jax_computation(local, "float32[?,3]")
    assert kernel._expression.function.traces.obstacle is None
    for found, expected in zip(kernel(x), jax.jit(local)(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
