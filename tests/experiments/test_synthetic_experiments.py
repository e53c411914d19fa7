"""Each experiment's exact answers, and one small pass from its options to its files."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from experiments import (
    black_box,
    debiasing,
    harness,
    invariant_logistic,
    pharmacokinetic_design,
    rates,
    shallow_representation,
    sine_maml,
    spider_rate,
)


@pytest.fixture
def report(tmp_path):
    def report(module, options):
        module.main([*options.split(), "--workers", "1", "--out", str(tmp_path)])
        (path,) = tmp_path.glob("*.json")
        assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return json.loads(path.read_text())

    return report


def assert_mean(values, expected):
    assert abs(np.mean(values) - expected) < 4 * np.std(values, ddof=1) / np.sqrt(len(values))


def test_the_logistic_quadrature_agrees_with_sampling():
    generator = np.random.default_rng(0)
    x, features = generator.normal(size=10) / 2, generator.normal(size=(200_000, 10))
    losses = np.logaddexp(0, -np.sign(features.sum(axis=1)) * (features @ x))
    assert_mean(losses + invariant_logistic.RIDGE * x @ x / 2, invariant_logistic.objective(x))
    assert invariant_logistic.least_objective() == pytest.approx(0.43847, abs=1e-5)


@pytest.mark.slow
def test_saa_with_little_noise_reaches_the_least_logistic_objective(report):
    results = report(invariant_logistic, "--methods saa --variances 1e-6 --inner-samples 1 --budgets 2e4 --seeds 2")
    # The excess risk of n = 10,000 rows is below d/n.
    assert [0 < run["gap"] < 1e-3 for run in results["results"][0]["runs"]] == [True, True]


@pytest.mark.slow
def test_bsgd_stops_at_its_exact_limit_in_the_debiasing_problem(report, monkeypatch):
    mu = np.linspace(0.1, 0.3, 5)
    limit = mu / (1 + 4 / 16)
    exact = np.exp(limit @ limit / 2 - mu @ limit) - np.exp(-mu @ mu / 2)
    monkeypatch.setattr(debiasing, "sizes", lambda cell: [16])
    options = "--problems utility --methods bsgd --budget 4e5 --long-budget 4e5 --seeds 6 --tuning-seeds 1"
    (result,) = report(debiasing, options)["results"]
    assert_mean([run["gap"] for run in result["runs"]], exact)


def test_debiasing_says_where_it_leaves_mlmc_out(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(debiasing, "tuned", lambda study, cell: None)
    study = harness.Study("debiasing", debiasing.Settings, ["--methods", "bsgd", "mlmc", "--out", str(tmp_path)])
    assert list(debiasing.at_equal_draws(study, "utility", 10**6)) == ["bsgd", "mlmc"]
    assert "left out" not in capsys.readouterr().out
    assert list(debiasing.at_equal_draws(study, "cvar", 10**6)) == ["bsgd"]
    assert "MLMC is left out on cvar" in capsys.readouterr().out


@pytest.mark.slow
def test_the_laplace_proposal_has_the_density_it_states_and_the_evidence_of_the_prior():
    model, times = pharmacokinetic_design, pharmacokinetic_design.START
    keys = jax.random.split(jax.random.key(0), 400_000)
    outcome = model.sample_outcome(keys[0], times, model.sample_prior(keys[1]))
    likelihood = jax.jit(jax.vmap(lambda theta: jax.numpy.exp(model.log_likelihood(times, theta, outcome) + 15)))
    draws, densities = jax.jit(jax.vmap(lambda key: model.laplace_proposal(key, times, None, outcome)))(keys)
    np.testing.assert_allclose(model.laplace_log_density(times, draws[0], outcome), densities[0], rtol=1e-4)
    weighted = likelihood(draws) * np.exp(jax.vmap(model.log_prior)(draws) - densities)
    assert_mean(np.asarray(likelihood(jax.vmap(model.sample_prior)(keys)) / weighted.mean()), 1)


@pytest.mark.slow
def test_the_measured_jackknife_bias_is_the_exact_one():
    settings = rates.Settings(draws=10**5)
    errors = jax.jit(jax.vmap(lambda seed: rates.bias_trial(settings, seed, bias="jackknife", m=4)))(np.arange(8))
    assert_mean(np.asarray(errors["error"]), np.expm1(1 / 4) ** 2)


def test_slopes_are_fitted_to_the_mean_over_seeds():
    x = np.array([1.0, 10.0, 100.0])
    assert rates.slope(x, np.outer([1, 2, 5], x**-1.5)) == "-1.50 ± 0.00"
    assert rates.slope(x, np.array([[1.0, 0.1, -0.01]])) == "lost in noise"


@pytest.mark.parametrize("schedule", rates.SCHEDULES.values(), ids=rates.SCHEDULES)
def test_a_schedule_spends_about_its_budget(schedule):
    steps = np.arange(1, schedule.steps(10**6) + 1)
    assert np.sum(np.ceil(steps**schedule.growth) + 1) == pytest.approx(10**6, rel=0.03)


@pytest.mark.slow
def test_the_first_loss_of_the_linear_representation_is_that_of_gradient_descent_in_closed_form(report):
    results = report(shallow_representation, "--quick --methods direct --steps 10 --seeds 1 --no-tune")
    model = shallow_representation.MODELS["linear-128"]
    sets, start = jax.device_get(shallow_representation.build_data(model))
    (weights,) = shallow_representation.random_layers(jax.random.split(jax.random.key(0))[0], model)
    hidden = sets["inner"][0].astype(float) @ np.asarray(weights)
    hessian = hidden.T @ hidden / 500 + 0.1 * np.eye(128)
    solution = np.linalg.solve(hessian, hidden.T @ sets["inner"][1] / 500)
    head = solution + np.linalg.matrix_power(np.eye(128) - 1e-3 * hessian, 20) @ (start - solution)
    for name in ("outer", "test"):
        exact = np.mean((sets[name][0] @ np.asarray(weights) @ head - sets[name][1]) ** 2) / 2
        assert results["results"][0]["runs"][0][name][0] == pytest.approx(exact, rel=2e-3)
    assert results["results"][0]["runs"][0]["curvature"][0] == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "tolerance"), [("aid-cg-solved", 1e-3), ("f2sa-solved", 0.1)])
def test_a_solved_representation_has_the_hypergradient_of_the_closed_form(method, tolerance):
    # F2SA's bias is of the order of 1/penalty, a tenth.
    model = shallow_representation.Model((6, 8), 200, ridge=3.0, inner_steps=20, smoothing=0.01, rate=0.05)
    sets, layers = shallow_representation.build_data(model)[0], [jnp.eye(6, 8)]

    def objective(layers):
        (inner, inner_targets), (outer, outer_targets) = sets["inner"], sets["outer"]
        hidden = inner @ layers[0]
        head = jnp.linalg.solve(hidden.T @ hidden / 200 + 3.0 * jnp.eye(8), hidden.T @ inner_targets / 200)
        return jnp.mean((outer @ layers[0] @ head - outer_targets) ** 2) / 2

    estimator = shallow_representation.build_estimator(model, method, 1)
    (gradient,), _, _ = jax.jit(estimator.estimate)(jax.random.key(0), layers, estimator.init(layers))
    (exact,) = jax.jit(jax.grad(objective))(layers)
    assert np.linalg.norm(gradient - exact) < tolerance * np.linalg.norm(exact)


def test_the_gradient_that_scores_bspiderboost_is_that_of_its_problem():
    estimator, x = jaxcso.bsgd(spider_rate.PROBLEM, inner_samples=256, outer_samples=100), jnp.array(0.3)
    sample = jax.jit(jax.vmap(lambda key: estimator.estimate(key, x, estimator.init(x))[0]))
    assert_mean(np.asarray(sample(jax.random.split(jax.random.key(0), 30))), jax.grad(spider_rate.objective)(x))


@pytest.mark.slow
def test_bspiderboost_meets_the_accuracy_that_it_was_set(report):
    for result in report(spider_rate, "--accuracies 1 0.5 --seeds 2")["results"]:
        assert [0 < run["late"] < run["whole"] < result["cell"]["accuracy"] ** 2 for run in result["runs"]] == [
            True
        ] * 2


@pytest.mark.slow
def test_sine_maml_keeps_to_its_budget_and_scores_a_silent_network_exactly(report, monkeypatch):
    # Only the last bias of an all-zero network has a gradient, and it stays near the best constant, which is 0.
    silent = jax.tree.map(np.zeros_like, sine_maml.initial_params(jax.random.key(0)))
    monkeypatch.setattr(sine_maml, "initial_params", lambda key: jax.tree.map(jax.numpy.asarray, silent))
    monkeypatch.setattr(sine_maml, "SCORED_TASKS", 100)
    (result,) = report(sine_maml, "--methods fo-maml --inner-samples 1 --budget 4000 --seeds 3")["results"]
    run = result["runs"][0]
    assert run["samples"] == [40 * percent for percent in sine_maml.PERCENTS]
    # E[A^2]/2, to within four standard errors of the mean over tasks.
    assert run["loss"][0] == pytest.approx((5**3 - 0.1**3) / (3 * 4.9) / 2, abs=4 * 3.7 / np.sqrt(100))


@pytest.mark.parametrize("method", sine_maml.LABELS)
def test_every_sine_maml_method_spends_nearly_all_of_its_budget_and_no_more(method):
    estimator, stretch = sine_maml.build_estimator(method, 20, 10**7)
    steps = np.arange(100 * stretch)
    assert 0.99e7 < np.broadcast_to(estimator.mean_samples(steps), steps.shape).sum() <= 1e7


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (sine_maml, "--budget 100"),
        (invariant_logistic, "--budgets 1000"),
        (debiasing, "--budget 1000"),
        (pharmacokinetic_design, "--budgets 100"),
        (rates, "--inner-samples 3 5"),
        (rates, "--budgets 1e5"),
        (spider_rate, "--accuracies 0.5"),
        (shallow_representation, "--methods pzobo-control --models two-layer"),
    ],
)
def test_settings_that_cannot_run_are_refused(module, options, capsys):
    with pytest.raises(SystemExit, match="2"):
        module.main(options.split())
    assert options.split()[0] in capsys.readouterr().err


@pytest.mark.slow
def test_the_black_box_reference_is_the_least_value_that_aid_reaches(float64):
    data = black_box.draw_data(6, 0.1, 0)
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: y @ (data.gram @ y + jnp.exp(x) / 4 * y) / 2 - data.pull @ y,
        lambda x, y, _: black_box.objective(x, y, data),
        jnp.zeros_like,
    )
    estimator = jaxcso.aid(problem, jaxcso.BlackBox(lambda x, y0, _: black_box.fit(x, data)), steps=10)
    result = jaxcso.run(estimator, optax.sgd(1.0), np.zeros(6), key=jax.random.key(0), steps=300)
    assert result.history["value"][-1] == pytest.approx(black_box.least_value(6, 0.1, 0), abs=1e-9)


@pytest.mark.slow
def test_the_control_variate_reaches_that_value(report):
    results = report(black_box, "--methods pzobo-control --sizes 6 --budgets 1000 --seeds 2")
    assert [abs(run["gap"]) < 1e-5 for run in results["results"][0]["runs"]] == [True, True]
