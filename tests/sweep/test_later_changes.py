"""After its AnnData changes, a result is either correct for the current data or reported as stale."""

import numpy as np
import pytest

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    FLUCTUATION_CALLS,
    N_CELLS,
    N_GENES,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    filter_call_names,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.support import capture_annotation_state

DEPENDENT_CALLS = filter_call_names(lambda call: call.prerequisites)
FIT_READER_CALLS = filter_call_names(
    lambda call: any(name.startswith(("tl.fit_nb", "tl.fit_tel")) for name in call.prerequisites)
)
ESTIMATE_ONLY_CALLS = {"get.params", "tl.compare_models", "pl.dispersion", "pl.bursting"}  # these never read the counts


def replace_slot(adata, slot, value):
    """Set the attribute `slot` of `adata` to `value`, and return `adata`."""
    setattr(adata, slot, value)
    return adata


MODIFICATIONS = {
    "cells subset": lambda adata: adata[:100],
    "size factors": lambda adata: uf.pp.size_factors(adata, "poscounts", copy=True),
    "column dropped": lambda adata: replace_slot(adata.copy(), "obs", adata.obs.drop(columns="size_factors")),
    "arrays dropped": lambda adata: replace_slot(adata.copy(), "varm", {}),
    "counts": lambda adata: replace_slot(adata.copy(), "X", adata.X * 2),
}


@pytest.mark.parametrize("name", FIT_READER_CALLS)
def test_a_stale_fit_raises_an_error(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    for modification, modify in MODIFICATIONS.items():
        if modification != "counts" or name not in ESTIMATE_ONLY_CALLS:
            assert_call_fails_atomically(name, modify(adata), r"stale.*tl\.fit_")


@pytest.mark.parametrize("name", FIT_READER_CALLS)
def test_a_fit_finds_its_counts_after_they_moved_to_a_layer(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    adata.layers.update(spliced=adata.X.multiply(adata.X > 2), counts=adata.X)
    adata.X = adata.X.log1p()
    assert_tables_close(CALLS[name].run_and_collect_tables(adata), get_baseline_results(name), CALLS[name].rtol)
    del adata.layers["counts"]
    if name not in ESTIMATE_ONLY_CALLS:
        assert_call_fails_atomically(name, adata, "stale.*no layer")


def test_a_stale_fit_is_skipped_by_default_and_raises_if_named():
    subset = uf.tl.fit_nb(make_example_adata(), copy=True)[:60].copy()
    uf.tl.fit_poisson(subset)
    assert "Poisson" in uf.pl.mean_variance(subset).get_title()
    assert [line.get_label() for line in uf.pl.gene_fit(subset, "gene_9").lines] == ["Poisson"]
    assert_call_fails_atomically("tl.compare_models", subset, "'nb' is stale")
    uf.tl.fit_zinb(subset)
    assert uf.tl.compare_models(subset, copy=True).uns["compare_models"]["models"] == ["poisson", "zinb"]
    assert_call_fails_atomically("pl.zeros", subset, "'nb' is stale", model="nb")


def test_a_new_fit_removes_columns_whose_record_is_gone():
    adata = uf.tl.diagnose(uf.tl.fit_nb(make_example_adata(), copy=True), copy=True)
    assert uf.pp.pseudobulk(adata, "sample").var.columns.empty
    adata.uns.clear()
    uf.tl.fit_nb(adata, groupby="donor")
    assert list(adata.var) == ["nb_loglik", "nb_status"]


@pytest.mark.parametrize("name", DEPENDENT_CALLS)
def test_the_error_for_a_missing_result_names_the_call_that_stores_it(name):
    producer = CALLS[name].prerequisites[0].split()[0]
    if name != "pl.fluctuation":  # which computes a missing fit
        assert_call_fails_atomically(name, make_example_adata(), f"umifit.{producer}", (KeyError, ValueError))


@pytest.mark.parametrize("name", DEPENDENT_CALLS)
def test_a_result_stays_valid_after_reordering(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    assert_tables_close(
        CALLS[name].run_and_collect_tables(adata[::-1, ::-1]), get_baseline_results(name), CALLS[name].rtol
    )


@pytest.mark.parametrize("name", FIT_READER_CALLS)
def test_subsetting_genes_after_a_fit_equals_subsetting_before(name):
    call = CALLS[name]
    adata = uf.pp.size_factors(make_example_adata(), copy=True)
    subset_after = call.run_and_collect_tables(call.run_prerequisites(adata.copy())[:, 5:])
    subset_before = call(adata[:, 5:])
    if name in {"get.params", "pl.dispersion"}:  # the trend depends on all the genes that were fitted
        assert [table.shape for table in subset_after.values()] == [table.shape for table in subset_before.values()]
    else:
        assert_tables_close(subset_after, subset_before, call.rtol)


OTHER_SETTINGS = {
    "groupby": "donor",
    "batch_key": "condition",
    "mask_obs": np.arange(N_CELLS) > 3,
    "mask_var": np.arange(N_GENES) > 1,
}


@pytest.mark.parametrize("name", [name for name in STANDALONE_CALLS if name != "pp.pseudobulk"])
def test_a_second_call_fully_replaces_the_first(name):
    call = CALLS[name]
    called_twice = uf.pp.size_factors(make_example_adata(), copy=True)
    called_once = uf.pp.size_factors(make_example_adata(), copy=True)
    for adata in (called_twice, called_once):
        adata.var["nb_note"] = "mine"
        adata.var["highly_variable"] = True
    other_settings = call.select_supported_options(OTHER_SETTINGS)
    if ("design" in call.arguments and name not in FLUCTUATION_CALLS) or name.startswith("pp.size_factors"):
        other_settings.pop("groupby", None)
    if name in FLUCTUATION_CALLS and call.has_parameter("design"):
        other_settings["design"] = "~ condition"
    variants = [other for other in STANDALONE_CALLS if CALLS[other].function is call.function]
    CALLS[variants[variants.index(name) - 1]].call_function(called_twice)
    call.call_function(called_twice, **other_settings)
    if name.startswith("tl.fit") and name not in FLUCTUATION_CALLS:
        uf.tl.diagnose(called_twice, name.split()[0].removeprefix("tl.fit_"))
    for adata in (called_twice, called_once):
        call.call_function(adata)
        adata.obs = adata.obs.sort_index(axis=1)
        adata.var = adata.var.sort_index(axis=1)
        adata.uns = dict(sorted(adata.uns.items()))
    assert capture_annotation_state(called_twice) == capture_annotation_state(called_once)


@pytest.mark.parametrize("name", filter_call_names(lambda call: call.has_parameter("copy")))
def test_copy_leaves_the_original_unchanged(name):
    adata = CALLS[name].run_prerequisites(make_example_adata())
    before = capture_annotation_state(adata)
    annotated = CALLS[name].call_function(adata, copy=True)
    assert capture_annotation_state(adata) == before
    assert CALLS[name].call_function(adata) is None
    assert capture_annotation_state(adata) == capture_annotation_state(annotated)
