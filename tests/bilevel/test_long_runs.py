"""One long inner run, cut into windows; random starts; and the ways to differentiate a run."""

import dataclasses
import math

import chex
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies

import jaxcso
from jaxcso._backend.reversing import _binomial_schedule
from jaxcso._tracing.questions import allows_mixed_mode
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _unrolling
from tests.support import KEY, assert_close, descent, estimate, quadratic, settled, temporary_bytes

DATA = np.random.default_rng(0).normal(size=(5, 4, 3))
X = {"weights": np.array([0.5, 1.0, 1.5, 2.0]), "rate": np.array(0.1), "start": np.array([0.3, -0.2, 0.1])}


def inner_loss(x, y, batch):
    return jnp.mean(x["weights"] * (jnp.tanh(batch @ y) - 0.5) ** 2) + y @ y / 10 + y @ x["start"] * x["rate"]


PROBLEM = jaxcso.BilevelProblem(
    inner_loss,
    lambda x, y, batch: jnp.sum(jnp.sin(y)) + x["rate"] * y[0],
    lambda x: x["start"],
    sample_inner=jaxcso.Indexed(lambda key, step: jnp.asarray(DATA.copy())[step % 5]),
)


def adam(x):
    return optax.adam(lambda count: x["rate"] / (1 + count), eps_root=1e-8)


def plain_run(x, steps=12, optimizer=adam, loss=inner_loss):
    def step(carry, batch):
        updates, state = optimizer(x).update(jax.grad(loss, 1)(x, carry[0], batch), carry[1])
        return (carry[0] + updates, state), None

    return jax.lax.scan(step, (x["start"], optimizer(x).init(x["start"])), DATA[np.arange(steps) % 5])[0][0]


def plain_gradient(**options):
    return jax.jit(jax.grad(lambda x: PROBLEM.outer_loss(x, plain_run(x, **options), None)))(X)


def windows(steps, **options):
    return jaxcso.InnerLoop(adam, steps, warm_start=True, carry_state=True, **options)


WINDOWED = {
    "itd": lambda inner: jaxcso.itd(PROBLEM, inner),
    "f2sa": lambda inner: jaxcso.f2sa(PROBLEM, inner, penalty=10),
    "direct": lambda inner: jaxcso.direct(PROBLEM, inner),
    "pzobo": lambda inner: jaxcso.pzobo(PROBLEM, inner),
    "hozog": lambda inner: jaxcso.hozog(PROBLEM, inner),
    "aid": lambda inner: jaxcso.aid(PROBLEM, inner, steps=1, inexact=True),
    "stocbio": lambda inner: jaxcso.stocbio(PROBLEM, inner, steps=1, step_size=0.1),
    "amigo": lambda inner: jaxcso.amigo(PROBLEM, inner, steps=1, step_size=0.1),
    "rtho": lambda inner: jaxcso.rtho(PROBLEM, inner),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if i > 1 else ()) for i, n in enumerate(WINDOWED)]
)
def test_windows_end_where_one_plain_adam_loop_does_also_after_a_restart(name, float64):
    state = settled(WINDOWED[name](windows(3, restart_every=5)), X, steps=9)[1]
    assert_close(state.y, plain_run(X), 1e-12)


@pytest.mark.parametrize("method", [jaxcso.soba, jaxcso.darts])
def test_a_single_loop_with_an_optimizer_is_that_loop_too(method, float64):
    assert_close(settled(method(PROBLEM, step_size=0.1, optimizer=adam), X, steps=12)[1].y, plain_run(X), 1e-12)


@pytest.mark.slow
def test_f2sa_carries_a_state_for_each_of_its_solves(float64):
    whole, cut = (jaxcso.f2sa(PROBLEM, windows(steps), penalty=10, central=True) for steps in (6, 2))
    assert_close(settled(cut, X, steps=3)[1].memory[:2], settled(whole, X)[1].memory[:2], 1e-12)


def test_a_carried_state_takes_an_injected_rate_from_the_present_x():
    inner = jaxcso.InnerLoop(lambda x: optax.inject_hyperparams(optax.sgd)(x[0]), 1, warm_start=True, carry_state=True)
    estimator, x = jaxcso.direct(quadratic(), inner), jnp.full(3, 0.5)
    assert_close(jax.jit(estimator.estimate)(KEY, x, estimator.init(jnp.zeros(3)))[1].y, 0.5 * x)


