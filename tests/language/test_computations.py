import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused, run


@fw.jax_computation("float32")
def square(x):
    return x * x


@fw.federated_computation("(float32 -> float32)", "float32")
def twice(f, x):
    return f(f(x))


@fw.federated_computation("float32")
def adder(n):
    return fw.federated_computation(lambda x: x + n, "float32")


@fw.federated_computation("{float32}@CLIENTS", "float32@SERVER")
def share_over(readings, limit):
    over = fw.jax_computation(lambda x, limit: (x > limit).astype("float32"), float, float)
    return fw.federated_mean(fw.federated_map(over, (readings, fw.federated_broadcast(limit))))


def test_a_first_program(backend):
    signature = "(<readings={float32}@CLIENTS,limit=float32@SERVER> -> float32@SERVER)"
    assert str(share_over.type_signature) == signature
    assert share_over([68.0, 71.5, 70.2, 69.0], 70.0) == 0.5


def test_calls_inside_a_running_event_loop(backend):
    async def notebook():
        return share_over([1, 3], 2), share_over([1, 3], 0)

    assert asyncio.run(notebook()) == (0.5, 1)


def test_tracing_and_calls_from_several_threads(backend):
    def work(n):
        with fw.using(backend):
            return run(
                lambda x, y: share_over(x, y),
                [*share_over.type_signature.parameter],
                [1, 2, 3, 4],
                n,
            )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [1, 0.75, 0.5, 0.25]


def test_closures(backend):
    @fw.federated_computation("float32", "{float32*}@CLIENTS")
    def shifted(n, data):
        @fw.federated_computation
        def own(sequence):
            return fw.sequence_sum(fw.sequence_map(adder(square(n)), sequence))

        return fw.federated_map(own, data)

    assert shifted(3, [[1, 2], []]) == [21, 0]


def test_functions_as_arguments(backend):
    host = fw.python_computation(lambda x: x * x, result=float)
    for fn in (square, fw.jax_computation(jnp.square), lambda x: x * x, host):
        assert twice(fn, 3) == run(lambda x, fn=fn: twice(fn, x), float, 3) == 81

    def mapper(fns, xs):
        return fw.federated_map(fns.f, xs)

    assert run(
        mapper, [{"f": "(float32 -> float32)"}, "{float32}@CLIENTS"], {"f": square}, [2]
    ) == [4]
    with refused(TypeError, "expected (float32 -> float32), found int"):
        twice(1, 3)
    with refused(TypeError, "expected float32, found bool"):
        twice(lambda x: x > 0, 3)


def test_a_python_function_is_read_afresh_at_each_call():
    @dataclasses.dataclass
    class Scale:
        by: float

        def __call__(self, x):
            return x * self.by

    scale = Scale(2.0)
    assert twice(scale, 1) == 4
    scale.by = 3.0
    assert twice(scale, 1) == 9


def test_functions_as_results(backend):
    assert adder(1)(2) == run(lambda x: adder(x)(2), float, 1) == 3
    assert twice(adder(5), 0) == 10
    found = run(lambda x: {"f": adder(x), "x": square(x)}, float, 3)
    assert (found["f"](1), found["x"]) == (4, 9)
    assert fw.federated_computation(lambda: adder)()(1)(2) == 3


def test_only_inside_a_program_may_a_returned_function_close_over_client_data(backend):
    @fw.federated_computation("{float32}@CLIENTS")
    def over(readings):
        return fw.federated_computation(lambda limit: share_over(readings, limit), "float32@SERVER")

    assert run(lambda x, y: over(x)(y), [*share_over.type_signature.parameter], [1, 3], 2) == 0.5
    with refused(TypeError, "takes only tensors and functions"):
        over([1, 3])


def test_a_local_computation_is_inlined_in_another(backend):
    cube = fw.jax_computation(lambda x: square(x) * x)
    outer = fw.jax_computation(lambda x: jax.grad(cube)(x) + square(2), float)
    assert outer(3) == 31 and "square" not in str(outer)
    with refused(TypeError, "square's argument: expected float32, found float32[2]"):
        fw.jax_computation(lambda x: square(x), "float32[2]")


def test_a_local_computation_works_under_the_users_own_transformations():
    @dataclasses.dataclass
    class Point:
        x: float

    norm = fw.jax_computation(lambda point: square(point.x), Point(float))
    one = fw.jax_computation(lambda: 1.0)
    assert jax.jit(jax.grad(lambda x: norm(Point(x)) * one() * square(2)))(3.0) == 24
    assert jax.vmap(square)(jnp.arange(3.0)).tolist() == [0, 1, 4]
    assert jax.jit(lambda x: x * share_over([1, 3], 2))(4.0) == 2
    with refused(TypeError, "JAX tracer", "only a jax_computation"):
        jax.jit(lambda x: share_over([1.0], x))(1.0)


def test_inlining_keeps_a_custom_derivative():
    straight = jax.custom_jvp(lambda x: jnp.round(x))
    straight.defjvp(lambda primals, tangents: (jnp.round(*primals), tangents[0]))
    assert jax.grad(fw.jax_computation(lambda x: straight(x), float))(0.3) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, outer: x + outer,
        lambda x, outer: outer * x,
        lambda x, outer: jnp.add(x, outer),
        lambda x, outer: jnp.where(x > 0, outer, x),
        lambda x, outer: jax.lax.mul(x, outer),
        lambda x, outer: jnp.stack([outer, x]),
        lambda x, outer: outer.astype(int),
        lambda x, outer: square(outer),
        lambda x, outer: {"outer": outer},
    ],
)
def test_a_local_computation_cannot_close_over_a_value(use):
    with refused(TypeError, "Pass it in as an argument"):
        fw.federated_computation(
            lambda outer: fw.jax_computation(lambda x: use(x, outer))(1.0), float
        )


