"""Measure the agreement of the mixture and the classifier with known labels, and their speed against scanpy.

python benchmarks/clustering.py quality | choice | confidence | transfer | outliers | atlas | speed
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import anndata
import dask.array
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

import umifit as uf
from umifit_testing.benchmarking import measure_peak_bytes
from umifit_testing.support import read_dataset

# By data set: the `.obs` columns whose combinations are the true clusters.
LABEL_COLUMNS = {
    "mixology_dropseq_3cl": ["cell_line"],
    "mixology_celseq2_3cl": ["cell_line"],
    "mixology_rnamix_celseq2": ["H2228_prop", "H1975_prop"],
    "zheng_sorted_pbmc": ["cell_type"],
}
# By data set: the cell types that are removed from the reference, one at a time.
HELD_OUT_CELL_TYPES = {
    "zheng_sorted_pbmc": ["CD14+ Monocyte", "CD34+", "CD19+ B", "CD56+ NK"],
    "pbmc3k": ["B", "NK"],
    "kang_8v8": ["B cells", "NK cells"],
}
JACCARD_THRESHOLD = 0.5  # above this index, a cluster counts as reproduced in another fit


def evaluate_clustering(name: str, *, use_true_n_clusters: bool, rng: int | None = None) -> None:
    """Cluster the data set `name`, and print a table row of the agreement with the true labels of its singlets."""
    adata = read_dataset(name)
    true_labels = adata.obs.groupby(LABEL_COLUMNS[name], observed=True).ngroup().to_numpy()
    is_singlet = np.asarray(adata.obs.get("demuxlet_cls", np.full(adata.n_obs, "SNG")) == "SNG")
    uf.tl.mixture(adata, true_labels.max() + 1 if use_true_n_clusters else None, rng=rng)
    singlets = adata.obs[is_singlet]
    contingency = pd.crosstab(true_labels[is_singlet], singlets["mixture"]).to_numpy()
    matched_fraction = contingency[linear_sum_assignment(-contingency)].sum() / len(singlets)
    print(
        f"| {name} | seed {rng} | {adata.uns['mixture']['params']['n_clusters']} clusters | "
        f"ARI {adjusted_rand_score(true_labels[is_singlet], singlets['mixture']):.3f} | "
        f"confidence {singlets['mixture_confidence'].mean():.3f} | matched {matched_fraction:.3f} |",
        flush=True,
    )


def benchmark_quality() -> None:
    """Print the agreement with the true labels at the true number of clusters, for three seeds."""
    for name in LABEL_COLUMNS:
        for rng in (None, 1, 2):
            evaluate_clustering(name, use_true_n_clusters=True, rng=rng)


def benchmark_n_clusters_selection() -> None:
    """Print the agreement with the true labels when `tl.mixture` selects the number of clusters."""
    for name in LABEL_COLUMNS:
        evaluate_clustering(name, use_true_n_clusters=False)


def thin_counts(adata: anndata.AnnData, fraction: float) -> anndata.AnnData:
    """Return a new AnnData that keeps each molecule of `adata` with probability `fraction`, with a fixed seed."""
    counts = adata.X.copy()
    counts.data = np.random.default_rng(0).binomial(counts.data.astype(int), fraction).astype(np.float32)
    return anndata.AnnData(counts, adata.obs, adata.var)


def benchmark_confidence() -> None:
    """Print the predicted and observed agreement between mixtures fitted to two random halves of the counts.

    A cell agrees if its two clusters are matched to each other. The columns are for all cells, for the cells of
    reproduced clusters, and for those of them whose predicted agreement is above 0.95 or below 0.7.
    """
    for name, n_clusters in {"zheng_sorted_pbmc": 10, "pbmc3k": 8, "kang_8v8": 10, "malt_citeseq": 8}.items():
        adata = read_dataset(name)
        thinned = thin_counts(adata, 0.5).X
        halves = [anndata.AnnData(counts, var=adata.var) for counts in (thinned, adata.X - thinned)]
        first, second = (uf.tl.mixture(half, n_clusters, rng=seed, copy=True).obs for seed, half in enumerate(halves))
        first_labels = first["mixture"].cat.codes.to_numpy(int)
        second_labels = second["mixture"].cat.codes.to_numpy(int)
        contingency = pd.crosstab(first_labels, second_labels).to_numpy()
        rows, columns = linear_sum_assignment(-contingency)
        intersection_sizes = contingency[rows, columns]
        union_sizes = contingency.sum(axis=1)[rows] + contingency.sum(axis=0)[columns] - intersection_sizes
        is_reproduced = intersection_sizes > JACCARD_THRESHOLD * union_sizes
        agrees = np.isin(first_labels * n_clusters + second_labels, rows * n_clusters + columns)
        in_reproduced = np.isin(first_labels, rows[is_reproduced]) & np.isin(second_labels, columns[is_reproduced])
        predicted = (first["mixture_confidence"] * second["mixture_confidence"]).to_numpy()
        print(f"| {name} | {is_reproduced.sum()} of {n_clusters} reproduced |", end="")
        for cells in (
            slice(None),
            in_reproduced,
            in_reproduced & (predicted > 0.95),
            in_reproduced & (predicted < 0.7),
        ):
            print(f" {predicted[cells].mean():.3f}, {agrees[cells].mean():.3f} |", end="")
        print(flush=True)


def benchmark_label_transfer() -> None:
    """Print the accuracy and the expected calibration error, in ten bins, of classifying odd rows from even ones."""
    adata = read_dataset("zheng_sorted_pbmc")
    query = uf.tl.classify(adata[1::2], adata[::2], groupby="cell_type", copy=True)
    is_correct = query.obs["predicted"] == query.obs["cell_type"]
    confidence = query.obs["predicted_confidence"]
    bin_indices = np.minimum(confidence * 10, 9).astype(int)
    calibration_error = np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(is_correct)
    print(f"accuracy {is_correct.mean():.3f}, calibration {calibration_error:.3f}")


def flag_outliers(query: anndata.AnnData, reference: anndata.AnnData) -> pd.Series:
    """Return whether each cell of `query` is an outlier when classified by the cell types of `reference`."""
    return uf.tl.classify(query, reference, groupby="cell_type", copy=True).obs["predicted_outlier"]


def benchmark_outliers() -> None:
    """Print the outlier flag's false positive rate under thinning, and its sensitivity to held-out cell types."""
    for name, cell_types in HELD_OUT_CELL_TYPES.items():
        adata = read_dataset(name)
        labeled = adata[adata.obs["cell_type"].notna()]
        reference = labeled[::2].copy()
        query = labeled[1::2].copy()
        pairs = [(thin_counts(query, fraction), reference) for fraction in (1, 0.3, 0.1)]
        pairs.append((query, thin_counts(reference, 0.3)))
        print(name, "false positives:", *(f"{flag_outliers(*pair).mean():.3f}" for pair in pairs))
        for cell_type in cell_types:
            is_outlier = flag_outliers(query, reference[reference.obs["cell_type"] != cell_type])
            sensitivity = is_outlier[query.obs["cell_type"] == cell_type].mean()
            print(f"  without {cell_type}: {sensitivity:.2f} flagged", flush=True)


