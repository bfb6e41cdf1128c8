"""Size factors by pooling and deconvolution, and the preclustering that they use."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import umifit as uf
from umifit._pooling import deconvolution
from umifit._pooling.preclustering import run_bisecting_kmeans
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, make_adata, to_dense


def simulate_cell_types(sizes, library_size=1500, n_genes=1000, log_size_factor_sd=0.5, seed=0):
    """Simulate cell types of these `sizes` that upregulate more and more genes fivefold, and downregulate none.

    The true size factors are in `obs["truth"]`.
    """
    rng = np.random.default_rng(seed)
    cell_type = np.repeat(np.arange(len(sizes)), sizes)
    mean = rng.lognormal(0, 1.2, n_genes)
    is_upregulated = rng.random((len(sizes), n_genes)) < np.linspace(0, 0.2, len(sizes))[:, None]
    true_factors = rng.lognormal(0, log_size_factor_sd, len(cell_type))
    rates = (np.where(is_upregulated, 5, 1) * mean * library_size / mean.sum())[cell_type] * true_factors[:, None]
    adata = make_adata(sparse.csr_array(rng.poisson(rates * rng.gamma(10, 0.1, rates.shape))))
    adata.obs["type"] = cell_type
    adata.obs["truth"] = true_factors
    return adata


def measure_size_factor_error(adata, *method, **options):
    """Compute size factors in place, and return the standard deviation of their log ratios to the true ones."""
    uf.pp.size_factors(adata, *method, **options)
    return np.log(adata.obs["size_factors"] / adata.obs["truth"]).std()


@pytest.mark.parametrize("scran_column", ["clustered", "round_robin"])
def test_factors_match_scran(pbmc700, scran_column, monkeypatch):
    scran_factors = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "scran_pbmc700.csv")
    adata = make_adata(pbmc700.X)
    adata.obs["cluster"] = scran_factors["cluster"].to_numpy() * (scran_column == "clustered")
    if scran_column == "round_robin":
        monkeypatch.setattr(deconvolution, "MAX_CLUSTER_SIZE", 300)
    uf.pp.size_factors(adata, "pooling", groupby="cluster")
    np.testing.assert_allclose(adata.obs["size_factors"], scran_factors[scran_column], rtol=1e-5)


@given(st.integers(0, 999), st.integers(8, 40), st.integers(1, 9))
def test_pool_medians_and_deconvolution_match_a_dense_calculation(seed, n_cells, n_genes):
    rng = np.random.default_rng(seed)
    sizes = np.array([3, 4, 8])
    values = rng.poisson(1, (n_cells, n_genes)) / rng.uniform(1, 2, n_genes)
    ring = rng.permutation(n_cells)
    design = np.array([np.roll(np.arange(n_cells) < size, start) for size in sizes for start in range(n_cells)])
    sums = np.median(design @ values[ring], axis=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deconvolution, "_CELLS_PER_CHUNK", 11)
        patch.setattr(deconvolution, "_POOL_SUMS_PER_CHUNK", 20)
        medians = deconvolution.compute_pool_medians(sparse.csr_array(values), ring, sizes)
    np.testing.assert_allclose(medians.ravel(), sums, atol=1e-12)
    expected = np.linalg.lstsq(np.r_[design, 1e-3 * np.eye(n_cells)], np.r_[sums, np.full(n_cells, 1e-3)])[0]
    np.testing.assert_allclose(deconvolution.deconvolve_pool_sums(medians, sizes), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("sizes", "groupby"), [([150, 200, 120], "type"), ([150, 200, 120], None), ([8, 30, 60, 150], "type")]
)
def test_composition_bias_affects_library_sizes_and_not_pooled_factors(sizes, groupby):
    adata = simulate_cell_types(sizes)
    assert measure_size_factor_error(adata) > 3 * measure_size_factor_error(adata, "pooling", groupby=groupby)
    assert adata.obs["size_factors"].mean() == pytest.approx(1)


def test_preclusters_are_pure_large_enough_and_independent_of_order():
    adata = simulate_cell_types([260, 130, 340], log_size_factor_sd=0.1)  # many library sizes are tied
    rng = np.random.default_rng(1)
    shuffled = adata[rng.permutation(730)][:, rng.permutation(1000)].copy()
    uf.pp.size_factors(adata, "pooling")
    uf.pp.size_factors(shuffled, "pooling", n_jobs=1)
    pd.testing.assert_frame_equal(shuffled.obs.loc[adata.obs_names], adata.obs, rtol=1e-9)
    table = pd.crosstab(adata.obs["size_factors_clusters"], adata.obs["type"])
    assert table.sum(axis=1).min() >= 50
    assert table.max(axis=1).sum() > 0.98 * 730


def test_preclusters_can_be_reused_under_any_names():
    adata = uf.pp.size_factors(simulate_cell_types([110, 120], n_genes=200), "pooling", copy=True)
    expected = adata.obs["size_factors"].copy()
    adata.obs["renamed"] = adata.obs["size_factors_clusters"].map({"0": "z/", "1": "a"}).astype(str)
    for groupby in ("size_factors_clusters", "renamed"):
        uf.pp.size_factors(adata, "pooling", groupby=groupby)
        np.testing.assert_allclose(adata.obs["size_factors"], expected, rtol=1e-12)
        assert ("size_factors_clusters" in adata.obs) == (groupby != "renamed")


@settings(max_examples=30)
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from([1, 2, 21, 42, 52, 130]), min_size=1, max_size=3),
    st.sampled_from([3, 20, 300]),
    st.sampled_from(["type", None]),
)
def test_factors_are_positive_for_small_library_sizes_and_small_clusters(seed, sizes, library_size, groupby):
    adata = simulate_cell_types([60, *sizes], library_size, n_genes=150, log_size_factor_sd=1.5, seed=seed)
    uf.pp.size_factors(adata, "pooling", groupby=groupby)
    factors = adata.obs["size_factors"].to_numpy()
    has_counts = adata.X.sum(axis=1) > 0
    np.testing.assert_array_equal(factors > 0, has_counts)
    assert factors[has_counts].mean() == pytest.approx(1)


def test_cells_in_pools_of_mostly_zeros_fall_back_to_library_sizes(caplog):
    counts = to_dense(simulate_cell_types([200]).X)
    counts[:60] = np.random.default_rng(0).binomial(counts[:60].astype(int), 0.005)
    adata = uf.pp.size_factors(make_adata(counts), "pooling", copy=True)
    factor_per_count = (adata.obs["size_factors"] / counts.sum(axis=1)).dropna()
    # With one cell type, the true size factors are proportional to the library sizes.
    np.testing.assert_allclose(factor_per_count, factor_per_count.median(), rtol=0.4)
    assert f"{adata.uns['size_factors']['params']['n_unpooled']} cell(s) are too shallow" in caplog.text


def test_duplicate_cells_need_at_most_two_passes_over_the_pools(monkeypatch):
    adata = simulate_cell_types([40], library_size=300)
    spy = Mock(wraps=deconvolution.compute_pool_medians)
    monkeypatch.setattr(deconvolution, "compute_pool_medians", spy)
    repeated = make_adata(sparse.vstack([adata.X] * 12, format="csr"))
    repeated.obs["type"] = 0
    uf.pp.size_factors(repeated, "pooling", groupby="type")
    assert spy.call_count == 2
    assert (repeated.obs["size_factors"] > 0).all()


def test_bisecting_kmeans_splits_large_clusters_between_cell_types():
    rng = np.random.default_rng(0)
    cell_type = np.repeat(np.arange(3), [5000, 2500, 150])
    cluster = run_bisecting_kmeans(10 * np.eye(3)[cell_type] + rng.normal(size=(len(cell_type), 3)), 100)
    table = pd.crosstab(cluster, cell_type)
    assert table.max(axis=1).sum() > 0.995 * len(cell_type)
    assert table.sum(axis=1).min() >= 50


def test_clusters_without_shared_genes_are_scaled_by_library_size():
    counts = to_dense(simulate_cell_types([120], n_genes=50).X)
    adata = make_adata(np.kron(np.diag([1, 3]), counts))
    adata.obs["cluster"] = np.arange(240) >= 120
    factors = uf.pp.size_factors(adata, "pooling", groupby="cluster", copy=True).obs["size_factors"].to_numpy()
    assert factors[120:].sum() / factors[:120].sum() == pytest.approx(3, rel=0.02)


def test_empty_cells_and_genes_do_not_change_the_factors():
    counts = to_dense(simulate_cell_types([110, 120], n_genes=300).X)
    unpadded = uf.pp.size_factors(make_adata(counts), "pooling", copy=True)
    padded = uf.pp.size_factors(make_adata(np.pad(counts, (0, 1))), "pooling", copy=True)
    np.testing.assert_allclose(padded.obs["size_factors"], [*unpadded.obs["size_factors"], 0], rtol=1e-12)
