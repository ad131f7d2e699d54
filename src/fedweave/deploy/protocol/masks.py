"""What both sides of a secure sum compute alike: its terms, its keys and its masks.

Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning", 2017.
Vectors are of `uint32` or `uint64`, and add up by wrapping.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedweave.deploy.identity.keys import Certificate
from fedweave.deploy.protocol.messages import Keys, Violation
from fedweave.types import Array

SEALED_BYTES = 2 * 32 + 16  # two shares, and the tag of AES-GCM

_ZEROS = memoryview(bytes(1 << 18))  # as much as stays in a core's cache


@dataclass(frozen=True)
class Terms:
    """Of one sum. `about` names the run, the call, the program, its data and its broadcasts."""

    about: bytes
    cohort: Sequence[str]
    threshold: int
    vectors: Sequence[tuple[str, int]]  # each one's dtype and length
    certificates: Mapping[str, Certificate]

    @cached_property
    def digest(self) -> bytes:
        """Every signature, key and mask is bound to it."""
        whole = self.about, [*self.cohort], self.threshold, [*self.vectors]
        return hashlib.sha256(msgspec.msgpack.encode(whole)).digest()

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.cohort, 1)}

    def bound(self, *parts: object) -> bytes:
        return msgspec.msgpack.encode([self.digest, *parts])

    def of_keys(self, name: str, keys: Keys) -> bytes:
        return self.bound("keys", name, keys.channel, keys.mask, keys.seed_hash)

    def of_survivors(self, keys: Mapping[str, Keys], survivors: Sequence[str]) -> bytes:
        """With their round keys, so that no signature of another attempt can stand in."""
        whole = [(name, keys[name].mask) for name in survivors]
        return hashlib.sha256(self.bound("survivors", whole)).digest()

    def require_signed(self, name: str, signature: bytes, data: bytes, what: str) -> None:
        signer = self.certificates.get(name) if name in self.places else None
        if signer is None or not signer.has_signed(signature, data):
            raise Violation(f"{what} of {name[:64]!r} is forged, or is for another round.")

    def agreed(self, purpose: str, secret: bytes, public: bytes) -> bytes:
        """A key that only the owners of the two X25519 keys can work out."""
        try:
            other = X25519PublicKey.from_public_bytes(public)
            return self.derived(
                purpose, X25519PrivateKey.from_private_bytes(secret).exchange(other)
            )
        except ValueError:
            raise Violation("A round key is of low order.") from None

    def derived(self, purpose: str, secret: bytes) -> bytes:
        return HKDF(hashes.SHA256(), 32, None, self.bound(purpose)).derive(secret)


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def apply_mask(vectors: Sequence[Array], key: bytes, added: bool) -> None:
    """Adds or subtracts, in place, the stream of AES-CTR under a key that has no other use."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    buffer, combine = np.empty(len(_ZEROS) + 16, np.uint8), np.add if added else np.subtract
    for vector in vectors:
        step = len(_ZEROS) // vector.itemsize
        for start in range(0, len(vector), step):
            piece = vector[start : start + step]
            stream.update_into(_ZEROS[: piece.nbytes], buffer.data)
            combine(piece, buffer[: piece.nbytes].view(piece.dtype), out=piece)
