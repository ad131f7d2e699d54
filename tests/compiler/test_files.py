import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.compiler import content_hash, decode_value, encode_value
from tests.compiler import golden

GOLDEN = sorted(golden.FOLDER.glob("process_*.fw"))


@pytest.fixture
def travelled(tmp_path):
    def save_and_load(program, **host):
        stored = fw.save(program, tmp_path / "program.fw")
        loaded = fw.load(tmp_path / "program.fw", host)
        assert content_hash(loaded) == stored
        return loaded

    return save_and_load


def python(code, cwd, *args, **environment):
    source = str(Path(fw.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": source} | environment
    command = [sys.executable, *code, *map(str, args)]
    return subprocess.run(
        command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_a_process_trains_as_it_did(fed_avg, cohort, trained, travelled, backend):
    loaded = travelled(fed_avg)
    assert isinstance(loaded, fw.learning.LearningProcess)
    state, metrics = loaded.next(state=loaded.initialize(), cohort=cohort)
    for found, expected in zip(jax.tree.leaves((state, metrics)), trained, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert metrics["num_examples"] == 35
    params = loaded.get_params(loaded.set_params(state, {"w": np.ones((4, 3)), "b": [1, 2, 3]}))
    assert params.b.tolist() == [1, 2, 3]
    assert fw.explain(loaded).phases[0].strategy == "one compiled loop, with short batches masked"


def test_a_process_trains_where_its_author_is_unknown(fed_avg, trained, tmp_path):
    fw.save(fed_avg, tmp_path / "round.fw")
    script = """
import importlib.util, json, sys
import numpy as np, fedweave as fw
assert importlib.util.find_spec("tests") is None
rng = np.random.default_rng(0)
arrays = {"x": rng.normal(size=(35, 4)), "y": rng.integers(0, 3, 35)}
data = fw.data.ClientData.from_arrays(arrays, np.repeat([*"abcde"], [1, 3, 8, 10, 13]))
process = fw.load("round.fw")
state, _ = process.next(process.initialize(), data.batches(4))
assert "optax" not in sys.modules
print(json.dumps(process.get_params(state).b.tolist()))
"""
    np.testing.assert_allclose(json.loads(python(["-c", script], tmp_path)), trained[0], rtol=1e-5)


def test_the_hash_does_not_depend_on_the_path_or_the_process(tmp_path):
    script = shutil.copy(golden.__file__, tmp_path / "elsewhere.py")
    python([script], tmp_path, tmp_path, PYTHONHASHSEED="123")
    [written] = tmp_path.glob("process_*.fw")
    assert fw.save(golden.process(), tmp_path / "here.fw") == written.read_bytes()[12:44].hex()
    assert (tmp_path / "here.fw").read_bytes() == written.read_bytes()
    assert b"elsewhere" not in written.read_bytes()
    assert b".py" not in written.read_bytes()


def test_the_hash_depends_on_the_content():
    hashes = {content_hash(fw.jax_computation(lambda x, k=k: x * k, "int32")) for k in (2, 3, 3)}
    assert len(hashes) == 2


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.name)
def test_golden_programs(path, backend, tmp_path):
    assert len(GOLDEN) >= 2
    process = fw.load(path, host={"shout": golden.shout})
    with fw.using(seed=0):
        state, output = process.next(process.initialize(), golden.CLIENTS)
    np.testing.assert_allclose(process.get_params(state), [11 / 30, 0.45], rtol=1e-5)
    assert (output.bits, output.indexes, output.text) == (1328128629, 1, "CAFÉ")
    assert output["looked up"] == pytest.approx(150)
    fw.save(process, tmp_path / "again.fw")
    assert (tmp_path / "again.fw").read_bytes() == path.read_bytes()


def test_golden_value():
    data = (golden.FOLDER / "value_v1.fw").read_bytes()
    assert encode_value(golden.VALUE, golden.VALUE_TYPE) == data
    value = decode_value(data)
    assert value.names == golden.VALUE["names"]
    assert [(batch.a.tolist(), batch.b) for batch in value.batches] == [
        ([True, False], 2**40),
        ([], -1),
    ]
    assert value.ragged.nested_row_splits[0].tolist() == [0, 2, 2, 3]
    assert (type(value.ragged), type(value.sparse)) == (fw.Ragged, fw.Sparse)
    assert (value.half.dtype, value.half.tolist()) == (jnp.bfloat16, [1.5, -2.0])
    assert encode_value(value, golden.VALUE_TYPE) == data


def test_values_are_encoded_with_their_inferred_type(cohort):
    assert decode_value(encode_value({"n": 1, "s": ("é", 2.5)})) == fw.Struct(
        n=1, s=fw.Struct([(None, "é"), (None, 2.5)])
    )
    assert [len(batches) for batches in decode_value(encode_value(cohort))] == [1, 1, 2, 3, 4]
    with pytest.raises(TypeError, match="is not data"):
        encode_value(fw.jax_computation(lambda: 1))


def test_unknown_sizes_are_kept(travelled, backend):
    join = travelled(
        fw.jax_computation(lambda a, b: jnp.concatenate([a, b]), "int64[?]", "int64[?]")
    )
    assert join([2**40], b=[1, 2]).tolist() == [2**40, 1, 2]
    assert join([], []).tolist() == []
    grid = travelled(fw.jax_computation(lambda x: (x.T, x.shape[1]), "float32[?,?]"))
    assert grid(np.ones((2, 5)))[0].shape == (5, 2)
    assert grid(np.ones((2, 5)))[1] == 5
    dot = travelled(fw.jax_computation(lambda a, b: a @ b, "float32[?]", "float32[?]"))
    with pytest.raises(ValueError, match=r"argument.a has 1 rows and argument.b has 2"):
        dot([1], [1, 2])
    with pytest.raises(ValueError, match="at least 1"):
        travelled(fw.jax_computation(lambda x: x.max(), "float32[?]"))([])


def test_one_size_that_cannot_be_zero_does_not_bind_the_others(travelled):
    last = travelled(fw.jax_computation(lambda a, b: a.sum() + b.max(), "int32[?]", "int32[?]"))
    assert last([], [1, 2]) == 2


def test_a_kernel_that_cannot_be_masked_runs_at_exact_shapes(travelled, backend):
    def horner(x):
        return jax.lax.scan(lambda total, digit: (10 * total + digit, None), 0.0, x)[0]

    number = fw.federated_computation(lambda x: fw.federated_map(horner, x), "{float32[?]}@CLIENTS")
    loaded = travelled(number)
    assert "scan along the rows" in fw.explain(loaded).phases[0].strategy
    assert loaded([[3, 2], [7], [5, 6, 4]]) == [32, 7, 564]


def test_convolutions_random_keys_and_linear_algebra_travel(travelled):
    def local(x, w, bits):
        def pooled(w):
            y = jax.lax.conv(x, w, (1, 1), "SAME")
            return jax.lax.reduce_window(
                y, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"
            ).mean()

        noise = jax.random.normal(jax.random.wrap_key_data(bits), (3, 3))
        return jax.grad(pooled)(w), jnp.linalg.inv(noise), jax.lax.top_k(x[:, 0, 0], 2)[0]

    original = fw.jax_computation(local, "float32[?,1,4,4]", "float32[2,1,3,3]", "uint32[2]")
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(3, 1, 4, 4)), rng.normal(size=(2, 1, 3, 3)), [1, 2]
    for found, expected in zip(travelled(original)(*arguments), original(*arguments), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_large_constant_is_stored_once(tmp_path):
    table = np.random.default_rng(0).normal(size=(1000, 100)).astype("float32")
    first = fw.jax_computation(lambda x: x @ table, "float32[?,1000]")
    second = fw.jax_computation(
        lambda y: y @ table.T[:, :3] + (table * y[0]).sum(), "float32[?,100]"
    )
    fw.save(fw.federated_computation(lambda x: second(first(x)), "float32[?,1000]"), tmp_path / "p")
    assert (tmp_path / "p").stat().st_size < 1.2 * table.nbytes


def test_a_loaded_program_composes_with_new_ones(travelled, backend):
    square = travelled(fw.jax_computation(lambda x: x * x, "float32"))
    twice = travelled(
        fw.federated_computation(lambda f, x: f(f(x)), "(float32 -> float32)", "float32")
    )
    bits = travelled(fw.federated_computation(lambda: fw.federated_entropy(fw.SERVER, ())))

    @fw.federated_computation("{float32}@CLIENTS")
    def composed(data):
        local = fw.federated_computation(lambda x: twice(square, x))
        more = fw.federated_map(lambda x: square(x) + 1, fw.federated_map(local, data))
        return fw.federated_sum(more), bits(), bits()

    total, first, second = travelled(composed)([1.0, 2.0])
    assert (total, first == second) == (259, False)
    with pytest.raises(fw.FedweaveError, match="No VJP"):
        fw.jax_computation(jax.grad(lambda x: square(x)), "float32")


def test_ragged_and_sparse_keep_their_containers(travelled, backend):
    both = golden.VALUE["ragged"], golden.VALUE["sparse"]
    type_ = fw.at_server((golden.VALUE_TYPE["ragged"], golden.VALUE_TYPE["sparse"]))

    def doubled(ragged, sparse):
        return fw.Ragged(ragged.flat_values * 2, ragged.nested_row_splits), sparse

    program = fw.federated_computation(lambda x: fw.federated_map(doubled, x), type_)
    ragged, sparse = travelled(program)(both)
    assert (type(ragged), ragged.flat_values.tolist()) == (fw.Ragged, [2, 4, 6])
    assert (type(sparse), sparse.indices.tolist()) == (fw.Sparse, [[4]])


def test_host_kernels_are_stored_by_name(travelled, tmp_path, backend):
    count = fw.python_computation(
        lambda row: len(row.pop("text")), {"text": "str"}, result="int32", name="count"
    )
    program = fw.federated_computation(
        lambda rows: fw.federated_map(count, rows), fw.at_clients({"text": "str"})
    )
    assert travelled(program, count=count)([{"text": "abc"}]) == [3]
    assert travelled(program, count=lambda row: -len(row.text))([{"text": "abc"}]) == [-3]
    with pytest.raises(ValueError, match=r"needs the host kernel 'count'.*host=\{'count'"):
        fw.load(tmp_path / "program.fw")
    with pytest.raises(ValueError, match="must be a function or a python_computation of type"):
        fw.load(tmp_path / "program.fw", host={"count": fw.jax_computation(lambda: 1)})
    other = fw.python_computation(lambda n: n, "int32", result="int32", name="count")
    with pytest.raises(ValueError, match="Two host kernels are named 'count'"):
        content_hash(fw.federated_computation(lambda row: other(count(row)), {"text": "str"}))


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    def chatty(x):
        jax.debug.print("{}", x)
        return x

    path = tmp_path / "program.fw"
    fw.save(fw.jax_computation(lambda: 1), path)
    with pytest.raises(TypeError, match="chatty cannot be saved"):
        fw.save(fw.jax_computation(chatty, "int32"), path)
    with pytest.raises(TypeError, match="declared types"):
        fw.save(fw.jax_computation(lambda x: x), path)
    for unwritable in (tmp_path / "absent" / "program.fw", tmp_path):
        with pytest.raises(OSError, match="Cannot write") as caught:
            fw.save(fw.jax_computation(lambda: 2), unwritable)
        assert isinstance(caught.value, fw.FedweaveError)
    assert fw.load(path)() == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("rows", [[], [[1, 2], [3, 4], [5, 6]]])
def test_a_stacked_collection_travels(travelled, backend, rows):
    program = fw.federated_computation(
        lambda data: fw.sequence_stack(fw.federated_collect({"a": data})), "{int32[2]}@CLIENTS"
    )
    assert str(program.type_signature.result) == "<a=int32[?,2]>@SERVER"
    for found in (program(rows)["a"], travelled(program)(rows).a):
        assert (found.shape, found.tolist()) == ((len(rows), 2), rows)
