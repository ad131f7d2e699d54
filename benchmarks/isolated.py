"""Runs a command with loopback as its only network, and no telemetry: `isolated.py COMMAND...`.

Ray asks cloud metadata services about the machine unless its home has a bootstrap file, and Flower
reports its use. Whatever the command leaves running ends with it. This needs Linux's `unshare`.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def isolated(*command) -> list[str]:
    """The command line that runs `command` so."""
    return [*UNSHARE, sys.executable, __file__, *map(str, command)]


if __name__ == "__main__":
    if os.getpid() != 1:
        os.execvp(UNSHARE[0], isolated(*sys.argv[1:]))
    with socket.socket() as probe, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        fcntl.ioctl(probe, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        places = {"HOME": home, "RAY_TMPDIR": home}
        status = subprocess.run(sys.argv[1:], env=os.environ | QUIET | places).returncode
    sys.exit(status)
