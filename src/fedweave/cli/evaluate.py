"""`fedweave evaluate`: a run's model, scored on other rows."""

from fedweave.cli.options import (
    Columns,
    Data,
    Encoding,
    Json,
    Run,
    SchemaFile,
    Separator,
    Sheet,
    Split,
    column_names,
)
from fedweave.cli.terminal import say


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
    """Evaluate a run's model on labelled data."""
    import json

    from fedweave.experiment import predictor

    options = {"separator": separator, "sheet": sheet, "encoding": encoding, "split": split}
    metrics = predictor.evaluate(run, data, columns=column_names(columns), schema=schema, **options)
    if as_json:
        say(json.dumps(metrics))
        return
    for name, value in metrics.items():
        spec = "," if isinstance(value, int) else ".6g"
        say(f"{name:18}  {'undefined' if value is None else format(value, spec)}")
