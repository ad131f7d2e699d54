"""The asynchronous face: calls that return handles at once."""

from fedweave.executor.executor import Executor
from fedweave.executor.handles import Handle

__all__ = ["Executor", "Handle"]
