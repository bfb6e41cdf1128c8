"""`tl.diagnose`: its sums against dense residuals, its type I error and its power."""

import numpy as np
import pytest
from scipy import stats

import umifit as uf
from umifit_testing.support import make_adata, make_small_adata, to_dense

TEST_NAMES = ["fit", "zeros", "tail", "depth"]


def fit_and_flag_rejections(adata, model="nb", **options):
    """Fit and diagnose `model` in place, and return the table (genes × TEST_NAMES) of p-values below 0.05."""
    if model == "telegraph":
        options["intervals"] = None
    getattr(uf.tl, f"fit_{model}")(adata, **options)
    uf.tl.diagnose(adata, model)
    return (adata.var[[f"{model}_{test}_pvalue" for test in TEST_NAMES]] < 0.05).set_axis(TEST_NAMES, axis=1)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("model", ["poisson", "binomial", "nb", "zinb", "telegraph"])
@pytest.mark.parametrize("groupby", [None, "type"])
def test_sums_match_the_dense_residuals(model, groupby):
    adata = uf.pp.size_factors(make_small_adata(), copy=True)
    counts = to_dense(adata.X)
    counts[np.random.default_rng(0).random(counts.shape) < 0.1] = np.nan
    adata.X = counts
    getattr(uf.tl, f"fit_{model}")(adata, groupby=groupby)
    uf.tl.diagnose(adata, model, groupby="type")
    uf.pp.residuals(adata, model=model, clip=None)
    residuals = to_dense(adata.layers["pearson_residuals"])
    np.testing.assert_allclose(adata.var[f"{model}_residual_variance"], np.nanvar(residuals, axis=0), rtol=1e-5)
    np.testing.assert_array_equal(adata.var[f"{model}_zeros_observed"], (counts == 0).sum(axis=0))
    residuals[residuals == 0] = np.nan  # genes with no counts in a group
    np.testing.assert_allclose(adata.obs[f"{model}_residual_variance"], np.nanvar(residuals, axis=1), rtol=1e-5)
    for row in adata.uns[model]["diagnosis"]["samples"].to_dict("records"):
        sample_residuals = residuals[adata.obs["type"] == row["sample"]]
        assert (row["mean"], row["variance"]) == pytest.approx(
            (np.nanmean(sample_residuals), np.nanvar(sample_residuals)), abs=1e-5
        )


def test_expected_zeros_match_scipy():
    adata = make_small_adata()
    fit_and_flag_rejections(adata, dispersion=0.5)
    mean = np.outer(adata.obs["size_factors"], adata.var["nb_mean"])
    np.testing.assert_allclose(
        adata.var["nb_zeros_expected"], stats.nbinom.pmf(0, 2, 2 / (2 + mean)).sum(axis=0), rtol=1e-4
    )


@pytest.mark.parametrize("min_mean", [0.01, 0.1, 1, 10])
@pytest.mark.parametrize(
    ("model", "dispersion"), [("poisson", 0), ("nb", 0.1), ("nb", 2), ("zinb", 0.3), ("telegraph", None)]
)
def test_type_i_error_matches_the_significance_level(model, dispersion, min_mean):
    mean = np.geomspace(min_mean, 10 * min_mean, 2000)
    if model == "telegraph":
        adata = uf.datasets.simulate_telegraph(
            300 if min_mean == 10 else 1000, 2000, k_on=0.7, k_off=2.1, k_syn=4 * mean, depth_sd=0.25
        )
    else:
        adata = uf.datasets.simulate_nb(1000, 2000, mean=mean, dispersion=dispersion)
    if model == "zinb":  # every other gene is zero-inflated; the rest lie on the boundary
        adata.X = adata.X.multiply(np.random.default_rng(1).random(adata.shape) > np.resize([0, 0.2], 2000)).tocsr()
    is_rejected = fit_and_flag_rejections(adata, model)
    assert (is_rejected.mean() <= 0.07).all(), is_rejected.mean()
    assert (adata.var[f"{model}_fit_padj"] < 0.05).sum() <= 3
    if min_mean >= 0.1:
        assert (is_rejected[["fit", "tail", "depth"]].mean() >= 0.02).all(), is_rejected.mean()
        is_testable = adata.var[f"{model}_zeros_expected"] > 5
        if model != "zinb" and is_testable.sum() > 500:
            assert is_rejected["zeros"][is_testable].mean() >= 0.02


