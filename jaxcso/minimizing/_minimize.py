"""`minimize` and `evaluate`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcso._backend import processes
from jaxcso._core import checks
from jaxcso._core.doubts import Failed
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso._core.stopping import with_result
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.cso._problem import CSOProblem
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._descent import Unbounded
from jaxcso.minimizing._deterministic import minimise_exactly
from jaxcso.minimizing._exact import Exact
from jaxcso.minimizing._minimum import Minimum, Value
from jaxcso.minimizing._problems import objective_of
from jaxcso.minimizing._regions import region_of
from jaxcso.minimizing._sampled import Sampled, evaluate_by_sampling
from jaxcso.minimizing._search import MESSAGES, Search, Stop
from jaxcso.minimizing._walk import evaluate_exactly


def minimize(
    problem: CSOProblem | BilevelProblem | Estimator,
    x0: Tree,
    *,
    key: jax.Array | None = None,
    tolerance: Tree = None,
    budget: float | None = None,
    bounds: tuple[Tree, Tree] | None = None,
    projection: Callable[[Tree], Tree] | None = None,
    progress: bool = False,
    callback: Callable[[dict[str, Any], Minimum], Any] | None = None,
    throw: bool = True,
) -> Minimum:
    """Finds a local minimum, and says how far off it may be. It needs no rate, step count, batch size or scaling.

    A deterministic problem is solved by quasi-Newton steps on checked gradients, as far as its dtype allows. A sampled
    one, of up to 1,000 entries, is solved by Newton steps on stratified draws, with as many inner draws as its bias
    needs. The search runs on the host between compiled calls, so it cannot be traced. Under an ambient mesh, draws and
    folds are split over the devices.

    Args:
        problem: A :class:`CSOProblem`; a :class:`BilevelProblem` whose ``sample_inner`` is absent or from
            :func:`epochs`; or an estimator that is not ``stateful``, such as :func:`itd`, or :func:`over_tasks` on
            folds or on drawn tasks. Of :func:`bsgd`, :func:`jackknife` and :func:`mlmc`, only the problem is used. A
            second call with the same problem or estimator reuses what the first has compiled.
        x0: The start: a pytree. Leaves that are not floats pass through unchanged.
        key: A JAX key, for a sampled problem. By default ``jax.random.key(0)``.
        tolerance: The ``error`` to stop at: a number, or a tree like ``x0``. ``None`` or infinity leaves an entry out.
        budget: The most draws to make. A sampled problem gets a million, up to 1e7 to meet enough rare cases, or up to
            1e8 to reach a ``tolerance``. An estimator counts its batches, and a gradient that draws none counts as one.
        bounds: ``(low, high)``, each a number, ``None`` or a tree like ``x0``. No point outside them is tried.
        projection: ``projection(x)``: the nearest point of a convex set, in JAX, such as
            ``optax.projections.projection_simplex``.
        progress: Whether to show a progress bar.
        callback: ``callback(row, result)``, called after each step with its row of the history and the search so far.
            Returning True stops there.
        throw: Whether a search that fails raises. If not, ``params`` is NaN and ``doubts`` names the cause.

    Returns:
        A :class:`Minimum`.

    Raises:
        Failed: If the objective fails at ``x0`` or on the way down, falls without end, or has too heavy a tail for an
            interval; or if the tolerance is out of reach. Its ``result`` holds the best point so far.
        Interrupted: On Ctrl-C, with such a ``result``. Any other exception on the way gains one too.

    Example:
        >>> result = jaxcso.minimize(nested_problem, jnp.zeros(5))
        >>> bool(jnp.abs(result.params - 1).max() < 0.01), bool(result.error.max() < 0.01)
        (True, True)
    """
    checks.function("callback", callback, "row", "result", optional=True)
    checks.instance("throw", throw, bool, "True or False")
    with jax.transfer_guard("allow"), _progress_bar(progress) as bar:
        coordinates, key = Coordinates(x0, "x0"), _key(key)
        wanted = None if tolerance is None else coordinates.spread("tolerance", tolerance, np.inf)
        if wanted is not None and not (wanted > 0).all():
            raise ValueError(f"tolerance must be above zero, but has {wanted.min()}. Pass the error that you can bear.")
        search = Search(coordinates, region_of(coordinates, bounds, projection), wanted, _budget(budget), callback, bar)
        objective = objective_of(problem, coordinates, gradients=True)
        try:
            if isinstance(objective, Exact):
                return search.result(minimise_exactly(objective, search, key))
            return search.result(Sampled(objective, search, key).minimise())
        except (Stop, Unbounded) as caught:
            stop = caught if isinstance(caught, Stop) else Stop("failed", ("unbounded",), MESSAGES["unbounded"])
            if stop.causes and throw:
                raise Failed(stop.message, search.result(stop.ended, stop.causes), stop.causes) from None
            return search.result(stop.ended, stop.causes, spoiled=bool(stop.causes))
        except BaseException as error:
            if not search.samples:
                raise
            result = search.result("interrupted")
            raise with_result(error, result, f"{result.samples:,} draws", "whose params can start another search")  # noqa: B904


def evaluate(
    problem: CSOProblem | BilevelProblem | Estimator,
    x: Tree,
    *,
    key: jax.Array | None = None,
    tolerance: float | None = None,
    budget: float | None = None,
) -> Value:
    """The objective at x, with a 95% bound on its error that counts bias as well as noise.

    A nested problem gets stratified draws, with as many inner ones for each outer point as its bias needs. The call
    takes no derivative, so x may be of any size, and the functions may jump, as a probability of a large loss does.

    Args:
        problem: As for :func:`minimize`.
        x: Where to evaluate it: a pytree.
        key: A JAX key, for a sampled problem. By default ``jax.random.key(0)``.
        tolerance: The error to stop at.
        budget: The most draws to make: by default, as for :func:`minimize`.

    Returns:
        A :class:`Value`, which unpacks as ``value, error, samples``.

    Raises:
        Failed: If the objective fails at x, its tail is too heavy for an interval, or the tolerance is out of reach.
            Its ``result`` is the ``Value`` so far.

    Example:
        At x = 0 the objective is 5.

        >>> value, error, samples = jaxcso.evaluate(nested_problem, jnp.zeros(5), key=jax.random.key(0))
        >>> abs(value - 5) < error < 0.1
        True
    """
    wanted = None if tolerance is None else np.array([checks.positive("tolerance", tolerance)])
    with jax.transfer_guard("allow"):
        coordinates, key = Coordinates(x, "x"), _key(key)
        search = Search(coordinates, region_of(coordinates, None, None), wanted, _budget(budget), None, None)
        objective = objective_of(problem, coordinates, gradients=False)

        def so_far() -> Value:
            return Value(search.value, search.value_error, round(search.samples))

        try:
            if isinstance(objective, Exact):
                evaluate_exactly(objective, search, key)
            else:
                evaluate_by_sampling(objective, search, key)
        except Stop as stop:
            raise Failed(stop.message, so_far(), stop.causes) from None
        except KeyboardInterrupt as error:
            raise with_result(error, so_far(), f"{search.samples:,.0f} draws", "a Value") from None
    return so_far()


def _key(key: jax.Array | None) -> jax.Array:
    return jax.random.key(0) if key is None else checks.key_to_draw_with(key)


def _budget(budget: float | None) -> int | None:
    return None if budget is None else int(checks.positive("budget", budget))


@contextlib.contextmanager
def _progress_bar(wanted: bool) -> Iterator[Any]:
    if not wanted or not processes.is_first():
        yield None
        return
    from tqdm.auto import tqdm  # importing it looks for a notebook

    with tqdm(unit=" draws", unit_scale=True, dynamic_ncols=True) as bar:
        yield bar
