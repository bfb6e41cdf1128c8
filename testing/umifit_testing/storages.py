"""The supported ways to keep counts out of memory.

`STORAGE_FACTORIES[name](adata, directory)` returns an AnnData with the content of `adata` in that kind of storage.
"""

import anndata
import dask.array as da
import numpy as np
from scipy import sparse

from umifit_testing.support import to_dense


def make_disk_storage(convert, suffix, open_file):
    """Return a storage factory that writes `convert(adata.X)` to an "h5ad" or "zarr" file and runs `open_file`."""

    def write_and_open(adata, directory):
        """Open the file of counts in `directory`, first writing `adata` to it if it does not exist."""
        path = directory / f"counts.{suffix}"
        if not path.exists():
            stored = adata.copy()
            stored.X = convert(adata.X)
            write = stored.write_h5ad if suffix == "h5ad" else stored.write_zarr
            write(path)
        return open_file(path)

    return write_and_open


def make_dask_storage(to_dask):
    """Return a storage factory whose `X` is `to_dask` of the dense counts. It ignores the directory."""
    return lambda adata, _: anndata.AnnData(to_dask(to_dense(adata.X)), obs=adata.obs.copy(), var=adata.var.copy())


def open_backed(path):
    """Open an h5ad file in read-only backed mode."""
    return anndata.read_h5ad(path, backed="r")


def open_lazy(path):
    """Open an h5ad file or a Zarr store with `read_lazy`."""
    return anndata.experimental.read_lazy(path)


def to_sparse_dask_array(counts, chunks, build=sparse.csr_matrix):
    """Return dense `counts` as a Dask array with the chunk sizes `chunks`, whose chunks are of the class `build`."""
    return da.from_array(counts, chunks=chunks).map_blocks(build, meta=build(np.empty((0, 0))))


def to_ragged_dask_array(counts):
    """Return dense `counts` as a Dask array of CSC chunks with uneven sizes, including 0 and 1, along both axes."""
    n_cells, n_genes = counts.shape
    return to_sparse_dask_array(counts, ((1, 0, 50, n_cells - 51), (n_genes - 4, 1, 3)), sparse.csc_array)


STORAGE_FACTORIES = {
    "backed csr": make_disk_storage(sparse.csr_matrix, "h5ad", open_backed),
    "backed csc": make_disk_storage(sparse.csc_matrix, "h5ad", open_backed),
    "backed dense": make_disk_storage(to_dense, "h5ad", open_backed),
    "lazy h5ad csr": make_disk_storage(sparse.csr_matrix, "h5ad", open_lazy),
    "lazy zarr csc": make_disk_storage(sparse.csc_matrix, "zarr", open_lazy),
    "lazy zarr dense": make_disk_storage(to_dense, "zarr", open_lazy),
    "dask ragged": make_dask_storage(to_ragged_dask_array),
    "dask rechunked": make_dask_storage(lambda counts: to_sparse_dask_array(counts, (50, -1)).rechunk((-1, 7))),
}
