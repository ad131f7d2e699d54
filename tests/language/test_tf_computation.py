import collections
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import fedweave as fw
from tests.language.checks import assert_same, refused

EXAMPLE = Path(__file__).parents[2] / "examples" / "07_from_tff.py"
Dataset = tf.data.Dataset
pytestmark = pytest.mark.usefixtures("tensorflow_may_run")


def at_clients(fn, type_):
    return fw.federated_computation(lambda x: fw.federated_map(fn, x), fw.at_clients(type_))


def summed(fn, type_):
    return fw.federated_computation(
        lambda x: fw.federated_sum(fw.federated_map(fn, x)), fw.at_clients(type_)
    )


def python(folder, code, **environment):
    (script := folder / "script.py").write_text(code)  # AutoGraph reads the source
    command, environment = [sys.executable, script], os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("spec", "notation"),
    [
        (tf.bfloat16, "bfloat16"),
        (tf.string, "str"),
        ((tf.int64, [None, 2]), "int64[?,2]"),
        ((tf.bool, tf.TensorShape([None])), "bool[?]"),
        ((tf.int32, tf.float32), "<int32,float32>"),
        ([("b", tf.int32), ("a", tf.TensorSpec([2], tf.string))], "<b=int32,a=str[2]>"),
        (tf.data.DatasetSpec({"x": tf.TensorSpec([None])}), "<x=float32[?]>*"),
        (
            tf.RaggedTensorSpec([2, None, None, 3], tf.int32, 2),
            "<flat_values=int32[?,3],nested_row_splits=<int64[?],int64[?]>>",
        ),
        (
            tf.SparseTensorSpec([None, 5]),
            "<indices=int64[?,2],values=float32[?],dense_shape=int64[2]>",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_specs_are_types(spec, notation):
    assert str(fw.to_type(spec)) == notation


def test_values_have_types():
    assert fw.TensorType(tf.float64, tf.TensorShape([None, 2])) == fw.to_type("float64[?,2]")
    found = fw.infer_type((tf.constant(["a"]), tf.Variable(1.0), Dataset.range(3).batch(2)))
    assert str(found) == "<str[1],float32,int64[?]*>"


def test_what_has_no_type_is_refused():
    with refused(TypeError, "type.x", "rank must be known"):
        fw.to_type({"x": tf.TensorSpec(None)})
    with refused(TypeError, "tf.qint8 is not one of the dtypes"):
        fw.to_type(tf.qint8)
    with refused(TypeError, "A shape must be a list"):
        fw.TensorType(tf.int32, tf.TensorShape(None))


def test_every_way_to_define_one(backend):
    @fw.tf_computation
    def seven():
        return {"b": 7, "a": tf.constant(2**40)}

    @fw.tf_computation
    def twice(x):
        return x + x

    @fw.tf_computation(tf.int32)
    @tf.function
    def magnitude(x):
        if x < 0:
            return -x
        return x

    assert_same(seven(), {"a": 2**40, "b": 7})
    assert (twice(2), twice(tf.constant("é")), twice(np.float64(1e300))) == (4, "éé", 2e300)
    assert (magnitude(-3), magnitude(x=tf.constant(4))) == (3, 4)
    rows = fw.tf_computation(lambda x, unused: tf.reduce_sum(x, 1), "float32[?,2]", "bool")
    assert str(rows.type_signature.result) == "float32[?]"
    assert rows([[1, 2], [3, 4]], True).tolist() == [3, 7]
    assert rows([], True).tolist() == []


def test_they_nest_and_gradients_pass_through(backend):
    square = fw.tf_computation(lambda x: x * x, tf.float32)
    plus = fw.tf_computation(lambda x, y: x + y)

    @fw.tf_computation(tf.float32)
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = plus(square(x), square(2.0))
        return y, tape.gradient(y, x)

    assert slope(3.0) == (13, 6)
    assert fw.jax_computation(lambda x: square(x) + 1, "float32")(3.0) == 10


def test_jax_code_calls_one_at_exact_shapes():
    total = fw.tf_computation(lambda x: tf.reduce_sum(x), "float32[?]")
    assert fw.jax_computation(lambda x: 2 * total(x), "float32[?]")([1, 2]) == 6


def test_what_cannot_nest_is_refused():
    in_jax = fw.jax_computation(jnp.sin, "float32")
    with refused(TypeError, "sin is no tf_computation", line="in_jax(x)"):
        fw.tf_computation(lambda x: in_jax(x), tf.float32)
    with refused(TypeError, "Pass it in as an argument"):
        fw.federated_computation(lambda v: fw.tf_computation(lambda x: x * v)(v), "float32")
    with refused(TypeError, "federated_map"):
        fw.tf_computation(lambda x: x, "float32@SERVER")


def test_a_struct_with_no_container_suits_tensorflow():
    @fw.tf_computation("<a=int32,b=int32>*")
    @tf.function
    def last(pairs):
        found = fw.Struct(a=0, b=0)
        for pair in pairs:
            found = tf.nest.map_structure(tf.negative, pair)
        return found.b

    assert last([(1, 2), (3, 4)]) == -4


@pytest.mark.parametrize("sequence", [False, True], ids=["compiled", "host"])
def test_variables_last_for_one_call(backend, sequence):
    @fw.tf_computation("int64*" if sequence else "int64[2]")
    def total(numbers):
        made = []

        @tf.function
        def add():
            for number in numbers:
                if not made:  # as an optimizer builds its state, at the first step
                    made.append(tf.Variable(tf.constant(100, tf.int64)))
                made[0].assign_add(number)

        add()
        return made[0]

    clients = [[k, 1] for k in range(6)]
    assert at_clients(total, total.type_signature.parameter)(clients) == list(range(101, 107))


def test_data_sets_are_sequences_for_any_computation(backend):
    totals = fw.federated_computation(fw.sequence_sum, "{int32*}@CLIENTS")
    unsized = Dataset.range(5).filter(lambda x: x % 2 == 0)
    assert totals([Dataset.range(4), unsized, Dataset.range(0)]) == [6, 6, 0]
    with refused(ValueError, "argument[0]", "never ends"):
        totals([Dataset.range(2).repeat()])


def test_data_sets_go_in_and_out(backend):
    element = collections.OrderedDict(words=tf.TensorSpec([None], tf.string), n=[tf.int32])

    @fw.tf_computation(fw.SequenceType(element))
    def joined(lines):
        return lines.map(lambda line: (tf.strings.reduce_join(line["words"]), line["n"][0] + 1))

    assert str(joined.type_signature.result) == "<str,int32>*"
    clients = [[(["a", "é"], [1]), ([], [2])], []]
    found = at_clients(joined, joined.type_signature.parameter)(clients)
    assert found == [[("aé", 2), ("", 3)], []]
    with refused(ValueError, "never ends"):
        fw.tf_computation(lambda: Dataset.range(2).repeat())()


def test_a_plain_loop_over_a_data_set_ends():
    @fw.tf_computation("int32*")
    def total(numbers):
        found = tf.Variable(0)
        for number in numbers:
            found.assign_add(number)
        return found

    assert total([1, 2, 3]) == 6


def test_bytes_that_are_no_text_survive():
    same, length = (
        fw.tf_computation(tf.identity, tf.string),
        fw.tf_computation(lambda s: tf.strings.length(s)),
    )
    assert length(same(tf.constant(b"\xff\x00\xfe\x00"))) == 4


def test_ragged_and_sparse_tensors_go_in_and_out(backend):
    rows = tf.ragged.constant([[1, 2], [], [3]])
    doubled, totals = fw.tf_computation(lambda r: (r * 2, tf.reduce_sum(r, 1)))(rows)
    assert_same(doubled, fw.Ragged(np.array([2, 4, 6]), [np.array([0, 2, 2, 3])]))
    assert totals.tolist() == [3, 0, 3]
    sparse = fw.tf_computation(lambda x: tf.sparse.from_dense(x), "int32[3]")([0, 5, 0])
    assert_same(sparse, fw.Sparse(*map(np.array, ([[1]], [5], [3]))))
    dense = fw.tf_computation(lambda s: tf.sparse.to_dense(s))
    assert dense(sparse).tolist() == dense(tf.SparseTensor([[1]], [5], [3])).tolist() == [0, 5, 0]
    assert fw.jax_computation(lambda r: r.flat_values.sum())(rows) == 6
    with refused(ValueError, "inside the dense_shape"):
        dense(tf.SparseTensor([[3]], [5], [3]))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: tf.size(tf.unique(x)[0]), 3),
        (lambda x: tf.reduce_sum(tf.range(x[0])), 4),
        (lambda x: tf.strings.length(tf.as_string(x[0] * 5)), 4),
        (lambda x: tf.ensure_shape(tf.numpy_function(np.max, [x], tf.int32), []), 5),
    ],
)
def test_what_xla_cannot_take_runs_on_the_host(fn, expected):
    total = summed(fw.tf_computation(fn), "int32[2]")
    assert "the host kernel" in str(fw.explain(total))
    assert total([[2, 2], [3, 1]]) == expected


