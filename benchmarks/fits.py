"""Time the fits and diagnostics against other tools. Needs R with glmGamPoi, and the real data.

python benchmarks/fits.py [nb] [scale] [telegraph] [growth] [startup]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import anndata
import numpy as np
from scipy import optimize, sparse, special
from threadpoolctl import threadpool_limits

import umifit as uf
from umifit._bursting import fit as telegraph_fit
from umifit_testing.benchmarking import (
    get_simulated_droplet_data,
    measure_min_time,
    measure_peak_bytes,
    print_timing_row,
    run_r_script,
)
from umifit_testing.support import read_dataset

GLMGAMPOI_SCRIPT = """
s <- colSums(counts) / mean(colSums(counts)); invisible(loadNamespace("glmGamPoi"));
cat(system.time(glmGamPoi::glm_gp(counts, size_factors = s, overdispersion_shrinkage = FALSE,
    do_cox_reid_adjustment = FALSE, on_disk = FALSE))[["elapsed"]])
""".replace("\n", " ")
STARTUP_SCRIPT = """
import time, anndata, numba
start = time.perf_counter()
import umifit as uf
import_seconds = time.perf_counter() - start
adata = uf.datasets.simulate_nb()
del adata.obs["size_factors"]
start = time.perf_counter()
uf.tl.fit_nb(adata)
print(import_seconds, time.perf_counter() - start)
"""


def benchmark_pbmc3k() -> None:
    """Print the times of `fit_nb`, against glmGamPoi's, and of `diagnose` and `fit_telegraph` on pbmc3k."""
    adata = read_dataset("pbmc3k")
    (glmgampoi_seconds,) = run_r_script(GLMGAMPOI_SCRIPT, adata.X[:, np.ravel(adata.X.sum(0)) > 0])
    seconds = measure_min_time(lambda: uf.tl.fit_nb(adata), 10)
    print_timing_row("`fit_nb`, pbmc3k", seconds, "glmGamPoi", glmgampoi_seconds)
    print_timing_row("`diagnose`, pbmc3k", measure_min_time(lambda: uf.tl.diagnose(adata)))
    print_timing_row("`fit_telegraph`, pbmc3k", measure_min_time(lambda: uf.tl.fit_telegraph(adata), 1))


def benchmark_droplets() -> None:
    """Print the times on 50,000 simulated droplets against one column sum, and the peak memory of `fit_nb`."""
    adata = get_simulated_droplet_data(50_000)
    sum_seconds = measure_min_time(lambda: adata.X.sum(0))
    print(f"50,000 × 20,000, {adata.X.nnz:,} non-zeros")

    def fit_with_size_factors() -> None:
        """Run `fit_nb` without stored size factors, so that it computes them."""
        adata.obs.drop(columns="size_factors", errors="ignore", inplace=True)
        uf.tl.fit_nb(adata)

    for label, call, repeats in (
        ("`size_factors`", partial(uf.pp.size_factors, adata), 5),
        ("`fit_nb`", partial(uf.tl.fit_nb, adata), 5),
        ("`fit_nb` with its size factors", fit_with_size_factors, 5),
        ("`diagnose`", partial(uf.tl.diagnose, adata), 5),
        ("`fit_telegraph`", partial(uf.tl.fit_telegraph, adata), 1),
    ):
        print_timing_row(label, measure_min_time(call, repeats), "`X.sum(0)`", sum_seconds)
    matrix_bytes = adata.X.data.nbytes + adata.X.indices.nbytes
    peak_bytes = measure_peak_bytes(fit_with_size_factors)
    print(f"`fit_nb` allocates at most {peak_bytes / 1e6:.0f} MB beside a matrix of {matrix_bytes / 1e6:.0f} MB")


def estimate_rates_by_moments(counts: np.ndarray) -> np.ndarray:
    """Return Peccoud and Ycart's (1995) moment estimates of k_on, k_off and k_syn, which may be negative or NaN."""
    m1, m2, m3 = (special.poch(counts - order + 1, order).mean() for order in (1, 2, 3))  # factorial moments
    r1 = m1
    r2 = m2 / m1
    r3 = m3 / m2
    d1 = r1 * r2 - 2 * r1 * r3 + r2 * r3
    d2 = r1 - 2 * r2 + r3
    return np.array([2 * r1 * (r3 - r2) / d1, 2 * (r2 - r1) * (r1 - r3) * (r3 - r2) / (d1 * d2), -d1 / d2])


