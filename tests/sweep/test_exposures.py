"""Size factors that are passed, stored, derived from recorded totals, invalid, or not computable."""

import anndata
import numpy as np
import pandas as pd
import pytest

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    CELL_EXPOSURE_CALLS,
    EXPRESSION_TEST_CALLS,
    FLUCTUATION_CALLS,
    N_CELLS,
    N_GENES,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.support import read_dataset, to_dense

LIBRARY_SIZES = to_dense(make_example_adata().X).sum(axis=1)


def make_reference_option(adata, name):
    """Return `{"reference": ...}` with the genes of `adata` and a "volume" column, if the call `name` takes one."""
    reference = make_example_adata(rng=1)[:, adata.var_names].copy()
    reference.obs["volume"] = 1.0
    return {"reference": reference} if CALLS[name].has_parameter("reference") else {}


NORMALIZING_CALLS = [name for name in STANDALONE_CALLS if name not in FLUCTUATION_CALLS and name != "pp.pseudobulk"]


@pytest.mark.parametrize("name", CELL_EXPOSURE_CALLS + EXPRESSION_TEST_CALLS)
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, 0])
def test_the_error_for_an_invalid_size_factor_names_the_cell(name, value):
    adata = make_example_adata()
    adata.obs["volume"] = np.where(adata.obs_names == "cell_7", value, 1)
    assert_call_fails_atomically(
        name, adata, "volume.*cell_7", size_factors="volume", **make_reference_option(adata, name)
    )


@pytest.mark.parametrize("name", CELL_EXPOSURE_CALLS + EXPRESSION_TEST_CALLS)
def test_size_factors_must_name_a_column(name):
    assert_call_fails_atomically(name, make_example_adata(), "volume", KeyError, size_factors="volume")
    assert_call_fails_atomically(name, make_example_adata(), "name a column", TypeError, size_factors=np.ones(N_CELLS))


RATE_SUFFIXES = ("_mean", "_k_syn", "_burst_size", "_burst_size_low", "_burst_size_high")


@pytest.mark.parametrize("name", [*CELL_EXPOSURE_CALLS, "tl.diagnose", "tl.compare_models", "pp.residuals quantile"])
def test_the_scale_of_size_factors_only_scales_rates(name):
    adata = make_example_adata()
    adata.obs["size_factors"] = LIBRARY_SIZES
    results = CALLS[name](adata)
    scale = LIBRARY_SIZES.mean()
    for key, table in results.items():
        if key.endswith(RATE_SUFFIXES):
            table *= scale
        elif key.endswith("_exposure"):
            table /= scale
        elif key.endswith("_coef"):
            table[0] += np.log(scale)
    expected = {key: table for key, table in get_baseline_results(name).items() if key != "obs.size_factors"}
    assert_tables_close(results, expected, max(CALLS[name].rtol, 1e-5))


@pytest.mark.parametrize(
    "name", [*CELL_EXPOSURE_CALLS, "pp.size_factors", "tl.fit_binomial", "pp.highly_variable_genes deviance"]
)
def test_a_subset_of_genes_takes_library_sizes_from_total_counts_or_the_stored_size_factors(name, caplog):
    recorded = make_example_adata()[:, 3:].copy()
    stored = uf.pp.size_factors(make_example_adata(), copy=True)[:, 3:].copy()
    recorded.obs["total_counts"] = LIBRARY_SIZES
    recorded.var["total_counts"] = to_dense(recorded.X).sum(axis=0)
    results = CALLS[name](recorded)
    assert "total_counts" in caplog.text
    for key in [key for key in results if key.endswith("size_factors")]:
        np.testing.assert_allclose(results[key].squeeze(), LIBRARY_SIZES / LIBRARY_SIZES.mean())
    if name != "pp.size_factors":
        results.pop("obs.size_factors", None)
        assert_tables_close(CALLS[name](stored), results, CALLS[name].rtol)


@pytest.mark.parametrize(
    "name", [*CELL_EXPOSURE_CALLS, "pp.size_factors", "tl.fit_binomial", "pp.highly_variable_genes deviance"]
)
def test_counts_downsampled_after_totals_were_recorded_use_their_row_sums(name):
    adata = make_example_adata()
    counts = to_dense(adata.X).astype(int)
    original_counts = counts + np.random.default_rng(0).poisson(counts.mean(axis=0), counts.shape)
    adata.obs["n_counts"] = original_counts.sum(axis=1)
    adata.var["n_counts"] = original_counts.sum(axis=0)
    assert_tables_close(CALLS[name](adata), get_baseline_results(name))


@pytest.mark.parametrize("name", CELL_EXPOSURE_CALLS)
def test_size_factors_of_concatenated_objects_are_put_on_one_scale(name):
    batch_masks = LIBRARY_SIZES < 150, LIBRARY_SIZES >= 150
    batches = [uf.pp.size_factors(make_example_adata()[mask], copy=True) for mask in batch_masks]
    adata = anndata.concat(batches)
    results = CALLS[name](adata) | {"obs.size_factors": adata.obs[["size_factors"]]}
    assert_tables_close(results, get_baseline_results(name), CALLS[name].rtol)


