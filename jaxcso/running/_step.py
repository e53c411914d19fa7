"""The pure program behind `run`: its start, one step, and a chunk of steps whose samples are drawn ahead."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxcso._backend import batching, loops, mesh, sharding
from jaxcso._core import checks, hardware, trees
from jaxcso._core.optimizers import LINE_SEARCHES, contains, meant_params, take_step
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import Doubts, Estimate, Estimator, Info, checked_estimate, cued, halves
from jaxcso._tracing.traced import Traced
from jaxcso.running._history import Rows, empty_buffer, make_row
from jaxcso.running._items import Stack
from jaxcso.running._line_search import Search, check_can_search, search_step
from jaxcso.running._state import OUTPUTS, RunState, injected_in

LONGEST_BLOCK = 256
_OUTPUT_STREAM = np.uint32(2**32 - 1)  # no step has this number
_MOST_DOUBTS = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """Steps start to stop - 1. These are traced, so that one program serves every part of a run."""

    start: Any
    stop: Any
    record_every: Any
    final: Any  # whether to record the last step even if it falls between rows
    items: Stack | None  # from that of the first step

    @classmethod
    def of(cls, start: int, stop: int, record_every: int, final: bool, items: Stack | None) -> "Chunk":
        return cls(np.int32(start), np.int32(stop), np.int32(record_every), np.bool_(final), items)

    # No count is negative, so `lax.div` and `lax.rem` do: `//` and `%` would compile kernels to mend the sign.
    def has_row(self, made: jax.Array) -> jax.Array:
        return (lax.rem(made, self.record_every) == 0) | ((made == self.stop) & self.final)

    def slot(self, made: jax.Array) -> jax.Array:
        return lax.div(made - 1, self.record_every) - lax.div(self.start, self.record_every)


class Advanced(NamedTuple):
    state: RunState
    rows: Rows  # a buffer, whose first rows are the chunk's
    value: jax.Array  # of the last step
    doubts: dict[str, None]  # the names of the bits of `state.causes`


@dataclasses.dataclass(frozen=True)
class Loop:
    estimator: Estimator  # with `make_estimator`, that of an abstract item, good only for reading its attributes
    make_estimator: Callable[[Tree], Estimator] | None
    optimizer: optax.GradientTransformation
    output: str
    weights: Callable[[Any], Any] | None
    evaluate: Callable[[Tree, Any], Any] | None
    longest_block: int

    def estimator_of(self, items: Stack | None, index: Any = 0) -> Estimator:
        if self.make_estimator is None or items is None:
            return self.estimator
        return self.make_estimator(items.item(index))

    def start(self, x: Tree, skeleton: Skeleton, first: Stack | None) -> RunState:
        if first is not None and any(Traced(lambda items: self.estimator_of(items)._tabulated, first).dependencies()):
            raise ValueError(
                f"make_estimator gives {self.estimator.name} points from the item, and its table would share a row "
                "between the different points of different items. Give sox or msvr the points' numbers in the whole "
                "data set, as rows=item[...] with table_size. Or use a method without a table: jackknife or soba."
            )
        states = self.estimator_of(first).init(skeleton.fill(x)), self.optimizer.init(x)
        estimator_state, optimizer_state = jax.tree.map(strongly_typed, states)
        search, output = None, OUTPUTS[self.output]
        if contains(optimizer_state, LINE_SEARCHES):
            check_can_search(self.estimator, optimizer_state, has_data=first is not None)
            estimate = functools.partial(_estimate, self.estimator, skeleton)
            info = jax.eval_shape(lambda: estimate(halves(self.estimator)[0](jax.random.key(0)), x, estimator_state)[2])
            search = Search.start(x, info)
        return RunState(
            x,
            estimator_state,
            optimizer_state,
            diverged_at=jnp.int32(-1),
            causes=jnp.uint32(0),
            running_output=None if output is None else output.start(x),
            drawn=trees.Sum.starting_at(jnp.zeros(())),
            search=search,
            injected=injected_in(optimizer_state),
        )

    def draw(self, key: jax.Array, t: jax.Array) -> tuple[Tree, jax.Array | None]:
        """What step t needs of the key: the estimator's draws, and a uniform number for a random output."""
        draws = jax.random.fold_in(key, t)
        if self.make_estimator is None:  # otherwise the samplers come with the step's item
            draws = halves(self.estimator)[0](draws)
        if self.output != "random":
            return draws, None
        return draws, jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, _OUTPUT_STREAM), t))

    def step(
        self, skeleton: Skeleton, chunk: Chunk, state: RunState, drawn: tuple[Tree, Any], t: jax.Array
    ) -> tuple[RunState, tuple[Info, jax.Array], Doubts]:
        """The state after step t, the step's info and squared gradient, and its doubts."""
        estimator, (draws, uniform), x = self.estimator_of(chunk.items, t - chunk.start), drawn, state.last_params
        if chunk.items is not None:
            draws = cued(halves(estimator)[0](draws), chunk.has_row(t + 1))
        estimate = functools.partial(_estimate, estimator, skeleton, draws)

        if state.search is None:
            gradient, estimator_state, info = estimate(x, state.estimator_state)
            extras = {"value": info.value, "grad_fn": lambda point: estimate(point, state.estimator_state)[0]}
            moved, optimizer_state = take_step(self.optimizer, gradient, state.optimizer_state, x, **extras)
            search = None
        else:
            states = state.estimator_state, state.optimizer_state, state.search
            (gradient, estimator_state, info), moved, optimizer_state, search = search_step(
                estimate, self.optimizer, x, *states, stateful=estimator.stateful
            )

        square = _squared_norm(gradient, info.value, unless_not_finite=moved)
        weight = jnp.ones(()) if self.weights is None else checks.scalar("weights", jnp.asarray(self.weights(t), float))
        doubts = {name: jnp.any(flag) for name, flag in (info.doubts or {}).items()}
        doubts |= {} if self.weights is None else {"weights": ~(jnp.isfinite(weight) & (weight >= 0))}
        healthy = state.diverged_at < 0
        fails = healthy & functools.reduce(operator.or_, doubts.values(), ~jnp.isfinite(square))
        output = state.running_output
        # Only the parameters freeze. Freezing the states would batch their counters under vmap.
        state = dataclasses.replace(
            state,
            last_params=jax.tree.map(lambda new, old: jnp.where(healthy & ~fails, new, old), moved, x),
            estimator_state=estimator_state,
            optimizer_state=optimizer_state,
            diverged_at=jnp.where(fails, t, state.diverged_at),
            causes=jnp.where(fails, _as_bits(doubts), state.causes) if doubts else state.causes,
            running_output=output
            and output.add(meant_params(state.optimizer_state, x), jnp.where(healthy, weight, 0), uniform),
            search=search,
        )
        return state, (info, square), doubts

    def advance(
        self, state: RunState, skeleton: Skeleton, key: jax.Array, chunk: Chunk, *, rows: int | None, length: int | None
    ) -> Advanced:
        """Makes a chunk of steps. It is cut into blocks, which are drawn for at once, and those into stretches.

        With the chunk's `length` known the outer loop is a scan; without it, the same body under a traced bound.
        Without a number of `rows`, the buffer has as many as suit any run.
        """
        draw = Traced(functools.partial(self.draw, key), chunk.start)
        step = Traced(lambda arguments: self.step(skeleton, chunk, *arguments), (state, draw.shapes, chunk.start))
        evaluate = Traced(functools.partial(self._evaluate, skeleton), state)
        drawn_ahead = min(self.longest_block, _block_length(draw, key))
        block = drawn_ahead if drawn_ahead > 1 else LONGEST_BLOCK
        # A CPU gains from leaving the loop to write a row, and an accelerator from staying in its scan.
        pauses_at_rows = self.evaluate is not None or not loops.asks_host()
        counts_each_step = not pauses_at_rows or _samples_vary(step)

        def record(made: jax.Array, state: RunState, report: Any, buffer: Rows, samples: Any, evaluated: Tree) -> Any:
            """A row that is not due yet is written too, and overwritten later: that is cheaper than a branch."""
            drawn = state.drawn.add(samples)
            row = make_row(made, drawn.total - drawn.excess, report, evaluated)
            return dataclasses.replace(state, drawn=drawn), report, trees.with_row(buffer, chunk.slot(made), row)

        def make_stretch(begin: jax.Array, now: Any, draws_of: Any, stop: jax.Array) -> tuple[jax.Array, Any]:
            """Steps up to the next pause, or to `stop`."""
            to_row = chunk.record_every - lax.rem(begin, chunk.record_every)
            end = begin + jnp.minimum(to_row, stop - begin) if pauses_at_rows else stop

            def make_step(t: jax.Array, loop: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
                (state, _, buffer), samples = loop
                state, report, _ = step((state, draws_of(t), t))
                if not pauses_at_rows:
                    return record(t + 1, state, report, buffer, report[0].samples, None), samples
                samples = samples + jnp.asarray(report[0].samples, float) if counts_each_step else samples
                return (state, report, buffer), samples

            (state, report, buffer), samples = loops.count_through(begin, end, make_step, (now, jnp.zeros(())))
            if not pauses_at_rows:
                return end, (state, report, buffer)
            if not counts_each_step:
                samples = (end - begin).astype(float) * jnp.asarray(report[0].samples, float)
            due = chunk.has_row(end)
            evaluated = self.evaluate and lax.cond(due, evaluate, lambda _: trees.zeros(evaluate.shapes), state)
            return end, record(end, state, report, buffer, samples, evaluated)

        def make_block(_: Any, loop: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            # Blocks start at multiples of their length, so a resumed run repeats an unbroken one's arithmetic.
            first = loop[0] - lax.rem(loop[0], np.int32(block))
            stop = first + jnp.minimum(block, chunk.stop - first)
            draws_of = draw if drawn_ahead == 1 else _drawn_from(first, draw, block)
            return lax.while_loop(lambda loop: loop[0] < stop, lambda loop: make_stretch(*loop, draws_of, stop), loop)

        report = trees.zeros(step.shapes[1])
        buffer = empty_buffer(make_row(chunk.start, state.drawn.total, report, trees.zeros(evaluate.shapes)), rows)
        blocks = (chunk.stop - 1) // block - chunk.start // block + 1 if length is None else most_cells(length, block)
        _, (state, report, buffer) = lax.fori_loop(0, blocks, make_block, (chunk.start, (state, report, buffer)))
        return Advanced(state, buffer, report[0].value, dict.fromkeys(step.shapes[2]))

    def _evaluate(self, skeleton: Skeleton, state: RunState) -> Tree:
        if (evaluate := self.evaluate) is None:
            return None

        def on_floats(x: Tree, skeleton: Skeleton, estimator_state: Any) -> Tree:
            return _as_reported(evaluate(skeleton.fill(x), estimator_state))

        arguments = (meant_params(state.optimizer_state, state.last_params), skeleton, state.estimator_state)
        # Like the problem's functions, it need not say how its products of sharded parameters are sharded.
        if sharding.shardings_in(state.last_params):
            return mesh.with_automatic_axes(on_floats, *arguments)
        return on_floats(*arguments)


def most_cells(length: int, cell: int) -> int:
    """How many cells of a grid `length` steps in a row can touch."""
    return (length + cell - 2) // cell + 1


def doubts_of(diverged_at: Any, causes: Any, names: dict[str, None]) -> Doubts:
    """A step that failed with no doubt of its own has diverged."""
    named = {name: causes & np.uint32(1 << bit) != 0 for bit, name in enumerate(sorted(names))}
    return {"diverged": (diverged_at >= 0) & (causes == 0)} | named


def _as_bits(doubts: Doubts) -> jax.Array:
    if len(doubts) > _MOST_DOUBTS:
        raise ValueError(f"The run has {len(doubts)} doubts, and can tell {_MOST_DOUBTS} apart. Merge some of info's.")
    bits = (doubts[name].astype(jnp.uint32) << bit for bit, name in enumerate(sorted(doubts)))
    return functools.reduce(operator.or_, bits)


@trees.mixes_dtypes
def _squared_norm(gradient: Tree, value: jax.Array, *, unless_not_finite: Tree) -> jax.Array:
    """NaN if the other tree is not finite, so that one reduction makes both checks. Like leaves share theirs too."""
    by_type: dict[Any, jax.Array] = {}
    for slope, leaf in zip(*map(jax.tree.leaves, (trees.widen(gradient), unless_not_finite)), strict=True):
        squares = jnp.where(jnp.isfinite(leaf), slope * slope, jnp.nan)
        kind = jax.typeof(squares)
        by_type[kind] = by_type[kind] + squares if kind in by_type else squares
    total = functools.reduce(operator.add, map(trees.fused_sum, by_type.values()))
    # x is overwritten after this, and so after the value. Otherwise XLA keeps a copy of x for the value to read.
    return jnp.where(jnp.all((value == value) | jnp.isnan(value)), total, jnp.nan)


def _estimate(estimator: Estimator, skeleton: Skeleton, draws: Tree, x: Tree, state: Any) -> Estimate:
    gradient, state, info = checked_estimate(halves(estimator)[1](draws, skeleton.fill(x), state), x, skeleton, state)
    return gradient, state, _as_reported(info)


def _as_reported(tree: Tree) -> Tree:
    return sharding.replicated(jax.tree.map(strongly_typed, tree), None)


def _drawn_from(first: jax.Array, draw: Traced, count: int) -> Callable[[jax.Array], Tree]:
    draws = batching.map_items(draw, first + jnp.arange(count, dtype=jnp.int32), count)
    return lambda t: trees.row(draws, t - first)


def _samples_vary(step: Traced) -> bool:
    _, (info, _), _ = jax.tree.unflatten(jax.tree.structure(step.shapes), step.dependencies(barriers=()))
    return bool(info.samples) or step.calls_host()


def _block_length(draw: Traced, key: jax.Array) -> int:
    # Other generators give other numbers under vmap, and a host callback must run once, at its own step.
    if draw.calls_host() or "threefry" not in str(jax.random.key_impl(key)):
        return 1
    fitting = max(1, hardware.limits().block_bytes // draw.footprint())
    return 2 ** (fitting.bit_length() - 1)
