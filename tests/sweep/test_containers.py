"""Objects that were saved, reopened or wrapped by other libraries."""

import re
import subprocess
import sys

import anndata
import mudata
import numpy as np
import pytest
import scanpy
import xarray
import zarr
from anndata.abc import CSRDataset

import umifit as uf
from umifit_testing.calls import (
    CALLS,
    STANDALONE_CALLS,
    assert_call_fails_atomically,
    assert_tables_close,
    get_baseline_results,
    make_example_adata,
)
from umifit_testing.storages import open_backed, open_lazy
from umifit_testing.support import to_dense

DEPENDENT_CALLS = [name for name in CALLS if name not in STANDALONE_CALLS]
MULTIMODAL_CALLS = {"tl.mixture", "tl.classify", "pl.mixture", "get.params mixture"}


@pytest.mark.parametrize("name", CALLS)
def test_a_backed_object_works_after_it_is_saved(name, tmp_path):
    make_example_adata().write_h5ad(tmp_path / "counts.h5ad")
    adata = CALLS[name].run_prerequisites(open_backed(tmp_path / "counts.h5ad"))
    adata.write_h5ad(tmp_path / "results.h5ad")
    assert_tables_close(CALLS[name].run_and_collect_tables(adata), get_baseline_results(name), CALLS[name].rtol)


@pytest.mark.parametrize("name", DEPENDENT_CALLS)
def test_results_opened_with_read_lazy_are_read(name, tmp_path):
    CALLS[name].run_prerequisites(make_example_adata()).write_h5ad(tmp_path / "results.h5ad")
    assert_tables_close(
        CALLS[name].run_and_collect_tables(open_lazy(tmp_path / "results.h5ad")),
        get_baseline_results(name),
        CALLS[name].rtol,
    )


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_results_opened_with_read_lazy_are_replaced_and_saved_again(suffix, tmp_path):
    expected = make_example_adata()
    for name in ("tl.fit_poisson", "tl.fit_nb", "tl.compare_models", "tl.diagnose", "tl.mixture", "tl.fit_fluctuation"):
        CALLS[name].call_function(expected)
    getattr(expected, f"write_{suffix}")(tmp_path / f"first.{suffix}")
    actual = open_lazy(tmp_path / f"first.{suffix}")
    for adata in (actual, expected):
        uf.tl.fit_nb(adata, groupby="donor")
        uf.tl.classify(adata, adata)
        uf.tl.mixture(adata, 3)
        CALLS["tl.fit_fluctuation"].call_function(adata)
    assert set(uf.pp.pseudobulk(actual, "donor").var) == set(uf.pp.pseudobulk(expected, "donor").var)
    getattr(actual, f"write_{suffix}")(tmp_path / f"second.{suffix}")
    saved = getattr(anndata, f"read_{suffix}")(tmp_path / f"second.{suffix}")
    for slot in ("obs", "var", "obsm", "varm", "uns"):
        assert set(getattr(saved, slot)) == set(getattr(expected, slot)), slot
    np.testing.assert_allclose(uf.get.params(saved)["loglik"], uf.get.params(expected)["loglik"])


@pytest.mark.parametrize("read", [open_backed, open_lazy, anndata.read_h5ad])
def test_the_suggested_code_for_counts_in_raw_works_without_loading_them(read, tmp_path):
    stored = make_example_adata()
    stored.raw = stored.copy()
    scanpy.pp.normalize_total(stored, target_sum=1e4)
    scanpy.pp.log1p(stored)
    stored.write_h5ad(tmp_path / "atlas.h5ad")
    adata = read(tmp_path / "atlas.h5ad")
    with pytest.raises(ValueError, match=r"adata\.raw holds counts") as error:
        uf.tl.fit_nb(adata)
    storage_type = type(adata.X)
    adata = eval(re.search(r"use adata = (.+)\.$", str(error.value))[1])
    assert isinstance(adata.X, CSRDataset if read is open_backed else storage_type)
    assert_tables_close(CALLS["tl.fit_nb"](adata), get_baseline_results("tl.fit_nb"))
    adata.write_h5ad(tmp_path / "results.h5ad")
    np.testing.assert_array_equal(
        to_dense(anndata.read_h5ad(tmp_path / "results.h5ad").X), to_dense(make_example_adata().X)
    )