@pytest.mark.parametrize("seed", range(20))
def test_concatenated_size_factors_are_detected_after_cells_and_genes_are_dropped(seed):
    rng = np.random.default_rng(seed)
    batches = [uf.datasets.simulate_nb(300 + seed, 30, mean=mean, rng=rng) for mean in (2 + 50 * seed, 5, 40)]
    adata = anndata.concat([uf.pp.size_factors(batch, copy=True) for batch in batches], index_unique="-")
    adata = adata[rng.permutation(adata.n_obs)[:500], :25].copy()
    uf.tl.fit_poisson(adata)
    library_sizes = to_dense(adata.X).sum(axis=1, dtype=np.float64)
    np.testing.assert_allclose(adata.obs["size_factors"], library_sizes / library_sizes.mean())


@pytest.mark.parametrize("compute_scale", [np.median, lambda _: 200, lambda sizes: sizes.mean() * np.log(sizes.size)])
def test_totals_that_a_user_scaled_by_batch_are_kept(compute_scale):
    adata = make_example_adata()
    in_first_batch = np.arange(N_CELLS) < 50
    first_scale = LIBRARY_SIZES[in_first_batch].mean(dtype=np.float64)
    second_scale = float(compute_scale(LIBRARY_SIZES[~in_first_batch]))
    factors = LIBRARY_SIZES / np.where(in_first_batch, first_scale, second_scale)
    adata.obs["size_factors"] = factors
    uf.tl.fit_poisson(adata)
    np.testing.assert_array_equal(adata.obs["size_factors"], factors)


@pytest.mark.parametrize("name", CELL_EXPOSURE_CALLS)
def test_size_factors_from_before_downsampling_to_one_library_size_are_rejected(name):
    adata = uf.pp.size_factors(make_example_adata(), copy=True)
    rng = np.random.default_rng(0)
    rows = to_dense(adata.X).astype(int)
    adata.X = np.array([rng.multivariate_hypergeometric(row, min(row.sum(), 120)) for row in rows], np.float32)
    assert_call_fails_atomically(name, adata, "before the cells were downsampled to 120 counts")


def make_adata_fitted_on_thinned_layer(fraction):
    """Return the example with size factors from a fit of the layer "part", which keeps `fraction` of the counts."""
    adata = make_example_adata()
    rng = np.random.default_rng(0)
    adata.layers["part"] = rng.binomial(to_dense(adata.X).astype(int), np.reshape(fraction, (-1, 1)))
    uf.tl.fit_poisson(adata, layer="part", key_added="part")
    return adata


@pytest.mark.parametrize("name", CELL_EXPOSURE_CALLS)
def test_size_factors_from_a_fit_of_a_layer_with_lower_totals_are_rejected(name):
    adata = make_adata_fitted_on_thinned_layer(np.linspace(0.1, 0.5, N_CELLS))
    assert_call_fails_atomically(name, adata, "earlier call.*layer 'part'")
    uf.pp.size_factors(adata, layer="part")
    assert CALLS[name](adata)


def test_layers_share_size_factors_that_are_proportional_from_higher_totals_or_user_supplied():
    alleles = make_adata_fitted_on_thinned_layer(0.5)
    spliced = make_example_adata()
    unevenly_thinned = make_adata_fitted_on_thinned_layer(np.linspace(0.1, 0.5, N_CELLS))
    spliced.layers.update(all=spliced.X, part=unevenly_thinned.layers["part"])
    uf.tl.fit_poisson(spliced, layer="all")
    replaced = make_adata_fitted_on_thinned_layer(0.2)
    replaced.obs["size_factors"] = np.geomspace(0.3, 3, N_CELLS)
    for adata, layer in ((alleles, None), (spliced, "part"), (replaced, None)):
        before = adata.obs["size_factors"].copy()
        uf.tl.fit_nb(adata, layer=layer)
        pd.testing.assert_series_equal(adata.obs["size_factors"], before)


@pytest.mark.parametrize(
    "values", [[0.5, 1.5], np.linspace(0.3, np.pi, 77), 1 + 2e-16 * np.arange(30), np.geomspace(0.1, 9, 99).round(3)]
)
def test_user_supplied_size_factors_are_kept_whatever_their_mean(values):
    adata = make_example_adata()
    factors = np.resize(values, N_CELLS)
    adata.obs["size_factors"] = factors
    uf.tl.fit_poisson(adata)
    np.testing.assert_array_equal(adata.obs["size_factors"], factors)


@pytest.mark.parametrize("name", NORMALIZING_CALLS)
@pytest.mark.parametrize("n_genes", [1, 4])
def test_size_factors_of_very_few_genes_are_computed_only_on_request(name, n_genes):
    is_explicit_request = name in {"pp.size_factors", "pp.size_factors poscounts", "tl.fit_binomial"}
    adata = make_example_adata()[:, -n_genes:].copy()
    if is_explicit_request and n_genes > 1:
        assert CALLS[name](adata)
    else:
        assert_call_fails_atomically(name, adata, "size_factors=.*None", **make_reference_option(adata, name))