@pytest.mark.parametrize(("n_cells", "n_groups"), [(6, 1), (40, 1), (1000, 5), (1000, 50)])
def test_type_i_error_is_controlled_in_small_samples_and_groups(n_cells, n_groups):
    adata = uf.datasets.simulate_nb(n_cells, 1000, mean=np.geomspace(0.02, 200, 1000), dispersion=0.3)
    adata.obs["group"] = np.arange(n_cells) % n_groups
    assert (fit_and_flag_rejections(adata, groupby="group").mean() <= 0.07).all()


def test_pvalues_are_calibrated_for_bulk_counts():
    adata = uf.datasets.simulate_nb(200, 1500, mean=np.geomspace(1e3, 1e7, 1500), dispersion=0.05)
    assert fit_and_flag_rejections(adata)[["fit", "tail", "depth"]].mean().between(0.02, 0.07).all()


@pytest.mark.parametrize("test", ["zeros", "tail", "depth"])
def test_simulated_misspecification_is_detected(test):
    rng = np.random.default_rng(0)
    exposure = rng.lognormal(0, 0.4, (2000, 1))
    rate = 10 * exposure * rng.gamma(10, 0.1, (2000, 200))
    rate_multipliers = {
        "zeros": rng.random(rate.shape) > 0.2,
        "tail": 1 + 4 * (rng.random(rate.shape) < 0.01),
        "depth": exposure**0.15,
    }
    is_rejected = fit_and_flag_rejections(make_adata(rng.poisson(rate * rate_multipliers[test]), exposure.ravel()))
    assert (is_rejected[[test, "fit"]].mean() > 0.9).all()


def test_a_single_outlier_is_detected_by_the_tail_test():
    adata = uf.datasets.simulate_nb(2000, 50, mean=0.2, dispersion=0.2)
    adata.X = to_dense(adata.X) + 60 * np.eye(2000, 50)
    assert fit_and_flag_rejections(adata)["tail"].all()


def test_overdispersion_and_underdispersion_are_detected():
    overdispersed = uf.datasets.simulate_nb(500, 30, mean=5, dispersion=1)
    assert fit_and_flag_rejections(overdispersed, dispersion=0.2)["fit"].all()
    underdispersed = make_adata(np.random.default_rng(0).binomial(10, 0.5, (500, 30)))
    assert fit_and_flag_rejections(underdispersed, size_factors=None)["fit"].all()


def test_poisson_is_rejected_for_marker_genes(pbmc3k):
    fit_and_flag_rejections(pbmc3k, "poisson")
    markers = ["LYZ", "S100A8", "MS4A1", "CD79A", "NKG7", "GNLY", "CD3D", "IL7R", "PPBP", "FCGR3A", "CD14", "FCER1A"]
    assert (pbmc3k.var.loc[markers, "poisson_fit_padj"] < 1e-6).all()


@pytest.mark.parametrize("effect", [0, 0.3])
def test_batch_effects_raise_the_eigenvalues_and_sample_effects(effect):
    rng = np.random.default_rng(0)
    batch = np.arange(900) % 3
    adata = make_adata(rng.poisson(5 * rng.lognormal(0, effect, (3, 150))[batch]), np.ones(900))
    adata.obs["batch"] = batch
    uf.tl.fit_nb(adata)
    uf.tl.diagnose(adata, groupby="batch")
    correlation = adata.uns["nb"]["diagnosis"]["correlation"]
    samples = adata.uns["nb"]["diagnosis"]["samples"]
    eigenvalue_ratios = correlation["eigenvalues"] / correlation["null_eigenvalues"]
    assert (eigenvalue_ratios > 1.1).sum() == (2 if effect else 0)
    assert samples["effect"].between(*((20, np.inf) if effect else (0.7, 1.3))).all()


def test_groups_with_no_counts_do_not_lower_the_residual_variance():
    adata = uf.datasets.simulate_nb(2000, 50, mean=np.geomspace(0.002, 0.007, 50), dispersion=0.2)
    adata.obs["group"] = (np.arange(2000) % 10).astype(str)
    adata.obs["size_factors"] = 1.0
    uf.tl.fit_nb(adata, groupby="group")
    uf.tl.diagnose(adata)
    assert adata.var["nb_residual_variance"].median() == pytest.approx(1, abs=0.05)
