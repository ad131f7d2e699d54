"""`fedweave evaluate`: a run's model, scored on other rows."""

from pathlib import Path
from typing import Annotated

import typer

from fedweave.cli.inspect import Columns, Data, Encoding, SchemaFile, Separator, Sheet, column_names
from fedweave.cli.stats import Json

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its safetensors file.")]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="A benchmark's split, by default test.")
]


def evaluate(
    run: Run,
    data: Data,
    columns: Columns = None,
    schema: SchemaFile = None,
    separator: Separator = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    split: Split = None,
    as_json: Json = False,
) -> None:
    """Score a run's model on rows that have the target."""
    import json

    from fedweave.experiment import trained

    options = {"separator": separator, "sheet": sheet, "encoding": encoding, "split": split}
    metrics = trained.evaluate(run, data, columns=column_names(columns), schema=schema, **options)
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        spec = "," if isinstance(value, int) else ".6g"
        print(f"{name:18}  {'undefined' if value is None else format(value, spec)}")
