"""What an experiment with trees may say: they bring their own algorithm, which sums exactly."""

from collections.abc import Mapping
from typing import Any

from fedweave.errors import FedweaveValueError
from fedweave.experiment.config import settings
from fedweave.experiment.config.settings import Table

NO_PRIVATE_TREES = (
    "Trees have no differential privacy, since their histograms are exact. Remove [privacy], or "
    'choose another model.kind. For secure sums alone, set aggregator = "secure".'
)
_WHOLE_PASS = "a tree is grown from each row once"
# For each key of [training], the one value that it may have, and why.
_FIXED = {
    "epochs": (1, _WHOLE_PASS),
    "steps": (None, _WHOLE_PASS),
    "shuffle": (False, "the order of the rows changes nothing"),
    "warm_start": (None, "each run has its own bins. To add trees, resume a run with more rounds"),
}


def for_trees(top: Table) -> Table:
    """The file's tables, with what trees imply. What does not apply to them is an error."""
    if "privacy" in top:
        raise FedweaveValueError(NO_PRIVATE_TREES)
    algorithm = top.get("algorithm", {})
    if algorithm and not (_is_named(algorithm, "boosting") and len(_table(algorithm)) == 1):
        raise FedweaveValueError(
            "Trees are grown by boosting, with no optimizer, so remove [algorithm]. Their "
            "learning rate is model.learning_rate."
        )
    training = _table(top.get("training", {}))
    for key, (fixed, why) in _FIXED.items():
        if training.get(settings.match(key, training) or "", fixed) != fixed:
            raise FedweaveValueError(f"training.{key} does not apply to trees: {why}.")
    implied: Table = {"algorithm": "boosting"}
    if isinstance(top.get("training", {}), Mapping):
        implied["training"] = _with_default(training, "shuffle", False)
    if _is_named(aggregator := top.get("aggregator", "mean"), "secure"):
        implied["aggregator"] = _with_default(_table(aggregator), "bound", 1.0)  # which goes unused
    elif not _is_named(aggregator, "mean"):
        raise FedweaveValueError(
            'Trees need exact sums, so their aggregator must be "mean" or "secure".'
        )
    return top | implied


def _table(given: Any) -> Table:
    table = given if isinstance(given, Mapping) else {"name": given}
    return {key: value for key, value in table.items() if value is not None}


def _is_named(given: Any, name: str) -> bool:
    table = _table(given)
    return settings.match(table.get(settings.match("name", table) or ""), [name]) is not None


def _with_default(table: Table, key: str, value: Any) -> Table:
    return table if settings.match(key, table) else table | {key: value}
