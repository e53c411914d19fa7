"""Each mistake raises before anything is compiled, naming the argument, what was received and the remedy."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, descent, lower_bound, quadratic

CSO, BILEVEL, INNER, ONES, SGD = lower_bound(), quadratic(), descent(), np.ones(3), optax.sgd(0.1)
BSGD = jaxcso.bsgd(CSO, inner_samples=2)
COUNTS = {"inner_samples": 2, "outer_samples": 2}
CALLS = [
    functools.partial(jaxcso.bsgd, CSO, **COUNTS, chunk_size=2),
    functools.partial(jaxcso.bspiderboost, CSO, **COUNTS, refresh_samples=2, period=2),
    functools.partial(jaxcso.saa, CSO, KEY, **COUNTS),
    functools.partial(jaxcso.jackknife, CSO, **COUNTS),
    functools.partial(jaxcso.mlmc, CSO, **COUNTS, levels=2, decay=1.5),
    functools.partial(jaxcso.sox, CSO, ONES, **COUNTS, rate=0.5),
    functools.partial(jaxcso.msvr, CSO, ONES, **COUNTS, rate=0.5),
    functools.partial(jaxcso.InnerLoop, SGD, steps=2),
    functools.partial(jaxcso.pzobo, BILEVEL, INNER, directions=2, smoothing=0.1, distribution="unit"),
    functools.partial(jaxcso.hozog, BILEVEL, INNER, directions=2, smoothing=0.1),
    functools.partial(jaxcso.itd, BILEVEL, INNER, truncate=2),
    functools.partial(jaxcso.aid, BILEVEL, INNER, solver="fixed_point", steps=2, step_size=0.1, hessian="exact"),
    functools.partial(jaxcso.stocbio, BILEVEL, INNER, steps=2, step_size=0.1),
    functools.partial(jaxcso.amigo, BILEVEL, INNER, steps=2, step_size=0.1),
    functools.partial(jaxcso.darts, BILEVEL, step_size=0.1),
    functools.partial(jaxcso.soba, BILEVEL, step_size=0.1, hessian="exact"),
    functools.partial(jaxcso.saba, BILEVEL, ONES, ONES, step_size=0.1),
    functools.partial(jaxcso.f2sa, BILEVEL, INNER, penalty=10.0),
    functools.partial(jaxcso.over_tasks, lambda task: BSGD, jax.random.normal, tasks=2),
    functools.partial(jaxcso.run, BSGD, SGD, 0.0, key=KEY, steps=2, record_every=2, output="last"),
]
BAD_VALUES = {int: [0, -3, 2.5, True, "2"], float: [0.0, -0.5, np.nan, np.inf, "2"], str: ["other"]}


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.func.__name__)
def test_every_count_rate_and_choice_is_checked(call):
    assert call.keywords.keys() <= inspect.signature(call.func).parameters.keys()
    for name, good in call.keywords.items():
        for bad in BAD_VALUES.get(type(good), []):
            with pytest.raises((TypeError, ValueError), match=f"^{name} .*{bad}.*Pass"):
                call(**{name: bad})


def test_whole_floats_and_numpy_integers_are_counts():
    assert jaxcso.bsgd(CSO, inner_samples=1e3, outer_samples=np.int64(2)).settings == {
        "inner_samples": 1000,
        "outer_samples": 2,
        "stratified": False,
    }


def run(estimator, x0=0.0, optimizer=SGD, **options):
    return jaxcso.run(estimator, optimizer, x0, **{"key": KEY, "steps": 2} | options)


def run_bsgd(**changes):
    return run(jaxcso.bsgd(lower_bound(**changes), inner_samples=2))


def run_pzobo(**changes):
    return run(jaxcso.pzobo(quadratic(**changes), INNER), ONES)


def custom(estimate):
    return jaxcso.Estimator(lambda x: 0, estimate)


MISTAKES = {
    r"outer must return a scalar, but returned shape \(1,\). Reduce": lambda: run_bsgd(outer=lambda z, xi, u: u[None]),
    r"outer must return a scalar.*set has_aux=True": lambda: run_bsgd(outer=lambda z, xi, u: (u, {})),
    r"With has_aux=True, outer must return \(scalar, dict\)": lambda: run_bsgd(has_aux=True),
    r"outer must return a real float, but returned bool": lambda: run_bsgd(outer=lambda z, xi, u: u > 0),
    r"inner_loss must return a scalar, but returned shape \(3,\)": lambda: run_pzobo(inner_loss=lambda x, y, b: y),
    r"outer_loss must return a scalar, but returned None": lambda: run_pzobo(outer_loss=lambda x, y, b: None),
    r"sample_inner is called as sample_inner\(key, xi\), but got .*\(key\)": lambda: lower_bound(
        sample_inner=lambda key: 0
    ),
    r"sample_outer is called as sample_outer\(key\), but got .*\(key, n\)": lambda: quadratic(
        sample_outer=lambda key, n: 0
    ),
    r"inner_init must be a function, but got an array": lambda: quadratic(inner_init=ONES),
    r"The result of inner_init has no floating-point leaf": lambda: run_pzobo(inner_init=lambda x: 0),
    r"pool is 'max'": lambda: lower_bound(pool="max"),
    r"problem is a BilevelProblem. Pass a CSOProblem": lambda: jaxcso.bsgd(BILEVEL, inner_samples=2),
    r"problem is a CSOProblem. Pass a BilevelProblem": lambda: jaxcso.pzobo(CSO, INNER),
    r"inner is a GradientTransformation.*InnerLoop": lambda: jaxcso.pzobo(BILEVEL, SGD),
    r"inner_loss is None.*BlackBox": lambda: jaxcso.pzobo(quadratic(inner_loss=None), INNER),
    r"step_size is None with solver='fixed_point'": lambda: jaxcso.aid(BILEVEL, INNER, solver="fixed_point", steps=2),
    r"step_size is 0.1 with solver='cg'": lambda: jaxcso.aid(BILEVEL, INNER, steps=2, step_size=0.1),
    r"inner_samples must be even.*got 3. Pass 4": lambda: jaxcso.jackknife(CSO, inner_samples=3),
    r"levels is 40.*memory.*Lower levels to 27": lambda: jaxcso.mlmc(CSO, levels=40, **COUNTS),
    r"max_inner_samples is None": lambda: jaxcso.bsgd(CSO, inner_samples=lambda count: count + 1),
    r"gave 0 at count 0.*count \+ 1": lambda: jaxcso.bsgd(CSO, inner_samples=lambda count: count, max_inner_samples=9),
    r"inner_samples fixes array shapes": lambda: jax.jit(lambda m: jaxcso.bsgd(CSO, inner_samples=m))(2),
    r"outer_samples is 4, but outer_points has 3 rows": lambda: jaxcso.sox(
        CSO, ONES, inner_samples=1, outer_samples=4, rate=1
    ),
    r"outer_points must be arrays that share": lambda: jaxcso.sox(CSO, (ONES, np.ones(4)), rate=1, **COUNTS),
    r"pool='logmeanexp'.*Use sox": lambda: jaxcso.msvr(lower_bound(pool="logmeanexp"), ONES, rate=0.5, **COUNTS),
    r"rate is 1, and MSVR": lambda: jaxcso.msvr(CSO, ONES, rate=1, **COUNTS),
    r"got sample_task\. Pass either": lambda: jaxcso.over_tasks(lambda task: BSGD, jax.random.normal),
    r"estimator is a CSOProblem. Pass an Estimator": lambda: run(CSO),
    r"optimizer is a function. Pass an optax optimizer": lambda: run(BSGD, optimizer=optax.adam),
    r"line search.*saa": lambda: run(BSGD, optimizer=optax.lbfgs()),
    r"x0 has no floating-point leaf to optimise; got int\. Write 1.0": lambda: run(BSGD, 0),
    r"x0 has complex leaves": lambda: run(BSGD, np.ones(2, complex)),
    r"key must be one JAX key, but got 0": lambda: run(BSGD, key=0),
    r"exactly one": lambda: run(BSGD, budget=100),
    r"budget is 2, and the first step alone makes 3": lambda: run(BSGD, steps=None, budget=2),
    r"budget counts draws, and direct.* makes none": lambda: run(jaxcso.direct(BILEVEL, INNER), steps=None, budget=9),
    r"checkpoint_every is 5, but checkpoint is None": lambda: run(BSGD, checkpoint_every=5),
    r'weights were given with output="last"': lambda: run(BSGD, weights=lambda count: 1),
    r"named 'value'. Rename": lambda: run(BSGD, evaluate=lambda x, state: {"value": x}),
    r"progress and checkpoint.*inside jit": lambda: jax.jit(lambda: run(BSGD, progress=True))(),
    r"estimate returned a state that is laid out wrongly": lambda: run(
        custom(lambda key, x, state: (x, 0.5, jaxcso.Info(x, 1)))
    ),
    r"a gradient that is laid out wrongly: it is \[2\]": lambda: run(
        custom(lambda key, x, state: (jnp.ones(2), state, jaxcso.Info(x, 1)))
    ),
    r"Pass both or neither": lambda: jaxcso.Estimator(BSGD.init, BSGD.estimate, draw=BSGD.draw),
    r"The history would take .*Raise record_every": lambda: run(
        BSGD, steps=10**9, record_every=1, evaluate=lambda x, state: jnp.zeros(10**6)
    ),
    r"A chunk of 1,000,000,000 would take .*Lower chunk_size": lambda: run(
        jaxcso.bsgd(
            lower_bound(inner=lambda z, xi, eta: jnp.full(10**5, eta).sum()), inner_samples=10**9, chunk_size=10**9
        )
    ),
    r"Unrolling would take .*checkpoint=True": lambda: run(
        jaxcso.itd(quadratic(inner_loss=lambda x, y, batch: jnp.cosh(y - x).sum()), descent(10**9)), np.ones(10**5)
    ),
    r"SABA's tables would take": lambda: run(
        jaxcso.saba(quadratic(inner_loss=lambda x, y, batch: x @ y), np.ones(10**6), ONES, step_size=0.1),
        np.ones(10**6),
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
