import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcso
from jaxcso import recipes
from tests.support import KEY, assert_close, assert_mean, lower_bound

T = np.array([1, 2, 10, 40_000])


def batch_sizes(recipe):
    return recipe.estimator.mean_samples(T - 1) - 1


@pytest.mark.parametrize(("smooth_outer", "strong", "convex"), [(True, T, np.ceil(np.sqrt(T))), (False, T**2, T)])
def test_steps_batches_and_outputs_are_the_theorems(smooth_outer, strong, convex):
    options = {"steps": 40_000, "smooth_outer": smooth_outer}
    recipe = recipes.strongly_convex(lower_bound(), strong_convexity=2.0, smoothness=3.0, **options)
    assert_close((recipe.step_size(T - 1), batch_sizes(recipe)), (1 / (2 * (T + 8)), strong), 1e-6)
    assert recipe.output == "average"
    for build, output in [(recipes.convex, "average"), (recipes.weakly_convex, "random")]:
        recipe = build(lower_bound(), scale=3.0, **options)
        assert_close((recipe.step_size(0), batch_sizes(recipe)), (3 / 200, convex), 1e-6)
        assert (recipe.output, recipe.weights) == (output, None)


def test_decaying_steps_weigh_the_random_iterate():
    recipe = recipes.weakly_convex(lower_bound(), steps=10, scale=3.0, inner_samples=5)
    assert_close((recipe.step_size(T - 1), recipe.weights(T - 1)), (3 / np.sqrt(T),) * 2)
    assert (recipe.output, batch_sizes(recipe)) == ("random", 5)


def test_bspiderboost_from_the_constants():
    recipe = recipes.bspiderboost(
        lower_bound(),
        accuracy=0.5,
        outer_lipschitz=2.0,
        inner_lipschitz=3.0,
        outer_smoothness=0.5,
        inner_smoothness=0.25,
        inner_deviation=2.0,
        initial_gap=1.0,
    )
    assert recipe.estimator.settings == {
        "inner_samples": 4320,
        "refresh_samples": 17_280,
        "period": 132,
        "outer_samples": 264,
        "stratified": False,
    }
    assert (recipe.step_size(0), recipe.steps, recipe.output) == (0.1, 2560, "random")


@pytest.mark.slow
def test_the_strongly_convex_recipe_follows_its_exact_mean_path():
    recipe = recipes.strongly_convex(lower_bound(), steps=40, strong_convexity=1.0, smoothness=1.0)
    path = [0.0]
    for t in range(1, 40):  # the gradient is linear in z, so the mean iterate obeys the mean recursion
        path.append(path[-1] - ((1 + 4 / t) * path[-1] - 1) / (t + 3))
    assert_mean(
        jax.vmap(lambda key: recipe.run(0.0, key=key).params)(jax.random.split(KEY, 500)), np.mean(path), resolves=0.03
    )


@pytest.mark.slow
def test_a_recipe_projects_and_runs_to_a_budget():
    recipe = recipes.convex(lower_bound(spread=0.0), steps=4, projection=lambda z: jnp.minimum(z, 0.25))
    result = recipe.run(0.0, key=KEY, budget=16)  # batches of 1, 2, 2, 2, 3
    assert (result.steps, result.last_params) == (5, 0.25)


@pytest.mark.parametrize(
    ("objective", "x", "projection", "expected"),
    [
        (lambda x: jnp.sum(jnp.array([1.0, 1000.0]) * x**2) / 2, jnp.ones(2), None, np.hypot(1 / 2, 1000 / 1001)),
        (lambda x: jnp.abs(x).sum(), jnp.array([3.0, 0.5]), None, np.hypot(1, 0.5)),
        (lambda x: -x @ x / 4 + x[0], jnp.array([0.0, 1.0]), lambda x: jnp.maximum(x, 0), 1.0),
    ],
    ids=["ill-conditioned", "kink", "concave and constrained"],
)
def test_moreau_stationarity(objective, x, projection, expected):
    measure = jax.jit(lambda x: jaxcso.moreau_stationarity(objective, x, weak_convexity=0.5, projection=projection))
    assert_close(measure(x), expected, 2e-3)
