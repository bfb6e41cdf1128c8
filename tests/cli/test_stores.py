"""Tests of how the command reads h5ad, Zarr and 10x inputs, and writes h5ad."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import io, sparse

from umifit._cli import arrays
from umifit._cli.counts import select_raw_counts
from umifit._cli.h5ad_writer import write_h5ad
from umifit._cli.inputs import get_dataset_name, open_input
from umifit_testing.support import get_data_path, make_small_adata, to_dense

ON_DISK = (anndata.abc.CSRDataset, anndata.abc.CSCDataset, h5py.Dataset, zarr.Array)


def create_annotated_adata():
    """Return a small AnnData with dense, sparse and tabular entries in its slots."""
    adata = make_small_adata(30, 12)
    counts = to_dense(adata.X)
    adata.X = sparse.csr_matrix(np.log1p(counts))
    adata.layers["dense"] = counts
    adata.layers["csc"] = sparse.csc_matrix(counts)
    adata.obs["type"] = adata.obs["type"].astype("category")
    adata.obsm["table"] = pd.DataFrame({"x": np.arange(30)}, index=adata.obs_names)
    adata.obsm["X_umap"] = counts[:, :2]
    adata.obsp["graph"] = sparse.eye(30, format="csr")
    adata.varm["loadings"] = counts[:2].T
    adata.uns["notes"] = {"title": "é", "values": np.arange(3)}
    adata.raw = anndata.AnnData(sparse.csr_matrix(counts), var=adata.var.copy())
    return adata


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_matrices_stay_on_disk_and_all_slots_are_copied(tmp_path, monkeypatch, file_format):
    monkeypatch.setattr(arrays, "_CHUNK_ENTRY_COUNT", 16)
    expected = create_annotated_adata()
    getattr(expected, f"write_{file_format}")(tmp_path / f"in.{file_format}")
    with open_input(tmp_path / f"in.{file_format}", None) as adata:
        for matrix in (adata.X, adata.raw.X, adata.layers["dense"], adata.layers["csc"], adata.obsp["graph"]):
            assert isinstance(matrix, ON_DISK)
        write_h5ad(adata, tmp_path / "out.h5ad")

    actual = anndata.read_h5ad(tmp_path / "out.h5ad")
    pd.testing.assert_frame_equal(actual.obs, expected.obs)
    pd.testing.assert_frame_equal(actual.raw.var, expected.raw.var)
    np.testing.assert_array_equal(to_dense(actual.X), to_dense(expected.X))
    np.testing.assert_array_equal(to_dense(actual.raw.X), to_dense(expected.raw.X))
    np.testing.assert_equal(actual.uns["notes"], expected.uns["notes"])
    for slot in ("layers", "obsm", "obsp", "varm"):
        assert set(getattr(actual, slot)) == set(getattr(expected, slot))
        for key, matrix in getattr(expected, slot).items():
            np.testing.assert_array_equal(to_dense(getattr(actual, slot)[key]), to_dense(matrix))


def test_raw_counts_do_not_replace_a_layer():
    adata = create_annotated_adata()
    adata.layers["raw_counts"] = np.zeros(adata.shape)
    selected, layer = select_raw_counts(adata)
    assert layer == "raw_counts_2"
    assert not selected.layers["raw_counts"].any()


def test_an_uncompressed_matrix_directory_with_a_prefix_keeps_its_antibodies(tmp_path):
    io.mmwrite(tmp_path / "s1_matrix.mtx", sparse.coo_array([[1, 0, 2], [0, 3, 0]]))
    (tmp_path / "s1_barcodes.tsv").write_text("a\nb\nc\n")
    (tmp_path / "s1_features.tsv").write_text("E1\tNA\tGene Expression\nP1\tCD3\tAntibody Capture\n")
    with open_input(tmp_path, None) as adata:
        assert adata.var_names.tolist() == ["NA", "CD3"]
        assert to_dense(adata.X).tolist() == [[1, 0], [0, 3], [2, 0]]


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize(
    ("name", "shape", "nonzero_count"),
    [
        ("10x_v3.h5", (1107, 507), 23866),
        ("10x_v3_mtx", (1107, 507), 23866),
        ("10x_v1.2.h5", (12, 343), 12),
        ("anndata_v0.7.8.h5ad", (30, 20), 239),
    ],
)
def test_files_of_other_programs_are_converted(tmp_path, name, shape, nonzero_count):
    with open_input(get_data_path(f"formats/{name}"), None) as adata:
        write_h5ad(adata, tmp_path / "out.h5ad")
    actual = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert actual.shape == shape
    assert np.count_nonzero(to_dense(actual.X)) == nonzero_count


@pytest.mark.parametrize(
    ("name", "expected"), [("v1.2.h5", "v1.2"), ("a.csv.gz", "a"), ("a.zarr", "a"), ("run.1/matrix/..", "run.1")]
)
def test_the_dataset_name_lacks_only_the_format_suffix(tmp_path, name, expected):
    assert get_dataset_name(tmp_path / name) == expected
