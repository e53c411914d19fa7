"""The recommendation of inner and linear steps, against closed forms."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxcso
from tests.bilevel.regressions import REGRESSIONS
from tests.support import CURVATURE, HYPERGRADIENT, KEY, descent, estimate, lower_bound, quadratic

ONES = np.ones(3, np.float32)


def distance(gradient, exact=HYPERGRADIENT):
    return np.linalg.norm(gradient - exact) / np.linalg.norm(exact)


def exact_error(inner_steps, linear_steps):
    """Steps of 0.2 give y. CG's v is the Galerkin solution of Hv = y on a Krylov space, and is the hypergradient."""
    y = (1 - (1 - 0.2 * CURVATURE) ** inner_steps) / CURVATURE
    basis = np.stack([CURVATURE**power * y for power in range(min(linear_steps, 3))], axis=1)
    return distance(basis @ np.linalg.solve(basis.T * CURVATURE @ basis, basis.T @ y))


def diagnose_with(inner, problem=None, **options):
    problem = problem or quadratic()
    return jaxcso.diagnose(problem, ONES, [jaxcso.aid(problem, inner, steps=1)], key=KEY, repeats=10, **options)


@pytest.fixture(scope="module")
def report():
    estimators = [jaxcso.direct(quadratic(), descent(rate=0.1)), jaxcso.aid(quadratic(), descent(5), steps=1)]
    return jaxcso.diagnose(quadratic(), ONES, estimators, key=KEY, repeats=10)


@pytest.mark.slow
def test_both_curves_are_the_closed_forms(report):
    inner, linear = report.steps.inner, report.steps.linear
    assert list(inner)[:8] == [1, 2, 3, 4, 6, 8, 12, 16]
    np.testing.assert_allclose(list(inner.values()), [exact_error(steps, 3) for steps in inner], atol=2e-6)
    np.testing.assert_allclose(list(linear.values()), [exact_error(1000, steps) for steps in linear], atol=2e-6)


@pytest.mark.parametrize("error", [0.7, 0.35, 0.15, 0.11, 1e-3])
def test_the_recommendation_is_the_cheapest_pair_within_the_error(report, error):
    pairs = [(inner, linear) for inner in report.steps.inner for linear in report.steps.linear]
    fewest = min(sum(pair) for pair in pairs if exact_error(*pair) <= error)
    chosen = report.recommend(error=error)
    counts = chosen.inner_steps, chosen.linear_steps
    assert (sum(counts), chosen.error <= error, chosen.warnings) == (fewest, True, ())
    delivered = distance(estimate(chosen.estimator, ONES)[0])
    np.testing.assert_allclose([chosen.error, delivered], exact_error(*counts), atol=2e-6)


def test_the_curves_are_printed_and_plotted(report):
    row = ["2", f"{exact_error(2, 3):.1e}", f"{exact_error(1000, 2):.1e}"]
    assert row in [line.split() for line in str(report).splitlines()]
    figure = report.plot()
    figure.draw_without_rendering()
    assert list(figure.axes[-1].lines[0].get_ydata()) == list(report.steps.inner.values())
    plt.close(figure)


@pytest.mark.slow
def test_a_lasso_needs_no_estimators(float64):
    case = REGRESSIONS["lasso"]
    chosen = jaxcso.diagnose(case.problem, np.array(case.x), key=KEY).recommend(error=1e-5)
    delivered = distance(estimate(chosen.estimator, np.array(case.x))[0], case.hypergradient())
    assert 1e-8 < delivered <= 1e-5
    assert chosen.error == pytest.approx(delivered, abs=1e-8)


@pytest.mark.slow
def test_a_solver_without_steps_is_called_only_on_first_use():
    calls = []
    report = diagnose_with(
        jaxcso.BlackBox(lambda x, y0, batch: calls.append(x) or x / CURVATURE), reference=HYPERGRADIENT
    )
    before = len(calls)
    assert "cut short" not in str(report)
    assert len(calls) == before
    chosen = report.recommend(error=1e-4)
    assert (chosen.inner_steps, chosen.linear_steps, report.steps.inner, len(calls)) == (None, 3, {}, before + 1)


@pytest.mark.slow
def test_printing_and_plotting_solve_nothing():
    calls = []
    report = diagnose_with(jaxcso.BlackBox(lambda x, y0, batch: calls.append(x) or x / CURVATURE))
    before = len(calls)
    assert "cut short" in repr(report)
    plt.close(report.plot())
    assert len(calls) == before


def test_an_error_below_rounding_is_out_of_reach(report):
    with pytest.raises(ValueError, match=r"error=1e-12 is out of reach.*float64"):
        report.recommend(error=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "message"), [(1e-4, r"leave 6.\de-01.*still moving after 4096 steps"), (1.0, "not finite. Lower")]
)
def test_a_solver_that_is_too_slow_or_diverges_is_blamed(rate, message):
    with pytest.raises(ValueError, match=message):
        diagnose_with(descent(rate=rate), reference=HYPERGRADIENT).recommend(error=1e-3)


@pytest.mark.slow
def test_a_warm_start_and_a_tolerance_are_left_out_and_a_warm_up_is_waited_for():
    inner = jaxcso.InnerLoop(optax.sgd(lambda t: 0.2 * (t >= 2)), 5, warm_start=True, tolerance=0.5)
    chosen = diagnose_with(inner, reference=HYPERGRADIENT).recommend(error=0.01)
    assert not chosen.estimator.stateful
    assert distance(estimate(chosen.estimator, ONES)[0]) == pytest.approx(exact_error(24 - 2, 3), abs=2e-6)


@pytest.mark.slow
def test_a_reference_that_fails_is_named():
    problem = quadratic(inner_loss=lambda x, y, batch: y @ y / 2 - x @ y + 2 * jnp.abs(y[0]))
    report = jaxcso.diagnose(problem, ONES, key=KEY)
    assert any("There is no reference. inner_loss has a kink" in warning for warning in report.warnings)
    with pytest.raises(ValueError, match="reference gradient is zero or not finite"):
        report.recommend(error=0.1)


def test_mistakes(report):
    flat = jaxcso.diagnose(quadratic(), ONES, key=KEY, reference=0 * ONES)
    sampled = lower_bound()
    nested = jaxcso.diagnose(sampled, 1.0, key=KEY, inner_samples=2, outer_samples=64)
    assert "cut short" not in str(flat)
    assert nested.steps is None
    for call, message in [
        (lambda: report.recommend(), "Pass budget for a CSO problem, or error="),
        (lambda: report.recommend(1e-3), "For a bilevel problem, pass error="),
        (lambda: report.recommend(error=0), "error must be"),
        (lambda: flat.recommend(error=0.1), "zero or not finite"),
        (lambda: nested.recommend(error=0.1), "For a CSOProblem, pass budget"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
