"""Runs an analysis at the clients that can take part in it."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fedweave.clients import LeftOut, as_clients
from fedweave.errors import FedweaveError

_Arguments = ParamSpec("_Arguments")
_Found = TypeVar("_Found")

_UNSAID = "data", "protection", "each_site"  # in what a site's operator is shown


def analysis(function: Callable[_Arguments, _Found]) -> Callable[_Arguments, _Found]:
    """If a real site must be left out at some step, all the steps are taken again without it."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Found:
        given = signature.bind(*args, **kwargs).arguments
        said = [f"{name}={value!r}" for name, value in given.items() if name not in _UNSAID]
        method = function.__name__ + " by site" * (given.get("by_site") is True)
        clients = as_clients(given["data"])
        while True:
            try:
                asked = clients.asking(method, ", ".join(said))
                return function(**given | {"data": asked})  # type: ignore[call-arg, arg-type]
            except LeftOut as out:
                clients = clients.without(out.reasons)
            except FedweaveError as error:
                for note in clients.notes:
                    error.add_context(note)
                raise

    return run
