"""Compare gene selection, PCA and pooling with scanpy and scran. Needs R with scran, and the real data.

python benchmarks/preprocessing.py [accuracy] [recovery] [fits] [small] [medium] [large] [storage]
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import scanpy
from scipy import linalg, sparse
from sklearn.neighbors import NearestNeighbors

import umifit as uf
from umifit_testing.benchmarking import (
    get_simulated_droplet_data,
    measure_min_time,
    measure_peak_bytes,
    measure_time,
    print_timing_row,
    run_r_script,
)
from umifit_testing.support import read_dataset

SCRAN_SCRIPT = """
library(Matrix); counts <- as(counts, "dgCMatrix"); clusters <- scan("{}", quiet = TRUE);
invisible(scran::calculateSumFactors(counts[, 1:150]));
seconds <- system.time(factors <- scran::calculateSumFactors(counts, clusters = clusters))[["elapsed"]];
cat(seconds, format(factors, digits = 12))
""".replace("\n", " ")
# The number of cells of each type, the library size, and the fraction of genes that the last type upregulates.
RECOVERY_SETTINGS = [(500, 2000, 0.2), (500, 2000, 0.05), (500, 300, 0.2), (30, 2000, 0.2), (500, 2000, 0)]

select_genes_with_scanpy = partial(scanpy.experimental.pp.highly_variable_genes, n_top_genes=2000)
run_scanpy_pca = scanpy.experimental.pp.normalize_pearson_residuals_pca
compute_pooled_size_factors = partial(uf.pp.size_factors, method="pooling")


def read_clustered_pbmc3k() -> anndata.AnnData:
    """Read pbmc3k with eight clusters in `obs["cluster"]`: each type of over 100 cells, and the other 108 cells."""
    adata = read_dataset("pbmc3k")
    cell_types = adata.obs["cell_type"].astype(object)
    is_frequent = cell_types.map(cell_types.value_counts()) > 100
    adata.obs["cluster"] = pd.factorize(cell_types.where(is_frequent, "other"))[0]
    return adata


def run_scran(adata: anndata.AnnData) -> tuple[float, np.ndarray]:
    """Return scran's time in seconds and its pooled size factors, for the clusters in `obs["cluster"]`."""
    with tempfile.TemporaryDirectory() as directory:
        clusters_path = Path(directory, "clusters")
        np.savetxt(clusters_path, adata.obs["cluster"], fmt="%d")
        seconds, *factors = run_r_script(SCRAN_SCRIPT.format(clusters_path), adata.X)
    return seconds, np.array(factors)


def benchmark_accuracy() -> None:
    """Print the differences on pbmc3k from scanpy's gene selection, from a dense SVD, and from scran's size factors."""
    adata = read_clustered_pbmc3k()
    adata.X = adata.X.astype(np.float64)  # scanpy sums in the type of the matrix
    scanpy_adata = adata.copy()
    select_genes_with_scanpy(scanpy_adata)
    uf.pp.pca(adata)
    ratio = (adata.var["residual_variances"] / scanpy_adata.var["residual_variances"]).dropna()
    is_selected = adata.var["highly_variable"].to_numpy()
    n_different = (is_selected != scanpy_adata.var["highly_variable"]).sum()
    print(f"variances: {abs(ratio - 1).max():.1e}; {n_different} genes differ")

    counts = adata.X[:, is_selected].toarray()
    library_sizes = np.ravel(adata.X.sum(1))
    mean = np.outer(library_sizes, counts.sum(axis=0) / library_sizes.sum())
    residuals = ((counts - mean) / np.sqrt(mean + 0.01 * mean**2)).clip(-np.sqrt(adata.n_obs), np.sqrt(adata.n_obs))
    _, singular_values, right_vectors = np.linalg.svd(residuals - residuals.mean(axis=0), full_matrices=False)
    variance_error = abs(adata.uns["pca"]["variance"] * (adata.n_obs - 1) / singular_values[:50] ** 2 - 1).max()
    max_angle = linalg.subspace_angles(right_vectors[:50].T, adata.varm["PCs"][is_selected]).max()
    print(f"PCA: variance {variance_error:.1e}, angle {max_angle:.1e}")

    _, scran_factors = run_scran(adata)
    renamed = adata.copy()
    renamed.obs_names = np.random.default_rng(0).permutation(adata.obs_names)
    for label, data in (("pooling", adata), ("pooling with ties broken otherwise", renamed)):
        compute_pooled_size_factors(data, groupby="cluster")
        error = abs(data.obs["size_factors"] / scran_factors - 1)
        print(f"{label}: median {error.median():.1e}, worst {error.max():.1e}, {(error < 0.01).mean():.1%} within 1%")


