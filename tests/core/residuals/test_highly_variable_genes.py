"""`pp.highly_variable_genes` against dense formulas and scanpy, and its plot."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from scipy import sparse, stats

import umifit as uf
from umifit_testing.support import capture_annotation_state, make_adata, make_small_adata, to_dense


def compute_dense_variances(counts, exposure, dispersion=0.01, clip="auto"):
    """Return each gene's variance of the offset model's clipped Pearson residuals, for dense `counts`."""
    mean = np.outer(exposure, counts.sum(axis=0) / exposure.sum())
    residuals = (counts - mean) / np.sqrt(np.where(mean > 0, mean + dispersion * mean**2, 1))
    clip_limit = np.sqrt(len(counts)) if clip == "auto" else (clip or np.inf)
    return residuals.clip(-clip_limit, clip_limit).var(axis=0)


def compute_dense_deviances(counts, trials):
    """Return each gene's binomial deviance from SciPy, for dense `counts` out of each cell's `trials`."""
    trials = trials[:, None]
    null_loglik = stats.binom.logpmf(counts, trials, counts.sum(axis=0) / trials.sum())
    return 2 * (stats.binom.logpmf(counts, trials, counts / trials) - null_loglik).sum(axis=0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_variances_and_ranks_match_scanpy(pbmc700):
    import scanpy

    adata = make_adata(to_dense(pbmc700.X))
    residuals = scanpy.experimental.pp.normalize_pearson_residuals(adata, theta=100, inplace=False)["X"]
    uf.pp.highly_variable_genes(adata, 100)
    np.testing.assert_allclose(adata.var["residual_variances"], residuals.var(axis=0), rtol=1e-10)
    ranks = stats.rankdata(-residuals.var(axis=0)) - 1
    np.testing.assert_array_equal(adata.var["highly_variable_rank"], np.where(ranks < 100, ranks, np.nan))
    np.testing.assert_array_equal(adata.var["highly_variable"], ranks < 100)
    np.testing.assert_allclose(adata.var["means"], adata.X.mean(axis=0))


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.01, 2]),
    st.sampled_from(["auto", None, 0.3, 2]),
    st.sampled_from([0.1, 3]),
    st.sampled_from([sparse.csr_array, sparse.csc_array]),
)
def test_variances_are_exact_for_any_clip_and_range_of_library_sizes(seed, dispersion, clip, depth_sd, sparse_type):
    adata = uf.datasets.simulate_nb(80, 12, mean=np.geomspace(0.01, 1e4, 12), dispersion=3, depth_sd=depth_sd, rng=seed)
    adata.X = sparse_type(adata.X)
    uf.pp.highly_variable_genes(adata, 5, dispersion=dispersion, clip=clip)
    expected = compute_dense_variances(to_dense(adata.X), adata.obs["size_factors"].to_numpy(), dispersion, clip)
    np.testing.assert_allclose(adata.var["residual_variances"], expected, rtol=1e-8, atol=1e-10)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.csc_array])
def test_deviances_match_scipy(sparse_type):
    counts = to_dense(make_small_adata().X)
    counts[0, :-1] = 0  # one count is the cell's whole total
    adata = make_adata(sparse_type(counts), np.ones(150))
    uf.pp.highly_variable_genes(adata, 5, flavor="deviance")
    expected = compute_dense_deviances(counts, counts.sum(axis=1))
    np.testing.assert_allclose(adata.var["residual_deviances"], expected, rtol=1e-10)
    np.testing.assert_allclose(adata.var["residual_variances"], expected / 150, rtol=1e-10)
    np.testing.assert_array_equal(adata.var["highly_variable_rank"].to_numpy().argsort()[:5], (-expected).argsort()[:5])


def test_library_sizes_come_from_all_genes(pbmc700):
    counts = to_dense(pbmc700.X)
    library_sizes = pbmc700.obs["n_counts"].to_numpy(float)
    expected = compute_dense_deviances(counts, library_sizes)
    uf.pp.highly_variable_genes(pbmc700, flavor="deviance")
    np.testing.assert_allclose(pbmc700.var["residual_deviances"], expected, rtol=1e-9)
    uf.pp.highly_variable_genes(pbmc700, mask_var=np.arange(765) < 50)
    np.testing.assert_allclose(
        pbmc700.var["residual_variances"][:50], compute_dense_variances(counts[:, :50], library_sizes)
    )
    assert pbmc700.var["highly_variable"].sum() == pbmc700.var["residual_variances"].count() == 50


@pytest.mark.parametrize(("flavor", "tolerance"), [("pearson", 1e-12), ("deviance", 0.03)])
def test_stored_size_factors_are_used_after_subsetting_genes(pbmc700, flavor, tolerance):
    adata = uf.pp.size_factors(make_adata(pbmc700.X), copy=True)
    full = uf.pp.highly_variable_genes(adata, flavor=flavor, copy=True).var
    subset = uf.pp.highly_variable_genes(adata[:, :150], flavor=flavor, copy=True).var
    assert (subset["residual_variances"] / full["residual_variances"][:150] - 1).abs().median() < tolerance


@pytest.mark.parametrize("flavor", ["pearson", "deviance"])
@pytest.mark.parametrize("use_tiny_tiles", [False, True])
def test_rankings_within_batches_are_combined(flavor, use_tiny_tiles, request):
    if use_tiny_tiles:
        request.getfixturevalue("tiny_tiles")
    adata = make_small_adata(200)[np.r_[:90, 90:200:3]].copy()  # unequal batches, with different clip limits
    adata.X = to_dense(adata.X)
    adata.X[:3, 5] = 400
    batch_tables = [
        uf.pp.highly_variable_genes(adata[adata.obs["type"] == name], 8, flavor=flavor, copy=True).var
        for name in adata.obs["type"].unique()
    ]
    uf.pp.highly_variable_genes(adata, 8, flavor=flavor, batch_key="type")
    ranks = pd.concat([var["highly_variable_rank"] for var in batch_tables], axis=1)
    variances = np.mean([var["residual_variances"] for var in batch_tables], axis=0)
    sort_keys = pd.DataFrame({"n": -ranks.count(axis=1), "median": ranks.T.median(), "variance": -variances})
    np.testing.assert_allclose(adata.var["residual_variances"], variances)
    np.testing.assert_array_equal(adata.var["highly_variable_nbatches"], -sort_keys["n"])
    np.testing.assert_array_equal(adata.var["highly_variable_intersection"], sort_keys["n"] == -3)
    selected = adata.var["highly_variable_rank"].dropna().sort_values().index
    assert selected.tolist() == sort_keys.sort_values(["n", "median", "variance"]).index[:8].tolist()


@pytest.mark.parametrize("flavor", ["pearson", "deviance"])
@pytest.mark.parametrize("labels", [[2, 1, 0], ["z/", "é", "a b"]])
def test_names_and_order_of_batches_cells_and_genes_do_not_matter(flavor, labels):
    adata = uf.datasets.simulate_nb(91, 300, mean=np.geomspace(0.002, 5, 300), size_factors=np.ones(91))  # many ties
    adata.obs["batch"] = np.r_[np.zeros(50, int), np.ones(40, int), 2]
    rng = np.random.default_rng(0)
    permuted = adata[rng.permutation(91)][:, rng.permutation(300)].copy()
    permuted.obs["batch"] = pd.Categorical(np.array(labels)[permuted.obs["batch"]], [*labels, labels[0] * 9])
    for data in (adata, permuted):
        uf.pp.highly_variable_genes(data, 150, flavor=flavor, batch_key="batch")
    pd.testing.assert_frame_equal(permuted.var.loc[adata.var_names], adata.var, rtol=1e-10)
    assert adata.var["highly_variable_nbatches"].max() == 2  # a batch of one cell selects no genes


@pytest.mark.parametrize("flavor", ["pearson", "deviance"])
def test_empty_genes_and_cells_do_not_affect_the_others(flavor):
    counts = to_dense(make_small_adata().X)
    unpadded = make_adata(counts)
    padded = make_adata(np.pad(counts, (0, 2)))
    for adata in (unpadded, padded):
        uf.pp.highly_variable_genes(adata, flavor=flavor)
    pd.testing.assert_frame_equal(padded.var[:24], unpadded.var)
    assert unpadded.var["highly_variable"].all()
    assert not padded.var[["highly_variable", "residual_variances"]][24:].to_numpy().any()


def test_a_selection_replaces_any_earlier_one():
    adata = make_small_adata()
    scanpy_columns = [
        "highly_variable",
        "dispersions",
        "dispersions_norm",
        "variances_norm",
        "highly_variable_nbatches",
    ]
    adata.var = pd.DataFrame(True, adata.var_names, scanpy_columns)
    adata.uns["hvg"] = {"flavor": "seurat"}
    with pytest.raises(KeyError, match=r"pp\.highly_variable_genes"):
        uf.pl.highly_variable_genes(adata)
    uf.pp.highly_variable_genes(adata, 9, flavor="deviance", batch_key="type")
    uf.pp.highly_variable_genes(adata, 4)
    assert set(adata.var) == {"highly_variable", "highly_variable_rank", "means", "residual_variances"}
    assert adata.var["highly_variable"].sum() == 4


@pytest.mark.parametrize("flavor", ["pearson", "deviance"])
def test_the_plot_shows_the_selection(flavor):
    adata = make_small_adata()
    adata.var_names = [r"_$\frac{$" + name for name in adata.var_names]
    uf.pp.highly_variable_genes(adata, 5, flavor=flavor)
    before = capture_annotation_state(adata)
    _, input_ax = pyplot.subplots()
    ax = uf.pl.highly_variable_genes(adata, ax=input_ax)
    ax.figure.canvas.draw()
    selected = adata.var.loc[adata.var["highly_variable"], ["means", "residual_variances"]]
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), selected)
    assert ax is input_ax
    assert ax.texts[0].get_text() == selected["residual_variances"].idxmax()
    assert capture_annotation_state(adata) == before
    labeled_ax = uf.pl.highly_variable_genes(adata, genes=adata.var_names[3])
    assert [text.get_text() for text in labeled_ax.texts] == [adata.var_names[3]]
    with pytest.raises(KeyError, match="not in adata"):
        uf.pl.highly_variable_genes(adata, genes=["CD3"])
