"""Exports a call of the user's PyTorch code for JAX. It is faithful, or it is refused."""

import builtins
import contextlib
import io
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fedweave.errors import FedweaveError, Location, user_line
from fedweave.kernels.torch import lowering, python_draws
from fedweave.kernels.torch.calls import ModuleCall
from fedweave.kernels.torch.custom_gradients import custom_gradients
from fedweave.kernels.torch.extrapolation import SIZES, guards_of
from fedweave.kernels.torch.graph import AtenGraph, refusal
from fedweave.kernels.torch.interpreter import interpret
from fedweave.kernels.torch.recorder import Recorder, counting_norms, patched
from fedweave.kernels.torch.rehearsal import ROWS, compare

_EXPORTING = threading.RLock()  # An export patches PyTorch for the whole process.
_OURS = (os.path.dirname(__file__),)


@dataclass(frozen=True)
class ExportedCall:
    """The graph's inputs are the call's trained tensors, its state and its columns."""

    graph: AtenGraph
    structure: Any

    def __call__(self, inputs: Sequence[Any], key: Callable[[], jax.Array]) -> tuple[Any, Any]:
        """The call's result, and its state afterwards."""
        outputs, count = interpret(self.graph, inputs, key), self.structure.num_leaves
        return jax.tree.unflatten(self.structure, outputs[:count]), outputs[count:]


def export(call: ModuleCall, constants: lowering.Constants) -> ExportedCall:
    """Leaves the module, and every generator of random numbers, as they were."""
    with (
        _EXPORTING,
        _quietly(),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
    ):
        _require_no_hooks(call)
        tensors = call.tensors()
        generators = python_draws.Generators()
        try:
            exported, structure = _for_any_rows(call, tensors)
        except FedweaveError:
            raise
        except Exception as error:
            raise _explained(error) from error
        finally:
            generators.restore()
        fixed = tensors[len(call.trained) + len(call.state) :]
        graph = lowering.lowered(exported, len(tensors), fixed, constants)
        # Last, since it runs on the user's own parameters, now known not to be written to.
        compare(call, tensors, generators, lowering.runnable(exported, call.stand_ins(tensors)))
        return ExportedCall(graph, structure)


def _for_any_rows(call: ModuleCall, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
    exported, structure = _exported(call, tensors)
    if _assumption(exported) is not None:
        # Perhaps by len(x), which has to give an int. Replacing it slows all of Python.
        with patched(builtins, "len", _symbolic_len):
            exported, structure = _exported(call, tensors)
    if (guard := _assumption(exported)) is not None:
        raise refusal(
            "Python code depends on the number of rows, and batches differ in that",
            _line_of(guard) or call.location,
            "Give x.shape[0] only to PyTorch's operations, and do not branch or loop on it.",
        )
    return exported, structure


def _exported(call: ModuleCall, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
    structures = []

    class Root(torch.nn.Module):  # type: ignore[misc]
        """It holds no module, so `torch.export` itself leaves the user's alone."""

        def forward(self, given: list[Tensor], columns: list[Tensor]) -> list[Tensor]:
            rows = [x.shape[0] for x in columns if isinstance(x.shape[0], torch.SymInt)]
            for size in rows[1:]:
                torch._check(size == rows[0])
            with (
                call.on(tensors, given) as stand_ins,
                python_draws.undecided_draws(),
                custom_gradients(),
                counting_norms(),
                patched(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_hinted),
                torch.backends.opt_einsum.flags(enabled=False),  # which reads sizes as ints
                torch.fx.traceback.preserve_node_meta(),
                Recorder(stand_ins),
            ):
                results, structure = call.results(columns)
            structures.append(structure)
            return results

    varying = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if size is None}
        for shape, _ in call.columns
    ]
    args, shapes = (call.stand_ins(tensors), call.batch(ROWS)), ([None] * len(tensors), varying)
    return torch.export.export(Root(), args, dynamic_shapes=shapes, strict=False), structures[0]


def _is_hinted(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads a mask's values to choose a faster kernel. Applying it gives the same."""
    return is_causal is True


def _symbolic_len(x: Any, usual: Callable[[Any], int] = len) -> Any:
    if isinstance(x, Tensor) and not sys._getframe(1).f_globals["__name__"].startswith("torch."):
        return x.size(0)
    return usual(x)


def _assumption(exported: Any) -> Any:
    """A guard that fails for some number of rows. Those that choose among kernels do not count."""
    for guard in guards_of(exported.graph):
        symbols = guard.expr.free_symbols
        holds = [bool(guard.expr.xreplace(dict.fromkeys(symbols, size))) for size in SIZES]
        if not all(holds) and (_line_of(guard) or sum(holds) <= 1):
            return guard
    return None


def _line_of(guard: Any) -> Location | None:
    """Where a guard was made, unless that was inside PyTorch."""
    frame = guard.sloc.framework_loc
    inside = frame is None or frame.filename.startswith((*torch.__path__, *_OURS))
    return None if inside else Location(frame.filename, frame.lineno)


def _require_no_hooks(call: ModuleCall) -> None:
    hooked = [
        name or "the module"
        for name, layer in call.module.named_modules()
        if any(layer._get_backward_hooks()) or layer._get_backward_pre_hooks()
    ]
    hooked += [name for name in call.trained if call.module.get_parameter(name)._backward_hooks]
    if hooked:
        advice = "A torch.autograd.Function can change a gradient, and is compiled."
        raise refusal(f"{hooked[0]} has a backward hook", call.location, advice)


def _explained(error: Exception) -> FedweaveError:
    if isinstance(error, GuardOnDataDependentSymNode):
        return refusal(
            "a branch, a loop or a shape depends on the values in a tensor",
            user_line(error),
            "Compute both sides, and choose with torch.where.",
        )
    message = re.sub(r"\s+", " ", str(error).partition("\n\n")[0]).rstrip(". ")
    return refusal(f"tracing it raises {type(error).__name__}: {message}", user_line(error))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns of its own internals, and prints the graph so far before it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
