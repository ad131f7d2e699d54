"""Assertions that the tests of the language share."""

import contextlib
import linecache
from pathlib import Path

import numpy as np
import pytest

import fedweave as fw
from fedweave.types import containers


@contextlib.contextmanager
def refused(kind, *phrases, line=""):
    """The block raises a FedweaveError of `kind` that has the phrases, and names a test's line."""
    with pytest.raises(kind) as caught:
        yield caught
    error = caught.value
    assert isinstance(error, fw.FedweaveError), repr(error)
    for phrase in phrases:
        assert phrase in error.message
    file, number = error.location
    assert Path(file).is_relative_to(Path(__file__).parents[1])
    assert f"{file}:{number}" in str(error)
    assert line in linecache.getline(file, number)


def assert_same(found, expected):
    """Equal numbers in the same containers, with the same names in the same order."""
    if (parts := containers.unpack(expected)) is None:
        assert containers.unpack(found) is None
        assert np.asarray(found).tolist() == np.asarray(expected).tolist()
        return
    assert type(found) is type(expected)
    container, names, children = containers.unpack(found)
    assert (container, list(names)) == (parts[0], list(parts[1]))
    for one, other in zip(children, parts[2], strict=True):
        assert_same(one, other)


def run(fn, type_, *arguments):
    """Traces `fn` for one type or a list of them, and calls it."""
    types = type_ if isinstance(type_, list) else [type_]
    return fw.federated_computation(fn, *types)(*arguments)
