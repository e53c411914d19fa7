"""Every method, on one problem of each class, with the exact mean of its estimate.

x and y are vectors inside the problems, and scalars, vectors or nested trees outside. Each problem is written in
natural units, in which its exact answers are given, and the library sees it in the units of its case.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from tests.support import KEY, descent


def nest(v):
    return {"a": v[0], "b": [v[1:3].reshape(2, 1), (v[3:], None)]}


SHAPES = {  # (size of x, size of y, vector -> tree)
    "scalar": (1, 1, lambda v: v[0]),
    "vector": (4, 3, lambda v: v),
    "nested": (4, 3, nest),
    "with an integer": (4, 3, lambda v: nest(v) | {"fixed": np.int32(2)}),
}


def is_float(leaf):
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def vector(tree):
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree) if is_float(leaf)])


@dataclasses.dataclass(frozen=True)
class Scales:
    """The units of a problem, and the condition number of its inner Hessian."""

    x: tuple = (1.0, 1.0)  # of the first and the last entry
    y: float = 1.0  # or of a nested problem's inner value
    inner_loss: float = 1.0
    outer_loss: float = 1.0
    condition: float = 2.0


MILD = Scales()
ROUGH = Scales(x=(1e-3, 1e3), y=300.0, inner_loss=1e3, outer_loss=1e-4, condition=100.0)
# For a method whose published formula adds one entry of x to another, x to y, or one loss to the other.
ROUGH_BUT_ALIKE = Scales(x=(300.0, 300.0), y=300.0, inner_loss=1e-4, outer_loss=1e-4, condition=100.0)


class Case:
    def __init__(self, shape, scales, at):
        self.scales, self.pack, self.at = scales, SHAPES[shape][2], at
        self.units = np.geomspace(*scales.x, len(at))
        self.x = self.pack(jnp.asarray(at * self.units))

    def natural(self, x):
        return vector(x) / self.units

    def natural_gradient(self, entries):
        return np.asarray(entries, float) * self.units / self.scales.outer_loss


class Nested(Case):
    """Exponential utility, g = -x'(mu + xi + eta) and f = exp(u), with a direct term |x|^2/4."""

    outer_variance, inner_variance = 0.2, 2.0

    def __init__(self, shape, scales=MILD):
        size = SHAPES[shape][0]
        super().__init__(shape, scales, np.linspace(0.7, 1.0, size) / np.sqrt(size))
        self.mu = np.linspace(0.3, 0.6, size)

        def in_units(f):
            return lambda x, xi, u: scales.outer_loss * f(self.natural(x), u["loss"] / scales.y)

        self.problem = jaxcso.CSOProblem(
            sample_outer=lambda key: self.outer_variance**0.5 * jax.random.normal(key, (size,)),
            sample_inner=lambda key, xi: self.inner_variance**0.5 * jax.random.normal(key, (size,)),
            inner=lambda x, xi, eta: {"loss": -scales.y * self.natural(x) @ (self.mu + xi + eta)},
            outer=in_units(lambda x, u: jnp.exp(u) + x @ x / 4),
        )
        # A tracker's table is noisy at any rate, so its mean is exact only for a quadratic f.
        self.points = np.linspace(-1, 1, 3 * size).reshape(3, size) + 0.3
        self.finite = dataclasses.replace(self.problem, outer=in_units(lambda x, u: u**2 / 2 + x.sum()))

    def surrogate(self, m):
        variance = self.outer_variance + self.inner_variance / m
        value = np.exp(-self.mu @ self.at + variance * self.at @ self.at / 2)
        return value * (variance * self.at - self.mu) + self.at / 2

    def finite_sum(self):
        means = self.mu + self.points
        return means.T @ (means @ self.at) / 3 + 1


