"""The zero-inflated and binomial fits, and model selection."""

import anndata
import numpy as np
import pytest
from scipy import optimize, stats

import umifit as uf
from umifit_testing.support import make_adata, make_small_adata, read_dataset, to_dense


def compute_zinb_loglik(counts, exposure, mean, dispersion, zero_fraction):
    """Compute one gene's zero-inflated log-likelihood with SciPy; `mean` is over all cells, at exposure 1."""
    nb_mean = mean / (1 - zero_fraction) * exposure
    size = 1 / max(dispersion, 1e-300)
    distribution = stats.nbinom(size, size / (size + nb_mean)) if dispersion else stats.poisson(nb_mean)
    return np.log(zero_fraction * (counts == 0) + (1 - zero_fraction) * distribution.pmf(counts) + 1e-300).sum()


def simulate_zinb(n_cells, n_genes, zero_fraction, **options):
    """Simulate negative binomial counts with `options`, and set each to 0 with probability `zero_fraction`."""
    adata = uf.datasets.simulate_nb(n_cells, n_genes, **options)
    adata.X = to_dense(adata.X) * (np.random.default_rng(5).random(adata.shape) >= zero_fraction)
    return adata


@pytest.mark.parametrize("source", ["simulated", "real"])
def test_zinb_loglik_is_never_below_scipy(source, pbmc700):
    if source == "simulated":
        options = {"mean": np.geomspace(0.2, 300, 12), "dispersion": np.resize([0, 0.4], 12)}
        adata = simulate_zinb(300, 12, np.resize([0, 0.02, 0.5], 12), **options)
    else:
        adata = pbmc700[:, ::64].copy()
    uf.tl.fit_zinb(adata)
    exposure = adata.obs["size_factors"].to_numpy()
    for counts, row in zip(to_dense(adata.X).T, uf.get.params(adata, "zinb").itertuples(), strict=True):
        expected_loglik = compute_zinb_loglik(counts, exposure, row.mean, row.dispersion, row.zero_fraction)
        assert row.loglik == pytest.approx(expected_loglik, abs=1e-6)
        for initial_zero_fraction in (0.01, 0.6):
            reference = optimize.minimize(
                lambda x, counts=counts: -compute_zinb_loglik(counts, exposure, *np.exp(x[:2]), x[2]),
                [np.log(counts.mean()), -1, initial_zero_fraction],
                bounds=[(-9, 9), (-9, 6), (0, 0.99)],
            )
            assert row.loglik > -reference.fun - 1e-5


def test_zinb_recovers_the_parameters_and_both_boundaries():
    adata = simulate_zinb(3000, 90, np.repeat([0.3, 0.3, 0], 30), mean=6, dispersion=np.repeat([0.3, 0, 0.3], 30))
    estimates = uf.tl.fit_zinb(adata, copy=True).var[["zinb_mean", "zinb_dispersion", "zinb_zero_fraction"]].to_numpy()
    np.testing.assert_allclose(estimates[:30].mean(axis=0), [4.2, 0.3, 0.3], rtol=0.03)
    assert 8 < (estimates[30:60, 1] == 0).sum() < 22
    assert 8 < (estimates[60:, 2] == 0).sum() < 22


@pytest.mark.usefixtures("tiny_tiles")
def test_binomial_matches_scipy():
    adata = make_small_adata()
    counts = to_dense(adata.X)
    counts[3, 20] = np.nan
    adata.X = counts
    adata.obs["size_factors"] = 1.0
    uf.tl.fit_binomial(adata, mask_var=np.arange(24) > 0)
    trials = np.nansum(counts, axis=1, keepdims=True)
    counts = counts[:, 1:]
    probability = np.nansum(counts, axis=0) / (trials * np.isfinite(counts)).sum(axis=0)
    distribution = stats.binom(trials, probability)
    var = adata.var.iloc[1:]
    deviance = 2 * (stats.binom.logpmf(counts, trials, counts / trials) - distribution.logpmf(counts))
    np.testing.assert_allclose(var["binomial_mean"], probability * trials.mean())
    np.testing.assert_allclose(var["binomial_loglik"], np.nansum(distribution.logpmf(counts), axis=0))
    np.testing.assert_allclose(var["binomial_deviance"], np.nansum(deviance, axis=0))
    for kind in ("pearson", "deviance", "quantile"):
        uf.pp.residuals(adata, kind, model="binomial", clip=None)
    expected_residuals = (counts - distribution.mean()) / distribution.std()
    np.testing.assert_allclose(adata.layers["pearson_residuals"][:, 1:], expected_residuals, atol=1e-5)
    np.testing.assert_allclose(adata.layers["deviance_residuals"][:, 1:] ** 2, deviance, atol=1e-4)
    quantile = stats.norm.cdf(to_dense(adata.layers["quantile_residuals"][:, 1:]))
    assert not ((quantile < distribution.cdf(counts - 1) - 1e-6) | (quantile > distribution.cdf(counts) + 1e-6)).any()
    assert len(uf.pl.diagnostics(adata, "binomial").axes) == 6


