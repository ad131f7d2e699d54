"""Lays all of a phase's secure sums out in two vectors, of 32 and of 64 bits.

A tensor goes in the narrower ring in which the cohort's total cannot wrap. A modular sum must not
show how often it wrapped. If its modulus is a power of two, it sits in the ring's top bits, where
the carries fall off. Otherwise each site adds a random multiple of the modulus, which hides them.
The first slots count the sites at which a check failed, so that none has to say so alone. A site
marks only the first. The others are for sites of release 0.1.0, which mark the check that failed.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedweave.errors import FedweaveValueError
from fedweave.ir import totals
from fedweave.ir.secure import SECURE_MODULAR_SUM, SECURE_SUM_BITWIDTH
from fedweave.passes.routines import Aggregation, Var
from fedweave.types import Array, Leaves, leaf_paths

_RINGS = "<u4", "<u8"
_HIDING_BITS = 16  # a coordinate's carries show with a chance of at most 2**-16


class _Slot(NamedTuple):
    type: Any
    ring: int
    where: slice
    modulus: int | None
    shift: int | None  # if the modulus is a power of two
    overflow: str


class Rings:
    """It refuses sums that do not fit, so build it before the round."""

    def __init__(
        self, sums: Sequence[Aggregation], held: Mapping[Var, Any], sites: int, failures: int
    ) -> None:
        self._sites, self._failures, self._slots = sites, failures, list[_Slot]()
        lengths = [failures, 0]
        for each in sums:
            overflows = totals.overflows(each.operator, each.sent_type)
            paths = leaf_paths(each.sent_type, "value")
            leaves = zip(each.sent, each.parameters, paths, overflows, strict=True)
            for var, parameter, path, overflow in leaves:
                type_: Any = var.type
                number = int(held[parameter])
                ring, modulus, shift = self._chosen(each.operator, number, type_.dtype, path)
                start = lengths[ring]
                lengths[ring] += math.prod(type_.shape)
                where = slice(start, lengths[ring])
                self._slots.append(_Slot(type_, ring, where, modulus, shift, overflow))
        self.vectors = list(zip(_RINGS, lengths, strict=True))

    def packed(self, leaves: Leaves | None) -> list[Array]:
        """A site's vectors. One that failed has no values, and they count as zeros."""
        vectors = [np.zeros(length, dtype) for dtype, length in self.vectors]
        if leaves is None:
            vectors[0][0] = 1
            leaves = [0] * len(self._slots)
        for slot, leaf in zip(self._slots, leaves, strict=True):
            part = vectors[slot.ring][slot.where]
            part[:] = np.ravel(leaf)
            if slot.shift is not None:
                part <<= slot.shift
            elif slot.modulus:
                random = np.frombuffer(secrets.token_bytes(part.nbytes), part.dtype)
                part += random % (2**64 // (self._sites * slot.modulus) - 1) * slot.modulus
        return vectors

    def failures(self, vectors: Sequence[Array]) -> int:
        return int(vectors[0][: self._failures].sum())

    def unpacked(self, vectors: Sequence[Array]) -> list[Array]:
        leaves = []
        for slot in self._slots:
            total = vectors[slot.ring][slot.where]
            if slot.modulus:
                total = total % slot.modulus if slot.shift is None else total >> slot.shift
            if int(total.max(initial=0)) > np.iinfo(slot.type.dtype).max:
                raise FedweaveValueError(slot.overflow)
            leaves.append(total.astype(slot.type.dtype).reshape(slot.type.shape))
        return leaves

    def _chosen(
        self, operator: str, number: int, dtype: Any, path: str
    ) -> tuple[int, int | None, int | None]:
        modular = operator == SECURE_MODULAR_SUM.name
        if number < modular or number >= (65 if operator == SECURE_SUM_BITWIDTH.name else 2**64):
            raise FedweaveValueError(f"{operator} cannot take {number} as its parameter.")
        if modular and number.bit_count() == 1:
            ring = int(number > 2**32)
            return ring, number, (32 << ring) - (number.bit_length() - 1)
        if modular:
            bits = (self._sites**2 * number).bit_length() + _HIDING_BITS
        else:
            bound = 2**number - 1 if operator == SECURE_SUM_BITWIDTH.name else number
            bits = (self._sites * min(bound, int(np.iinfo(dtype).max))).bit_length()
        if bits > 64:
            fix = "Use a power of two" if modular else "Lower its bound, or take fewer sites"
            raise FedweaveValueError(
                f"{operator} of {path} over {self._sites} sites needs {bits} bits, "
                f"and a real secure sum has 64. {fix}."
            )
        return int(modular or bits > 32), number if modular else None, None
