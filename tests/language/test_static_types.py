"""What an editor and mypy know of a user's program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedweave as fw

# Under --strict, a `type: ignore` that is not needed is an error too.
PROGRAM = """
from typing import assert_type

import jax
import numpy as np

import fedweave as fw


@fw.jax_computation
def bare(x: jax.Array) -> jax.Array:
    return x


@fw.jax_computation(np.float32, int)
def with_dtypes(x: jax.Array, y: jax.Array) -> jax.Array:
    return x + y


@fw.python_computation("str", result="int32")
def length(text: str) -> int:
    return len(text)


@fw.federated_computation()
def initialize() -> fw.Value:
    return fw.federated_value(0.0, fw.SERVER)


@fw.federated_computation(fw.at_server(float), "{<x=float32>}@CLIENTS")
def step(state: fw.Value, points: fw.Value) -> fw.Value:
    mapped = assert_type(fw.federated_map(bare, points.x), fw.Value)
    return state + fw.federated_mean(mapped)


assert_type(bare, fw.Computation)
assert_type(bare.for_types("float32"), fw.Computation)
assert_type(with_dtypes, fw.Computation)
assert_type(length, fw.Computation)
assert_type(initialize, fw.Computation)
assert_type(step.type_signature, fw.FunctionType)
assert_type(fw.IterativeProcess(initialize, step).next, fw.Computation)

assert_type(fw.federated_computation(fw.federated_sum, "{int32}@CLIENTS"), fw.Computation)
assert_type(fw.federated_computation(int)(lambda x: x), fw.Computation)
assert_type(fw.jax_computation(lambda x: x, np.float32), fw.Computation)
assert_type(fw.jax_computation({"x": "float32"})(lambda x: x), fw.Computation)
assert_type(fw.jax_computation(fw.Ragged("int32[?]", ["int32[?]"]))(lambda x: x), fw.Computation)
assert_type(fw.jax_computation(("float32", "int32"))(lambda x: x), fw.Computation)
assert_type(fw.python_computation(len, "str", result=int), fw.Computation)
assert_type(fw.python_computation(str, result=int, name="count")(len), fw.Computation)
assert_type(fw.tf_computation(lambda x: x), fw.Computation)
assert_type(fw.tf_computation("int32")(lambda x: x), fw.Computation)
assert_type(fw.tf_computation(np.int32)(lambda x: x), fw.Computation)

fw.federated_mpa  # type: ignore[attr-defined]
step.signature  # type: ignore[attr-defined]
fw.python_computation("str")  # type: ignore[call-overload]
fw.federated_map([1, 2], bare)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_each_use_of_a_decorator_gives_a_computation(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    source = Path(fw.__file__).parents[1]
    # From the root, mypy has the project's strict settings, and the cache of `make lint`.
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", str(program)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MYPYPATH": str(source)},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
