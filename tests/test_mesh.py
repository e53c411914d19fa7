"""Four CPU devices, and two processes."""

import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxcso
from tests.distributed_child import solve
from tests.support import KEY, assert_close, descent, estimate

DEVICES = np.array(jax.devices("cpu"))
AUTOMATIC = Mesh(DEVICES, ("devices",))
EXPLICIT = jax.make_mesh((2, 2), ("rows", "columns"), devices=list(DEVICES))
SIZE = 64
X = np.linspace(0.1, 1, SIZE, dtype=np.float32)
DATA = jnp.asarray(np.random.default_rng(0).normal(size=(1024, SIZE)) / 8, jnp.float32)

NESTED = jaxcso.CSOProblem(
    sample_outer=lambda key: jax.random.uniform(key, (SIZE,)),
    sample_inner=lambda key, xi: xi + jax.random.uniform(key, (SIZE,)),
    inner=lambda x, xi, eta: jnp.tanh(eta * x).mean(),
    outer=lambda x, xi, u: (u - xi[0]) ** 2,
)


def regression(rows=None, target=1.0):
    def loss(x, y, batch):
        return jnp.mean((jnp.tanh((DATA if batch is None else batch) @ (x * y)) - target) ** 2) + y @ y / 2

    sample = rows and (lambda key: DATA[jax.random.randint(key, (rows,), 0, len(DATA))])
    return jaxcso.BilevelProblem(loss, loss, lambda x: jnp.ones(SIZE), sample_inner=sample, sample_outer=sample)


SPLIT = {
    "outer samples": lambda n: jaxcso.bsgd(NESTED, inner_samples=4, outer_samples=n),
    "directions": lambda n: jaxcso.pzobo(regression(), descent(2), directions=n, smoothing=0.1),
    "tasks": lambda n: jaxcso.over_tasks(
        lambda t: jaxcso.itd(regression(target=t), descent(2)), jax.random.uniform, tasks=n
    ),
    "batches": lambda n: jaxcso.aid(regression(rows=64 * n), descent(2), steps=2, inexact=True),
}
OTHERS = {
    "chunks": lambda n: jaxcso.jackknife(NESTED, inner_samples=4, outer_samples=2 * n, chunk_size=3),
    "odd batches": lambda n: jaxcso.pzobo(regression(rows=n), descent(2), directions=2, smoothing=0.1),
    "table rows": lambda n: jaxcso.sox(NESTED, DATA, inner_samples=2, outer_samples=n, rate=0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT | OTHERS)
def test_run_gives_the_single_device_result_when_counts_do_not_divide(name):
    estimator = (SPLIT | OTHERS)[name](7)
    alone, split = (jaxcso.run(estimator, optax.sgd(0.1), X, key=KEY, steps=3, mesh=mesh) for mesh in (None, EXPLICIT))
    assert_close((split.params, split.history), (alone.params, alone.history), 1e-4)
    assert len(split.params.sharding.device_set) == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLIT)
def test_work_and_memory_on_each_device_shrink_in_a_users_own_loop(name):
    estimator = SPLIT[name](64)

    def measure():
        compiled = jax.jit(lambda key, x: estimator.estimate(key, x, estimator.init(x))[0]).lower(KEY, X).compile()
        return compiled(KEY, X), compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes

    gradient, work, memory = measure()
    with jax.set_mesh(AUTOMATIC):
        split_gradient, split_work, split_memory = measure()
    assert_close(split_gradient, gradient, 1e-4)
    assert split_work < 0.4 * work
    assert split_memory < 0.5 * memory


@pytest.mark.slow
def test_explicit_axes_in_a_users_own_loop_and_in_run():
    estimator = jaxcso.pzobo(regression(rows=8), descent(2), directions=4, smoothing=0.1)
    first_key = jax.random.fold_in(KEY, 0)
    with jax.set_mesh(EXPLICIT):
        split = estimate(estimator, X, first_key)[0]
        moved = jaxcso.run(estimator, optax.sgd(1.0), X, key=KEY, steps=1).params
    alone = np.asarray(estimate(estimator, X, first_key)[0])
    assert_close((split, moved), (alone, X - alone), 1e-4)


@pytest.mark.slow
def test_a_mesh_inside_jit_and_vmap():
    def solve_all(mesh):
        return jax.jit(jax.vmap(lambda x0: solve(3, x0=x0, mesh=mesh).params))(jnp.arange(2.0))

    assert_close(solve_all(AUTOMATIC), solve_all(None))


def test_a_mesh_inside_jit_splits_the_work_whichever_results_are_kept():
    assert "all-reduce" in jax.jit(lambda: solve(3, mesh=AUTOMATIC).last_params).lower().compile().as_text()


@pytest.mark.slow
def test_a_users_own_shard_map_is_right_or_refused():
    estimator, keys, rows = SPLIT["outer samples"](2), jax.random.split(KEY, 4), jax.P("devices")

    def on_devices(check_vma):
        def one(x, keys):
            return estimator.estimate(keys[0], x, estimator.init(x))[0][None]

        return jax.jit(
            jax.shard_map(one, mesh=AUTOMATIC, in_specs=(jax.P(), rows), out_specs=rows, check_vma=check_vma)
        )(X, keys)

    assert_close(np.asarray(on_devices(False))[3], estimate(estimator, X, keys[3])[0])
    with pytest.raises(ValueError, match="Pass check_vma=False"):
        on_devices(True)


@pytest.mark.slow
def test_two_processes_save_and_resume(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.distributed_child", str(port), str(index), str(tmp_path / "saves")],
            cwd=pathlib.Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        ends = [np.array(child.communicate(timeout=240)[0].split()[-5:], float) for child in children]
    finally:
        for child in children:
            child.kill()
            child.communicate()
    assert_close(ends, [np.append(solve(20).params, solve(20, x0=jnp.arange(4.0)).params)] * 2)
    assert sorted(path.name for path in (tmp_path / "saves").glob("step_*")) == ["step_0000000012", "step_0000000020"]
