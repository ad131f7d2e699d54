"""Client sampling: `sampler(client_ids, round)` gives the ids of that round's cohort.

With a seed, a cohort depends on the seed and the round alone, so a resumed run needs no state.
With none, every draw comes from the operating system, and nobody can predict or replay it.
"""

import abc
import hashlib
import math
import random
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count, require_number

__all__ = ["Sampler", "as_sampler", "dropouts", "everyone", "poisson", "uniform"]

_Function = Callable[[Sequence[str], int], Iterable[Any]]


class Sampler(abc.ABC):
    """Chooses each round's clients, and says what privacy accounting may assume of the choice.

    `sampler(client_ids, round)` gives the ids of that round's cohort. Privacy amplification by
    sampling applies only if a sampler has a `sampling_rate` and is `secret`.
    """

    @property
    def sampling_rate(self) -> float | None:
        """A bound on each client's independent probability of being chosen, or None."""
        return None

    @property
    def secret(self) -> bool:
        """Whether the operating system draws the cohorts, so that no seed can reveal them."""
        return False

    def expected_size(self, num_clients: int) -> float | None:
        """Says how many clients a round has on average.

        Args:
            num_clients: The number of clients to choose from.

        Returns:
            The mean size of a cohort, or None if it is not known.
        """
        return None

    def __call__(self, client_ids: Sequence[str], round: int) -> list[str]:
        if isinstance(client_ids, str) or not isinstance(client_ids, Sequence | np.ndarray):
            raise FedweaveTypeError(
                f"Expected a list such as data.client_ids, got {reprlib.repr(client_ids)}."
            )
        return self._choose(client_ids, require_count("round", round))

    @abc.abstractmethod
    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]: ...


def uniform(size: int, seed: int | None = None) -> Sampler:
    """Samples a fixed number of clients in each round, uniformly and without replacement.

    Args:
        size: The number of clients in a round. A call with fewer to choose from raises an error.
        seed: With a seed, a round's cohort is reproducible. With None, it is secret.

    Returns:
        The sampler. It has no `sampling_rate`, so it gives no privacy amplification.

    Examples:
        >>> sampler = fw.data.samplers.uniform(2, seed=0)
        >>> cohort = sampler(["a", "b", "c", "d"], round=1)
        >>> len(cohort), cohort == sampler(["a", "b", "c", "d"], round=1)
        (2, True)
    """
    return _Uniform(require_count("size", size, 1), _checked(seed))


def poisson(rate: float, seed: int | None = None) -> Sampler:
    """Samples each client independently, as privacy amplification by sampling requires.

    Args:
        rate: The sampling rate: each client's probability of being in a round, in `(0, 1]`.
        seed: With a seed, a round's cohort is reproducible, and an epsilon that counts on
            amplification is only simulated. With None, it is secret.

    Returns:
        The sampler. Its cohorts vary in size, and may be empty.

    Examples:
        >>> sampler = fw.data.samplers.poisson(0.25)
        >>> sampler.sampling_rate, sampler.secret, sampler.expected_size(20)
        (0.25, True, 5.0)
    """
    return _Poisson(require_number("rate", rate, "(0, 1]"), _checked(seed))


def everyone() -> Sampler:
    """Chooses every client in every round: full participation.

    Returns:
        The sampler.
    """
    return _Everyone()


def dropouts(rate: float, inner: _Function | None = None, seed: int | None = None) -> Sampler:
    """Simulates clients that are chosen for a round and then drop out.

    Args:
        rate: Each chosen client's independent probability of dropping out, in `[0, 1)`.
        inner: The sampler, or function, that chooses first. By default, `everyone()`.
        seed: With a seed, who drops out of a round is reproducible.

    Returns:
        The sampler. It keeps the `sampling_rate` and `secret` of `inner`: dropouts add no privacy,
            since who dropped out may be known.
    """
    inner = everyone() if inner is None else as_sampler(inner)
    return _Dropouts(require_number("rate", rate, "[0, 1)"), inner, _checked(seed))


