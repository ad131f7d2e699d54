"""A user's own training function, in the place of a client's optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fedweave.errors import FedweaveTypeError

TrainingFunction = Callable[[Any, Any, int], tuple[int, Mapping[str, Any]]]


class LocalTraining(NamedTuple):
    function: TrainingFunction
    metrics: tuple[str, ...]


def local_training(function: TrainingFunction, metrics: Iterable[str] = ()) -> LocalTraining:
    """Lets your own PyTorch training loop do all of a client's work, in place of an optimizer.

    It works with `fed_avg` and `fed_per`, with no `client_schedule`, for a model from
    `Model.from_torch` without `compile=True`.

    Args:
        function: `function(module, dataset, round)` trains a client's copy of the module in place,
            on a `Dataset` of that client's rows. Rounds count from 0. It returns its number of
            examples, and a dict of means over them: `"loss"`, and each of `metrics`.
        metrics: The names of the means that `function` returns beside `"loss"`.

    Returns:
        What to give the algorithm as its `client_optimizer`.
    """
    if not callable(function):
        raise FedweaveTypeError(f"function must take (module, dataset, round), got {function!r}.")
    names = (metrics,) if isinstance(metrics, str) else tuple(metrics)
    if "num_examples" in names or not all(isinstance(name, str) for name in names):
        raise FedweaveTypeError(f"metrics must be names other than num_examples, got {metrics!r}.")
    return LocalTraining(function, tuple(dict.fromkeys(["loss", *names])))
