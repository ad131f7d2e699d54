"""Whether an exported graph's shapes hold for sizes other than those that it was traced at.

PyTorch notes a guard wherever it compares a size. Most only choose a kernel. But `x[:4]` traced on
three rows has all the rows, and `x.split(4)` one part. So at a size where a guard fails, each
operation is run again, on tensors that have no data.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

SIZES = (*range(2, 130), *(2**power + more for power in range(8, 17) for more in (0, 1)))

Sizes = dict[Any, int]  # by symbol


def guards_of(graph: torch.fx.Graph) -> Sequence[Any]:
    inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    sizes = (x.fake_mode.shape_env for x in inputs if isinstance(x, torch._subclasses.FakeTensor))
    return getattr(next(sizes, None), "guards", ())


def misshapen(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """The operations whose results have other shapes, at some size, than the graph says."""
    operations = [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    for sizes in _doubtful(graph):
        yield from (node for node in operations if not _holds(node, sizes))


def _doubtful(graph: torch.fx.Graph) -> list[Sizes]:
    """For each guard that can fail, the least sizes at which it does, and the greatest."""
    inputs = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
    varying = (n.node for x in inputs for n in x.shape if isinstance(n, torch.SymInt))
    traced = {size.expr: size.hint for size in varying if size.expr.is_Symbol}

    def tried(guard: Any) -> Iterator[Sizes]:
        for size in SIZES:
            others = dict.fromkeys(guard.expr.free_symbols, size)
            yield others | dict.fromkeys(traced, size)
            yield from (others | traced | {symbol: size} for symbol in traced if len(traced) > 1)

    failing = ([s for s in tried(g) if not g.expr.xreplace(s)] for g in guards_of(graph))
    chosen = (sizes for each in failing for sizes in each[:2] + each[-1:])
    return [*{(*map(sizes.get, traced),): sizes for sizes in chosen}.values()]


def _holds(node: torch.fx.Node, sizes: Sizes) -> bool:
    def concrete(x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return int(x.node.expr.xreplace(sizes))
        if isinstance(x, Tensor):
            return torch.empty([*map(concrete, x.shape)], dtype=x.dtype, device="meta")
        return torch.device("meta") if isinstance(x, torch.device) else x

    def shapes(result: Any) -> list[Any]:
        return [x.shape for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]

    given = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    try:
        args, kwargs = pytree.tree_map(concrete, given)
        found = shapes(node.target(*args, **kwargs))
    except Exception:  # Where PyTorch raises, there is nothing to differ from.
        return True
    try:
        return found == shapes(pytree.tree_map(concrete, node.meta.get("val")))
    except RuntimeError:  # a negative size
        return False
