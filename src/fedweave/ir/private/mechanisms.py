"""The literals of the private operators, from which a guarantee is derived.

They are stored in program files as they are, so the hash covers them, and what is released here is
read forever.
"""

import msgspec

from fedweave.errors import FedweaveValueError, require_count, require_number

MOST_STEPS, MOST_UNIT_ROWS = 10**7, 2**16


class _Literals(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="is"):
    pass


class Grid(_Literals, frozen=True, tag="grid"):
    """How a secure sum rounds: to `bits`, between `-bound` and `bound`, or else the clip."""

    bits: int
    max_clients: int
    bound: float | None = None

    def __post_init__(self) -> None:
        require_number("bits", self.bits, "[2, 52]")
        require_number("max_clients", self.max_clients, f"[1, {2**23}]")
        if self.bound is not None:
            require_number("bound", self.bound)
        if self.total_bits > 64:
            raise FedweaveValueError(
                f"A total of {self.max_clients} clients at {self.bits} bits needs "
                f"{self.total_bits} bits, and a secure sum has 64. Lower bits or max_clients."
            )

    @property
    def total_bits(self) -> int:
        return self.bits + (self.max_clients - 1).bit_length()


class OverClients(_Literals, frozen=True, tag="clients"):
    """With `restart_every`, the noise comes from a tree. With `grid`, the sum is secure."""

    noise_multiplier: float
    restart_every: int | None = None
    grid: Grid | None = None

    def __post_init__(self) -> None:
        require_number("noise_multiplier", self.noise_multiplier, "[0, inf)")
        if self.restart_every is not None:
            require_number("restart_every", self.restart_every, f"[1, {2**30}]")


class OverUnits(_Literals, frozen=True, tag="units"):
    """A unit is a row, or the first `max_rows` rows that share a value of `column`.

    Text reaches the operator's functions as its position in `labels`, or -1.
    """

    noise_multiplier: float
    sampling_rate: float
    steps: int
    column: str | None
    max_rows: int
    labels: tuple[str, ...]

    def __post_init__(self) -> None:
        require_number("noise_multiplier", self.noise_multiplier, "[0, inf)")
        require_number("sampling_rate", self.sampling_rate, "(0, 1]")
        require_number("steps", require_count("steps", self.steps), f"[1, {MOST_STEPS}]")
        most = 1 if self.column is None else MOST_UNIT_ROWS
        require_number("max_rows", require_count("max_rows", self.max_rows), f"[1, {most}]")


class Claim(_Literals, frozen=True, tag="claim"):
    """A guarantee for whole clients that rests on its author's word, and why it has no proof."""

    epsilon: float
    delta: float
    reason: str

    def __post_init__(self) -> None:
        require_number("epsilon", self.epsilon, "[0, inf)")
        require_number("delta", self.delta, "[0, 1)")


Mechanism = OverClients | OverUnits | Claim
