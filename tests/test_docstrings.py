"""Every example in a docstring runs, with the names that docs/api.md says they assume."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso

MODULES = (jaxcso, jaxcso.extend, jaxcso.problems, jaxcso.prox, jaxcso.recipes)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}
WITH_EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in value.__doc__]


def run_examples(value):
    names = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "jaxcso": jaxcso, **SHARED}
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, value.__name__, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    assert runner.run(test, clear_globs=False).failed == 0
    return test.globs


SHARED = {}
SHARED["nested_problem"] = run_examples(jaxcso.CSOProblem)["problem"]
SHARED["bilevel_problem"] = run_examples(jaxcso.BilevelProblem)["problem"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_example(name):
    run_examples(PUBLIC[name])


def test_every_public_function_has_an_example():
    assert [name for name, value in PUBLIC.items() if not isinstance(value, type) and name not in WITH_EXAMPLES] == []
