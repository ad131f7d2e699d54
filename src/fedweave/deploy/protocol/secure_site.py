"""A site's side of one secure sum: a state machine with no I/O and no clock.

Each step is taken once, in order, and a refusal is final. For any one peer, the site reveals a
share of its seed or a share of its mask key, and never both.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from fedweave.deploy.protocol import shamir
from fedweave.deploy.protocol.masks import SEALED_BYTES, Terms, apply_mask, public_key
from fedweave.deploy.protocol.messages import (
    AllKeys,
    Body,
    Consent,
    Keys,
    Masked,
    Revealed,
    Shares,
    Survivors,
    Unmask,
    Violation,
)
from fedweave.types import Array


class SecureSite:
    """`keys` is its first message. It masks `vectors` in place."""

    def __init__(
        self, terms: Terms, name: str, sign: Callable[[bytes], bytes], vectors: Sequence[Array]
    ) -> None:
        count = len(terms.cohort)
        if not count / 2 < terms.threshold <= count:
            raise Violation(
                f"The threshold is {terms.threshold} of {count}: it must be above half."
            )
        if unknown := [peer for peer in terms.cohort if peer not in terms.certificates]:
            raise Violation(f"{unknown[0][:64]!r} is not a site in this site's roster.")
        self._terms, self._name, self._sign, self._vectors = terms, name, sign, vectors
        self._channel, self._mask, self._seed = (shamir.new_secret() for _ in range(3))
        commitment = hashlib.sha256(self._seed).digest()
        keys = Keys(public_key(self._channel), public_key(self._mask), commitment, b"")
        self.keys = replace(keys, signature=sign(terms.of_keys(name, keys)))
        self._steps: list[tuple[type, Callable[[Any], Body]]] = [
            (AllKeys, self._share),
            (Shares, self._masked),
            (Survivors, self._consent),
            (Unmask, self._reveal),
        ]

    def answer(self, request: Body) -> Body:
        steps, self._steps = self._steps, []
        if not steps or not isinstance(request, steps[0][0]):
            raise Violation(f"{type(request).__name__} is out of turn in this secure sum.")
        reply = steps[0][1](request)
        self._steps = steps[1:]
        return reply

    def _share(self, request: AllKeys) -> Shares:
        terms, self._peers = self._terms, request.keys
        self._require_enough(request.keys, terms.places, "sent keys")
        if request.keys[self._name] != self.keys:
            raise Violation("This site's own round key was replaced.")
        for name, keys in request.keys.items():
            terms.require_signed(name, keys.signature, terms.of_keys(name, keys), "The round key")
        public = [key for keys in request.keys.values() for key in (keys.channel, keys.mask)]
        if len({*public}) < len(public):
            raise Violation("Two round keys are the same.")
        places = [terms.places[name] for name in request.keys]
        seeds, masks = (shamir.shares(s, terms.threshold, places) for s in (self._seed, self._mask))
        pairs = dict(zip(request.keys, map(bytes.__add__, seeds, masks), strict=True))
        self._own_shares = pairs.pop(self._name)
        self._ciphers = {
            peer: AESGCM(terms.agreed("channel", self._channel, request.keys[peer].channel))
            for peer in pairs
        }
        nonce = self._nonce(self._name)
        return Shares({p: self._ciphers[p].encrypt(nonce, pair, None) for p, pair in pairs.items()})

    def _masked(self, request: Shares) -> Masked:
        terms = self._terms
        self._require_enough([*request.sealed, self._name], self._peers, "sent shares")
        self._shares = {self._name: self._own_shares}
        for peer, sealed in request.sealed.items():
            try:
                if len(sealed) != SEALED_BYTES:
                    raise InvalidTag
                self._shares[peer] = self._ciphers[peer].decrypt(self._nonce(peer), sealed, None)
            except InvalidTag:
                raise Violation(f"The shares from {peer!r} are forged or damaged.") from None
        apply_mask(self._vectors, terms.derived("own mask", self._seed), added=True)
        for peer in request.sealed:
            key = terms.agreed("pair mask", self._mask, self._peers[peer].mask)
            apply_mask(self._vectors, key, added=terms.places[self._name] < terms.places[peer])
        vectors, self._vectors = self._vectors, ()
        return Masked([vector.tobytes() for vector in vectors])

    def _consent(self, request: Survivors) -> Consent:
        self._require_enough(request.names, self._shares, "sent values")
        self._survivors = request.names
        self._statement = self._terms.of_survivors(self._peers, request.names)
        return Consent(self._sign(self._statement))

    def _reveal(self, request: Unmask) -> Revealed:
        if both := {*request.seeds_of} & {*request.keys_of}:
            raise Violation(f"Both kinds of share for {min(both)[:64]!r} would unmask its values.")
        dropped = self._shares.keys() - self._survivors
        if request.seeds_of != self._survivors or {*request.keys_of} != dropped:
            raise Violation("The shares asked for are not those of the list that this site signed.")
        self._require_enough(request.consents, self._survivors, "signed the list")
        for name, signature in request.consents.items():
            self._terms.require_signed(name, signature, self._statement, "The consent")
        return Revealed({n: s[32:] if n in dropped else s[:32] for n, s in self._shares.items()})

    def _require_enough(self, names: Collection[str], earlier: Collection[str], did: str) -> None:
        distinct, threshold = {*names}, self._terms.threshold
        if len(distinct) < len(names) or not {self._name} <= distinct <= {*earlier}:
            raise Violation(f"The list of those that {did} lacks this site, or has a stranger.")
        if len(names) < threshold:
            raise Violation(f"Only {len(names)} sites {did}, and the threshold is {threshold}.")

    def _nonce(self, sender: str) -> bytes:
        """A pair's key seals one message in each direction."""
        return self._terms.places[sender].to_bytes(12)