def test_short_batches_are_exact(backend):
    spread = fw.tf_computation(lambda s, x: s + tf.math.reduce_variance(x), "float32", "float32[?]")
    total = fw.federated_computation(
        lambda data: fw.federated_sum(fw.sequence_reduce(data, 0.0, spread)),
        "{float32[?]*}@CLIENTS",
    )
    for clients in [[[1, 2, 6], [4, 8]], [[3, 3, 9]]], [[[1, 2, 6]], [[3, 3, 9]]]:
        assert total(clients) == pytest.approx(sum(np.var(b) for c in clients for b in c))
    assert "at exact shapes where sizes differ" in str(fw.explain(total))


def test_assertions_are_kept(backend):
    @fw.tf_computation(tf.int32)
    def positive(x):
        tf.debugging.assert_positive(x, "too low")
        return x

    with refused(ValueError, "too low", "at client 1", line="assert_positive"):
        at_clients(positive, tf.int32)([1, 0])


def test_errors_name_the_line(backend):
    def plain(x):
        return tf.matmul(x, x)

    for fn in plain, tf.function(plain):
        with refused(TypeError, "plain fails on float32[2,3]", "must be equal", line="matmul"):
            fw.tf_computation(fn, "float32[2,3]")
    with refused(ValueError, "plain", line="matmul"):
        fw.tf_computation(plain, "float32[?,?]")(np.ones((2, 3)))
    with refused(TypeError, "the result of lambda", "rank must be known", line="numpy_function"):
        fw.tf_computation(lambda x: tf.numpy_function(abs, [x], tf.int32), tf.int32)


