"""Calls a host solver from inside a compiled program."""

import concurrent.futures
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, is_key
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import Batch, X, Y
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver


@dataclasses.dataclass(frozen=True, eq=False)
class BlackBox(InnerSolver):
    """Solves the inner problem on the host, with code that JAX cannot trace.

    With an ``inner_loss`` that describes the same problem, :func:`aid` gives the exact hypergradient from one solve.
    Without one, :func:`pzobo` and :func:`hozog` probe the solver. They divide its error by the smoothing, so solve
    tightly, and seed anything random. An exception that it raises arrives inside a JAX runtime error, with its own
    message and traceback.

    Attributes:
        solve: ``solve(x, y0, batch) -> y``, on NumPy arrays. y has the structure and shapes of y0. The batch is one
            draw of ``sample_inner``, or ``None``; a key in it arrives as its raw data.
        warm_start: Whether y0 is the last step's solution, in place of ``inner_init(x)``.
        workers: How many threads share the solves of one step, as of :func:`pzobo` or of :func:`over_tasks`. That pays
            if the solver releases the interpreter's lock or waits for another process. It must then be thread-safe.

    Example:
        >>> inner = jaxcso.BlackBox(lambda x, y0, batch: np.linalg.solve(np.diag([1.0, 2.0, 4.0]), x))
        >>> jaxcso.solve_inner(bilevel_problem, inner, jnp.ones(3), jax.random.key(0)).tolist()
        [1.0, 0.5, 0.25]
    """

    solve: Callable[[X, Y, Batch], Y]
    _: dataclasses.KW_ONLY
    warm_start: bool = False
    workers: int = 1

    on_host: ClassVar[bool] = True

    def __post_init__(self) -> None:
        checks.function("solve", self.solve, "x", "y0", "batch")
        object.__setattr__(self, "workers", checks.count("workers", self.workers))

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        batch = batches.take(0)
        return Solution.measured(inner, _solve_on_host(self, inner.losses, inner.x, y0, batch), batch)

    def check_unrollable(self, method: str) -> None:
        raise TypeError(
            f"inner is a BlackBox, and {method} needs derivatives of the solver. Use aid, which needs those of "
            "inner_loss alone, or pzobo, hozog or direct, which need none."
        )


def _solve_on_host(solver: BlackBox, losses: Losses, x: X, y0: Y, batch: Batch) -> Y:
    def call(x: X, x_skeleton: Skeleton, y0: Y, y_skeleton: Skeleton, batch: Batch) -> Y:
        try:
            solution = solver.solve(x_skeleton.fill(x), y_skeleton.fill(y0), batch)
        except (jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError):
            raise TypeError(
                "BlackBox's solve used a traced value that it closes over, such as a task, and it runs on the host. "
                "Hand it over as the batch: sample_inner=jaxcso.deterministic(lambda key: task)."
            ) from None
        try:
            return jax.tree.map(_conform, y0, y_skeleton.select(solution))
        except (TypeError, ValueError) as error:
            raise ValueError(
                "BlackBox's solve must return y with the structure and shapes of y0, "
                f"{jax.tree.map(np.shape, y0)}, but returned a {type(solution).__name__}: {error}. Reshape it."
            ) from None

    arguments = (x, losses.x_skeleton, y0, losses.y_skeleton, batch)
    arguments = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, arguments)
    leaves, structure = jax.tree.flatten(arguments)
    dtypes, wide = [leaf.dtype for leaf in leaves], jax.enable_x64.value
    words = [_to_words(leaf) for leaf in leaves]
    ranks = [word.ndim for word in words]

    def solve_one(words: list[np.ndarray]) -> Y:
        with jax.enable_x64(wide):  # the solver gets copies, which it may overwrite
            arrays = [_from_words(np.array(word), dtype) for word, dtype in zip(words, dtypes, strict=True)]
            return jax.tree.map(_to_words, call(*jax.tree.unflatten(structure, arrays)))

    shapes = jax.eval_shape(functools.partial(jax.tree.map, _to_words), y0)
    solve_all = functools.partial(_for_each_lane, solve_one, ranks, solver.workers)
    solution = jax.pure_callback(solve_all, shapes, words, vmap_method="expand_dims")
    return jax.tree.map(lambda leaf, model: _from_words(leaf, model.dtype), solution, y0)


def _for_each_lane(solve: Callable[[list[np.ndarray]], Y], ranks: list[int], workers: int, arguments: list[Any]) -> Y:
    """Under `vmap` the arguments have leading axes beyond their ranks, of length 1 where they do not vary."""
    arguments, extra = [np.asarray(argument) for argument in arguments], arguments[0].ndim - ranks[0]
    shape = np.broadcast_shapes(*(argument.shape[:extra] for argument in arguments))
    varies = [math.prod(argument.shape[:extra]) > 1 for argument in arguments]
    lanes = [np.broadcast_to(argument, shape + argument.shape[extra:]) for argument in arguments]
    distinct: list[list[np.ndarray]] = []
    sources = []
    for index in np.ndindex(shape):
        lane = [argument[index] for argument in lanes]
        # Chunks and meshes are padded with copies of the last item, which need no solve of their own.
        if not distinct or any(
            v and not np.array_equal(a, b) for v, a, b in zip(varies, lane, distinct[-1], strict=True)
        ):
            distinct.append(lane)
        sources.append(len(distinct) - 1)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        solutions = list((pool.map if min(workers, len(distinct)) > 1 else map)(solve, distinct))
    return jax.tree.map(lambda *leaves: np.stack(leaves)[sources].reshape(shape + leaves[0].shape), *solutions)


def _is_wide(dtype: Any) -> bool:
    return dtype.itemsize >= 8 and dtype != np.complex64


def _to_words(array: Any) -> Any:
    """A callback may run on a thread that a local `enable_x64` does not reach, and there 64-bit types are narrowed."""
    return array[..., None].view(np.uint32) if _is_wide(array.dtype) else array


def _from_words(words: Any, dtype: Any) -> Any:
    return words.view(dtype)[..., 0] if _is_wide(dtype) else words


def _conform(model: np.ndarray, leaf: Any) -> np.ndarray:
    if leaf is None or np.shape(leaf) != model.shape:
        raise ValueError(f"{None if leaf is None else np.shape(leaf)} stands where {model.shape} should")
    return np.asarray(leaf, model.dtype, order="C")
