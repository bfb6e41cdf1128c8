"""`tl.fit_nb` with a design: its estimates, residuals, diagnostics, storage and resource use."""

import tracemalloc

import anndata
import dask.array as da
import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

import umifit as uf
from umifit_testing.support import assert_annotations_close, capture_annotation_state, to_dense

DESIGNS = ["~ batch", "~ batch + x"]  # fitted on interpolation nodes, and on the cells


def simulate_regression(n_cells=400, n_genes=20, *, mean_range=(0.3, 30), dispersion=0.4, seed=0):
    """Simulate NB counts that depend on `obs["batch"]` and `obs["x"]`, with baseline means spanning `mean_range`."""
    rng = np.random.default_rng(seed)
    batch = rng.integers(3, size=n_cells)
    x = rng.normal(size=n_cells)
    size_factors = rng.lognormal(0, 0.4, n_cells)
    effects = rng.normal(0, 0.6, (3, n_genes))[batch] + np.outer(x, rng.normal(0, 0.3, n_genes))
    mean = size_factors[:, None] * np.geomspace(*mean_range, n_genes) * np.exp(effects)
    obs = {"batch": np.array(["b10", "b2", "é T/NK"])[batch], "x": x, "size_factors": size_factors}
    return anndata.AnnData(rng.poisson(rng.gamma(1 / dispersion, mean * dispersion)).astype(np.float32), obs=obs)


def fit_and_diagnose(adata, design, **options):
    """Run `tl.fit_nb` with `design` and `options` and then `tl.diagnose` in place, and return `adata`."""
    uf.tl.fit_nb(adata, design=design, **options)
    uf.tl.diagnose(adata)
    return adata


def compute_fitted_means(adata, design):
    """Compute the fitted means (cells × genes) from the stored coefficients and formulaic's matrix for `design`."""
    matrix = formulaic.model_matrix(design, adata.obs).to_numpy(float)
    return adata.obs["size_factors"].to_numpy()[:, None] * np.exp(matrix @ adata.varm["nb_coef"].T)


def fit_with_statsmodels(adata, design, gene, dispersion):
    """Fit the observed counts of one `gene` index with statsmodels at a fixed `dispersion`, and return its result."""
    counts = to_dense(adata.X[:, [gene]]).ravel()
    matrix = formulaic.model_matrix(design, adata.obs).to_numpy(float)
    family = sm.families.NegativeBinomial(alpha=dispersion) if dispersion else sm.families.Poisson()
    is_observed = np.isfinite(counts)
    exposure = adata.obs["size_factors"].to_numpy()[is_observed]
    return sm.GLM(counts[is_observed], matrix[is_observed], family, exposure=exposure).fit(tol=1e-13)


@pytest.mark.parametrize("design", [*DESIGNS, "~ 0 + batch + batch:x"])
@pytest.mark.parametrize("has_missing", [False, True])
def test_fits_match_statsmodels_and_maximize_the_profile_likelihood(design, has_missing):
    adata = simulate_regression(n_genes=6)
    if has_missing:
        adata.X[np.random.default_rng(1).random(adata.shape) < 0.1] = np.nan
    uf.tl.fit_nb(adata, design=design)
    for gene, row in enumerate(adata.var.itertuples()):
        below, optimum, above = (
            fit_with_statsmodels(adata, design, gene, row.nb_dispersion * factor) for factor in (0.999, 1, 1.001)
        )
        np.testing.assert_allclose(adata.varm["nb_coef"][gene], optimum.params, atol=1e-6)
        assert row.nb_loglik == pytest.approx(optimum.llf, abs=1e-6)
        assert max(below.llf, above.llf) < optimum.llf
        curvature = (2 * optimum.llf - below.llf - above.llf) / (0.001 * row.nb_dispersion) ** 2
        assert row.nb_dispersion_se == pytest.approx(curvature**-0.5, rel=1e-2)


