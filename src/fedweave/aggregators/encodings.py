"""How a built-in aggregator inside DP hands a client's value to the private sum.

The private operator clips whatever it is given, so no guarantee rests on an encoding.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import fedweave as fw
from fedweave.ir.private.mechanisms import Grid

Clip = Callable[[fw.Value], fw.Value]


class Encoded(NamedTuple):
    """What each client sends, with how the server decodes it, or the grid of a secure sum."""

    message: fw.Value
    decode: Callable[[Any], Any] | None = None
    grid: Grid | None = None


class Encoder(abc.ABC):
    @abc.abstractmethod
    def encoded(self, value: fw.Value, clip: Clip) -> Encoded | None:
        """One that changes a value applies `clip` first. None if it wraps a user's own sum."""


def encoded(aggregator: Any, value: fw.Value, clip: Clip = lambda value: value) -> Encoded | None:
    return aggregator.encoded(value, clip) if isinstance(aggregator, Encoder) else None
