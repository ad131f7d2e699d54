"""The way from a traced program to its plan."""

from fedweave.ir.expressions import Expression
from fedweave.passes.flatten import flatten
from fedweave.passes.fuse import fuse_plan
from fedweave.passes.normalise import normalise
from fedweave.passes.split import Plan, split


def plan_of(program: Expression) -> Plan:
    """The plan of a closed, first-order function. It is kept for as long as the program is."""
    return program.derived(_plan)


def _plan(program: Expression) -> Plan:
    return fuse_plan(split(flatten(normalise(program))))