def test_real_cells_match_statsmodels(pbmc3k):
    uf.pp.size_factors(pbmc3k)
    pbmc3k.obs["mito"] = np.ravel(pbmc3k[:, "MT-CO1"].X.toarray()) / pbmc3k.obs["size_factors"]
    adata = pbmc3k[pbmc3k.obs["cell_type"].notna(), ["LYZ", "ACTB", "CD74", "MALAT1"]].copy()
    uf.tl.fit_nb(adata, design="~ cell_type + mito")
    for gene, dispersion in enumerate(adata.var["nb_dispersion"]):
        expected = fit_with_statsmodels(adata, "~ cell_type + mito", gene, dispersion).params
        np.testing.assert_allclose(adata.varm["nb_coef"][gene], expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["gene", "shrunk", "trend", "shared", 0.3])
def test_an_intercept_only_design_matches_the_fit_without_a_design(mode):
    adata = simulate_regression(mean_range=(0.05, 30))
    no_design = uf.tl.fit_nb(adata, dispersion=mode, copy=True)
    uf.tl.diagnose(no_design)
    fit_and_diagnose(adata, "~ 1", dispersion=mode)
    # Without a design, the library size test also accounts for the dispersion's score.
    approximate_columns = "nb_depth_pvalue", "nb_fit_pvalue", "nb_fit_padj"
    for name in no_design.var.select_dtypes("number"):
        rtol = 0.2 if name in approximate_columns else 1e-3
        np.testing.assert_allclose(adata.var[name], no_design.var[name], rtol=rtol, atol=1e-4, err_msg=name)
    np.testing.assert_allclose(adata.obs["nb_residual_variance"], no_design.obs["nb_residual_variance"], rtol=1e-4)


@settings(max_examples=12)
@given(st.integers(0, 10_000), st.sampled_from(DESIGNS), st.sampled_from([(0.003, 0.1), (1e3, 1e6)]))
def test_genes_with_extreme_means_converge_and_reach_the_intercept_only_loglik(seed, design, mean_range):
    adata = simulate_regression(150, 30, mean_range=mean_range, dispersion=2.0, seed=seed)
    uf.tl.fit_nb(adata, key_added="no_design")
    uf.tl.fit_nb(adata, design=design)
    assert adata.var["nb_status"].tolist() == adata.var["no_design_status"].tolist()
    assert not (adata.var["nb_loglik"] < adata.var["no_design_loglik"] - 1e-6).any()


@pytest.mark.parametrize("design", DESIGNS)
def test_residuals_and_their_sums_account_for_the_covariates(design):
    adata = simulate_regression()
    adata.X[adata.obs["batch"] == "b10", 0] = 0
    adata.X[:, 1] = 0
    adata.X[::7, 2] = np.nan
    fit_and_diagnose(adata, design)
    for kind in ("pearson", "deviance", "quantile"):
        uf.pp.residuals(adata, kind, model="nb", clip=None)
    counts = adata.X[:, 2:]
    mean = compute_fitted_means(adata, design)[:, 2:]
    phi = adata.var["nb_dispersion"].to_numpy()[2:]
    distribution = stats.nbinom(1 / phi, 1 / (1 + phi * mean))
    pearson = adata.layers["pearson_residuals"]
    np.testing.assert_allclose(pearson[:, 2:], (counts - mean) / distribution.std(), atol=1e-5)
    saturated_log_pmf = stats.nbinom.logpmf(counts, 1 / phi, 1 / (1 + phi * counts))
    np.testing.assert_allclose(
        adata.layers["deviance_residuals"][:, 2:] ** 2, 2 * (saturated_log_pmf - distribution.logpmf(counts)), atol=1e-4
    )
    quantile = stats.norm.cdf(adata.layers["quantile_residuals"][:, 2:])
    assert not ((quantile < distribution.cdf(counts - 1) - 1e-6) | (quantile > distribution.cdf(counts) + 1e-6)).any()
    assert np.abs(pearson[adata.obs["batch"] == "b10", :2]).max() < 1e-4
    np.testing.assert_allclose(adata.var["nb_residual_variance"], np.nanvar(pearson, axis=0), rtol=1e-4)
    np.testing.assert_allclose(
        adata.obs["nb_residual_variance"], np.nanvar(np.delete(pearson, 1, 1), axis=1), rtol=1e-4
    )
    np.testing.assert_allclose(
        adata.var["nb_zeros_expected"][2:], (distribution.pmf(0) * np.isfinite(counts)).sum(axis=0), rtol=1e-4
    )


