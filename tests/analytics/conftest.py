import jax
import pytest

import fedweave as fw
from tests.analytics.table import COHORT, DATA


@pytest.fixture
def cohort(backend):
    """The table. The reference backend compiles each step for each size, so it gets one size."""
    return DATA.batches(4) if isinstance(backend, fw.backends.Reference) else COHORT


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules that compile many programs, and do not test the last bits of their results."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
