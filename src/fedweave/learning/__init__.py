"""Models, and the algorithms that train and evaluate them."""

from fedweave.language.learning_process import LearningProcess
from fedweave.learning.adjustments import Adjustment
from fedweave.learning.client_states import ClientStates
from fedweave.learning.evaluation import evaluation, fine_tuned_evaluation, personal_evaluation
from fedweave.learning.fed_avg import fed_avg
from fedweave.learning.fed_nova import fed_nova
from fedweave.learning.fed_per import fed_per
from fedweave.learning.fed_prox import fed_prox
from fedweave.learning.fed_sgd import fed_sgd
from fedweave.learning.k_means import k_means
from fedweave.learning.local import Local, Start
from fedweave.learning.local_training import local_training
from fedweave.learning.losses import Total
from fedweave.learning.metrics import Metric, auc, confusion_matrix
from fedweave.learning.mime_lite import mime_lite
from fedweave.learning.model import Model
from fedweave.learning.scaffold import scaffold
from fedweave.learning.server import Server
from fedweave.learning.weights import ModelWeights

__all__ = [
    "Adjustment",
    "ClientStates",
    "LearningProcess",
    "Local",
    "Metric",
    "Model",
    "ModelWeights",
    "Server",
    "Start",
    "Total",
    "auc",
    "confusion_matrix",
    "evaluation",
    "fed_avg",
    "fed_nova",
    "fed_per",
    "fed_prox",
    "fed_sgd",
    "fine_tuned_evaluation",
    "k_means",
    "local_training",
    "mime_lite",
    "personal_evaluation",
    "scaffold",
]
