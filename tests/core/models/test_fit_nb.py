"""Poisson and negative binomial fits without covariates, against direct likelihoods and other implementations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import umifit as uf
from umifit_testing import oracles
from umifit_testing.support import REFERENCE_OUTPUTS_DIRECTORY, make_adata, make_small_adata, read_dataset, to_dense


def assert_fit_is_mle(adata, genes, reference_estimates=None):
    """Assert that each of `genes` reports the log-likelihood at its estimates, and that a reference's is no higher.

    `reference_estimates` has a row of (mean, dispersion) for every gene; by default SciPy finds them.
    """
    exposure = adata.obs["size_factors"].to_numpy()
    for gene, counts in zip(genes, to_dense(adata.X[:, genes]).T, strict=True):
        row = adata.var.iloc[gene]
        rounding_tolerance = oracles.compute_rounding_tolerance(counts)
        loglik = oracles.compute_nb_loglik(counts, exposure, row.nb_mean, row.nb_dispersion)
        assert row.nb_loglik == pytest.approx(loglik, abs=1e-8 + rounding_tolerance, rel=0)
        reference = oracles.find_nb_mle(counts, exposure) if reference_estimates is None else reference_estimates[gene]
        assert loglik >= oracles.compute_nb_loglik(counts, exposure, *reference) - 1e-6 - rounding_tolerance, row


def test_poisson_has_the_known_rate_and_likelihood():
    adata = make_adata(np.array([[12], [18], [10]]), [1, 1.5, 0.75])
    uf.tl.fit_poisson(adata)
    means = adata.var["poisson_mean"].item() * adata.obs["size_factors"]
    np.testing.assert_allclose(means, [12.31, 18.46, 9.23], atol=0.005)
    assert adata.var["poisson_loglik"].item() == pytest.approx(stats.poisson.logpmf([12, 18, 10], means).sum())


def test_no_loglik_is_below_glmgampoi_or_scipy(pbmc700):
    uf.tl.fit_nb(pbmc700)
    glmgampoi_estimates = pd.read_csv(REFERENCE_OUTPUTS_DIRECTORY / "glmgampoi_pbmc700.csv").to_numpy()
    assert_fit_is_mle(pbmc700, np.arange(765), glmgampoi_estimates)
    assert_fit_is_mle(pbmc700, np.arange(0, 765, 8))


@pytest.mark.parametrize("name", ["pbmc3k", "bulk_pasilla", "mixology_celseq2_3cl", "larsson2019_fibroblast_cast"])
def test_fit_is_the_mle_on_real_data(name):
    adata = read_dataset(name)
    uf.tl.fit_nb(adata)
    assert set(adata.var["nb_status"]) <= {"ok", "all_zero"}
    genes_by_mean = np.argsort(adata.var["nb_mean"].to_numpy())[: (adata.var["nb_status"] == "ok").sum()]
    assert_fit_is_mle(adata, genes_by_mean[np.linspace(0, len(genes_by_mean) - 1, 60).astype(int)])


@given(
    st.integers(2, 120),
    st.floats(0, 11.6),
    st.floats(-3, 12),
    st.sampled_from([0, 1e-5, 0.1, 3, 40]),
    st.integers(0, 999),
)
def test_fit_is_the_mle_for_any_size_factors_means_and_dispersions(
    n_cells, log_exposure_range, log_mean, dispersion, seed
):
    exposure = np.exp(np.random.default_rng(seed).uniform(-log_exposure_range / 2, log_exposure_range / 2, n_cells))
    adata = uf.datasets.simulate_nb(
        n_cells, 2, mean=np.exp(log_mean), dispersion=dispersion, size_factors=exposure, rng=seed
    )
    uf.tl.fit_nb(adata)
    assert_fit_is_mle(adata, np.flatnonzero(to_dense(adata.X).any(axis=0)))


def test_a_higher_interior_maximum_is_preferred_to_the_boundary():
    # The cells with large size factors make φ = 0 a local maximum, but the count of 30 requires a large φ.
    counts = np.array([1e4, 1e4, 1e4, 30.0, 0, 0, 0, 0])
    exposure = np.array([1e4, 1e4, 1e4, 0.5, 1, 1, 1, 1])
    mean = exposure * counts.sum() / exposure.sum()
    assert ((counts - mean) ** 2 - counts).sum() < 0
    adata = uf.tl.fit_nb(make_adata(counts[:, None], exposure), copy=True)
    assert adata.var["nb_dispersion"].item() > 1
    assert_fit_is_mle(adata, [0])


def test_underdispersed_genes_lie_exactly_on_the_boundary():
    adata = make_adata(np.random.default_rng(0).binomial(10, 0.5, (300, 5)), np.ones(300))
    uf.tl.fit_nb(adata)
    uf.tl.fit_poisson(adata)
    assert (adata.var["nb_dispersion"] == 0).all()
    np.testing.assert_array_equal(adata.var["nb_loglik"], adata.var["poisson_loglik"])


def test_standard_errors_are_calibrated():
    adata = uf.datasets.simulate_nb(1000, 2000, mean=np.geomspace(1, 50, 2000), dispersion=0.4)
    var = uf.tl.fit_nb(adata, copy=True).var
    assert 0.93 < ((var["nb_dispersion"] - 0.4).abs() < 1.96 * var["nb_dispersion_se"]).mean() < 0.965


def test_fixed_and_shared_dispersions_are_maxima():
    adata = make_small_adata()
    uf.tl.fit_nb(adata, dispersion="shared")
    counts = to_dense(adata.X).T
    exposure = adata.obs["size_factors"].to_numpy()

    def compute_profile_loglik(dispersion):
        """Return each gene's log-likelihood at `dispersion`, maximized over its mean."""
        losses = (lambda x, y=y: -oracles.compute_nb_loglik(y, exposure, np.exp(x), dispersion) for y in counts)
        return np.array([-optimize.minimize_scalar(loss).fun for loss in losses])

    expected_dispersion = optimize.minimize_scalar(
        lambda dispersion: -compute_profile_loglik(dispersion).sum(), bounds=(0.1, 2)
    ).x
    np.testing.assert_allclose(adata.var["nb_dispersion"], expected_dispersion, rtol=1e-4)
    uf.tl.fit_nb(adata, dispersion=2)
    np.testing.assert_allclose(adata.var["nb_loglik"], compute_profile_loglik(2), atol=1e-8)


