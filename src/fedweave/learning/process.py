"""What every learning algorithm returns."""

import fedweave as fw
from fedweave.errors import FedweaveTypeError
from fedweave.language.process import require_computation, require_fit


class LearningProcess(fw.IterativeProcess):
    """`state, metrics = next(state, cohort)`, with a way to read and to replace the parameters.

    `get_params(state)` and `set_params(state, params)` are unplaced. With `initialize_client`,
    which gives a new client's state, a round is `next(state, cohort, client_states)`, and gives
    `(state, metrics, client_states)`.
    """

    def __init__(
        self,
        initialize: fw.Computation,
        next: fw.Computation,
        get_params: fw.Computation,
        set_params: fw.Computation,
        initialize_client: fw.Computation | None = None,
    ) -> None:
        super().__init__(initialize, next)
        self.get_params = require_computation("get_params", get_params)
        self.set_params = require_computation("set_params", set_params)
        self.initialize_client = initialize_client and require_computation(
            "initialize_client", initialize_client
        )
        width = 2 if initialize_client is None else 3
        sides = next.type_signature.children
        if not all(isinstance(side, fw.StructType) and len(side) == width for side in sides):
            extra = ", client_states" * (width - 2)
            raise FedweaveTypeError(
                f"next must take (state, cohort{extra}) and give (state, metrics{extra}), "
                f"found {next.type_signature}."
            )
        state, getter, setter = (
            _unplaced(self.state_type),
            get_params.type_signature,
            set_params.type_signature,
        )
        require_fit(_unplaced(getter.parameter or ()), state, "get_params's argument")
        both = fw.StructType([state, _unplaced(getter.result)])
        require_fit(_unplaced(setter.parameter or ()), both, "set_params's argument")
        require_fit(state, _unplaced(setter.result), "set_params's result")


def _unplaced(type_: object) -> fw.Type:
    return fw.transform_type(type_, lambda t: t.member if isinstance(t, fw.FederatedType) else t)
