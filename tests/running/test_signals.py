"""Ctrl-C, SIGTERM and kills lose no work."""

import contextlib
import multiprocessing
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import textwrap
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.running.child import run
from tests.running.test_checkpoint import saves
from tests.running.test_data import assert_saw_each_item_once
from tests.running.test_data import run as run_on
from tests.support import KEY


@contextlib.contextmanager
def python(*arguments):
    """A process in a group of its own, as a cluster's job is."""
    options = {"cwd": pathlib.Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **options) as child:
        try:
            yield child
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def endless_run(folder, every):
    return python("-m", "tests.running.child", folder, 10**9, every)


def run_on_loader(folder, body, every=10**6):
    """`body` is that of a generator, which has given 50 items."""
    script = f"""
import itertools, multiprocessing, os, signal, subprocess, sys, time
from tests.running.test_data import run

def items():
    yield from range(50)
{textwrap.indent(textwrap.dedent(body), "    ")}

run(items(), 10**6, checkpoint=sys.argv[1], checkpoint_every=int(sys.argv[2]))
"""
    return python("-W", "ignore", "-c", script, folder, every)


def wait_for(condition, child):
    deadline = time.monotonic() + 240
    while not condition():
        assert child.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_resumes_bit_for_bit(folder):
    steps = max(saves(folder)) + 100
    chex.assert_trees_all_equal(run(steps, checkpoint=folder), run(steps), strict=True)
    assert [path.name[:5] for path in folder.iterdir() if path.is_dir()] == ["step_"] * 2


@pytest.mark.slow
def test_sigterm_saves_and_ends_the_process_whose_folder_nobody_else_could_use(tmp_path):
    with endless_run(tmp_path, every=10**9) as child:
        wait_for((tmp_path / "jaxcso.lock").exists, child)
        time.sleep(0.5)  # the file is made just before it is locked
        with pytest.raises(ValueError, match="another run is using"):
            run(1000, checkpoint=tmp_path)
        child.terminate()
        assert child.wait(timeout=120) == -signal.SIGTERM
    assert_resumes_bit_for_bit(tmp_path)


@pytest.mark.slow
def test_kills_at_random_moments_and_a_ctrl_c_lose_nothing(tmp_path):
    def has_saved_after(steps):
        return lambda: max(saves(tmp_path), default=0) > steps

    for delay in [None, *np.random.default_rng(0).uniform(0, 0.3, 3)]:
        with endless_run(tmp_path, every=250) as child:
            wait_for(has_saved_after(max(saves(tmp_path), default=0)), child)
            wait_for(lambda: any(tmp_path.glob("unfinished_*")), child) if delay is None else time.sleep(delay)
    with endless_run(tmp_path, every=250) as child:
        wait_for(has_saved_after(max(saves(tmp_path))), child)
        child.send_signal(signal.SIGINT)
        assert int(child.communicate(timeout=60)[0]) == max(saves(tmp_path))
    assert_resumes_bit_for_bit(tmp_path)


LOADERS = {
    "slow": """
        print(flush=True)
        for t in itertools.count(50):
            time.sleep(0.5)
            yield t
    """,
    "hanging": """
        print(flush=True)
        time.sleep(600)
    """,
    "raising when its worker dies, as PyTorch's does": """
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        signal.signal(signal.SIGCHLD, lambda *_: worker.poll() and 1 / 0)
        print(flush=True)
        for t in itertools.count(50):
            time.sleep(0.001)
            yield t
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("loader", LOADERS)
def test_sigterm_to_the_whole_job_saves_whatever_the_loader_does(loader, tmp_path):
    with run_on_loader(tmp_path, LOADERS[loader]) as child:
        child.stdout.readline()
        time.sleep(0.2)
        os.killpg(child.pid, signal.SIGTERM)
        assert child.wait(timeout=60) == -signal.SIGTERM
    (saved,) = saves(tmp_path)
    assert_saw_each_item_once(run_on(range(10**6), saved + 8, checkpoint=tmp_path), saved + 8)


@pytest.mark.slow
def test_a_forked_worker_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    body = """
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with run_on_loader(tmp_path, body, every=10) as child:
        assert child.wait(timeout=240) == -signal.SIGKILL
        assert_saw_each_item_once(run_on(range(100), checkpoint=tmp_path), 100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_has_none_of_our_handlers(tmp_path):
    def exit_with_whether_default():
        os._exit(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)

    def callback(row, result):
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        worker.start(), worker.join()

    worker = multiprocessing.get_context("fork").Process(target=exit_with_whether_default)
    run_on(range(8), 8, checkpoint=tmp_path, callback=callback)
    assert worker.exitcode == 1


def test_ctrl_c_in_a_plain_run_leaves_a_result_to_resume(interruptible):
    def estimate(key, x, state):
        jax.debug.callback(lambda x: os.kill(os.getpid(), signal.SIGINT) if x == 40 else None, x)
        return jnp.ones(()), state, jaxcso.Info(x, 1)

    estimator, optimizer = jaxcso.Estimator(lambda x: (), estimate), optax.sgd(-1.0)
    with pytest.raises(jaxcso.Interrupted, match="resume=") as caught:
        jaxcso.run(estimator, optimizer, 0.0, key=KEY, steps=10**5)
    partial = pickle.loads(pickle.dumps(caught.value)).result
    assert 40 < partial.steps == partial.params < 10_000
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = jaxcso.run(estimator, optimizer, 0.0, key=KEY, steps=partial.steps + 5, resume=partial)
    assert resumed.params == partial.steps + 5
