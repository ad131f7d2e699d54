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
        self.initialize_client = initialize_client
        self._check_round()
        self._check_params()

    def _check_round(self) -> None:
        signature = self.next.type_signature
        width, extra = (2, "") if self.initialize_client is None else (3, ", client_states")
        sides = [t for t in signature.children if isinstance(t, fw.StructType) and len(t) == width]
        if len(sides) != 2:
            raise FedweaveTypeError(
                f"next must take (state, cohort{extra}) and give (state, metrics{extra}), "
                f"found {signature}."
            )
        taken, given = sides
        if not all(
            isinstance(t, fw.FederatedType) and t.placement == fw.CLIENTS for t in taken[1].leaves
        ):
            raise FedweaveTypeError(f"next's cohort must be at the clients, found {taken[1]}.")
        if self.initialize_client is not None:
            first = require_computation("initialize_client", self.initialize_client).type_signature
            if first.parameter is not None:
                raise FedweaveTypeError(f"initialize_client must take no argument, found {first}.")
            fresh = fw.at_clients(_unplaced(first.result))
            require_fit(taken[2], fresh, "client_states, as initialize_client gives them")
            require_fit(taken[2], given[2], "client_states, as next gives them")

    def _check_params(self) -> None:
        state = _unplaced(self.state_type)
        getter, setter = self.get_params.type_signature, self.set_params.type_signature
        require_fit(_unplaced(getter.parameter), state, "get_params's argument")
        both = fw.StructType([state, _unplaced(getter.result)])
        require_fit(_unplaced(setter.parameter), both, "set_params's argument")
        require_fit(state, _unplaced(setter.result), "set_params's result")


def _unplaced(type_: fw.Type | None) -> fw.Type:
    if type_ is None:
        return fw.StructType([])
    return fw.transform_type(type_, lambda t: t.member if isinstance(t, fw.FederatedType) else t)
