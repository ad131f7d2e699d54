"""A model's metrics, over all the examples of a cohort."""

from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.learning.model import Model, Tally, require_model


def evaluation(model: Model) -> fw.Computation:
    """The computation `(params, cohort) -> metrics`. They are means over all the examples."""
    require_model(model)

    @fw.jax_computation
    def count(params: Any, tally: Tally, batch: Any) -> Tally:
        return jax.tree.map(jnp.add, tally, model.tally(params, batch))

    def at_client(params: fw.Value, batches: fw.Value) -> fw.Value:
        add = fw.federated_computation(lambda tally, batch: count(params, tally, batch))
        return fw.sequence_reduce(batches, model.empty_tally(), add)

    cohort_type = fw.at_clients(fw.SequenceType(model.batch_type))

    @fw.federated_computation(fw.at_server(model.params_type), cohort_type)
    def evaluate(params: fw.Value, cohort: fw.Value) -> fw.Value:
        tallies = fw.federated_map(at_client, (fw.federated_broadcast(params), cohort))
        return fw.federated_map(model.report, fw.federated_sum(tallies))

    return evaluate
