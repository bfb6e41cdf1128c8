"""Time the same calls on each kind of storage, at ten times the size and with many groups, and plots of 10⁶ cells.

python benchmarks/interfaces.py [storage] [growth] [groups] [plots]
"""

import io
import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
from matplotlib import pyplot
from scipy import sparse

import umifit as uf
from umifit_testing.benchmarking import get_simulated_droplet_data, measure_min_time, measure_peak_bytes

PLOTS_OF_FITS = (
    "diagnostics", "size_factors", "mean_variance", "dispersion", "zeros", "residuals", "qq", "residual_correlation",
    "bursting",
)  # fmt: skip


def benchmark_calls(label: str, adata: anndata.AnnData, **fit_options: str) -> None:
    """Print a table row of the times of size factors, two fits and diagnostics, and the peak memory of `fit_nb`."""
    fit_nb = partial(uf.tl.fit_nb, adata, **fit_options)
    calls = [
        partial(uf.pp.size_factors, adata),
        fit_nb,
        partial(uf.tl.diagnose, adata),
        partial(uf.tl.fit_telegraph, adata, intervals=None, **fit_options),
    ]
    times = " | ".join(f"{measure_min_time(call, 1):.2g} s" for call in calls)
    print(f"| {label} | {times} | {measure_peak_bytes(fit_nb) / 1e6:.0f} MB |", flush=True)


def benchmark_storage() -> None:
    """Print a row for each of CSR, CSC, dense, Dask and backed storage of 50,000 cells."""
    counts = get_simulated_droplet_data(50_000).X
    benchmark_calls("CSR", anndata.AnnData(counts))
    benchmark_calls("CSC", anndata.AnnData(counts.tocsc()))
    benchmark_calls("dense", anndata.AnnData(counts.toarray()))
    dask_counts = da.from_array(counts.tocsc(), chunks=(-1, 1000), asarray=False).persist()
    benchmark_calls("Dask, 1,000 genes a chunk", anndata.AnnData(dask_counts))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "counts.h5ad"
        anndata.AnnData(counts).write_h5ad(path)
        benchmark_calls("backed", anndata.read_h5ad(path, backed="r"))


def benchmark_scaling() -> None:
    """Print rows for 5,000 and 500,000 cells."""
    counts = get_simulated_droplet_data(50_000).X
    benchmark_calls("5,000 cells", anndata.AnnData(counts[:5000]))
    benchmark_calls("500,000 cells", anndata.AnnData(sparse.vstack([counts] * 10, format="csr")))


def benchmark_groups() -> None:
    """Print a row for 50,000 cells fitted in 20 groups."""
    adata = get_simulated_droplet_data(50_000)
    adata.obs["group"] = np.arange(adata.n_obs) % 20
    benchmark_calls("20 groups", adata, groupby="group")


def render_plot(name: str, adata: anndata.AnnData, options: dict[str, str]) -> None:
    """Draw `pl.<name>` of `adata` with `options`, save it to memory, and close it."""
    getattr(uf.pl, name)(adata, **options).figure.savefig(io.BytesIO(), dpi=150)
    pyplot.close("all")


def benchmark_plots() -> None:
    """Print the time to draw and save each plot of a fit to a million cells × 1,000 genes."""
    adata = get_simulated_droplet_data(1_000_000, 1000)
    adata.obs["batch"] = (np.arange(adata.n_obs) % 200).astype(str)
    for call in (uf.tl.fit_nb, uf.tl.fit_telegraph, uf.tl.diagnose):
        call(adata)
    gene = adata.var["nb_mean"].idxmax()
    cases = [(name, {}) for name in PLOTS_OF_FITS] + [("residuals", {"by": by}) for by in ("depth", "batch")]
    cases += [("gene_fit", {"genes": gene}), ("telegraph_profile", {"gene": gene})]
    for name, options in cases:
        seconds = measure_min_time(partial(render_plot, name, adata, options), 1)
        print(f"pl.{name} {options or ''}: {seconds:.2g} s", flush=True)


BENCHMARKS = {
    "storage": benchmark_storage,
    "growth": benchmark_scaling,
    "groups": benchmark_groups,
    "plots": benchmark_plots,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
