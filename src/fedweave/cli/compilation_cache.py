"""Has JAX keep what XLA compiles on disk, so that a second run starts sooner."""

import contextlib
import os
from pathlib import Path

_MOST_BYTES = 1 << 30  # Beyond it, JAX drops the entries that were used longest ago.


def enable() -> None:
    """Call it before JAX is imported. Whatever the user has set in the environment stands."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "fedweave", "xla")
    with contextlib.suppress(OSError):  # With nowhere to write, a run is only slower.
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds code that will be run.
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
