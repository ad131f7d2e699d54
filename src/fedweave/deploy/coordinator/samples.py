"""A row with the columns of the sites' tables, which is all that a coordinator needs of them."""

import numpy as np

from fedweave.data import ClientData, Schema
from fedweave.errors import FedweaveValueError
from fedweave.names import Names, listed
from fedweave.tabular import sources
from fedweave.tabular.sources import DataConfig


def sample_of(config: DataConfig, declared: Schema) -> ClientData:
    """From `data.path`, if this machine has it, and otherwise made up from what is declared."""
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
    cells = {
        n: np.array(["a"], object) if c.kind == "category" else np.zeros(1)
        for n, c in found.items()
    }
    numbers = {name: "float64" for name, column in found.items() if column.kind != "category"}
    sample = ClientData.from_arrays(cells, ["sample"], numbers)
    sample.schema = Schema(found, declared.header)
    return sample
