"""Short runs of every method and the public signatures, as plain data. It uses only what release 0.1.0 offered.

The JSON files beside this one stand for users' programs and saves, so never write them from later code. They come from
`python runs.py`, with commit 0f84ba5 on the path.
"""

import dataclasses
import inspect
import json
import pathlib
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random

import jaxcso

X0 = {"w": np.array([0.5, -0.3, 0.8], np.float32), "b": np.float32(0.2), "label": np.int32(7)}
MIXING = np.array([[1.0, 0.5, -0.5], [0.25, -1.0, 0.75]], np.float32)
POINTS = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)
OUTPUTS = ("last", "average", "random")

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
    curvature = 1.5 if batch is None else batch["curvature"]
    return jnp.sum(curvature * y["head"] ** 2 / 2 + jnp.logaddexp(y["head"], 0) - pull * y["head"])


def outer_loss(x, y, target):
    error = y["head"] - (0.4 if target is None else target)
    return error @ error / 2 + x["b"] * y["head"][0], {"error": error[1]}


FIXED = jaxcso.BilevelProblem(
    inner_loss,
    outer_loss,
    lambda x: {"head": jnp.zeros(2), "classes": jnp.int32(2)},
    inner_features=lambda x, batch: MIXING @ x["w"] + (x["b"] if batch is None else x["b"] * batch["shift"]),
    has_aux=True,
)
SAMPLED = dataclasses.replace(
    FIXED,
    sample_inner=lambda key: {"curvature": 1 + random.uniform(key, (2,)), "shift": 2 + random.normal(key)},
    sample_outer=lambda key: random.normal(key, (2,)) - 1,
)
COLD, WARM = (jaxcso.InnerLoop(optax.sgd(0.3, momentum=0.2), 5, warm_start=warm) for warm in (False, True))
HOST = jaxcso.BlackBox(lambda x, y0, batch: y0 | {"head": y0["head"] / 2 + np.tanh(MIXING @ x["w"])}, warm_start=True)
SIZES = {"inner_samples": 4, "outer_samples": 2}
TABLE = {"curvature": 1.5 + POINTS[:, :2] / 2, "shift": POINTS[:, 2]}
PROBES = {"directions": 2, "smoothing": 0.1}
SERIES = {"steps": 3, "step_size": 0.3}


def adapt_to(task):
    return jaxcso.itd(dataclasses.replace(SAMPLED, inner_init=lambda x: {"head": task * x["w"][:2]}), COLD)


ESTIMATORS = {
    "bsgd": lambda: jaxcso.bsgd(NESTED, **SIZES),
    "bsgd-chunked": lambda: jaxcso.bsgd(POOLED, inner_samples=5, outer_samples=3, chunk_size=2),
    "bsgd-logged": lambda: jaxcso.bsgd(LOGGED, **SIZES),
    "bsgd-growing": lambda: jaxcso.bsgd(POOLED, inner_samples=lambda count: 3 * count + 1, max_inner_samples=11),
    "bspiderboost": lambda: jaxcso.bspiderboost(NESTED, **SIZES, refresh_samples=5, period=3),
    "spider": lambda: jaxcso.spider(*(jaxcso.jackknife(POOLED, **SIZES) for _ in range(2)), period=2),
    "jackknife": lambda: jaxcso.jackknife(NESTED, **SIZES),
    "mlmc": lambda: jaxcso.mlmc(NESTED, **SIZES, levels=2),
    "mlmc-randomized": lambda: jaxcso.mlmc(POOLED, **SIZES, levels=2, randomized=True, decay=0.5),
    "sox": lambda: jaxcso.sox(POOLED, POINTS, **SIZES, rate=0.4),
    "msvr": lambda: jaxcso.msvr(NESTED, POINTS, **SIZES, rate=0.4, sample_indices=lambda k: random.choice(k, 5, (2,))),
    "direct": lambda: jaxcso.direct(SAMPLED, WARM),
    "pzobo": lambda: jaxcso.pzobo(SAMPLED, COLD, **PROBES),
    "pzobo-host": lambda: jaxcso.pzobo(FIXED, HOST, **PROBES, distribution="sphere", central=True),
    "hozog": lambda: jaxcso.hozog(SAMPLED, WARM, **PROBES, distribution="unit"),
    "hozog-central": lambda: jaxcso.hozog(FIXED, COLD, **PROBES, central=True),
    "itd": lambda: jaxcso.itd(SAMPLED, COLD),
    "itd-truncated": lambda: jaxcso.itd(FIXED, WARM, truncate=3, checkpoint=True),
    "aid-cg": lambda: jaxcso.aid(SAMPLED, WARM, steps=1, damping=0.1, warm_start=True),
    "aid-differences": lambda: jaxcso.aid(FIXED, COLD, steps=1, hessian="finite_difference"),
    "aid-fixed-point": lambda: jaxcso.aid(SAMPLED, COLD, solver="fixed_point", **SERIES),
    "stocbio": lambda: jaxcso.stocbio(SAMPLED, COLD, **SERIES),
    "amigo": lambda: jaxcso.amigo(SAMPLED, WARM, **SERIES),
    "darts": lambda: jaxcso.darts(SAMPLED, step_size=0.3),
    "soba": lambda: jaxcso.soba(SAMPLED, step_size=lambda count: 0.5 / (count + 1)),
    "saba": lambda: jaxcso.saba(FIXED, TABLE, POINTS[:3, :2], step_size=0.3),
    "f2sa": lambda: jaxcso.f2sa(SAMPLED, COLD, penalty=5),
    "f2sa-central": lambda: jaxcso.f2sa(SAMPLED, WARM, penalty=5, central=True),
    "over-tasks": lambda: jaxcso.over_tasks(adapt_to, random.normal, tasks=3),
}


def short_run(name, output, folder):
    """What the save says of itself, and every array of the result."""
    optimizer, key = optax.sgd(0.1, momentum=0.5), random.key(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # these solves are too short to trust
        result = jaxcso.run(
            ESTIMATORS[name](), optimizer, X0, key=key, steps=5, output=output, record_every=3, checkpoint=folder
        )
    manifest = json.loads((pathlib.Path(folder) / "step_0000000005" / "manifest.json").read_text())["content"]
    fields = ("params", "last_params", "history", "estimator_state", "optimizer_state", "diverged_at")
    leaves = jax.tree.leaves_with_path({field: getattr(result, field) for field in fields})
    values = {jax.tree_util.keystr(path): [float(f"{v:.7g}") for v in np.ravel(leaf)] for path, leaf in leaves}
    return {part: manifest[part] for part in ("identity", "settings", "layout")} | {"values": values}


def signatures():
    """The parameters of every public function, class and method, as (name, kind, default)."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jaxcso, jaxcso.problems, jaxcso.recipes)
        for name in module.__all__
    }
    for owner, value in list(public.items()):
        members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        public |= {f"{owner}.{name}": member for name, member in members if not name.startswith("_")}
    return {name: parameters(value) for name, value in public.items() if callable(value)}


def parameters(function):
    def default(value):
        return None if value is inspect.Parameter.empty else getattr(value, "__name__", repr(value))

    listed = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, default(one.default)] for one in listed if not one.name.startswith("_")]


def write(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    pathlib.Path(__file__).with_name(name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write("signatures.json", signatures())
    with tempfile.TemporaryDirectory() as root:
        pairs = [(name, output) for name in ESTIMATORS for output in OUTPUTS]
        write("runs.json", {f"{n} {o}": short_run(n, o, f"{root}/{n}-{o}") for n, o in pairs})
