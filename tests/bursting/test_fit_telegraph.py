"""The maximum-likelihood estimates and the regimes of `tl.fit_telegraph`."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import umifit as uf
from umifit_testing import oracles
from umifit_testing.support import get_data_path, make_adata, read_dataset, to_dense


def fit_point_estimates(adata, intervals=None, **options):
    """Fit the telegraph model to `adata` in place, by default without intervals, and return the table of estimates."""
    uf.tl.fit_telegraph(adata, intervals=intervals, **options)
    return uf.get.params(adata, "telegraph")


def assert_loglik_matches_oracle(adata, table, gene_indices):
    """Assert that the log-likelihoods of `gene_indices` in `table` equal a direct sum at the reported rates."""
    exposure = adata.obs["size_factors"].to_numpy()
    for gene, counts in zip(gene_indices, to_dense(adata.X[:, gene_indices]).T, strict=True):
        row = table.iloc[gene]
        expected = oracles.compute_loglik_at_reported_rates(counts, exposure, row)
        assert row.loglik == pytest.approx(expected, abs=0.002), row


def test_no_loglik_is_below_the_best_of_txburst():
    reference = pd.read_csv(get_data_path("txburst_reference.csv"))
    table = fit_point_estimates(read_dataset("larsson2019_fibroblast_cast"), size_factors=None)
    assert set(table["status"]) == {"ok", "many_missing"}
    assert (table.loc[reference["gene"], "loglik"].to_numpy() > reference["best_loglik"] - 1e-4).all()


def test_logliks_of_real_data_with_size_factors_match_direct_evaluation():
    adata = read_dataset("larsson2019_fibroblast_cast")
    table = fit_point_estimates(adata)
    two_state_genes = np.flatnonzero(table["k_syn"] < 5000)
    by_decreasing_mean = two_state_genes[np.argsort(-table["mean"].to_numpy()[two_state_genes])]
    assert_loglik_matches_oracle(adata, table, by_decreasing_mean[:30])
    assert_loglik_matches_oracle(adata, table, np.flatnonzero(table["on_fraction"] == 0)[:20])


def test_the_grid_is_refined_for_a_sharp_cutoff_with_unequal_library_sizes():
    adata = uf.datasets.simulate_telegraph(
        400, 3, k_on=[0.3, 2, 0.5], k_off=[0.2, 0.3, 1], k_syn=[900, 400, 30], depth_sd=0.6
    )
    table = fit_point_estimates(adata)
    assert_loglik_matches_oracle(adata, table, [0, 1, 2])
    np.testing.assert_allclose(table["k_syn"], adata.var["true_k_syn"], rtol=0.15)


@pytest.mark.parametrize("rates", [(0.5, 4, 40), (0.2, 0.2, 15), (3, 1, 25), (0.1, 1, 6)])
def test_scipy_finds_no_higher_likelihood(rates):
    k_on, k_off, k_syn = rates
    adata = uf.datasets.simulate_telegraph(80, 1, k_on=k_on, k_off=k_off, k_syn=k_syn)
    counts = to_dense(adata.X)[:, 0]
    exposure = adata.obs["size_factors"].to_numpy()
    scipy_optimum = optimize.minimize(
        lambda log_rates: -oracles.compute_telegraph_loglik(counts, exposure, *np.exp(log_rates)),
        np.log(rates),
        bounds=[(-6, 5.5)] * 3,
    )
    assert fit_point_estimates(adata)["loglik"].item() > -scipy_optimum.fun - 1e-4


def test_rates_are_recovered_from_a_bimodal_gene():
    table = fit_point_estimates(uf.datasets.simulate_telegraph(5000, 20, k_on=0.4, k_off=0.7, k_syn=30))
    assert (table["regime"] == "two_state").all()
    columns = ["k_on", "k_off", "k_syn", "on_fraction", "burst_frequency", "burst_size"]
    np.testing.assert_allclose(table[columns].median(), [0.4, 0.7, 30, 0.4 / 1.1, 0.4, 30 / 0.7], rtol=0.03)


@pytest.mark.parametrize(("dispersion", "regime"), [(0, "poisson"), (0.5, "bursty")])
def test_regimes_control_type_i_error_and_unbounded_rates_are_nan(dispersion, regime):
    adata = uf.datasets.simulate_nb(300, 1500, mean=np.geomspace(1, 20, 1500), dispersion=dispersion)
    table = fit_point_estimates(adata)
    assert 0.93 < (table["regime"] == regime).mean() < 0.99
    assert table.loc[table["regime"] != "two_state", ["k_off", "k_syn"]].isna().all(axis=None)
    assert table.loc[table["regime"] == "poisson", ["k_on", "burst_size"]].isna().all(axis=None)
    assert (table["loglik"] >= uf.tl.fit_nb(adata, copy=True).var["nb_loglik"] - 1e-9).all()


def test_a_promoter_that_never_switches_has_frequency_zero():
    counts = np.r_[np.zeros(100), np.random.default_rng(0).binomial(60, 0.5, 100)]
    row = fit_point_estimates(make_adata(counts[:, None]), intervals=0.95, size_factors=None).iloc[0]
    assert row.regime == "two_state"
    assert (row.k_on, row.k_off, row.burst_frequency_low, row.burst_size_high) == (0, 0, 0, np.inf)
    assert np.isnan(row.burst_size)
    assert 0 < row.burst_frequency_high < 0.05
    assert (row.k_syn, row.on_fraction) == pytest.approx((counts[100:].mean(), 0.5), rel=1e-3)


def test_genes_above_the_count_limit_get_a_status_and_one_warning():
    adata = make_adata(np.array([[3, 10**6, 10**7], [9, 5, 10**7], [0, 7, 10**7]]))
    with pytest.warns(UserWarning, match="2 gene.*50,000") as recorded_warnings:
        table = fit_point_estimates(adata, size_factors=None)
    assert len(recorded_warnings) == 1
    assert table["status"].tolist() == ["ok", "counts_too_large", "counts_too_large"]
    uf.tl.diagnose(adata, "telegraph")
    assert adata.var["telegraph_fit_pvalue"].isna().tolist() == [False, True, True]
