"""The table of intrinsics, by name."""

from fedweave.ir import aggregations, placements, secure, sequences
from fedweave.ir.aggregations import AggregatingOperator
from fedweave.ir.operator import Operator

OPERATORS = {
    entry.name: entry
    for module in (placements, aggregations, secure, sequences)
    for entry in vars(module).values()
    if isinstance(entry, Operator)
}
AGGREGATIONS = [name for name, entry in OPERATORS.items() if isinstance(entry, AggregatingOperator)]
