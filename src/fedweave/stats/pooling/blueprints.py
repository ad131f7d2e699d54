"""A statistic's programs as plain descriptions, from which each party builds them for itself.

So a site knows exactly what it runs, whatever version of JAX the coordinator has.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union

import msgspec

import fedweave as fw
from fedweave.stats.pooling.queries import Query, program_of

_MOST_SIZE = 1 << 20  # of any size in a query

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
        sizes = (x for x in msgspec.structs.astuple(query) if isinstance(x, int))
        if isinstance(query, Query) and not all(0 <= size <= _MOST_SIZE for size in sizes):
            raise ValueError("a size is out of range")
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


def _kinds(base: Any) -> Iterator[type[Query]]:
    for kind in base.__subclasses__():
        yield from _kinds(kind) if kind.__subclasses__() else [kind]
