"""The pure program behind `run`: blocks of steps whose samples are drawn ahead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxcso._backend import batching, loops, mesh, sharding
from jaxcso._core import checks, hardware, trees
from jaxcso._core.doubts import CAPS
from jaxcso._core.optimizers import LINE_SEARCHES, contains, take_step
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import Estimate, Estimator, Info, checked_estimate, cued, halves
from jaxcso._tracing.traced import Traced
from jaxcso.running._history import empty_buffer, make_row
from jaxcso.running._items import Stack
from jaxcso.running._line_search import Search, check_can_search, search_step
from jaxcso.running._outputs import OUTPUTS

LONGEST_BLOCK = 256
_OUTPUT_STREAM, REVIEW_STREAM = np.uint32(2**32 - 1), np.uint32(2**32 - 2)  # no step has these numbers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Carry:
    """All that passes from step to step. Its field names, and those of the states, are in the checkpoint format."""

    params: Tree
    estimator_state: Any
    optimizer_state: Any
    output: Any
    samples: trees.Sum
    diverged_at: jax.Array
    capped: dict[str, jax.Array] | None = None  # the steps so far in which a solve missed its tolerance
    search: Search | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """Steps start to stop - 1. These are traced, so that one program serves every part of a run."""

    start: Any
    stop: Any
    record_every: Any
    final: Any  # whether to record the last step even if it falls between rows

    @classmethod
    def of(cls, start: int, stop: int, record_every: int, final: bool) -> "Span":
        return cls(np.int32(start), np.int32(stop), np.int32(record_every), np.bool_(final))


class _Progress(NamedTuple):
    carry: Carry
    info: Info  # of the latest step
    capped: dict[str, jax.Array]
    buffer: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Loop:
    estimator: Estimator  # with `make_estimator`, that of an abstract item, good only for reading its attributes
    optimizer: optax.GradientTransformation
    output: str
    weights: Callable[[Any], Any] | None
    evaluate: Callable[[Tree, Any], Any] | None
    make_estimator: Callable[[Tree], Estimator] | None = None
    longest_block: int = LONGEST_BLOCK

    def estimator_of(self, items: Stack | None, index: Any = 0) -> Estimator:
        return (
            self.estimator if self.make_estimator is None or items is None else self.make_estimator(items.item(index))
        )

    def start(self, x: Tree, skeleton: Skeleton, first: Stack | None) -> Carry:
        state, optimizer_state = self.estimator_of(first).init(skeleton.fill(x)), self.optimizer.init(x)
        state, optimizer_state = jax.tree.map(strongly_typed, (state, optimizer_state))
        search = None
        if contains(optimizer_state, LINE_SEARCHES):
            if first is not None:
                raise ValueError(
                    "optimizer has a line search, which needs the same objective at every step, and data changes it. "
                    "Pass an optimizer such as optax.adam, or close over one fixed batch and leave data out."
                )
            check_can_search(self.estimator, optimizer_state)
            draw = halves(self.estimator)[0]
            info = jax.eval_shape(lambda: self._estimate(skeleton, draw(jax.random.key(0)), x, state)[2])
            search = Search.start(x, info)
        kind, samples = OUTPUTS[self.output], trees.Sum.starting_at(jnp.zeros(()))
        return Carry(x, state, optimizer_state, kind and kind.start(x), samples, jnp.int32(-1), search=search)

    def chosen_params(self, carry: Carry) -> Tree:
        """The run's output, or None if that is the last iterate. It is that too while no point has had weight."""
        if carry.output is None:
            return None
        weighted = carry.output.weight.total > 0
        chosen = trees.cast_like(carry.output.params, carry.params)
        return jax.tree.map(lambda a, b: jnp.where(weighted, a, b), chosen, carry.params)

    def advance(
        self,
        carry: Carry,
        skeleton: Skeleton,
        key: jax.Array,
        span: Span,
        items: Stack | None,
        *,
        rows: int | None,
        length: int | None,
    ) -> tuple[Carry, Tree, dict[str, Any], jax.Array]:
        """The new carry, the output, a buffer of history rows, and the last value.

        With the span's `length` known the outer loop is a scan; without it, the same body under a traced bound. Without
        a number of `rows`, the buffer has as many as suit any run. `items` starts with that of the span's first step.
        """
        capped, carry = carry.capped, dataclasses.replace(carry, capped=None)
        draw = Traced(lambda step: self._draw(key, step), span.start)
        example = (carry, draw.shapes, span.start, span.final)
        step = Traced(lambda arguments: self._step_on(items, span.start, skeleton, *arguments), example)
        evaluate = Traced(lambda carry: self._evaluate(skeleton, carry), carry)
        drawn_ahead = min(self.longest_block, _block_length(draw, key))
        block = drawn_ahead if drawn_ahead > 1 else LONGEST_BLOCK
        # A CPU gains from leaving the loop to write a row, and an accelerator from staying in its scan.
        pauses_at_rows = self.evaluate is not None or not loops.asks_host()
        counts_each_step = not pauses_at_rows or _samples_vary(step)

        # No count is negative, so `lax.div` and `lax.rem` do: `//` and `%` would compile kernels to mend the sign.
        def has_row(made: jax.Array) -> jax.Array:
            return (lax.rem(made, span.record_every) == 0) | ((made == span.stop) & span.final)

        def record(now: _Progress, made: jax.Array, samples: Any, evaluated: Tree = None) -> _Progress:
            """A row that is not due yet is written too, and overwritten later: that is cheaper than a branch."""
            total = now.carry.samples.add(samples)
            row = make_row(made, total.total - total.excess, now.info, evaluated)
            slot = lax.div(made - 1, span.record_every) - lax.div(span.start, span.record_every)
            carry = dataclasses.replace(now.carry, samples=total)
            return now._replace(carry=carry, buffer=trees.with_row(now.buffer, slot, row))

        def make_steps(begin: jax.Array, now: _Progress, draws_of: Any, stop: jax.Array) -> tuple[jax.Array, _Progress]:
            """Steps up to the next pause, or to `stop`."""
            to_row = span.record_every - lax.rem(begin, span.record_every)
            end = begin + jnp.minimum(to_row, stop - begin) if pauses_at_rows else stop

            def one_step(t: jax.Array, state: tuple[_Progress, jax.Array]) -> tuple[_Progress, jax.Array]:
                now, samples = state
                arguments = (now.carry, draws_of(t), t)
                carry, info = step((*arguments, has_row(t + 1)))
                capped = {name: n + jnp.any(getattr(info, name)).astype(jnp.int32) for name, n in now.capped.items()}
                now = _Progress(carry, info, capped, now.buffer)
                if not pauses_at_rows:
                    return record(now, t + 1, info.samples), samples
                return now, samples + jnp.asarray(info.samples, float) if counts_each_step else samples

            now, samples = loops.count_through(begin, end, one_step, (now, jnp.zeros(())))
            if not pauses_at_rows:
                return end, now
            if not counts_each_step:
                samples = (end - begin).astype(float) * jnp.asarray(now.info.samples, float)
            due = has_row(end)
            evaluated = self.evaluate and lax.cond(due, evaluate, lambda _: trees.zeros(evaluate.shapes), now.carry)
            return end, record(now, end, samples, evaluated)

        def make_block(_: Any, loop: tuple[jax.Array, _Progress]) -> tuple[jax.Array, _Progress]:
            # Blocks start at multiples of their length, so a resumed run repeats an unbroken one's arithmetic.
            first = loop[0] - lax.rem(loop[0], np.int32(block))
            stop = first + jnp.minimum(block, span.stop - first)
            draws_of = draw if drawn_ahead == 1 else _drawn_from(first, draw, block)
            return lax.while_loop(lambda loop: loop[0] < stop, lambda loop: make_steps(*loop, draws_of, stop), loop)

        info = trees.zeros(step.shapes[1])
        buffer = empty_buffer(make_row(span.start, carry.samples.total, info, trees.zeros(evaluate.shapes)), rows)
        capped = capped or {name: jnp.int32(0) for name in CAPS if getattr(info, name) is not None}
        blocks = (span.stop - 1) // block - span.start // block + 1 if length is None else most_cells(length, block)
        _, end = lax.fori_loop(0, blocks, make_block, (span.start, _Progress(carry, info, capped, buffer)))
        carry = dataclasses.replace(end.carry, capped=end.capped or None)
        return carry, self.chosen_params(carry), end.buffer, end.info.value

    def _draw(self, key: jax.Array, step: jax.Array) -> tuple[Tree, jax.Array | None]:
        draws = jax.random.fold_in(key, step)
        if self.make_estimator is None:  # otherwise the samplers come with the step's item
            draws = halves(self.estimator)[0](draws)
        if self.output != "random":
            return draws, None
        return draws, jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, _OUTPUT_STREAM), step))

    def _step_on(
        self,
        items: Stack | None,
        start: jax.Array,
        skeleton: Skeleton,
        carry: Carry,
        drawn: Any,
        step: jax.Array,
        report: jax.Array,
    ) -> tuple[Carry, Info]:
        if items is None:
            return self._step(skeleton, carry, drawn, step)
        (key, uniform), estimator = drawn, self.estimator_of(items, step - start)
        loop = dataclasses.replace(self, estimator=estimator)
        return loop._step(skeleton, carry, (cued(halves(estimator)[0](key), report), uniform), step)

    def _step(self, skeleton: Skeleton, carry: Carry, drawn: tuple[Tree, Any], step: jax.Array) -> tuple[Carry, Info]:
        x, state, search, (draws, uniform) = carry.params, carry.estimator_state, carry.search, drawn
        estimate = functools.partial(self._estimate, skeleton, draws)
        if search is None:
            gradient, state, info = estimate(x, state)
            extras = {"value": info.value, "grad_fn": lambda point: estimate(point, carry.estimator_state)[0]}
            moved, optimizer_state = take_step(self.optimizer, gradient, carry.optimizer_state, x, **extras)
        else:
            moved, state, optimizer_state, search, info = search_step(
                estimate, self.optimizer, x, state, carry.optimizer_state, search, stateful=self.estimator.stateful
            )

        moved = _after(info.value, moved, x)
        healthy = carry.diverged_at < 0
        output = carry.output and carry.output.add(x, jnp.where(healthy, self._weight(step), 0), uniform)
        # Only the parameters freeze. Freezing the states would batch their counters under vmap.
        accepted = healthy & trees.all_finite(moved)
        params = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), moved, x)
        diverged_at = jnp.where(healthy & ~accepted, step, carry.diverged_at)
        return Carry(params, state, optimizer_state, output, carry.samples, diverged_at, search=search), info

    def _estimate(self, skeleton: Skeleton, draws: Tree, x: Tree, state: Any) -> Estimate:
        result = halves(self.estimator)[1](draws, skeleton.fill(x), state)
        gradient, new_state, info = checked_estimate(result, x, skeleton, state)
        return gradient, new_state, _as_reported(info)

    def _weight(self, step: jax.Array) -> jax.Array:
        if self.weights is None:
            return jnp.ones(())
        weight = checks.scalar("weights", jnp.asarray(self.weights(step), float))
        return jnp.where(weight >= 0, weight, jnp.nan)

    def _evaluate(self, skeleton: Skeleton, carry: Carry) -> Tree:
        if (evaluate := self.evaluate) is None:
            return None

        def on_floats(x: Tree, skeleton: Skeleton, state: Any) -> Tree:
            return _as_reported(evaluate(skeleton.fill(x), state))

        arguments = (carry.params, skeleton, carry.estimator_state)
        # Like the problem's functions, it need not say how its products of sharded parameters are sharded.
        if sharding.shardings_in(carry.params):
            return mesh.with_automatic_axes(on_floats, *arguments)
        return on_floats(*arguments)


