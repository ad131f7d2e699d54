"""The table of intrinsics, by name."""

from fedweave.ir import aggregations, placements, secure, sequences
from fedweave.ir.aggregations import AggregatingOperator
from fedweave.ir.operator import Operator
from fedweave.ir.private import clients, unit_reduce

OPERATORS = {
    entry.name: entry
    for module in (placements, aggregations, secure, sequences, clients, unit_reduce)
    for entry in vars(module).values()
    if isinstance(entry, Operator)
}
AGGREGATIONS = [name for name, entry in OPERATORS.items() if isinstance(entry, AggregatingOperator)]
