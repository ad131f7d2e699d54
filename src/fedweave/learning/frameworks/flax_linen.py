"""A Flax Linen module. Each call gets it bound to its variables.

Linen has no training mode, only arguments and fields with customary names. So each such argument
that a call leaves out is filled in, and so is each such field of the outermost module.
"""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from flax.core import DenyList

import fedweave as fw
from fedweave.errors import FedweaveTypeError
from fedweave.learning.frameworks.flax_trees import arrays_of, dotted, with_arrays
from fedweave.learning.frameworks.traced import Arrays, TracedModule, Use, require_no_state
from fedweave.learning.functions import Function, ModelFunctions
from fedweave.types import values

# What each is in training.
_FLAGS = dict.fromkeys(["train", "training", "is_training"], True)
_FLAGS |= dict.fromkeys(["deterministic", "use_running_average"], False)
_UNKNOWN_SIZE = 32


class Linen(TracedModule):
    """A parameter's name lacks its collection, and every other array's begins with its own."""

    draws = True  # Any of its methods may call make_rng.

    def __init__(self, module: Any, variables: Any, functions: ModelFunctions) -> None:
        if variables is None:
            variables = module.variables if module.scope else _initial(module, functions)
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise FedweaveTypeError(
                "Expected variables with a 'params' collection, as module.init gives them, "
                f"found {values.describe(variables)}."
            )
        self._original, self._collections = module, _lasting(variables)
        self._params = self._collections.pop("params", {})
        self.trainable, self.others = arrays_of(self._params), arrays_of(self._collections)

    def run(
        self, use: Use, arrays: Arrays, frozen: Collection[str], key: Any, train: bool
    ) -> tuple[Any, Arrays]:
        # Every stream falls back on "params". `nn.jit` tells the modes apart by what is mutable.
        rngs = {"params": jax.random.key(0) if key is None else key}
        mutable = DenyList(("params", f"train={train}"))
        apply = nn.apply(_in_mode(use, frozen, train), _set_to(self._original, train), mutable)
        found, after = apply(self.export(arrays), rngs=rngs)
        return found, arrays_of(after)

    def export(self, arrays: Arrays) -> Any:
        params = with_arrays(self._params, arrays)
        return {"params": params, **with_arrays(self._collections, arrays)}

    def stored_name(self, name: str) -> str:
        return f"params.{name}" if name in self.trainable else name


def _initial(module: Any, functions: ModelFunctions) -> Any:
    def ones(leaf: Any) -> Any:
        return np.ones([_UNKNOWN_SIZE if size is None else size for size in leaf.shape], leaf.dtype)

    def initialise(batch: Any) -> Any:
        use = _in_mode(Use(functions.loss, batch, jax.random.key(1), True), (), True)
        return _lasting(nn.init(use, _set_to(module, True))(jax.random.key(0)))

    require_no_state(functions)
    batch_type = functions.traced_type
    return fw.jax_computation(initialise, batch_type)(values.build(batch_type, ones))


def _lasting(variables: Any) -> dict[str, Any]:
    """What `sow` gathered is in tuples, and belongs to one call."""
    flat = traverse_util.flatten_dict(variables).items()
    return traverse_util.unflatten_dict({path: x for path, x in flat if not isinstance(x, tuple)})


def _set_to(module: Any, train: bool) -> Any:
    fields = {field.name for field in dataclasses.fields(module)}
    return module.clone(**{name: _FLAGS[name] == train for name in fields & _FLAGS.keys()})


def _in_mode(use: Use, frozen: Collection[str], train: bool) -> Function:
    def fill_in(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, signature = context.module, inspect.signature(context.orig_method)
        call = signature.bind_partial(*args, **kwargs)
        for name in _FLAGS.keys() & signature.parameters.keys():
            if call.arguments.get(name) is None and vars(layer).get(name) is None:
                call.arguments[name] = _FLAGS[name] == train
        if (
            isinstance(layer, nn.BatchNorm)
            and "use_running_average" in signature.parameters
            and dotted(["batch_stats", *layer.path, "mean"]) in frozen
        ):
            # The layer is this call's own copy, and Flax refuses a flag that is given twice.
            vars(layer)["use_running_average"], call.arguments["use_running_average"] = None, True
        return method(*call.args, **call.kwargs)

    def intercepted(module: Any) -> Any:
        with nn.intercept_methods(fill_in):
            return use(module)

    return intercepted
