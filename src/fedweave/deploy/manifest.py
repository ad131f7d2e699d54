"""What a site's operator approves: all that a coordinator may ask of the site in one run."""

import hashlib
from collections.abc import Iterator
from typing import Annotated

import msgspec

from fedweave.data import Schema
from fedweave.experiment.features import Features
from fedweave.names import listed, quoted

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Batching(Record, frozen=True):
    """All of it but the seed of the shuffle, which is the coordinator's to choose in each call."""

    size: Count
    epochs: Count
    steps: Count | None
    drop_last: bool

    def __str__(self) -> str:
        length = f"{self.epochs} epochs" if self.steps is None else f"{self.steps} steps"
        return f"{length} in batches of {self.size}" + ", full ones only" * self.drop_last


class Source(Record, frozen=True):
    """A data set of which each of `sites` has a part."""

    batch_type: str
    sites: list[str]
    batchings: list[Batching]


class Table(Record, frozen=True):
    """How a site makes the sources from its own file."""

    schema: Schema | None  # None for a published format
    target: str | None
    labels: tuple[str, ...]  # if any, rows with another target are left out
    group: str | None
    test: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None  # None if whole sites are held out
    seed: Count
    columns: list[str]
    features: Features | None  # None if the columns are used as they are


class Manifest(Record, frozen=True):
    run: str
    programs: list[str]  # their hashes
    sources: dict[str, Source]
    rounds: Count  # the most calls of each program, whether or not they are committed
    table: Table | None = None

    @property
    def hash(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def described(self, site: str) -> Iterator[str]:
        yield f"Run {quoted(self.run)}, manifest {self.hash}"
        yield f"Each program may be called {self.rounds:,} times."
        if table := self.table:
            schema = table.schema.columns if table.schema else {}
            yield "It reads these columns, and no others:"
            for name in table.columns:
                role = {table.target: ", the target", table.group: ", the group"}.get(name, "")
                yield f"  {quoted(name)} {schema[name].to_toml() if name in schema else ''}{role}"
            if table.test:
                yield f"{table.test:.0%} of the rows are held out, as the data 'test'."
        for name, source in self.sources.items():
            if site in source.sites:
                yield f"Data {quoted(name)}: {source.batch_type}"
                yield f"  read for {' or '.join(map(str, source.batchings))}"
                yield f"  at {listed(source.sites)}"
