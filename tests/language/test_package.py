import pickle
import subprocess
import sys

import pytest

import fedweave as fw


def test_importing_does_not_import_jax():
    code = "import sys, fedweave; fedweave.FedweaveError; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_loads():
    assert all(getattr(fw, name) is not None for name in fw.__all__)
    assert not hasattr(fw, "federated_magic")


def test_an_error_can_be_sent_to_another_process():
    with pytest.raises(fw.FedweaveError) as caught:
        fw.to_type("<a=int32>")["b"]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
