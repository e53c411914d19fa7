"""Checks an estimator against the protocol on which `run` and the combinators rely."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chex
import jax
import numpy as np

from jaxcso._core import checks, protocol, trees
from jaxcso._core.partition import Tree, is_float, is_key, split_parameters, strongly_typed
from jaxcso._core.protocol import Estimator, Info


def check_estimator(estimator: Estimator, x: Tree, *, key: chex.PRNGKey | None = None) -> None:
    """Raises a ``ValueError`` that names the first rule of the protocol that an estimator breaks at x.

    The gradient must be finite and laid out like x, ``info`` must hold scalars, and the state must keep its structure,
    shapes and dtypes. The result must depend on the arguments alone, be the same under ``vmap`` and through ``draw``
    and ``apply``, and ignore the state unless the estimator is ``stateful``.

    This does not say that the gradient is right. For that, give :func:`jaxcso.diagnose` an exact ``reference``.

    Args:
        estimator: Any estimator.
        x: A point at which to try it.
        key: A JAX key. By default, that of seed 0.

    Example:
        >>> jaxcso.extend.check_estimator(jaxcso.bsgd(nested_problem, inner_samples=4), jnp.ones(5))
    """
    protocol.check_estimator("estimator", estimator)
    floats, skeleton = split_parameters(x, "x")
    x, keys = skeleton.fill(floats), jax.random.split(jax.random.key(0) if key is None else checks.key(key))
    start = jax.tree.map(strongly_typed, estimator.init(x))

    def checked(result: Any) -> tuple[Tree, Any, Info]:
        gradient, state, info = jax.tree.map(strongly_typed, protocol.checked_estimate(result, floats, skeleton, start))
        protocol.check_like("estimate returned a gradient", gradient, floats, "Return the dtypes of x.")
        with _rule("info.value and info.samples must be scalars. Reduce them."):
            chex.assert_shape([info.value, info.samples], ())
        return gradient, state, info

    def estimate(key: chex.PRNGKey, state: Any) -> tuple[Tree, Any, Info]:
        return checked(estimator.estimate(key, x, state))

    step = jax.jit(estimate)
    first = step(keys[0], start)
    second = step(keys[1], first[1])
    with _rule("The gradient is not finite at x. Guard any division by zero at the first steps, or pass another x."):
        chex.assert_tree_all_finite((first[0], second[0]))
    with _rule("A second trace gave another result. Draw from the key, and keep all that changes in the state."):
        _assert_agree(jax.jit(lambda key: estimate(key, estimator.init(x)))(keys[0]), first)
    with _rule("The result changes under vmap. Use JAX's default generator, and no values from the host."):
        _assert_agree(trees.row(jax.jit(jax.vmap(estimate, (0, None)))(keys, start), 0), first)
    draw, apply = protocol.halves(estimator)
    with _rule("apply(draw(key), x, state) differs from estimate, and run calls those two. Make them agree."):
        _assert_agree(jax.jit(lambda key: checked(apply(draw(key), x, start)))(keys[0]), first)
    if not estimator.stateful and not getattr(start, "seeds", None):  # a sequence of batches may also start anew
        with _rule("The gradient depends on the state, which over_tasks and spider would drop. Set stateful=True."):
            _assert_agree(step(keys[1], start)[0], second[0])


@contextlib.contextmanager
def _rule(message: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise ValueError(message) from error


def _assert_agree(found: Tree, wanted: Tree) -> None:
    """Up to rounding, which a finite difference magnifies. Residuals may be nothing but rounding."""

    def numbers(tree: Tree) -> list[np.ndarray]:
        tree = jax.tree.map(lambda node: node.value if isinstance(node, Info) else node, tree, is_leaf=_is_info)
        leaves = (jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree))
        return [np.asarray(leaf, complex) for leaf in leaves]

    share = max(3e-3, 4 * trees.epsilon([leaf for leaf in jax.tree.leaves(wanted) if is_float(leaf)]))
    for a, b in zip(numbers(found), numbers(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=share * max(np.abs(b).max(initial=0), share))


def _is_info(node: Any) -> bool:
    return isinstance(node, Info)
