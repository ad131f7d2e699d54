"""Finds a column whose scale at some clients is far from the others', as other units make it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fedweave.data import ClientData
from fedweave.names import quoted
from fedweave.tabular.columns import usable_columns
from fedweave.types import TEXT

_FAR, _FEWEST_ROWS, _MOST_CLIENTS = 3, 10, 20


class Scale(NamedTuple):
    """Of one column at one client. A change of units multiplies all but the count alike."""

    rows: int
    mean: float
    deviation: float
    largest: float  # in magnitude


def scale_warnings(columns: Mapping[str, Mapping[str, Scale]]) -> Iterator[str]:
    """`columns` has each one's scale at each client."""
    for column, scales in columns.items():
        sizes = {
            name: np.abs(scale[1:])
            for name, scale in scales.items()
            if scale.rows >= _FEWEST_ROWS and all(0 < abs(x) < np.inf for x in scale[1:])
        }
        logs = np.log([*sizes.values()]).reshape(-1, 3)
        is_above = (logs[:, None] - logs > np.log(_FAR)).all(2)
        is_odd = 2 * (is_above | is_above.T).sum(1) > len(sizes) - 1
        if not (len(sizes) > 1 and is_odd.any()):
            continue
        means = {name: scales[name].mean for name in sizes}
        odd = [
            f"at {quoted(n)} is {means.pop(n):.4g}" for n, x in zip(sizes, is_odd, strict=True) if x
        ]
        usual = [f"elsewhere about {np.median([*means.values()]):.4g}"] if means else []
        yield (
            f"{quoted(column)} may be in other units at some clients: its mean "
            f"{', '.join(odd + usual)}."
        )


def scales_in(data: ClientData) -> dict[str, dict[str, Scale]]:
    """Of a table's numbers. Among many clients, each is a person or a device, and may differ."""
    if data.schema is None or not 1 < len(data.client_ids) <= _MOST_CLIENTS:
        return {}
    types, found = usable_columns(data), {}
    for name in (n for n, each in types.items() if each.dtype != TEXT and len(each.shape) == 1):
        parts = np.split(data.column(name).astype(float), data.sizes.cumsum()[:-1])
        present = {c: x[np.isfinite(x)] for c, x in zip(data.client_ids, parts, strict=True)}
        with np.errstate(over="ignore", invalid="ignore"):
            found[name] = {
                client: Scale(len(x), x.mean(), x.std(), np.abs(x).max())
                for client, x in present.items()
                if len(x)
            }
    return found
