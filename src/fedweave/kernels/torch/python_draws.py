"""Python's and NumPy's own random numbers, which an exported graph would hold as constants."""

import contextlib
import gc
import operator
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fedweave.errors import FedweaveError, Location
from fedweave.kernels.torch.graph import refusal
from fedweave.kernels.torch.recorder import patched


def refused(location: Location | None = None) -> FedweaveError:
    return refusal(
        "it draws from Python's or NumPy's generator, and every step would repeat that draw",
        location,
        "Draw with torch.rand, and choose with torch.where.",
    )


class _Draw:
    """A uniform draw, good only for comparisons that go the same way whatever it is.

    LayerDrop at a probability of 0 makes such a one.
    """

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        self._ends = np.nextafter(low, high), np.nextafter(high, low)

    def _decided(self, compare: Callable[[Any, Any], Any], other: Any) -> bool:
        if not isinstance(other, int | float) or len({compare(x, other) for x in self._ends}) > 1:
            raise refused()
        return bool(compare(self._ends[0], other))

    def __lt__(self, other: Any) -> bool:
        return self._decided(operator.lt, other)

    def __gt__(self, other: Any) -> bool:
        return self._decided(operator.gt, other)

    def _read(self, *_: Any) -> NoReturn:
        raise refused()

    __le__, __ge__ = __lt__, __gt__
    __float__ = __int__ = __bool__ = __neg__ = __pow__ = __array__ = _read
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _read
    __truediv__ = __rtruediv__ = _read


@contextlib.contextmanager
def undecided_draws() -> Iterator[None]:
    thread = threading.get_ident()

    def drawing(usual: Callable[..., Any], bounds: int) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            real = kwargs or len(args) > bounds or threading.get_ident() != thread
            return usual(*args, **kwargs) if real else _Draw(*args)

        return draw

    places = [(random, "random", 0), (np.random, "random", 0), (np.random, "rand", 0)]
    with contextlib.ExitStack() as stack:
        for owner, name, bounds in [*places, (random, "uniform", 2), (np.random, "uniform", 2)]:
            stack.enter_context(patched(owner, name, drawing(getattr(owner, name), bounds)))
        yield


class Generators:
    """All those of the process, wherever they are kept, and the states that they have now."""

    def __init__(self) -> None:
        kinds = (random.Random, np.random.BitGenerator)
        wanted = {kind for kind in {*map(type, gc.get_objects())} if issubclass(kind, kinds)}
        wanted = {kind for kind in wanted if not issubclass(kind, random.SystemRandom)}
        self._all = [each for each in gc.get_objects() if type(each) in wanted]
        self._states = self.states()

    def states(self) -> list[Any]:
        return [g.getstate() if isinstance(g, random.Random) else g.state for g in self._all]

    def moved(self) -> bool:
        return not all(map(_equal, self.states(), self._states))

    def restore(self) -> None:
        for generator, state in zip(self._all, self._states, strict=True):
            if isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.state = state


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_equal(one[key], other[key]) for key in one)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other
