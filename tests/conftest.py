import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import fedweave as fw

# The tests compile thousands of small programs, and run each a few times. So XLA compiles each in
# one piece, and keeps it. JAX, which is not imported yet, reads these settings as it starts.
flags = ["--xla_cpu_parallel_codegen_split_count=1", "--xla_force_host_platform_device_count=2"]
if version("jaxlib").startswith("0.10."):  # Its older emitters take a third less time.
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".xla_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # or the workers' threads spin, waiting for cores
# Keras reads this as it is first imported, which TensorFlow may do.
os.environ.setdefault("KERAS_BACKEND", "jax")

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


@pytest.fixture(scope="module")
def tensorflow_may_run():
    """TensorFlow's own XLA ends the process on a flag that it lacks, so JAX reads them first."""
    import jax

    jax.jit(lambda: 0)()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", flags[0])
        yield
