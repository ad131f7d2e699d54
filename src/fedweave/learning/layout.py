"""A model's weights in two forms: the user's own containers, and pytrees without frozen arrays.

JAX and optax need pytrees, so a `fw.Struct` stands in for any dataclass or attrs class that JAX
does not know.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.learning.weights import Choice, by_name, chosen, filled, is_float, without
from fedweave.types import TEXT, values


@dataclass(frozen=True)
class Untrained:
    """Parameters that no gradient trains, as trees' are. They may hold integers, and may grow."""

    value: Any
    type: fw.Type


class WeightLayout:
    """`params` and `state` are the initial pytrees. The two types have the user's containers."""

    def __init__(self, params: Any, state: Any, frozen: Choice) -> None:
        if isinstance(params, Untrained):
            self.state_type, self.state = _pytree_of(state, "state")
            self.params_type = self._whole_type = params.type
            self.params = self._whole = params.value
            return
        self._whole_type, self._whole = _pytree_of(params, "params")
        self.state_type, self.state = _pytree_of(state, "state")
        arrays = by_name(params=self._whole)
        names = set(chosen("frozen", frozen, arrays))
        self.params = _trainable(without(self._whole, "params", names))
        kept = (None if name in names else array for name, array in arrays.items())
        self.params_type = fw.infer_type(values.unflatten(self._whole_type, kept))

    def outward(self, params: Any, state: Any) -> tuple[Any, Any]:
        """Both in the user's containers, with the frozen parameters put back."""
        whole = values.unflatten(self._whole_type, jax.tree.leaves(filled(params, self._whole)))
        return whole, values.unflatten(self.state_type, jax.tree.leaves(state))

    def next_state(self, returned: Any) -> Any:
        """The state that a loss returned, as a pytree."""
        leaves = values.flatten(returned, self.state_type, "the loss's state", _same_type)
        return jax.tree.unflatten(jax.tree.structure(self.state), leaves)


def _pytree_of(given: Any, path: str) -> tuple[fw.Type, Any]:
    """A copy in JAX's arrays: its type in the user's containers, and itself as a pytree."""
    type_ = fw.infer_type(given)
    leaves = values.flatten(given, type_, path, _array)
    tree = values.unflatten(fw.transform_type(type_, _as_pytree), leaves)
    return fw.infer_type(values.unflatten(type_, leaves)), tree


def _array(value: Any, type_: fw.Type, path: str) -> jax.Array:
    if not isinstance(type_, fw.TensorType) or type_.dtype == TEXT:
        raise FedweaveTypeError(
            f"{path}: expected floats or integers, found {type_}. Let the loss close over it."
        )
    return jnp.array(value)


def _as_pytree(type_: fw.Type) -> fw.Type:
    if not isinstance(type_, fw.StructType):
        return type_
    unknown_to_jax = jax.tree_util.all_leaves([values.build(type_, lambda _: 0)])
    return fw.StructType(type_.elements) if unknown_to_jax else type_


def _trainable(params: Any) -> Any:
    if not (arrays := by_name(params=params)):
        raise FedweaveValueError("The model has nothing to train: params is empty, or all frozen.")
    for name, array in arrays.items():
        if not is_float(array):
            raise FedweaveTypeError(
                f"{name}: expected floats, found {fw.infer_type(array)}. "
                "Name it in frozen=, or move it to state=."
            )
    return params


def _same_type(value: Any, type_: fw.Type, path: str) -> jax.Array:
    if (found := fw.infer_type(array := jnp.asarray(value))) != type_:
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found {found}. State must keep its shapes and dtypes."
        )
    return array