def benchmark_recovery() -> None:
    """Print sd(log(estimate / true size factor)) for library sizes, and for pooling with and without known types.

    The three simulated cell types upregulate fivefold none, half and all of a setting's fraction of the genes.
    """
    for n_cells_per_type, library_size, upregulated_fraction in RECOVERY_SETTINGS:
        rng = np.random.default_rng(0)
        cell_type = np.repeat(np.arange(3), n_cells_per_type)
        mean = rng.lognormal(0, 1.6, 4000)
        true_factors = rng.lognormal(0, 0.5, len(cell_type))
        fold_changes = np.where(rng.random((3, 4000)) < np.linspace(0, upregulated_fraction, 3)[:, None], 5, 1)
        rates = (fold_changes * mean * library_size / mean.sum())[cell_type] * true_factors[:, None]
        adata = anndata.AnnData(sparse.csr_array(rng.poisson(rates * rng.gamma(10, 0.1, rates.shape))))
        adata.obs["type"] = cell_type
        calls = (uf.pp.size_factors, partial(compute_pooled_size_factors, groupby="type"), compute_pooled_size_factors)
        errors = [np.log(call(adata, copy=True).obs["size_factors"] / true_factors).std() for call in calls]
        setting = f"| {n_cells_per_type} | {library_size:,} | {upregulated_fraction:.0%} |"
        print(setting, *(f"{error:.3f} |" for error in errors))


def benchmark_neighbor_purity() -> None:
    """Print the fraction of a cell's 15 nearest neighbors in 30 components that have its label, by residual model."""
    for name, groupby in (("kang_8v8", "condition"), ("zheng_sorted_pbmc", None)):
        adata = read_dataset(name)
        uf.pp.highly_variable_genes(adata, batch_key=groupby)
        uf.tl.fit_nb(adata, groupby=groupby)
        labels = {key: adata.obs[key].cat.codes.to_numpy() for key in ("cell_type", groupby) if key}
        for options in ({}, {"model": "nb"}, {"model": "nb", "dispersion": 0.01}):
            uf.pp.pca(adata, 30, **options)
            _, neighbors = NearestNeighbors(n_neighbors=15).fit(adata.obsm["X_pca"]).kneighbors()
            purities = {key: f"{(codes[neighbors] == codes[:, None]).mean():.2f}" for key, codes in labels.items()}
            print(name, options, purities)


def compare_speed_with_scanpy(adata: anndata.AnnData, label: str) -> None:
    """Print the times of gene selection and PCA on `adata`, and the peak memory of PCA, against scanpy's."""

    def select_genes() -> None:
        """Select genes without stored size factors, so that their computation is timed too."""
        adata.obs.drop(columns="size_factors", errors="ignore", inplace=True)
        uf.pp.highly_variable_genes(adata)

    select_genes_with_scanpy(adata[:100].copy())  # compiles scanpy's kernels
    scanpy_adata = anndata.AnnData(adata.X)
    seconds = measure_min_time(select_genes, 2)
    scanpy_seconds = measure_time(lambda: select_genes_with_scanpy(scanpy_adata))
    print_timing_row(f"`highly_variable_genes`, {label}", seconds, "scanpy", scanpy_seconds)
    seconds = measure_min_time(lambda: uf.pp.pca(adata), 2)
    scanpy_seconds = measure_time(lambda: run_scanpy_pca(scanpy_adata))
    print_timing_row(f"`pca`, {label}", seconds, "scanpy", scanpy_seconds)
    peak_bytes = measure_peak_bytes(lambda: uf.pp.pca(adata))
    scanpy_peak_bytes = measure_peak_bytes(lambda: run_scanpy_pca(scanpy_adata))
    print(
        f"PCA is {scanpy_seconds / seconds:.1f} times faster, and allocates {peak_bytes / 1e6:,.0f} MB against "
        f"{scanpy_peak_bytes / 1e6:,.0f} MB"
    )


