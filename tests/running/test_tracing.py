"""What is read from a jaxpr. These fail when a new jax changes a primitive's parameters."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxcso._tracing.traced import Traced

CONTROL_FLOW = {
    "scan": lambda body, start: lax.scan(lambda value, _: (body(value), None), start, length=2)[0],
    "while": lambda body, start: lax.while_loop(lambda value: value.sum() < 1, body, start),
    "cond": lambda body, start: lax.cond(start.sum() > 0, body, lambda value: value, start),
    "jit": lambda body, start: jax.jit(body)(start),
    "checkpoint": lambda body, start: jax.checkpoint(body)(start),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_what_a_body_closes_over_is_told_from_what_it_carries(name):
    def function(argument):
        carried, constant = argument
        return CONTROL_FLOW[name](lambda value: value + jnp.sin(constant), carried)

    (sine,) = [op for op in Traced(function, (1.0, jnp.ones(()))).operations() if op.name == "sin"]
    assert sine.sources == [{1}]


def test_a_fixed_kernel_in_a_scan_does_not_vary():
    images, kernel = jnp.ones((1, 1, 3, 3)), jnp.ones((1, 1, 2, 2))

    def filtered(images, kernel):
        return CONTROL_FLOW["scan"](lambda value: lax.conv(value, kernel, (1, 1), "SAME"), images)

    assert not Traced(lambda images: filtered(images, kernel), images).has_varying_kernel()
    assert Traced(lambda kernel: filtered(images, kernel), kernel).has_varying_kernel()


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: f])
def test_barriers_stop_a_dependency(wrap):
    traced = Traced(wrap(lambda x: (jnp.cos(lax.stop_gradient(x[0])) + x[1], jnp.exp(jnp.sign(x[1])))), (1.0, 1.0))
    assert traced.dependencies() == [{1}, {1}]
    assert traced.dependencies(("sign",)) == [{0, 1}, set()]
    assert {"cos", "exp"} <= {op.name for op in traced.operations()}
    assert {"cos", "exp"} & {op.name for op in traced.operations(("sign",))} == {"cos"}


def test_callbacks_and_narrowing_are_seen():
    assert Traced(lambda x: jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct((), x.dtype), x), 1.0).calls_host()
    assert Traced(lambda x: jax.debug.print("{}", x), 1.0).calls_host()
    assert Traced(lambda x: x.astype(jnp.bfloat16), 1.0).narrows()
    plain = Traced(jnp.sin, 1.0)
    assert not plain.calls_host()
    assert not plain.narrows()
