"""Short runs that leave every kind of state in a checkpoint, and the script that stores a release's saves of them.

The archives in `saves/` stand for the checkpoints that users hold, so each is written once, by its own release:
`python -m tests.release.runs`, with that release on the path. The runs stand for users' programs: add to them, and
change one only by an upgrade step of the changelog.
"""

import dataclasses
import json
import pathlib
import shutil
import tarfile
import tempfile
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

import jaxcso

ARCHIVES = pathlib.Path(__file__).with_name("saves")
SAVED, LATER = 5, 8  # the steps of a save, and of the run that goes on from it

X0 = {"w": np.array([0.5, -0.3, 0.8], np.float32), "b": np.float32(0.2), "label": np.int32(7)}
MIXING = np.array([[1.0, 0.5, -0.5], [0.25, -1.0, 0.75]], np.float32)
POINTS = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)
TABLE = {"curvature": 1.5 + POINTS[:4, :2] / 2, "shift": POINTS[:4, 2]}

NESTED = jaxcso.CSOProblem(
    sample_outer=lambda key: 0.5 + random.normal(key, (3,)),
    sample_inner=lambda key, xi: xi + random.uniform(key, (3,)),
    inner=lambda x, xi, eta: {"u": jnp.tanh(eta @ x["w"]) + x["b"]},
    outer=lambda x, xi, mean: (jnp.cosh(mean["u"] - xi[0] / 2) + x["w"] @ x["w"] / 10, {"mean": mean["u"]}),
    has_aux=True,
)
POOLED = dataclasses.replace(NESTED, pool="logmeanexp")
LOGGED = dataclasses.replace(NESTED, sample_inner_batch=lambda key, xi, m: xi + random.permutation(key, POINTS)[:m])


def inner_loss(pull, y, batch):
    curvature = 1.5 if batch is None else jnp.mean(jnp.atleast_2d(batch["curvature"]), axis=0)
    return jnp.sum(curvature * y["head"] ** 2 / 2 + jnp.logaddexp(y["head"], 0) - pull * y["head"])


def outer_loss(x, y, target):
    error = y["head"] - (0.4 if target is None else jnp.mean(jnp.atleast_2d(target), axis=0))
    return error @ error / 2 + x["b"] * y["head"][0] + x["b"] ** 2, {"error": error[1]}


FIXED = jaxcso.BilevelProblem(
    inner_loss,
    outer_loss,
    lambda x: {"head": jnp.zeros(2), "classes": jnp.int32(2)},
    inner_features=lambda x, batch: MIXING @ x["w"] + x["b"] * (1 if batch is None else jnp.mean(batch["shift"])),
    has_aux=True,
)
SAMPLED = dataclasses.replace(
    FIXED,
    sample_inner=lambda key: {"curvature": 1 + random.uniform(key, (2,)), "shift": 2 + random.normal(key)},
    sample_outer=lambda key: random.normal(key, (2,)) - 1,
)
DESCENT = optax.sgd(0.5, momentum=0.05)
COLD, WARM = (jaxcso.InnerLoop(DESCENT, 20, warm_start=warm) for warm in (False, True))
HOST = jaxcso.BlackBox(lambda x, y0, batch: y0 | {"head": y0["head"] / 2 + np.tanh(MIXING @ x["w"])}, warm_start=True)
SIZES = {"inner_samples": 4, "outer_samples": 2}
PROBES = {"directions": 2, "smoothing": 0.1}
SERIES = {"steps": 12, "step_size": 0.4}


def going_on(**options):
    return jaxcso.InnerLoop(DESCENT, 20, warm_start=True, **options)


def in_epochs():
    samplers = {"sample_inner": jaxcso.epochs(TABLE, 2), "sample_outer": jaxcso.epochs(POINTS[:4, :2], 2)}
    return dataclasses.replace(FIXED, **samplers)


def with_lasso():
    return dataclasses.replace(FIXED, inner_prox=lambda x, y, step: y | {"head": jaxcso.prox.l1(y["head"], step / 5)})