@pytest.mark.parametrize("mode", ["gene", 0.4])
def test_diagnostics_control_the_type_i_error(mode):
    adata = simulate_regression(400, 800, mean_range=(0.005, 10))
    pvalues = fit_and_diagnose(adata, "~ batch + x", dispersion=mode).var.filter(like="pvalue")
    assert (pvalues < 0.05).mean().between(0.005, 0.07).all()
    assert (pvalues < 0.001).mean().max() < 0.005


def test_diagnostics_detect_excess_zeros_and_a_trend_with_library_size():
    adata = simulate_regression(mean_range=(10, 30))
    adata.X[::5, 0] = 0
    adata.X[:, 1] = np.round(adata.X[:, 1] / adata.obs["size_factors"])
    var = fit_and_diagnose(adata, "~ batch + x").var
    assert max(var["nb_zeros_pvalue"].iloc[0], var["nb_depth_pvalue"].iloc[1]) < 1e-4
    assert fit_and_diagnose(adata, "~ batch + log(size_factors)").var["nb_depth_pvalue"].isna().all()


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("storage", ["csr", "csc", "dask", "backed", "reordered"])
def test_results_do_not_depend_on_storage_batch_size_or_order(design, storage, tmp_path, monkeypatch):
    adata = simulate_regression(200, 12)
    expected = fit_and_diagnose(adata.copy(), design)
    monkeypatch.setattr("umifit._core.glm.observations.MAX_BATCH_ENTRIES", 600)
    if storage == "reordered":
        adata = fit_and_diagnose(adata[::-1, ::-1].copy(), design, n_jobs=3)[::-1, ::-1]
    elif storage == "backed":
        adata.X = sparse.csr_matrix(adata.X)
        adata.obs["batch"] = adata.obs["batch"].astype("category")
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = fit_and_diagnose(anndata.read_h5ad(tmp_path / "a.h5ad", backed="r"), design)
    else:
        converters = {"csr": sparse.csr_array, "csc": sparse.csc_array, "dask": lambda x: da.from_array(x, (120, 7))}
        adata.X = converters[storage](adata.X)
        fit_and_diagnose(adata, design)
    assert_annotations_close(adata, expected)
    np.testing.assert_allclose(adata.varm["nb_coef"], expected.varm["nb_coef"], atol=1e-7)


def test_a_saved_fit_keeps_its_level_order_and_can_be_plotted(tmp_path):
    adata = simulate_regression()
    adata.obs = adata.obs.rename(columns={"x": "pct mito"})
    fit_and_diagnose(adata, "~ batch + pct mito", mask_obs=np.arange(400) > 9, mask_var=np.arange(20) > 0)
    table = uf.get.params(adata)
    assert list(table.filter(like="coef_")) == [
        "coef_Intercept",
        "coef_batch[T.b2]",
        "coef_batch[T.é T/NK]",
        "coef_pct mito",
    ]
    expected = uf.pp.residuals(adata, model="nb", copy=True).layers["pearson_residuals"]
    adata.write_h5ad(tmp_path / "a.h5ad")  # which puts b2 before b10
    adata.write_zarr(tmp_path / "a.zarr")
    for saved in (anndata.read_h5ad(tmp_path / "a.h5ad"), anndata.read_zarr(tmp_path / "a.zarr")):
        subset = uf.pp.residuals(saved[::-1, 3:9], model="nb", copy=True)
        np.testing.assert_allclose(subset.layers["pearson_residuals"], expected[::-1, 3:9], atol=1e-6)
    ax = uf.pl.mean_variance(saved)
    assert 0.7 < np.median(ax.lines[0].get_ydata()) / np.median(adata.X[:, 1:].var(axis=0)) < 1.4
    assert uf.pl.gene_fit(saved, "5").lines[0].get_ydata().sum() == pytest.approx(390, rel=0.02)
    assert len(uf.pl.diagnostics(saved).axes) == 6


