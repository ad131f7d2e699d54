"""Tensors that are held in another arrangement than PyTorch's, until an operation needs that one.

Elementwise work is done in the arrangement at hand, so one lasts from layer to layer.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax


@dataclass(frozen=True)
class Arranged(abc.ABC):
    array: jax.Array

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[Any, ...]:
        """As PyTorch sees it."""

    @abc.abstractmethod
    def plain(self) -> jax.Array:
        """As PyTorch has it."""

    @abc.abstractmethod
    def arranged(self, other: Any) -> jax.Array:
        """A tensor that broadcasts against this one, arranged alike."""

    @abc.abstractmethod
    def held_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Where these of PyTorch's axes are in the array."""

    def holding(self, array: jax.Array) -> Self:
        return replace(self, array=array)

    def _of_my_rank(self, other: Any) -> jax.Array:
        x = plain(other)
        return lax.expand_dims(x, range(len(self.shape) - x.ndim))


@dataclass(frozen=True)
class ChannelsLast(Arranged):
    """Images as XLA's fast convolutions take them."""

    @property
    def shape(self) -> tuple[Any, ...]:
        rows, *pixels, channels = self.array.shape
        return (rows, channels, *pixels)

    def plain(self) -> jax.Array:
        return jnp.moveaxis(self.array, -1, 1)

    def arranged(self, other: Any) -> jax.Array:
        if isinstance(other, ChannelsLast) and other.array.ndim == self.array.ndim:
            return other.array
        return jnp.moveaxis(self._of_my_rank(other), 1, -1)

    def held_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        last = self.array.ndim - 1
        return tuple([0, last, *range(1, last)][axis] for axis in axes)


@dataclass(frozen=True)
class Unmerged(Arranged):
    """PyTorch has merged `axis` with the next, which holds the rows, as time-major code does.

    That would scatter a short batch's padding among its rows, where no mask can follow it.
    """

    axis: int

    @property
    def shape(self) -> tuple[Any, ...]:
        shape, at = self.array.shape, self.axis
        return (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])

    def plain(self) -> jax.Array:
        return self.array.reshape(self.shape)

    def arranged(self, other: Any) -> jax.Array:
        if isinstance(other, Unmerged) and other.array.shape == self.array.shape:
            return other.array
        x, at = self._of_my_rank(other), self.axis
        halves = (1, 1) if x.shape[at] == 1 else self.array.shape[at : at + 2]
        return x.reshape(*x.shape[:at], *halves, *x.shape[at + 1 :])

    def held_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis + (axis >= self.axis) for axis in axes)


def plain(x: Any) -> Any:
    return x.plain() if isinstance(x, Arranged) else x


def channels_last(x: Any) -> jax.Array:
    """A batch of images, with the channels on the last axis."""
    return x.array if isinstance(x, ChannelsLast) else jnp.moveaxis(plain(x), 1, -1)
