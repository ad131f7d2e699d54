import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedweave as fw
from benchmarks.isolated import UNSHARE, isolated


def test_on_a_real_cluster_of_two_nodes():
    if not shutil.which(UNSHARE[0]) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("Ray is only started where it can be kept off the network")
    tests = Path(__file__).with_name("on_a_cluster.py")
    command = isolated(sys.executable, "-m", "pytest", "-qx", "--tb=short", tests)
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    ended = subprocess.run(command, env=own, capture_output=True, text=True, timeout=420)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.mark.parametrize("address", ["local", "", None])
def test_it_starts_no_cluster(address):
    with pytest.raises(fw.FedweaveError, match="starts no cluster"):
        fw.backends.Ray(address)


def test_a_missing_ray_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fw.FedweaveError, match="pip install ray"):
        fw.backends.Ray()