WHOLE = jaxcso.InnerLoop(adam, 12)
ONE_GRADIENT = {  # (estimator, outer steps)
    "reverse": (lambda: jaxcso.itd(PROBLEM, WHOLE), 1),
    "forward": (lambda: jaxcso.itd(PROBLEM, WHOLE, mode="forward"), 1),
    "1 state": (lambda: jaxcso.itd(PROBLEM, WHOLE, max_states=1), 1),
    "3 states": (lambda: jaxcso.itd(PROBLEM, WHOLE, max_states=3), 1),
    "50 states": (lambda: jaxcso.itd(PROBLEM, WHOLE, max_states=50), 1),
    "rtho": (lambda: jaxcso.rtho(PROBLEM, windows(4)), 3),
    "rtho, restarted": (lambda: jaxcso.rtho(PROBLEM, windows(6, restart_every=3)), 5),
    "rtho, cold": (lambda: jaxcso.rtho(PROBLEM, WHOLE), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_GRADIENT)
def test_every_mode_gives_the_gradient_of_the_plain_loop(name, float64):
    build, steps = ONE_GRADIENT[name]
    assert_close(settled(build(), X, steps=steps)[0], plain_gradient(), 1e-10)


@pytest.fixture
def always_mixed(monkeypatch):
    monkeypatch.setattr(_unrolling, "_MIXED_RATIO", 0)
    monkeypatch.setattr(_unrolling, "_MIXED_BYTES", 0)


@pytest.mark.parametrize("options", [{}, {"max_states": 2}, pytest.param({"checkpoint": True}, marks=pytest.mark.slow)])
def test_mixed_mode_gives_it_too(options, always_mixed, float64):
    assert_close(estimate(jaxcso.itd(PROBLEM, WHOLE, **options), X)[0], plain_gradient(), 1e-10)


@pytest.mark.slow
def test_mixed_mode_with_features_a_rate_from_the_value_and_tasks(always_mixed, monkeypatch):
    def adapt_to(target):
        problem = quadratic(
            inner_loss=lambda features, y, batch: jnp.sum(jax.nn.softplus(features * y - target)),
            inner_features=lambda x, batch: jnp.exp(x) * batch,
            sample_inner=jax.random.uniform,
        )
        return jaxcso.itd(problem, jaxcso.InnerLoop(optax.polyak_sgd(100.0, 0.01), 3))

    estimator = jaxcso.over_tasks(adapt_to, batch=jnp.array([0.5, 1.0]))
    mixed = estimate(estimator, jnp.arange(3.0))[0]
    monkeypatch.undo()
    assert_close(mixed, estimate(estimator, jnp.arange(3.0))[0])


@jax.custom_vjp
def halved_backward(value):
    return value


halved_backward.defvjp(lambda value: (halved_backward(value), None), lambda _, cotangent: (cotangent / 2,))
straight_through = jax.custom_jvp(jnp.sin)
straight_through.defjvp(lambda primals, tangents: (jnp.sin(primals[0]), tangents[0]))


terse_rule = jax.custom_jvp(jnp.sin)
terse_rule.defjvps(lambda tangent, result, value: tangent)
leaky = jax.custom_jvp(jax.nn.relu)
leaky.defjvps(lambda tangent, result, value: tangent / 2)
OWN_RULES = {
    "custom_vjp": halved_backward,
    "custom_jvp": straight_through,
    "defjvps on a function of jax's": terse_rule,
    "defjvps on relu": leaky,
    "custom_root": lambda y: jax.lax.custom_root(lambda z: z**3 - y**3 + z - y, y, lambda _, z: z, lambda _, b: b),
    "custom_linear_solve": lambda y: jax.lax.custom_linear_solve(
        lambda z: (2 + y**2) * z, y, lambda _, b: b / 2, lambda _, b: b / 3
    ),
}


@pytest.mark.parametrize("name", OWN_RULES)
def test_mixed_mode_takes_no_rule_of_the_users(name):
    assert not allows_mixed_mode(Traced(OWN_RULES[name], jnp.ones(3)))


def test_mixed_mode_takes_the_stock_layers_and_no_primitive_that_it_does_not_know():
    def layers(y):
        y = jax.nn.softmax(jax.nn.gelu(jax.checkpoint(jax.nn.relu)(y)) * jax.random.bernoulli(KEY, 0.5, y.shape))
        return optax.safe_softmax_cross_entropy(jax.nn.softplus(jax.nn.standardize(y)), y)

    unknown = jax.extend.core.Primitive("unknown")
    unknown.def_abstract_eval(lambda value: value)
    assert [allows_mixed_mode(Traced(function, jnp.ones(3))) for function in (layers, unknown.bind)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("rule", OWN_RULES.values(), ids=OWN_RULES)
def test_a_model_with_its_own_derivative_rule_keeps_its_gradient(rule, always_mixed, float64):
    def loss(x, y, batch):
        return inner_loss(x, y + rule(y[::-1]), batch)

    gradient = estimate(jaxcso.itd(dataclasses.replace(PROBLEM, inner_loss=loss), WHOLE), X)[0]
    assert_close(gradient, plain_gradient(loss=loss), 1e-10)


def test_mixed_mode_is_the_default_where_activations_dwarf_y(monkeypatch):
    problem = quadratic(inner_loss=lambda x, y, batch: jax.nn.softplus(jnp.outer(jnp.arange(50_000.0), y) - x).sum())
    mixed = temporary_bytes(jaxcso.itd(problem, descent(100)), jnp.ones(3))
    monkeypatch.setattr(_unrolling, "_MIXED_BYTES", math.inf)
    assert mixed < temporary_bytes(jaxcso.itd(problem, descent(100)), jnp.ones(3)) / 20


@hypothesis.settings(max_examples=200)
@hypothesis.given(strategies.integers(2, 300), strategies.integers(1, 12))
def test_the_schedule_stays_within_its_slots_and_takes_the_fewest_steps(count, slots):
    loads, bounds, legs = _binomial_schedule(count, slots)
    stored = {0: 0}
    for turn, load in enumerate(loads):
        position = stored[load]
        for slot, begin, end in legs[bounds[turn] : bounds[turn + 1]]:
            assert (begin, slot < slots) == (position, True)
            stored[slot], position = begin, end
        assert position == count - max(turn, 1)
    sweeps = next(r for r in range(count) if math.comb(slots + r, r) >= count)
    last_leg = legs[bounds[1] - 1]  # the forward sweep walks it, and the first turn walks it again
    taken = np.sum(legs[:, 2] - legs[:, 1]) - (last_leg[2] - last_leg[1])
    assert taken == sweeps * count - math.comb(slots + sweeps, slots + 1)  # Griewank and Walther's bound


def test_first_order_maml():
    problem = jaxcso.BilevelProblem(lambda x, y, _: y**2 / 2, lambda x, y, _: y**2 / 2, lambda x: x)
    assert_close(estimate(jaxcso.itd(problem, descent(3, 0.1), first_order=True), 1.0)[0], 0.729)
    with pytest.raises(ValueError, match="x acts only through the inner gradient"):
        jaxcso.itd(quadratic(), descent(), first_order=True).init(jnp.ones(3))


RANDOM_START = jaxcso.BilevelProblem(
    lambda x, y, _: (y - x) ** 2 / 2, lambda x, y, _: y, None, sample_init=lambda key, x: x * jax.random.normal(key)
)


def test_a_random_start_is_shared_by_a_steps_solves_and_differentiated():
    start = jaxcso.solve_inner(RANDOM_START, descent(1, 0.0), 1.0, KEY)
    for method in (jaxcso.itd, lambda *parts: jaxcso.pzobo(*parts, distribution="sphere")):
        gradient, state, _ = estimate(method(RANDOM_START, descent(1, 0.25)), 1.0)
        assert_close((gradient, state.y), (0.75 * start + 0.25,) * 2, 1e-4)


def history_of_y(estimator, steps):
    result = jaxcso.run(estimator, optax.sgd(0.0), 1.0, key=KEY, steps=steps, evaluate=lambda x, state: {"y": state.y})
    return np.asarray(result.history["y"])


def test_each_cold_solve_and_each_restart_draws_a_new_start():
    cold = history_of_y(jaxcso.direct(RANDOM_START, descent(1, 0.0)), 4)
    warm = history_of_y(jaxcso.direct(RANDOM_START, descent(1, 0.0, warm_start=True, restart_every=3)), 4)
    assert len(set(cold)) == 4
    assert_close(warm, cold[[0, 0, 0, 3]])


def test_tasks_take_turns_to_restart():
    problem = jaxcso.BilevelProblem(lambda x, y, _: -x * y, lambda x, y, _: y, lambda x: 0.0)
    inner = descent(1, 1.0, warm_start=True, restart_every=4)
    estimator = jaxcso.over_tasks(lambda task: jaxcso.direct(problem, inner), batch=jnp.zeros(2), carry_state=True)
    assert history_of_y(estimator, 7).T.tolist() == [[1, 2, 3, 4, 1, 2, 3], [1, 2, 1, 2, 3, 4, 1]]


@pytest.mark.slow
def test_everything_that_is_carried_survives_a_checkpoint_and_a_mesh(tmp_path):
    x, sampler = jax.tree.map(np.float32, X), jaxcso.epochs(DATA.reshape(20, 3), 4)
    problem = dataclasses.replace(
        PROBLEM,
        inner_init=None,
        sample_init=lambda key, x: jax.random.normal(key, (3,)),
        sample_inner=sampler,
        sample_outer=sampler,
    )
    estimator, mesh = jaxcso.rtho(problem, windows(2, restart_every=5)), jax.make_mesh((4,), ("devices",))

    def run(steps, **options):
        return jaxcso.run(estimator, optax.sgd(0.01), x, key=KEY, steps=steps, **options)

    run(3, checkpoint=tmp_path)
    chex.assert_trees_all_equal(run(8, checkpoint=tmp_path), run(8, progress=True))
    assert_close(run(8, mesh=mesh).params, run(8).params)
    jaxcso.extend.check_estimator(estimator, x)


def large(steps=1000, **options):
    problem = jaxcso.BilevelProblem(lambda x, y, _: jnp.cosh(y - x).sum(), lambda x, y, _: y @ y, jnp.zeros_like)
    return jaxcso.itd(problem, jaxcso.InnerLoop(optax.adamw(0.1), steps), **options)


@pytest.mark.slow
def test_memory_follows_max_states_and_not_the_steps():
    x = jax.ShapeDtypeStruct((10**8,), jnp.float32)
    few, more, longer = (jaxcso.memory_needed(large(n, max_states=k), x) for n, k in [(1000, 4), (1000, 6), (9000, 4)])
    assert (more - few) / 1.2e9 == pytest.approx(2, abs=0.01)
    assert longer == pytest.approx(few, rel=1e-3)
    assert few < 24e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "advice"),
    [({}, "Pass max_states=k"), ({"max_states": 4}, "Lower max_states"), ({"mode": "forward"}, "reverse mode")],
)
def test_the_memory_check_agrees_with_the_compiler_and_its_advice_applies(options, advice):
    estimator, x = large(10, **options), jnp.ones(1000)
    needed = jaxcso.memory_needed(estimator, x)
    with jaxcso.assume_device_memory(0.85 * needed), pytest.raises(ValueError, match=advice):
        estimator.init(x)
    with jaxcso.assume_device_memory(1.05 * needed):
        assert estimator.init(x).y.shape == x.shape


MISTAKES = {
    "carry_state was given.*warm_start=True": lambda: descent(carry_state=True),
    "restart_every was given.*warm_start=True": lambda: descent(restart_every=2),
    "Pass inner_init=None": lambda: quadratic(sample_init=lambda key, x: x),
    "inner_init must be a function": lambda: quadratic(inner_init=None),
    "three ways to save memory": lambda: jaxcso.itd(PROBLEM, WHOLE, mode="forward", max_states=2),
    "bome moves y itself": lambda: estimate(jaxcso.bome(PROBLEM, windows(1), step_size=0.1), X),
    "rtho cannot differentiate a loop": lambda: jaxcso.rtho(quadratic(), windows(1, tolerance=0.1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
