"""The real data sets match their sources, and the simulated ones their true parameters."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import umifit as uf
from umifit_testing.support import get_data_path, to_dense


def test_pbmc700_normalizes_to_scanpys_values(pbmc700):
    import scanpy

    log_normalized = np.log1p(to_dense(pbmc700.X) / pbmc700.obs["n_counts"].to_numpy()[:, None] * 1e4)
    np.testing.assert_allclose(log_normalized, to_dense(scanpy.datasets.pbmc68k_reduced().raw.X), atol=1e-3)


@pytest.mark.parametrize("method", ["stationary", "gillespie"])
@pytest.mark.parametrize("rates", [(0.05, 0.1, 12), (1, 8, 60), (4, 2, 10)])
def test_simulations_follow_the_stationary_distribution(method, rates):
    rate_arguments = dict(zip(("k_on", "k_off", "k_syn"), rates, strict=True))
    adata = uf.datasets.simulate_telegraph(10_000, 1, **rate_arguments, method=method, size_factors=1.5)
    distribution = uf.distributions.telegraph(rates[0], rates[1], 1.5 * rates[2])
    max_count = int(distribution.isf(0.005))
    observed = np.bincount(to_dense(adata.X).ravel().clip(max=max_count).astype(int))
    assert (
        stats.chisquare(
            observed, 10_000 * np.r_[distribution.pmf(np.arange(max_count)), distribution.sf(max_count - 1)]
        ).pvalue
        > 0.001
    )


def test_simulated_counts_match_their_true_parameters():
    adata = uf.datasets.simulate_nb(50_000, 3, mean=[0.5, 4, 20], dispersion=[0, 0.5, 0.1])
    mean = np.outer(adata.obs["size_factors"], adata.var["true_mean"])
    residuals = (to_dense(adata.X) - mean) / np.sqrt(mean + adata.var["true_dispersion"].to_numpy() * mean**2)
    np.testing.assert_allclose([residuals.mean(axis=0), residuals.var(axis=0) - 1], 0, atol=0.03)


@pytest.mark.parametrize("simulate", [uf.datasets.simulate_nb, uf.datasets.simulate_telegraph])
def test_simulations_are_reproducible_and_depend_on_the_seed(simulate):
    assert (simulate().X != simulate().X).nnz == 0
    assert (simulate().X != simulate(rng=1).X).nnz > 0
    with pytest.raises(ValueError, match="size_factors must be one number or 10"):
        simulate(10, size_factors=[1, 2])


def test_lurias_counts_match_an_independent_transcription():
    transcription = pd.read_csv(get_data_path("fluctuation_assays.csv")).groupby("assay")["mutants"]
    for name, counts in uf.datasets.luria1943().groupby("assay")["mutants"]:
        assert counts.tolist() == transcription.get_group(name.replace("experiment ", "luria1943_")).tolist()


def test_the_simulated_experiment_has_its_true_fold_changes():
    adata = uf.datasets.simulate_experiment(20, 200, 300)
    sums = adata.to_df().groupby([adata.obs["condition"], adata.obs["cell_type"]], observed=True).sum()
    true_effects = adata.varm["true_log2FoldChange"]
    error = np.log2(sums.loc["stim"] / sums.loc["ctrl"]).T[true_effects.columns] - true_effects
    assert error[sums.min() > 200].abs().max(axis=None) < 0.5
    assert (true_effects != 0).mean().to_dict() == pytest.approx(
        {"Monocyte": 0.1, "T cell": 0.02, "B cell": 0}, rel=0.7
    )


def test_each_simulated_modality_cannot_separate_one_pair_of_types():
    adata = uf.datasets.simulate_citeseq(4000, 100)
    pairs = [("CD4 T", "CD8 T"), ("Resting monocyte", "Activated monocyte")]
    for table, expected in ((adata.to_df(), [False, True]), (adata.obsm["protein"], [True, False])):
        means = table.groupby(adata.obs["true_type"], observed=True).mean() + 1
        assert [np.log2(means.loc[first] / means.loc[second]).abs().max() > 1 for first, second in pairs] == expected


@pytest.mark.parametrize("simulate", [uf.datasets.simulate_experiment, uf.datasets.simulate_citeseq])
def test_studies_check_their_sizes_and_can_be_saved(simulate, tmp_path):
    adata = simulate(n_cells=1, n_genes=3)
    adata.write_h5ad(tmp_path / "study.h5ad")
    assert anndata.read_h5ad(tmp_path / "study.h5ad").obs.to_csv() == adata.obs.to_csv()
    with pytest.raises(ValueError, match="n_cells"):
        simulate(n_cells=0)
