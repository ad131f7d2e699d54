"""The rules, by family. Importing a file enters its rules in the table."""

from fedweave.kernels.torch.rules import (  # noqa: F401
    activations,
    arithmetic,
    convolutions,
    draws,
    gradients,
    indexing,
    linear_algebra,
    losses,
    norms,
    pools,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
)
from fedweave.kernels.torch.table import RULES

__all__ = ["RULES"]