def test_peak_memory_scales_with_the_batch_and_not_the_matrix(monkeypatch):
    adata = simulate_regression(4000, 600, mean_range=(0.02, 0.1))
    adata.X = sparse.csr_array(adata.X)
    monkeypatch.setattr("umifit._core.glm.observations.MAX_BATCH_ENTRIES", 20_000)
    monkeypatch.setattr("umifit._core.counts.backends.TILE_ENTRIES", 20_000)
    monkeypatch.setattr("umifit._core.counts.spool._MAX_BYTES_IN_MEMORY", 20_000)
    uf.tl.fit_nb(adata[:, :5].copy(), design="~ batch + x")  # imports and compiles
    tracemalloc.start()
    uf.tl.fit_nb(adata, design="~ batch + x", n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * adata.n_obs * adata.n_vars / 3


def test_changed_covariates_make_a_fit_stale_and_a_refit_removes_the_coefficients():
    adata = uf.tl.fit_nb(simulate_regression(), design="~ batch + x", copy=True)
    for obs in (adata.obs.assign(x=adata.obs["x"].to_numpy()[::-1]), adata.obs.drop(columns="batch")):
        changed = adata.copy()
        changed.obs = obs
        with pytest.raises(ValueError, match="stale"):
            uf.get.params(changed)
    uf.tl.fit_nb(adata, key_added="no_design")
    uf.tl.compare_models(adata)
    np.testing.assert_allclose(adata.var["nb_aic"], 2 * 5 - 2 * adata.var["nb_loglik"])
    uf.tl.fit_nb(adata)
    assert "nb_coef" not in adata.varm


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "~ gap"}, "'gap' is missing for the cells '0'"),
        ({"design": "~ donor"}, "slope"),
        ({"design": "~ batch + C(donor)"}, "confounded"),
        ({"design": "~ name"}, "no replicates"),
        ({"design": "~ x", "groupby": "batch"}, "cannot be combined with groupby"),
    ],
)
def test_invalid_designs_raise_and_write_nothing(options, message):
    adata = simulate_regression(30)
    adata.obs["gap"] = np.r_[np.nan, np.arange(29)]
    adata.obs["name"] = adata.obs_names
    adata.obs["donor"] = pd.factorize(adata.obs["batch"])[0]
    before = capture_annotation_state(adata)
    with pytest.raises(ValueError, match=message):
        uf.tl.fit_nb(adata, **options)
    assert capture_annotation_state(adata) == before


@pytest.mark.parametrize("design", DESIGNS)
def test_the_source_is_read_at_most_three_times_for_any_number_of_batches(design, monkeypatch):
    adata = simulate_regression(200, 24)
    reads = []

    def record_read(chunk):
        """Append the shape of `chunk` to `reads`, and return `chunk` unchanged."""
        reads.append(chunk.shape)
        return chunk

    adata.X = da.from_array(adata.X, chunks=-1).map_blocks(record_read, meta=adata.X[:0, :0])
    monkeypatch.setattr("umifit._core.glm.observations.MAX_BATCH_ENTRIES", 150)
    uf.tl.fit_nb(adata, design=design)
    assert 1 <= len(reads) <= 3
    reads.clear()
    monkeypatch.undo()
    uf.tl.fit_nb(adata, design="~ batch")
    assert len(reads) == 1


def test_diagnostics_on_nodes_equal_those_on_cells(monkeypatch):
    adata = simulate_regression(mean_range=(0.02, 30))
    adata.obs["half"] = np.resize(["a", "b"], 400)
    adata.obs["size_factors"] = 5000 * adata.obs["size_factors"]
    adata.X[::7, 5] = np.nan
    adata.X[adata.obs["batch"] == "b2", 6] = 0
    expected = fit_and_diagnose(adata, "~ batch + half").copy()
    monkeypatch.setattr("umifit._core.glm.observations.has_fewer_nodes_than_cells", lambda cells: False)
    fit_and_diagnose(adata, "~ batch + half")
    for name in expected.var.select_dtypes("number"):
        # The tail statistic has a steep step, which the nodes interpolate less accurately.
        rtol = 1e-3 if name in {"nb_tail_pvalue", "nb_fit_pvalue", "nb_fit_padj"} else 1e-5
        np.testing.assert_allclose(adata.var[name], expected.var[name], rtol=rtol, err_msg=name)
    np.testing.assert_allclose(adata.obs["nb_residual_variance"], expected.obs["nb_residual_variance"], rtol=1e-6)
