"""`tl.classify` with labeled cells, a fitted mixture and a table of rates as the reference."""

import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats

import umifit as uf
from umifit_testing.calls import make_example_adata
from umifit_testing.support import capture_annotation_state, read_dataset, to_dense


def measure_accuracy_and_calibration_error(adata, truth_column):
    """Return the accuracy of `obs["predicted"]`, and its expected calibration error in ten bins of confidence."""
    is_correct = adata.obs["predicted"].astype(str) == adata.obs[truth_column].astype(str)
    confidence = adata.obs["predicted_confidence"]
    bin_errors = np.bincount((confidence * 9.999).astype(int), confidence - is_correct)
    return is_correct.mean(), np.abs(bin_errors).sum() / len(is_correct)


def simulate_reference_and_query(*sizes, **options):
    """Simulate a mixture without stored size factors, and return its even and its odd cells."""
    adata = uf.datasets.simulate_mixture(*sizes, **options)
    del adata.obs["size_factors"]
    return adata[::2].copy(), adata[1::2].copy()


def downsample_adata(adata, fraction):
    """Return a copy of `adata` whose counts are binomially thinned to `fraction`."""
    counts = sparse.csr_matrix(adata.X, copy=True)
    counts.data = np.random.default_rng(0).binomial(counts.data.astype(int), fraction).astype(np.float32)
    return anndata.AnnData(counts, adata.obs, adata.var)


def test_two_classes_give_the_analytic_posterior():
    cell = anndata.AnnData(np.array([[8, 1]]), obs={"size_factors": [1.0]})
    uf.tl.classify(cell, pd.DataFrame([[4, 2], [8, 1]], ["A", "B"], cell.var_names), dispersion=0.5)
    np.testing.assert_allclose(np.exp(cell.obsm["predicted_loglik"]), [[0.009755, 0.01790]], rtol=5e-4)
    assert cell.obsm["predicted_posterior"][0, 1] == pytest.approx(0.647, abs=5e-4)


@pytest.mark.parametrize("dispersion_mode", ["poisson", "gene", "cluster"])
def test_log_likelihoods_and_posteriors_match_scipy(dispersion_mode, tiny_tiles):
    rng = np.random.default_rng(0)
    adata = uf.datasets.simulate_nb(80, 30, mean=np.geomspace(0.01, 5000, 30), depth_sd=1.5)
    rates = pd.DataFrame(adata.var["true_mean"].to_numpy() * rng.lognormal(0, 0.3, (19, 30)), columns=adata.var_names)
    phi = {"poisson": 0, "gene": rng.lognormal(-1, 1, 30), "cluster": rng.lognormal(-1, 1, (19, 30))}[dispersion_mode]
    prior = rng.dirichlet(np.ones(19))
    counts = to_dense(adata.X)[:, None]
    mean = adata.obs["size_factors"].to_numpy()[:, None, None] * rates.to_numpy()
    if dispersion_mode == "poisson":
        log_pmf = stats.poisson.logpmf(counts, mean)
    else:
        log_pmf = stats.nbinom.logpmf(counts, 1 / phi, 1 / (1 + phi * mean))
    adata = adata[:, rng.permutation(30)].copy()
    uf.tl.classify(adata, rates, dispersion=phi, prior=prior)
    np.testing.assert_allclose(adata.obsm["predicted_loglik"], log_pmf.sum(axis=2), rtol=1e-9)
    expected = special.softmax(log_pmf.sum(axis=2) + np.log(prior), axis=1)
    np.testing.assert_allclose(adata.obsm["predicted_posterior"], expected, atol=1e-7)


def test_counts_beyond_32_bits_keep_their_precision():
    cell = anndata.AnnData(np.array([[2**33, 3]]))
    uf.tl.classify(cell, pd.DataFrame([[9e9, 2]], columns=cell.var_names), dispersion=0.1, size_factors=None)
    expected = stats.nbinom.logpmf([2**33, 3], 10, 1 / (1 + 0.1 * np.array([9e9, 2]))).sum()
    assert cell.obsm["predicted_loglik"].item() == pytest.approx(expected, abs=1e-3)