class Bilevel(Case):
    """g = y'Hy/2 - y'Bx with B not square, and f = |y - t|^2/2 + x'Dy + |x|^2/4.

    Batches add noise of mean zero. The two levels' batches differ in structure and mean, so a swap cannot pass.
    """

    def __init__(self, shape, noisy=False, scales=MILD):
        p, q, _ = SHAPES[shape]
        super().__init__(shape, scales, np.linspace(0.5, 1, p))
        random, least = np.random.default_rng(0), 3 / scales.condition if q > 1 else 1.5
        rotation = np.linalg.qr(random.normal(size=(q, q)))[0]
        self.H = rotation @ np.diag(np.geomspace(least, 3, q)) @ rotation.T
        # Pulls shrink with the curvature, so that the flat direction does not drown the rest of the answer.
        shrink = rotation @ np.diag(np.minimum(1, np.geomspace(least, 3, q) / 1.5)) @ rotation.T
        self.B = shrink @ (1 + random.normal(size=(q, p)))
        self.D, self.t = 0.3 * random.normal(size=(p, q)), -np.ones(q)

        def inner_loss(pull, y, batch):
            y = vector(y) / scales.y
            noise = 0 if batch is None else (jnp.mean(batch["tilt"]) - 2) * (y @ shrink.sum(axis=0))
            return scales.inner_loss * (y @ self.H @ y / 2 - y @ pull + noise)

        def outer_loss(x, y, batch):
            x, y = self.natural(x), vector(y) / scales.y
            noise = 0 if batch is None else (jnp.mean(batch[0]) + 3) * y.sum()
            return scales.outer_loss * (jnp.sum((y - self.t) ** 2) / 2 + x @ self.D @ y + x @ x / 4 + noise)

        noise = functools.partial(jax.random.uniform, minval=-0.2, maxval=0.2)
        self.problem = jaxcso.BilevelProblem(
            inner_loss,
            outer_loss,
            lambda x: self.pack(jnp.zeros(q)),
            sample_inner=(lambda key: {"tilt": noise(key) + 2}) if noisy else None,
            sample_outer=(lambda key: (noise(key) - 3,)) if noisy else None,
            inner_features=lambda x, batch: self.B @ self.natural(x),
        )
        self.response = np.linalg.solve(self.H, self.B)
        self.solved_at(self.response @ self.at)

        # The numbers that the methods need, for these units and this conditioning.
        self.patience = max(1, round(1.35 / least))
        self.rate, self.steps = 0.4 * scales.y**2 / scales.inner_loss, 45 * self.patience
        self.weight = least / 15  # of f beside g, in a penalty method
        momentum = (1 - np.sqrt(0.4 * least).item()) ** 2 if self.patience > 1 else None
        self.inner = jaxcso.InnerLoop(optax.sgd(self.rate, momentum), round(45 * self.patience**0.45))
        self.warm = descent(3, self.rate, warm_start=True)

    def solved_at(self, y):
        self.y, self.f_x, self.f_y = y, *self.outer_gradients(y)
        self.exact = self.f_x + self.response.T @ self.f_y

    def outer_gradients(self, y):
        return self.D @ y + self.at / 2, y - self.t + self.D.T @ self.at

    def penalised(self, high, low):
        def partial_x(s):
            y = np.linalg.solve(self.H + s * np.eye(len(self.y)), self.B @ self.at + s * (self.t - self.D.T @ self.at))
            return -self.B.T @ y + s * (self.D @ y + self.at / 2)

        return (partial_x(high) - partial_x(low)) / (high - low)

    def barrier(self, steps, step_size=0.1, eta=0.5):
        """BOME's published iteration at a fixed x, with the inner problem solved."""
        y = np.zeros_like(self.y)
        for _ in range(steps):
            (f_x, f_y), q_x, q_y = self.outer_gradients(y), self.B.T @ (self.y - y), self.H @ (y - self.y)
            multiplier = max(0, eta - (f_x @ q_x + f_y @ q_y) / (q_x @ q_x + q_y @ q_y))
            y = y - step_size * (f_y + multiplier * q_y)
        return f_x + multiplier * q_x


