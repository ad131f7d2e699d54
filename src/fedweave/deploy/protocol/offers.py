"""An offer as it travels, so that a pretrained model's frozen weights reach a site once.

A site that names a manifest in the header `HOLDS` is sent each blob once, however many programs
have it, and no program at all if it already runs that manifest. Any other gets whole files.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from fedweave.deploy.protocol.manifest import Manifest
from fedweave.deploy.protocol.messages import Offer, PiecedOffer, Violation
from fedweave.deploy.protocol.proposals import Proposal
from fedweave.kernels.fingerprints import Fingerprint

HOLDS, NOTHING = "fedweave-holds", "nothing"
RELEASE, STANDING = "fedweave-release", "fedweave-standing"  # the other headers


@dataclass(frozen=True)
class Offering:
    """A manifest, and each of its programs' files in pieces."""

    manifest: Manifest
    files: Sequence[Sequence[bytes]]
    kernels: dict[str, Fingerprint] = field(default_factory=dict)
    proposal: Proposal | None = None

    def for_site(self, holds: str | None) -> Offer | PiecedOffer:
        if holds is None:
            return Offer(self.manifest, [b"".join(pieces) for pieces in self.files])
        if holds == self.manifest.hash:
            return Offer(self.manifest, [])
        return self._pieced

    @functools.cached_property
    def _pieced(self) -> PiecedOffer:
        hashes = [[hashlib.sha256(piece).digest() for piece in file] for file in self.files]
        pieces = dict(zip(chain(*hashes), chain(*self.files), strict=True))
        numbers = {digest: number for number, digest in enumerate(pieces)}
        files = [[numbers[digest] for digest in file] for file in hashes]
        return PiecedOffer(self.manifest, [*pieces.values()], files, self.kernels, self.proposal)


def assembled(offer: PiecedOffer, limit: int) -> Offer:
    """With whole files, which together may have `limit` bytes."""
    if any(number >= len(offer.pieces) for file in offer.programs for number in file):
        raise Violation("A program refers to a piece that the offer lacks.")
    files = [[offer.pieces[number] for number in file] for file in offer.programs]
    if (size := sum(len(piece) for file in files for piece in file)) > limit:
        raise Violation(f"The programs have {size:,} bytes, past the limit of {limit:,}.")
    return Offer(offer.manifest, [b"".join(file) for file in files], offer.kernels, offer.proposal)
