"""A statistic's programs as plain descriptions, from which each party builds them for itself.

So a site knows exactly what it runs, whatever version of JAX the coordinator has.
"""

import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union

import msgspec

import fedweave as fw
from fedweave.data.store import row_bytes
from fedweave.errors import FedweaveValueError
from fedweave.stats.pooling.queries import Query, program_of

_MOST_SIZE, _MOST_CELLS = 1 << 20, 1 << 27  # of any size in a query, and of their product
_MOST_COLUMNS, _MOST_ROW_BYTES = 2000, 1 << 17  # of the table that it reads

_Size = Annotated[int, msgspec.Meta(ge=1, le=_MOST_SIZE)]


class LabelSketch(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """Of each text column, with room for `capacity` labels of `longest` bytes."""

    capacity: _Size
    longest: _Size
    most_rows: int  # at a client, under a secure sum


class Blueprint(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With `singly`, the server may name the one client whose sums count.

    Raise `version` whenever a query's sums change, since two releases must not differ silently.
    """

    query: Any  # a `Query`, or a `LabelSketch`
    batch_type: str
    secure: bool
    singly: bool = False
    version: Literal[1] = 1

    @staticmethod
    def of(text: bytes) -> "Blueprint":
        found = msgspec.json.decode(text, type=Blueprint)
        query = msgspec.convert(found.query, Union[LabelSketch, *_kinds(Query)])
        _require_within_limits(query, fw.to_type(found.batch_type))
        return msgspec.structs.replace(found, query=query)

    @property
    def computation(self) -> fw.Computation:
        return _built(self)


@functools.lru_cache(maxsize=32)
def _built(blueprint: Blueprint) -> fw.Computation:
    query, batch_type = blueprint.query, fw.to_type(blueprint.batch_type)
    if isinstance(query, Query):
        return program_of(query, batch_type, blueprint.secure, blueprint.singly)
    protection = fw.analytics.secure(max_rows=query.most_rows) if blueprint.secure else None
    return fw.analytics.heavy_hitters(
        batch_type, capacity=query.capacity, max_bytes=query.longest, protection=protection
    )


def _require_within_limits(query: msgspec.Struct, batch_type: fw.Type) -> None:
    """It comes before any tracing. A tuple's sizes lie side by side, and the others multiply."""
    fields = [x if isinstance(x, tuple) else [x] for x in msgspec.structs.astuple(query)]
    # A sketch checks its own.
    sizes = [f for f in fields if isinstance(query, Query) and all(isinstance(x, int) for x in f)]
    if not all(0 <= size <= _MOST_SIZE for field in sizes for size in field):
        raise FedweaveValueError(f"a size in a query is from 0 to {_MOST_SIZE:,}")
    if math.prod(max(sum(f), 1) for f in sizes) > _MOST_CELLS:
        raise FedweaveValueError(f"a query has at most {_MOST_CELLS:,} cells")
    if len(batch_type.leaves) > _MOST_COLUMNS or row_bytes(batch_type) > _MOST_ROW_BYTES:
        raise FedweaveValueError(
            f"a query reads at most {_MOST_COLUMNS:,} columns, in {_MOST_ROW_BYTES:,} bytes a row"
        )


def _kinds(base: Any) -> Iterator[type[Query]]:
    for kind in base.__subclasses__():
        yield from _kinds(kind) if kind.__subclasses__() else [kind]
