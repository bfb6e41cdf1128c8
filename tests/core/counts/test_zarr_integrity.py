"""An absent chunk of a sparse matrix is an error, unless Zarr left it out because it holds only zeros."""

import anndata
import numpy as np
import pytest
import zarr
from anndata.experimental import read_elem_lazy
from scipy import sparse

import umifit as uf
from umifit_testing.support import make_small_adata, to_dense

LAYOUTS = {"chunks": {"chunks": (100,), "shards": None}, "shards": {"chunks": (25,), "shards": (100,)}}
READERS = {
    "lazy": read_elem_lazy,
    "lazy subset": lambda group: read_elem_lazy(group)[:, ::-1],
    "dataset": anndata.io.sparse_dataset,
}


def write_matrix(directory, matrix, layout):
    """Write `matrix` to the element "X" of a new store, and return that element."""
    group = zarr.open_group(directory)
    anndata.io.write_elem(group, "X", matrix, dataset_kwargs=LAYOUTS[layout])
    return group["X"]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("array", ["data", "indices", "indptr"])
def test_an_absent_chunk_raises_an_oserror(array, position, layout, reader, tmp_path):
    element = write_matrix(tmp_path, make_small_adata().X, layout)
    chunk_paths = sorted((tmp_path / "X" / array / "c").iterdir(), key=lambda path: int(path.name))
    chunk_paths[position].unlink()
    adata = anndata.AnnData(READERS[reader](element))
    with pytest.raises(OSError, match=f"lacks the chunk of X/{array}"):
        uf.tl.fit_nb(adata)
    assert "size_factors" not in adata.obs


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_matrix])
def test_absent_indices_raise_an_oserror_after_loading_too(convert, tmp_path):
    element = write_matrix(tmp_path, convert(make_small_adata().X), "chunks")
    (tmp_path / "X/indices/c/3").unlink()
    with pytest.raises(OSError, match="lacks a chunk of its indices"):
        uf.tl.fit_nb(anndata.AnnData(anndata.io.read_elem(element)))


@pytest.mark.parametrize("reader", ["lazy", "dataset"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_of_zeros_that_were_never_written_are_accepted(layout, reader, tmp_path):
    counts = np.zeros((500, 24))
    counts[120:350, 0] = 2  # after 120 empty cells, these store only the index 0
    counts[350:] = to_dense(make_small_adata().X)
    element = write_matrix(tmp_path, sparse.csr_matrix(counts), layout)
    assert not (tmp_path / "X/indptr/c/0").exists()
    assert not (tmp_path / "X/indices/c/0").exists()
    adata = anndata.AnnData(READERS[reader](element))
    uf.tl.fit_poisson(adata, size_factors=None)
    np.testing.assert_allclose(adata.var["poisson_mean"], counts.mean(axis=0))


def test_stored_zeros_within_a_shard_are_accepted(tmp_path):
    matrix = make_small_adata().X
    matrix.data[100:150] = 0
    adata = anndata.AnnData(read_elem_lazy(write_matrix(tmp_path, matrix, "shards")))
    uf.tl.fit_poisson(adata, size_factors=None)
    np.testing.assert_allclose(adata.var["poisson_mean"], to_dense(matrix).mean(axis=0))
