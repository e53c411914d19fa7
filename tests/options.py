"""The options that change a problem or its solver, and the methods that refuse each. Every other pair works."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import random

import jaxcso
from tests.methods import BILEVEL, METHODS, NESTED, series, sizes
from tests.support import KEY


def pose(case, problem):
    """Makes this the nested problem of every method, with seven of its outer points for the trackers."""
    case.problem = case.finite = problem
    case.points = jax.vmap(problem.sample_outer)(random.split(random.key(1), 7))


def plain(case):
    return {}


def stratified(case):
    return {"stratified": True}


def inner_count(case):
    logged = {
        "sample_inner_batch": lambda key, xi, m: random.normal(key, (8, 4))[:m],
        "inner_count": lambda xi: 1 + (8 * jax.nn.sigmoid(4 * xi[0])).astype(int),
    }
    pose(case, dataclasses.replace(case.problem, **logged))
    return {}


def information_gain(case, **options):
    problem = jaxcso.problems.information_gain(
        lambda x, theta, y: -jnp.sum((y - case.natural(x) * theta) ** 2) / 2,
        lambda key: random.uniform(key, (4,)),
        lambda key, x, theta: case.natural(x) * theta + random.normal(key, (4,)),
        **options,
    )
    pose(case, problem)
    case.scales = dataclasses.replace(case.scales, outer_loss=1.0)
    return {}


def exact_solver(case, numbers, kind, **options):
    def solve(x, y0, batch):
        entries = numbers.concatenate([numbers.ravel(leaf) for leaf in jax.tree.leaves(x) if leaf.dtype.kind == "f"])
        return case.pack((case.response / case.units * case.scales.y).astype(entries.dtype) @ entries)

    return {"inner": kind(solve, **options)}


def black_box(case):
    return exact_solver(case, np, jaxcso.BlackBox, workers=2)


def prox(case):
    """A bound that holds the first entry of y, and leaves the others free."""
    bound, H, B = case.y[0] - 1, case.H, case.B
    highest = np.array([bound, np.inf, np.inf]) * case.scales.y
    limits = case.pack(highest.astype(np.float32)) | {"fixed": None}
    case.problem = dataclasses.replace(case.problem, inner_prox=lambda y: jax.tree.map(jnp.minimum, y, limits))
    case.response = np.vstack([np.zeros(4), np.linalg.solve(H[1:, 1:], B[1:])])
    case.solved_at(np.append(bound, np.linalg.solve(H[1:, 1:], B[1:] @ case.at - H[1:, 0] * bound)))
    return proximal_gradient(case)


def proximal_gradient(case):
    return {"inner": jaxcso.ProximalGradient(1000)}


def tolerance(case):
    limit = 3e-6 * case.scales.inner_loss / case.scales.y
    return {"inner": dataclasses.replace(case.inner, steps=4 * case.inner.steps, tolerance=limit)}


def one_long_run(case):
    case.problem = dataclasses.replace(
        case.problem,
        inner_init=None,
        sample_init=lambda key, x: case.pack(case.scales.y * random.normal(key, (3,))),
        sample_inner=jaxcso.epochs({"tilt": np.full(8, 2, np.float32)}, 4),
        sample_outer=jaxcso.epochs((np.full(8, -3, np.float32),), 4),
    )
    return {"inner": dataclasses.replace(case.inner, warm_start=True, carry_state=True, restart_every=2)}


# An option changes its case, and returns what the method must be given.
NESTED_OPTIONS = {
    "stratified": stratified,
    "inner_count": inner_count,
    "stratified inner_count": lambda case: inner_count(case) | stratified(case),
    "proposal": functools.partial(
        information_gain,
        log_prior=lambda theta: 0.0,
        proposal=lambda key, x, theta, y: (random.uniform(key, (4,)), 0.0),
    ),
    "contrastive": functools.partial(information_gain, contrastive=True),
}
SOLVER_OPTIONS = {
    "newton": lambda case: {"inner": jaxcso.Newton(warm_start=False)},
    "proximal gradient": proximal_gradient,
    "solver": lambda case: exact_solver(case, jnp, jaxcso.Solver),
    "black box": black_box,
    "prox": prox,
    "tolerance": tolerance,
    "one long run": one_long_run,
}
OPTIONS = {"plain": plain} | NESTED_OPTIONS | SOLVER_OPTIONS

UNROLLED, SINGLE_LOOP = ("itd", "itd-forward", "rtho"), ("soba", "saba", "darts")
TAKE_A_SOLVER = ("aid", "aid-cg", "stocbio", "amigo", "pzobo", "hozog", *UNROLLED, "f2sa-central", "direct", "bome")
REFUSALS = [  # (methods, options, the cause that the error names)
    (("saa", "sox", "msvr", "own"), ("stratified", "stratified inner_count"), "stratified"),
    (("msvr",), ("proposal", "contrastive"), "logmeanexp.*Use sox"),
    (("sox",), ("contrastive",), "leave out contrastive"),
    (("f2sa-central",), ("newton", "proximal gradient", "solver", "black box"), "Pass an InnerLoop, since f2sa solves"),
    (UNROLLED, ("black box",), "inner is a BlackBox, and .* needs derivatives of the solver. Use aid"),
    (UNROLLED, ("newton",), "inner is a Newton, whose steps .* cannot differentiate. Use aid"),
    (UNROLLED, ("tolerance",), "inner has a tolerance, and .* cannot differentiate .* Leave it out"),
    (("bome", "f2sa-central", *SINGLE_LOOP), ("prox",), "inner_prox, which .* would ignore. Use aid"),
    (("bome",), ("one long run",), "inner has carry_state, but bome moves y itself.* Leave carry_state out"),
]
REFUSED = {(name, option): cause for names, options, cause in REFUSALS for name in names for option in options}


def working(names, options):
    return [(name, option) for name in names for option in options if (name, option) not in REFUSED]


NESTED_PAIRS = working(NESTED, ["plain", *NESTED_OPTIONS])
BILEVEL_PAIRS = working(TAKE_A_SOLVER, SOLVER_OPTIONS) + working(sorted({*BILEVEL} - {*TAKE_A_SOLVER}), ["plain"])

# Sizes that neither a chunk nor a mesh divides, and each method's own rarer options.
AWKWARD = {
    "bsgd": sizes(5, 5),
    "bsgd-growing": {"outer_samples": 5},
    "bspiderboost": sizes(6, 5) | {"refresh_samples": 3},
    "jackknife": sizes(6, 5),
    "mlmc": sizes(3, 5) | {"levels": 1},
    "mlmc-randomized": sizes(3, 5) | {"levels": 1, "decay": 0.1},
    "sox": sizes(6, 5) | {"sample_indices": lambda key: random.randint(key, (5,), 0, 4)},
    "msvr": sizes(6, 5) | {"rate": lambda count: 1 / (count + 2)},
    "saa": sizes(6, 5) | {"key": KEY},
    "own": sizes(6, 5),
}


def without_noise(name, case):
    """The settings with which two steps of a bilevel method give its mean."""
    probes = {"directions": 4, "distribution": "orthogonal", "central": True, "smoothing": 0.1 * case.scales.x[0]}
    if name.startswith(("pzobo", "hozog")):
        return probes | {"control_variate": name != "pzobo"}
    return series(case) if name == "amigo" else {}


def prepare(name, option):
    """The case of a pair, and a function that builds its estimator."""
    method = METHODS[name]
    case = method.case("with an integer", scales=method.scales)
    if name in NESTED:
        pose(case, case.problem)
    settings = (AWKWARD[name] if name in NESTED else without_noise(name, case)) | OPTIONS[option](case)
    if name in SINGLE_LOOP:
        settings.pop("inner", None)
    return case, functools.partial(method.build, case, **settings)
