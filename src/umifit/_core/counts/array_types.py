"""The supported classes of matrices, for annotations and `isinstance` checks.

`fast_array_utils.types` has the same, but importing that package fails where numba has no writable cache directory.
"""

import sys
from typing import TYPE_CHECKING, TypeAlias, TypeIs

import h5py
import numpy as np
import zarr
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

# These are plain unions, since `isinstance` does not accept a `type` alias.
CsrMatrix = sparse.csr_array | sparse.csr_matrix
CompressedMatrix = CsrMatrix | sparse.csc_array | sparse.csc_matrix
SparseDataset = CSRDataset | CSCDataset
OnDiskMatrix: TypeAlias = SparseDataset | h5py.Dataset | zarr.Array  # noqa: UP040

type CompressedArray = sparse.csr_array | sparse.csc_array
type SparseMatrix = (
    CompressedMatrix
    | sparse.bsr_array
    | sparse.bsr_matrix
    | sparse.coo_array
    | sparse.coo_matrix
    | sparse.dia_array
    | sparse.dia_matrix
    | sparse.dok_array
    | sparse.dok_matrix
    | sparse.lil_array
    | sparse.lil_matrix
)
type InMemoryMatrix = np.ndarray | SparseMatrix
type Matrix = InMemoryMatrix | OnDiskMatrix | DaskArray


def is_sparse_matrix(value: object) -> TypeIs[SparseMatrix]:
    """Return whether `value` is a SciPy sparse array or matrix, narrowing it to classes whose methods mypy knows."""
    return sparse.issparse(value)


def is_in_memory(value: object) -> TypeIs[InMemoryMatrix]:
    """Return whether `value` is a NumPy array or a SciPy sparse matrix, which can be read again without I/O."""
    return isinstance(value, np.ndarray) or sparse.issparse(value)


def is_dask_array(value: object) -> TypeIs[DaskArray]:
    """Return whether `value` is a Dask array, without importing that optional package."""
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(value, dask_array.Array)
