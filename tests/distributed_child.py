"""One of two processes on loopback: python -m tests.distributed_child PORT INDEX FOLDER."""

import sys

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

import jaxcso


def solve(steps, **options):
    problem = jaxcso.CSOProblem(
        jax.random.uniform,
        lambda key, xi: xi + jax.random.uniform(key),
        lambda x, xi, eta: x.mean() * eta,
        lambda x, xi, u: (u - 1) ** 2,
    )
    estimator = jaxcso.bsgd(problem, inner_samples=2, outer_samples=5)
    return jaxcso.run(estimator, optax.adam(0.1), options.pop("x0", 0.0), key=jax.random.key(0), steps=steps, **options)


if __name__ == "__main__":
    address, index, folder = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), ("devices",))
    solve(12, mesh=mesh, checkpoint=folder, checkpoint_every=5)
    rows = []
    ends = [solve(20, mesh=mesh, checkpoint=folder, callback=lambda row, result: rows.append(row["step"])).params]
    assert rows[0] == 13
    x0 = jax.device_put(np.arange(4, dtype=np.float32), jax.NamedSharding(mesh, jax.P("devices")))
    for steps in (12, 20):
        result = solve(steps, x0=x0, mesh=mesh, checkpoint=f"{folder}-sharded")
    assert not result.optimizer_state[0].mu.is_fully_replicated
    print(*map(float, [*ends, *multihost_utils.process_allgather(result.params, tiled=True)]))
