import gc
import importlib.metadata
import os

# Tests compile many programs and run each once, so machine code is not worth optimising.
if "TEST_WITH_DEFAULT_XLA" not in os.environ:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones have dropped this quicker code generator
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import jax
import pytest

gc.set_threshold(100_000)  # tracing makes many objects and few cycles
jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
