"""Deals a data set's rows out to new clients, named `0`, `1` and so on, to simulate a federation.

Every row goes to exactly one client, and a client's rows stand in a random order. Nothing is drawn
again until it fits, so time grows with the rows plus the clients, whatever the skew.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedweave.data.client_data import ClientData
from fedweave.data.groups import codes_of, count_rows, keys_of, ranks_within
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count, require_number
from fedweave.types import Array

__all__ = ["by_quantity", "dirichlet", "iid", "shards"]


def iid(data: ClientData, clients: int, seed: int = 0) -> ClientData:
    """Random rows, and as many for each client, to within one."""
    rows, rng = _start(data, clients, 1, seed)
    return _dealt(data, rng.permutation(rows) % clients, clients, rng)


def dirichlet(
    data: ClientData, clients: int, alpha: float, label: Any = "y", min_rows: int = 1, seed: int = 0
) -> ClientData:
    """Each label's rows go to the clients in shares drawn from Dirichlet(`alpha`, ..., `alpha`).

    A small `alpha` leaves each client few labels. One with fewer than `min_rows` then gets random
    rows from those that have more.
    """
    _, rng = _start(data, clients, require_count("min_rows", min_rows), seed)
    labels = keys_of(data, label, "label")
    if labels.dtype.kind == "f" and (odd := labels[labels != np.trunc(labels)]).size:
        raise FedweaveValueError(
            f"label must hold classes, found {odd[0]}. Bin the values first, or use shards."
        )
    owners = _urn(codes_of(labels), clients, require_number("alpha", alpha), rng)
    return _dealt(data, _topped_up(owners, clients, min_rows, rng), clients, rng)


def shards(
    data: ClientData, clients: int, per_client: int = 2, label: Any = "y", seed: int = 0
) -> ClientData:
    """Sorts the rows by label, cuts them into equal shards, and deals `per_client` to each client.

    This is the "pathological" partition of McMahan et al. 2017.
    """
    rows, rng = _start(data, clients, require_count("per_client", per_client, 1), seed)
    order = np.argsort(codes_of(keys_of(data, label, "label")), kind="stable")
    count = clients * per_client
    owners = np.empty(rows, np.intp)
    owners[order] = (rng.permutation(count) % clients)[np.arange(rows) * count // rows]
    return _dealt(data, owners, clients, rng)


def by_quantity(
    data: ClientData,
    clients: int | Sequence[float],
    alpha: float | None = None,
    min_rows: int = 1,
    seed: int = 0,
) -> ClientData:
    """Deals random rows to the clients, in unequal amounts.

    `clients` lists the clients' shares, or counts them; then the shares are drawn from
    Dirichlet(`alpha`, ..., `alpha`), at 1 by default. `min_rows` is as for `dirichlet`.
    """
    listed = isinstance(clients, list | tuple | np.ndarray)
    count: Any = len(clients) if listed else clients  # type: ignore[arg-type]
    rows, rng = _start(data, count, require_count("min_rows", min_rows), seed)
    if not listed:
        alpha = 1.0 if alpha is None else require_number("alpha", alpha)
        owners = _urn(np.zeros(rows, np.intp), count, alpha, rng)
    elif alpha is None:
        shares = np.array([require_number("A share", share) for share in clients])  # type: ignore[union-attr]
        ends = np.cumsum(shares / shares.max())
        owners = np.searchsorted(ends / ends[-1] * rows, rng.permutation(rows) + 0.5)
    else:
        raise FedweaveTypeError("Give the clients' shares, or their number and alpha; not both.")
    return _dealt(data, _topped_up(owners, count, min_rows, rng), count, rng)


def _start(data: ClientData, clients: int, each: int, seed: int) -> tuple[int, np.random.Generator]:
    rows = count_rows(data)
    if (needed := require_count("clients", clients, 1) * each) > rows:
        raise FedweaveValueError(
            f"{clients:,} clients need {needed:,} rows, but there are {rows:,}. Ask for fewer."
        )
    return rows, np.random.default_rng(require_count("seed", seed))


def _urn(labels: Array, clients: int, alpha: float, rng: np.random.Generator) -> Array:
    """An owner for each row, by Pólya's urn, which is Dirichlet shares without the shares.

    A label's row number k follows a random earlier one with the chance k / (k + clients * alpha),
    and otherwise goes to any client. So there is no table of labels by clients, and no underflow.
    """
    ranks = ranks_within(labels, rng)
    sizes = np.bincount(labels)
    firsts = (sizes.cumsum() - sizes)[labels]
    places = firsts + ranks
    follows = rng.random(len(ranks)) < ranks / (ranks + clients * alpha)
    leaders = np.empty_like(places)
    leaders[places] = np.where(follows, firsts + rng.integers(np.maximum(ranks, 1)), places)
    while not np.array_equal(further := leaders[leaders], leaders):
        leaders = further
    return rng.integers(clients, size=len(ranks))[leaders[places]]


def _topped_up(owners: Array, clients: int, least: int, rng: np.random.Generator) -> Array:
    lacking = np.maximum(least - np.bincount(owners, minlength=clients), 0)
    if lacking.any():
        spare = np.flatnonzero(ranks_within(owners, rng) >= least)
        moved = rng.choice(spare, lacking.sum(), replace=False)
        owners[moved] = np.repeat(np.arange(clients), lacking)
    return owners


def _dealt(data: ClientData, owners: Array, clients: int, rng: np.random.Generator) -> ClientData:
    order = rng.permutation(len(owners))
    return data.take(order, owners[order], list(map(str, range(clients))))
