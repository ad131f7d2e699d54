"""Which rows are kept out of training, to test on."""

import msgspec
import numpy as np

from fedweave.clients import LocalClients, TableClients
from fedweave.data import ClientData
from fedweave.data.splits import split_ids
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.tabular.features import as_labels
from fedweave.tabular.recipe import TableRecipe
from fedweave.tabular.sources import DataConfig, same_column


def hold_out(
    clients: TableClients,
    given: ClientData | None,
    recipe: TableRecipe,
    config: DataConfig,
    private: bool,
    partitioned: bool,
    notes: list[str],
) -> tuple[TableClients, TableClients, TableRecipe]:
    """The clients to train on and to test on, and the recipe with the share that each holds out.

    `given` is a test set that came with the data. If `partitioned`, training will get new clients.
    """
    group, by_client = recipe.group, same_column(config.group, config.client)
    # `_apart` would let the training rows decide the test rows, but real sites never get to it.
    is_harmless = clients.rows is None and config.hold_out == "clients"
    if private and (config.hold_out == "rows" or (group and not is_harmless)):
        raise FedweaveValueError(
            "A private run holds out whole clients, since scores on a training client's rows would "
            + ("expose it. Drop the group's column." if group else "expose it. Remove hold_out.")
        )
    if config.test_path and config.hold_out:
        raise FedweaveValueError("Give test_path or hold_out, and not both.")
    must_differ = by_client or (private and not partitioned)
    shared = sorted({*given} & {*clients}) if given and must_differ else []
    if shared and config.test_path:
        raise FedweaveValueError(
            f"test_path must hold other clients than those that train, but has {listed(shared, 3)}."
        )
    if given and not (shared or config.hold_out):
        notes.append(f"Testing on {'test_path' if config.test_path else 'its own test split'}.")
        return clients, _apart(LocalClients(given), clients, group, notes), recipe

    unowned = partitioned and len(clients) == 1  # Such rows belong to no client yet.
    single_rows = clients.rows is not None and len(clients) > 1 >= clients.rows.sizes.max()
    wanted = private or by_client or config.hold_out == "clients"
    if not unowned and (wanted or (single_rows and not config.hold_out)):
        if len(clients) < 2:
            raise FedweaveValueError("There is only one client, so none can be held out.")
        train_ids, test_ids = split_ids(clients.client_ids, config.test, recipe.seed)
        train, test = clients.split(recipe)
        train, test = train.select(train_ids), test.select(test_ids)
        notes.append(f"Testing on {config.test:.0%} of the clients, held out whole.")
        return train, _apart(test, train, group, notes), recipe
    unit = f"groups by {quoted(group)}" if group else "rows"
    whose = "the" if unowned else "each client's"
    notes.append(f"Testing on {config.test:.0%} of {whose} {unit}.")
    recipe = msgspec.structs.replace(recipe, test=config.test)
    return *clients.split(recipe), recipe


def _apart(
    test: TableClients, train: TableClients, group: str | None, notes: list[str]
) -> TableClients:
    """Without the groups that also train. Real sites cannot compare their groups."""
    if group is None or train.rows is None or test.rows is None:
        return test
    trained = {*as_labels(train.rows.column(group).ravel())} - {""}
    seen = np.array([name in trained for name in as_labels(test.rows.column(group).ravel())], bool)
    if seen.all():
        raise FedweaveValueError(f"Every {quoted(group)} that is held out also has training rows.")
    if seen.any():
        notes.append(f"Left out {seen.sum():,} test rows whose {quoted(group)} also trains.")
    return LocalClients(test.rows.take(~seen))
