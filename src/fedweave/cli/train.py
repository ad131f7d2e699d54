"""`fedweave train`: from an experiment file, or a table alone, to a run folder."""

from fedweave.cli import options
from fedweave.cli.runs import Group, Positive, Seed, Source, Target, experiment_of, simulate


def train(
    source: Source,
    client: options.Client = None,
    target: Target = None,
    rounds: options.Rounds = None,
    seed: Seed = None,
    out: options.Out = None,
    resume: options.Resume = False,
    drop: options.Drop = None,
    columns: options.Columns = None,
    positive: Positive = None,
    group: Group = None,
    schema: options.SchemaFile = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    assignments: options.Assignments = None,
) -> None:
    """Train a model, and write it with its metrics and a report."""
    data: dict[str, object] = {
        "client": client,
        "target": target,
        "drop": drop,
        "positive": positive,
        "group": group,
    }
    data |= {"columns": options.column_names(columns), "schema": schema}
    data |= {"sheet": sheet, "encoding": encoding}
    given = experiment_of(source, data, {"rounds": rounds, "seed": seed}, assignments)
    simulate(*given, out, resume, source.absolute().stem)
