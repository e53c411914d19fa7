"""The time to an answer, with compiling counted: `minimize`, with no setting, against the tools made for each job."""

import contextlib
import io
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from sklearn import datasets, linear_model, model_selection

import jaxcso
from experiments import cereal_demand
from experiments.benchmark.timing import Task
from experiments.data.mnist import load_mnist
from experiments.data.tables import load_cereals


def softmax(data_dir: Path | None) -> Task:
    """One penalty, on 6,000 MNIST rows with 3,000 held out. scikit-learn has its ten penalties, and does not refit."""
    images, labels = (part[:9000] for part in load_mnist(data_dir)[0])
    rows, is_held_out = images.reshape(9000, -1) / np.float32(255), np.arange(9000) >= 6000
    train, held_out = ((rows[mask], labels[mask]) for mask in (~is_held_out, is_held_out))

    def loss(model: Any, data: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(data[0] @ model[0] + model[1], data[1]).mean()

    def ours() -> float:
        problem = jaxcso.BilevelProblem(
            lambda x, model, _: loss(model, train) + jnp.exp(x) * jnp.sum(model[0] ** 2) / 2,
            lambda x, model, _: loss(model, held_out),
            lambda x: (jnp.zeros((784, 10)), jnp.zeros(10)),
        )
        return jaxcso.minimize(problem, 0.0).value

    def grid(solver: str) -> float:
        split = model_selection.PredefinedSplit(is_held_out - 1)
        with warnings.catch_warnings(action="ignore"):
            search = linear_model.LogisticRegressionCV(cv=split, scoring="neg_log_loss", solver=solver, refit=False)
            return -search.fit(rows, labels).scores_[0].max()

    peers = {f"LogisticRegressionCV, {name}": lambda name=name: grid(name) for name in ("lbfgs", "newton-cg")}
    return Task("One softmax penalty, MNIST", {"jaxcso": ours} | peers, tolerance=None)


def cereals() -> Task:
    """From Nevo's start. pyblp has the BFGS and the tolerance of its own tutorial on these data."""
    import pyblp

    tables, start = load_cereals(None), np.array(cereal_demand.START)

    def ours() -> float:
        with jax.enable_x64(True):
            return jaxcso.minimize(cereal_demand.Demand(*tables).problem, start).value

    def theirs() -> float:
        import pandas

        files = pyblp.data.NEVO_PRODUCTS_LOCATION, pyblp.data.NEVO_AGENTS_LOCATION
        products, agents = (pandas.read_csv(file).to_dict("series") for file in files)
        characteristics, traits = ["constant", "prices", "sugar", "mushy"], ["income", "income_squared", "age", "child"]
        sigma, pi = np.diag(start[:4]), np.zeros((4, 4))
        for (characteristic, trait), value in list(zip(cereal_demand.PARAMETERS, start, strict=True))[4:]:
            pi[characteristics.index(characteristic), traits.index(trait)] = value
        formulas = (
            pyblp.Formulation("0 + prices", absorb="C(product_ids)"),
            pyblp.Formulation("1 + prices + sugar + mushy"),
        )
        with contextlib.redirect_stdout(io.StringIO()):
            problem = pyblp.Problem(formulas, products, pyblp.Formulation(f"0 + {' + '.join(traits)}"), agents)
            bfgs = pyblp.Optimization("bfgs", {"gtol": 1e-5})
            return problem.solve(
                sigma, pi, optimization=bfgs, method="1s", check_optimality="gradient"
            ).objective.item()

    return Task("Nevo's cereal demand", {"jaxcso": ours, "pyblp": theirs}, tolerance=1e-6)


def breast_cancer() -> Task:
    """One ridge penalty on the raw columns, with every third row held out."""
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    signed = ((1 - 2 * labels[:, None]) * np.column_stack([features, np.ones(len(labels))])).astype(np.float32)
    train, held_out = np.delete(signed, np.s_[::3], 0), signed[::3]

    def inner(x: jax.Array, y: jax.Array, batch: None = None) -> jax.Array:
        return jax.nn.softplus(train @ y).mean() + jnp.exp(x) * y[:-1] @ y[:-1] / 2

    def outer(x: jax.Array, y: jax.Array, batch: None = None) -> jax.Array:
        return jax.nn.softplus(held_out @ y).mean()

    def ours() -> float:
        return jaxcso.minimize(jaxcso.BilevelProblem(inner, outer, lambda x: jnp.zeros(31)), 0.0).value

    def by_hand() -> float:
        @jax.jit
        def value_and_gradient(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            def newton(_: int, y: jax.Array) -> jax.Array:
                return y - jnp.linalg.solve(jax.hessian(inner, 1)(x, y), jax.grad(inner, 1)(x, y))

            y = jax.lax.fori_loop(0, 15, newton, jnp.zeros(31))
            v = jnp.linalg.solve(jax.hessian(inner, 1)(x, y), jax.grad(outer, 1)(x, y))
            return outer(x, y), -jax.grad(lambda x: jax.grad(inner, 1)(x, y) @ v)(x)

        def on_host(x: np.ndarray) -> np.ndarray:
            return np.array(value_and_gradient(np.float32(x[0])), float)

        return scipy.optimize.minimize(lambda x: tuple(on_host(x)), [0.0], jac=True, method="L-BFGS-B").fun

    return Task("One ridge penalty, raw breast cancer", {"jaxcso": ours, "Newton and L-BFGS-B by hand": by_hand}, None)


def workloads(data_dir: Path | None) -> list[Task]:
    return [softmax(data_dir), cereals(), breast_cancer()]
