"""Real federations: a coordinator, and sites that keep their data and dial out to it.

Names load on first use, since keys and rosters have no need of JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedweave import extras

if TYPE_CHECKING:
    from fedweave.deploy.coordinator import Coordinator
    from fedweave.deploy.identities import Identity
    from fedweave.deploy.policy import Policy
    from fedweave.deploy.roster import Roster
    from fedweave.deploy.site import Site

__all__ = ["Coordinator", "Identity", "Policy", "Roster", "Site"]

extras.require("grpc", "A real federation")
extras.require("cryptography", "A real federation")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fedweave.deploy' has no attribute {name!r}")
    home = "identities" if name == "Identity" else name.lower()
    return getattr(importlib.import_module(f"fedweave.deploy.{home}"), name)
