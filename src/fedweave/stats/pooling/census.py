"""The first question of every analysis: how many rows count, and whether their values are valid."""

from collections.abc import Mapping, Sequence

from fedweave.errors import FedweaveValueError
from fedweave.frames.frame import SMALLEST, Census, CensusCounts, RowSelection
from fedweave.names import listed, quoted
from fedweave.stats.pooling.pool import Pool
from fedweave.stats.pooling.queries import Arrays, Query


class RowCounts(Query, frozen=True):
    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        return {"counts": batch["counts"].sum(0)}


def census(
    pool: Pool,
    selection: RowSelection,
    *,
    optional: Sequence[str] = (),
    faults: Mapping[str, str] = {},
    counted: Sequence[str] = (),
) -> CensusCounts:
    """`faults` has a message for each condition that no row may meet. `holding` is of `counted`."""
    variables = (*dict.fromkeys([*filter(None, [selection.where]), *selection.needed, *optional]),)
    table = Census(selection, variables, (*counted, *faults))
    found = table.unpacked(pool.open(table, RowCounts()).total(RowCounts())["counts"])

    for variable, count in zip(variables, found.undefined.tolist(), strict=True):
        if count:
            raise FedweaveValueError(
                f"{quoted(variable)} is infinite or undefined in {rows(count)}, as the logarithm "
                "of 0 is. Change it, or leave those rows out with `where`."
            )
    unknown = [
        f"No row has the label {quoted(label)} in {quoted(name)}."
        for (name, label), count in zip(table.mentions, found.mentioned, strict=True)
        if not count
    ]
    if not found.kept:
        why = f" {rows(found.incomplete)} lack a value of {listed(selection.needed)}."
        raise FedweaveValueError(
            " ".join(["No row is left to analyse." + why * bool(found.incomplete), *unknown])
        )
    pool.warnings += unknown
    for message, count in zip(faults.values(), found.holding[len(counted) :], strict=True):
        if count:
            raise FedweaveValueError(f"{message} That fails in {rows(int(count))}.")
    for variable, faint, sizeable in zip(variables, found.faint, found.sizeable, strict=True):
        if faint and not sizeable and pool.protection.secure:
            raise FedweaveValueError(
                f"Every value of {quoted(variable)} is below {SMALLEST:g}, which is too small for "
                "a secure sum. Change its unit."
            )
    return found._replace(holding=found.holding[: len(counted)])


def rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
