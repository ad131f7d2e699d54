"""Shamir's sharing of a 32-byte secret (1979): a random polynomial's values, modulo a prime."""

import math
import secrets
from collections.abc import Iterable, Sequence

_PRIME = 2**255 - 19


def new_secret() -> bytes:
    return _bytes(secrets.randbelow(_PRIME))


def shares(secret: bytes, threshold: int, places: Iterable[int]) -> list[bytes]:
    """One for each of `places`, which are distinct and above 0. Any `threshold` give the secret."""
    terms = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), _number(secret)]

    def value(place: int) -> bytes:
        total = 0
        for term in terms:
            total = (total * place + term) % _PRIME
        return _bytes(total)

    return [value(place) for place in places]


def weights(places: Sequence[int]) -> list[int]:
    """Lagrange's, which serve for every secret that has shares at these places."""
    others = ([x for x in places if x != place] for place in places)
    return [
        math.prod(rest) * pow(math.prod(x - place for x in rest), -1, _PRIME) % _PRIME
        for place, rest in zip(places, others, strict=True)
    ]


def recovered(given: Iterable[bytes], weights: Sequence[int]) -> bytes:
    return _bytes(sum(_number(s) * w for s, w in zip(given, weights, strict=True)) % _PRIME)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _bytes(number: int) -> bytes:
    return number.to_bytes(32, "little")
