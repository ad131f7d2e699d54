"""A TensorFlow graph as StableHLO, for one set of shapes.

TensorFlow lowers it, as it does for `jax2tf.call_tf`. That lowers it again for each platform of a
saved program, and shows only when JAX compiles that it cannot. So we take the module at once.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf
from jax.extend import mlir
from jax.extend.mlir import ir

from fedweave.kernels.jax.export.stablehlo import CONVENTIONS, TARGET, HloModule
from fedweave.kernels.jax.internals import make_ir_context
from fedweave.kernels.tensorflow.graph import TensorFlowGraph


def jitted(call: Callable[..., Any]) -> Any:
    return tf.function(lambda *leaves: call(*leaves), autograph=False, jit_compile=True)


def lowered(graph: TensorFlowGraph, shapes: Sequence[Sequence[int]]) -> Callable[..., Any]:
    """Raises a ValueError, or one of TensorFlow's errors, if XLA cannot take it."""
    parameters, results = cast(Any, (graph.parameters, graph.type.result.leaves))
    inputs = [(leaf.dtype, shape) for leaf, shape in zip(parameters, shapes, strict=True)]
    # A module's first argument is the index of its platform.
    specs = [tf.TensorSpec(shape, dtype) for dtype, shape in [(tf.int32, ()), *inputs]]
    with tf.init_scope():  # out of the graph of any function that is being traced
        function = jitted(lambda _, *leaves: graph.call(*leaves))
        captured = [np.asarray(c) for c in function.get_concrete_function(*specs).captured_inputs]
        hlo = function.experimental_get_compiler_ir(*specs)("hlo_serialized", platform_name="CPU")
    with make_ir_context():
        parsed = ir.Module.parse(mlir.hlo_to_stablehlo(hlo))
        if "#stablehlo.bounds" in str(parsed.operation.get_asm(large_elements_limit=0)):
            raise ValueError("A shape depends on values.")
        given = cast(Any, ir.SymbolTable(parsed.operation)["main"]).type.results
        outputs = [(leaf.dtype, own.shape) for leaf, own in zip(results, given, strict=True)]
        code = mlir.serialize_portable_artifact(parsed, TARGET)
    inputs += [(array.dtype, array.shape) for array in captured]
    module = HloModule(code, [], inputs, outputs, range(len(inputs)), CONVENTIONS[-1])
    _ = module.custom_calls  # which raises for any that only TensorFlow could make
    return lambda *arrays: module(*arrays, *captured)
