"""The columns that a statistic looks at, and each client's pass over them."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.errors import FedweaveKeyError, FedweaveTypeError, FedweaveValueError
from fedweave.types import TEXT, Array, values

Names = str | Iterable[str] | None
Batch = Sequence[jax.Array]  # the chosen columns of a batch, in order

NUMBERS, STRINGS = "numbers", "text"
CODES = "fedweave.analytics.codes.v1"


class Columns:
    """Fields of a batch that hold one of `kinds`: those named, or else all that do but `ids`."""

    def __init__(
        self,
        batch_type: Any,
        names: Names,
        kinds: Sequence[str] = (NUMBERS,),
        ids: str | None = None,
    ) -> None:
        self.batch_type = fw.to_type(batch_type)
        self.types = _chosen(self.batch_type, names, kinds, ids)
        self.shapes = {name: type_.shape[1:] for name, type_ in self.types.items()}
        self.widths = [math.prod(shape) for shape in self.shapes.values()]
        self.width = sum(self.widths)
        self.text = {name for name, type_ in self.types.items() if type_.dtype == TEXT}

    def matrix(self, batch: Batch) -> jax.Array:
        """The columns side by side, as `float64[rows, width]`."""
        parts = [x.reshape(x.shape[0], n) for x, n in zip(batch, self.widths, strict=True)]
        return jnp.concatenate([part.astype(jnp.float64) for part in parts], axis=1)

    def split(self, results: jax.Array) -> dict[str, jax.Array]:
        """Each column's part of an array whose last axis is the matrix's."""
        edges = itertools.pairwise([0, *itertools.accumulate(self.widths)])
        return {
            name: results[..., start:end].reshape(results.shape[:-1] + shape)
            for (name, shape), (start, end) in zip(self.shapes.items(), edges, strict=True)
        }

    def fold(
        self,
        cohort: fw.Value,
        summarise: Callable[..., Any],
        zero: Any,
        merge: Callable[[Any, Any], Any],
        *given: fw.Value,
        categories: Mapping[str, Sequence[str]] | None = None,
    ) -> fw.Value:
        """At each client, `summarise(columns, *given)` of each batch, reduced with `merge`.

        `given` is at the clients. Text arrives as `codes` gives it, for that column's `categories`.
        """

        @fw.jax_computation
        def take_in(carry: Any, batch: Batch, given: Any) -> Any:
            with jax.enable_x64(True):
                return merge(carry, summarise(batch, *given))

        def column(batch: fw.Value, name: str) -> fw.Value:
            if name not in self.text:
                return batch[name]
            result = fw.TensorType("float64", self.types[name].shape)
            known = np.array((categories or {}).get(name, [""]), object)
            return fw.python_computation(codes, result=result, name=CODES)(batch[name], known)

        def at_client(batches: fw.Value, *given: fw.Value) -> fw.Value:
            def step(carry: fw.Value, batch: fw.Value) -> fw.Value:
                return take_in(carry, tuple(column(batch, name) for name in self.types), given)

            return fw.sequence_reduce(batches, zero, fw.federated_computation(step))

        if not given:
            return fw.federated_map(lambda batches: at_client(batches), cohort)
        return fw.federated_map(lambda batches, rest: at_client(batches, *rest), (cohort, given))

    def labels(self, categories: Mapping[str, Sequence[str]]) -> list[str]:
        """The strings that an operator over units must tell apart, for `decoded`."""
        return ["", *sorted(set().union(*categories.values()))] if self.text else []

    def decoded(self, rows: Any, categories: Mapping[str, Sequence[str]]) -> Batch:
        """The columns as `fold` gives them, of `rows` whose text is its position in `labels`."""
        type_: Any = self.batch_type
        fields = dict(zip(type_.names, values.fields(rows, type_, "rows"), strict=True))
        labels = np.array(self.labels(categories), object)
        for name in self.text:
            known = np.array(categories.get(name, [""]), object)
            # Text that is not among the labels is at -1, which is the table's last entry.
            fields[name] = jnp.asarray(np.append(codes(labels, known), len(known)))[fields[name]]
        return [fields[name] for name in self.types]

    def zeros_like(self, summarise: Callable[[Batch], Any]) -> Any:
        """Zeros in the shape of what `summarise` gives for a batch."""
        row = [jax.ShapeDtypeStruct((1, *shape), np.float64) for shape in self.shapes.values()]
        with jax.enable_x64(True):
            shapes = jax.eval_shape(summarise, row)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def codes(strings: Array, categories: Array) -> Array:
    """Each string's index in `categories`, or their number if it is absent. Empty text is NaN."""
    places = {category: float(k) for k, category in enumerate(categories)} | {"": math.nan}
    found = [places.get(string, len(categories)) for string in strings.flat]
    return np.array(found, np.float64).reshape(strings.shape)


def _kind(type_: fw.Type) -> str | None:
    if not isinstance(type_, fw.TensorType) or not type_.shape or not all(type_.shape[1:]):
        return None
    return STRINGS if type_.dtype == TEXT else None if type_.dtype.kind == "c" else NUMBERS


def _chosen(
    batch_type: fw.Type, names: Names, kinds: Sequence[str], ids: str | None
) -> dict[str, Any]:
    if not isinstance(batch_type, fw.StructType) or None in batch_type.names:
        raise FedweaveTypeError(
            f"batch_type: expected named columns, such as <x=float32[?]>, found {batch_type}. "
            "Pass data.batch_type, of data that was made from a dict."
        )
    fields, wanted = {str(name): type_ for name, type_ in batch_type.elements}, " or ".join(kinds)
    if ids is not None and ids not in fields:
        raise FedweaveKeyError(
            f"unit must be 'client', 'row' or a column's name, got {ids!r}. "
            f"The columns are {[*fields]}."
        )
    if names is None:
        names = [name for name, type_ in fields.items() if _kind(type_) in kinds and name != ids]
    chosen = {}
    for name in [names] if isinstance(names, str) or not isinstance(names, Iterable) else names:
        if not isinstance(name, str) or name not in fields:
            raise FedweaveKeyError(f"No column is named {name!r}. The columns are {[*fields]}.")
        if name in chosen:
            raise FedweaveValueError(f"The column {name!r} is named twice. Name it once.")
        if _kind(fields[name]) not in kinds:
            raise FedweaveTypeError(
                f"The column {name!r}: expected rows of {wanted}, all of one size, "
                f"found {fields[name]}. Leave it out."
            )
        chosen[name] = fields[name]
    if not chosen:
        raise FedweaveValueError(f"No column of {wanted} is chosen from {batch_type}.")
    return chosen
