"""Accuracy, type I error, power and error handling of `tl.differential_bursting`."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import umifit as uf
from umifit_testing import oracles
from umifit_testing.calls import make_example_adata
from umifit_testing.support import to_dense

CONTRAST = ("condition", "b/+", "a")


def simulate_conditions(
    n_cells,
    n_genes,
    *,
    frequency_ratio=1,
    size_ratio=1,
    library_size_ratio=1,
    n_samples=1,
    sample_sd=0,
    paired=False,
    rates=(1, 4, 40),
):
    """Return an AnnData with `n_samples` samples of `n_cells` cells in each of the conditions "a" and "b/+".

    "a" has `rates` = (k_on, k_off, k_syn), and "b/+" differs from it by the three ratios. Each sample's k_on and k_syn
    have log-normal effects with the standard deviation `sample_sd`, which both conditions share if `paired`.
    """
    rng = np.random.default_rng(0)
    k_on, k_off, k_syn = rates
    ratios = {"a": (1, 1, 1), "b/+": (frequency_ratio, size_ratio, library_size_ratio)}
    samples = []
    for donor in range(n_samples):
        k_on_effect, k_syn_effect = rng.lognormal(0, sample_sd, (2, n_genes))
        for condition, (k_on_ratio, k_syn_ratio, exposure_ratio) in ratios.items():
            if not paired:
                k_on_effect, k_syn_effect = rng.lognormal(0, sample_sd, (2, n_genes))
            sample = uf.datasets.simulate_telegraph(
                n_cells,
                n_genes,
                k_on=k_on * k_on_ratio * k_on_effect,
                k_off=k_off,
                k_syn=k_syn * k_syn_ratio * k_syn_effect,
                size_factors=exposure_ratio * rng.lognormal(0, 0.3, n_cells),
                rng=rng,
            )
            sample.obs["condition"] = condition
            sample.obs["donor"] = donor if paired else f"{condition}{donor}"
            samples.append(sample)
    return anndata.concat(samples, index_unique="-")


def compute_rejection_rates(table):
    """Return the fractions of genes with p < 0.05, indexed by "frequency" and "size"."""
    return pd.Series({quantity: (table[f"{quantity}_pvalue"] < 0.05).mean() for quantity in ("frequency", "size")})


def test_the_statistic_and_the_interval_match_a_joint_fit():
    adata = simulate_conditions(120, 1, frequency_ratio=1.8, rates=(0.4, 0.5, 12))
    row = uf.tl.differential_bursting(adata, CONTRAST, sample_key=None).iloc[0]
    groups = [adata[adata.obs["condition"] == level] for level in CONTRAST[1:]]
    test_data, reference_data = ((to_dense(group.X)[:, 0], group.obs["size_factors"].to_numpy()) for group in groups)
    max_loglik = sum(uf.tl.fit_telegraph(group, copy=True).var["telegraph_loglik"].item() for group in groups)

    def compute_lrt_statistic(log2_fold_change):
        """Return 2 Δℓ of a joint fit of both groups with this log2 fold change in k_on."""

        def compute_negative_loglik(log_rates):
            k_on, test_k_off, test_k_syn, reference_k_off, reference_k_syn = np.exp(log_rates)
            test = oracles.compute_telegraph_loglik(*test_data, k_on * 2**log2_fold_change, test_k_off, test_k_syn)
            reference = oracles.compute_telegraph_loglik(*reference_data, k_on, reference_k_off, reference_k_syn)
            return -test - reference

        optimum = optimize.minimize(compute_negative_loglik, np.log([0.5, 0.5, 12, 0.5, 12]), bounds=[(-4, 4)] * 5)
        return 2 * (max_loglik + optimum.fun)

    assert stats.chi2.isf(row.frequency_pvalue, 1) == pytest.approx(compute_lrt_statistic(0), rel=0.02)
    assert compute_lrt_statistic(row.frequency_log2FoldChange_high) == pytest.approx(3.84, rel=0.02)


def test_a_difference_in_library_size_does_not_inflate_type_i_error():
    adata = simulate_conditions(200, 600, library_size_ratio=0.5)
    table = uf.tl.differential_bursting(adata, CONTRAST, sample_key=None)
    rejection_rates = compute_rejection_rates(table)
    assert ((rejection_rates > 0.02) & (rejection_rates <= 0.07)).all()
    excludes_zero = (table["size_log2FoldChange_low"] > 0) | (table["size_log2FoldChange_high"] < 0)
    assert (excludes_zero == (table["size_pvalue"] < 0.05)).all()


@pytest.mark.parametrize("sample_options", [{}, {"n_samples": 4, "sample_sd": 0.05}])
@pytest.mark.parametrize(("changed", "unchanged"), [("frequency", "size"), ("size", "frequency")])
def test_changes_in_frequency_and_size_are_distinguished(changed, unchanged, sample_options):
    n_cells = 400 if sample_options else 1500
    adata = simulate_conditions(n_cells, 40, **{f"{changed}_ratio": 2.5}, **sample_options, rates=(0.4, 1.5, 15))
    table = uf.tl.differential_bursting(adata, CONTRAST, sample_key="donor" if sample_options else None)
    rejection_rates = compute_rejection_rates(table)
    assert rejection_rates[changed] > 0.9
    assert rejection_rates[unchanged] < 0.15
    assert table[f"{changed}_log2FoldChange"].median() == pytest.approx(np.log2(2.5), abs=0.1)


def test_variation_between_samples_inflates_type_i_error_only_without_sample_key():
    adata = simulate_conditions(150, 300, n_samples=3, sample_sd=0.4, library_size_ratio=0.5)
    by_sample = uf.tl.differential_bursting(adata, CONTRAST, sample_key="donor")
    assert (compute_rejection_rates(by_sample) <= 0.075).all()
    by_cell = uf.tl.differential_bursting(adata[:, :60].copy(), CONTRAST, sample_key=None)
    assert (compute_rejection_rates(by_cell) > 0.15).any()


def test_donors_in_both_conditions_are_compared_in_pairs():
    adata = simulate_conditions(
        400, 30, frequency_ratio=1.7, n_samples=5, sample_sd=0.6, paired=True, rates=(0.4, 1.5, 15)
    )
    table = uf.tl.differential_bursting(adata, CONTRAST, sample_key="donor")
    assert compute_rejection_rates(table)["frequency"] > 0.8


def test_allele_layers_share_size_factors_and_the_table_is_saved(tmp_path):
    stacked = simulate_conditions(300, 12, size_ratio=3)
    adata = anndata.AnnData(layers={"cast": stacked.X[300:], "c57": stacked.X[:300]})
    table = uf.tl.differential_bursting(adata, ("layers", "cast", "c57"), sample_key=None)
    assert table["size_log2FoldChange"].median() == pytest.approx(np.log2(3), abs=0.4)
    library_sizes = to_dense(stacked.X).sum(axis=1).reshape(2, -1).sum(axis=0)
    np.testing.assert_allclose(adata.obs["size_factors"], library_sizes / library_sizes.mean())
    adata.write_h5ad(tmp_path / "alleles.h5ad")
    saved_table = uf.get.results(anndata.read_h5ad(tmp_path / "alleles.h5ad"), "differential_bursting")
    pd.testing.assert_frame_equal(saved_table, table, check_dtype=False, check_index_type=False)


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_untestable_genes_and_groups_get_a_status(sample_key):
    adata = simulate_conditions(150, 3, n_samples=2)
    is_test = (adata.obs["condition"] == CONTRAST[1]).to_numpy()
    counts = to_dense(adata.X)
    counts[is_test, 0] = 0
    counts[:, 1] = np.round(10 * adata.obs["size_factors"])
    adata.X = counts
    adata.obs["type"] = np.where(is_test & (np.arange(600) % 10 == 0), "rare", "T/NK")
    table = uf.tl.differential_bursting(adata, CONTRAST, sample_key=sample_key, groupby="type")
    assert table["group"].tolist() == ["T/NK"] * 3 + ["rare"] * 3
    rare_status = "too_few_samples" if sample_key else "absent"
    assert table["status"].tolist() == ["all_zero", "not_identified", "ok"] + [rare_status] * 3
    assert not (table["size_pvalue"].iloc[:2] < 0.5).any()


def test_errors_name_the_invalid_argument():
    adata = simulate_conditions(20, 1)
    with pytest.raises(ValueError, match="no replicates"):
        uf.tl.differential_bursting(adata, CONTRAST, sample_key="donor")
    with pytest.raises(KeyError, match=r"'B'.*condition"):
        uf.tl.differential_bursting(adata, ("condition", "B", "a"), sample_key=None)
    with pytest.raises(ValueError, match="two different"):
        uf.tl.differential_bursting(adata, ("condition", "a", "a"), sample_key=None)
    with pytest.raises(KeyError, match="cast"):
        uf.tl.differential_bursting(adata, ("layers", "cast", "c57"), sample_key=None)
    with pytest.raises(KeyError, match=r"Run umifit\.tl\.differential_bursting"):
        uf.get.results(adata, "differential_bursting")


def test_several_sample_key_columns_equal_one_combined_column():
    expected, actual = (
        uf.tl.differential_bursting(make_example_adata(), ("condition", "stim", "ctrl"), sample_key=sample_key)
        for sample_key in ("sample", ["donor", "condition"])
    )
    pd.testing.assert_frame_equal(actual, expected)