def start(key, x):
    return {"head": random.normal(key, (2,))}


def adapt_to(task, problem=SAMPLED, **options):
    return jaxcso.itd(dataclasses.replace(problem, inner_init=lambda x: {"head": task * x["w"][:2]}), COLD, **options)


def aim_at(target, inner=WARM):
    return jaxcso.itd(dataclasses.replace(FIXED, outer_loss=lambda x, y, batch: outer_loss(x, y, target)), inner)


def bowl(centre=1.0):
    """An estimator of the user's own, whose state holds a key, a flag and an empty array."""

    def estimate(key, x, state):
        gradient = x | {"w": x["w"] - centre, "b": 3 * x["b"]}
        state = state | {"key": random.split(state["key"])[0], "odd": ~state["odd"]}
        return gradient, state, jaxcso.Info(jnp.sum(gradient["w"] ** 2) / 2 + 1.5 * x["b"] ** 2, 3)

    def init(x):
        return {"key": random.key(5), "odd": jnp.array(False), "none": jnp.zeros((0, 2))}

    return jaxcso.Estimator(init, estimate)


class Loader:
    """An iterator that can be restored, with every kind of value in its state."""

    def __init__(self):
        self.position, self.given = 0, []

    def __iter__(self):
        return self

    def __next__(self):
        self.given.append(self.position)
        self.position += 1
        return np.cos(self.position * POINTS[0])

    def get_state(self):
        return {"position": np.int64(self.position), 3: (b"\x00\xff", [None, 0.5, "text"], np.arange(2))}

    def set_state(self, state):
        np.testing.assert_equal(state[3], self.get_state()[3])
        self.position = int(state["position"])


@dataclasses.dataclass(frozen=True)
class Run:
    estimator: Callable  # this and `options` are functions, since an earlier release lacks what a later run uses
    options: Callable = dict
    repeats: bool = False  # whether it draws nothing, so that every release goes on from its save in the same way
    killed: bool = False  # whether its save was made on the way, in place of at the end
    x64: bool = False
    is_current: bool = True  # or only the release that it is listed under could write its save

    def arguments(self):
        usual = {"optimizer": optax.sgd(0.1, momentum=0.5), "x0": X0, "key": random.key(3), "record_every": 3}
        return {"estimator": self.estimator()} | usual | self.options()


def odd_leaves():
    x0 = X0 | {"coarse": jnp.array([1.5, -2], jnp.bfloat16), "none": jnp.zeros((0, 3)), "key": random.key(1)}
    return {"x0": x0, "optimizer": optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.adam(0.1)), "output": "average"}


def evaluate(x, state):
    return {"norm": jnp.linalg.norm(x["w"]), "head": state.y["head"], "positive": x["b"] > 0}


def injected():
    schedule = optax.linear_schedule(0.5, 0.1, 10)
    return {"optimizer": optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=schedule)}


