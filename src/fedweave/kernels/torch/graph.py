"""An exported function, as plain data: a list of functional ATen operations on numbered values."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.errors import FedweaveValueError, Location

WAY_OUT = "With compile=False, PyTorch itself runs the module."


def refusal(cause: str, location: Location | None = None, advice: str = "") -> FedweaveValueError:
    """The error for what has no faithful translation. `cause` follows "because"."""
    parts = [f"The model cannot be compiled, because {cause}.", advice, WAY_OUT]
    return FedweaveValueError(" ".join(filter(None, parts)), location)


@dataclass(frozen=True)
class Ref:
    """The tensor that has this name in the graph."""

    name: str


@dataclass(frozen=True)
class Formula:
    """A Python number that is known only at run time, such as twice the number of rows.

    `function` is a key of `FUNCTIONS` or, with no arguments, the name of a symbol.
    """

    function: str
    args: tuple[Any, ...] = ()

    def value(self, symbols: Mapping[str, Any]) -> Any:
        if not self.args:
            return symbols[self.function]
        args = (x.value(symbols) if isinstance(x, Formula) else x for x in self.args)
        return FUNCTIONS[self.function](*args)


@dataclass(frozen=True)
class Spec:
    shape: tuple[int | Formula, ...]
    dtype: np.dtype[Any]

    @property
    def rows(self) -> tuple[int, ...]:
        """The axes whose sizes vary."""
        return tuple(axis for axis, size in enumerate(self.shape) if isinstance(size, Formula))


@dataclass(frozen=True)
class Node:
    """`args` has every argument of the operation's schema, in order."""

    operation: str
    rule: str
    args: tuple[Any, ...]
    results: tuple[tuple[str, Spec] | None, ...]  # None for one that nothing reads
    location: Location | None
    given_rows: tuple[int, ...]  # those of its first argument

    @property
    def made(self) -> list[str]:
        return [result[0] for result in self.results if result]


@dataclass(frozen=True)
class Backward:
    """A custom backward pass: the operations that lead from `cotangents` to `gradients`."""

    cotangents: tuple[str, ...]
    nodes: tuple[Node, ...]
    gradients: tuple[Ref, ...]

    def captured(self) -> set[str]:
        """What it reads of the forward pass."""
        read = refs([*self.gradients, *(node.args for node in self.nodes)])
        return {*read} - {*self.cotangents, *(name for node in self.nodes for name in node.made)}


@dataclass(frozen=True)
class AtenGraph:
    inputs: tuple[tuple[str, Spec], ...]
    constants: Mapping[str, jax.Array]
    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    draws: bool

    def origin(self, output: int) -> str:
        """The value of which an output is a mere copy, or else the output itself."""
        name = self.outputs[output].name
        for node in reversed(self.nodes):
            if node.rule in ("clone", "alias") and name in node.made:
                name = node.args[0].name
        return name

    def sources(self, output: int) -> set[str]:
        """The values that an output's gradient can reach."""
        reached = {self.outputs[output].name}
        for node in reversed(self.nodes):
            floats = (each[0] for each in node.results if each and each[1].dtype.kind not in "biu")
            if node.rule != "stop_gradient" and reached.intersection(floats):
                reached.update(refs([arg for arg in node.args if not isinstance(arg, Backward)]))
        return reached


def refs(value: Any) -> list[str]:
    """The names of the tensors and symbols in an argument."""
    match value:
        case Ref(name) | Formula(name, ()):
            return [name]
        case Backward():
            return [*value.captured()]
        case Formula(_, parts) | ([*parts]):
            return [name for part in parts for name in refs(part)]
    return []


def _extreme(of_sizes: Callable[..., Any], of_arrays: Callable[..., Any]) -> Callable[..., Any]:
    """A size has to stay a size, since it may become part of a shape."""

    def function(*args: Any) -> Any:
        sizes = all(isinstance(x, int) or jax.export.is_symbolic_dim(x) for x in args)
        return reduce(of_sizes if sizes else of_arrays, args)

    return function


def _real(x: Any) -> jax.Array:
    return jnp.asarray(x).astype(jnp.float32)


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    return lambda x: rounding(_real(x)).astype(jnp.int32)


# By the names of the SymPy classes that PyTorch writes such numbers in.
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": lambda x, y: _real(x) ** _real(y),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": lambda x, y: _real(x) / _real(y),
    "FloatTrueDiv": lambda x, y: _real(x) / _real(y),
    "Max": _extreme(jax.core.max_dim, jnp.maximum),
    "Min": _extreme(jax.core.min_dim, jnp.minimum),
    "Abs": abs,
    "ToFloat": _real,
    "TruncToInt": _whole(jnp.trunc),
    "FloorToInt": _whole(jnp.floor),
    "CeilToInt": _whole(jnp.ceil),
    "RoundToInt": _whole(jnp.round),
    "OpaqueUnaryFn_sqrt": lambda x: jnp.sqrt(_real(x)),
    "OpaqueUnaryFn_log2": lambda x: jnp.log2(_real(x)),
}
