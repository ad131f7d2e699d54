"""What a survey and a training run do with a site's table, in words for its operator."""

from collections.abc import Iterator, Mapping

from fedweave.data import ClientData
from fedweave.deploy.protocol.manifest import TEST, TRAIN, Manifest
from fedweave.deploy.site.plain_words import visibility
from fedweave.deploy.site.training.programs import Rebuilt
from fedweave.frames.minimums import ROWS_PER_PARAMETER, Minimum
from fedweave.names import listed, quoted
from fedweave.tabular.models.architecture import architecture_of
from fedweave.tabular.models.network import Network
from fedweave.tabular.recipe import NUMBERS


def standard(
    step: Rebuilt, manifest: Manifest, data: Mapping[str, ClientData], minimum: Minimum | None
) -> Iterator[str]:
    table, experiment = step.scope.table, step.experiment
    inputs = [name for name in table.surveyed if name != table.target]
    if manifest.table and manifest.table.features:
        inputs = [each.column for each in manifest.table.features.inputs]
    rows = {name: int(each.sizes.sum()) for name, each in data.items()}
    yield ""
    if step.is_survey:
        yield "What is computed: a survey of the columns, and then a model."
        yield (
            f"Approving this also approves the standard training of the run {quoted(manifest.run)} "
            "on the same columns, however many parameters the survey gives the model."
        )
        yield f"  The survey reads {rows.get(NUMBERS, 0):,} rows here."
        yield from (f"    {line}" for line in survey(manifest, minimum))
    else:
        yield "What is computed: a model."
    yield f"  {_model(step)} is trained to predict {quoted(str(table.target))}."
    yield f"    Columns: {listed(inputs, len(inputs))}" + (
        f", of the data {quoted(manifest.data)}." if manifest.data else "."
    )
    if step.is_survey:
        held = f"all but {table.test:.0%}" if table.test else "all"
        yield f"    Rows: {held} of those that have a target, unless this site only tests it."
    else:
        yield f"    Rows: {rows.get(TRAIN, 0):,} here train it, and {rows.get(TEST, 0):,} test it."
    rounds = f"{experiment.rounds:,} rounds" if experiment.rounds else "the usual number of rounds"
    yield f"    It takes {rounds} of {experiment.algorithm.summary()}."
    layers = experiment.aggregator.layers() if experiment.aggregator else ()
    how = visibility(experiment.budget.secure or any(layer.name == "secure" for layer in layers))
    sent = "this site's change to the model"
    if step.has_trees:
        sent = "histograms of each column at each node, whose cells MAY BE ONE PATIENT'S"
    yield f"    What leaves in each round: {sent}, with its loss and its count of rows; {how}."
    yield (
        "    What leaves in each test: sums of the scores, and for classes, histograms of risk by "
        "label, so narrow that an entry MAY BE ONE PATIENT'S RISK AND OUTCOME."
    )
    if not minimum:
        yield "This site has no minimum count, so a label or an update may be of one row."
        return
    yield f"Training, a batch or a round of {minimum} is withheld. So few test rows count as none."
    if not step.has_trees and ROWS_PER_PARAMETER * (step.parameters or 0) > rows.get(TRAIN, 1e99):
        yield "THE MODEL HAS MORE PARAMETERS THAN A THIRD OF THE ROWS, so it may memorise them."


def survey(manifest: Manifest, minimum: Minimum | None) -> Iterator[str]:
    yield (
        "What leaves, with this site's own share visible: each column's count, mean and variance; "
        "its least and greatest values, which MAY BE SINGLE PATIENTS'; and the labels of each "
        "category and of the target, with their counts."
    )
    if manifest.table and manifest.table.binned:
        yield "It also counts each column's numbers in ranges so narrow that they SHOW THE VALUES."
    if minimum:
        yield f"A label of {minimum} stays here. The others reach the other sites, in the model."
    else:
        yield (
            "EVERY LABEL LEAVES, even a name or a diagnosis that one patient has, and may reach "
            "the other sites in the model. A policy's min_cell keeps rare labels here."
        )


def _model(step: Rebuilt) -> str:
    architecture = architecture_of(step.experiment.model)
    if not isinstance(architecture, Network):
        return f"A model of boosted trees, {step.experiment.model.depth} deep,"
    hidden = ", ".join(map(str, architecture.hidden))
    kind = f"A neural network with hidden layers of {hidden} units" if hidden else "A linear model"
    return kind + (f", of {step.parameters:,} parameters," if step.parameters else "")
