"""No call that compiles itself compiles in the large arrays that a problem closes over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._tracing.program import Program
from tests.support import KEY, assert_close, descent, quadratic

FROZEN = np.random.default_rng(0).normal(size=(3, 2**14)).astype(np.float32) / 128


@pytest.fixture
def sizes(monkeypatch):
    """Of the text of each program that is run. An array that is compiled in takes two letters a byte."""
    found, call = [], Program.__call__

    def measured(self, argument):
        found.append(len(self.jitted.lower(self.data, argument).as_text()))
        return call(self, argument)

    monkeypatch.setattr(Program, "__call__", measured)
    return found


def test_arrays_are_lifted_out_of_jitted_functions_at_any_depth(sizes):
    first, second = jnp.asarray(FROZEN), jnp.asarray(FROZEN[::-1])
    f, g = jax.jit(lambda v: jnp.tanh(v @ first) @ first.T), jax.jit(lambda v: jax.nn.relu(v @ second) @ first.T)
    with_rule = jax.custom_jvp(f)
    with_rule.defjvps(lambda tangent, *_: tangent)

    def function(v):
        v = jax.lax.scan(lambda now, row: (jax.checkpoint(f)(now) * v + row, None), v, jnp.arange(3.0))[0]
        v = jax.lax.while_loop(
            lambda now: f(now[1]).sum() * v[0] < 1e9 * now[0], lambda now: (now[0] - 1, g(now[1]) + v), (2, v)
        )[1]
        return jax.lax.cond(v[0] > 0, f, g, v) + jax.jit(lambda v: g(v) + v @ second[:, :3])(v) + with_rule(v)

    program = Program(function, jnp.ones(3), None)
    assert_close(program(jnp.ones(3)), function(jnp.ones(3)))
    assert sizes[0] < FROZEN.nbytes / 2


@pytest.mark.parametrize("wrap", [lambda loss: loss, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_estimates_solves_and_scores_take_frozen_weights_as_arguments(sizes, wrap):
    loss = wrap(lambda w, row: jnp.sum(((w - row) @ FROZEN) ** 2))
    problem, inner = jaxcso.problems.example_weights(loss, jnp.zeros(3), np.eye(3), np.ones((1, 3))), descent(2)
    estimator, ones = jaxcso.itd(problem, inner), jnp.ones(3)
    scores = problem.unrolled_scores(inner, KEY)
    assert_close(estimator.estimate(KEY, ones, estimator.init(ones))[0], scores[0])
    problem.influence_scores(jaxcso.solve_inner(problem, inner, ones, KEY), inexact=True)
    problem.check_scores(scores, inner, KEY, subsets=3)
    assert len(sizes) == 7 and max(sizes) < FROZEN.nbytes


def test_estimate_traces_once_and_can_still_be_debugged():
    seen = []
    estimator = jaxcso.itd(quadratic(outer_loss=lambda x, y, _: seen.append(x) or y @ y), descent(2))
    state = estimator.init(jnp.ones(3))
    first = estimator.estimate(KEY, jnp.ones(3), state)[0]
    seen.clear()
    assert_close(estimator.estimate(jax.random.key(1), 2 * jnp.ones(3), state)[0], 2 * first)
    assert not seen
    chain = jaxcso.direct(
        quadratic(inner_loss=lambda x, y, _: seen.append(x) or y @ y), jaxcso.InnerLoop(optax.sgd(0.1), 1)
    )
    state = chain.init(jnp.ones(3))
    with jax.disable_jit():
        chain.estimate(KEY, 3 * jnp.ones(3), state)
    assert seen[-1].tolist() == [3, 3, 3]