@dataclasses.dataclass
class Method:
    case: type
    function: Callable
    settings: Callable  # of the case
    expected: Callable = lambda case: case.exact
    steps: int = 1  # to settle, on a mild problem
    repeats: int = 2
    differences: bool = False
    scales: Scales = ROUGH
    converges: bool = False  # whether its steps must grow with the condition number

    def build(self, case, **changes):
        return self.function(**{"problem": case.problem} | self.settings(case) | changes)

    def steps_on(self, case):
        return self.steps * (case.patience if self.converges else 1)


def own_method(problem, **options):
    """BSGD on all but the first inner draw, through the extension API."""

    def loss(oracle, x, xi, etas):
        return oracle.outer(x, xi, oracle.inner(x, xi, etas[1:]))

    def step(oracle, batch, x, state):
        gradient, info = oracle.mean_gradient(loss, x, batch)
        return gradient, state, info

    return jaxcso.extend.cso_estimator("own", problem, step, **options)


def sample_average(problem, key=None, **options):
    """The gradient of `saa`'s objective: that of this key, or a new one for each step."""
    fixed = jaxcso.saa(problem, KEY if key is None else key, **options)

    def estimate(step_key, x, state):
        objective = jaxcso.saa(problem, step_key, **options) if key is None else fixed
        value, gradient = jax.value_and_grad(objective, allow_int=True)(x)
        gradient = jax.tree.map(lambda leaf, slope: slope if is_float(leaf) else jnp.zeros_like(leaf), x, gradient)
        return gradient, state, jaxcso.Info(value, jnp.zeros(()))

    return jaxcso.Estimator(lambda x: (), estimate)


def checked_aid(problem, **options):
    """It refuses a random sampler, so the noise becomes rows, in batches that do not divide them."""
    if callable(problem.sample_inner):
        problem = dataclasses.replace(problem, sample_inner=jaxcso.epochs({"tilt": NOISES + 2}, 2))
    return jaxcso.aid(problem, **options)


def nested(function, settings, expected, repeats=40_000, **options):
    return Method(Nested, function, lambda case: settings, expected, repeats=repeats, **options)


def tracker(function, **options):
    def settings(case):
        return {"problem": case.finite, "outer_points": case.points, **sizes(2, 2), "rate": 0.5}

    return Method(Nested, function, settings, Nested.finite_sum, steps=3, repeats=20_000, **options)


def bilevel(function, *parts, settle=None, expected=Method.expected, repeats=2, **options):
    """Each part is some settings, or a function that gives them for a case."""

    def settings(case):
        return {name: value for part in parts for name, value in (part(case) if callable(part) else part).items()}

    settling = {} if settle is None else {"steps": settle, "converges": True}
    return Method(Bilevel, function, settings, expected, repeats=repeats, **settling, **options)


def sizes(inner_samples, outer_samples=1):
    return {"inner_samples": inner_samples, "outer_samples": outer_samples}


def surrogate(m):
    return lambda case: case.surrogate(m)


def cold(case):
    return {"inner": case.inner}


def warm(case):
    return {"inner": case.warm}


def rate(case):
    return {"step_size": case.rate}


def series(case):
    return {"steps": case.steps, "step_size": case.rate}


def conjugate_gradients(case):
    return {"steps": 3 if case.patience == 1 else 6}  # rounding spoils the third step under bad conditioning


def smoothing(case):
    return {"smoothing": 0.01 * case.scales.x[0]}


def penalty(case):
    return {"penalty": case.scales.outer_loss / case.scales.inner_loss / case.weight}


NOISES = np.array([-1.0, 0.25, 0.75])
DIFFERENCES, INEXACT = {"hessian": "finite_difference"}, {"inexact": True}
zeroth_order = functools.partial(bilevel, repeats=10_000, differences=True, scales=ROUGH_BUT_ALIKE)

