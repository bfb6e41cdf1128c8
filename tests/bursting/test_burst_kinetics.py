"""Confidence intervals, gene copies and units of the telegraph fit."""

import io

import numpy as np
import pytest
from scipy import stats

import umifit as uf
from umifit_testing import oracles
from umifit_testing.support import make_adata, read_dataset, to_dense

INTERVAL_COLUMNS = [f"burst_{quantity}_{end}" for quantity in ("frequency", "size") for end in ("low", "high")]


def fit_telegraph_params(adata, **options):
    """Fit the telegraph model to `adata` in place, and return the table of estimates."""
    uf.tl.fit_telegraph(adata, **options)
    return uf.get.params(adata, "telegraph")


def simulate_counts(n_cells, n_genes, rates, **options):
    """Return an AnnData of telegraph counts, with `rates` = (k_on, k_off, k_syn) for all genes."""
    k_on, k_off, k_syn = rates
    return uf.datasets.simulate_telegraph(n_cells, n_genes, k_on=k_on, k_off=k_off, k_syn=k_syn, **options)


def simulate_two_alleles(n_cells, n_genes, rates, **options):
    """Return an AnnData whose counts sum two independent alleles, each with `rates` = (k_on, k_off, k_syn)."""
    adata = simulate_counts(n_cells, n_genes, rates, **options)
    adata.X += simulate_counts(n_cells, n_genes, rates, size_factors=adata.obs["size_factors"], rng=1).X
    return adata


def compute_coverage(table, quantity, true_value):
    """Return the fraction of genes whose interval for the burst `quantity` contains `true_value`."""
    return ((table[f"burst_{quantity}_low"] <= true_value) & (true_value <= table[f"burst_{quantity}_high"])).mean()


@pytest.mark.parametrize(("rates", "confidence_level"), [((0.5, 0.5, 15), 0.95), ((1, 0.7, 20), 0.8)])
def test_intervals_end_where_the_profile_reaches_the_chi_square_threshold(rates, confidence_level):
    adata = simulate_counts(150, 1, rates)
    row = fit_telegraph_params(adata, intervals=confidence_level).iloc[0]
    counts = to_dense(adata.X)[:, 0]
    exposure = adata.obs["size_factors"].to_numpy()
    initial_estimate = (row.k_on, row.k_off, row.burst_size)
    threshold = stats.chi2.ppf(confidence_level, 1)
    for column in INTERVAL_COLUMNS:
        quantity = column.split("_")[1]
        loglik = oracles.compute_telegraph_profile_loglik(counts, exposure, quantity, row[column], initial_estimate)
        assert 2 * (row.loglik - loglik) == pytest.approx(threshold, abs=0.01), column


@pytest.mark.parametrize("rates", [(0.5, 20, 100), (5, 5, 20), (0.3, 0.3, 12)])
def test_intervals_have_nominal_coverage(rates):
    k_on, k_off, k_syn = rates
    table = fit_telegraph_params(simulate_counts(200, 600, rates))
    assert table[INTERVAL_COLUMNS].notna().all(axis=None)
    assert 0.92 <= compute_coverage(table, "frequency", k_on) <= 0.985
    assert 0.92 <= compute_coverage(table, "size", k_syn / k_off) <= 0.985


def test_unbounded_intervals_end_at_zero_or_infinity():
    adata = uf.datasets.simulate_nb(300, 400, mean=np.geomspace(0.01, 5, 400), dispersion=0.3)
    table = fit_telegraph_params(adata).dropna(subset="loglik")
    ends = table[INTERVAL_COLUMNS].to_numpy()
    assert ((ends == 0) | (ends == np.inf) | ((ends > 1e-7) & (ends < 1e7))).all()
    is_unbounded = (ends == [0, np.inf, 0, np.inf]).all(axis=1)
    assert is_unbounded.sum() > 100
    assert (table["regime"][is_unbounded] == "poisson").all()
    estimated = table.dropna(subset="burst_size")
    assert compute_coverage(estimated, "frequency", estimated["burst_frequency"]) == 1
    assert compute_coverage(estimated, "size", estimated["burst_size"]) == 1


def test_two_copy_likelihood_is_a_convolution():
    adata = simulate_two_alleles(300, 1, (0.3, 0.3, 12), size_factors=1)
    row = fit_telegraph_params(adata, copies=2, size_factors=None).iloc[0]
    expected = oracles.compute_two_copy_loglik(to_dense(adata.X)[:, 0], row.k_on, row.k_off, row.k_syn)
    assert row.loglik == pytest.approx(expected, abs=1e-5)
    assert row["mean"] == pytest.approx(2 * row.k_syn * row.on_fraction)


