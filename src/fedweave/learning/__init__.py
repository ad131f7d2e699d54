"""Models, and the algorithms that train and evaluate them."""

from fedweave.learning.evaluation import evaluation
from fedweave.learning.fed_avg import fed_avg
from fedweave.learning.model import Model
from fedweave.learning.process import LearningProcess

__all__ = ["LearningProcess", "Model", "evaluation", "fed_avg"]
