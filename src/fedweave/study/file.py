"""The study file, checked in full with no data read.

An analysis's keys, and their types, come from the signature of its function in `fw.stats`.
"""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedweave import stats
from fedweave.errors import FedweaveTypeError, FedweaveValueError, printable
from fedweave.experiment.config import parts, settings
from fedweave.experiment.config.file import data_table
from fedweave.experiment.config.parts import Part, PartReader
from fedweave.experiment.config.settings import Table, dotted, shown
from fedweave.stats.regression.families import FAMILIES
from fedweave.stats.results import StatsResult
from fedweave.tabular.sources import DataConfig

VERSION = 1
MOST_ANALYSES, MOST_BYTES, LONGEST_TITLE = 200, 1_000_000, 300
FUNCTIONS: dict[str, Callable[..., StatsResult]] = {n: getattr(stats, n) for n in stats.__all__}

_TOP = "version", "title", "protection", "privacy", "aggregator", "data", "analysis"
_FOR_TRAINING = {
    **dict.fromkeys(["target", "positive"], "Each analysis names its own outcome."),
    **dict.fromkeys(
        ["group", "hold_out", "test", "test_clients", "test_path"],
        "No rows are held out. To choose some, give an analysis a `where`.",
    ),
    "ranges": "Its secure sums need no ranges.",
}
# Where a signature allows more than a file can mean.
_NARROWER: dict[str, Any] = {
    "at": list[float],
    "cov_type": Literal["nonrobust", "HC0", "HC1"],
    "family": Literal[*FAMILIES],
    "ties": Literal["efron", "breslow"],
}


@dataclass(frozen=True)
class Analysis:
    """`number` counts from 1. `arguments` has only the keywords that the file gives."""

    number: int
    name: str
    title: str | None
    arguments: Table
    secure: bool


@dataclass(frozen=True)
class Study:
    """Paths are absolute. `source` is the user's function, if one gives the rows."""

    title: str
    data: DataConfig
    source: Part | None
    analyses: list[Analysis]
    reader: PartReader


def read(source: Any, overrides: Iterable[tuple[str, Any]] = (), for_sites: bool = False) -> Study:
    """From a file, or a dict of the same content, whose paths start at the current folder."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser().absolute()
        if path.exists() and (not path.is_file() or path.stat().st_size > MOST_BYTES):
            raise FedweaveValueError(
                f"{printable(path)} is not a study, which is a TOML file of at most "
                f"{MOST_BYTES:,} bytes."
            )
        tables, folder, title = settings.read(path), path.parent, printable(path.stem)
    elif isinstance(source, Mapping):
        tables, folder, title = dict(source), Path.cwd(), "Study"
    else:
        raise FedweaveTypeError(f"A study is a TOML file or a dict, found {shown(source)}.")
    for key, value in overrides:
        tables = settings.overridden(tables, key, value)

    # First, since a later version may have keys that this one lacks.
    version = tables.get(settings.match("version", tables) or "", VERSION)
    if settings.typed("version", version, int) != VERSION:
        raise FedweaveValueError(f"version is {shown(version)}, and this release reads {VERSION}.")
    top = settings.keyed("", tables, _TOP, [f"data.{key}" for key in _data_keys()])
    title = _title(top.get("title")) or title
    analyses = _analyses(top.get("analysis", []), _is_secure(top))
    with (reader := PartReader(folder, for_sites)).code.blaming():
        function, data = _data(top.get("data", {}), reader)
    return Study(title, data, function, analyses, reader)


def _data_keys() -> list[str]:
    return [key for key in DataConfig.__struct_fields__ if key not in _FOR_TRAINING]


def _data(given: Any, reader: PartReader) -> tuple[Part | None, DataConfig]:
    if isinstance(given, Mapping):
        is_own = parts.names_function(given)
        for key in (key for key, value in given.items() if value is not None):
            if found := settings.match(key, _FOR_TRAINING):
                raise FedweaveValueError(f"A study has no data.{found}. {_FOR_TRAINING[found]}")
            if is_own and (found := settings.match(key, _data_keys())):
                raise FedweaveValueError(f"data.{found} has no effect with data.function.")
            if not is_own and (found := settings.match(key, ["version", "title", "protection"])):
                raise FedweaveValueError(
                    f"There is no key data.{found}. Put {found} at the top, before any table."
                )
        given = given if is_own else settings.keyed("data", given, [*_data_keys(), "function"])
    return data_table(given, reader)


def _is_secure(top: Table) -> bool:
    """An experiment's two ways of asking for secure sums serve here too."""
    privacy = top.get("privacy", {})
    for key in privacy if isinstance(privacy, Mapping) else ():
        if not settings.match(key, ["secure"]):
            raise FedweaveValueError(
                f"There is no key {dotted('privacy', key)}. A study offers secure sums, with "
                "privacy.secure = true, and no differential privacy."
            )
    secure = settings.keyed("privacy", privacy, ["secure"]).get("secure", False)
    asked = [_asks_for_secure(key, top.get(key)) for key in ("protection", "aggregator")]
    return settings.typed("privacy.secure", secure, bool) or any(asked)