def test_state_that_would_be_shared_is_refused():
    def noisy(x):
        return x + tf.random.normal([])

    with refused(TypeError, "RandomStandardNormal", "federated_entropy", line="tf.random.normal"):
        fw.tf_computation(noisy, tf.float32)
    with refused(TypeError, "RandomStandardNormal"):
        fw.tf_computation(lambda d: d.map(noisy), "float32*")
    outer = tf.Variable(0, name="outer")
    with refused(TypeError, "outer", "made outside it"):
        fw.tf_computation(lambda: outer.assign_add(1))


def test_entropy_seeds_stateless_draws():
    draw = fw.tf_computation(lambda seed: tf.random.stateless_normal([], tf.cast(seed, tf.int64)))
    draws = fw.federated_computation(
        lambda: fw.federated_map(draw, fw.federated_entropy(fw.CLIENTS))
    )
    found = []
    for backend in fw.backends.Reference(), fw.backends.Compiled(2):
        with fw.using(backend, seed=0, num_clients=3):
            found.append([*draws(), *draws()])
    assert len(set(found[0])) == len(set(found[1])) == 6
    assert found[0] == pytest.approx(found[1], rel=1e-5)


def test_it_fuses_with_jax_and_loads_without_tensorflow(tmp_path):
    table = tf.range(1000.0)  # large enough to be captured, and not copied into the graph
    look_up = fw.tf_computation(lambda i: tf.gather(table, i) * 2)
    both = fw.federated_computation(lambda i: fw.jax_computation(jnp.negative)(look_up(i)), "int64")
    total = summed(both, "int64")
    assert "one compiled loop" in str(fw.explain(total))
    assert fw.compiler.fuse(both)(3) == -jax.jit(look_up)(3) == -6
    fw.save(total, path := str(tmp_path / "total.fw"))
    python(
        tmp_path,
        f"""
import sys
sys.modules["tensorflow"] = None
import fedweave as fw
assert fw.load({path!r})([1, 2, 999]) == -2004
try:
    fw.tf_computation(lambda: 1)
except fw.FedweaveError as error:
    assert "pip install" in str(error)
else:
    raise AssertionError
""",
    )


