"""Patients at some sites, and programs that add noise there."""

import functools

import jax
import numpy as np

import fedweave as fw

NAMES = ["a", "b"]
VISITS = fw.data.ClientData.from_arrays(
    {"patient": np.arange(24) // 2, "ward": np.arange(24) // 6, "x": np.full(24, 0.25, "float32")},
    np.repeat(NAMES, 12),
)
BATCHES = fw.SequenceType(VISITS.batch_type)
COHORT = fw.at_clients(BATCHES)


def noisy_sum(cohort, noise, unit="patient", **options):
    return fw.privacy.sum_over_units(
        cohort, lambda rows: rows["x"].sum(), clip=1.0, noise_multiplier=noise, unit=unit, **options
    )


@fw.federated_computation(BATCHES)
def exact_sum(batches):
    return fw.sequence_reduce(batches, 0.0, lambda total, batch: total + batch["x"].sum())


@functools.cache
def private(noise, unit="patient"):
    @fw.federated_computation(COHORT)
    def total(cohort):
        return fw.federated_sum(noisy_sum(cohort, noise, unit))

    return total


@fw.federated_computation(COHORT)
def leaky(cohort):
    exact = fw.federated_sum(fw.federated_map(exact_sum, cohort))
    return fw.federated_sum(noisy_sum(cohort, 10.0)), exact


@fw.federated_computation(COHORT)
def with_own_noise(cohort):
    """The operator's noise, and beside it the program's own."""
    own = fw.federated_map(jax.random.normal, fw.federated_entropy(fw.CLIENTS, (2,)))
    return fw.federated_sum(noisy_sum(cohort, 10.0)), fw.federated_sum(own)


@fw.federated_computation(COHORT, "{float32}@CLIENTS", "{float32}@CLIENTS", "{int32}@CLIENTS")
def stateful(cohort, shift, hidden, secret):
    """Its first state is public and feeds the operator. Its second is secret."""
    noised = fw.privacy.sum_over_units(
        cohort,
        lambda rows, shift: rows["x"].sum() - shift,
        clip=1.0,
        noise_multiplier=100.0,
        unit="patient",
        given=shift,
    )
    return fw.federated_sum(noised), noised, fw.federated_map(lambda a, b: a + b, (hidden, secret))
