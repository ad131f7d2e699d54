"""Differential privacy: the private operators, and the guarantee of a program that uses them."""

from fedweave.privacy.accounting import epsilon, noise_multiplier
from fedweave.privacy.declarations import calibrated, spent
from fedweave.privacy.noise import gaussian_noise
from fedweave.privacy.operators import reduce_over_units, sum_over_clients, sum_over_units
from fedweave.privacy.spend import Spend
from fedweave.privacy.verification import verify

__all__ = [
    "Spend",
    "calibrated",
    "epsilon",
    "gaussian_noise",
    "noise_multiplier",
    "reduce_over_units",
    "spent",
    "sum_over_clients",
    "sum_over_units",
    "verify",
]