def as_sampler(function: _Function) -> Sampler:
    """Makes a sampler of your own function.

    Args:
        function: `(client_ids, round) -> ids`. A `Sampler` is returned as it is.

    Returns:
        A sampler that refuses a cohort with a repeated id, and gives no privacy amplification.

    Examples:
        >>> in_turn = fw.data.samplers.as_sampler(lambda ids, round: [ids[round % len(ids)]])
        >>> in_turn(["a", "b", "c"], 4)
        ['b']
    """
    if not callable(function):
        raise FedweaveTypeError(
            f"Expected a sampler or a function (client_ids, round) -> ids, found {function!r}."
        )
    return function if isinstance(function, Sampler) else _Own(function)


@dataclass(frozen=True)
class _Uniform(Sampler):
    size: int
    seed: int | None

    @property
    def secret(self) -> bool:
        return self.seed is None

    def expected_size(self, num_clients: int) -> float:
        return self.size

    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]:
        if self.size > len(client_ids):
            raise FedweaveValueError(
                f"Cannot choose {self.size:,} of {len(client_ids):,} clients. "
                "Ask for fewer, or for everyone()."
            )
        chosen = _source(self.seed, "uniform", round).sample(range(len(client_ids)), self.size)
        return [client_ids[position] for position in sorted(chosen)]


@dataclass(frozen=True)
class _Poisson(Sampler):
    rate: float
    seed: int | None

    @property
    def sampling_rate(self) -> float:
        return self.rate

    @property
    def secret(self) -> bool:
        return self.seed is None

    def expected_size(self, num_clients: int) -> float:
        return self.rate * num_clients

    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]:
        if self.rate == 1:
            return list(client_ids)
        # The gaps between chosen clients are geometric, so the others cost nothing.
        source, passed_over = _source(self.seed, "poisson", round), math.log1p(-self.rate)
        cohort, position = [], 0
        while (gap := math.log1p(-source.random()) / passed_over) < len(client_ids) - position:
            position += int(gap) + 1
            cohort.append(client_ids[position - 1])
        return cohort


@dataclass(frozen=True)
class _Everyone(Sampler):
    def expected_size(self, num_clients: int) -> float:
        return num_clients

    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]:
        return list(client_ids)


@dataclass(frozen=True)
class _Dropouts(Sampler):
    """Keeps the inner sampling rate, and no lower one: who dropped out may well be known."""

    rate: float
    inner: Sampler
    seed: int | None

    @property
    def sampling_rate(self) -> float | None:
        return self.inner.sampling_rate

    @property
    def secret(self) -> bool:
        return self.inner.secret

    def expected_size(self, num_clients: int) -> float | None:
        invited = self.inner.expected_size(num_clients)
        return invited and invited * (1 - self.rate)

    @property
    def _depth(self) -> int:
        return self.inner._depth + 1 if isinstance(self.inner, _Dropouts) else 0

    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]:
        key = _source(self.seed, f"dropouts {self._depth}", round).randbytes(32)

        # By id. By place in the cohort, one client's presence would change who else stays.
        def stays(client: str) -> bool:
            name = str(client).encode(errors="surrogatepass")
            draw = hashlib.blake2b(name, key=key, digest_size=8).digest()
            return int.from_bytes(draw) >= self.rate * 2**64

        return list(filter(stays, self.inner(client_ids, round)))


@dataclass(frozen=True)
class _Own(Sampler):
    function: _Function

    def _choose(self, client_ids: Sequence[str], round: int) -> list[str]:
        chosen = self.function(list(client_ids), round)  # a copy, which it is free to shuffle
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise FedweaveTypeError(
                f"The sampler must give a list of ids, but gave {chosen!r} in round {round}."
            )
        # A set's order differs from one process to the next.
        cohort = sorted(map(str, chosen)) if isinstance(chosen, set) else list(map(str, chosen))
        if len(set(cohort)) < len(cohort):
            [(twice, _)] = Counter(cohort).most_common(1)
            raise FedweaveValueError(
                f"The sampler chose {twice!r} twice in round {round}. Draw without replacement."
            )
        return cohort


def _source(seed: int | None, purpose: str, round: int) -> random.Random:
    return random.SystemRandom() if seed is None else random.Random(f"{purpose} {seed} {round}")


def _checked(seed: int | None) -> int | None:
    return seed if seed is None else require_count("seed", seed)
