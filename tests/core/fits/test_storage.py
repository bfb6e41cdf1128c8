"""A stored fit stays valid when its AnnData is saved, subset or reordered, or is reported as stale."""

import numpy as np
import pandas as pd
import pytest

import umifit as uf
from umifit._core.storage import transaction
from umifit_testing.support import (
    capture_annotation_state,
    make_adata,
    make_small_adata,
    run_fits_and_diagnostics,
    to_dense,
)


def test_a_fit_stays_valid_after_reordering_and_subsetting_genes():
    adata = make_small_adata()
    uf.tl.fit_nb(adata, groupby="type")
    subset = adata[::-1, [20, 3, 7]].copy()
    subset.obs["type"] = pd.Categorical(subset.obs["type"], ["é +", "B", "T/NK"])
    for fitted in (adata, subset):
        uf.tl.diagnose(fitted)
    np.testing.assert_allclose(subset.var["nb_fit_pvalue"], adata.var["nb_fit_pvalue"].iloc[[20, 3, 7]], rtol=1e-6)


def test_a_fit_is_stale_once_its_labels_change():
    adata = uf.tl.fit_nb(make_small_adata(), groupby="type", copy=True)
    adata.obs["type"] = adata.obs["type"].to_numpy()[::-1]
    with pytest.raises(ValueError, match=r"stale.*fit_nb"):
        uf.get.params(adata)


def test_key_added_separates_fits_and_copy_leaves_the_original_unchanged():
    adata = make_small_adata()
    before = capture_annotation_state(adata)
    annotated = uf.tl.fit_nb(adata, dispersion=0.1, key_added="fixed", copy=True)
    assert capture_annotation_state(adata) == before
    uf.tl.fit_nb(annotated)
    uf.tl.diagnose(annotated, "fixed")
    assert (uf.get.params(annotated, "fixed")["dispersion"] == 0.1).all()
    assert "fixed_fit_pvalue" in annotated.var
    assert "nb_fit_pvalue" not in annotated.var


def test_editing_the_report_does_not_change_the_fit():
    adata = uf.tl.fit_nb(make_small_adata(), copy=True)
    expected = uf.get.params(adata)
    adata.var.loc[:, "nb_mean"] = -1.0
    pd.testing.assert_frame_equal(uf.get.params(adata), expected)


def test_a_failure_while_writing_is_rolled_back():
    adata = uf.tl.fit_nb(make_small_adata(), copy=True)
    before = capture_annotation_state(adata)
    changes = transaction.Changes(
        obs={"new": 1},
        var={"nb_mean": 0.0, "nb_status": None},
        varm={"nb_fit": np.ones((24, 1)), "bad": np.ones((1, 1))},
    )
    with pytest.raises(ValueError, match="shape"):
        transaction.apply_changes(adata, changes, copy=False)
    assert capture_annotation_state(adata) == before


def test_empty_cells_and_genes_get_a_status_and_zero_variance():
    padded = run_fits_and_diagnostics(make_adata(np.pad(to_dense(make_small_adata().X), (0, 2))))
    assert (padded.var["nb_status"].iloc[24:] == "all_zero").all()
    assert padded.var["nb_dispersion"].iloc[24:].isna().all()
    assert (padded.var["nb_residual_variance"].iloc[24:] == 0).all()
    assert (padded.obs[["size_factors", "nb_residual_variance"]].iloc[150:] == 0).all(axis=None)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("model", ["poisson", "nb", "zinb", "telegraph"])
def test_groups_and_masks_equal_separate_fits(model):
    fit_model = getattr(uf.tl, f"fit_{model}")
    adata = make_small_adata()
    adata.X = to_dense(adata.X) * ((adata.obs["type"].to_numpy() != "B")[:, None] | (np.arange(24) != 20))
    fit_model(adata, groupby="type")
    table = uf.get.params(adata, model)
    assert list(adata.var.filter(like=model).columns) == [f"{model}_loglik", f"{model}_status"]
    assert (adata.var[f"{model}_status"] == "ok").all()
    np.testing.assert_allclose(adata.var[f"{model}_loglik"], table.groupby("gene", sort=False)["loglik"].sum())
    for label, rows in table.groupby("group", observed=True):
        is_member = adata.obs["type"] == label
        for separate_fit in (
            fit_model(adata[is_member].copy(), copy=True),
            fit_model(adata, mask_obs=is_member[::-1], copy=True),
        ):
            expected = uf.get.params(separate_fit, model)
            pd.testing.assert_frame_equal(rows.drop(columns="group"), expected, check_categorical=False, rtol=1e-4)


@pytest.mark.usefixtures("tiny_tiles")
def test_nan_entries_are_excluded_from_fits():
    adata = uf.pp.size_factors(make_small_adata(), copy=True)
    counts = to_dense(adata.X)
    is_missing = np.random.default_rng(0).random(counts.shape) < 0.2
    is_missing[:, 0] = True
    is_missing[:, 22] = False
    adata.X = np.where(is_missing, np.nan, counts)
    run_fits_and_diagnostics(adata)
    assert adata.var["nb_status"].iloc[0] == "all_missing"
    np.testing.assert_array_equal(np.isnan(adata.layers["quantile_residuals"]), is_missing)
    np.testing.assert_array_equal(adata.var["telegraph_n_cells"], (~is_missing).sum(axis=0))
    for gene in (10, 22, 23):
        separate_fit = run_fits_and_diagnostics(adata[~is_missing[:, gene], gene].copy()).var.iloc[0]
        for name in (
            "poisson_mean",
            "nb_dispersion",
            "nb_loglik",
            "telegraph_loglik",
            "nb_zeros_expected",
            "nb_depth_pvalue",
        ):
            assert adata.var[name].iloc[gene] == pytest.approx(separate_fit[name], rel=1e-4), name
