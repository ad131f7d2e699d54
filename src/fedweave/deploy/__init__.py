"""Real federations: a coordinator, and sites that keep their data and dial out to it.

Names load on first use, since keys and rosters have no need of JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedweave import extras

if TYPE_CHECKING:
    from fedweave.deploy.coordinator.backend import Coordinator
    from fedweave.deploy.identity.keys import Identity
    from fedweave.deploy.identity.roster import Roster
    from fedweave.deploy.site.connection import Site
    from fedweave.deploy.site.policy import Policy

__all__ = ["Coordinator", "Identity", "Policy", "Roster", "Site"]
_HOMES = {
    "Coordinator": "coordinator.backend",
    "Identity": "identity.keys",
    "Policy": "site.policy",
    "Roster": "identity.roster",
    "Site": "site.connection",
}

extras.require("grpc", "A real federation")
extras.require("cryptography", "A real federation")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fedweave.deploy' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedweave.deploy.{_HOMES[name]}"), name)
