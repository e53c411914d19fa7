"""Running statistics and weights on the steps, against the same training written in plain JAX."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, descent, estimate, import_with_nnx, quadratic, settled

STEPS = 4
X = np.array([0.3, -0.2, 0.5], np.float32)
BATCHES = np.random.default_rng(0).normal(1, 2, (STEPS + 1, 8, 3)).astype(np.float32)
slow = pytest.mark.slow


def plain_model():
    """Its state has a counter, a flag and a key beside its floats."""

    def apply(params, state, rows, training):
        hidden = jnp.tanh(rows @ params["hidden"])
        if not training:
            return (hidden - state["mean"] * state["begun"]) @ params["head"] / state["count"], state
        key, own = jax.random.split(state["key"])
        new = {"mean": 0.7 * state["mean"] + 0.3 * hidden.mean(0), "count": state["count"] + 70_001}
        kept = jax.random.bernoulli(own, 0.8, hidden.shape)
        outputs = (hidden - hidden.mean(0) + 0.1 * state["mean"]) * kept @ params["head"]
        return outputs, new | {"count": new["count"] % 70_000, "begun": jnp.array(True), "key": key}

    params = {"hidden": jnp.eye(3) + 0.2, "head": jnp.ones(3)}
    return apply, params, {"mean": jnp.zeros(3), "count": jnp.int32(0), "begun": jnp.array(False), "key": KEY}


def linen_model():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, rows, training):
            return nn.Dense(1)(nn.tanh(nn.BatchNorm(not training, momentum=0.7)(nn.Dense(4)(rows))))[:, 0]

    variables = Network().init(KEY, BATCHES[0], True)

    def apply(params, state, rows, training):
        return Network().apply({"params": params, **state}, rows, training, mutable=["batch_stats"])

    return apply, variables["params"], {"batch_stats": variables["batch_stats"]}


def nnx_network():
    nnx = import_with_nnx("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.7, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    return nnx, nnx.Sequential(*layers, nnx.tanh, nnx.Linear(4, 1, rngs=rngs))


def nnx_model():
    nnx, network = nnx_network()
    graph, params, state = nnx.split(network, nnx.Param, ...)

    def apply(params, state, rows, training):
        model = nnx.merge(graph, params, state, copy=True)
        model.train() if training else model.eval()
        return model(rows)[:, 0], nnx.split(model, nnx.Param, ...)[2]

    return apply, params, state


def equinox_model():
    def build():
        norm = eqx.nn.BatchNorm(4, "batch", momentum=0.7, mode="batch")
        return eqx.nn.Sequential([eqx.nn.Linear(3, 4, key=KEY), norm, eqx.nn.Linear(4, "scalar", key=KEY)])

    network, state = eqx.nn.make_with_state(build)()
    params, rest = eqx.partition(network, eqx.is_inexact_array)

    def apply(params, state, rows, training):
        model = eqx.nn.inference_mode(eqx.combine(params, rest), not training)
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(rows, state)

    return apply, params, state


class Job:
    """x shifts the training inputs, so it moves the statistics as well as the weights."""

    def __init__(self, model, optimizer=None):
        self.apply, self.params, self.state = model()
        self.optimizer = optimizer or optax.sgd(0.05, momentum=0.5)
        self.inner = jaxcso.InnerLoop(self.optimizer, STEPS)
        self.problem = jaxcso.BilevelProblem(
            self.inner_loss,
            self.outer_loss,
            lambda x: self.params,
            inner_state=lambda x: self.state,
            sample_inner=jaxcso.Indexed(lambda key, step: jnp.asarray(BATCHES)[step % STEPS]),
        )

    def inner_loss(self, x, params, rows, state):
        outputs, state = self.apply(params, state, rows + x, True)
        return jnp.mean((outputs - rows[:, 0]) ** 2), state

    def outer_loss(self, x, params, batch, state):
        return jnp.mean((self.apply(params, state, BATCHES[-1], False)[0] - BATCHES[-1, :, 0]) ** 2) + x @ x

    def train(self, x):
        def step(carry, rows):
            params, state, moments = carry
            gradient, state = jax.grad(self.inner_loss, 1, has_aux=True)(x, params, rows, state)
            updates, moments = self.optimizer.update(gradient, moments, params)
            params = optax.apply_updates(params, updates)
            return (params, state, moments), self.outer_loss(x, params, None, state)

        (*solution, _), losses = jax.lax.scan(
            step, (self.params, self.state, self.optimizer.init(self.params)), BATCHES[:-1]
        )
        return tuple(solution), losses

    def exact(self, weights=(0, 0, 0, 1)):
        return jax.jit(jax.value_and_grad(lambda x: jnp.array(weights, float) @ self.train(x)[1]))(X)


def comparable(tree):
    return [jax.random.key_data(a) if "key" in str(a.dtype) else a for a in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    "model", [plain_model, *(pytest.param(m, marks=slow) for m in (linen_model, nnx_model, equinox_model))]
)
def test_training_and_its_gradient_are_those_of_plain_jax(model):
    job = Job(model)
    gradient, state, info = estimate(jaxcso.itd(job.problem, job.inner), X)
    assert_close((info.value, gradient), job.exact())
    trained = jax.jit(job.train)(X)[0]
    for solution in (state.y, jaxcso.solve_inner(job.problem, job.inner, X, KEY)):
        assert jax.tree.structure(solution) == jax.tree.structure(trained)
        assert [leaf.dtype for leaf in comparable(solution)] == [leaf.dtype for leaf in comparable(trained)]
        assert_close(comparable(solution), comparable(trained))


PROBES = {"directions": 3, "distribution": "orthogonal", "central": True, "smoothing": 0.01}
FOLLOWERS = {
    "forward": lambda *job: jaxcso.itd(*job, mode="forward"),
    "max_states": lambda *job: jaxcso.itd(*job, max_states=2),
    "checkpoint": lambda *job: jaxcso.itd(*job, checkpoint=True),
    "pzobo": lambda *job: jaxcso.pzobo(*job, **PROBES),
    "hozog": lambda *job: jaxcso.hozog(*job, **PROBES),
    "a solver": lambda problem, inner: jaxcso.itd(
        problem, jaxcso.Solver(lambda x, y0, batch: jaxcso.solve_inner(problem, inner, x, KEY))
    ),
}


@slow
@pytest.mark.parametrize("name", FOLLOWERS)
def test_every_method_that_follows_the_solver_follows_the_state(name):
    job = Job(plain_model)
    gradient, _, info = estimate(FOLLOWERS[name](job.problem, job.inner), X)
    assert_close((info.value, gradient), job.exact(), 2e-4)


@slow
def test_mixed_mode_and_an_optimizer_with_labels(monkeypatch):
    monkeypatch.setattr("jaxcso.bilevel._unrolling.Unrolling._mixed_mode_pays", lambda *_: True)
    job = Job(plain_model, optax.partition({0: optax.adam(0.05), 1: optax.sgd(0.1)}, {"hidden": 0, "head": 1}))
    gradient, _, info = estimate(jaxcso.itd(job.problem, job.inner, step_weights=[1, 2, 3, 4]), X)
    assert_close((info.value, gradient), job.exact((1, 2, 3, 4)), 1e-4)


@slow
def test_a_warm_start_carries_the_state_and_rtho_its_derivative():
    job = Job(plain_model)
    windows = jaxcso.InnerLoop(job.optimizer, 2, warm_start=True, carry_state=True)
    gradient, state, info = settled(jaxcso.rtho(job.problem, windows), X, steps=2)
    assert_close((info.value, gradient), job.exact())
    assert state.y[1]["count"] == STEPS
    assert_close(settled(jaxcso.direct(job.problem, windows), X, steps=2)[2].value, info.value)


@slow
def test_a_run_with_a_state_resumes_from_its_checkpoint(tmp_path):
    job = Job(plain_model)
    estimator, sgd = jaxcso.itd(job.problem, dataclasses.replace(job.inner, warm_start=True)), optax.sgd(0.01)
    jaxcso.run(estimator, sgd, X, key=KEY, steps=2, checkpoint=tmp_path)
    resumed, whole = (jaxcso.run(estimator, sgd, X, key=KEY, steps=4, checkpoint=folder) for folder in (tmp_path, None))
    assert_close(resumed.params, whole.params)
    assert resumed.estimator_state.y[1]["count"] == 4 * STEPS


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(pytest.param(o, marks=slow) for o in ({"mode": "forward"}, {"max_states": 2}, {"checkpoint": True})),
    ],
)
def test_step_weights_sum_the_outer_loss_along_the_run(options):
    job, weights = Job(plain_model), [0.5, 0, 2, 1]
    gradient, _, info = estimate(jaxcso.itd(job.problem, job.inner, step_weights=weights, **options), X)
    assert_close((info.value, gradient), job.exact(weights))


def test_traced_step_weights_give_the_closed_form_of_maml():
    def loss(x, y, batch):
        return y**2 / 2

    def gradient(weights, **options):
        problem = jaxcso.BilevelProblem(loss, loss, lambda x: x)
        return estimate(jaxcso.itd(problem, descent(3, 0.1), step_weights=weights, **options), 1.0)[0]

    assert_close(jax.vmap(gradient)(jnp.eye(3)), 0.81 ** np.arange(1, 4))
    assert_close(gradient([1, 2, 3], first_order=True), 0.9 + 2 * 0.9**2 + 3 * 0.9**3)


def test_the_steps_before_a_truncation_keep_their_direct_term():
    problem = jaxcso.BilevelProblem(lambda x, y, _: (y - x) ** 2 / 2, lambda x, y, _: x * y, lambda x: 0.0)
    gradient, _, info = estimate(jaxcso.itd(problem, descent(2, 0.5), step_weights=[1, 1], truncate=1), 2.0)
    assert_close((info.value, gradient), (2 * (1 + 1.5), 1 + 1.5 + 2 * 0.5))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], r"shape \(2,\), and inner makes 3 steps. Pass 3"),
        ([0, 0, 0], "not all zero"),
        ([1, np.nan, 1], "finite"),
    ],
)
def test_bad_step_weights(weights, message):
    with pytest.raises(ValueError, match=f"step_weights.*{message}"):
        jaxcso.itd(quadratic(), descent(3), step_weights=weights)


@pytest.mark.parametrize(
    "call",
    [
        jaxcso.aid,
        lambda problem: jaxcso.aid(problem, descent(), steps=3, inexact=True),
        lambda problem: jaxcso.stocbio(problem, descent(), steps=3, step_size=0.1),
        lambda problem: jaxcso.soba(problem, step_size=0.1),
        lambda problem: jaxcso.darts(problem, step_size=0.1),
        lambda problem: jaxcso.f2sa(problem, descent(), penalty=10),
        lambda problem: jaxcso.argmin(problem, descent(), X, KEY),
        lambda problem: jaxcso.solve_inner(problem, jaxcso.Newton(), X, KEY),
        lambda problem: jaxcso.pzobo(problem, descent(tolerance=0.1)),
        lambda problem: jaxcso.minimize(problem, X),
    ],
)
def test_what_cannot_follow_a_state_refuses_it(call):
    with pytest.raises(ValueError, match=r"has an inner_state.*itd"):
        call(Job(plain_model).problem)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            lambda loss, state: (loss, state | {"new": loss}),
            r"\['new'\] is \[\] there and absent.*inner_state's result",
        ),
        (lambda loss, state: (loss, {"mean": jnp.zeros(2)}), r"\['mean'\] is \[2\] there and \[3\]"),
        (lambda loss, state: loss, r"With an inner_state, return \(loss, state\)"),
    ],
)
def test_a_state_that_changes_its_structure_is_named(result, message):
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch, state: result(y @ y, state),
        lambda x, y, batch, state: y @ y,
        lambda x: x,
        inner_state=lambda x: {"mean": x},
    )
    with pytest.raises((TypeError, ValueError), match=message):
        jaxcso.itd(problem, descent(2)).init(X)


@pytest.mark.parametrize("library", ["linen", "equinox", "nnx"])
def test_statistics_in_y_are_refused(library):
    if library == "nnx":
        nnx, network = nnx_network()
        y = nnx.state(network)
    else:
        y = linen_model()[1:] if library == "linen" else equinox_model()[1:]
    problem = jaxcso.BilevelProblem(lambda x, y, _: x @ x, lambda x, y, _: x @ x, lambda x: y)
    with pytest.raises(ValueError, match=r"running statistics.*inner_state"):
        jaxcso.itd(problem, descent(2)).init(X)
