import pytest
from hypothesis import HealthCheck, settings

import fedweave as fw

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["reference", "compiled"])
def backend(request):
    """Runs the test on each backend. With two workers, even a small cohort is sharded."""
    chosen = fw.backends.Reference() if request.param == "reference" else fw.backends.Compiled(2)
    with fw.using(chosen):
        yield chosen
