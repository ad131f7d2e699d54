"""A site's own proof that a program is private, and the inputs for which that proof holds."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from fedweave.deploy.protocol.messages import Given, Kept, Rows, Violation
from fedweave.deploy.protocol.programs import OfferedProgram
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.passes.routines import UnitLoop, Var
from fedweave.privacy.flow import analyse
from fedweave.privacy.price import Price, Unit
from fedweave.types import FederatedType, SequenceType, Type

Inputs = Sequence[Rows | Kept | Given]

EACH_ROW = "row"  # the unit, as a policy spells it


@dataclass(frozen=True)
class Proof:
    program: OfferedProgram
    price: Price
    rows: frozenset[Var]  # the parameters that must be the site's own rows
    public: frozenset[Var]  # the parameters that must hold no secret, and the results that do not

    def checked(self, inputs: Inputs, earlier: Container[str]) -> Inputs:
        """As they are to be read. `earlier` has the program's other calls that passed this."""
        pairs = [*zip(self.program.inputs, inputs, strict=True)]
        for var, given in pairs:
            if var in self.rows and not isinstance(given, Rows):
                raise Violation("A private operator takes only this site's own rows.")
            if isinstance(given, Rows) and var in self.public:
                raise Violation("This site's rows cannot stand for a value that is public.")
            if isinstance(given, Kept):
                self._require_state(var, given, earlier)
        return [self._once(var, each) if isinstance(each, Rows) else each for var, each in pairs]

    def sources(self, inputs: Inputs) -> set[str]:
        """Those whose rows the private operators read."""
        pairs = zip(self.program.inputs, inputs, strict=True)
        return {each.source for var, each in pairs if var in self.rows and isinstance(each, Rows)}

    def _once(self, var: Var, rows: Rows) -> Rows:
        """Whether many passes would be too long depends on the count of rows, so there is one."""
        if rows.batching.epochs == 1 and rows.batching.steps is None:
            return rows
        readers = (step for step in self.program.graph.steps if var in step.inputs)
        if not all(isinstance(step.op, UnitLoop) for step in readers):
            raise Violation("A private program may loop over this site's rows for one epoch only.")
        return replace(rows, batching=replace(rows.batching, epochs=1, steps=None))

    def _require_state(self, var: Var, given: Kept, earlier: Container[str]) -> None:
        """Declared types are compared, since whether a secret's own shape fits could reveal it."""
        kept = self.program.kept
        result = kept[given.result] if given.result < len(kept) else None
        if given.call not in earlier or result is None or result.type != var.type:
            raise Violation("A private program takes only the state that its own calls kept.")
        if var in self.public and result not in self.public:
            raise Violation("A secret state cannot stand for a value that is public.")


def proved(program: OfferedProgram, unit: str) -> Proof:
    """Raises, with the reason, unless all that leaves has this site's own noise for `unit`."""
    own = Unit.within_clients(None if unit == EACH_ROW else unit)
    if others := [name for name in units_at_sites(program) if name != unit]:
        raise FedweaveValueError(f"Its unit is {listed(others)}, and not {quoted(unit)}.")
    flow = analyse(program.computation._expression, own, _carried(program), keeps=True)
    parameters, results = program.graph.parameters, program.graph.results
    public = (var for taken, given in flow.public for var in (parameters[taken], results[given]))
    rows = frozenset(parameters[index] for index in flow.rows)
    return Proof(program, flow.price, rows, frozenset(public))


def units_at_sites(program: OfferedProgram) -> list[str]:
    """Those for which it adds noise at the sites."""
    return [unit.column or EACH_ROW for unit in program.site_units]


def _carried(program: OfferedProgram) -> list[tuple[int, int]]:
    """A guess at which result comes back as which parameter: the next one of its type.

    A wrong guess proves less and never more, since `Proof.checked` checks each call.
    """
    graph, pairs = program.graph, []
    results = [k for k, leaf in enumerate(graph.type.result.leaves) if _is_per_client(leaf)]
    for index, var in enumerate(graph.parameters):
        alike = (k for k in results if graph.results[k].type == var.type)
        is_state = var.per_client and not isinstance(var.type, SequenceType)
        if is_state and (result := next(alike, None)) is not None:
            pairs.append((index, result))
            results.remove(result)
    return pairs


def _is_per_client(leaf: Type) -> bool:
    return isinstance(leaf, FederatedType) and leaf.per_client
