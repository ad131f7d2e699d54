"""Which ATen operations keep their form for a rule, and which PyTorch rewrites in simpler ones."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from fedweave.kernels.torch.graph import Node
from fedweave.kernels.torch.rules import RULES

aten = torch.ops.aten
# They are not among an export's own, which stop at PyTorch's core operations.
_FURTHER = (
    "addmv cauchy dist geometric grid_sampler_2d ldexp log_normal narrow_copy new_empty_strided"
    " permute_copy unbind_copy view_copy _fused_dropout"
)
_CHECKS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")


def rule_for(operation: str) -> str | None:
    """The key in the table of rules for an operation such as `aten.max.dim`."""
    space, _, overload = operation.partition(".")
    names = (overload, overload.partition(".")[0]) if space in ("aten", "fedweave") else ()
    return next((name for name in names if name in RULES), None)


def is_check(target: Any) -> bool:
    """Whether it is one of the assertions on shapes and dtypes that an export adds."""
    return str(target).removeprefix("aten.").startswith(_CHECKS)


def draws(node: Node) -> bool:
    if node.operation == "fedweave.recurrent.default":
        return bool(node.args[6] and node.args[7])
    if node.operation == "aten.scaled_dot_product_attention.default":
        return bool(node.args[4])
    operation = functools.reduce(getattr, node.operation.split("."), torch.ops)
    return torch.Tag.nondeterministic_seeded in operation.tags


def table() -> dict[Any, Callable[..., Any]]:
    return dict(_table())


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    further = get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    found = torch.export.default_decompositions().materialize() | further
    return {op: code for op, code in found.items() if rule_for(str(op)) is None}
