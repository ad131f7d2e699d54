"""The way from a traced program to its plan."""

from weakref import WeakKeyDictionary

from fedweave.ir.expressions import Expression
from fedweave.passes.flatten import flatten
from fedweave.passes.fuse import fuse_plan
from fedweave.passes.normalise import normalise
from fedweave.passes.split import Plan, split

_plans: WeakKeyDictionary[Expression, Plan] = WeakKeyDictionary()


def plan_of(program: Expression) -> Plan:
    """The plan of a closed, first-order function. It is kept for as long as the program is."""
    if program not in _plans:
        _plans.setdefault(program, fuse_plan(split(flatten(normalise(program)))))
    return _plans[program]
