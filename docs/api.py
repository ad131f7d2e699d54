"""Writes api.md from the public names' signatures and docstrings: `python docs/api.py`."""

import functools
import importlib
import inspect
from pathlib import Path

from fedweave.backends.base import Backend

PAGES = {
    "": "[The language](language.md), [types](types.md), [programs](programs.md)",
    "backends": "[Scaling out](scale.md)",
    "compiler": "[Programs](programs.md), [the file format](format.md)",
    "data": "[Learning](learning.md), [tables](data.md), [data sets](datasets.md)",
    "data.partitioners": "[Data sets](datasets.md#partitioners)",
    "data.samplers": "[Data sets](datasets.md#samplers)",
    "learning": "[Learning](learning.md), [algorithms](algorithms.md)",
    "aggregators": "[Aggregators](aggregators.md)",
    "privacy": "[Privacy](privacy.md)",
    "analytics": "[Analytics](analytics.md)",
    "experiment": "[Runs](runs.md), [experiments](experiments.md)",
    "deploy": "[Real federations](federations.md)",
}
# Classes that users are given and never build, and members that are for Fedweave's own use.
GIVEN = {
    "Aggregator", "ClientData", "Computation", "FedweaveError", "Metric", "Protection", "Result",
    "Sampler", "Spend", "Statistic", "Type", "Value",
}  # fmt: skip
INTERNAL = {
    "add_context", "children", "dtype_name", "ends", "index", "is_mapping", "kinds", "leaves",
    "per_client", "plain", "run_clients", "tree_flatten_with_keys", "tree_unflatten",
    "with_children",
}  # fmt: skip
LEAD = """# API reference

These are all the public names. `help()` has each one's full text, and the pages explain them.
[`api.py`](api.py) writes this page.
"""


def call(name, thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):  # a constant, or a class with a built-in constructor
        return name
    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in signature.parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def shown(default):
    plain = isinstance(default, int | float | str | None) or default in (
        (),
        inspect.Parameter.empty,
    )
    return default if plain or len(repr(default)) < 9 else ...


def entry(name, thing):
    text = thing.__doc__ if callable(thing) and thing.__doc__ else ""
    summary = " ".join(text.split("\n\n")[0].split())
    generated = summary.startswith(f"{name}(")  # by a dataclass
    return f"`{name if name in GIVEN else call(name, thing)}`" + (
        f": {summary}" if summary and not generated else ""
    )


def members(kind):
    own = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
    for name, each in own.items():
        if name in INTERNAL or (name == "run" and issubclass(kind, Backend)):
            continue
        if isinstance(each, property | functools.cached_property):
            yield f"`.{name}`"
        elif inspect.isroutine(each):
            yield f"`{call('.' + name, getattr(kind, name))}`"


def lines():
    yield LEAD
    for path, pages in PAGES.items():
        module = importlib.import_module(f"fedweave.{path}".rstrip("."))
        yield f"## `{f'fw.{path}'.rstrip('.')}`\n\n{pages}.\n"
        for name in sorted(module.__all__):
            if not inspect.ismodule(thing := getattr(module, name)):
                yield f"- {entry(name, thing)}"
            if inspect.isclass(thing) and (found := [*members(thing)]):
                yield f"  - {', '.join(found)}"
        yield ""


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text("\n".join(lines()), encoding="utf-8")
