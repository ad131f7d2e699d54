"""Runs a graph in JAX, an operation at a time.

Each result is held to the shape and dtype that PyTorch gave it, 64-bit ones included. Where PyTorch
would raise on a value, as on an index out of range, every float that the graph returns is NaN.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from fedweave.kernels.torch.graph import AtenGraph, Backward, Formula, Node, Ref, Spec, refusal
from fedweave.kernels.torch.layouts import Arranged, plain
from fedweave.kernels.torch.rules import RULES
from fedweave.kernels.torch.table import Rule, RuleContext, Unsupported, widened

_WIDE = ("int64", "float64", "complex128")


def interpret(graph: AtenGraph, inputs: Sequence[Any], key: Callable[[], jax.Array]) -> list[Any]:
    """The graph's outputs, in at most 32 bits. `key` is called only if something is drawn."""
    env: dict[str, Any] = dict(graph.constants)
    for (name, spec), x in zip(graph.inputs, inputs, strict=True):
        with _precision([spec.dtype]):
            env[name] = jnp.asarray(x).astype(spec.dtype)
        sizes = zip(spec.shape, np.shape(x), strict=True)
        env |= {size.function: found for size, found in sizes if isinstance(size, Formula)}
    draws = itertools.count()
    conditions: list[jax.Array] = []
    for node in graph.nodes:
        _run(node, env, lambda: jax.random.fold_in(key(), next(draws)), conditions)
    outputs = [_narrowed(_read(output, env), conditions) for output in graph.outputs]
    if not conditions:
        return outputs
    # A product, so that the gradient is NaN too.
    poison = jnp.where(reduce(jnp.logical_and, conditions), 1, np.float32("nan"))
    return [x * poison if x.dtype == jnp.float32 else x for x in outputs]


def _run(
    node: Node, env: dict[str, Any], key: Callable[[], jax.Array], conditions: list[jax.Array]
) -> None:
    results = [each for each in node.results if each]
    first = results[0][1] if results else Spec((), np.dtype(bool))
    wanted = tuple(each is not None for each in node.results)
    try:
        args = _read(node.args, env)
        shape, rows = _read(first.shape, env), (first.rows, node.given_rows)
        step = RuleContext(node.operation, shape, first.dtype, *rows, wanted, key, conditions)
        given = [_held(x).dtype for x in jax.tree.leaves(args) if _is_tensor(x)]
        given += [np.dtype(np.int64) for x in args if isinstance(x, int) and abs(x) >= 2**31]
        with _precision([*given, *(spec.dtype for _, spec in results)]):
            found = _apply(RULES[node.rule], args, step)
            for result, x in itertools.zip_longest(node.results, found):
                if result:
                    env[result[0]] = _conformed(x, _read(result[1].shape, env), result[1].dtype)
    except Unsupported as error:
        raise refusal(f"it has {node.operation} {error}", node.location) from None
    except InconclusiveDimensionOperation as error:
        cause = f"{node.operation} needs to know the number of rows, and batches differ in that"
        raise refusal(cause, node.location) from error


def _backward(code: Backward, sizes: Any, tensors: Any, cotangents: Sequence[Any]) -> list[Any]:
    def key() -> jax.Array:
        raise Unsupported("in a custom backward pass")

    env = sizes | tensors | dict(zip(code.cotangents, cotangents, strict=True))
    for node in code.nodes:
        _run(node, env, key, [])
    return [plain(_read(gradient, env)) for gradient in code.gradients]


def _apply(rule: Rule, args: Any, step: RuleContext) -> Sequence[Any]:
    if rule.dtypes != "untouched":
        dtype = step.dtype if rule.dtypes == "result" else None
        args = _each(lambda x: _cast(x, widened(dtype or _held(x).dtype)), args)
    leader = None
    if rule.layout == "elementwise":
        leaders = (x for x in args if isinstance(x, Arranged) and x.shape == step.shape)
        if leader := next(leaders, None):
            step = replace(step, rows=leader.held_axes(step.rows))
    if rule.layout != "any":
        args = _each(leader.arranged if leader else plain, args)
    found = rule.function(*args, **({"step": step} if rule.takes_step else {}))
    results = found if isinstance(found, tuple | list) else [found]
    return [*map(leader.holding, results)] if leader else results


def _conformed(x: Any, shape: tuple[Any, ...], dtype: Any) -> Any:
    if x is None:
        raise Unsupported("with a result that only its own backward pass should read")
    x = _cast(x if isinstance(x, Arranged) else jnp.asarray(x), dtype)
    if x.shape != shape:
        raise Unsupported(f"in a form whose result would be {[*x.shape]}, and not {[*shape]}")
    return x


def _narrowed(x: Any, conditions: list[jax.Array]) -> jax.Array:
    with _precision([_held(x).dtype] if _is_tensor(x) else []):
        x = jnp.asarray(plain(x))
        if x.dtype == np.int64:
            conditions.append(jnp.all(x.astype(jnp.int32) == x))
            return x.astype(jnp.int32)
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _precision(dtypes: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(any(dtype.name in _WIDE for dtype in dtypes))


def _read(arg: Any, env: dict[str, Any]) -> Any:
    match arg:
        case Ref(name):
            return env[name]
        case Formula():
            with jax.enable_x64(True):
                return arg.value(env)
        case Backward():
            held = {name: plain(env[name]) for name in sorted(arg.captured())}
            tensors = {name: x for name, x in held.items() if _is_tensor(x)}
            sizes = {name: x for name, x in env.items() if not _is_tensor(x)}
            return jax.tree_util.Partial(partial(_backward, arg, sizes), tensors)
        case tuple():
            return tuple(_read(part, env) for part in arg)
    return arg


def _is_tensor(x: Any) -> bool:
    return isinstance(x, jax.Array | Arranged)


def _each(function: Callable[[Any], Any], args: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if _is_tensor(x) else x, args)


def _held(x: Any) -> jax.Array:
    return x.array if isinstance(x, Arranged) else x


def _cast(x: Any, dtype: Any) -> Any:
    return x.holding(x.array.astype(dtype)) if isinstance(x, Arranged) else x.astype(dtype)
