"""A release's interface as plain data, and the ways in which later code can break its callers.

An interface maps each dotted name, and each command, to its parameters, or to None if only the name
is promised. A parameter is `[name, kind]`, followed by its default if it has one.
"""

import inspect
import pkgutil
from pathlib import PurePath

import typer

from fedweave.cli import app

P = inspect.Parameter
KINDS = {
    P.POSITIONAL_ONLY: "position",
    P.POSITIONAL_OR_KEYWORD: "either",
    P.VAR_POSITIONAL: "*",
    P.KEYWORD_ONLY: "keyword",
    P.VAR_KEYWORD: "**",
}
SOME_DEFAULT = "..."  # It is no simple value, so only its presence is compared.


def spelled(default):
    default = str(default) if isinstance(default, PurePath) else default
    simple = isinstance(default, int | float | str | None) or (type(default), default) == (
        tuple,
        (),
    )
    return repr(default) if simple else SOME_DEFAULT


def parameters_of(thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):  # a constant, a property or a module
        return None
    return [
        [each.name, KINDS[each.kind], *([] if each.default is P.empty else [spelled(each.default)])]
        for each in signature.parameters.values()
    ]


def commands(command=None, name="$ fedweave"):
    """An option's name shows whether it takes a value, and whether it may be repeated."""
    command = command or typer.main.get_command(app)
    parameters = []
    for each in command.params:
        default = [] if each.required else [spelled(each.default)]
        if each.param_type_name == "argument":
            parameters.append([each.name, "*" if each.nargs == -1 else "position", *default])
            continue
        value = "" if each.is_flag else " VALUE..." if each.multiple else " VALUE"
        flags = [*each.opts, *each.secondary_opts]
        parameters += [[flag + value, "keyword", *default] for flag in flags]
    found = {name: parameters}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def current(names):
    """Today's interface, for those of `names` that still exist."""
    found = commands()
    for name in names:
        if name.startswith("$"):
            continue
        owner, _, member = name.rpartition(".")
        try:
            found[name] = parameters_of(pkgutil.resolve_name(name))
        except (ImportError, AttributeError):
            if owner in found and member in fields_of(pkgutil.resolve_name(owner)):
                found[name] = None
    return found


def fields_of(thing):
    """A field with no default is no attribute of its class."""
    return {
        name for base in getattr(thing, "__mro__", ()) for name in inspect.get_annotations(base)
    }


def breaks(old, new):
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif parameters is not None and new[name] is None:
            yield f"{name} cannot be called"
        elif parameters is not None:
            yield from (f"{name}: {fault}" for fault in broken_parameters(parameters, new[name]))


def broken_parameters(old, new):
    added = list(new)
    for position, (name, kind, *default) in enumerate(old):
        successor = next(
            (p for at, p in enumerate(new) if fills(name, kind, position, p, at)), None
        )
        if successor is None:
            yield f"{name} is gone, has moved, or is passed in another way"
            continue
        added.remove(successor)
        if default and not successor[2:]:
            yield f"{name} is now required"
        elif default not in ([], [SOME_DEFAULT], successor[2:]):
            yield f"the default of {name} was {default[0]}, and is now {successor[2]}"
    for name, kind, *default in added:
        if not default and kind not in ("*", "**"):
            yield f"{name} is new and required"


def fills(name, kind, position, parameter, at):
    """Whether `parameter`, at position `at`, takes every argument that the old one did."""
    new_name, new_kind, *_ = parameter
    return {
        "position": at == position and new_kind in ("position", "either"),
        "either": at == position and (new_name, new_kind) == (name, "either"),
        "*": at == position and new_kind == "*",
        "keyword": new_name == name and new_kind in ("either", "keyword"),
        "**": new_kind == "**",
    }[kind]
