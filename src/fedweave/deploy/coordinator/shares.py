"""Each site's own result of a call in the clear, from the uploads that the call already brought."""

from typing import Any

import fedweave as fw
from fedweave.backends.base import Backend, Invocation
from fedweave.deploy.coordinator.attempts import Attempt
from fedweave.deploy.coordinator.backend import Coordinator
from fedweave.deploy.protocol.messages import Values
from fedweave.deploy.protocol.programs import unpacked
from fedweave.ir.expressions import Expression
from fedweave.types import Leaves


def with_shares(
    coordinator: Coordinator, computation: fw.Computation, *arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """The result of a call of one plain phase, and what it would be at each site alone."""
    uploads = coordinator._uploads = dict[str, Values]()
    try:
        with fw.using(coordinator):
            total = computation(*arguments)
    finally:
        coordinator._uploads = None
    shares = {}
    for name in coordinator.counted:
        with fw.using(_Replay(coordinator, uploads[name])):
            shares[name] = computation(*arguments)
    return total, shares


class _Replay(Backend):
    def __init__(self, coordinator: Coordinator, upload: Values) -> None:
        self._coordinator, self._upload = coordinator, upload

    def run(self, program: Expression, arguments: Leaves, invocation: Invocation) -> Leaves:
        approved = self._coordinator._approved(program)
        attempt, [cut] = Attempt(self._coordinator._rules(), approved, [], {}), approved.cuts
        own = [unpacked(cut.clear, self._upload)]
        return approved.executable.follow(
            arguments, invocation, lambda _, held, __: attempt.add_up(cut, own, held)
        )