SINCE = {}
SINCE["0.1.0"] = {
    "bsgd": Run(lambda: jaxcso.bsgd(NESTED, **SIZES), lambda: {"key": random.PRNGKey(3), "record_every": None}),
    "bsgd-chunked": Run(lambda: jaxcso.bsgd(POOLED, inner_samples=5, outer_samples=3, chunk_size=2)),
    "bsgd-growing": Run(lambda: jaxcso.bsgd(POOLED, inner_samples=lambda count: count + 1, max_inner_samples=11)),
    "bspiderboost": Run(lambda: jaxcso.bspiderboost(NESTED, **SIZES, refresh_samples=5, period=3)),
    "spider": Run(lambda: jaxcso.spider(*(jaxcso.jackknife(POOLED, **SIZES) for _ in range(2)), period=2)),
    "jackknife": Run(lambda: jaxcso.jackknife(NESTED, **SIZES), lambda: {"output": "random"}),
    "mlmc": Run(lambda: jaxcso.mlmc(NESTED, **SIZES, levels=2)),
    "mlmc-randomized": Run(lambda: jaxcso.mlmc(POOLED, **SIZES, levels=2, randomized=True, decay=0.5)),
    "sox": Run(lambda: jaxcso.sox(POOLED, POINTS, **SIZES, rate=0.4)),
    "msvr": Run(lambda: jaxcso.msvr(NESTED, POINTS, **SIZES, rate=0.4)),
    "direct": Run(lambda: jaxcso.direct(FIXED, WARM), lambda: {"evaluate": evaluate}, repeats=True),
    "pzobo": Run(lambda: jaxcso.pzobo(SAMPLED, COLD, **PROBES)),
    "pzobo-host": Run(lambda: jaxcso.pzobo(FIXED, HOST, **PROBES, distribution="sphere", central=True)),
    "hozog": Run(lambda: jaxcso.hozog(SAMPLED, WARM, **PROBES, distribution="unit")),
    "itd": Run(lambda: jaxcso.itd(FIXED, COLD), lambda: {"optimizer": optax.adam(0.1)}, repeats=True),
    "itd-truncated": Run(lambda: jaxcso.itd(FIXED, WARM, truncate=3, checkpoint=True), repeats=True),
    "aid": Run(lambda: jaxcso.aid(FIXED, COLD, steps=2), repeats=True),
    "aid-warm": Run(lambda: jaxcso.aid(FIXED, WARM, steps=2, damping=0.1, warm_start=True), repeats=True),
    "aid-differences": Run(lambda: jaxcso.aid(FIXED, COLD, steps=2, hessian="finite_difference"), repeats=True),
    "aid-sampled": Run(lambda: jaxcso.aid(SAMPLED, COLD, solver="fixed_point", inexact=True, **SERIES)),
    "stocbio": Run(lambda: jaxcso.stocbio(SAMPLED, COLD, **SERIES)),
    "amigo": Run(lambda: jaxcso.amigo(SAMPLED, WARM, **SERIES)),
    "darts": Run(lambda: jaxcso.darts(SAMPLED, step_size=0.3)),
    "soba": Run(lambda: jaxcso.soba(FIXED, step_size=lambda count: 0.5 / (count + 1)), repeats=True),
    "saba": Run(lambda: jaxcso.saba(FIXED, TABLE, POINTS[:3, :2], step_size=0.3)),
    "f2sa": Run(lambda: jaxcso.f2sa(SAMPLED, COLD, penalty=5)),
    "f2sa-central": Run(lambda: jaxcso.f2sa(FIXED, WARM, penalty=5, central=True), repeats=True),
    "over-tasks": Run(lambda: jaxcso.over_tasks(adapt_to, random.normal, tasks=3)),
    "average": Run(bowl, lambda: {"output": "average", "weights": lambda count: count + 1.0}, repeats=True),
    "random": Run(bowl, lambda: {"output": "random", "weights": lambda count: 1.0 * (count == 2)}, repeats=True),
    "odd-leaves": Run(bowl, odd_leaves),
    "injected": Run(bowl, injected, repeats=True),
    "killed": Run(bowl, lambda: {"output": "average"}, repeats=True, killed=True),
    "killed-before-a-row": Run(bowl, lambda: {"record_every": 6}, repeats=True, killed=True),
    "float64": Run(bowl, lambda: {"x0": {"w": np.ones(3) / 3, "b": 0.1}, "output": "average"}, repeats=True, x64=True),
}
SINCE["0.2.0"] = {
    "stratified": Run(lambda: jaxcso.bsgd(NESTED, **SIZES, stratified=True)),
    "bspiderboost-stratified": Run(
        lambda: jaxcso.bspiderboost(NESTED, **SIZES, refresh_samples=5, period=3, stratified=True)
    ),
    "inner-count": Run(
        lambda: jaxcso.sox(
            dataclasses.replace(LOGGED, inner_count=lambda xi: 2 + (xi[0] > 0)), POINTS, **SIZES, rate=0.4
        )
    ),
    "pzobo-control-variate": Run(lambda: jaxcso.pzobo(SAMPLED, COLD, **PROBES, control_variate=True)),
    "hozog-control-variate": Run(lambda: jaxcso.hozog(FIXED, COLD, **PROBES, central=True, control_variate=True)),
    "rtho": Run(lambda: jaxcso.rtho(FIXED, going_on(carry_state=True)), repeats=True),
    "bome": Run(lambda: jaxcso.bome(FIXED, COLD, step_size=0.2), repeats=True),
    "first-order": Run(
        lambda: jaxcso.over_tasks(lambda task: adapt_to(task, FIXED, first_order=True), batch=jnp.array([0.5, 1.0])),
        repeats=True,
    ),
    "itd-forward": Run(lambda: jaxcso.itd(FIXED, COLD, mode="forward"), repeats=True),
    "itd-max-states": Run(lambda: jaxcso.itd(FIXED, COLD, max_states=8), repeats=True),
    "soba-optimizer": Run(lambda: jaxcso.soba(FIXED, step_size=0.3, optimizer=DESCENT), repeats=True),
    "darts-optimizer": Run(lambda: jaxcso.darts(FIXED, step_size=0.3, optimizer=optax.adam(0.1)), repeats=True),
    "restarts": Run(lambda: jaxcso.itd(FIXED, going_on(carry_state=True, restart_every=3)), repeats=True),
    "epochs": Run(lambda: jaxcso.amigo(in_epochs(), going_on(carry_state=True, restart_every=3), **SERIES)),
    "product-batches": Run(lambda: jaxcso.aid(in_epochs(), WARM, steps=2, product_batches=2)),
    "sample-init": Run(lambda: jaxcso.itd(dataclasses.replace(FIXED, inner_init=None, sample_init=start), WARM)),
    "tasks-carried": Run(
        lambda: jaxcso.over_tasks(
            lambda target: aim_at(target, going_on(carry_state=True, restart_every=4)),
            batch=POINTS[:3, :2],
            carry_state=True,
        ),
        repeats=True,
    ),
    "tolerances": Run(lambda: jaxcso.aid(FIXED, going_on(tolerance=1e-5), steps=5, tolerance=1e-4), repeats=True),
    "prox": Run(
        lambda: jaxcso.aid(with_lasso(), jaxcso.ProximalGradient(100, tolerance=1e-5, warm_start=True), steps=2),
        repeats=True,
    ),
    # Only its first solve ends above the tolerance, and the save holds a count of that.
    "capped": Run(
        lambda: jaxcso.direct(FIXED, jaxcso.InnerLoop(optax.sgd(0.3), 4, warm_start=True, tolerance=0.01)),
        lambda: {"optimizer": optax.sgd(0.01)},
        repeats=True,
        is_current=False,
    ),
    "line-search": Run(lambda: jaxcso.itd(FIXED, COLD), lambda: {"optimizer": optax.lbfgs()}, repeats=True),
    "line-search-aid": Run(lambda: jaxcso.aid(FIXED, WARM, steps=2), lambda: {"optimizer": optax.lbfgs()}),
    "data": Run(lambda: bowl, lambda: {"data": (np.sin(item * POINTS[0]) for item in range(20))}, repeats=True),
    "data-with-state": Run(lambda: lambda item: aim_at(item[:2]), lambda: {"data": Loader()}, repeats=True),
}