def most_cells(length: int, cell: int) -> int:
    """How many cells of a grid `length` steps in a row can touch."""
    return (length + cell - 2) // cell + 1


def _after(value: jax.Array, moved: Tree, x: Tree) -> Tree:
    """`moved`, computed only once the value is. Otherwise XLA keeps a copy of x for the value to read."""
    always = jnp.all((value == value) | jnp.isnan(value))
    return jax.tree.map(lambda new, old: jnp.where(always, new, old), moved, x)


def _as_reported(tree: Tree) -> Tree:
    return sharding.replicated(jax.tree.map(strongly_typed, tree), None)


def _drawn_from(first: jax.Array, draw: Traced, count: int) -> Callable[[jax.Array], Tree]:
    draws = batching.map_items(draw, first + jnp.arange(count, dtype=jnp.int32), count)
    return lambda step: trees.row(draws, step - first)


def _samples_vary(step: Traced) -> bool:
    info = jax.tree.unflatten(jax.tree.structure(step.shapes), step.dependencies(barriers=()))[1]
    return bool(info.samples) or step.calls_host()


def _block_length(draw: Traced, key: jax.Array) -> int:
    # Other generators give other numbers under vmap, and a host callback must run once, at its own step.
    if draw.calls_host() or "threefry" not in str(jax.random.key_impl(key)):
        return 1
    fitting = max(1, hardware.limits().block_bytes // draw.footprint())
    return 2 ** (fitting.bit_length() - 1)
