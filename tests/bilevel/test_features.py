"""Whatever `inner_features` returns, every method follows x through it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from tests.methods import BILEVEL, METHODS, Bilevel, vector
from tests.support import assert_close, flat, settled


@dataclasses.dataclass
class Plain:
    pull: jax.Array


KINDS = {  # (wrap, unwrap)
    "complex": (lambda pull: {"z": jnp.fft.fft(pull), "n": jnp.int32(1)}, lambda f: jnp.fft.ifft(f["z"]).real * f["n"]),
    "closure": (lambda pull: lambda: pull, lambda features: features()),
    "partial": (lambda pull: jax.tree_util.Partial(lambda: pull), lambda features: features()),
    "dataclass": (Plain, lambda features: features.pull),
}
QUICK = ("aid-cg", "soba-differences")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in BILEVEL if METHODS[n].repeats == 2],
)
def test_the_gradient_is_that_of_plain_features(name, kind):
    method, case, (wrap, unwrap) = METHODS[name], Bilevel("vector"), KINDS[kind]
    plain = case.problem
    case.problem = dataclasses.replace(
        plain,
        inner_loss=lambda features, y, batch: plain.inner_loss(unwrap(features), y, batch),
        inner_features=lambda x, batch: wrap(case.B @ vector(x)),
    )
    assert_close(flat(settled(method.build(case), case.x, steps=method.steps)[0]), method.expected(case), 2e-3)
