"""From what `torch.export` gives to an `AtenGraph`, in which every operation has a rule.

PyTorch's own decompositions rewrite the operations that have none.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fedweave.errors import Location, user_line
from fedweave.kernels.torch import decompositions, operators
from fedweave.kernels.torch.extrapolation import misshapen
from fedweave.kernels.torch.graph import (
    FUNCTIONS,
    AtenGraph,
    Backward,
    Formula,
    Node,
    Ref,
    Spec,
    refs,
    refusal,
)

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Constants:
    """JAX's copies of the tensors that do not change, one for each, however many graphs read it."""

    def __init__(self) -> None:
        self._copies = torch.utils.weak.WeakIdKeyDictionary()

    def __getitem__(self, tensor: Tensor) -> jax.Array:
        if tensor not in self._copies:
            dense = tensor.detach().cpu().resolve_conj().contiguous()
            data = dense.reshape(-1).view(torch.uint8).numpy().view(dtype_of(tensor))
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):
                self._copies[tensor] = jnp.array(data.reshape(tensor.shape)).block_until_ready()
        return self._copies[tensor]


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    return jnp.dtype(str(tensor.dtype).removeprefix("torch."))


def runnable(exported: Any, given: list[Tensor]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The exported graph as a function of the columns, without its checks on the rows."""
    held = [exported.constants[spec.target].clone() for spec in _captured(exported)]

    class Unchecked(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            return None if decompositions.is_check(node.target) else super().run_node(node)

    return lambda columns: Unchecked(exported.graph_module).run(*held, *given, *columns)


def lowered(exported: Any, count: int, fixed: Sequence[Tensor], constants: Constants) -> AtenGraph:
    """The first `count` inputs are the module's tensors, of which the last are `fixed`."""
    for module in exported.graph_module.modules():
        _require_fixed_shapes(module.graph)
        for node in module.graph.nodes:
            node.target = operators.TWINS.get(node.target, node.target)
        module.recompile()
    _require_general_shapes(exported.graph)
    try:
        exported = exported.run_decompositions(decompositions.table())
    except Exception as error:
        cause = f"PyTorch fails to simplify it: {str(error).splitlines()[0].rstrip('.')}"
        raise refusal(cause, user_line(error)) from error
    _require_general_shapes(exported.graph)
    captured = [exported.constants[spec.target] for spec in _captured(exported)]
    places = exported.graph.find_nodes(op="placeholder")
    start, end = len(captured), len(captured) + count
    held = zip(places[:start] + places[end - len(fixed) : end], [*captured, *fixed], strict=True)
    inputs = places[start : end - len(fixed)] + places[end:]
    outputs = exported.graph.output_node().args[0]
    for spec, node in zip(exported.graph_signature.output_specs, outputs, strict=True):
        if spec.kind.name != "USER_OUTPUT":
            cause = "it changes a parameter, or a tensor that is not one of the module's buffers"
            raise refusal(cause, _line(node))
    calls = (node for node in exported.graph.nodes if node.op == "call_function")
    results = _argument(outputs)
    needed, nodes = _needed([*filter(None, map(_node, calls))], results)
    read = {node.name: tensor for node, tensor in held if node.name in needed}
    if any(tensor.grad_fn is not None for tensor in read.values()):
        cause = "it reads a tensor that was computed from parameters beforehand"
        raise refusal(cause, advice="Compute it in forward(), or detach it.")
    return AtenGraph(
        tuple((node.name, _spec(node.meta["val"])) for node in inputs),
        {name: constants[tensor] for name, tensor in read.items()},
        tuple(_with_backward_passes([*map(_with_rule, nodes)])),
        results,
        any(decompositions.draws(node) for node in nodes),
    )


def _require_general_shapes(graph: Any) -> None:
    if node := next(misshapen(graph), None):
        raise refusal(
            f"{node.target.overloadpacket.__name__} gives another result once a size that varies, "
            "such as the number of rows, passes a fixed number",
            _line(node),
            "Select with a mask, such as torch.arange(x.shape[0]) < 4.",
        )


def _captured(exported: Any) -> list[Any]:
    """Tensors that the code made on its own, or found in a closure."""
    return [x for x in exported.graph_signature.input_specs if x.kind.name != "USER_INPUT"]


def _line(node: Any) -> Location | None:
    line = node.meta.get("custom", {}).get("line")
    return Location(*line) if line else None


def _require_fixed_shapes(graph: Any) -> None:
    for node in graph.nodes:
        values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
        if any(isinstance(x, Tensor) and free_unbacked_symbols(x.shape) for x in values):
            raise refusal(
                f"the shape that {node.target} gives depends on the values in a tensor",
                _line(node),
                "Keep every element, and weigh them by a mask or choose with torch.where.",
            )


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(map(_argument, tensor.shape)), dtype_of(tensor))


