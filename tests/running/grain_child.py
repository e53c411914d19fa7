"""A run on Grain, to start in a process of its own: python -m tests.running.grain_child FOLDER STEP SIGNAL."""

import os
import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso

ROWS = np.random.default_rng(0).normal(size=(50, 2, 3)).astype(np.float32)


def loader(transform=lambda batch: batch, seed=1):
    batches = grain.MapDataset.source(ROWS).shuffle(seed=seed).repeat().batch(4).map(transform)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def make_estimator(item):
    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, y, batch: jnp.mean((y - x - batch) ** 2),
        outer_loss=lambda x, y, batch: jnp.mean((y - 1 - batch) ** 2),
        inner_init=jnp.zeros_like,
        sample_inner=lambda key: item[jax.random.randint(key, (2,), 0, 4), 0],
        sample_outer=lambda key: item[:, 1],
    )
    return jaxcso.soba(problem, step_size=0.3)


OPTIMIZER = optax.adam(0.01)


def run(data, **options):
    options = {"key": jax.random.key(0), "steps": 300, "record_every": 20, "output": "average", **options}
    return jaxcso.run(make_estimator, OPTIMIZER, jnp.zeros(3), data=data, **options)


if __name__ == "__main__":
    folder, step, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

    def signal_itself(row, result):
        if row["step"] == step:
            os.kill(os.getpid(), number)

    run(loader(), checkpoint=folder, checkpoint_every=70, callback=signal_itself)
