"""Random combinations of options, kinds of key and derivative rules give what a plain loop over single draws gives."""

import contextlib

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import KEY, assert_close, estimate


def two_results(a, b):
    """The second ignores b, so the lanes of a vmap over b share it."""
    return a * b, a**2


reverse_rule = jax.custom_vjp(two_results)
reverse_rule.defvjp(
    lambda a, b: (two_results(a, b), (a, b)),
    lambda saved, slopes: (slopes[0] * saved[1] + 2 * slopes[1] * saved[0], slopes[0] * saved[0]),
)
forward_rule = jax.custom_jvp(two_results)
forward_rule.defjvp(lambda primals, tangents: jax.jvp(two_results, primals, tangents))


def by_diffrax(a, b):
    """One Euler step from zero."""
    term, zero = diffrax.ODETerm(lambda time, y, arguments: two_results(*arguments)), jnp.zeros_like(a)
    ends = diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 1.0, (zero, zero), args=(a, b), max_steps=1).ys
    return ends[0][0], ends[1][0]


RULES = {
    "no rule": two_results,
    "custom_vjp": reverse_rule,
    "custom_jvp": forward_rule,
    "custom_vjp in a loop": lambda a, b: jax.lax.scan(lambda *_: (reverse_rule(a, b), None), (a, a), length=2)[0],
    "diffrax": by_diffrax,
}
KEYS = {
    "threefry": lambda: KEY,
    "raw": lambda: jax.random.PRNGKey(1),
    "rbg": lambda: jax.random.key(2, impl="rbg"),
    "unsafe_rbg": lambda: jax.random.key(3, impl="unsafe_rbg"),
}
CHOICES = {
    "method": ["bsgd", "scheduled", "jackknife", "saa"],
    "inner_rule": list(RULES),
    "outer_rule": list(RULES)[:4],
    "key": list(KEYS),
    "partitionable": [True, False],
    "chunk_size": [None, 1, 2],
    "pool": ["mean", "logmeanexp"],
    "stratified": [False, True],
    "mesh": [False, False, True],
}
POINTS, DRAWS, X = 3, 4, 0.7


def combinations(count):
    """Each choice comes up equally often, with partners drawn at random."""
    random = np.random.default_rng(0)
    columns = {name: random.permutation(np.arange(count) % len(values)) for name, values in CHOICES.items()}
    return [{name: CHOICES[name][column[row]] for name, column in columns.items()} for row in range(count)]


def nested(inner_rule, outer_rule, pool, note=lambda xi, eta: None):
    def inner(x, xi, eta):
        note(xi, eta)
        return inner_rule(x, eta)

    def outer(x, xi, mean):
        product, square = outer_rule(x, xi)
        return jnp.sin(mean[0] + product) + square * mean[1]

    return jaxcso.CSOProblem(jax.random.normal, lambda key, xi: xi + jax.random.normal(key), inner, outer, pool=pool)


def gradient_of(problem, key, method, stratified, chunk_size=None):
    sizes = {"inner_samples": DRAWS, "outer_samples": POINTS, "chunk_size": chunk_size}
    if method == "saa":
        return jax.jit(jax.grad(jaxcso.saa(problem, key, **sizes)))(X)
    sizes |= {"inner_samples": lambda count: DRAWS, "max_inner_samples": 8} if method == "scheduled" else {}
    build = jaxcso.jackknife if method == "jackknife" else jaxcso.bsgd
    return estimate(build(problem, stratified=stratified, **sizes), X, key)[0]


def by_plain_loop(draws, pool, is_jackknife):
    problem = nested(two_results, two_results, pool)

    def loss(x, xi, etas):
        values = jnp.array([problem.inner(x, xi, eta) for eta in etas])
        return problem.outer(x, xi, values.mean(0) if pool == "mean" else jnp.log(jnp.exp(values).mean(0)))

    def extrapolated(x, xi, etas):
        return 2 * loss(x, xi, etas) - (loss(x, xi, etas[: DRAWS // 2]) + loss(x, xi, etas[DRAWS // 2 :])) / 2

    slope = jax.jit(jax.grad(extrapolated if is_jackknife else loss))
    assert [len(etas) for etas in draws.values()] == [DRAWS] * POINTS
    return np.mean([slope(X, xi, list(etas)) for xi, etas in draws.items()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    list(combinations(24)),
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_the_gradient_is_that_of_a_plain_loop(case, float64):
    draws = {}

    def keep(xi, eta):  # a derivative may evaluate a draw again
        draws.setdefault(float(xi), {})[float(eta)] = None

    def note(xi, eta):
        jax.debug.callback(keep, xi, eta, ordered=True)

    shared = KEYS[case["key"]](), case["method"], case["stratified"]
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("devices",))
    with jax.threefry_partitionable(case["partitionable"]):
        gradient_of(nested(two_results, two_results, case["pool"], note), *shared)
        jax.effects_barrier()
        with jax.set_mesh(mesh) if case["mesh"] else contextlib.nullcontext():
            problem = nested(RULES[case["inner_rule"]], RULES[case["outer_rule"]], case["pool"])
            found = np.asarray(gradient_of(problem, *shared, case["chunk_size"]))
    assert_close(found, by_plain_loop(draws, case["pool"], case["method"] == "jackknife"), 1e-9)


ESTIMATORS = {
    "bsgd": lambda rule: jaxcso.bsgd(nested(rule, rule, "mean"), inner_samples=2, outer_samples=3),
    "sox": lambda rule: jaxcso.sox(
        nested(rule, rule, "mean"), jnp.arange(3.0), inner_samples=2, outer_samples=2, rate=0.5
    ),
    "mlmc": lambda rule: jaxcso.mlmc(nested(rule, rule, "mean"), inner_samples=2, levels=1, outer_samples=2),
    "maml": lambda rule: jaxcso.bsgd(
        jaxcso.problems.maml(
            lambda w, point: sum(rule(w, point)) ** 2,
            jax.random.normal,
            lambda key, task: task + jax.random.normal(key),
            step_size=0.01,
            query_samples=2,
        ),
        inner_samples=3,
        outer_samples=2,
    ),
}


@pytest.mark.parametrize(
    "name", ["bsgd", *(pytest.param(name, marks=pytest.mark.slow) for name in list(ESTIMATORS)[1:])]
)
def test_a_shared_result_of_a_reverse_rule_counts_once(name):
    assert_close(*(estimate(ESTIMATORS[name](rule), X)[0] for rule in (reverse_rule, two_results)))


@pytest.mark.slow
def test_diagnose_counts_it_once_too():
    options = {"key": KEY, "inner_samples": 4, "outer_samples": 64}
    reports = [jaxcso.diagnose(nested(rule, rule, "mean"), X, **options) for rule in (reverse_rule, two_results)]
    assert str(reports[0]) == str(reports[1])


def test_run_and_a_loop_agree_on_an_rbg_key():
    key, estimator = KEYS["rbg"](), jaxcso.bsgd(nested(two_results, two_results, "mean"), inner_samples=2)
    moved = jaxcso.run(estimator, optax.sgd(1.0), X, key=key, steps=1).params
    assert_close(X - moved, estimate(estimator, X, jax.random.fold_in(key, 0))[0])