def test_confidence_is_calibrated_and_follows_the_prior():
    reference, query = simulate_reference_and_query(4000, 100, 3, fold_change=1.7, prevalence=[6, 3, 1])
    uf.tl.classify(query, reference, groupby="true_cluster")
    accuracy, error = measure_accuracy_and_calibration_error(query, "true_cluster")
    assert 0.7 < accuracy < 0.97
    assert error < 0.03
    expected = query.obsm["predicted_posterior"] / query.uns["predicted"]["params"]["prior"] * [1, 0, 3]
    uf.tl.classify(query, reference, groupby="true_cluster", prior={"2": 3, "0": 1, "1": 0})
    np.testing.assert_allclose(query.obsm["predicted_posterior"], expected / expected.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("groupby", ["true_cluster", None])
def test_a_downsampled_query_with_fewer_genes_is_put_on_the_reference_scale(groupby):
    reference, query = simulate_reference_and_query(600, 200, 3, dispersion=0.02)
    uf.tl.mixture(reference, 3)
    query = downsample_adata(query, 0.3)[:, :49:-1].copy()
    uf.tl.classify(query, reference, groupby=groupby)
    assert pd.crosstab(query.obs["predicted"], query.obs["true_cluster"]).max().sum() > 0.99 * 300
    assert query.obs["predicted_outlier"].mean() < 0.03


def test_an_unknown_type_is_flagged_and_one_count_in_an_unexpressed_gene_is_not():
    reference, query = simulate_reference_and_query(900, 200, 3, fold_change=10)
    counts = to_dense(reference.X)
    counts[reference.obs["true_cluster"] == "0", :5] = 0
    reference = anndata.AnnData(counts, reference.obs, reference.var)[reference.obs["true_cluster"] != "2"]
    counts = to_dense(query.X)
    counts[query.obs["true_cluster"] == "0", :5] = [1, 0, 0, 0, 0]
    query.X = counts
    uf.tl.classify(query, reference, groupby="true_cluster")
    is_known = query.obs["true_cluster"] != "2"
    assert measure_accuracy_and_calibration_error(query[is_known], "true_cluster")[0] == 1
    assert query.obs["predicted_outlier"][is_known].mean() < 0.04
    assert query.obs["predicted_outlier"][~is_known].mean() > 0.95


def test_a_type_between_two_classes_is_flagged_though_no_count_is_extreme():
    rng = np.random.default_rng(0)
    position = np.resize([-1, 1, -1, 1, 0], 1500)
    counts = rng.poisson(np.exp(rng.normal(-1, 0.5, 400) + position[:, None] * rng.normal(0, 0.6, 400)))
    adata = anndata.AnnData(counts, pd.DataFrame({"type": position}).rename(str))
    query = uf.tl.classify(adata[1::2], adata[::2][position[::2] != 0], groupby="type", copy=True)
    outlier_fraction = query.obs["predicted_outlier"].groupby(query.obs["type"] == 0).mean()
    assert outlier_fraction[True] > 0.9
    assert outlier_fraction[False] < 0.03


def test_a_table_of_rates_flags_extreme_counts():
    adata = uf.datasets.simulate_nb(1000, 100, mean=2, dispersion=0.2)
    adata.X = to_dense(adata.X) + 100 * (np.arange(1000)[:, None] < 10) * (np.arange(100) < 3)
    uf.tl.classify(adata, pd.DataFrame([[2.0] * 100], columns=adata.var_names), dispersion=0.2)
    assert adata.obs["predicted_outlier"].iloc[:10].all()
    assert adata.obs["predicted_outlier"].iloc[10:].mean() < 0.005


def test_real_b_cells_are_flagged_and_known_types_are_not_at_any_library_size():
    adata = read_dataset("zheng_sorted_pbmc")
    reference = adata[::2][adata.obs["cell_type"].iloc[::2] != "CD19+ B"]
    query = adata[1::2]
    combined = anndata.concat([query, downsample_adata(query, 0.2)], index_unique="-", label="downsampled")
    uf.tl.classify(combined, reference, groupby="cell_type")
    is_unknown = combined.obs["cell_type"] == "CD19+ B"
    assert combined.obs["predicted_outlier"][is_unknown & (combined.obs["downsampled"] == "0")].mean() > 0.6
    assert combined.obs[~is_unknown].groupby("downsampled", observed=True)["predicted_outlier"].mean().max() < 0.025


def test_antibody_scores_do_not_depend_on_the_other_cells():
    reference, query = simulate_reference_and_query(200, 60, 2)
    for data in (reference, query):
        data.obsm["adt"] = np.random.default_rng(0).poisson(20 + 80 * np.eye(8)[data.obs["true_cluster"].cat.codes])
    subset = query[query.obs["true_cluster"] == "0"].copy()
    for data in (query, subset):
        uf.tl.classify(data, reference, groupby="true_cluster", blocks=["X", "adt"])
    for name in ("predicted_loglik_X", "predicted_loglik_adt"):
        np.testing.assert_allclose(subset.obsm[name], query[subset.obs_names].obsm[name])
    block_sum = subset.obsm["predicted_loglik_X"] + subset.obsm["predicted_loglik_adt"]
    np.testing.assert_allclose(subset.obsm["predicted_loglik"], block_sum)
    uf.tl.classify(subset, reference, groupby="true_cluster")
    assert "predicted_loglik_adt" not in subset.obsm


def test_invalid_references_raise_without_modifying_the_inputs():
    reference, query = simulate_reference_and_query(100, 40, 2)
    renamed = reference.copy()
    renamed.var_names = [*reference.var_names[:4], *reference.var_names[4:].str.upper()]
    unlabeled = reference.copy()
    unlabeled.obs.loc["cell_2", "true_cluster"] = np.nan
    rates = pd.DataFrame(np.ones((2, 40)), columns=query.var_names)
    initial_state = capture_annotation_state(query), capture_annotation_state(reference)
    for invalid_reference, options, message in [
        (renamed, {"groupby": "true_cluster"}, "Only 4 of the reference's 40 genes"),
        (unlabeled, {"groupby": "true_cluster"}, "no label for the cells 'cell_2'"),
        (reference, {}, "Pass groupby="),
        (reference, {"groupby": "true_cluster", "prior": {"0": 1}}, "prior must"),
        (rates, {}, "needs dispersion="),
        (-rates, {"dispersion": 0}, "non-negative"),
        (rates.T, {"dispersion": 0}, "overlap"),
    ]:
        with pytest.raises(ValueError, match=message):
            uf.tl.classify(query, invalid_reference, **options)
    assert (capture_annotation_state(query), capture_annotation_state(reference)) == initial_state


def test_labels_of_sorted_pbmcs_are_transferred_with_calibrated_confidence():
    adata = read_dataset("zheng_sorted_pbmc")
    query = uf.tl.classify(adata[1::2], adata[::2], groupby="cell_type", copy=True)
    accuracy, error = measure_accuracy_and_calibration_error(query, "cell_type")
    assert accuracy >= 0.86
    assert error <= 0.05


def test_hundreds_of_classes_are_distinguished_in_bounded_memory():
    adata = uf.datasets.simulate_mixture(4000, 100, 250, mean=5, marker_fraction=0.3, fold_change=6)
    reference = adata[::2].copy()
    query = adata[1::2].copy()
    uf.tl.classify(query[:50].copy(), reference[:50].copy(), groupby="true_cluster")  # compile first
    tracemalloc.start()
    uf.tl.classify(query, reference, groupby="true_cluster")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * 8 * 250**3  # two tables of classes³ doubles
    assert (query.obs["predicted"].astype(str) == query.obs["true_cluster"].astype(str)).mean() > 0.95
    assert query.obs["predicted_outlier"].mean() < 0.05


def test_a_normalized_reference_raises_and_its_counts_layer_works_with_a_query_without_it():
    reference = make_example_adata(rng=1)
    query = make_example_adata()
    expected = uf.tl.classify(query, reference, groupby="cell type", copy=True).obsm["predicted_posterior"]
    reference.layers["counts"] = reference.X
    reference.X = reference.X.log1p()
    with pytest.raises(ValueError, match=r'In the reference: .* Pass layer="counts"'):
        uf.tl.classify(query, reference, groupby="cell type")
    uf.tl.classify(query, reference, groupby="cell type", layer="counts")
    np.testing.assert_array_equal(query.obsm["predicted_posterior"], expected)


def test_parameters_and_predictions_use_the_names_of_renamed_clusters():
    reference = uf.tl.mixture(make_example_adata(rng=1), 2, copy=True)
    query = make_example_adata()
    numeric_labels = uf.tl.classify(query, reference, copy=True).obs["predicted"]
    names = {"0": "second", "1": "first"}
    reference.obs["mixture"] = reference.obs["mixture"].astype(str).map(names).astype("category")
    uf.tl.classify(query, reference)
    assert query.obs["predicted"].tolist() == numeric_labels.map(names).tolist()
    assert set(uf.get.params(reference, "mixture")["group"]) == set(names.values())
