"""The guarantee of a computation or a process, from the program that runs."""

import itertools
import warnings
from typing import Any

from msgspec.structs import replace

from fedweave.errors import FedweaveTypeError
from fedweave.language.computation import Computation
from fedweave.language.learning_process import LearningProcess
from fedweave.language.process import IterativeProcess, expression_of, fits
from fedweave.passes.routines import needed
from fedweave.privacy import composition
from fedweave.privacy.flow import Carried, Flow, Leak, analyse, graph_of, units_of, without_noise
from fedweave.privacy.price import CLIENT, Price
from fedweave.privacy.spend import Spend
from fedweave.types import FederatedType, StructType, Type, values

Program = Computation | IterativeProcess


def verify(
    program: Program,
    *,
    delta: float,
    rounds: int = 1,
    sampling_rate: float | None = None,
    participations: int | None = None,
    simulated: bool = False,
) -> Spend:
    """Derives a program's differential privacy guarantee from the program itself.

    It follows the clients' data through the program, loaded or not. All that leaves a client or is
    a result must have passed through a private operator, such as the DP aggregators and `dp_sgd`
    use. The operators give the unit of privacy, and the noise.

    Where a part rests on someone's word, as your own `bounded_sum` does, the result has
    `verified=False` and the `reason`.

    Args:
        program: A computation, or a process.
        delta: The delta of the guarantee, in (0, 1).
        rounds: The number of calls. Count every attempt whose result anyone saw.
        sampling_rate: The probability with which each client joined each round. Give it only for
            Poisson sampling whose cohorts are secret. It amplifies only a guarantee for whole
            clients.
        participations: The most rounds that any one client joined. By default, all of them.
        simulated: Whether to label the guarantee as that of a run whose noise was seeded.

    Returns:
        The guarantee of all the rounds together.

    Raises:
        FedweaveError: If data leaves unprotected. The error names the line.

    Examples:
        >>> @fw.federated_computation("{float32}@CLIENTS")
        ... def total(values):
        ...     return fw.privacy.sum_over_clients(values, clip=1.0, noise_multiplier=1.0)
        >>> spend = fw.privacy.verify(total, delta=1e-5)
        >>> print(round(spend.epsilon, 2), spend.unit, spend.verified)
        4.38 one whole client True
    """
    return price_of(program).spend(
        delta=delta,
        rounds=rounds,
        sampling_rate=sampling_rate,
        participations=participations,
        simulated=simulated,
    )


def price_of(program: Program) -> Price:
    """For the first unit that it protects. With a DP aggregator, that is a whole client."""
    if not isinstance(program, Program):
        raise FedweaveTypeError(f"Expected a computation or a process, found {program!r}.")
    process = program if isinstance(program, IterativeProcess) else None
    expression = expression_of(process.next if process else program)
    declared = composition.declared_price(process.aggregator) if process else None
    units = units_of(expression)
    if declared and not units:
        graph = graph_of(expression)
        if exact := without_noise(graph, graph.results):
            fault = f"process.aggregator has DP, but no noise reaches this {exact.operator}"
            raise Leak(CLIENT, fault, exact.location)
        reason = "the program has no private operator, so this is what its aggregator declares"
        return replace(declared, reason=reason)
    carried, leaks = _carried(expression.type, process), []
    for unit in [CLIENT] if not units or (declared and CLIENT in units) else units:
        try:
            flow = analyse(expression, unit, carried, trusting=declared is not None)
        except Leak as leak:
            leaks.append(leak)
        else:
            return _with_sound_tree(flow, process) if process and flow.trees else flow.price
    raise leaks[0]


def has_noise(program: Program) -> bool:
    """Whether it has a private operator, or an aggregator that declares DP."""
    if isinstance(program, IterativeProcess):
        return composition.is_private(program.aggregator) or has_noise(program.next)
    return bool(units_of(expression_of(program)))


def promised(process: IterativeProcess) -> Price | None:
    """None if it has no DP. It raises if it leaks, unless nothing said that it was private."""
    try:
        return price_of(process) if has_noise(process) else None
    except Leak as leak:
        # A wrapper may hide a DP aggregator from its algorithm, which then sends exact metrics.
        if composition.is_private(process.aggregator) or units_of(process.next._expression) != [
            CLIENT
        ]:
            raise
        warnings.warn(f"The process adds noise, but has no epsilon. {leak}", stacklevel=3)
        return None


def _carried(type_: Any, process: IterativeProcess | None) -> list[Carried]:
    """The server's state comes first, and the clients' third, as in a `LearningProcess`."""
    taken, given = (
        t.children if isinstance(t, StructType) else [t] for t in (type_.parameter, type_.result)
    )
    if process is None:  # Its first argument may be data, of which only a tree can be state.
        pairs = _matched(taken[0], given[0]) if type_.parameter and taken and given else []
        carried = [Carried(*pair) for pair in pairs if not _is_per_client(taken[0].leaves[pair[0]])]
    else:
        alone = fits(process.state_type, type_.result)
        pairs = _matched(process.state_type, type_.result if alone else given[0])
        carried = [Carried(*pair) for pair in pairs]
    if len(taken) == len(given) == 3:
        start, end = (len(StructType(side[:2]).leaves) for side in (taken, given))
        known = process is not None and process.initialize_client is not None
        carried += [Carried(start + i, end + j, known) for i, j in _matched(taken[2], given[2])]
    return carried


def _is_per_client(leaf: Type) -> bool:
    return isinstance(leaf, FederatedType) and leaf.per_client


def _matched(taken: Type, given: Type) -> list[tuple[int, int]]:
    """Which leaf of `given` each leaf of `taken` gets in a call, which matches mappings by name."""
    return [*enumerate(_order(taken, given, 0))] if fits(taken, given) else []


def _order(taken: Type, given: Type, start: int) -> list[int]:
    taken, given = (t.member if isinstance(t, FederatedType) else t for t in (taken, given))
    if not (isinstance(taken, StructType) and isinstance(given, StructType)):
        return [start]
    starts = [*itertools.accumulate((len(t.leaves) for t in given.children), initial=start)]
    pairs = zip(taken.children, values.field_order(given.names, taken) or (), strict=True)
    return [k for own, at in pairs for k in _order(own, given[at], starts[at])]


def _with_sound_tree(flow: Flow, process: IterativeProcess) -> Price:
    """A tree must start at its first leaf, and be no part of the model."""
    first, doubts = graph_of(process.initialize._expression), [flow.price.reason]
    places = dict(_matched(process.state_type, first.type.result))
    counters = [var for k in flow.trees if not (var := first.results[places[k]]).type.shape]  # type: ignore[attr-defined]
    if any(first.constants.get(var, 1) != 0 for var in counters):
        doubts.append("the tree's first round is not the constant 0")
    if isinstance(process, LearningProcess):
        graph = graph_of(process.get_params._expression)
        read = {*graph.results, *(v for s in needed(graph.steps, graph.results) for v in s.inputs)}
        if any(graph.parameters[k] in read for k in flow.trees):
            doubts.append("get_params reads the tree's noise")
    return replace(flow.price, reason="; ".join(filter(None, doubts)))
