"""The decorator for TensorFlow functions, which imports TensorFlow when it is first used."""

from typing import Any

from fedweave import extras
from fedweave.ir.expressions import Expression, Kernel
from fedweave.language.coercion import name_of
from fedweave.language.decorators import Function, decorate, on_data
from fedweave.language.parameters import Packing
from fedweave.types import SequenceType


def tf_computation(*args: Any) -> Any:
    """Makes a local computation of a TensorFlow function. Use it like `federated_computation`.

    A sequence reaches it as a `tf.data.Dataset`, and it may make variables, which last for one
    call. It is compiled where XLA can, and otherwise TensorFlow runs it as a host kernel.
    """
    extras.require("tensorflow", "tf_computation")
    return decorate(args, _tensorflow)


def _tensorflow(fn: Function, packing: Packing) -> Expression:
    from fedweave.kernels.tensorflow.function import kernel_for
    from fedweave.kernels.tensorflow.graph import TensorFlowGraph, with_loops

    looping = packing.parameter is not None and SequenceType in packing.parameter.kinds
    function = on_data(with_loops(fn) if looping else fn, packing)
    return Kernel(kernel_for(TensorFlowGraph(function, packing.parameter, name_of(fn), fn)))
