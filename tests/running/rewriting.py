import jax
from jax.extend.core import jaxpr_as_fun

from jaxcso._backend.cpu_rewrites import speed_up


def run_both(function, *arguments):
    """The flat results as written and as rewritten, and the text of the rewritten program."""
    original = jax.make_jaxpr(function)(*arguments)
    faster = speed_up(original)
    expected, actual = (jax.jit(jaxpr_as_fun(jaxpr))(*arguments) for jaxpr in (original, faster))
    return expected, actual, str(faster)
