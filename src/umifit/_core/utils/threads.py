"""Ordered parallel maps that show progress and stop on Ctrl-C, and the division of work into tasks."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from numbers import Integral

import numpy as np
from tqdm import tqdm

from .arrays import Floats, Ints

PROGRESS_DELAY_SECONDS = 2.0  # shorter work shows no progress bar
_MIN_PARALLEL_BUDGET_FRACTION = 1 / 16  # less work than this fraction of one task's budget does not repay a thread pool


class _ProgressBar(tqdm):
    """A progress bar without tqdm's monitor thread, which would outlive the call and make a later fork unsafe."""

    monitor_interval = 0


def resolve_n_threads(n_jobs: int | None) -> int:
    """Return the number of threads for `n_jobs`: None or −1 means all available cores, and −2 all but one."""
    if n_jobs is None:
        n_jobs = -1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of threads, or None for all cores, not {n_jobs!r}.")
    if n_jobs > 0:
        return int(n_jobs)
    n_cores = os.process_cpu_count() or 1
    return max(n_cores + 1 + n_jobs, 1)


def _is_stderr_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook's output, where a progress bar can redraw itself."""
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel."))


def iter_with_progress[Result](results: Iterator[Result], n_results: int, label: str) -> Iterator[Result]:
    """Yield `results`, with a progress bar named `label` after `PROGRESS_DELAY_SECONDS` if stderr is interactive."""
    start_time = time.monotonic()
    for n_done, result in enumerate(results, 1):
        yield result
        is_slow = time.monotonic() - start_time > PROGRESS_DELAY_SECONDS
        if n_done < n_results and is_slow and _is_stderr_interactive():
            yield from _ProgressBar(results, desc=label, total=n_results, initial=n_done, leave=False, unit="task")


def map_in_threads[Task, Result](
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    *,
    n_jobs: int | None,
    label: str,
    tasks_ahead: int = 8,
    stop_event: threading.Event | None = None,
) -> Iterator[Result]:
    """Yield `function(task)` for each of `tasks`, in order, from `n_jobs` threads. `label` names the progress bar.

    At most `tasks_ahead` tasks per thread are submitted beyond the one being consumed, which bounds the memory held by
    results. An interrupt or an error cancels the tasks that have not started, sets `stop_event` for long tasks to poll,
    and waits for the running ones. A single task runs in the calling thread.
    """
    n_threads = resolve_n_threads(n_jobs)
    if len(tasks) == 1:
        return map(function, tasks)

    def iter_results() -> Iterator[Result]:
        """Yield the results from a new pool. Threads do not survive a fork, so a shared pool would hang in a child."""
        pool = ThreadPoolExecutor(n_threads)
        try:
            yield from pool.map(function, tasks, buffersize=tasks_ahead * n_threads)
        finally:
            if stop_event is not None:
                stop_event.set()
            pool.shutdown(cancel_futures=True)

    return iter_with_progress(iter_results(), len(tasks), label)


def run_in_threads[Task](
    function: Callable[[Task], object], tasks: Sequence[Task], *, n_jobs: int | None, label: str
) -> None:
    """Call `function(task)` for its side effects on each of `tasks`, as :func:`map_in_threads` does, and wait."""
    for _ in map_in_threads(function, tasks, n_jobs=n_jobs, label=label):
        pass


def split_by_cost(costs: Floats | Ints, budget: float) -> list[slice]:
    """Split items greedily into consecutive slices whose `costs` sum to at most `budget`, or that hold one item."""
    cumulative_costs = np.cumsum(costs)
    slices = []
    start = 0
    while start < len(costs):
        cost_limit = cumulative_costs[start] - costs[start] + budget
        stop = max(int(np.searchsorted(cumulative_costs, cost_limit, side="right")), start + 1)
        slices.append(slice(start, stop))
        start = stop
    return slices


def split_by_equal_cost(costs: Floats | Ints, budget: float) -> list[slice]:
    """Split items into consecutive slices whose `costs` have nearly equal sums of at most about `budget`.

    The number of slices is even where the items allow, to balance two threads. Very little work stays in one slice.
    """
    total_cost = costs.sum()
    if total_cost < budget * _MIN_PARALLEL_BUDGET_FRACTION:
        return [slice(0, len(costs))] if len(costs) else []
    n_slices = 2 * np.ceil(total_cost / (2 * budget))
    item_midpoints = np.cumsum(costs) - costs / 2
    inner_boundaries = item_midpoints.searchsorted(total_cost * np.arange(1, n_slices) / n_slices)
    boundaries = np.unique(np.r_[0, inner_boundaries, len(costs)])
    return [slice(start, stop) for start, stop in pairwise(boundaries.tolist())]
