"""Decisions that all processes of a run must take alike, whatever each one's clock and disk say."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first() -> bool:
    return jax.process_index() == 0


def votes(*numbers: int) -> np.ndarray:
    """A row for each process. Each waits here for the others."""
    own = np.array(numbers, np.int32)
    return own[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(own))
