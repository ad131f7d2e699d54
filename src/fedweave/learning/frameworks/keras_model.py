"""A Keras 3 model on JAX. Each call gets the model itself, in a scope that holds other values.

Not every model can be copied, and layers mutate themselves in a call. So calls hold a lock, which
costs little: they are traces, and compiled code runs without them.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.frameworks.keras_names import paths_of
from fedweave.learning.frameworks.traced import Arrays, TracedModule, Use

_LOCK = threading.RLock()  # One for all models, since they may share layers.


class Keras(TracedModule):
    def __init__(self, module: Any) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise FedweaveValueError(
                f"Model.from_keras needs Keras on JAX, and it is on {backend}. "
                "Set KERAS_BACKEND=jax before Keras or TensorFlow is first imported."
            )
        if not isinstance(module, keras.Layer):
            raise FedweaveTypeError(f"Expected a keras.Model or a keras.Layer, found {module!r}.")
        if not module.built:
            raise FedweaveValueError(
                "The Keras model is not built. Begin it with keras.Input, or call it on a batch."
            )
        self._original, layers = module, module._flatten_layers()
        self._norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
        self._seeds = [x for x in module.variables if x.name == "seed_generator_state"]
        self.draws = bool(self._seeds)
        by_path = paths_of(module.weights, layers)
        self._paths = {path.replace("/", "."): path for path in by_path}
        self._weights = {name: by_path[path] for name, path in self._paths.items()}
        with _LOCK:
            trainable = {*map(id, module.trainable_weights)}
        self.trainable, self.others = {}, {}
        for name, weight in self._weights.items():
            (self.trainable if id(weight) in trainable else self.others)[name] = _copy(weight.value)

    def run(
        self, use: Use, arrays: Arrays, frozen: Collection[str], key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        given = [(weight, arrays[name]) for name, weight in self._weights.items()]
        if key is not None:
            seeds = jax.random.bits(key, (len(self._seeds), 2), "uint32")
            given += zip(self._seeds, seeds, strict=True)
        scope, found = keras.StatelessScope(given, collect_losses=True), []
        before = {name: scope.get_current_value(x) for name, x in self._weights.items()}
        with _LOCK, self._holding(frozen), scope:
            _Around(lambda: found.append(use(self._original)))(training=train)
        after = {name: scope.get_current_value(x) for name, x in self._weights.items()}
        return found[0], arrays | {name: x for name, x in after.items() if x is not before[name]}

    def export(self, arrays: Arrays) -> Any:
        for name, weight in self._weights.items():
            weight.assign(_copy(arrays[name]))
        return self._original

    def stored_name(self, name: str) -> str:
        return self._paths[name]

    @contextlib.contextmanager
    def _holding(self, frozen: Collection[str]) -> Iterator[None]:
        """A BatchNorm whose statistics are frozen uses them, as it does if it is not trainable."""
        held = {id(self._weights[name]) for name in frozen}
        with contextlib.ExitStack() as undo:
            for norm in self._norms:
                if norm.built and id(norm.moving_mean) in held:
                    for part in [*norm.weights, norm]:
                        undo.callback(setattr, part, "trainable", part.trainable)
                    norm.trainable = False
            yield


def _copy(array: Any) -> jax.Array:
    """Keras's own `fit` frees the arrays that a model holds."""
    return jnp.array(array)


class _Around(keras.Layer):  # type: ignore[misc]
    """Every layer that is called within another's call inherits its `training`."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="loss", dtype="float32")
        self._work, self.built = work, True

    def call(self, inputs: None = None, training: bool | None = None) -> None:
        self._work()
