import doctest
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fedweave as fw

SOURCE = Path(fw.__file__).parent


def test_importing_does_not_import_jax():
    code = "import sys, fedweave; fedweave.FedweaveError; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads():
    assert all(getattr(fw, name) is not None for name in fw.__all__)
    assert not hasattr(fw, "federated_magic")


@pytest.mark.parametrize(
    "path",
    sorted(
        str(p.relative_to(SOURCE)) for p in SOURCE.rglob("*.py") if ">>> " in p.read_text("utf-8")
    ),
)
def test_doctests(path):
    name = ".".join(Path("fedweave", path).with_suffix("").parts).removesuffix(".__init__")
    results = doctest.testmod(importlib.import_module(name), extraglobs={"fw": fw})
    assert results.attempted and not results.failed


def test_an_error_can_be_sent_to_another_process():
    with pytest.raises(fw.FedweaveError) as caught:
        fw.to_type("<a=int32>")["b"]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
