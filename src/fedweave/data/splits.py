"""Splits a data set into one to train on and one to test on."""

from typing import Any

import numpy as np

from fedweave.data.client_data import ClientData
from fedweave.data.grouping import codes_of, count_rows, keys_of, ranks_within
from fedweave.errors import FedweaveValueError, require_count, require_number
from fedweave.types import Array

# Apart from the partitioners' stream, since one seed is usually given to both.
_STREAM = 1


def split_rows(
    data: ClientData, test: float = 0.2, group: Any = None, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """Holds out the share `test` of each client's rows, but never its last. Both keep every client.

    `group` is a column's name, or a value for each row. Rows with one value, in any client, stay on
    one side, and `test` is then a share of the groups.
    """
    held = held_out(data, test, group, seed)
    return data.take(~held), data.take(held)


def held_out(data: ClientData, test: float, group: Any, seed: int) -> Array:
    """Which rows `split_rows` tests on."""
    count_rows(data)
    test, rng = _start(test, seed)
    owners = np.repeat(np.arange(len(data)), data.sizes)
    if group is None:
        held = _share_of_each(owners, test, rng)
    else:
        groups = codes_of(keys_of(data, group, "group"))
        # A group that spans clients is decided with one of them: that of a random row.
        order = rng.permutation(len(groups))
        chosen = order[np.unique(groups[order], return_index=True)[1]]
        held = _share_of_each(owners[chosen], test, rng)[groups]
    if not held.any():
        unit = "row" if group is None else "group"
        raise FedweaveValueError(
            f"No client has a second {unit} to test on. Split by client instead."
        )
    return held


def split_clients(
    data: ClientData, test: float = 0.2, seed: int = 0
) -> tuple[ClientData, ClientData]:
    """Holds out the share `test` of the clients, leaving each side at least one. Copies no row."""
    count_rows(data)
    test, rng = _start(test, seed)
    if len(data) < 2:
        raise FedweaveValueError(
            f"A split by client needs two clients, found {len(data)}. Split by row instead."
        )
    held = rng.permutation(len(data)) < np.clip(round(test * len(data)), 1, len(data) - 1)
    ids = np.array(data.client_ids, object)
    return data.select(ids[~held].tolist()), data.select(ids[held].tolist())


def _start(test: float, seed: int) -> tuple[float, np.random.Generator]:
    rng = np.random.default_rng([require_count("seed", seed), _STREAM])
    return require_number("test", test, "(0, 1)"), rng


def _share_of_each(owners: Array, share: float, rng: np.random.Generator) -> Array:
    sizes = np.bincount(owners)
    spare = np.maximum(sizes - 1, 0)
    wanted = np.minimum(sizes * share, spare)
    # Fractions carry over from client to client, or clients of two rows would never be tested.
    quotas = np.diff(np.floor(np.append(0, wanted.cumsum()) + rng.random()))
    if spare.any() and not quotas.any():
        quotas[spare.argmax()] = 1
    return ranks_within(owners, rng) < np.minimum(quotas, spare)[owners]