def as_root():
    def imbalance(x, y, batch):
        return {"head": 2 * y["head"] + jnp.tanh(y["head"][::-1]) * MIXING[:, 2] - MIXING @ x["w"] - x["b"]}

    return jaxcso.BilevelProblem(
        inner_root=imbalance, outer_loss=outer_loss, inner_init=lambda x: {"head": jnp.zeros(2)}, has_aux=True
    )


def with_constraint():
    return dataclasses.replace(FIXED, inner_inequalities=lambda x, y: y["head"].sum(keepdims=True) + 1 - x["b"])


def with_statistics():
    def train(pull, y, batch, state):
        state = {"mean": 0.9 * state["mean"] + 0.1 * y["head"], "count": state["count"] + 1}
        return inner_loss(pull, y, batch), state

    return dataclasses.replace(
        FIXED,
        inner_loss=train,
        outer_loss=lambda x, y, batch, state: outer_loss(x, y, state["mean"] + 0.4),
        inner_state=lambda x: {"mean": jnp.zeros(2), "count": jnp.int32(0)},
    )


def on_pairs(item):
    problem = jaxcso.problems.contrastive(lambda x, row: row * x["w"] + x["b"], *item["views"], temperature=1.0)
    return jaxcso.sox(problem, rows=item["row"], table_size=6, rate=0.4)


