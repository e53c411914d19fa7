"""Parameters that arrive sharded, on four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxcso
from jaxcso._tracing.program import Program
from tests.support import KEY, assert_close

WIDTH, CPUS = 256, jax.devices("cpu")
MESHES = {
    "automatic": jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=CPUS),
    "explicit": jax.make_mesh((4,), ("model",), devices=CPUS),
}
# Two leaves share a shape and differ in their sharding, and one is whole.
SPECS = {"up": jax.P(None, "model"), "down": jax.P("model", None), "bias": jax.P()}
RANDOM = np.random.default_rng(0)
X0 = {name: RANDOM.standard_normal((WIDTH,) * max(1, len(spec)), np.float32) / 16 for name, spec in SPECS.items()}
ADAM = optax.adam(1e-3, eps=1e-3)


def sharded(mesh):
    return {name: jax.device_put(X0[name], NamedSharding(mesh, spec)) for name, spec in SPECS.items()}


def loss(weights, points):
    rows = jnp.sin(points + jnp.arange(WIDTH))
    return jnp.mean((jnp.tanh(rows @ weights["up"]) @ weights["down"] + weights["bias"] - rows) ** 2)


def sample(key):
    return jax.random.normal(key, (4, 1))


def pulled(x, y, rows):
    return loss(y, rows) + optax.tree.norm(optax.tree.sub(y, x), squared=True) / 2


BILEVEL = jaxcso.BilevelProblem(
    pulled, lambda x, y, rows: loss(y, rows), optax.tree.zeros_like, sample_inner=sample, sample_outer=sample
)
WARM = jaxcso.InnerLoop(optax.sgd(0.5, 0.1), 2, warm_start=True, carry_state=True)
NESTED = jaxcso.CSOProblem(
    sample, lambda key, xi: xi + sample(key), lambda x, xi, eta: loss(x, eta), lambda x, xi, u: u**2
)
METHODS = {
    "aid": lambda: jaxcso.aid(BILEVEL, WARM, steps=2, warm_start=True, inexact=True),
    "soba": lambda: jaxcso.soba(BILEVEL, step_size=0.3),
    "itd": lambda: jaxcso.itd(BILEVEL, jaxcso.InnerLoop(optax.sgd(0.5), 2)),
    "pzobo": lambda: jaxcso.pzobo(BILEVEL, WARM, smoothing=0.1, distribution="unit"),
    "bspiderboost": lambda: jaxcso.bspiderboost(NESTED, inner_samples=2, refresh_samples=4, outer_samples=4, period=2),
}
CASES = [("aid", "automatic"), ("aid", "explicit"), ("itd", "automatic"), ("pzobo", "explicit")]
CASES += [("bspiderboost", "automatic"), ("bspiderboost", "explicit")]


def assert_sharded(tree, copies):
    """Every matrix is split as the parameter of its name is, and the tree has so many copies of the parameters."""
    matrices = [(path[-1].key, leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size == WIDTH**2]
    shards = {"up": (WIDTH, WIDTH // 4), "down": (WIDTH // 4, WIDTH)}
    assert [leaf.sharding.shard_shape(leaf.shape) for _, leaf in matrices] == [shards[name] for name, _ in matrices]
    assert len(matrices) >= 2 * copies


def bytes_on_a_device(compiled):
    use = compiled.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("method", "axes"), CASES)
def test_run_keeps_everything_sharded_in_a_quarter_of_the_memory(method, axes, monkeypatch):
    used, consuming = [], Program.consuming

    def measured(program, argument):
        used.append(bytes_on_a_device(program.jitted_to_consume.lower(program.data, *argument).compile()))
        return consuming(program, argument)

    monkeypatch.setattr(Program, "consuming", measured)
    # As on an accelerator. Without its fused sums, an old XLA on a CPU keeps a few more shards alive.
    monkeypatch.setattr("jaxcso._tracing.program.compiler_options", dict)
    estimator = METHODS[method]()
    with jaxcso.rewrites(method != "pzobo"):  # they shrink its large draws, and a mesh gets none
        alone, split = (
            jaxcso.run(estimator, ADAM, x0, key=KEY, steps=3, output="average") for x0 in (X0, sharded(MESHES[axes]))
        )
    assert_close(split, alone, 1e-3)
    assert_sharded(split, copies=7)
    assert used[-1] < 0.3 * used[0]


@pytest.mark.slow
def test_a_checked_gradient_is_the_same_when_sharded():
    rows = sample(KEY)
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: pulled(x, y, rows), lambda x, y, _: loss(y, rows), optax.tree.zeros_like
    )
    alone, split = (
        jaxcso.run(jaxcso.aid(problem), optax.sgd(1.0), x0, key=KEY, steps=1)
        for x0 in (X0, sharded(MESHES["explicit"]))
    )
    assert_close(split.params, alone.params, 1e-3)
    assert_sharded(split, copies=3)


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "ambient"), [("automatic", False), ("explicit", False), ("explicit", True)])
def test_a_users_own_scan_keeps_everything_sharded(axes, ambient):
    chain = optax.chain(jaxcso.as_transform(METHODS["aid"](), KEY), ADAM)

    def step(carry, _):
        updates, state = chain.update(None, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def train(x0):
        start = (x0, chain.init(x0))
        compiled = jax.jit(lambda carry: jax.lax.scan(step, carry, length=3)[0]).lower(start).compile()
        return compiled(start), bytes_on_a_device(compiled)

    alone, whole = train(X0)
    with jax.set_mesh(MESHES[axes] if ambient else None):
        split, share = train(sharded(MESHES[axes]))
    assert_close(split, alone, 1e-3)
    assert_sharded(split, copies=6)
    assert share < 0.3 * whole


@pytest.mark.slow
@pytest.mark.parametrize(("axes", "given"), [("automatic", False), ("explicit", False), ("explicit", True)])
def test_a_save_opens_sharded_and_on_one_device(axes, given, tmp_path):
    estimator, x0 = METHODS["soba"](), sharded(MESHES[axes])
    options = {"key": KEY, "output": "average", "evaluate": lambda x, state: loss(state.y, jnp.ones((4, 1)))}
    split = {"mesh": MESHES[axes] if given else None, "checkpoint": tmp_path, **options}
    jaxcso.run(estimator, ADAM, x0, steps=2, **split)
    resumed = jaxcso.run(estimator, ADAM, x0, steps=4, **split)
    assert_sharded(resumed, copies=8)
    assert_sharded(jaxcso.run(estimator, ADAM, x0, steps=5, resume=resumed, **split), copies=8)
    alone, unbroken = (jaxcso.run(estimator, ADAM, X0, steps=6, checkpoint=at, **options) for at in (tmp_path, None))
    assert_close(alone, unbroken, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("axes", MESHES)
def test_a_result_resumes_with_the_sharding_of_x0(axes):
    pair = jax.make_mesh((2,), ("model",), MESHES[axes].axis_types, devices=CPUS[:2])
    estimator, adam = METHODS["aid"](), optax.inject_hyperparams(optax.adam)(1e-3, eps=1e-3)

    def train(x0, steps, resume=None):
        return jaxcso.run(estimator, adam, x0, key=KEY, steps=steps, output="average", resume=resume)

    on_two = train(sharded(pair), 2, train(X0, 1))
    assert on_two.params["up"].sharding.shard_shape((WIDTH, WIDTH)) == (WIDTH, WIDTH // 2)
    assert_sharded(train(sharded(MESHES[axes]), 2, on_two), copies=8)  # with no step left to make
    on_four = train(sharded(MESHES[axes]), 3, on_two)
    assert_sharded(on_four, copies=8)
    alone = train(X0, 4, on_four)
    assert len(alone.params["up"].devices()) == 1
    assert_close(alone, train(X0, 4), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["automatic", "explicit", "constrained"])
def test_y_may_be_sharded_while_x_is_one_number(how):
    mesh = MESHES.get(how, MESHES["automatic"])
    y0 = sharded(mesh)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, y0)

    def solve(start, mesh):
        problem = jaxcso.BilevelProblem(
            lambda x, y, rows: loss(y, rows) + jnp.exp(x) * optax.tree.norm(y, squared=True) / 2,
            BILEVEL.outer_loss,
            start,
            sample_inner=sample,
            sample_outer=sample,
        )
        return jaxcso.run(
            jaxcso.aid(problem, WARM, steps=2, warm_start=True, inexact=True), ADAM, 0.0, key=KEY, steps=2, mesh=mesh
        )

    split = solve(lambda x: jax.lax.with_sharding_constraint(X0, shardings) if how == "constrained" else y0, mesh)
    assert_sharded(split, copies=3)
    assert_close(split, solve(lambda x: X0, None), 1e-3)


@pytest.mark.slow
def test_samples_are_split_over_the_axes_that_the_parameters_leave_free():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=CPUS)
    counts = set()
    problem = jaxcso.CSOProblem(
        sample,
        NESTED.sample_inner,
        NESTED.inner,
        lambda x, xi, u: counts.add(jaxcso._backend.mesh._taken_axes.get()) or u**2,
    )
    estimator = jaxcso.bsgd(problem, inner_samples=2, outer_samples=6)
    split = jaxcso.run(estimator, ADAM, sharded(mesh), key=KEY, steps=2)
    assert {"data", "model"} in counts
    assert split.params["up"].sharding.shard_shape((WIDTH, WIDTH)) == (WIDTH, WIDTH // 2)
    assert_close(split, jaxcso.run(estimator, ADAM, X0, key=KEY, steps=2), 1e-3)


@pytest.mark.parametrize("axes", MESHES)
def test_run_inside_jit(axes):
    problem = jaxcso.CSOProblem(
        jax.random.normal, lambda key, xi: jax.random.normal(key), lambda x, xi, eta: x["up"].sum(), lambda x, xi, u: u
    )
    estimator = jaxcso.bsgd(problem, inner_samples=1)
    result = jax.jit(lambda x0: jaxcso.run(estimator, optax.sgd(1.0), x0, key=KEY, steps=2))(sharded(MESHES[axes]))
    assert_sharded(result, copies=2)
    assert_close(result.params["up"], X0["up"] - 2)


def test_a_closed_over_array_on_explicit_axes_is_explained():
    x0 = sharded(MESHES["explicit"])
    problem = jaxcso.CSOProblem(
        sample, NESTED.sample_inner, lambda x, xi, eta: loss(x, eta) + x0["up"].sum(), NESTED.outer
    )
    with pytest.raises(ValueError, match=r"AxisType\.Auto"):
        jaxcso.run(jaxcso.bsgd(problem, inner_samples=2), ADAM, x0, key=KEY, steps=1)
