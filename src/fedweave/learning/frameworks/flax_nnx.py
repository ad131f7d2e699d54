"""A Flax NNX module. Each call gets a new one, merged from the original's graph."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from fedweave.errors import FedweaveTypeError
from fedweave.learning.frameworks.flax_trees import arrays_of, dotted, with_arrays
from fedweave.learning.frameworks.traced import Arrays, TracedModule, Use


class Nnx(TracedModule):
    """A shared parameter is one array, under its first name. The graph keeps it tied."""

    def __init__(self, module: Any, variables: Any) -> None:
        if not isinstance(module, nnx.Module):
            raise FedweaveTypeError(f"Expected an nnx.Module or a linen.Module, found {module!r}.")
        if variables is not None:
            raise FedweaveTypeError("variables= is for Linen. An NNX module holds its own.")
        self._original = module
        self._graph, state = nnx.split(module)
        self._state = with_arrays(state, {})
        kinds = nnx.Param, nnx.RngKey, (nnx.RngState, nnx.Intermediate), ...
        self.trainable, self._keys, _, self.others = map(arrays_of, nnx.split_state(state, *kinds))
        self.draws = bool(self._keys)

    def run(
        self, use: Use, arrays: Arrays, frozen: Collection[str], key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        keys = {
            name: jax.random.split(jax.random.fold_in(key, number), first.shape)
            for number, (name, first) in enumerate(self._keys.items())
            if key is not None
        }
        module = nnx.merge(self._graph, with_arrays(self._state, arrays | keys))
        (module.train if train else module.eval)()
        for path, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm) and dotted([*path, "mean"]) in frozen:
                layer.eval()
        return use(module), arrays_of(nnx.state(module))

    def export(self, arrays: Arrays) -> Any:
        nnx.update(self._original, with_arrays(nnx.state(self._original), arrays))
        return self._original