def get_simulated_clusters() -> anndata.AnnData:
    """Return droplet-like counts of 50,000 cells in 10 clusters; cache them in the temporary directory."""
    path = Path(tempfile.gettempdir()) / "umifit_clusters.h5ad"
    if not path.exists():
        mean = np.random.default_rng(0).lognormal(-3.6, 2.0, 20_000)
        uf.datasets.simulate_mixture(50_000, 20_000, 10, mean=mean, dispersion=0, marker_fraction=0.02).write_h5ad(path)
    return anndata.read_h5ad(path)


def benchmark_atlas_memory() -> None:
    """Print the peak memory on a Dask array of a million cells: 100 slightly different copies of one chunk."""
    template = get_simulated_clusters().X[:10_000].copy()

    def create_chunk(chunk_index: int) -> sparse.csr_matrix:
        """Return a copy of `template` with `chunk_index` added to the first non-zero count of each cell."""
        chunk = template.copy()
        chunk.data[chunk.indptr[:-1]] += chunk_index
        return chunk

    chunks = [
        dask.array.from_delayed(dask.delayed(create_chunk)(index), template.shape, template.dtype, template[:0, :0])
        for index in range(100)
    ]
    adata = anndata.AnnData(dask.array.concatenate(chunks))
    calls = {"mixture": partial(uf.tl.mixture, adata, 10), "classify": partial(uf.tl.classify, adata, adata)}
    for name, call in calls.items():
        print(f"{name}: {measure_peak_bytes(call) / 1e6:.0f} MB at its peak", flush=True)


def benchmark_speed() -> None:
    """Print the wall and CPU time of `tl.mixture` and of each step of scanpy's Leiden pipeline, and their ARIs."""
    simulated = get_simulated_clusters()
    steps = {
        "mixture": lambda adata: uf.tl.mixture(adata, 10),
        "normalize": sc.pp.normalize_total,
        "log1p": sc.pp.log1p,
        "select": partial(sc.pp.highly_variable_genes, n_top_genes=2000),
        "PCA": partial(sc.pp.pca, n_comps=50),
        "neighbors": partial(sc.pp.neighbors, transformer="sklearn"),  # scanpy fails on pynndescent's sparse arrays
        "Leiden": partial(sc.tl.leiden, flavor="igraph", n_iterations=2),
    }
    warm_up_adata = anndata.AnnData(simulated.X[:500].copy())
    adata = anndata.AnnData(simulated.X[:50_000].copy())
    for name, step in steps.items():
        with warnings.catch_warnings(action="ignore"):
            step(warm_up_adata)
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            step(adata)
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        print(f"| {name} | {wall_seconds:.2f} s | {cpu_seconds:.2f} s |", flush=True)
    print("ARI", *(adjusted_rand_score(simulated.obs["true_cluster"], adata.obs[key]) for key in ("mixture", "leiden")))


BENCHMARKS = {
    "quality": benchmark_quality,
    "choice": benchmark_n_clusters_selection,
    "confidence": benchmark_confidence,
    "transfer": benchmark_label_transfer,
    "outliers": benchmark_outliers,
    "atlas": benchmark_atlas_memory,
    "speed": benchmark_speed,
}

if __name__ == "__main__":
    BENCHMARKS[sys.argv[1]]()