def test_a_local_computation_is_local():
    with refused(TypeError, "cannot be called inside a local one"):
        fw.jax_computation(lambda x: twice(square, x), float)
    with refused(TypeError, "cannot run inside a local computation"):
        fw.jax_computation(lambda x: fw.federated_value(x, fw.SERVER), float)
    with refused(TypeError, "federated_map"):
        fw.jax_computation(lambda x: x, "{float32}@CLIENTS")
    with refused(TypeError, "expected float32, found {float32}@CLIENTS", "federated_map"):
        fw.federated_computation(lambda x: square(x), "{float32}@CLIENTS")


def test_a_plain_function_of_a_sequence_is_traced_as_a_federated_one(backend):
    def total(data, start):
        return fw.sequence_reduce(data, start, lambda a, b: jnp.maximum(a, b))

    types = ["{int32*}@CLIENTS", "{int32}@CLIENTS"]
    assert run(lambda *x: fw.federated_map(total, x), types, [[1, 5], []], [2, 3]) == [5, 3]


def test_leading_unknown_sizes_are_tied_only_where_that_is_relied_on(backend):
    dot = fw.jax_computation(lambda x, y: y @ x, "float32[?,2]", "float32[?]")
    assert str(dot.type_signature.result) == "float32[2]"
    assert dot([[1, 2], [3, 4]], [1, 1]).tolist() == [4, 6]
    with refused(ValueError, "argument.x has 1 rows and argument.y has 2", line="dot("):
        dot([[1, 2]], [1, 1])

    join = fw.jax_computation(lambda x, y: jnp.concatenate([x, y]), "int32[?]", "int32[?]")
    assert str(join.type_signature.result) == "int32[?]"
    assert join([1], [2, 3]).tolist() == [1, 2, 3] and join([], [2]).tolist() == [2]


def test_a_broken_tie_names_the_client(backend):
    add = fw.jax_computation(lambda batch: (batch.x + batch.y).sum(), "<x=int32[?],y=int32[?]>")
    data = [[{"x": [1], "y": [1]}], [{"x": [1], "y": [1, 2]}]]

    def each(batches):
        return fw.sequence_map(add, batches)

    with refused(ValueError, "equal leading sizes", "client 1", line="sequence_map"):
        run(each, "{<x=int32[?],y=int32[?]>*}@CLIENTS", data)


def test_an_unknown_size_is_a_number_to_jax(backend):
    rows = fw.jax_computation(lambda x: (x.shape[0], x.sum() / x.shape[0]), "float32[?]")
    assert rows([1, 2, 6]) == (3, 3)


def test_64_bit_values_are_never_narrowed_and_no_setting_changes(backend):
    def wide(counts, weights):
        more = fw.federated_map(lambda n: n + 1, counts)
        return fw.federated_sum(more), fw.federated_max(counts), fw.federated_mean(weights)

    found = run(wide, ["{int64}@CLIENTS", "{float64}@CLIENTS"], [2**60, 1], [1 + 1e-12] * 2)
    assert found == (2**60 + 3, 2**60, 1 + 1e-12)
    assert fw.jax_computation(lambda: np.int64(2**40))() == 2**40
    assert fw.jax_computation(lambda x: x * jnp.ones(2), float)(1).dtype == "float32"
    assert not jax.config.jax_enable_x64 and jnp.ones(1).dtype == "float32"


def test_a_64_bit_result_stays_wide_in_a_narrow_caller(backend):
    big = fw.jax_computation(lambda n: n << 40, "int64")
    assert fw.jax_computation(lambda: big(1))() == 2**40


def test_a_wrong_structure_from_the_clients_is_found_while_tracing():
    apply = fw.jax_computation(lambda update: update["w"], {"w": "float32[2]", "b": float})

    def one_round(data):
        update = fw.federated_map(lambda x: {"w": x, "b": x}, data)
        return fw.federated_map(apply, fw.federated_mean(update))

    with refused(TypeError, ".w: expected float32[2], found float32", "Reshape", line="(apply,"):
        fw.federated_computation(one_round, "{float32}@CLIENTS")


def test_a_mistake_in_jax_code_names_its_line():
    def wrong(x):
        doubled = 2 * x
        return doubled @ jnp.ones(3)

    with refused(TypeError, "wrong fails on float32[2]", line="doubled @"):
        fw.jax_computation(wrong, "float32[2]")
    with refused(KeyError, "'z'", line='x["z"]'):
        fw.jax_computation(lambda x: x["z"], {"a": int})


def test_a_result_at_the_clients_reads_like_a_list(backend):
    step = fw.federated_computation(lambda x: x + 1, "{int32}@CLIENTS")
    found = step(step([1, 2, 3]))
    assert (len(found), found[-1], found[:2], list(found), found) == (
        3,
        5,
        [3, 4],
        *[[3, 4, 5]] * 2,
    )
    assert np.array(found).tolist() == [3, 4, 5]