def pairs():
    items = [{"row": (np.arange(3) + at) % 6, "views": np.cos([at + POINTS[:3], at + POINTS[2:]])} for at in range(20)]
    return {"data": items}


def marginal():
    def negative_log_joint(x, z):
        return jnp.sum(jnp.cosh(z - MIXING @ x["w"]) + (z - x["b"]) ** 2 / 2)

    return jaxcso.problems.laplace(negative_log_joint, lambda x: jnp.zeros(2))


SINCE["0.3.0"] = {
    "newton": Run(lambda: jaxcso.aid(FIXED, damping="auto", warm_start=True), repeats=True),
    "root": Run(lambda: jaxcso.aid(as_root()), repeats=True),
    "constrained": Run(lambda: jaxcso.aid(with_constraint()), repeats=True),
    "laplace": Run(lambda: jaxcso.aid(marginal()), repeats=True),
    "inner-state": Run(lambda: jaxcso.itd(with_statistics(), WARM, step_weights=np.full(20, 0.05)), repeats=True),
    "inner-state-carried": Run(lambda: jaxcso.rtho(with_statistics(), going_on(carry_state=True)), repeats=True),
    "rows": Run(lambda: on_pairs, pairs, repeats=True),
    "default-smoothing": Run(lambda: jaxcso.pzobo(SAMPLED, COLD, directions=2)),
    "schedule-free": Run(bowl, lambda: {"optimizer": optax.contrib.schedule_free_sgd(0.1)}, repeats=True),
}
RUNS = {name: run for runs in SINCE.values() for name, run in runs.items()}


def arrays(result):
    """Every array of the result that the manual names, by its path, as plain data."""

    def plain(leaf):
        is_key = jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        values = np.asarray(random.key_data(leaf) if is_key else leaf)
        return {"type": f"{leaf.dtype}{list(leaf.shape)}", "values": values.astype(float).ravel().tolist()}

    fields = ("params", "last_params", "history", "estimator_state", "optimizer_state", "diverged_at")
    return {
        field + jax.tree_util.keystr(path): plain(leaf)
        for field in fields
        for path, leaf in jax.tree.leaves_with_path(getattr(result, field))
    }


def write_save(run, folder):
    """One save, and beside it what the release returns at that step and later."""
    with jax.enable_x64(run.x64):
        if run.killed:
            later = jaxcso.run(**run.arguments(), steps=LATER, checkpoint=folder, checkpoint_every=SAVED)
            shutil.rmtree(max(folder.glob("step_*")))
        results = {"saved": arrays(jaxcso.run(**run.arguments(), steps=SAVED, checkpoint=folder))}
        if run.repeats:
            results["later"] = arrays(later if run.killed else jaxcso.run(**run.arguments(), steps=LATER))
    folder.with_suffix(".json").write_text(json.dumps(results))


def anonymous(member):
    """Orbax's note holds only the path that it was written to."""
    return (
        None
        if member.name.endswith("commit_success.txt")
        else member.replace(uid=0, gid=0, uname="", gname="", deep=False)
    )


def written_by(version):
    versions = list(SINCE)
    earlier = [name for since in versions[: versions.index(version)] for name in SINCE[since] if RUNS[name].is_current]
    return earlier + list(SINCE[version])


def write_archive(version):
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="error", category=RuntimeWarning):
        for name in written_by(version):
            write_save(RUNS[name], pathlib.Path(root, name))
        with tarfile.open(ARCHIVES / f"{version}.tar.xz", "x:xz") as archive:
            for path in sorted(pathlib.Path(root).iterdir()):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    write_archive(jaxcso.__version__)
