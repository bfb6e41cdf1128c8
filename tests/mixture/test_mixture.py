"""`tl.mixture`, with the diagnostics and plots of its results."""

import anndata
import dask.array as da
import mudata
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import sparse, stats
from sklearn.metrics import adjusted_rand_score

import umifit as uf
from umifit._mixture.count_block import CountBlock
from umifit_testing.support import capture_annotation_state, read_dataset, to_dense


def compute_adjusted_rand_index(adata, truth_column="true_cluster"):
    """Return the adjusted Rand index between `obs["mixture"]` and `obs[truth_column]`."""
    return adjusted_rand_score(adata.obs[truth_column], adata.obs["mixture"])


def match_true_clusters(adata):
    """Return the index of the most frequent true cluster in each fitted cluster."""
    return pd.crosstab(adata.obs["mixture"], adata.obs["true_cluster"]).to_numpy().argmax(axis=1)


def simulate_genes_and_antibodies(n_genes=200):
    """Simulate two cell types that differ in genes, each with two states that differ only in `obsm["protein"]`."""
    adata = uf.datasets.simulate_mixture(400, n_genes, 2, mean=np.geomspace(0.02, 3, n_genes))
    rng = np.random.default_rng(1)
    state = rng.integers(2, size=400)
    mean = 20 * np.where(np.arange(17) // 3 == state[:, None], 6, 1) * rng.lognormal(0, 0.3, (400, 1))
    counts = rng.poisson(mean * rng.gamma(10, 0.1, mean.shape))
    adata.obsm["protein"] = pd.DataFrame(counts, adata.obs_names, [f"CD{i}" for i in range(17)])
    adata.obs["state"] = state
    adata.obs["type_and_state"] = 2 * adata.obs["true_cluster"].cat.codes + state
    return adata


@pytest.fixture
def adata():
    """150 cells of 60 genes in three separate clusters."""
    return uf.datasets.simulate_mixture(150, 60, 3, marker_fraction=0.2)


@pytest.fixture
def small_samples(monkeypatch):
    """Sample sizes and a feature limit that a small data set exceeds."""
    monkeypatch.setattr("umifit._mixture.fit.MIN_SEARCH_SAMPLE_SIZE", 60)
    monkeypatch.setattr("umifit._mixture.fit.MIN_FIT_SAMPLE_SIZE", 120)
    monkeypatch.setattr("umifit._mixture.fit._SAMPLE_SIZE_PER_CLUSTER", 1)
    monkeypatch.setattr("umifit._mixture.block_data.MIN_SELECTED_FEATURES", 30)


def test_means_and_dispersions_are_recovered():
    phi = np.geomspace(0.05, 1, 60)
    adata = uf.datasets.simulate_mixture(2000, 60, mean=5, dispersion=phi, prevalence=[5, 3, 2], marker_fraction=0.3)
    uf.tl.mixture(adata, 3)
    table = uf.get.params(adata, "mixture")
    assert match_true_clusters(adata).tolist() == [0, 1, 2]
    error = np.log(table["mean"].to_numpy().reshape(3, 60) / adata.varm["true_mean"].T)
    assert np.abs(error).mean() < 0.04
    error = np.log(table["dispersion"].to_numpy()[:60] / phi)
    assert np.abs(error).mean() < 0.07
    assert abs(error.mean()) < 0.03


@pytest.mark.parametrize(("dispersion", "expected"), [("shared", None), ("cluster", [0.1, 0.6]), (0.3, [0.3, 0.3])])
def test_each_dispersion_mode_gives_its_estimates(dispersion, expected):
    mean = np.geomspace(2, 40, 40)
    clusters = [
        uf.datasets.simulate_nb(n_cells, 40, mean=cluster_mean, dispersion=phi)
        for n_cells, cluster_mean, phi in ((400, mean, 0.1), (300, mean[::-1], 0.6))
    ]
    adata = anndata.concat(clusters, index_unique="-")
    uf.tl.mixture(adata, 2, dispersion=dispersion)
    params = uf.get.params(adata, "mixture")
    if expected is None:
        assert params["dispersion"].nunique() == 1
        assert 0.2 < params["dispersion"].iloc[0] < 0.5
    else:
        np.testing.assert_allclose(params.groupby("group", observed=True)["dispersion"].median(), expected, rtol=0.1)


def test_leave_one_out_log_likelihoods_match_refitting_without_the_cell(adata):
    block = CountBlock.from_matrix(sparse.csr_array(adata.X, dtype=float), adata.obs["size_factors"].to_numpy().copy())
    responsibilities = np.eye(3)[adata.obs["true_cluster"].cat.codes]
    phi = np.full((1, 60), 0.2)
    exact = []
    for cell in range(30):
        refitted = block.fit_components(responsibilities * (np.arange(150) != cell)[:, None], phi)
        exact.append(block.compute_loglik(refitted)[cell] @ responsibilities[cell])
    components = block.fit_components(responsibilities, phi)
    in_sample = (block.compute_loglik(components) * responsibilities).sum(axis=1)[:30]
    leave_one_out = (block.compute_loglik(components, responsibilities) * responsibilities).sum(axis=1)[:30]
    assert np.abs(leave_one_out - exact).mean() < 0.35 * np.abs(in_sample - exact).mean()


def test_the_posterior_is_calibrated_when_the_model_is_true():
    adata = uf.datasets.simulate_mixture(3000, 100, 3, fold_change=1.7)
    uf.tl.mixture(adata, 3)
    is_correct = match_true_clusters(adata)[adata.obs["mixture"].cat.codes] == adata.obs["true_cluster"].cat.codes
    confidence = adata.obs["mixture_confidence"]
    assert 0.6 < is_correct.mean() < 0.95
    assert np.abs(np.bincount((confidence * 5).astype(int), confidence - is_correct)).sum() / 3000 < 0.03


@pytest.mark.parametrize("size_factor", [1, 10])
def test_confidence_is_low_in_a_split_continuum_and_high_in_a_separate_type(size_factor):
    rng = np.random.default_rng(0)
    is_separate_type = np.arange(900) < 200
    position = rng.normal(size=(900, 1))
    log_means = rng.normal(0, 1, 200) + np.where(
        is_separate_type[:, None], rng.normal(0, 1, 200), position * rng.normal(0, 0.4, 200)
    )
    adata = anndata.AnnData(rng.poisson(size_factor * np.exp(log_means)))
    uf.tl.mixture(adata, 3)
    uf.tl.classify(adata, adata)
    for confidence in (adata.obs["mixture_confidence"], adata.obs["predicted_confidence"]):
        assert confidence[~is_separate_type].mean() < 0.85
        assert confidence[is_separate_type].mean() > 0.99


def test_confidence_predicts_the_agreement_between_halves_of_real_counts():
    adata = read_dataset("zheng_sorted_pbmc")[::2]
    half = adata.X.copy()
    half.data = np.random.default_rng(0).binomial(half.data.astype(int), 0.5).astype(np.float32)
    first = uf.tl.mixture(anndata.AnnData(half), 8, rng=0, copy=True).obs
    second = uf.tl.mixture(anndata.AnnData(adata.X - half), 8, rng=1, copy=True).obs
    second_to_first = pd.crosstab(first["mixture"], second["mixture"]).idxmax()
    is_agreeing = second_to_first[second["mixture"]].to_numpy() == first["mixture"].to_numpy()
    predicted_agreement = first["mixture_confidence"] * second["mixture_confidence"]
    assert predicted_agreement.mean() == pytest.approx(is_agreeing.mean(), abs=0.03)
    assert is_agreeing[predicted_agreement > 0.95].mean() > 0.98 > 0.8 > is_agreeing[predicted_agreement < 0.7].mean()


@pytest.mark.parametrize("n_clusters", [1, 2, 5])
@pytest.mark.parametrize("has_true_size_factors", [True, False])
def test_the_number_of_clusters_is_recovered(n_clusters, has_true_size_factors):
    adata = uf.datasets.simulate_mixture(500, 300, n_clusters, rng=n_clusters)
    if not has_true_size_factors:
        del adata.obs["size_factors"]
    uf.tl.mixture(adata)
    assert adata.obs["mixture"].nunique() == n_clusters
    assert compute_adjusted_rand_index(adata) == 1


def test_more_clusters_than_simd_lanes_are_recovered():
    adata = uf.datasets.simulate_mixture(600, 150, 18, marker_fraction=0.2)
    uf.tl.mixture(adata, 18)
    assert compute_adjusted_rand_index(adata) > 0.99


@pytest.mark.usefixtures("small_samples", "tiny_tiles")
def test_cells_outside_the_samples_are_scored(monkeypatch):
    monkeypatch.setattr("umifit._mixture.block_data.TARGET_MATRIX_SIZE", 0)
    adata = uf.datasets.simulate_mixture(300, 100, 3, fold_change=8)
    uf.tl.mixture(adata, 3)
    assert compute_adjusted_rand_index(adata) > 0.98
    assert uf.get.params(adata, "mixture")["gene"].nunique() == 30
    monkeypatch.setattr("umifit._mixture.block_data.TARGET_MATRIX_SIZE", 80 * 120)
    uf.tl.mixture(adata, 3)
    assert compute_adjusted_rand_index(adata) == 1
    assert uf.get.params(adata, "mixture")["gene"].nunique() == 80


def test_a_large_gene_block_does_not_dominate_an_antibody_block():
    adata = simulate_genes_and_antibodies(2000)
    uf.tl.mixture(adata, blocks=["X", "protein"])
    assert compute_adjusted_rand_index(adata, "type_and_state") > 0.97
    uf.tl.mixture(adata, 2, blocks=["X", "protein"], block_weights={"X": 0})
    assert compute_adjusted_rand_index(adata, "state") > 0.97


def test_antibody_size_factors_are_robust_to_markers():
    adata = simulate_genes_and_antibodies()
    adata.obsm["protein"]["CD16"] *= np.where(adata.obs["state"], 100, 1)
    uf.tl.mixture(adata, 4, blocks=["X", "protein"])
    mean_by_state = pd.Series(adata.obsm["mixture_exposure"][:, 1]).groupby(adata.obs["state"].to_numpy()).mean()
    assert mean_by_state[1] / mean_by_state[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("has_stored_size_factors", [True, False])
def test_gene_size_factors_use_all_genes_and_no_antibodies(has_stored_size_factors):
    adata = simulate_genes_and_antibodies()
    library_size = to_dense(adata.X).sum(axis=1)
    combined = anndata.AnnData(np.hstack([to_dense(adata.X), adata.obsm["protein"]]))
    combined.var["feature_types"] = ["Gene Expression"] * 200 + ["Antibody Capture"] * 17
    if has_stored_size_factors:
        combined = uf.pp.size_factors(combined, copy=True)[:, 170:].copy()
    uf.tl.mixture(combined, 2)
    for exposure in (combined.obsm["mixture_exposure"][:, 0], combined.obs["size_factors"]):
        np.testing.assert_allclose(exposure, library_size / library_size.mean())


def test_a_block_named_protein_coding_is_not_an_antibody_panel(adata):
    adata.var["biotype"] = ["protein_coding"] * 45 + ["lncRNA"] * 15
    uf.tl.mixture(adata, 3, blocks="biotype")
    library_size = to_dense(adata.X)[:, :45].sum(axis=1)
    np.testing.assert_allclose(adata.obsm["mixture_exposure"][:, 0], library_size / library_size.mean())


@pytest.mark.parametrize("missing_value", [0, np.nan])
def test_feature_types_are_blocks_that_a_cell_may_lack(missing_value):
    adata = simulate_genes_and_antibodies()
    counts = np.hstack([to_dense(adata.X), adata.obsm["protein"]])
    counts[:40, 200:] = missing_value
    combined = anndata.AnnData(counts, adata.obs)
    combined.var["feature_types"] = ["Gene Expression"] * 200 + ["Antibody Capture"] * 17
    uf.tl.mixture(combined, 4)
    assert compute_adjusted_rand_index(combined[40:], "type_and_state") > 0.95
    assert combined.obs["mixture_confidence"].iloc[:40].mean() < 0.8
    assert uf.get.params(combined, "mixture")["block"].unique().tolist() == ["Gene Expression", "Antibody Capture"]
    no_genes = anndata.AnnData(np.where(np.arange(217) < 200, missing_value, counts), var=combined.var)[40:].copy()
    uf.tl.classify(no_genes, combined)
    assert not no_genes.obsm["predicted_loglik_Gene Expression"].any()
    uf.tl.diagnose(combined, "mixture")
    assert combined.var["mixture_residual_variance"].notna().tolist() == [True] * 200 + [False] * 17


def test_modalities_are_matched_by_cell_name(tmp_path):
    adata = simulate_genes_and_antibodies()
    data = mudata.MuData(
        {"rna": anndata.AnnData(adata.to_df()), "prot": anndata.AnnData(adata.obsm["protein"][:39:-1])}
    )
    uf.tl.mixture(data, 4)
    names = adata.obs_names[40:]
    assert adjusted_rand_score(adata.obs["type_and_state"][names], data.obs["mixture"][names]) > 0.95
    data.write(tmp_path / "both.h5mu")
    uf.tl.classify(data, mudata.read(tmp_path / "both.h5mu"))
    assert (data.obs["predicted"] == data.obs["mixture"])[names].mean() > 0.99


def test_a_gaussian_block_is_fitted_and_scored():
    adata = simulate_genes_and_antibodies()
    values = np.random.default_rng(0).normal(100 + 3 * adata.obs["state"].to_numpy()[:, None], [0.5, 1, 2], (400, 3))
    adata.obsm["intensity"] = values
    uf.tl.mixture(adata, 4, blocks=["X", "intensity"], likelihood={"intensity": "gaussian"})
    assert compute_adjusted_rand_index(adata, "type_and_state") > 0.97
    table = uf.get.params(adata, "mixture").query("block == 'intensity'")
    mean, variance = (table[name].to_numpy().reshape(4, 3) for name in ("mean", "dispersion"))
    np.testing.assert_allclose(variance[0], [0.25, 1, 4], rtol=0.2)
    uf.tl.classify(adata, adata)
    expected = stats.norm.logpdf(values[:, None], mean, np.sqrt(variance)).sum(axis=2)
    np.testing.assert_allclose(adata.obsm["predicted_loglik_intensity"], expected)


def test_results_are_independent_of_order_cell_names_and_thread_count():
    adata = uf.datasets.simulate_mixture(300, 60, 4, fold_change=2)
    del adata.obs["size_factors"]
    cells, genes = (np.random.default_rng(0).permutation(length) for length in adata.shape)
    shuffled = anndata.AnnData(adata.X[cells][:, genes], var=adata.var.iloc[genes])
    uf.tl.mixture(adata, 5, n_jobs=1)
    uf.tl.mixture(shuffled, 5, n_jobs=3)
    np.testing.assert_allclose(shuffled.obsm["mixture_posterior"], adata.obsm["mixture_posterior"][cells], atol=1e-8)


@pytest.mark.parametrize("storage", ["csc", "fortran", "uint16", "backed", "dask", "layer"])
def test_results_are_independent_of_the_storage_format(adata, storage, tmp_path):
    expected = uf.tl.mixture(adata, 3, copy=True)
    other = adata.copy()
    if storage == "backed":
        adata.write_h5ad(tmp_path / "a.h5ad")
        other = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    elif storage == "dask":
        other.X = da.from_array(to_dense(adata.X), chunks=(40, 25))
    elif storage == "layer":
        other.layers["counts"] = adata.X
        other.X = adata.X / 3
    elif storage == "csc":
        other.X = adata.X.tocsc()
    elif storage == "fortran":
        other.X = np.asfortranarray(to_dense(adata.X))
    else:
        other.X = adata.X.astype(np.uint16)
    uf.tl.mixture(other, 3, layer="counts" if storage == "layer" else None)
    np.testing.assert_allclose(other.obsm["mixture_posterior"], expected.obsm["mixture_posterior"], atol=1e-9)


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_lazy_blocks_of_every_type_give_the_in_memory_results(file_format, tmp_path):
    adata = simulate_genes_and_antibodies(60)
    path = tmp_path / f"a.{file_format}"
    adata.obsm["intensity"] = np.random.default_rng(0).normal(adata.obs["state"].to_numpy()[:, None], 1, (400, 3))
    getattr(adata, f"write_{file_format}")(path)
    lazy = anndata.experimental.read_lazy(path)
    options = {"blocks": ["X", "protein", "intensity"]}
    for data in (adata, lazy):
        uf.tl.mixture(data, 4, likelihood={"intensity": "gaussian"}, **options)
        uf.tl.classify(data, data, key_added="again")
        uf.tl.classify(data, data, groupby="type_and_state", likelihood={"intensity": "gaussian"}, **options)
    for name in ("mixture_posterior", "again_loglik", "predicted_posterior"):
        np.testing.assert_allclose(lazy.obsm[name], adata.obsm[name], atol=1e-6)


@pytest.mark.usefixtures("small_samples")
def test_the_matrix_is_read_a_fixed_number_of_times():
    adata = uf.datasets.simulate_mixture(300, 100, 3)
    rows_read = []

    def record_read(chunk):
        """Record the number of rows of `chunk`, and return it unchanged."""
        rows_read.append(len(chunk))
        return chunk

    counts = da.from_array(to_dense(adata.X), chunks=(150, 100))
    adata.X = counts.map_blocks(record_read, meta=np.empty((0, 0)))
    uf.tl.mixture(adata, 3)
    assert sum(rows_read) == 3 * 300
    uf.tl.classify(adata, adata)
    assert sum(rows_read) == 5 * 300


def test_empty_and_masked_cells_do_not_affect_other_cells(adata):
    counts = to_dense(adata.X)
    counts[:5] = 0
    counts[:, 0] = 0
    full = anndata.AnnData(counts)
    obs_mask = np.arange(150) < 140
    expected = uf.tl.mixture(full[5:140], 3, copy=True)
    uf.tl.mixture(full, 3, mask_obs=obs_mask)
    np.testing.assert_allclose(full.obsm["mixture_posterior"][5:140], expected.obsm["mixture_posterior"], atol=1e-8)
    np.testing.assert_allclose(full.obsm["mixture_posterior"][0], full.uns["mixture"]["prevalence"])
    assert full.obs["mixture"].notna().tolist() == obs_mask.tolist()


def test_the_scale_of_size_factors_changes_only_the_rates(adata):
    scaled = adata.copy()
    scaled.obs["size_factors"] *= 1024
    first, second = (uf.get.params(uf.tl.mixture(data, 3, copy=True), "mixture") for data in (adata, scaled))
    np.testing.assert_allclose(second[["mean", "dispersion"]] * [1024, 1], first[["mean", "dispersion"]], rtol=1e-6)


@pytest.mark.parametrize(("n_cells", "n_clusters"), [(1, 1), (2, 2), (5, 4)])
def test_no_cluster_is_empty_with_few_cells(adata, n_cells, n_clusters):
    assert uf.tl.mixture(adata[:n_cells], n_clusters, copy=True).obs["mixture"].nunique() == n_clusters


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore:.*not unique")
def test_results_are_usable_after_saving_and_loading(file_format, tmp_path):
    adata = simulate_genes_and_antibodies()
    adata.var_names = ["twice", "twice", *adata.var_names[2:]]
    adata.obs["type"] = np.array(["T/NK", "é +"])[adata.obs["state"]]
    uf.tl.mixture(adata, blocks=["X", "protein"])
    uf.tl.classify(adata, adata, groupby="type", blocks=["X", "protein"])
    uf.tl.diagnose(adata, "mixture")
    getattr(adata, f"write_{file_format}")(tmp_path / "saved")
    saved = getattr(anndata, f"read_{file_format}")(tmp_path / "saved")
    pd.testing.assert_frame_equal(uf.get.params(saved, "mixture"), uf.get.params(adata, "mixture"))
    assert (saved.obs["predicted"].astype(str) == adata.obs["type"].astype(str)).mean() > 0.97
    uf.tl.diagnose(saved, "mixture")
    uf.tl.classify(saved, saved)
    assert (saved.obs["predicted"].astype(str) == saved.obs["mixture"].astype(str)).mean() > 0.99


def test_diagnostics_are_within_clusters_and_are_removed_by_a_refit():
    adata = uf.datasets.simulate_mixture(600, 80, mean=5, marker_fraction=0.3)
    uf.tl.mixture(adata, 3)
    uf.tl.fit_nb(adata)
    for model in ("nb", "mixture"):
        uf.tl.diagnose(adata, model)
    top_eigenvalue = {key: adata.uns[key]["diagnosis"]["correlation"]["eigenvalues"][0] for key in ("nb", "mixture")}
    assert top_eigenvalue["mixture"] < 2.2 < 8 < top_eigenvalue["nb"]
    assert (adata.var["mixture_fit_padj"] < 0.05).sum() <= 2
    uf.tl.mixture(adata, 2)
    assert not adata.var.columns.str.startswith("mixture").any()


def test_diagnostics_find_the_counts_after_they_moved_to_a_layer(adata):
    uf.tl.mixture(adata, 3, mask_obs=np.arange(150) > 4)
    expected = uf.tl.diagnose(adata, "mixture", copy=True).var["mixture_residual_variance"]
    adata.layers.update(spliced=adata.X.multiply(adata.X > 2), counts=adata.X)
    adata.X = adata.X.log1p()
    moved = uf.tl.diagnose(adata[:, :9:-1], "mixture", copy=True).var["mixture_residual_variance"]
    np.testing.assert_allclose(moved, expected[moved.index])
    del adata.layers["counts"]
    with pytest.raises(ValueError, match=r"stale.*no layer.*tl\.mixture"):
        uf.tl.diagnose(adata, "mixture")


def test_plots_of_a_mixture_are_those_of_a_fit_within_its_clusters(adata):
    uf.tl.mixture(adata, 3)
    uf.tl.fit_nb(adata, groupby="mixture")
    ax = uf.pl.gene_fit(adata, "gene_1", model=["nb", "mixture"], group="0")
    np.testing.assert_allclose(*(line.get_ydata() for line in ax.lines))
    np.testing.assert_allclose(
        *(uf.pl.dispersion(adata, key).collections[0].get_offsets() for key in ("nb", "mixture"))
    )
    with pytest.raises(ValueError, match=r"fit_telegraph\(adata, groupby='mixture'\)"):
        uf.pl.bursting(adata, "mixture")


def test_residual_plots_follow_the_clusters(adata):
    uf.tl.mixture(adata, 3)
    uf.tl.diagnose(adata, "mixture")
    assert "do not fit" in uf.pl.diagnostics(adata, "mixture").get_suptitle()
    assert len(uf.pl.qq(adata, "mixture", group="1").lines) == 2
    assert uf.pl.residual_correlation(adata, "mixture").images[0].get_array().shape == (40, 40)

    def get_plotted_variances():
        """Return the sorted y coordinates of all points of `pl.residuals`."""
        collections = uf.pl.residuals(adata, "mixture").collections
        return np.sort(np.concatenate([collection.get_offsets()[:, 1] for collection in collections]))

    np.testing.assert_allclose(get_plotted_variances(), np.sort(adata.var["mixture_residual_variance"]))
    adata.obs["mixture"] = adata.obs["mixture"].to_numpy()[::-1]
    expected = uf.tl.diagnose(adata, "mixture", copy=True).var["mixture_residual_variance"]
    np.testing.assert_allclose(get_plotted_variances(), np.sort(expected))
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "positive integer"),
        ({"n_clusters": 151}, "too few to fill"),
        ({"mask_obs": np.arange(150) < 9}, "too few to choose"),
        ({"blocks": ["X", "scale"]}, "Did you mean 'scaled'"),
        ({"blocks": ["X", "X"]}, "no duplicates"),
        ({"blocks": ["X", "scaled"]}, "'gaussian'"),
        ({"blocks": ["X", "pair"]}, "size_factors={'pair': None}"),
        ({"blocks": ["with_nan"]}, "NaN .* 'cell_3'"),
        ({"layer": "logged"}, "normalized"),
        ({"likelihood": "zinb"}, "likelihood must be"),
        ({"dispersion": {"rna": 1}}, "not a block"),
        ({"dispersion": -1}, "non-negative"),
        ({"block_weights": {"X": 0}}, "not all 0"),
        ({"size_factors": "negative"}, "cell_0"),
        ({"key_added": "size_factors"}, "another key_added"),
    ],
)
def test_invalid_arguments_raise_without_modifying_the_input(adata, options, message):
    adata.obsm["scaled"] = np.full((150, 5), -0.5)
    adata.obsm["pair"] = np.ones((150, 2))
    adata.obs["negative"] = -1.0
    adata.layers["logged"] = np.log1p(to_dense(adata.X))
    adata.layers["with_nan"] = to_dense(adata.X)
    adata.layers["with_nan"][3, 4] = np.nan
    initial_state = capture_annotation_state(adata)
    with pytest.raises((ValueError, KeyError), match=message):
        uf.tl.mixture(adata, **options)
    assert capture_annotation_state(adata) == initial_state