def test_differential_expression_uses_poscounts_where_every_gene_has_a_zero():
    adata = make_example_adata()
    adata.X = to_dense(adata.X) * (pd.factorize(adata.obs["sample"])[0][:, None] != np.arange(N_GENES) % 6)
    assert_call_fails_atomically("pp.size_factors", adata, '"poscounts"', method="ratio")
    for name in EXPRESSION_TEST_CALLS:
        assert CALLS[name](adata)["table"]["pvalue"].notna().any()
        assert set(adata.uns["differential_expression"]["groups"]["size_factors"]) == {"poscounts"}


def make_adata_with_antibodies():
    """Return the example plus 12 antibodies, with equal background but far higher totals in one cell type."""
    genes = make_example_adata()
    rng = np.random.default_rng(5)
    mean = np.full((N_CELLS, 12), 30.0)
    mean[1::2, :3] *= 20
    panel = anndata.AnnData(rng.poisson(mean), genes.obs[[]], pd.DataFrame(index=[f"CD{i}" for i in range(12)]))
    genes.X = to_dense(genes.X)
    combined = anndata.concat({"Antibody Capture": panel, "Gene Expression": genes}, axis=1, label="feature_types")
    combined.obs = genes.obs
    return combined


@pytest.mark.parametrize("name", [name for name in NORMALIZING_CALLS if not CALLS[name].has_parameter("blocks")])
@pytest.mark.parametrize("has_recorded_totals", [False, True])
def test_antibodies_beside_genes_change_nothing_for_the_genes(name, has_recorded_totals):
    adata = make_adata_with_antibodies()
    if has_recorded_totals:
        adata.obs["total_counts"] = adata.X.sum(axis=1)
        adata.var["total_counts"] = adata.X.sum(axis=0)
    results = CALLS[name](adata)
    for key, table in results.items():
        is_antibody = table.index.get_level_values(0).astype(str).str.startswith("CD")
        if key.endswith("_status"):
            assert (table[is_antibody] == "masked").all(axis=None)
        results[key] = table.loc[~is_antibody, ~table.columns.astype(str).str.startswith("CD")]
    assert_tables_close(results, get_baseline_results(name), CALLS[name].rtol)


@pytest.mark.parametrize(
    "name", ["pp.size_factors", *(name for name in CELL_EXPOSURE_CALLS if not CALLS[name].has_parameter("blocks"))]
)
def test_antibody_size_factors_come_from_the_background_and_never_from_the_genes(name):
    combined = make_adata_with_antibodies()
    is_antibody = (combined.var["feature_types"] == "Antibody Capture").to_numpy()
    factors = CALLS[name](combined[:, is_antibody].copy())["obs.size_factors"].to_numpy()
    assert factors[1::2].mean() / factors[::2].mean() == pytest.approx(1, abs=0.2)  # the totals differ sixfold
    if CALLS[name].has_parameter("mask_var"):
        assert_call_fails_atomically(name, combined, "only 'Antibody Capture'.*size_factors", mask_var=is_antibody)
        combined.obs["volume"] = factors.ravel()
        assert CALLS[name](combined, mask_var=is_antibody, size_factors="volume")
    if name in CELL_EXPOSURE_CALLS:
        uf.pp.size_factors(combined)
        assert_call_fails_atomically(name, combined[:, is_antibody].copy(), "computed from genes.*size_factors")


def test_a_panel_with_a_missing_count_is_rejected():
    panel = make_adata_with_antibodies()[:, :12].copy()
    panel.X[0, 0] = np.nan
    assert_call_fails_atomically("tl.fit_nb", panel, "NaN.*size_factors")


def test_a_cell_with_only_antibody_counts_has_size_factor_zero():
    adata = make_adata_with_antibodies()
    adata.X[0, 12:] = 0
    uf.pp.size_factors(adata)
    uf.tl.fit_nb(adata)
    uf.pp.highly_variable_genes(adata, flavor="deviance")
    assert adata.obs["size_factors"].iloc[0] == 0


@pytest.mark.parametrize("kept_features", ["all", "genes", "variable genes and antibodies"])
def test_real_cite_seq_takes_library_sizes_from_its_genes(kept_features):
    genes = read_dataset("malt_citeseq")
    panel = anndata.AnnData(genes.obsm.pop("protein").rename(columns="anti-{}".format))
    adata = anndata.concat({"Gene Expression": genes, "Antibody Capture": panel}, axis=1, label="feature_types")
    adata.obs["total_counts"] = np.ravel(adata.X.sum(axis=1))
    adata.var["total_counts"] = np.ravel(adata.X.sum(axis=0))
    is_gene = np.arange(adata.n_vars) < genes.n_vars
    selections = {
        "all": slice(None),
        "genes": is_gene,
        "variable genes and antibodies": ~is_gene | (np.arange(adata.n_vars) % 16 == 0),
    }
    adata = adata[:, selections[kept_features]]
    library_sizes = np.ravel(genes.X.sum(axis=1, dtype=np.float64))
    np.testing.assert_allclose(
        uf.pp.size_factors(adata, copy=True).obs["size_factors"], library_sizes / library_sizes.mean()
    )