def make_adata_with_converted_counts(convert):
    """Return the example with `convert` of its dense counts as `X`."""
    adata = make_example_adata()
    return anndata.AnnData(convert(to_dense(adata.X)), obs=adata.obs, var=adata.var)


@pytest.mark.parametrize("name", STANDALONE_CALLS)
@pytest.mark.parametrize(
    "convert",
    [xarray.DataArray, lambda counts: xarray.DataArray(counts).chunk(50), zarr.array],
    ids=["xarray", "chunked xarray", "zarr"],
)
def test_other_array_types_give_the_same_results(name, convert):
    assert_tables_close(
        CALLS[name](make_adata_with_converted_counts(convert)), get_baseline_results(name), CALLS[name].rtol
    )


def test_an_xarray_can_be_copied():
    assert "nb_mean" in uf.tl.fit_nb(make_adata_with_converted_counts(xarray.DataArray), copy=True).var


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].has_parameter("copy")])
def test_copying_a_zarr_array_is_rejected_before_reading_it(name):
    # Reading the negative values would raise another error.
    adata = make_adata_with_converted_counts(lambda counts: zarr.array(-counts))
    assert_call_fails_atomically(name, adata, "cannot copy an object that holds an HDF5 or Zarr array", copy=True)


def test_dask_with_query_planning_is_rejected():
    script = (
        "import dask; dask.config.set({'array.query-planning': True}); import anndata, dask.array, umifit;"
        "umifit.tl.fit_nb(anndata.AnnData(dask.array.ones((20, 20))))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr.splitlines()[-1].startswith("TypeError: Dask arrays with query planning are not supported")


@pytest.mark.parametrize("name", [name for name in CALLS if name not in MULTIMODAL_CALLS])
def test_a_function_of_one_matrix_rejects_a_mudata_and_suggests_a_modality(name):
    with pytest.raises(TypeError, match=re.escape('mdata["rna"]')):
        CALLS[name].call_function(mudata.MuData({"rna": make_example_adata()}))


def test_a_mudata_concatenated_along_cells_is_rejected():
    mdata = mudata.MuData(
        {"first": make_example_adata()[:60].copy(), "second": make_example_adata()[60:].copy()}, axis=1
    )
    with pytest.raises(ValueError, match="axis=1"):
        uf.tl.mixture(mdata, 2)
    with pytest.raises(ValueError, match="axis=1"):
        uf.tl.classify(make_example_adata(), mdata, groupby="cell type")


@pytest.mark.parametrize("has_earlier_components", [False, True])
def test_scanpys_v2_preset_reads_the_stored_components(has_earlier_components, pbmc700):
    with scanpy.settings.override(preset=scanpy.Preset.ScanpyV2Preview):
        adata = uf.datasets.pbmc700()
        np.testing.assert_array_equal(to_dense(adata.X), to_dense(pbmc700.X))
        if has_earlier_components:
            adata.obsm["X_pca"] = np.zeros((adata.n_obs, 2))
        uf.pp.pca(adata, 5)
        components = scanpy.get.pca(adata)
    uf.pp.pca(pbmc700, 5)
    np.testing.assert_array_equal(components.X, pbmc700.obsm["X_pca"])
    np.testing.assert_array_equal(adata.varm["pca"], pbmc700.varm["PCs"])
    assert ("X_pca" in adata.obsm) == has_earlier_components
    np.testing.assert_array_equal(adata.obsm.get("X_pca", components.X), components.X)
