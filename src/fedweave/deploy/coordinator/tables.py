"""The sites' tables, of which a coordinator knows only the columns."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

import fedweave as fw
from fedweave.clients import Request, TableClients
from fedweave.data import ClientData, Schema
from fedweave.deploy.coordinator.backend import Coordinator
from fedweave.deploy.coordinator.references import SiteData
from fedweave.deploy.protocol.manifest import TEST, TRAIN, Manifest
from fedweave.errors import FedweaveValueError
from fedweave.files import write_atomically
from fedweave.names import Names, listed
from fedweave.tabular import sources
from fedweave.tabular.recipe import INPUTS, WITH_TARGET, TableRecipe
from fedweave.tabular.sources import DataConfig

SURVEY, MANIFEST = "survey.fw", "manifest.json"  # in a run's folder


class SiteTables(SiteData, TableClients):
    """Each site prepares its table once it has the recipe. Here only the `sample` is prepared.

    A request is offered as a manifest of the run `run`, and the sites have `wait` seconds to
    approve it. `answers` holds what they have said in a survey. No request asks for fewer calls
    than `approved_calls`, so that a run which is cut short keeps its manifest.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        sample: ClientData,
        run: str,
        wait: float,
        log: Callable[[str], None],
    ) -> None:
        super().__init__(coordinator, TRAIN, sample.batch_type, [*coordinator.roster.sites])
        self.sample, self.schema, self.answers = sample, sample.schema, dict[str, Any]()
        self._run, self._wait, self._log = run, wait, log
        self._recipe: TableRecipe | None = None
        self.approved_calls = 0

    @property
    def fingerprint(self) -> str:
        """Where whole sites are held out, a change of sites could move one to the other side."""
        by_site = self.name == TEST and self._recipe and self._recipe.test is None
        return super().fingerprint + (f" at {self.client_ids}" if by_site else "")

    def prepare(self, recipe: TableRecipe, view: str) -> Self:
        if view == WITH_TARGET:  # which could leave no sample
            return self._holding(recipe, self.name, self.sample)
        name = self.name if view == INPUTS else view
        return self._holding(recipe, name, recipe.view(view, self.sample))

    def split(self, recipe: TableRecipe) -> tuple[Self, Self]:
        return self._holding(recipe, TRAIN, self.sample), self._holding(recipe, TEST, self.sample)

    def request(
        self,
        requests: Iterable[Request],
        calls: int,
        local: Iterable[Request] = (),
        run: str | None = None,
    ) -> None:
        called, silent = [*requests], [*local]
        cohorts = [cohort for _, cohort in called + silent]
        programs, scoring = (dict.fromkeys(each for each, _ in side) for side in (called, silent))
        calls = max(calls, self.approved_calls)
        digest = self._coordinator._offer(
            self._run, programs, cohorts, calls, self._recipe, local=scoring
        )
        self._log(f"Waiting for the sites to approve the manifest {digest}")
        self._log(f"Ready: {listed(self._coordinator.wait(self._wait))}.")

    def record(self, folder: Path) -> None:
        if self.answers:
            write_atomically(folder / SURVEY, [fw.compiler.encode_value(self.answers)])
        write_atomically(folder / MANIFEST, [msgspec.json.encode(self._coordinator._manifest)])

    def _holding(self, recipe: TableRecipe, name: str, sample: ClientData) -> Self:
        new = copy.copy(self)
        new.name, new.sample, new.batch_type = name, sample, sample.batch_type
        new.schema, new._recipe = recipe.schema, recipe
        return new


def read_manifest(folder: Path) -> Manifest:
    try:
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
    except msgspec.DecodeError as error:
        raise FedweaveValueError(f"{folder / MANIFEST} is damaged: {error}.") from None


def sample_of(config: DataConfig, declared: Schema) -> ClientData:
    """One row: from `data.path`, if this machine has it, or else made up from the schema."""
    if config.path is not None:
        return sources.read(config, declared).take(np.arange(1), ["sample"])
    gone = Names([*config.drop, *filter(None, [config.client])], "")
    known = Names(list(declared.columns), "")
    order = [name for name in declared.header or declared.columns if gone.get(name) is None]
    found = {n: declared.columns[known.names[k]] for n in order if (k := known.get(n)) is not None}
    undeclared = [name for name in order if name not in found or not found[name].kind]
    if undeclared or not order:
        which = listed(undeclared) or "each column"
        raise FedweaveValueError(
            f"The coordinator has no file at data.path, so data.schema must give the kind of "
            f"{which}. `fedweave inspect TABLE --toml` drafts a schema, at any one site."
        )
    numbers = {name: "float64" for name, column in found.items() if column.kind != "category"}
    cells = {name: np.zeros(1) if name in numbers else np.array(["a"], object) for name in found}
    sample = ClientData.from_arrays(cells, ["sample"], numbers)
    sample.schema = Schema(found, declared.header)
    return sample
