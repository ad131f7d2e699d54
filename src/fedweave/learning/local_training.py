"""A user's own training function, in the place of a client's optimizer."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fedweave.errors import FedweaveTypeError


class LocalTraining(NamedTuple):
    function: Callable[[Any, Any, int], Any]
    metrics: tuple[str, ...]


def local_training(function: Callable[[Any, Any, int], Any], metrics: Iterable[str] = ()) -> Any:
    """A `client_optimizer` for a PyTorch model, with which `function` does all of a client's work.

    `function(module, dataset, round)` trains the module in place, and returns its count of examples
    and a dict of means over them: `loss`, and each of `metrics`. Rounds count from 0.
    """
    if not callable(function):
        raise FedweaveTypeError(
            f"Expected a function of (module, dataset, round), found {function!r}."
        )
    names = (metrics,) if isinstance(metrics, str) else tuple(metrics)
    if "num_examples" in names or not all(isinstance(name, str) for name in names):
        raise FedweaveTypeError(f"metrics lists names other than num_examples, found {metrics!r}.")
    return LocalTraining(function, tuple(dict.fromkeys(["loss", *names])))
