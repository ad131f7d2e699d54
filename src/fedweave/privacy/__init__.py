"""Differential privacy for whole clients: the noise, and what it buys."""

from fedweave.privacy.accounting import epsilon, noise_multiplier
from fedweave.privacy.noise import gaussian_noise

__all__ = ["epsilon", "gaussian_noise", "noise_multiplier"]
