"""Sequences of batches, and passes over data."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import strategies
from jax.experimental import sparse

import jaxcso
from tests.support import KEY, assert_close, descent, estimate


def rows_of(sampler, steps, key=KEY):
    return np.asarray(jax.jit(jax.vmap(sampler.sample, (None, 0)))(key, np.asarray(steps, np.int32)))


@pytest.mark.slow
@hypothesis.settings(max_examples=5)
@hypothesis.given(strategies.integers(1, 300), strategies.floats(0, 1))
def test_every_pass_gives_each_row_once_whatever_the_remainder(rows, share):
    batch_size = max(1, round(share * rows))
    stream = rows_of(jaxcso.epochs(np.arange(rows), batch_size), range(3 * rows // batch_size + 1)).ravel()
    passes = stream[: 3 * rows].reshape(3, rows)
    assert (np.sort(passes) == np.arange(rows)).all()
    assert rows < 10 or len({tuple(order) for order in passes}) == 3


def test_all_orders_of_five_rows_are_equally_likely():
    orders = rows_of(jaxcso.epochs(np.arange(5), 5), range(24_000))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_the_stored_order_holds_where_step_times_batch_size_overflows():
    step = 2**31 - 2
    expected = (step * 77 + np.arange(77)) % 1009
    assert (rows_of(jaxcso.epochs(np.arange(1009), 77, shuffle=False), [step])[0] == expected).all()


@pytest.mark.slow
def test_a_batch_costs_its_own_size_and_keeps_its_structure():
    def needed(rows):
        program = jax.jit(lambda data: jaxcso.epochs(data, 4).sample(KEY, 3)).lower(jnp.zeros(rows)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert needed(10**6) == needed(10**3)
    batch = jaxcso.epochs({"rows": sparse.BCOO.fromdense(jnp.eye(6), n_batch=1), "id": np.arange(6)}, 2).sample(KEY, 1)
    assert_close(batch["rows"].todense(), np.eye(6)[batch["id"]])


def sequences(build, outer_steps=3):
    """The steps that each sequence's batches had, for each level, in order of first use."""
    seen = {"inner": {}, "outer": {}}

    def sampler(level):
        def note(key, step):
            seen[level].setdefault(tuple(key.tolist()), set()).add(int(step))

        return jaxcso.Indexed(lambda key, step: jax.debug.callback(note, jax.random.key_data(key), step))

    problem = jaxcso.BilevelProblem(
        lambda x, y, _: (y - x) ** 2,
        lambda x, y, _: y**2,
        lambda x: 0.0,
        sample_inner=sampler("inner"),
        sample_outer=sampler("outer"),
    )
    jax.jit(lambda: jaxcso.run(build(problem), optax.sgd(0.0), 1.0, key=KEY, steps=outer_steps).params)().item()
    jax.effects_barrier()
    return [sorted(sorted(steps) for steps in seen[level].values()) for level in seen]


def counting(*lengths):
    return [list(range(length)) for length in sorted(lengths)]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, (1, 2, 4) * 3),
        ({"warm_start": True}, (3, 6, 12)),
        ({"warm_start": True, "restart_every": 2}, (2, 4, 8, 1, 2, 4)),
    ],
    ids=["cold", "warm", "restarted"],
)
def test_each_use_is_a_sequence_of_its_own(options, lengths):
    inner, outer = sequences(lambda problem: jaxcso.stocbio(problem, descent(4, **options), steps=2, step_size=0.1))
    assert (inner, outer) == (counting(*lengths), counting(3))


def test_a_single_loop_goes_on_through_both_sequences():
    assert sequences(lambda problem: jaxcso.soba(problem, step_size=0.1)) == [counting(3), counting(3)]