def test_multinomial_counts_pass_the_binomial_tests():
    rng = np.random.default_rng(0)
    abundances = np.r_[500, np.geomspace(0.02, 5, 999)]
    library_sizes = rng.lognormal(7, 0.5, 500).astype(int)
    adata = make_adata(rng.multinomial(library_sizes, abundances / abundances.sum()))
    uf.tl.fit_binomial(adata)
    uf.tl.diagnose(adata, "binomial")
    assert 0.02 < (adata.var["binomial_fit_pvalue"] < 0.05).mean() < 0.07
    assert adata.var["binomial_residual_variance"].iloc[0] == pytest.approx(1, abs=0.15)  # a third of all counts


def test_zinb_fits_bulk_counts():
    adata = read_dataset("bulk_pasilla")[:, ::10].copy()
    uf.tl.fit_zinb(adata)
    uf.tl.fit_nb(adata)
    assert (adata.var["zinb_status"] == adata.var["nb_status"]).all()
    assert not (adata.var["zinb_loglik"] < adata.var["nb_loglik"] - 1e-6).any()


def fit_and_compare_models(adata, **options):
    """Fit the Poisson, NB, zero-inflated and telegraph models with `options`, compare them, and return `adata.var`."""
    for fit in (uf.tl.fit_poisson, uf.tl.fit_nb, uf.tl.fit_zinb):
        fit(adata, **options)
    uf.tl.fit_telegraph(adata, intervals=None, **options)
    uf.tl.compare_models(adata)
    return adata.var


def test_the_true_model_is_selected(tmp_path):
    exposure = np.random.default_rng(0).lognormal(0, 0.3, 1500)
    datasets = {
        "poisson": simulate_zinb(1500, 20, 0, mean=5, dispersion=0, size_factors=exposure),
        "nb": simulate_zinb(1500, 20, 0, mean=5, dispersion=0.5, size_factors=exposure),
        "zinb": simulate_zinb(1500, 20, 0.3, mean=20, dispersion=0.3, size_factors=exposure),
        "telegraph": uf.datasets.simulate_telegraph(1500, 20, k_on=0.5, k_off=0.5, k_syn=30, size_factors=exposure),
    }
    counts = np.hstack([to_dense(dataset.X) for dataset in datasets.values()] + [np.zeros((1500, 1))])
    adata = make_adata(counts, exposure)
    var = fit_and_compare_models(adata)
    assert (var["best_model"].iloc[:80] == np.repeat(list(datasets), 20)).mean() > 0.95
    assert var[["best_model", "nb_vs_poisson_pvalue"]].iloc[80].isna().all()
    np.testing.assert_allclose(var["zinb_aic"], 6 - 2 * var["zinb_loglik"])
    np.testing.assert_allclose(var["nb_bic"], 2 * np.log(1500) - 2 * var["nb_loglik"])

    adata.write_h5ad(tmp_path / "compared.h5ad")
    adata = anndata.read_h5ad(tmp_path / "compared.h5ad")
    uf.tl.fit_nb(adata, mask_obs=np.arange(1500) > 0)
    assert not adata.var.filter(regex="best_model|_vs_|_aic").columns.any()
    with pytest.raises(ValueError, match=r"different cells.*models="):
        uf.tl.compare_models(adata)


@pytest.mark.parametrize("n_groups", [1, 3])
@pytest.mark.parametrize(
    ("dispersion", "comparisons"), [(0, ["nb_vs_poisson"]), (0.5, ["zinb_vs_nb", "telegraph_vs_nb"])]
)
def test_likelihood_ratio_tests_are_calibrated_on_the_boundary(dispersion, comparisons, n_groups):
    adata = uf.datasets.simulate_nb(600, 1000, mean=4, dispersion=dispersion, depth_sd=0.25)
    adata.obs["group"] = np.arange(600) % n_groups
    var = fit_and_compare_models(adata, groupby="group")
    for comparison in comparisons:
        assert 0.025 < (var[f"{comparison}_pvalue"] < 0.05).mean() < 0.075, comparison
