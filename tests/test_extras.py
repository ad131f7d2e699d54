import importlib.metadata
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fedweave as fw
from fedweave import extras

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {k: v for k, v in PROJECT["optional-dependencies"].items() if k not in ("dev", "test")}
REQUIRED = {
    module
    for path in (ROOT / "src").rglob("*.py")
    for module in re.findall(r'extras\.require\("([\w.]+)"', path.read_text("utf-8"))
}


def advice(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        extras.require(module, "This")
    assert isinstance(caught.value, fw.FedweaveError)
    return caught.value.message


def test_the_advice_for_each_missing_package_installs_all_of_an_extra(monkeypatch):
    declared = [f"{line}; extra == '{extra}'" for extra in EXTRAS for line in EXTRAS[extra]]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: declared)
    found = {
        module: re.search("Run: pip install(.*)", advice(module, monkeypatch))
        for module in REQUIRED
    }
    lists = {module: shlex.split(command[1]) for module, command in found.items()}
    assert {*map(tuple, lists.values())} == {*map(tuple, EXTRAS.values())}
    assert lists["grpc"] == lists["cryptography"] == EXTRAS["deploy"]


def test_the_advice_comes_from_the_installed_metadata(monkeypatch):
    assert re.search(r"pip install 'flax>=[\d.]+' 'jax!=0.12.2'$", advice("flax", monkeypatch))
    assert "KERAS_BACKEND=jax" in advice("keras", monkeypatch)


def test_a_package_that_is_there_but_broken_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'absent_dependency'"):
        extras.require("broken", "This")


def test_every_dependency_has_a_lower_bound_for_make_test_versions_to_pin():
    for lines in [PROJECT["dependencies"], *EXTRAS.values()]:
        for each in map(Requirement, lines):
            operators = {bound.operator for bound in each.specifier}
            assert ">=" in operators or (each.name, operators) == ("jax", {"!="}), each


def python(code, home, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "KERAS_BACKEND"}
    environment |= {"KERAS_HOME": str(home), **variables}
    code = f"import sys\nsys.modules['tensorflow'] = None\nimport fedweave as fw\n{code}"
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
def test_keras_with_no_backend_set_names_the_variable(tmp_path):
    ended = python("fw.learning.Model.from_keras(None, None, None)", tmp_path)
    assert "Set the environment variable KERAS_BACKEND=jax" in ended.stderr


MODULES = {
    "flax": "from flax import nnx\nmodule = nnx.Linear(2, 1, rngs=nnx.Rngs(0))",
    "keras": "import keras\nmodule = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])",
}
TRAINING = """
import numpy as np, optax
x = np.random.default_rng(0).normal(size=(32, 2))
data = fw.data.ClientData.from_arrays({"x": x, "y": x.sum(1)}, np.arange(32) % 2)
loss = lambda module, batch: (module(batch["x"])[:, 0] - batch["y"]) ** 2
process = fw.learning.fed_avg(adapt(module, loss, data.batch_type), optax.sgd(0.2))
print(fw.experiment.train(process, data, 30, progress=False).history[-1]["loss"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("extra", MODULES)
def test_a_framework_trains_with_no_tensorflow(extra, tmp_path):
    code = f"{MODULES[extra]}\nadapt = fw.learning.Model.from_{extra}{TRAINING}"
    ended = python(code, tmp_path, KERAS_BACKEND="jax")
    assert ended.returncode == 0, ended.stderr
    assert float(ended.stdout) < 1e-3
