"""Models, and the algorithms that train and evaluate them."""

from fedweave.language.learning_process import LearningProcess
from fedweave.learning.evaluation import evaluation
from fedweave.learning.fed_avg import fed_avg
from fedweave.learning.model import Model

__all__ = ["LearningProcess", "Model", "evaluation", "fed_avg"]
