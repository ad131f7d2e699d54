"""What the driver sends, through Ray's pickler to a fresh process, with no cluster."""

import pickle
import subprocess
import sys

import numpy as np
import optax
import torch
from ray import cloudpickle

import fedweave as fw
from fedweave.backends.base import Invocation
from fedweave.backends.entropy import Entropy
from fedweave.cluster.payloads import ProgramPayload, ShardTask, Shipped
from fedweave.cluster.worker import Worker, shared_of
from tests.learning.problem import DATA, assert_close

WORKER = """
import pickle, sys
from fedweave.backends import Compiled
from fedweave.cluster.worker import portable

def run(payload, arguments, invocation):
    return portable(payload.executable().follow(arguments, invocation, Compiled(1).run_clients))

pickle.dump([run(*pickle.loads(call)) for call in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


class Recording(fw.backends.Compiled):
    def __init__(self):
        super().__init__(1)
        self.calls, self.results = [], []

    def run(self, program, arguments, invocation):
        self.calls.append(cloudpickle.dumps((ProgramPayload.of(program), arguments, invocation)))
        self.results.append(super().run(program, arguments, invocation))
        return self.results[-1]


def test_pytorch_and_kernels_that_share_a_name_run_in_another_process():
    def loss(module, batch):
        return torch.nn.functional.cross_entropy(module(batch["x"]), batch["y"], reduction="none")

    def classes(module, batch):
        return module(batch["x"]).argmax(1), batch["y"]

    module = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 3))
    metrics = {"confusion": fw.learning.confusion_matrix(classes, 3)}
    model = fw.learning.Model.from_torch(module, loss, DATA.batch_type, metrics)
    optimizers = optax.sgd(0.1, 0.9), torch.optim.SGD(module.parameters(), 0.1)
    rounds = [(p.next, p.initialize()) for p in (fw.learning.fed_avg(model, o) for o in optimizers)]

    for one_round, state in rounds:  # A model that has run holds more than a new one.
        one_round(state, DATA.batches(8))

    size = fw.python_computation(lambda x: x.size, result="int32")
    double = fw.python_computation(lambda x: 2 * x, "int32", result="int32")

    @fw.federated_computation("{<float32[2],int32[3]>}@CLIENTS")
    def namesakes(x):
        sizes = fw.federated_map(size, x[0]), fw.federated_map(double, fw.federated_map(size, x[1]))
        return fw.federated_sum(sizes)

    with fw.using(backend := Recording()):
        for one_round, state in rounds:
            one_round(state, DATA.batches(8))
        assert [*namesakes([([0.0, 0.0], [0, 0, 0])])] == [2, 6]
    calls = pickle.dumps(backend.calls)
    ended = subprocess.run([sys.executable, "-c", WORKER], input=calls, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()
    assert_close(pickle.loads(ended.stdout), backend.results)


def test_a_worker_keeps_what_the_driver_holds_and_nothing_else():
    total = fw.federated_computation(lambda x: fw.federated_sum(x), "{float32}@CLIENTS")
    payload, worker, fetched = ProgramPayload.of(total._expression), Worker(), []
    worker._get = lambda reference: fetched.append(reference) or payload
    [work] = payload.executable().work
    zeros = [np.zeros(var.type.shape, var.type.dtype) for var in shared_of(work)]
    two = Invocation(Entropy(), 2)
    for key, wanted in ("a", "a"), ("b", "ab"), ("a", "ab"), ("b", "b"):
        task = ShardTask(Shipped(key, key), 0, two, {0: np.float32([1, 2])}, frozenset(wanted))
        assert worker.run(task, zeros) == (None, [3], [])
    assert fetched == ["a", "b"]
    assert [*worker._cache] == ["b"]