def test_the_plot_has_a_subplot_for_each_block():
    adata = simulate_genes_and_antibodies()
    uf.tl.mixture(adata, blocks=["X", "protein"])
    figure = uf.pl.mixture(adata)
    figure.canvas.draw()
    titles = [ax.get_title() for ax in figure.axes if ax.get_title()]
    assert titles == ["Cluster means: X", "Cluster means: protein", "Confidence", "Held-out cells"]
    ax = pyplot.subplots()[1]
    assert uf.pl.mixture(adata, block="protein", ax=ax) is ax
    assert ax.images[0].get_array().shape == (17, 4)
    pyplot.close("all")


@pytest.mark.parametrize(
    ("name", "label_columns", "min_rand_index"),
    [
        ("mixology_dropseq_3cl", ["cell_line"], 0.99),
        ("mixology_celseq2_3cl", ["cell_line"], 0.99),
        ("mixology_rnamix_celseq2", ["H2228_prop", "H1975_prop"], 0.93),
        ("zheng_sorted_pbmc", ["cell_type"], 0.66),
        ("bulk_pasilla", ["condition"], 1),
    ],
)
def test_real_populations_are_recovered(name, label_columns, min_rand_index):
    adata = read_dataset(name)
    adata.obs["truth"] = adata.obs.groupby(label_columns, observed=True).ngroup()
    uf.tl.mixture(adata, adata.obs["truth"].nunique())
    singlets = adata[adata.obs["demuxlet_cls"] == "SNG"] if "demuxlet_cls" in adata.obs else adata
    assert compute_adjusted_rand_index(singlets, "truth") >= min_rand_index


@pytest.mark.parametrize("seed", [0, 4])
def test_the_selected_clusters_include_two_types_that_differ_in_two_antibodies(seed):
    adata = uf.datasets.simulate_citeseq(rng=seed)
    uf.tl.mixture(adata, blocks=["X", "protein"])
    table = pd.crosstab(adata.obs["mixture"], adata.obs["true_type"]).to_numpy()
    assert table.shape == (5, 5)
    assert table.max(axis=0).sum() > 0.98 * adata.n_obs
