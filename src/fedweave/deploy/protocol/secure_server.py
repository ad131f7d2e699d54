"""The coordinator's side of one secure sum: a state machine with no I/O and no clock.

`accept` takes each site's answer to a step. `advance` ends the step, and whoever has not answered
by then has dropped out. Every recovered secret is checked against what its owner signed, so
the total is exactly that of the vectors accepted, or there is none.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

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

Requests = dict[str, Body]


class SecureServer:
    """When `advance` gives no more requests, `totals` holds the sum over `counted`."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self.counted = terms, list[str]()
        self.totals = [np.zeros(length, dtype) for dtype, length in terms.vectors]
        self._steps = self._protocol()
        self._asked, self._answers = {*terms.cohort}, dict[str, Any]()
        self._kind: type = Keys
        self._check: Callable[[str, Any], Any] = self._signed_keys

    def accept(self, name: str, answer: Body) -> None:
        """If it raises, it has changed nothing."""
        if name not in self._asked or name in self._answers or not isinstance(answer, self._kind):
            raise Violation(f"{type(answer).__name__} is out of turn in this secure sum.")
        self._answers[name] = self._check(name, answer)

    def advance(self) -> Requests:
        if len(self._answers) < self._terms.threshold:
            raise Violation(
                f"Only {len(self._answers)} sites are left in the secure sum, "
                f"and its threshold is {self._terms.threshold}."
            )
        self._answers = {n: self._answers[n] for n in self._terms.cohort if n in self._answers}
        requests = next(self._steps, {})
        self._asked, self._answers = {*requests}, {}
        return requests

    def _protocol(self) -> Iterator[Requests]:
        self._keys: dict[str, Keys] = self._answers
        self._kind, self._check = Shares, self._addressed
        yield dict.fromkeys(self._keys, AllKeys(self._keys))

        self._sharing = sent = self._answers
        self._kind, self._check = Masked, self._added
        yield {to: Shares({n: sent[n][to] for n in sent if n != to}) for to in sent}

        survivors = [*self._answers]
        self._statement = self._terms.of_survivors(self._keys, survivors)
        self._kind, self._check = Consent, self._signed_list
        yield dict.fromkeys(survivors, Survivors(survivors))

        dropped = [name for name in sent if name not in survivors]
        self._kind, self._check = Revealed, self._complete
        yield dict.fromkeys(self._answers, Unmask(survivors, dropped, self._answers))

        del self._check  # a cycle, which would hold the totals until the collector ran
        self._unmask(survivors, dropped)
        self.counted = survivors

    def _signed_keys(self, name: str, keys: Keys) -> Keys:
        terms, probe = self._terms, shamir.new_secret()
        terms.require_signed(name, keys.signature, terms.of_keys(name, keys), "The round key")
        for key in keys.channel, keys.mask:  # or every other site would have to refuse
            terms.agreed("probe", probe, key)
        return keys

    def _addressed(self, name: str, shares: Shares) -> dict[str, bytes]:
        sizes = {peer: len(sealed) for peer, sealed in shares.sealed.items()}
        if sizes != dict.fromkeys(self._keys.keys() - {name}, SEALED_BYTES):
            raise Violation("The shares are not one for each other site.")
        return shares.sealed

    def _added(self, name: str, masked: Masked) -> None:
        if [*map(len, masked.vectors)] != [total.nbytes for total in self.totals]:
            raise Violation("The masked values have the wrong size.")
        for total, vector in zip(self.totals, masked.vectors, strict=True):
            total += np.frombuffer(vector, total.dtype)

    def _signed_list(self, name: str, consent: Consent) -> bytes:
        self._terms.require_signed(name, consent.signature, self._statement, "The consent")
        return consent.signature

    def _complete(self, name: str, revealed: Revealed) -> dict[str, bytes]:
        if revealed.shares.keys() != self._sharing.keys():
            raise Violation("The shares revealed are not one for each site.")
        return revealed.shares

    def _unmask(self, survivors: list[str], dropped: list[str]) -> None:
        terms, holders = self._terms, [*self._answers][: self._terms.threshold]
        weights = shamir.weights([terms.places[name] for name in holders])

        def secret(name: str, public: Callable[[bytes], bytes], expected: bytes) -> bytes:
            found = shamir.recovered((self._answers[holder][name] for holder in holders), weights)
            if public(found) != expected:
                raise Violation(
                    f"The shares of {name!r} do not give the secret that it signed for."
                )
            return found

        for name in survivors:
            seed = secret(name, lambda s: hashlib.sha256(s).digest(), self._keys[name].seed_hash)
            apply_mask(self.totals, terms.derived("own mask", seed), added=False)
        for name in dropped:
            mask = secret(name, public_key, self._keys[name].mask)
            for peer in survivors:
                key = terms.agreed("pair mask", mask, self._keys[peer].mask)
                apply_mask(self.totals, key, added=terms.places[name] < terms.places[peer])