def fit_telegraph_by_quadrature(counts: np.ndarray) -> float:
    """Return the maximum telegraph log-likelihood of one gene's `counts`, by the baseline method.

    That is a 50-node Gauss-Jacobi rule for every cell, optimized by L-BFGS-B with numerical gradients.
    """
    log_factorial = special.gammaln(counts + 1)[:, None]

    def compute_negative_loglik(rates: np.ndarray) -> float:
        """Return minus the log-likelihood of `counts` at `rates`."""
        k_on, k_off, k_syn = rates
        nodes, weights = special.roots_jacobi(50, k_off - 1, k_on - 1)
        mean = k_syn * (1 + nodes) / 2
        poisson_pmf = np.exp(counts[:, None] * np.log(mean) - mean - log_factorial)
        return -np.log(poisson_pmf @ weights / weights.sum() + 1e-300).sum()

    initial_rates = estimate_rates_by_moments(counts)
    if not (initial_rates > 0).all():
        initial_rates = np.full(3, 10.0)
    bounds = [(1e-3, 1e3), (1e-3, 1e3), (1, 1e4)]
    return -optimize.minimize(compute_negative_loglik, initial_rates, method="L-BFGS-B", bounds=bounds).fun


def benchmark_telegraph() -> None:
    """Print the CPU time for each gene of `fit_telegraph` against that of the quadrature baseline."""
    adata = read_dataset("larsson2019_fibroblast_cast")
    gene_counts = [counts[~np.isnan(counts)] for counts in adata.X.T[::20].astype(np.float64)]
    with threadpool_limits(1), np.errstate(all="ignore"):
        total_seconds = measure_min_time(
            lambda: [fit_telegraph_by_quadrature(counts) for counts in gene_counts], 1, time.process_time
        )
    baseline_seconds = total_seconds / len(gene_counts)
    cases = {
        "with size factors and intervals": {},
        "with size factors": {"intervals": None},
        "with neither": {"intervals": None, "size_factors": None},
    }
    for label, options in cases.items():
        seconds = measure_min_time(partial(uf.tl.fit_telegraph, adata, **options), 2, time.process_time) / adata.n_vars
        print_timing_row(f"`fit_telegraph` {label}, CPU time a gene", seconds, "quadrature", baseline_seconds)


def wrap_with_timer(function: Callable[..., object], durations: list[float]) -> Callable[..., object]:
    """Return a wrapper of `function` that appends the seconds of each call to `durations`."""

    def call_with_timer(*arguments: object, **options: object) -> object:
        """Call `function`, and record its duration."""
        start = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - start)
        return result

    return call_with_timer


def benchmark_telegraph_scaling() -> None:
    """Print the total time of `fit_telegraph`, and its time in the per-gene optimizers, at 10,000 and 500,000 cells."""
    counts = get_simulated_droplet_data(50_000).X[:, ::4]
    for matrix in (counts[:10_000], sparse.vstack([counts] * 10, format="csr")):
        adata = anndata.AnnData(matrix)
        total_seconds = measure_min_time(partial(uf.tl.fit_telegraph, adata), 1)
        durations: list[float] = []
        wrappers = {
            name: wrap_with_timer(getattr(telegraph_fit, name), durations)
            for name in ("maximize_telegraph_loglik", "trace_profiles")
        }
        with mock.patch.multiple(telegraph_fit, **wrappers):
            uf.tl.fit_telegraph(adata)
        label = f"`fit_telegraph`, {adata.n_obs:,} cells × {adata.n_vars:,} genes"
        print_timing_row(label, total_seconds, "`X.sum(0)`", measure_min_time(partial(matrix.sum, 0)))
        print_timing_row("the genes' fits and intervals, summed over threads", sum(durations))


def benchmark_startup() -> None:
    """Print the time of a process's first `fit_nb`, with an empty and a filled kernel cache, and of the import."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        for label in ("first ever `fit_nb`, which compiles", "first `fit_nb` of a later process"):
            command = [sys.executable, "-c", STARTUP_SCRIPT]
            result = subprocess.run(command, env=environment, check=True, capture_output=True)
            import_seconds, fit_seconds = map(float, result.stdout.split())
            print_timing_row(label, fit_seconds)
    print_timing_row("`import umifit`, after anndata and numba", import_seconds)


BENCHMARKS = {
    "nb": benchmark_pbmc3k,
    "scale": benchmark_droplets,
    "telegraph": benchmark_telegraph,
    "growth": benchmark_telegraph_scaling,
    "startup": benchmark_startup,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
