"""`pp.pca` against a dense SVD, its errors, its memory use, and its compatibility with scanpy."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse

import umifit as uf
from umifit._core.numerics.sparse_products import GramAccumulator, PackedDenseMatrix
from umifit_testing.support import make_adata, make_small_adata, to_dense


def compute_dense_residuals(counts, mean, dispersion, clip="auto"):
    """Return the clipped Pearson residuals of dense `counts` for a negative binomial with `mean` and `dispersion`."""
    clip_limit = np.sqrt(len(counts)) if clip == "auto" else (clip or np.inf)
    return ((counts - mean) / np.sqrt(np.where(mean > 0, mean + dispersion * mean**2, 1))).clip(-clip_limit, clip_limit)


def compute_offset_residuals(counts, exposure, dispersion=0.01, clip="auto"):
    """Return the offset model's clipped Pearson residuals of dense `counts`, given each cell's `exposure`."""
    return compute_dense_residuals(counts, np.outer(exposure, counts.sum(axis=0) / np.sum(exposure)), dispersion, clip)


def assert_pca_matches_svd(adata, residuals, genes=slice(None), cells=slice(None), tolerance=1e-8):
    """Assert that the stored PCA, restricted to `cells` and `genes`, is the SVD of the centered dense `residuals`."""
    centered = residuals - residuals.mean(axis=0)
    loadings = adata.varm["PCs"][genes]
    _, singular_values, right_vectors = np.linalg.svd(centered, full_matrices=False)
    n_comps = loadings.shape[1]
    squares = singular_values**2
    np.testing.assert_allclose(adata.uns["pca"]["variance"], squares[:n_comps] / (len(centered) - 1), rtol=tolerance)
    np.testing.assert_allclose(adata.uns["pca"]["variance_ratio"], squares[:n_comps] / squares.sum(), rtol=tolerance)
    assert linalg.subspace_angles(loadings, right_vectors[:n_comps].T).max() < tolerance
    np.testing.assert_allclose(adata.varm["PCs"].T @ adata.varm["PCs"], np.eye(n_comps), atol=1e-10)
    np.testing.assert_allclose(adata.obsm["X_pca"][cells], centered @ loadings, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(centered @ loadings, axis=0), singular_values[:n_comps], rtol=tolerance)
    assert (loadings.max(axis=0) >= -loadings.min(axis=0)).all()


@given(st.integers(0, 999), st.integers(1, 250), st.integers(1, 140), st.sampled_from([0, 0.05, 0.9]))
def test_sparse_products_match_numpy(seed, n_rows, n_columns, density):
    rng = np.random.default_rng(seed)
    left = rng.normal(size=(n_rows, n_columns)) * (rng.random((n_rows, n_columns)) < density)
    right = rng.normal(size=(n_columns, n_rows))
    gram = GramAccumulator(n_columns)
    gram.add_matrix(sparse.csr_array(left))
    np.testing.assert_allclose(gram.to_array(), left.T @ left, atol=1e-11)
    np.testing.assert_allclose(gram.column_sums, left.sum(axis=0), atol=1e-11)
    np.testing.assert_allclose(
        PackedDenseMatrix(right).multiply_sparse_by_self(sparse.csr_array(left)), left @ right, atol=1e-11
    )


@pytest.mark.parametrize("n_genes", [300, 765])  # fewer than the cells, and more
def test_real_counts_match_a_dense_svd_with_library_sizes_from_all_genes(pbmc700, n_genes):
    uf.pp.highly_variable_genes(pbmc700, n_genes)
    uf.pp.pca(pbmc700, 70)
    genes = pbmc700.var["highly_variable"].to_numpy()
    assert_pca_matches_svd(
        pbmc700, compute_offset_residuals(to_dense(pbmc700.X)[:, genes], pbmc700.obs["n_counts"].astype(float)), genes
    )


@given(
    st.integers(0, 999),
    st.sampled_from([9, 60, 800]),
    st.sampled_from([0, 0.01, 2]),
    st.sampled_from(["auto", None, 0.3, 2]),
    st.sampled_from([0.1, 2]),
)
def test_components_are_exact_for_any_clip_and_range_of_library_sizes(seed, n_cells, dispersion, clip, depth_sd):
    mean = np.geomspace(0.05, 1e4, 14)
    adata = uf.datasets.simulate_nb(n_cells, 14, mean=mean, dispersion=2, depth_sd=depth_sd, rng=seed)
    uf.pp.pca(adata, 3, dispersion=dispersion, clip=clip)
    assert_pca_matches_svd(
        adata, compute_offset_residuals(to_dense(adata.X), adata.obs["size_factors"], dispersion, clip)
    )


@pytest.mark.parametrize(("family", "dispersion"), [("poisson", None), ("nb", None), ("nb", 0.05)])
@pytest.mark.parametrize(("use_tiny_tiles", "n_cells"), [(False, 150), (True, 150), (True, 21)])
def test_a_stored_fit_regresses_out_its_groups(family, dispersion, use_tiny_tiles, n_cells, request):
    if use_tiny_tiles:
        request.getfixturevalue("tiny_tiles")
    adata = make_small_adata(n_cells)
    adata.X = to_dense(adata.X)
    adata.X[::3, 10:15] *= 6
    adata.X[::3, 20] = 0
    getattr(uf.tl, f"fit_{family}")(adata, groupby="type")
    uf.pp.pca(adata, 5, model=family, dispersion=dispersion)
    fit = uf.get.params(adata, family).reset_index().assign(dispersion=lambda fit: fit.get("dispersion", 0))
    rate, fitted_dispersion = (
        np.nan_to_num([fit.loc[fit["group"] == label, name] for label in adata.obs["type"]])
        for name in ("mean", "dispersion")
    )
    mean = rate * adata.obs[["size_factors"]].to_numpy()
    assert_pca_matches_svd(adata, compute_dense_residuals(adata.X, mean, dispersion or fitted_dispersion))
    assert np.abs(adata.obsm["X_pca"][::3, 0].mean()) < 0.2 * adata.obsm["X_pca"][:, 0].std()


@pytest.mark.usefixtures("tiny_tiles")
def test_other_families_give_the_components_of_their_residuals(monkeypatch, caplog):
    monkeypatch.setattr("umifit._core.residuals.pca.GRAM_CHUNK_ROWS", 40)
    adata = make_small_adata()
    cells = np.arange(150) >= 10
    genes = np.arange(24) >= 4
    uf.tl.fit_telegraph(adata, groupby="type", mask_obs=cells, mask_var=genes)
    uf.pp.residuals(adata, model="telegraph")
    uf.pp.pca(adata, 4, model="telegraph", mask_var=np.ones(24, dtype=bool))
    assert_pca_matches_svd(adata, to_dense(adata.layers["pearson_residuals"])[cells][:, genes], genes, cells, 1e-5)
    assert np.isnan(adata.obsm["X_pca"][~cells]).all()
    assert "Excluding 4 gene(s)" in caplog.text
    with pytest.raises(ValueError, match="Poisson or negative binomial"):
        uf.pp.pca(adata, model="telegraph", dispersion=0.1)


def test_stale_fits_and_arguments_that_a_fit_would_ignore_raise():
    adata = uf.tl.fit_nb(make_small_adata(), copy=True)
    with pytest.raises(ValueError, match="stale"):
        uf.pp.pca(adata[:100].copy(), model="nb")
    for options in ({"size_factors": None}, {"layer": "counts"}):
        with pytest.raises(ValueError, match="conflicts with"):
            uf.pp.pca(adata, model="nb", **options)
    with pytest.raises(ValueError, match="determines the cells"):
        uf.pp.pca(adata, model="nb", mask_obs=np.ones(150, dtype=bool))
    with pytest.raises(ValueError, match="key_added"):
        uf.pp.pca(adata, key_added="nb")
    adata.X = adata.X * 2
    with pytest.raises(ValueError, match="stale"):
        uf.pp.pca(adata, model="nb")


def test_genes_are_selected_only_if_none_are_marked(monkeypatch):
    monkeypatch.setattr("umifit.pp._pca.N_TOP_GENES", 10)
    adata = make_small_adata()
    expected = uf.pp.highly_variable_genes(make_small_adata(), 10, copy=True)
    adata.var["highly_variable"] = False
    uf.pp.pca(adata, 3)
    assert adata.var[expected.var.columns].equals(expected.var)
    assert adata.uns["hvg"] == expected.uns["hvg"]
    adata.var["highly_variable"] = np.arange(24) < 6
    uf.pp.pca(adata, 3, key_added="custom")
    np.testing.assert_array_equal(adata.varm["custom"].any(axis=1), np.arange(24) < 6)
    np.testing.assert_array_equal(adata.varm["PCs"].any(axis=1), expected.var["highly_variable"])


def test_empty_and_masked_cells_and_empty_genes_do_not_affect_the_others():
    counts = to_dense(make_small_adata().X)
    unpadded = make_adata(counts)
    padded = make_adata(np.pad(np.r_[counts, counts[:5] * 9], (0, 1)))
    uf.pp.pca(unpadded, 4)
    uf.pp.pca(padded, 4, mask_var=np.ones(25, dtype=bool), mask_obs=~np.isin(np.arange(156), range(150, 155)))
    np.testing.assert_allclose(padded.obsm["X_pca"][:150], unpadded.obsm["X_pca"], atol=1e-5)
    np.testing.assert_allclose(padded.varm["PCs"], np.r_[unpadded.varm["PCs"], np.zeros((1, 4))], atol=1e-10)
    mean = compute_offset_residuals(counts, counts.sum(axis=1)).mean(axis=0)
    np.testing.assert_allclose(padded.obsm["X_pca"][-1], -mean @ unpadded.varm["PCs"], atol=1e-6)
    assert np.isnan(padded.obsm["X_pca"][150:155]).all()


@pytest.mark.parametrize(("shape", "n_comps"), [((2, 24), 1), ((150, 1), 1), ((12, 24), 11), ((150, 24), 24)])
def test_n_comps_is_reduced_for_small_data(shape, n_comps, caplog):
    adata = make_adata(to_dense(make_small_adata().X)[: shape[0], -shape[1] :], np.ones(shape[0]))
    uf.pp.pca(adata)
    assert adata.obsm["X_pca"].shape == (shape[0], n_comps)
    assert adata.uns["pca"]["variance_ratio"].sum() == pytest.approx(1)
    assert f"only {n_comps} component" in caplog.text


@pytest.mark.parametrize("mask_var", [None, np.ones(12, dtype=bool)])
def test_identical_cells_raise(mask_var):
    with pytest.raises(ValueError, match="Check the selection"):
        uf.pp.pca(make_adata(np.tile(np.arange(12.0), (30, 1))), mask_var=mask_var)


def test_too_many_genes_for_memory_raise():
    adata = make_adata(sparse.eye_array(400_000, format="csr"))
    with pytest.raises(MemoryError, match=r"400,000 genes.*GB.*highly_variable_genes"):
        uf.pp.pca(adata, mask_var=np.ones(400_000, dtype=bool))


def test_memory_grows_with_the_scores_and_not_with_the_residuals():
    def measure_peak_bytes(n_cells):
        """Return the peak memory of a PCA of `n_cells` random sparse cells."""
        shape = (n_cells, 400)
        rng = np.random.default_rng(0)
        coordinates = [rng.integers(length, size=10 * n_cells) for length in shape]
        adata = make_adata(sparse.csr_array((np.ones(10 * n_cells), coordinates), shape=shape))
        tracemalloc.start()
        uf.pp.pca(adata, 10, n_jobs=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(500)  # compile first
    assert (
        measure_peak_bytes(80_000) - measure_peak_bytes(20_000)
    ) / 60_000 < 3200 / 8  # a cell's residuals take 3,200 bytes


@pytest.mark.filterwarnings("ignore")  # scanpy's warnings
def test_scanpy_plots_the_components_and_finds_neighbors_in_them(pbmc700):
    import scanpy
    from sklearn.neighbors import KNeighborsTransformer

    uf.pp.pca(pbmc700, 20)
    scanpy.pl.pca(pbmc700, color="cell_type", annotate_var_explained=True, show=False)
    scanpy.pl.pca_loadings(pbmc700, show=False)
    scanpy.pl.pca_variance_ratio(pbmc700, n_pcs=20, show=False)
    scores = pbmc700.obsm["X_pca"]
    scanpy.pp.neighbors(pbmc700, method="gauss", transformer=KNeighborsTransformer(n_neighbors=10))
    assert pbmc700.obsm["X_pca"] is scores
    cell, neighbor = pbmc700.obsp["distances"].nonzero()
    cell_types = pbmc700.obs["cell_type"].to_numpy()
    assert (cell_types[cell] == cell_types[neighbor]).mean() > 0.65