METHODS = {
    "bsgd": nested(jaxcso.bsgd, sizes(3, 2), surrogate(3)),
    "bsgd-growing": nested(
        jaxcso.bsgd, {"inner_samples": lambda count: count + 2, "max_inner_samples": 7}, surrogate(3), 60_000, steps=2
    ),
    "bspiderboost": nested(
        jaxcso.bspiderboost, sizes(3) | {"refresh_samples": 2, "period": 2}, surrogate(3), steps=2, differences=True
    ),
    "jackknife": nested(jaxcso.jackknife, sizes(6), lambda case: 2 * case.surrogate(6) - case.surrogate(3)),
    "mlmc": nested(jaxcso.mlmc, sizes(2, 2) | {"levels": 2}, surrogate(8), differences=True),
    "mlmc-randomized": nested(
        jaxcso.mlmc, sizes(2) | {"levels": 2, "randomized": True}, surrogate(8), 150_000, differences=True
    ),
    "sox": tracker(jaxcso.sox),
    "msvr": tracker(jaxcso.msvr, differences=True),
    "saa": nested(sample_average, sizes(3, 2), surrogate(3)),
    "own": nested(own_method, sizes(4, 2), surrogate(3)),
    "pzobo": zeroth_order(jaxcso.pzobo, cold, smoothing, {"directions": 2}),
    "hozog": zeroth_order(jaxcso.hozog, cold, smoothing, {"directions": 2, "central": True}),
    "pzobo-controlled": zeroth_order(
        jaxcso.pzobo, cold, smoothing, {"distribution": "orthogonal", "control_variate": True}, steps=4, repeats=4000
    ),
    "rtho": bilevel(jaxcso.rtho, warm, settle=20),
    "direct": bilevel(jaxcso.direct, cold, expected=lambda case: case.f_x),
    "itd": bilevel(jaxcso.itd, cold),
    "itd-forward": bilevel(jaxcso.itd, cold, {"mode": "forward"}),
    "aid": bilevel(checked_aid, differences=True),
    "aid-cg": bilevel(jaxcso.aid, INEXACT, cold, conjugate_gradients),
    "aid-cg-differences": bilevel(jaxcso.aid, INEXACT, cold, conjugate_gradients, DIFFERENCES, differences=True),
    "aid-fixed-point": bilevel(jaxcso.aid, INEXACT, cold, series, {"solver": "fixed_point"}),
    "stocbio": bilevel(jaxcso.stocbio, cold, series),
    "amigo": bilevel(jaxcso.amigo, warm, rate, {"steps": 3}, settle=20),
    "darts": bilevel(
        jaxcso.darts, rate, settle=45, differences=True, expected=lambda case: case.f_x + 0.4 * case.B.T @ case.f_y
    ),
    "soba": bilevel(jaxcso.soba, rate, settle=60),
    "soba-differences": bilevel(jaxcso.soba, rate, DIFFERENCES, settle=60, differences=True),
    "saba": bilevel(
        jaxcso.saba,
        lambda case: {"step_size": case.rate / 4},
        {"inner_batches": {"tilt": NOISES + 2}, "outer_batches": (NOISES - 3,)},
        settle=500,
    ),
    "f2sa": bilevel(jaxcso.f2sa, cold, penalty, differences=True, expected=lambda case: case.penalised(case.weight, 0)),
    "f2sa-central": bilevel(
        jaxcso.f2sa,
        warm,
        penalty,
        {"central": True},
        settle=20,
        differences=True,
        expected=lambda case: case.penalised(case.weight, -case.weight),
    ),
    "bome": bilevel(
        jaxcso.bome,
        cold,
        lambda case: {"step_size": case.rate / 4},
        steps=2,
        scales=ROUGH_BUT_ALIKE,
        expected=lambda case: case.barrier(steps=2),
    ),
}
NESTED = [name for name, method in METHODS.items() if method.case is Nested]
BILEVEL = [name for name, method in METHODS.items() if method.case is Bilevel]
