"""What runs computations. `Reference` defines their meaning, and `Compiled` is fast."""

from fedweave.backends.compiled import Compiled
from fedweave.backends.reference import Reference

__all__ = ["Compiled", "Reference"]
