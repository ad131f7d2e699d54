"""Every public name has a Google-style docstring that matches its signature, and examples run.

A test's id is the dotted name, so `-k fw.learning` selects one package.
"""

import doctest
import functools
import importlib
import inspect
import re
import types
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw

SOURCE = Path(fw.__file__).parent
# Classes that users are given and never build, so their constructors need no `Args:`.
GIVEN = {
    *("Aggregator", "Backend", "ClientData", "Computation", "FedweaveError", "Metric"),
    *("Protection", "Result", "Sampler", "Spend", "Statistic", "Type", "Value"),
}
# Members that only Fedweave's other packages and JAX call.
INTERNAL = {
    *("add_context", "children", "dtype_name", "ends", "index", "is_mapping", "kinds", "leaves"),
    *("per_client", "plain", "run_clients", "tree_flatten_with_keys", "tree_unflatten"),
    "with_children",
}
MAIN = [
    *("fw.federated_computation", "fw.jax_computation", "fw.python_computation"),
    *("fw.federated_broadcast", "fw.federated_map", "fw.federated_mean", "fw.federated_sum"),
    *("fw.IterativeProcess", "fw.to_type", "fw.using", "fw.explain", "fw.save"),
    *("fw.data.ClientData", "fw.data.load", "fw.data.partitioners.dirichlet"),
    *("fw.data.samplers.uniform", "fw.learning.Model", "fw.learning.fed_avg"),
    *("fw.learning.evaluation", "fw.aggregators.clipped", "fw.aggregators.dp"),
    *("fw.aggregators.secure", "fw.privacy.epsilon", "fw.analytics.mean", "fw.experiment.train"),
]
PROPERTY = property | functools.cached_property
MEMBER = types.FunctionType | classmethod | staticmethod | PROPERTY


def public_names(module, prefix):
    """The functions and classes in `__all__`, at any depth, and each class's own members."""
    for name in module.__all__:
        thing, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(thing):
            yield from public_names(thing, path)
        elif callable(thing):
            yield path, thing
        for key, member in vars(thing).items() if inspect.isclass(thing) else ():
            if isinstance(member, MEMBER) and not key.startswith("_") and key not in INTERNAL:
                yield f"{path}.{key}", getattr(thing, key)


PUBLIC = dict(public_names(fw, "fw"))


def docstring(thing):
    """A method may inherit its docstring, and a class may not."""
    return (
        inspect.cleandoc(thing.__doc__ or "") if inspect.isclass(thing) else inspect.getdoc(thing)
    )


def section(text, title):
    """The indented lines under `title:`."""
    found = re.search(rf"^{title}:\n((?: {{4}}.*\n|\n)+)", text + "\n", re.MULTILINE)
    return found[1].rstrip() if found else ""


def entries(text, title):
    return re.findall(r"^ {4}\*{0,2}(\w+)(?: \(.*?\))?:\s+\S", section(text, title), re.MULTILINE)


def parameters(thing):
    if inspect.isclass(thing) and typing.Protocol in thing.__bases__:
        return []
    names = inspect.signature(thing).parameters
    return [name for name in names if name != "self" and not name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    thing = PUBLIC[name]
    text = docstring(thing)
    assert text, "It has no docstring."
    assert not text.startswith(f"{name.rpartition('.')[2]}("), "Its docstring is a generated one."
    if isinstance(thing, PROPERTY):
        return
    if inspect.isclass(thing) and not section(text, "Args"):
        if thing.__name__ not in GIVEN:  # A record may describe its fields as attributes.
            assert set(parameters(thing)) <= set(entries(text, "Attributes"))
        return
    assert sorted(entries(text, "Args")) == sorted(parameters(thing))
    if not inspect.isclass(thing):
        gives_nothing = inspect.signature(thing).return_annotation in (None, "None")
        assert gives_nothing or section(text, "Returns") or section(text, "Yields")


@pytest.mark.parametrize("name", MAIN)
def test_a_main_name_has_an_example(name):
    assert ">>> " in section(docstring(PUBLIC[name]), "Examples")


def run_examples(name, text):
    given = {"__name__": "__main__", "fw": fw, "np": np, "jnp": jnp, "jax": jax, "optax": optax}
    examples = doctest.DocTestParser().get_doctest(text, given, name, None, None)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    report = []
    if runner.run(examples, out=report.append).failed:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k, v in PUBLIC.items() if ">>> " in (docstring(v) or "")])
def test_the_examples_of_a_public_name_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(name, docstring(PUBLIC[name]))


@pytest.mark.slow
def test_the_examples_of_modules_and_internal_names_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = set(map(docstring, PUBLIC.values()))
    for path in SOURCE.rglob("*.py"):
        if ">>> " in path.read_text("utf-8"):
            dotted = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
            module = importlib.import_module(dotted.removesuffix(".__init__"))
            for found in doctest.DocTestFinder().find(module):
                if found.examples and inspect.cleandoc(found.docstring) not in public:
                    run_examples(found.name, found.docstring)