def _asks_for_secure(key: str, given: Any) -> bool:
    if given is None:
        return False
    table = given if isinstance(given, Mapping) else {"name": given}
    if len(table) != 1 or not settings.match(
        "secure", settings.keyed(key, table, ["name"]).values()
    ):
        raise FedweaveValueError(
            f'{key} must be "secure" or be left out, got {shown(given)}. A study\'s secure sums '
            "need no bounds, and it offers no differential privacy."
        )
    return True


def _analyses(given: Any, secure: bool) -> list[Analysis]:
    if not isinstance(given, list | tuple) or not all(isinstance(a, Mapping) for a in given):
        raise FedweaveTypeError("Begin each analysis with [[analysis]], in double brackets.")
    if not 1 <= len(given) <= MOST_ANALYSES:
        raise FedweaveValueError(
            f"A study has 1 to {MOST_ANALYSES} [[analysis]] tables, found {len(given):,}."
        )
    analyses = []
    for number, table in enumerate(given, 1):
        with parts.under(f"Analysis {number}"):
            analyses.append(_analysis(number, table, secure))
    return analyses


def _analysis(number: int, given: Mapping[str, Any], secure: bool) -> Analysis:
    if (key := settings.match("name", given)) is None:
        raise FedweaveValueError(f"name is missing. {settings.suggestion('', FUNCTIONS)}")
    if (name := settings.match(given[key], FUNCTIONS)) is None:
        raise FedweaveValueError(
            f"name cannot be {shown(given[key])}. {settings.suggestion(given[key], FUNCTIONS)} "
            "It is a function's name, and a heading of your own is a `title`."
        )
    _, *parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    table = settings.keyed(name, given, ["name", "title", *(each.name for each in parameters)])
    secure |= _asks_for_secure("protection", table.pop("protection", None))
    hints, arguments = typing.get_type_hints(FUNCTIONS[name]) | _NARROWER, {}
    for each in parameters:
        if (key := each.name) in table:
            arguments[key] = settings.typed(dotted(name, key), table[key], hints[key])
        elif each.default is each.empty:
            raise FedweaveValueError(f"{key} is missing: {name} needs it.")
    if secure and arguments.get("each_site"):
        raise FedweaveValueError("each_site shows each site's own fit, which secure sums hide.")
    return Analysis(number, name, _title(table.get("title")), arguments, secure)


def _title(given: Any) -> str | None:
    title = "" if given is None else settings.typed("title", given, str)
    if len(title) > LONGEST_TITLE:
        raise FedweaveValueError(f"title has more than {LONGEST_TITLE} characters.")
    return " ".join(title.split()) or None
