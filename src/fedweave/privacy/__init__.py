"""Client-level differential privacy: the noise, and the accounting of its epsilon."""

from fedweave.privacy.accounting import epsilon, noise_multiplier
from fedweave.privacy.noise import gaussian_noise
from fedweave.privacy.spend import Spend, calibrated, spent

__all__ = ["Spend", "calibrated", "epsilon", "gaussian_noise", "noise_multiplier", "spent"]
