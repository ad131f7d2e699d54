"""Which rows are kept out of training, to test on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from fedweave.clients import LocalClients, TableClients
from fedweave.data import ClientData
from fedweave.data.splits import split_ids, split_ids_by_hash
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.privacy.price import CLIENT, Unit
from fedweave.tabular.features import Category, Classes, Features, as_labels
from fedweave.tabular.recipe import TableRecipe, unit_ids
from fedweave.tabular.sources import DataConfig, same_column

_FEWEST_KINDS = 1000


@dataclass(frozen=True)
class DataPrivacy:
    """What a private run protects. Runs that release 0.1.0 began were not split `by_hash`."""

    unit: Unit = CLIENT
    by_hash: bool = True


def hold_out(
    clients: TableClients,
    given: ClientData | None,
    recipe: TableRecipe,
    config: DataConfig,
    private: DataPrivacy | None,
    partitioned: bool,
    notes: list[str],
) -> tuple[TableClients, TableClients, TableRecipe]:
    """The clients to train on and to test on, and the recipe with the share that each holds out.

    `given` is a test set that came with the data. If `partitioned`, training will get new clients.
    """
    group, by_client = recipe.group, same_column(config.group, config.client)
    whole_clients = private is not None and private.unit == CLIENT
    by_hash = private is not None and private.by_hash
    if whole_clients:
        _require_whole_clients(config, group, at_sites=clients.rows is None)
    elif private:
        _require_whole_units(config, recipe, has_own_test=bool(given) or by_client)
        group = None
    if config.test_path and config.hold_out:
        raise FedweaveValueError("Give test_path or hold_out, and not both.")

    def apart(train_ids: list[str], test_ids: list[str]) -> tuple[TableClients, TableClients]:
        train, test = clients.split(recipe)
        train, test = train.select(train_ids), _with_ids(test.select(test_ids), recipe.unit)
        return train, _apart(test, train, group, notes)

    if config.test_clients:
        train_ids, test_ids = _named(clients.client_ids, config)
        notes.append(f"Testing on {listed(test_ids)}, held out whole.")
        return *apart(train_ids, test_ids), recipe
    must_differ = by_client or (whole_clients and not partitioned)
    shared = sorted({*given} & {*clients}) if given and must_differ else []
    if shared and config.test_path:
        raise FedweaveValueError(
            f"test_path must hold other clients than those that train, but has {listed(shared, 3)}."
        )
    if given and not (shared or config.hold_out):
        notes.append(f"Testing on {'test_path' if config.test_path else 'its own test split'}.")
        test = _with_ids(LocalClients(given), recipe.unit)
        return clients, _apart(test, clients, group, notes), recipe

    share = f"{'about ' * by_hash}{config.test:.0%}"
    unowned = partitioned and len(clients) == 1  # Such rows belong to no client yet.
    single_rows = clients.rows is not None and len(clients) > 1 >= clients.rows.sizes.max()
    wanted = whole_clients or by_client or config.hold_out == "clients"
    if not unowned and (wanted or (not private and single_rows and not config.hold_out)):
        if len(clients) < 2:
            raise FedweaveValueError("There is only one client, so none can be held out.")
        split = split_ids_by_hash if by_hash else split_ids
        notes.append(f"Testing on {share} of the clients, held out whole.")
        return *apart(*split(clients.client_ids, config.test, recipe.seed)), recipe
    together = recipe.unit or recipe.group
    unit = f"groups by {quoted(together)}" if together else "rows"
    whose = "the" if unowned else "each client's"
    notes.append(f"Testing on {share} of {whose} {unit}.")
    recipe = msgspec.structs.replace(recipe, test=config.test, hashed=by_hash)
    return *clients.split(recipe), recipe


def coarse_split(recipe: TableRecipe) -> Iterator[str]:
    """A warning, if the declared labels allow so few different rows that a hash would skew them."""
    if not (recipe.hashed and recipe.features) or recipe.unit or recipe.group:
        return
    encodings = *recipe.features.inputs, recipe.features.target
    counts = [len(x.labels) if isinstance(x, Category | Classes) else math.inf for x in encodings]
    if (kinds := math.prod(counts)) < _FEWEST_KINDS:
        yield (
            f"Identical rows are held out together, and the labels allow only {kinds} kinds of "
            "row, so both sides may be biased. Name a column of ids as data.group."
        )


def one_class(features: Features, test: ClientData) -> Iterator[str]:
    """A private run cannot look for a misspelled label in the rows that train, so it looks here."""
    if isinstance(target := features.target, Classes) and len(np.unique(test.column("y"))) < 2:
        labels = listed(target.positive or target.labels)
        yield (
            "The held-out rows have fewer than two classes, so their scores mean little. Check "
            f"that {quoted(target.column)} has the labels {labels}."
        )


def _named(ids: list[str], config: DataConfig) -> tuple[list[str], list[str]]:
    """The clients that train, and those of `test_clients`."""
    if config.test_path or config.hold_out == "rows":
        raise FedweaveValueError("test_clients is the test set, so remove test_path and hold_out.")
    named = {*map(str, config.test_clients)}
    if unknown := sorted(named - {*ids}):
        raise FedweaveValueError(
            f"test_clients names {listed(unknown)}, but the clients are {listed(ids)}."
        )
    if len(named) == len(ids):
        raise FedweaveValueError("test_clients names every client, so none is left to train.")
    return [name for name in ids if name not in named], [name for name in ids if name in named]


def _require_whole_clients(config: DataConfig, group: str | None, at_sites: bool) -> None:
    # `_apart` would let the training rows decide the test rows, but real sites never get to it.
    is_harmless = at_sites and (config.hold_out == "clients" or bool(config.test_clients))
    if config.hold_out == "rows" or (group and not is_harmless):
        raise FedweaveValueError(
            "A private run holds out whole clients, since scores on a training client's rows would "
            + ("expose it. Drop the group's column." if group else "expose it. Remove hold_out.")
        )


def _require_whole_units(config: DataConfig, recipe: TableRecipe, has_own_test: bool) -> None:
    if recipe.group in (None, recipe.unit):
        return
    if recipe.unit:
        raise FedweaveValueError(
            f"The rows of each {quoted(recipe.unit)} are held out together, since that is "
            "privacy.unit. Remove data.group, and drop its column."
        )
    if has_own_test or config.hold_out == "clients" or config.test_clients:
        raise FedweaveValueError(
            "In a private run, the training rows may not decide which groups are tested. "
            "Remove data.group, or hold out rows of each client."
        )


def _with_ids(test: TableClients, unit: str | None) -> TableClients:
    """A row with no id may be that of a unit that trains. Real sites keep their scores."""
    if unit is None or test.rows is None:
        return test
    return LocalClients(test.rows.take(unit_ids(test.rows.column(unit)) != ""))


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
