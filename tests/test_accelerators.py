"""The programs that a GPU or a TPU would get. They are lowered for those, and run here."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso._backend import loops
from jaxcso._core import hardware
from tests.methods import METHODS
from tests.support import KEY, assert_close, descent, lower_bound, quadratic


@pytest.fixture
def choose(monkeypatch):
    return lambda platform: monkeypatch.setattr(hardware, "platform", lambda: platform)


def loops_around(jaxpr, name, around=()):
    """For each equation of this primitive, the loops and branches that hold it, outermost first."""
    for equation in jaxpr.eqns:
        kind = equation.primitive.name
        if kind == name:
            yield around
        inside = (*around, (kind, equation.params.get("length"))) if kind in ("scan", "while", "cond") else around
        for body in jax.extend.core.jaxprs_in_params(equation.params):
            yield from loops_around(body, name, inside)


def lowered(function, *arguments):
    """One module for each platform: a shared one would branch on the platform."""
    exports = (jax.export.export(jax.jit(function), platforms=[platform]) for platform in ("cuda", "tpu"))
    return "".join(export(*arguments).mlir_module() for export in exports)


@pytest.mark.parametrize("evaluate", [None, lambda x, state: x])
def test_the_steps_are_in_a_scan(choose, evaluate):
    choose("gpu")
    estimator = jaxcso.bsgd(lower_bound(inner=lambda z, xi, eta: jnp.tan(eta * z)), inner_samples=2)

    def train(x0):
        result = jaxcso.run(estimator, optax.sgd(0.1), x0, key=KEY, steps=100_000, evaluate=evaluate)
        return result.params, result.history  # a history that is not returned may be left out of the program

    innermost = [around[-1] for around in loops_around(jax.make_jaxpr(train)(1.0).jaxpr, "tan")]
    assert innermost == [("scan", loops.SCAN_LENGTH), ("while", None)]  # the second is for what fills no scan
    assert ("stablehlo.case" in lowered(train, 1.0)) == (evaluate is not None)
    assert f'"known_trip_count":{{"n":"{loops.SCAN_LENGTH}"}}' in jax.jit(train).lower(1.0).compile().as_text()


@pytest.mark.parametrize("name", ["plain", "stratified", "saba"])
def test_no_cpu_workaround_reaches_an_accelerator(choose, name):
    def program():
        case = METHODS["saba"].case("vector")
        estimator, x = {
            "plain": lambda: (jaxcso.bsgd(lower_bound(), inner_samples=256), jnp.ones(())),
            "stratified": lambda: (jaxcso.bsgd(lower_bound(), inner_samples=4, stratified=True), jnp.ones(())),
            "saba": lambda: (METHODS["saba"].build(case), case.x),
        }[name]()
        chain = jaxcso.as_transform(estimator, KEY)
        return lowered(lambda x, state: chain.update(None, state, x), x, jax.eval_shape(chain.init, x))

    choose("cpu")
    assert "optimization_barrier" in program()
    choose("gpu")
    barriers = program().count("stablehlo.optimization_barrier")
    assert barriers == (4 if name == "saba" else 0)  # for each table and platform


def test_a_short_linear_solve_is_a_scan(choose):
    choose("gpu")
    estimator, x = jaxcso.aid(quadratic(), descent(), steps=5, inexact=True), jnp.ones(3)
    assert not list(loops_around(jax.make_jaxpr(estimator.estimate)(KEY, x, estimator.init(x)).jaxpr, "while"))
    assert_close(jax.jit(estimator.estimate)(KEY, x, estimator.init(x))[0], np.array([1, 0.25, 0.0625]))


@pytest.mark.slow
@pytest.mark.parametrize("evaluate", [None, lambda x, state: x])
@pytest.mark.parametrize("record_every", [1, 37])
def test_the_result_is_that_of_a_cpu(choose, evaluate, record_every):
    estimator = jaxcso.mlmc(lower_bound(), inner_samples=2, levels=1, outer_samples=1, randomized=True)
    options = {"key": KEY, "evaluate": evaluate, "record_every": record_every, "output": "average"}
    results = []
    for platform in ("cpu", "gpu"):
        choose(platform)
        first = jaxcso.run(estimator, optax.sgd(0.01), 0.0, steps=113, **options)
        result = jaxcso.run(estimator, optax.sgd(0.01), 0.0, steps=534, resume=first, **options)
        results.append((result.params, result.history))
    assert_close(*results, 1e-4)


@pytest.mark.slow
def test_diagnose_asks_for_full_precision():
    asked = set()
    problem = lower_bound(inner=lambda z, xi, eta: asked.add(jax.default_matmul_precision.value) or eta * z)
    estimators = [jaxcso.bsgd(problem, inner_samples=2)]
    jaxcso.diagnose(problem, 1.0, estimators, key=KEY, repeats=32, inner_samples=4, outer_samples=64)
    assert asked == {"highest"}
