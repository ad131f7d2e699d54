"""What the golden files hold. `python -m tests.compiler.golden FOLDER` writes them.

A golden file is never written again once it is released: a new version gets new ones.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import fedweave as fw

FOLDER = Path(__file__).parent / "golden_files"
BATCH = {"x": "float32[?,2]", "y": "float32[?]"}
TABLE = np.linspace(0, 1, 300, dtype=np.float32)

CLIENTS = [
    [{"x": [[1.0, 0.0], [0.0, 2.0]], "y": [1.0, 2.0]}, {"x": [[1.0, 1.0]], "y": [3.0]}],
    [{"x": [[2.0, 1.0], [1.0, -1.0], [0.5, 0.5]], "y": [0.0, 1.0, 2.0]}],
]
VALUE_TYPE = {
    "names": "{str}@CLIENTS",
    "batches": "<a=bool[?],b=int64>*@SERVER",
    "ragged": fw.infer_type(fw.Ragged(np.zeros(0, np.int32), [np.zeros(1, np.int64)])),
    "sparse": fw.infer_type(fw.Sparse(np.zeros((0, 1), int), np.zeros(0), np.ones(1, int))),
    "half": "bfloat16[2]",
}
VALUE = {
    "names": ["o'neil", "café\0"],
    "batches": [{"a": [True, False], "b": 2**40}, {"a": [], "b": -1}],
    "ragged": fw.Ragged([1, 2, 3], [[0, 2, 2, 3]]),
    "sparse": fw.Sparse([[4]], [0.5], [9]),
    "half": [1.5, -2.0],
}


def shout(text):
    return text.upper()


def process():
    """Linear regression, with a little of everything else that a file can hold."""

    def step(w, batch):
        return w - 0.1 * jax.grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(w)

    def train(w, batches):
        return fw.sequence_reduce(batches, w, step)

    start = fw.federated_computation(lambda: fw.federated_value(np.zeros(2, "f4"), fw.SERVER))

    @fw.federated_computation("float32[2]@SERVER", fw.at_clients(fw.SequenceType(BATCH)))
    def one_round(state, cohort):
        trained = fw.federated_map(train, (fw.federated_broadcast(state), cohort))
        index = fw.federated_client_index()
        host = fw.python_computation(shout, "str", result="str")
        return fw.federated_mean(trained), {
            "bits": fw.federated_entropy(fw.SERVER, ()),
            "indexes": fw.federated_secure_sum(index, 10),
            "looked up": fw.federated_sum(fw.federated_map(lambda k: (TABLE * k).sum(), index)),
            "text": fw.federated_map(host, fw.federated_value("café", fw.SERVER)),
        }

    get = fw.federated_computation(lambda state: state, "float32[2]")
    put = fw.jax_computation(lambda state, params: params, "float32[2]", "float32[2]")
    return fw.learning.LearningProcess(start, one_round, get, put)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fw.save(process(), folder / f"process_v1_jax_{jax.__version__}.fw")
    (folder / "value_v1.fw").write_bytes(fw.compiler.encode_value(VALUE, VALUE_TYPE))
