"""Timing, memory and synthetic data for the benchmarks."""

import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import anndata
import numpy as np
from scipy import sparse

import umifit as uf


def measure_time(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the duration of one run of `call`, in seconds of `clock`."""
    start = clock()
    call()
    return clock() - start


def measure_min_time(
    call: Callable[[], object], repeats: int = 5, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the minimum duration of `repeats` runs of `call`, in seconds of `clock`, after one warm-up run."""
    call()
    return min(measure_time(call, clock) for _ in range(repeats))


def measure_peak_bytes(call: Callable[[], object]) -> int:
    """Return the peak memory that `call` allocates, in bytes. Kernels allocate none, so tracemalloc sees all of it."""
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def get_simulated_droplet_data(n_cells: int, n_genes: int = 20_000) -> anndata.AnnData:
    """Return droplet-like counts, about 9% non-zero, with no size factors; cache them in the temporary directory."""
    path = Path(tempfile.gettempdir()) / f"umifit_droplets_{n_cells}_{n_genes}.h5ad"
    if not path.exists():
        mean = np.random.default_rng(0).lognormal(-3.6, 2.0, n_genes)
        simulated = uf.datasets.simulate_nb(n_cells, n_genes, mean=mean, dispersion=0.3, depth_sd=0.5)
        anndata.AnnData(simulated.X).write_h5ad(path)
    return anndata.read_h5ad(path)


def run_r_script(script: str, counts: sparse.spmatrix) -> list[float]:
    """Run the R code `script` with `counts` (cells × genes) as a dense genes × cells matrix of that name.

    Return the numbers that the script prints.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "counts.bin"
        counts.astype(np.int32).toarray().tofile(path)
        read_statement = f'counts <- matrix(readBin("{path}", "integer", {np.prod(counts.shape)}), {counts.shape[1]})'
        result = subprocess.run(
            ["Rscript", "-e", read_statement, "-e", script], check=True, capture_output=True, text=True
        )
    return [float(word) for word in result.stdout.split()]


def print_timing_row(
    label: str, seconds: float, baseline_label: str = "", baseline_seconds: float | None = None
) -> None:
    """Print a Markdown table row with `label`, `seconds` and, if given, the baseline's time and the ratio."""
    ratio = ""
    if baseline_seconds is not None:
        if baseline_seconds > 10 * seconds:
            ratio = f"{baseline_seconds / seconds:,.0f} times faster"
        else:
            ratio = f"{seconds / baseline_seconds:.1f} times"
        baseline_label = f"{baseline_label}, {baseline_seconds:.3g} s"
    print(f"| {label} | {seconds:.3g} s | {baseline_label} | {ratio} |", flush=True)
