"""Which rows are kept out of training, to test on."""

import numpy as np

from fedweave.data import ClientData, split_clients, split_rows
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.tabular.features import as_labels
from fedweave.tabular.sources import DataConfig, same_column
from fedweave.types import Array


def hold_out(
    data: ClientData,
    own: ClientData | None,
    config: DataConfig,
    *,
    group: str | None,
    seed: int,
    private: bool,
    redealt: bool,
    notes: list[str],
) -> tuple[ClientData, ClientData]:
    """`own` is a test set that came with the data. If `redealt`, training gets new clients."""
    if private and (config.hold_out == "rows" or group):
        raise FedweaveValueError(
            "A private run holds out whole clients, since scores on a training client's rows would "
            + ("expose it. Drop the group's column." if group else "expose it. Remove hold_out.")
        )
    if config.test_path and config.hold_out:
        raise FedweaveValueError("Give test_path or hold_out, and not both.")
    by_client = same_column(config.group, config.client)
    shared = sorted({*own} & {*data}) if own and (by_client or (private and not redealt)) else []
    if shared and config.test_path:
        raise FedweaveValueError(
            f"test_path must hold other clients than those that train, but has {listed(shared, 3)}."
        )
    if own and not (shared or config.hold_out):
        notes.append(f"Testing on {'test_path' if config.test_path else 'its own test split'}.")
        return data, _apart(own, data, group, notes)
    # Rows that are about to be dealt out belong to no client yet.
    unowned = redealt and len(data) == 1
    wanted = private or by_client or config.hold_out == "clients"
    if not unowned and (wanted or (not config.hold_out and len(data) > 1 >= data.sizes.max())):
        if len(data) < 2:
            raise FedweaveValueError("There is only one client, so none can be held out.")
        train, test = split_clients(data, config.test, seed)
        notes.append(f"Testing on {config.test:.0%} of the clients, held out whole.")
        return train, _apart(test, train, group, notes)
    unit = f"groups by {quoted(group)}" if group else "rows"
    whose = "the" if unowned else "each client's"
    notes.append(f"Testing on {config.test:.0%} of {whose} {unit}.")
    return split_rows(data, config.test, groups_of(data, group) if group else None, seed)


def groups_of(data: ClientData, column: str) -> Array:
    """A row that names no group is one by itself."""
    names = as_labels(data.column(column).ravel())
    numbers = {name: k for k, name in enumerate(dict.fromkeys(names))}
    return np.array([numbers[name] if name else -1 - row for row, name in enumerate(names)])


def _apart(test: ClientData, train: ClientData, group: str | None, notes: list[str]) -> ClientData:
    if group is None:
        return test
    trained = {*as_labels(train.column(group).ravel())} - {""}
    seen = np.array([name in trained for name in as_labels(test.column(group).ravel())], bool)
    if seen.all():
        raise FedweaveValueError(f"Every {quoted(group)} that is held out also has training rows.")
    if seen.any():
        notes.append(f"Left out {seen.sum():,} test rows whose {quoted(group)} also trains.")
    return test.take(~seen)
