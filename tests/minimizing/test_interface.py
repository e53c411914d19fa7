"""What `minimize` refuses, how it stops, and how its result reads."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxcso
from tests.minimizing.plain import plain
from tests.support import descent, lower_bound, quadratic

BOWL = plain(lambda x: 1 + jnp.sum(jnp.cosh(x["w"] - np.array([1, 2]))) + (x["b"] + 3) ** 2)
START = {"w": np.zeros(2, np.float32), "b": 0.0}
NESTED = lower_bound()


def test_the_table_names_each_entry_to_the_digits_that_its_error_leaves():
    result = jaxcso.minimize(BOWL, START)
    known = dataclasses.replace(result, error={"w": np.array([0.012, np.inf]), "b": 3e-4}, value_error=0.2)
    assert str(known).splitlines()[1:] == [
        "  value      3.00 ± 0.2",
        "  x['b']     -3.0000 ± 0.0003",
        "  x['w'][0]  1.00 ± 0.012",
        "  x['w'][1]  2.0000 ± inf",
        "An infinite error marks an entry in which no curvature was found, as on a plateau.",
    ]
    assert str(result).startswith("Minimum (converged): ")
    assert str(jaxcso.Value(3.14159, 0.02, 10**6)) == "3.142 ± 0.02, from 1,000,000 draws"


@pytest.mark.parametrize("size", [2, 2000])
def test_the_plot_shows_the_path(size):
    result = jaxcso.minimize(plain(lambda x: jnp.sum(jnp.cosh(x - 1))), np.zeros(size))
    value, path = result.plot().axes
    np.testing.assert_array_equal(value.lines[0].get_ydata(), result.history["value"])
    shown = result.history["x"][:, 0] - 1 if size == 2 else result.history["gradient_norm"]
    np.testing.assert_allclose(path.lines[0].get_ydata(), shown, atol=1e-6)
    assert ("1,990 more entries" in str(result)) == (size == 2000)
    plt.close("all")


def test_a_result_can_be_pickled():
    result = jaxcso.minimize(BOWL, START)
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == str(result)
    with pytest.raises(ValueError, match="before saving"):
        copy.hessian()


@pytest.mark.parametrize(("problem", "start"), [(BOWL, START), (NESTED, 5.0)], ids=["deterministic", "sampled"])
def test_every_way_of_stopping_keeps_the_best_point(problem, start, capsys):
    def raising(error):
        def callback(row, result):
            if row["step"] == 2:
                raise error

        return callback

    stopped = jaxcso.minimize(problem, start, callback=lambda row, result: row["step"] == 2, progress=True)
    assert "draws" in capsys.readouterr().err
    assert (stopped.ended, len(stopped.history["step"])) == ("callback", 3)
    assert stopped.value < stopped.history["value"][0]
    assert all(np.isinf(leaf).all() for leaf in jax.tree.leaves(stopped.error))
    for error, kind in [(KeyboardInterrupt(), jaxcso.Interrupted), (OSError("disk full"), OSError)]:
        with pytest.raises(kind) as caught:
            jaxcso.minimize(problem, start, callback=raising(error))
        jax.tree.map(np.testing.assert_array_equal, caught.value.result.params, stopped.params)


def test_without_throw_a_failure_is_nan_with_its_cause():
    result = jaxcso.minimize(plain(lambda x: -x), 0.0, throw=False)
    assert (np.isnan(result.params), np.isnan(result.value), result.doubts) == (True, True, {"unbounded": True})
    assert np.isfinite(result.last_params)
    assert str(result).startswith("Minimum (failed, unbounded)")


IN_ORDER = jaxcso.Indexed(lambda key, step: jnp.arange(4.0)[step % 4])
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("problem", "start", "options", "words"),
    [
        (jnp.sum, ONES, {}, "problem is a .*Pass a CSOProblem"),
        (lower_bound(inner=lambda x, xi, eta: eta * x.sum()), np.zeros(1001), {}, r"1,001 entries.*jaxcso\.run"),
        (NESTED, 0.0, {"budget": 100}, "budget is 100.*Pass budget=1280"),
        (NESTED, 0.0, {"budget": -1}, "budget must be"),
        (NESTED, 0, {}, "x0 has no floating-point leaf"),
        (NESTED, np.nan, {}, "x0 .* not finite"),
        (NESTED, 0.0, {"key": 0}, "key must be one JAX key"),
        (quadratic(sample_inner=jax.random.normal), ONES, {}, r"sample_inner.*epochs.*jaxcso\.run\(jaxcso\.soba"),
        (quadratic(sample_outer=IN_ORDER), ONES, {}, r"sample_outer is an Indexed.*jaxcso\.run"),
        (jaxcso.itd(quadratic(sample_outer=IN_ORDER), descent(2)), ONES, {}, "only its first batch"),
        (jaxcso.soba(quadratic(), step_size=0.1), ONES, {}, r"soba.*stateful.*jaxcso\.run"),
        (jaxcso.over_tasks(lambda task: jaxcso.bsgd(NESTED, inner_samples=2), batch=ONES), 0.0, {}, "one CSOProblem"),
        (BOWL, START, {"tolerance": 0}, "tolerance must be above zero"),
        (BOWL, START, {"tolerance": {"w": 1}}, "tolerance is a dict, which does not fit x0"),
        (BOWL, START, {"bounds": 1}, r"bounds is 1. Pass \(low, high\)"),
        (BOWL, START, {"bounds": ({"w": [0, 2], "b": 0}, 1)}, r"no room for x\['w'\]\[1\]"),
        (plain(jnp.sum), np.ones(2), {"bounds": [(0, None), (0, None)]}, "a pair for each entry as in SciPy"),
        (plain(jnp.sum), np.ones(2), {"bounds": ((0, 5), (1, 10))}, "a pair for each entry as in SciPy"),
        (plain(sum), [1.0, 1.0], {"bounds": [[0, 5], [1, 10]]}, "a pair for each entry as in SciPy"),
        (plain(jnp.sum), np.ones(3), {"bounds": [(0, 5)] * 3}, "not a pair for each entry"),
        (BOWL, START, {"bounds": (np.nan, 1)}, r"bounds\[0\].* has a NaN"),
        (BOWL, START, {"bounds": (0, 1), "projection": lambda x: x}, "both given"),
        (BOWL, START, {"projection": lambda x: x["w"]}, "projection returned an x"),
        (BOWL, START, {"callback": lambda row: None}, r"callback\(row, result\)"),
    ],
)
def test_a_misuse_is_refused_with_its_remedy(problem, start, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxcso.minimize(problem, start, **options)


@pytest.mark.parametrize("call", [jaxcso.minimize, jaxcso.evaluate])
def test_it_cannot_be_traced(call):
    with pytest.raises(TypeError, match=r"is traced.*outside jit"):
        jax.jit(lambda x: call(NESTED, x).value)(0.0)
