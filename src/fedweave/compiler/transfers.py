"""What travels from the server to the clients."""

from collections.abc import Sequence

from fedweave.passes.flatten import Graph
from fedweave.passes.routines import Aggregation, Var, Vars, needed, routine, unique


def varying_of(graph: Graph) -> set[Var]:
    """The variables that do not follow from the program's constants alone."""
    varying = {*graph.parameters, *graph.draws, graph.client_index}
    for step in graph.steps:
        if isinstance(step.op, Aggregation) or not varying.isdisjoint(step.inputs):
            varying.update(step.outputs)
    return varying


def broadcast_for(graph: Graph, sent: Sequence[Var]) -> Vars:
    """The server's variables that clients need to compute `sent`.

    What follows from the program's constants alone is left out, unless the program broadcasts it:
    each client can work that out for itself.
    """
    at_clients = [step for step in graph.steps if step.outputs[0].per_client]
    varying, read = varying_of(graph), dict.fromkeys(routine(needed(at_clients, sent), sent).inputs)
    order = [*graph.broadcasts, *(var for var in read if var in varying)]
    return unique(var for var in order if var in read and not var.per_client)
