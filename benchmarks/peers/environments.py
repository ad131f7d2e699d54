"""An environment of its own for each peer, kept in `.peers/` until its recipe changes."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".peers"

# The arguments of each `pip install`. TFF's pin of jaxlib does not resolve and FedJAX's pins hold
# it to an old JAX, so those two come without their dependencies, which are listed here.
RECIPES = {
    "tff": [
        "tensorflow==2.14.1 tensorflow-model-optimization==0.7.5 tensorflow-privacy==0.9.0"
        " jax==0.4.23 jaxlib==0.4.23 numpy~=1.25 scipy~=1.9.3 attrs~=23.1 cachetools~=5.3"
        " dm-tree==0.1.8 dp-accounting==0.4.3 google-vizier==0.1.11 portpicker~=1.6 tqdm"
        " googleapis-common-protos==1.61.0 typing-extensions==4.5.0",
        "--no-deps tensorflow-federated==0.87.0",
    ],
    "flower": ["torch==2.13.0 flwr[simulation]==1.42.*"],
    "pfl": ["torch==2.13.0 pfl==0.6.*"],
    "fedjax": ["jax==0.10.2 optax dm-haiku msgpack requests", "--no-deps fedjax==0.0.17"],
}


def python_of(peer: str, log) -> Path:
    """The peer's interpreter, installed if need be. pip writes to the open file `log`."""
    home, recipe = FOLDER / peer, "\n".join(RECIPES[peer])
    python, stamp = home / "bin/python", home / "recipe.txt"
    if not (stamp.exists() and stamp.read_text() == recipe):
        print(f"Installing {peer}", file=sys.stderr)
        pip = [python, "-m", "pip", "install", "--no-compile"]
        create = [sys.executable, "-m", "venv", "--clear", home]
        for command in [create, *(pip + step.split() for step in RECIPES[peer])]:
            subprocess.run(command, stdout=log, stderr=log, check=True, timeout=1800)
        stamp.write_text(recipe)
    return python