def benchmark_small_data() -> None:
    """Print the times on pbmc3k against scanpy and scran."""
    adata = read_clustered_pbmc3k()
    compare_speed_with_scanpy(adata, "pbmc3k")
    seconds = measure_min_time(lambda: compute_pooled_size_factors(adata, groupby="cluster"), 3)
    scran_seconds, _ = run_scran(adata)
    print_timing_row("pooling, pbmc3k", seconds, "scran", scran_seconds)
    seconds = measure_min_time(lambda: compute_pooled_size_factors(adata), 3)
    print_timing_row("pooling with preclustering, pbmc3k", seconds)


def benchmark_medium_data() -> None:
    """Print the times on 50,000 simulated droplets, against scanpy where it has the method."""
    adata = get_simulated_droplet_data(50_000)
    compare_speed_with_scanpy(adata, "50,000")
    seconds = measure_min_time(lambda: uf.pp.highly_variable_genes(adata, flavor="deviance"), 1)
    print_timing_row("deviance, 50,000", seconds)
    print_timing_row("pooling with preclustering, 50,000", measure_time(lambda: compute_pooled_size_factors(adata)))


def benchmark_large_data() -> None:
    """Print the times on ten copies of the 50,000 droplets, beside which scanpy's dense residuals would not fit."""
    droplets = get_simulated_droplet_data(50_000).X
    uf.pp.pca(anndata.AnnData(droplets[:2500]))  # compiles the kernels
    indptr = np.r_[0, np.tile(np.diff(droplets.indptr), 10).cumsum()].astype(np.int32)
    adata = anndata.AnnData(sparse.csr_matrix((np.tile(droplets.data, 10), np.tile(droplets.indices, 10), indptr)))
    print_timing_row("`highly_variable_genes`, 500,000", measure_time(lambda: uf.pp.highly_variable_genes(adata)))
    start = time.perf_counter()
    peak_bytes = measure_peak_bytes(lambda: uf.pp.pca(adata))
    print_timing_row("`pca`, 500,000", time.perf_counter() - start)
    score_bytes = adata.obsm["X_pca"].nbytes
    print(f"PCA allocates {peak_bytes / 1e6:,.0f} MB, of which the scores are {score_bytes / 1e6:,.0f} MB")
    print_timing_row("pooling with preclustering, 500,000", measure_time(lambda: compute_pooled_size_factors(adata)))


def benchmark_storage() -> None:
    """Print the times of gene selection, PCA and pooling on 20,000 droplets in each kind of storage."""
    matrix = get_simulated_droplet_data(50_000).X[:20_000]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "counts.h5ad")
        anndata.AnnData(matrix).write_h5ad(path)
        factories = {
            "CSR": lambda: anndata.AnnData(matrix),
            "CSC": lambda: anndata.AnnData(matrix.tocsc()),
            "dense": lambda: anndata.AnnData(matrix.toarray()),
            "Dask, 1,000 genes a chunk": lambda: anndata.AnnData(da.from_array(matrix.tocsc(), (-1, 1000), name=False)),
            "backed": lambda: anndata.read_h5ad(path, backed="r"),
        }
        uf.pp.pca(anndata.AnnData(matrix[:2500]))  # compiles the kernels
        for name, create_adata in factories.items():
            adata = create_adata()
            calls = (uf.pp.highly_variable_genes, uf.pp.pca, compute_pooled_size_factors)
            durations = [measure_time(partial(call, adata)) for call in calls]
            print(f"| {name} |", *(f"{seconds:.2g} s |" for seconds in durations), flush=True)


BENCHMARKS = {
    "accuracy": benchmark_accuracy,
    "recovery": benchmark_recovery,
    "fits": benchmark_neighbor_purity,
    "small": benchmark_small_data,
    "medium": benchmark_medium_data,
    "large": benchmark_large_data,
    "storage": benchmark_storage,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scanpy warns about its own arguments
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
