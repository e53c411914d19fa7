"""Which option goes with which method. Each pair gives the exact answer, or is refused with a remedy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.support import CURVATURE, HYPERGRADIENT, KEY, assert_close, descent, quadratic, settled

ONES = np.ones(3, np.float32)
SERIES = {"steps": 60, "step_size": 0.2}
EXACT_PROBES = {"directions": 3, "distribution": "orthogonal", "central": True}
METHODS = {
    "aid": lambda problem, inner: jaxcso.aid(problem, inner, steps=3),
    "stocbio": lambda problem, inner: jaxcso.stocbio(problem, inner, **SERIES),
    "amigo": lambda problem, inner: jaxcso.amigo(problem, inner, **SERIES),
    "pzobo": lambda problem, inner: jaxcso.pzobo(problem, inner, **EXACT_PROBES),
    "hozog": lambda problem, inner: jaxcso.hozog(problem, inner, **EXACT_PROBES, control_variate=True),
    "itd": jaxcso.itd,
    "itd, forward": lambda problem, inner: jaxcso.itd(problem, inner, mode="forward"),
    "rtho": jaxcso.rtho,
    "f2sa": lambda problem, inner: jaxcso.f2sa(problem, inner, penalty=100, central=True),
    "direct": jaxcso.direct,
    "bome": lambda problem, inner: jaxcso.bome(problem, inner, step_size=0.1),
}
ROWS = jaxcso.epochs(np.zeros((8, 1), np.float32), 4)


@dataclasses.dataclass
class Option:
    inner: object
    refused_by: tuple = ()
    changes: dict = dataclasses.field(default_factory=dict)
    expected: np.ndarray = dataclasses.field(default_factory=lambda: HYPERGRADIENT)


UNROLLED = ("itd", "itd, forward", "rtho")
OPTIONS = {
    "proximal gradient": Option(jaxcso.ProximalGradient(100), ("f2sa",)),
    "solver": Option(jaxcso.Solver(lambda x, y0, batch: x / CURVATURE), ("f2sa",)),
    "black box": Option(jaxcso.BlackBox(lambda x, y0, batch: x / CURVATURE, workers=2), (*UNROLLED, "f2sa")),
    "prox": Option(
        jaxcso.ProximalGradient(100),
        ("f2sa", "bome"),
        {"inner_prox": lambda y: jnp.minimum(y, 0.4)},
        np.array([0, 0, 0.0625]),
    ),
    "tolerance": Option(descent(200, tolerance=1e-6), UNROLLED),
    "one long run": Option(
        jaxcso.InnerLoop(optax.sgd(0.2, momentum=0.3), 60, warm_start=True, carry_state=True, restart_every=2),
        ("bome",),
        {
            "inner_init": None,
            "sample_init": lambda key, x: jax.random.normal(key, (3,)),
            "sample_inner": ROWS,
            "sample_outer": ROWS,
        },
    ),
}
PAIRS = [(method, option) for method in METHODS for option in OPTIONS]
REFUSED = [(method, option) for method, option in PAIRS if method in OPTIONS[option].refused_by]


def build(method, option):
    return METHODS[method](quadratic(**OPTIONS[option].changes), OPTIONS[option].inner)


@pytest.mark.parametrize(("method", "option"), REFUSED)
def test_refused(method, option):
    with pytest.raises((TypeError, ValueError), match=r"Use |Pass |Leave "):
        jax.eval_shape(lambda: settled(build(method, option), ONES))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "option"), [pair for pair in PAIRS if pair not in REFUSED])
def test_right_over_tasks_on_a_mesh_and_through_a_checkpoint(method, option, tmp_path):
    estimator = jaxcso.over_tasks(lambda task: build(method, option), batch=jnp.zeros(3), carry_state=True)
    keep_gradient = optax.chain(optax.trace(decay=0.0), optax.set_to_zero())
    options = {"key": KEY, "mesh": jax.make_mesh((2,), ("devices",)), "checkpoint": tmp_path}
    estimator = dataclasses.replace(estimator, review=None)
    for steps in (1, 2):
        result = jaxcso.run(estimator, keep_gradient, ONES, steps=steps, record_every=2, **options)
    if method == "bome":  # from y = 0, where f_y = 0, its first step is eta times the step size along -g_y = x
        assert np.all(result.estimator_state.y > 0.05)
    else:
        expected = 0 * ONES if method == "direct" else OPTIONS[option].expected
        assert_close(result.optimizer_state[0].trace, expected, 2e-3)
