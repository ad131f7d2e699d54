"""Where autograd stops, and where the user's own backward pass takes its place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from fedweave.kernels.torch.table import rule

rule("stop_gradient", "elementwise", "untouched")(lambda x: lax.stop_gradient(x))


@rule("with_gradient", dtypes="untouched")
def _with_gradient(
    outputs: Sequence[Array], inputs: Sequence[Array], backward: Callable[..., Any]
) -> Sequence[Array]:
    dtypes = [x.dtype for x in inputs]

    @jax.custom_vjp
    def joined(outputs: Any, inputs: Any, backward: Any) -> Any:
        return outputs

    def pulled_back(backward: Any, cotangents: Any) -> Any:
        return None, tuple(map(lax.convert_element_type, backward(cotangents), dtypes)), None

    joined.defvjp(lambda outputs, _, backward: (outputs, backward), pulled_back)
    return joined(outputs, tuple(inputs), backward)
