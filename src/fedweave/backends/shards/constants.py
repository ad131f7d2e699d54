"""The large arrays that compiled code closes over, such as a pretrained model's frozen weights.

XLA would copy each into every executable, and fold them for minutes. So they are passed to it as
arguments, and all the programs of a process share one copy on each device.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from fedweave.types import Leaves

_LARGE = 1 << 14  # bytes
_LOCK = threading.Lock()

_known = weakref.WeakValueDictionary[Hashable, "Constant"]()


class Constant:
    """It keeps its array alive, so that the array's address goes on naming it."""

    def __init__(self, array: Any) -> None:
        self._array, self._placed = array, dict[Any, jax.Array]()

    @classmethod
    def of(cls, array: Any) -> "Constant":
        key: Hashable = id(array)
        if not isinstance(array, jax.Array):
            array = np.asarray(array)
            key = array.ctypes.data, array.shape, array.strides, array.dtype
        with _LOCK:
            return _known.setdefault(key, cls(array))

    def placed(self) -> jax.Array:
        """On JAX's default device. A CPU reads an aligned array where it lies."""
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        with _LOCK:
            if device not in self._placed:
                self._placed[device] = jax.device_put(self._array, device)
            return self._placed[device]


def hoisted(
    function: Callable[..., Any], *arguments: Any
) -> tuple[Callable[..., Any], list[Constant]]:
    """Traces `function`, and gives it as a function of `(constants, *arguments)`, with those."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    large = [k for k, x in enumerate(closed.consts) if _is_large(x)]
    small = [None if _is_large(x) else x for x in closed.consts]
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

    def staged(constants: Leaves, *arguments: Any) -> Any:
        given = dict(zip(large, constants, strict=True))
        consts = [given.get(k, x) for k, x in enumerate(small)]
        results = jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, results)

    return staged, [Constant.of(closed.consts[k]) for k in large]


def _is_large(constant: Any) -> bool:
    dtype = getattr(constant, "dtype", None)
    return isinstance(dtype, np.dtype) and constant.size * dtype.itemsize >= _LARGE