@pytest.mark.slow
def test_product_batches_over_epochs_give_the_full_data_hypergradient():
    rows = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)

    def build(sampler, **options):
        def inner_loss(x, y, batch):
            return jnp.mean(((rows if batch is None else batch) @ (y - x * x)) ** 2) + y @ y

        def outer_loss(x, y, batch):
            return jnp.mean(jnp.exp((rows if batch is None else batch) @ y))

        problem = jaxcso.BilevelProblem(
            inner_loss, outer_loss, jnp.zeros_like, sample_inner=sampler, sample_outer=sampler
        )
        return jaxcso.aid(problem, jaxcso.Solver(lambda x, y0, batch: x / 2), steps=5, inexact=True, **options)

    whole, parts = (
        estimate(one, np.ones(3)) for one in (build(None), build(jaxcso.epochs(rows, 4), product_batches=3))
    )
    assert_close((parts[0], parts[2].value), (whole[0], whole[2].value))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("batch_size is 4, but data has 3 rows", lambda: jaxcso.epochs(np.ones(3), 4)),
        (r"share a non-empty leading axis.*\(3,\), \(4,\)", lambda: jaxcso.epochs((np.ones(3), np.ones(4)), 2)),
        (r"sample is called as sample\(key, step\)", lambda: jaxcso.Indexed(lambda key: 0)),
    ],
)
def test_mistake(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


WINDOW = jnp.arange(12.0).reshape(4, 3)


def on_batches(sample, level="inner"):
    return jaxcso.BilevelProblem(
        lambda x, y, batch: jnp.sum((y - x * (1 if batch is None else batch)) ** 2),
        lambda x, y, batch: y,
        jnp.zeros_like,
        **{f"sample_{level}": jaxcso.Indexed(sample)},
    )


def ended(sample, level="inner", steps=4, **options):
    """For each of three outer steps, whether it fails for want of batches."""
    estimator = jaxcso.itd(on_batches(sample, level), jaxcso.InnerLoop(optax.sgd(0.1), steps, **options))
    step, state, flags = jax.jit(estimator.estimate), estimator.init(1.0), []
    for _ in range(3):
        gradient, state, info = step(KEY, 1.0, state)
        flags.append(bool((info.doubts or {}).get("batches_ended", False)))
        assert np.isnan(gradient) == flags[-1]
    return flags


@pytest.mark.parametrize(
    "sample",
    [
        lambda key, step: WINDOW[step],
        lambda key, step: WINDOW.T[:, step] + jax.random.normal(jax.random.fold_in(key, step)),
        lambda key, step: jnp.take(WINDOW, step, axis=0),
        lambda key, step: jax.lax.dynamic_slice_in_dim(WINDOW.ravel(), 3 * step, 3),
        lambda key, step: WINDOW.ravel()[3 * step + jnp.arange(3)],
    ],
)
def test_a_step_fails_once_its_window_has_run_out(sample):
    assert ended(sample, steps=2, warm_start=True) == [False, False, True]


def test_a_cold_solve_and_an_outer_sequence_can_run_out():
    assert ended(lambda key, step: WINDOW[step]) == [False] * 3
    assert ended(lambda key, step: WINDOW[step], steps=5) == [True] * 3
    assert ended(lambda key, step: WINDOW[:2][step], "outer") == [False, False, True]
    problem, inner = on_batches(lambda key, step: WINDOW[step]), jaxcso.InnerLoop(optax.sgd(0.1), 5)
    for solve in (jaxcso.solve_inner, lambda *arguments: jaxcso.argmin(*arguments, steps=1, inexact=True)):
        with pytest.raises(jaxcso.Failed, match="read past the end"):
            solve(problem, inner, 1.0, KEY)


def test_a_sampler_that_ignores_step_is_refused_unless_it_is_meant():
    def sample(key, step):
        return jax.random.choice(key, WINDOW)

    inner = jaxcso.InnerLoop(optax.sgd(1 / 6), 3)
    for level in ("inner", "outer"):
        with pytest.raises(ValueError, match=f"sample_{level} is an Indexed that ignores step"):
            jaxcso.itd(on_batches(sample, level), inner).init(1.0)
    with pytest.raises(ValueError, match="ignores step"):
        jaxcso.solve_inner(on_batches(sample), inner, 1.0, KEY)
    y = jaxcso.solve_inner(on_batches(jaxcso.deterministic(sample)), inner, 1.0, KEY)
    assert np.isclose(y, WINDOW.mean(1)).any()


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        (lambda key, step: WINDOW[step % 4], {}),
        (lambda key, step: WINDOW[jnp.where(step < 4, step, 0)], {}),
        (lambda key, step: WINDOW[jnp.minimum(step, 3)], {}),
        (lambda key, step: WINDOW[jax.random.randint(jax.random.fold_in(key, step), (), 0, 4)], {}),
        (lambda key, step: jnp.tile(WINDOW, (50, 1))[step], {}),
        (lambda key, step: WINDOW[step], {"restart_every": 1}),
        (jaxcso.epochs(WINDOW, 1).sample, {}),
    ],
)
def test_a_sequence_that_lasts_does_not_fail(sample, options):
    assert ended(sample, warm_start=True, **options) == [False] * 3