def _node(node: Any) -> Node | None:
    """None for what computes no tensor: numbers become formulas, and results get their names."""
    target, value = node.target, node.meta.get("val")
    results: list[tuple[str, Spec] | None]
    if target is torch.ops.aten._local_scalar_dense.default and isinstance(value, _NUMBERS):
        bound = (str(symbol) for symbol in value.node.expr.free_symbols)
        results = [(name, Spec((), dtype_of(node.args[0].meta["val"]))) for name in bound]
    elif target is operator.getitem or decompositions.is_check(target):
        return None
    elif isinstance(value, Tensor):
        results = [(node.name, _spec(value))]
    elif isinstance(value, list | tuple):
        results = [
            (f"{node.name}.{at}", _spec(x)) if x is not None else None for at, x in enumerate(value)
        ]
    elif value is None:
        results = []
    else:
        return None
    if not hasattr(target, "_schema"):
        raise refusal(f"it has {target}, for which there is no rule", _line(node))
    given = [*node.args]
    for parameter in target._schema.arguments[len(given) :]:
        given.append(node.kwargs.get(parameter.name, parameter.default_value))
    try:
        first = given[0].meta.get("val") if isinstance(given[0], torch.fx.Node) else None
        rows = _spec(first).rows if isinstance(first, Tensor) else ()
        return Node(str(target), "", _argument(given), tuple(results), _line(node), rows)
    except LookupError as error:
        raise refusal(f"{target} is given {error.args[0]}", _line(node)) from None


def _argument(x: Any) -> Any:
    if isinstance(x, torch.fx.Node):
        if not isinstance(x.meta.get("val"), Tensor):
            return _argument(x.meta.get("val"))
        return Ref(f"{x.args[0].name}.{x.args[1]}" if x.target is operator.getitem else x.name)
    if isinstance(x, list | tuple):
        return tuple(map(_argument, x))
    if isinstance(x, _NUMBERS):
        return _formula(x.node.expr)
    if isinstance(x, torch.Generator):
        raise LookupError("a generator of its own")
    return x if isinstance(x, int | float | complex | str) else None  # a dtype, a device or such


def _formula(expression: Any) -> Any:
    if expression.is_Symbol:
        return Formula(expression.name)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if (name := type(expression).__name__) not in FUNCTIONS:
        raise LookupError(f"the number {expression}, for which there is no rule")
    return Formula(name, tuple(map(_formula, expression.args)))


def _needed(nodes: Sequence[Node], outputs: Sequence[Ref]) -> tuple[set[str], list[Node]]:
    """What the outputs and the assertions depend on."""
    needed, kept = {*refs(outputs)}, []
    for node in reversed(nodes):
        if not node.results or needed.intersection(node.made):
            results = tuple(x if x and x[0] in needed else None for x in node.results)
            kept.append(replace(node, results=results))
            needed.update(refs(node.args))
    return needed, kept[::-1]


def _with_rule(node: Node) -> Node:
    if node.operation == str(operators.cotangent):
        return node
    if (name := decompositions.rule_for(node.operation)) is None:
        raise refusal(f"it has {node.operation}, for which there is no rule", node.location)
    return replace(node, rule=name)


def _with_backward_passes(nodes: Sequence[Node]) -> list[Node]:
    """Moves each operation that depends on a cotangent into the `with_gradient` that it serves."""
    forward: list[Node] = []
    backward: list[Node] = []
    later: set[str] = set()
    for node in nodes:
        if node.rule == "with_gradient":
            outputs, inputs, cotangents, gradients = node.args
            code = Backward(tuple(refs(cotangents)), tuple(backward), gradients)
            forward.append(replace(node, args=(outputs, inputs, code)))
            backward, later = [], set()
        elif not node.rule or later.intersection(refs(node.args)):
            later.update(node.made)
            backward += [node] if node.rule else []
        else:
            forward.append(node)
    return forward