@pytest.mark.parametrize("n_cells", [6, 1000])
def test_the_trend_recovers_a_true_curve(n_cells):
    mean_range = (5, 5000) if n_cells == 6 else (0.1, 50)
    mean = np.geomspace(*mean_range, 3000)
    true_dispersion = 0.1 + 0.3 / mean
    adata = uf.datasets.simulate_nb(n_cells, 3000, mean=mean, dispersion=true_dispersion)
    var = uf.tl.fit_nb(adata, dispersion="trend", copy=True).var
    np.testing.assert_array_equal(var["nb_dispersion"], var["nb_dispersion_trend"])
    assert np.quantile(np.abs(np.log(var["nb_dispersion"] / true_dispersion)), 0.95) < 0.15


def test_shrinking_moves_toward_the_trend_and_reduces_the_error():
    true_dispersion = np.random.default_rng(0).lognormal(np.log(0.3), 0.5, 1500)
    adata = uf.datasets.simulate_nb(60, 1500, mean=np.geomspace(0.3, 30, 1500), dispersion=true_dispersion)
    mle = uf.tl.fit_nb(adata, copy=True).var["nb_dispersion"]
    var = uf.tl.fit_nb(adata, dispersion="shrunk", copy=True).var
    shrunk = var["nb_dispersion"].to_numpy()
    trend = var["nb_dispersion_trend"].to_numpy()
    assert ((shrunk - mle) * (shrunk - trend) <= 1e-12).all()
    shrunk_error, mle_error, trend_error = (
        np.abs(estimate - true_dispersion).mean() for estimate in (shrunk, mle, trend)
    )
    assert shrunk_error < 0.8 * min(mle_error, trend_error)


@pytest.mark.parametrize("mode", ["gene", "shrunk", "trend", "shared", 0, 0.3])
@pytest.mark.parametrize("counts", [np.eye(3, 2), np.full((4, 3), 5), np.array([[0, 1], [9000, 1], [0, 1]])])
def test_every_dispersion_mode_fits_groups_of_one_or_two_cells(mode, counts):
    adata = make_adata(counts)
    adata.obs["pair"] = np.arange(len(counts)) // 2
    uf.tl.fit_nb(adata, dispersion=mode, size_factors=None, groupby="pair")
    assert (adata.var["nb_status"] == "ok").all()
    assert np.isfinite(adata.var["nb_loglik"]).all()