def test_two_copies_recover_per_allele_rates_and_can_be_set_by_gene():
    adata = simulate_two_alleles(1000, 120, (0.4, 1, 25))
    adata.var["alleles"] = np.resize([2, 2, 2, 1], 120)
    table = fit_telegraph_params(adata, copies="alleles")
    per_allele = table[adata.var["alleles"] == 2]
    per_gene = table[adata.var["alleles"] == 1]
    np.testing.assert_allclose(per_allele[["k_on", "k_off", "k_syn"]].median(), [0.4, 1, 25], rtol=0.06)
    assert compute_coverage(per_allele, "frequency", 0.4) > 0.88
    assert per_gene["k_on"].min() > 0.6
    uf.tl.diagnose(adata, "telegraph")
    uf.pp.residuals(adata, "quantile", model="telegraph")
    assert (adata.var["telegraph_fit_pvalue"][adata.var["alleles"] == 2] < 0.05).mean() < 0.1
    assert stats.kstest(adata.layers["quantile_residuals"][:, ::4].ravel(), "norm").pvalue > 0.01


def test_capture_and_half_life_only_change_units():
    adata = simulate_counts(500, 3, (0.5, 0.5, 20))
    adata.var["hours"] = [np.log(2), 2 * np.log(2), np.nan]
    unscaled = fit_telegraph_params(adata)
    scaled = fit_telegraph_params(adata, capture=0.25, half_life="hours")
    for name in ("k_syn", "burst_size", "burst_size_low", "burst_size_high"):
        np.testing.assert_allclose(scaled[name], 4 * unscaled[name])
    for name in ("k_on", "k_off", "mean", "loglik", "burst_frequency_high"):
        np.testing.assert_array_equal(scaled[name], unscaled[name])
    for name in ("k_on", "k_off", "k_syn", "burst_frequency", "burst_frequency_low"):
        np.testing.assert_allclose(scaled[f"{name}_per_hour"], scaled[name] / [1, 2, np.nan])
    ax = uf.pl.bursting(adata, per_hour=True)
    assert "per hour" in ax.get_xlabel()
    assert "capture 0.25" in ax.get_title()
    assert "detected" not in ax.get_ylabel()
    fit_telegraph_params(adata, intervals=None)
    assert not adata.var.filter(regex="per_hour|_low").columns.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervals": 95}, "such as 0.95"),
        ({"capture": 10}, "0.1 for 10%"),
        ({"copies": 3}, "1 or 2"),
        ({"copies": "x_linked"}, r"np\.where"),
        ({"copies": "hours"}, "gene_1"),
        ({"half_life": "hours"}, "positive.*gene_1"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    adata = simulate_counts(20, 2, (1, 1, 5))
    adata.var["x_linked"] = [True, False]
    adata.var["hours"] = [1, 0]
    with pytest.raises(ValueError, match=message):
        fit_telegraph_params(adata, **options)


def test_a_gene_with_many_missing_entries_is_flagged_and_fitted():
    counts = to_dense(simulate_counts(100, 3, (1, 2, 20)).X)
    counts[:20, 0] = counts[:21, 1] = np.nan
    table = fit_telegraph_params(make_adata(counts), size_factors=None)
    assert table["status"].tolist() == ["ok", "many_missing", "ok"]
    assert table[INTERVAL_COLUMNS].notna().all(axis=None)


def test_every_fibroblast_allele_gets_a_result():
    table = fit_telegraph_params(read_dataset("larsson2019_fibroblast_c57")[:, ::3].copy())
    assert table[["loglik", "regime", *INTERVAL_COLUMNS]].notna().all(axis=None)


def test_smfish_counts_are_fitted_by_condition():
    adata = read_dataset("bagnall2020_tnf_smfish")
    table = fit_telegraph_params(adata, size_factors=None, groupby="condition", copies=2)
    assert (table["status"] == "ok").sum() == 14
    sample_means = adata.to_df().groupby(adata.obs["condition"], observed=True).mean().iloc[:, 0]
    np.testing.assert_allclose(table["mean"], sample_means, rtol=0.05)


@pytest.mark.parametrize("rates", [(0.5, 0.5, 20), (1, 100, 500)])
def test_plots_show_the_intervals(rates):
    adata = simulate_counts(300, 2, rates)
    row = fit_telegraph_params(adata).iloc[0]
    error_bars = uf.pl.bursting(adata, genes="gene_0").collections[-2:]
    (horizontal,), (vertical,) = (lines.get_segments() for lines in error_bars)
    np.testing.assert_allclose([*horizontal[:, 0], *vertical[:, 1]], row[INTERVAL_COLUMNS].astype(float))
    ax = uf.pl.telegraph_profile(adata, "gene_0")
    ax.figure.savefig(io.BytesIO(), dpi=40)
    k_on, k_off = ax.collections[0].get_paths()[2].vertices.T  # the contour band that ends at 95%
    np.testing.assert_allclose([k_on.min(), k_on.max()], row[INTERVAL_COLUMNS[:2]].astype(float), rtol=0.02)
    assert (k_off.max() > 0.99 * ax.get_ylim()[1]) == (row.regime == "bursty")
