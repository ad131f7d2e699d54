"""pfl's `FederatedAveraging` on PyTorch, in one process with all of PyTorch's threads."""

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from benchmarks.peers.job import given
from benchmarks.peers.torch_models import mean_loss, model_of


class Laps(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        job.lap()
        return False, Metrics()


def dataset(client):
    return Dataset(tuple(map(torch.from_numpy, job.rows(client).values())), user_id=str(client))


job = given()
module = model_of(job)
module.loss = lambda x, y: mean_loss(module, x, y)
module.metrics = lambda x, y: {}  # pfl evaluates in its first round, and the others never do.
rounds, cohort = job.cohorts.shape
clients = FederatedDataset(dataset, job.cohorts.flat.__next__)
FederatedAveraging().run(
    algorithm_params=NNAlgorithmParams(
        central_num_iterations=rounds,
        evaluation_frequency=rounds,
        train_cohort_size=cohort,
        val_cohort_size=0,
    ),
    backend=SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
    model=PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0)),
    model_train_params=NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=job.rate, local_batch_size=job.batch
    ),
    model_eval_params=NNEvalHyperParams(local_batch_size=None),
    callbacks=[Laps()],
    send_metrics_to_platform=False,
)
job.report([*module.parameters()][-1].detach())
