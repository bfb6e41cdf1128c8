"""`pp.pseudobulk`: its sums, its sample table and its errors."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import umifit as uf
from umifit_testing.support import capture_annotation_state, make_small_adata, to_dense


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("matrix_type", [sparse.csr_array, sparse.csc_matrix, np.asfortranarray])
def test_sums_match_pandas_and_keep_the_constant_columns(matrix_type, tmp_path):
    adata = make_small_adata()
    adata.X = matrix_type(to_dense(adata.X))
    adata.obs["donor id"] = np.arange(150) // 50
    adata.obs["mito"] = np.arange(150.0)
    adata.obs["size_factors"] = 1.0
    adata.obs["age"] = np.array([30, np.nan, 50])[adata.obs["donor id"]]
    before = capture_annotation_state(adata)
    bulk = uf.pp.pseudobulk(adata, "donor id", groupby="type")
    grouped = pd.DataFrame(to_dense(adata.X)).groupby([adata.obs[name].to_numpy() for name in ("donor id", "type")])
    np.testing.assert_array_equal(bulk.X, grouped.sum())
    assert list(bulk.obs) == ["type", "donor id", "age", "n_cells"]
    assert bulk.obs["n_cells"].tolist() == grouped.size().tolist()
    assert list(bulk.obs_names[:2]) == ["0_B", "0_T/NK"]
    assert capture_annotation_state(adata) == before
    bulk.write_h5ad(tmp_path / "bulk.h5ad")
    bulk.write_zarr(tmp_path / "bulk.zarr")


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 255), (np.float32, 2**24 - 1), (np.int64, 2**33 + 1)])
def test_sums_neither_overflow_nor_round(dtype, value):
    adata = anndata.AnnData(np.full((7, 1), value, dtype), obs={"sample": [True] * 7})
    assert uf.pp.pseudobulk(adata, "sample").X.item() == 7 * value


def test_samples_with_the_same_joined_label_get_unique_names():
    adata = anndata.AnnData(np.eye(2), obs={"one": ["a_b", "a"], "two": ["c", "b_c"]})
    assert list(uf.pp.pseudobulk(adata, ["one", "two"]).obs_names) == ["a_b_c", "a_b_c-1"]


def test_missing_counts_raise_unless_masked():
    adata = anndata.AnnData(np.array([[1, np.nan], [2, 3]]), obs={"sample": ["a", "a"]})
    with pytest.raises(ValueError, match="NaN for the genes '1' in the samples 'a'"):
        uf.pp.pseudobulk(adata, "sample")
    assert uf.pp.pseudobulk(adata, "sample", mask_var=[True, False]).X.tolist() == [[3]]