def test_unknown_sizes_and_host_kernels_are_saved_by_name(tmp_path):
    @fw.tf_computation("float32[?]")
    def largest(x):
        return tf.reduce_max(x)

    fw.save(summed(largest, "float32[?]"), path := tmp_path / "total.fw")
    with pytest.raises(fw.FedweaveError, match="needs the host kernel 'largest'"):
        fw.load(path)
    assert fw.load(path, host={"largest": largest})([[1, 2], [5]]) == 7


def test_keras_on_tensorflow(tmp_path):
    """In a process of its own, since Keras chooses its backend once."""
    python(tmp_path, KERAS, KERAS_BACKEND="tensorflow")


KERAS = """
import numpy as np, tensorflow as tf, fedweave as tff

@tf.function
def descend(model, optimizer, batches):
    for x in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2) / 2
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return model.trainable_variables

def train(weights, batches):
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1, use_bias=False)])
    tf.nest.map_structure(lambda v, w: v.assign(w), model.trainable_variables, weights)
    return descend(model, tf.keras.optimizers.SGD(0.1, momentum=0.5), batches)

weight, velocity = 1.0, 0.0
for x in 1, 2, 3:
    velocity = 0.5 * velocity - 0.1 * weight * x * x
    weight += velocity
local = tff.tf_computation(train, ["float32[1,1]"], "float32[?,1]*")
for _ in range(2):
    np.testing.assert_allclose(local([[[1]]], [[[1]], [[2]], [[3]]]), [[[weight]]], 1e-5)
try:
    tff.tf_computation(lambda x: tf.keras.layers.Dropout(0.5)(x, training=True), "float32[4]")
except tff.FedweaveError as error:
    assert "federated_entropy" in str(error)
else:
    raise AssertionError
"""


@pytest.fixture(scope="module")
def tutorial(tensorflow_may_run):
    return runpy.run_path(str(EXAMPLE))


def test_a_tff_program_agrees_with_numpy(backend, tutorial):
    def loss_and_gradients(model, batch):
        odds = np.exp(batch["x"] @ model["weights"] + model["bias"])
        chances, truth = odds / odds.sum(1, keepdims=True), np.eye(3)[batch["y"]]
        error = (chances - truth) / len(truth)
        loss = -np.log((chances * truth).sum(1)).mean()
        return loss, {"weights": batch["x"].T @ error, "bias": error.sum(0)}

    def trained(model, batches):
        for batch in batches:
            gradients = loss_and_gradients(model, batch)[1]
            model = {name: value - 0.5 * gradients[name] for name, value in model.items()}
        return model

    data, model = tutorial["data"], tutorial["model"]
    clients, expected = [list(own.as_numpy_iterator()) for own in data], model
    for _ in range(2):
        model = tutorial["federated_train"](model, 0.5, data)
        local = [trained(expected, batches) for batches in clients]
        expected = {name: np.mean([own[name] for own in local], 0) for name in expected}
    assert list(model) == ["weights", "bias"]
    for name, value in expected.items():
        np.testing.assert_allclose(model[name], value, atol=1e-6)
    losses = [sum(loss_and_gradients(expected, batch)[0] for batch in own) for own in clients]
    assert tutorial["federated_eval"](model, data) == pytest.approx(np.mean(losses), rel=1e-5)
