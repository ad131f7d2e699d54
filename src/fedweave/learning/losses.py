"""The forms that a loss or a mean metric may take, in any framework.

Each is one number for each example, one number that is the batch's mean, or a `Total`. A loss may
give several of them in a dict. Arrays are used only as JAX and PyTorch both allow.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.types import values

Sum = Callable[[Any], Any]  # a framework's float32 sum of an array, or of a Python number


class Total(NamedTuple):
    """A mean over something other than examples, such as tokens, given as its sum and its count.

    A loss or a metric may return one. A step follows the gradient of `sum / count`. The reported
    metric is the sum over all batches and clients, divided by their count.

    Args:
        sum: The total over the batch, or one for each example.
        count: How many terms it has, in the same form.
    """

    sum: Any
    count: Any


def named(found: Any, metrics: Collection[str]) -> dict[str, Any]:
    """What a loss gave, as a dict with `loss`. `metrics` are the names that are taken."""
    if not isinstance(found, Mapping):
        return {"loss": found}
    if "loss" not in found or not all(isinstance(name, str) for name in found):
        raise FedweaveTypeError(
            f"A loss that returns a dict must name its metrics, and one of them 'loss', "
            f"got {[*found]}."
        )
    if taken := sorted({*metrics, "num_examples"}.intersection(found)):
        raise FedweaveValueError(f"The loss returns {taken}, which is reported already. Rename it.")
    return dict(found)


def summed(name: str, found: Any, rows: Any, total: Sum) -> Any:
    """What a batch of so many `rows` adds to the tally: a number, or a `Total` of two."""
    if isinstance(found, Total):
        for part in found:
            _require_form(name, part, rows, getattr(part, "shape", ()))
        return Total(*map(total, found))
    _require_form(name, found, rows, getattr(found, "shape", None))
    return total(found) if found.shape else total(found) * total(rows)


def objective(found: Any, rows: Any, total: Sum) -> Any:
    """The number whose gradient a step follows."""
    if isinstance(found, Total):
        return mean(summed("loss", found, rows, total), rows)
    _require_form("loss", found, rows, getattr(found, "shape", None))
    return found.mean()


def terms(tallied: Any, examples: Any) -> Any:
    """How many terms an entry of a tally is the sum of."""
    return tallied.count if isinstance(tallied, Total) else examples


def mean(tallied: Any, examples: Any) -> Any:
    """The mean from an entry of a tally. With no terms, it is zero."""
    count = terms(tallied, examples)
    return (tallied.sum if isinstance(tallied, Total) else tallied) / (count + (count == 0))


def _require_form(name: str, found: Any, rows: Any, shape: Any) -> None:
    if shape is not None and tuple(shape) in ((), (rows,)):
        return
    if shape is None:
        said = values.describe(found)
    else:
        said = f"the shape [{', '.join(str(n) if isinstance(n, int) else '?' for n in shape)}]"
    raise FedweaveTypeError(
        f"The model's {name} must give one number for each example, the batch's mean, or a "
        f"fw.learning.Total(sum, count), got {said}. Reduce the other axes."
    )
