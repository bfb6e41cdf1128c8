"""Parallel calls are deterministic, show progress, stop on Ctrl-C, and work in threads and forked processes."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr

import pytest

import umifit as uf
from umifit._core.utils import threads
from umifit_testing.support import (
    assert_annotations_close,
    capture_annotation_state,
    make_small_adata,
    run_fits_and_diagnostics,
)


@pytest.mark.usefixtures("tiny_tiles")
def test_results_are_bit_identical_for_any_number_of_threads():
    serial = make_small_adata()
    parallel = make_small_adata()
    for adata, n_jobs in ((serial, 1), (parallel, 5)):
        uf.tl.fit_nb(adata, n_jobs=n_jobs)
        uf.tl.fit_telegraph(adata, n_jobs=n_jobs)
        uf.tl.diagnose(adata, n_jobs=n_jobs)
    assert serial.var.equals(parallel.var)
    assert serial.obs.equals(parallel.obs)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize(
    ("stream_attributes", "delay", "is_shown"),
    [
        ({"isatty": lambda _: True}, 0, True),
        ({"isatty": lambda _: True}, 1e9, False),
        ({"__module__": "ipykernel.iostream"}, 0, True),
        ({}, 0, False),
    ],
    ids=["terminal", "terminal, short call", "notebook", "log file"],
)
def test_progress_is_shown_for_long_work_on_an_interactive_stream(stream_attributes, delay, is_shown, monkeypatch):
    monkeypatch.setattr(threads, "PROGRESS_DELAY_SECONDS", delay)
    with redirect_stderr(type("Stream", (io.StringIO,), stream_attributes)()) as stream:
        uf.tl.fit_nb(make_small_adata())
    assert "Reading counts" in stream.getvalue() if is_shown else stream.getvalue() == ""


def test_ctrl_c_stops_a_fit_and_does_not_modify_the_data(monkeypatch):
    from umifit._bursting import optimizer

    started_tasks = []

    def interrupt_on_first_call(*_):
        """Simulate a slow task, and send SIGINT to the main thread from the first call."""
        started_tasks.append(True)
        if len(started_tasks) == 1:
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    monkeypatch.setattr(optimizer, "_run_multistart_search", interrupt_on_first_call)
    monkeypatch.setattr(optimizer, "_TERMS_PER_TASK", 1)
    adata = make_small_adata(n_genes=200)
    original_state = capture_annotation_state(adata)
    n_threads = threading.active_count()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        uf.tl.fit_telegraph(adata, n_jobs=2)
    signal.signal(signal.SIGINT, previous_handler)
    assert len(started_tasks) < 50
    assert capture_annotation_state(adata) == original_state
    assert threading.active_count() == n_threads


def test_map_in_threads_keeps_order_and_bounds_its_look_ahead():
    started_tasks = []

    def record_task(task):
        """Append `task` to `started_tasks`, and return it."""
        started_tasks.append(task)
        return task

    results = threads.map_in_threads(record_task, range(100), n_jobs=2, label="Testing", tasks_ahead=3)
    for index, result in enumerate(results):
        assert result == index
        assert len(started_tasks) <= index + 1 + 2 * 3
    assert len(started_tasks) == 100


def test_an_error_in_a_task_cancels_pending_tasks_and_signals_running_ones():
    stop_event = threading.Event()
    was_signaled = []

    def run_task(task):
        """Fail in task 0. In the others, record whether `stop_event` is set before a timeout."""
        if task == 0:
            raise RuntimeError("Task 0 failed.")
        was_signaled.append(stop_event.wait(timeout=10))
        time.sleep(0.2)  # the pending tasks are canceled meanwhile

    with pytest.raises(RuntimeError, match="Task 0 failed"):
        list(threads.map_in_threads(run_task, range(100), n_jobs=2, label="Testing", stop_event=stop_event))
    assert stop_event.is_set()
    assert all(was_signaled)
    assert len(was_signaled) <= 2


def test_concurrent_calls_from_threads_give_the_same_results():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(run_fits_and_diagnostics, [make_small_adata() for _ in range(3)])
    for other in others:
        assert_annotations_close(other, first)


FORK_SCRIPT = """
import multiprocessing, umifit as uf
def fit_total_loglik(seed):
    return uf.tl.fit_nb(uf.datasets.simulate_nb(2000, 500, rng=seed), copy=True).var["nb_loglik"].sum()
expected = fit_total_loglik(1)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(fit_total_loglik, [1, 1]) == [expected, expected]
"""

NO_CACHE_SCRIPT = """
from numba.core import caching
def raise_permission_error(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = raise_permission_error
import umifit as uf
adata = uf.datasets.simulate_nb()
uf.pp.size_factors(adata)
assert abs(adata.obs["size_factors"].mean() - 1) < 1e-12
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("script", [FORK_SCRIPT, NO_CACHE_SCRIPT], ids=["forked workers", "no writable cache"])
def test_calls_work_after_a_fork_and_without_a_writable_cache(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
