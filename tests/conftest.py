import gc
import importlib.metadata
import os

# Tests compile many programs and run each once, so machine code is not worth optimising. Child processes inherit this.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones have dropped this quicker code generator
    quicker = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {quicker}"
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # beside another worker, its threads spin for each other

import hypothesis
import jax
import pytest

gc.set_threshold(100_000)  # tracing makes many objects and few cycles
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # in case a plugin has imported jax already
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised():
    """XLA's default optimisation, as users get it, for what the test compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
