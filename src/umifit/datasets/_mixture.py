"""Simulated counts from a mixture of cell clusters."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from umifit._core.utils.arrays import Ints, Seed, create_rng
from umifit._docs import add_shared_docs

from ._sampling import (
    broadcast_nonnegative_values,
    build_simulated_anndata,
    check_positive_sizes,
    resolve_or_sample_exposures,
    sample_default_means,
    sample_gamma_poisson,
)


@add_shared_docs
def simulate_mixture(
    n_cells: int = 1000,
    n_genes: int = 200,
    n_clusters: int = 3,
    *,
    mean: ArrayLike | None = None,
    dispersion: ArrayLike = 0.2,
    prevalence: ArrayLike = 1.0,
    marker_fraction: float = 0.1,
    fold_change: float = 4.0,
    size_factors: ArrayLike | None = None,
    depth_sd: float = 0.4,
    rng: Seed = None,
) -> AnnData:
    """Simulate negative binomial counts from clusters that each upregulate a random set of marker genes.

    The true values are in `obs["true_cluster"]`, `obs["size_factors"]`, `varm["true_mean"]` (genes × clusters) and
    `var["true_dispersion"]`.

    Parameters
    ----------
    n_cells, n_genes, n_clusters
        The numbers of cells, genes and clusters.
    mean
        The baseline mean count at size factor 1, for all genes or for each; by default log-uniform from 0.05 to 20.
    dispersion
        φ in variance = μ + φμ², for all genes or for each; 0 gives Poisson counts.
    prevalence
        The clusters' relative probabilities.
    marker_fraction
        The probability that a gene is a marker of a cluster.
    fold_change
        The factor by which a cluster multiplies the mean of its markers.
    size_factors
        The size factor of all cells or of each cell; by default log-normal, scaled to mean 1.
    depth_sd
        The standard deviation of the logarithms of the default size factors.
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> uf.datasets.simulate_mixture(100, 20, 4).varm["true_mean"].shape
    (20, 4)
    """
    check_positive_sizes(n_cells=n_cells, n_genes=n_genes, n_clusters=n_clusters)
    rng = create_rng(rng)
    weights = broadcast_nonnegative_values("prevalence", prevalence, n_clusters)
    if not weights.any():
        raise ValueError(f"prevalence must be positive for at least one cluster, not {prevalence!r}.")
    if not 0 <= marker_fraction <= 1:
        raise ValueError(f"marker_fraction must be from 0 to 1, not {marker_fraction!r}.")
    if not 0 <= fold_change < np.inf:
        raise ValueError(f"fold_change must be finite and non-negative, not {fold_change!r}.")
    if mean is None:
        mean = sample_default_means(n_genes, rng)
    baseline_means = broadcast_nonnegative_values("mean", mean, n_genes)
    is_marker = rng.random((n_clusters, n_genes)) < marker_fraction
    cluster_means = baseline_means * np.where(is_marker, fold_change, 1)
    dispersions = broadcast_nonnegative_values("dispersion", dispersion, n_genes)
    exposure = resolve_or_sample_exposures(size_factors, depth_sd, n_cells, rng)
    cluster_indices = rng.choice(n_clusters, n_cells, p=weights / weights.sum())

    def sample_counts(cells: slice) -> Ints:
        return sample_gamma_poisson(exposure[cells, None] * cluster_means[cluster_indices[cells]], dispersions, rng)

    adata = build_simulated_anndata(sample_counts, exposure, {"dispersion": dispersions})
    cluster_labels = pd.Index([str(index) for index in range(n_clusters)])
    adata.obs["true_cluster"] = pd.Categorical.from_codes(cluster_indices, cluster_labels)
    adata.varm["true_mean"] = cluster_means.T.copy()
    return adata
