"""A run with checkpoints, to start in a process of its own: python -m tests.running.child FOLDER STEPS EVERY."""

import signal
import sys

import jax
import jax.numpy as jnp
import optax

import jaxcso

PROBLEM = jaxcso.BilevelProblem(
    inner_loss=lambda x, y, batch: jnp.sum((y - x["w"] - batch) ** 2) / 2,
    outer_loss=lambda x, y, batch: jnp.sum((y - 1) ** 2) / 2 + x["scale"] ** 2,
    inner_init=lambda x: jnp.zeros(2),
    sample_inner=lambda key: jax.random.uniform(key, (2,)),
)
X0 = {"w": jnp.zeros(2), "scale": jnp.ones((), jnp.bfloat16), "empty": jnp.zeros(0), "label": jnp.int32(7)}
ARGUMENTS = {
    "estimator": jaxcso.soba(PROBLEM, step_size=0.1),
    "optimizer": optax.sgd(0.01, momentum=0.5),
    "x0": X0,
    "key": jax.random.key(0),
    "output": "average",
    "evaluate": lambda x, state: {"y": state.y},
    "record_every": 300,
}


def run(steps, **changes):
    return jaxcso.run(**ARGUMENTS | changes, steps=steps)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        run(int(sys.argv[2]), checkpoint=sys.argv[1], checkpoint_every=int(sys.argv[3]))
    except jaxcso.Interrupted as interruption:
        print(interruption.result.steps)
