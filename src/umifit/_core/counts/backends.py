"""Splitting dense, sparse, on-disk and Dask matrices into chunks, and reading those chunks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import h5py
import numpy as np

from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import split_by_cost

from .array_types import (
    CompressedMatrix,
    CsrMatrix,
    InMemoryMatrix,
    Matrix,
    OnDiskMatrix,
    SparseDataset,
    is_dask_array,
    is_in_memory,
    is_sparse_matrix,
)
from .tile import SparseEntries
from .zarr_integrity import find_sparse_datasets, get_component, validate_chunks

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.typing import Key

TILE_ENTRIES = 2**19  # a few megabytes, so that a tile is still in the CPU cache when it has been validated
_READ_ENTRIES = 2**22  # larger than a tile, since a read from disk has a high fixed cost
_ASSUMED_DENSITY = 1 / 16  # Dask does not know the number of non-zeros in a sparse chunk

type ChunkData = SparseEntries | Matrix
type TaskGraph = dict[Key, Any]  # by key, a Dask task or a literal value


@dataclass(frozen=True)
class Chunk:
    """A rectangle of a stored matrix that can be read independently of the others."""

    cells: slice
    genes: slice
    n_entries: int  # the number of stored entries, or an estimate of it
    is_csr: bool  # whether it is guaranteed to give CSR tiles that span all genes
    read: Callable[[], ChunkData]  # a matrix that this returns may need further splitting


def validate_matrix(matrix: object) -> Matrix:
    """Return `matrix`, or raise a TypeError unless it is a two-dimensional numeric matrix of a supported class."""
    if not (is_in_memory(matrix) or is_dask_array(matrix) or isinstance(matrix, OnDiskMatrix)):
        raise TypeError(
            f"Counts must be a NumPy, SciPy, Dask, HDF5 or Zarr matrix, not a {type(matrix).__module__}."
            f"{type(matrix).__name__}. Convert them, as with numpy.asarray."
        )
    if matrix.dtype.kind not in "biuf" or len(matrix.shape) != 2:
        raise TypeError(
            f"Counts must be a matrix of numbers, not {type(matrix).__name__} of {matrix.dtype}. Convert them, as with "
            ".astype('float32')."
        )
    return matrix


def split_into_chunks(matrix: Matrix) -> list[Chunk]:
    """Split `matrix` into chunks, in storage order, without reading its values."""
    if is_dask_array(matrix):
        return _split_dask_array(matrix)
    if is_sparse_matrix(matrix):
        compressed = matrix if isinstance(matrix, CompressedMatrix) else matrix.tocsr()
        lengths = _compute_major_lengths(compressed.indptr, min(len(compressed.data), len(compressed.indices)))
        return _split_major_axis(compressed, compressed.format == "csr", lengths, TILE_ENTRIES, _view_sparse_chunk)
    if isinstance(matrix, SparseDataset):
        validate_chunks(matrix)
        with _wrap_read_errors():
            indptr = np.asarray(get_component(matrix, "indptr")[:])
            lengths = _compute_major_lengths(indptr, get_component(matrix, "data").shape[0])
        return _split_major_axis(matrix, matrix.format == "csr", lengths, _READ_ENTRIES, _read_file_chunk)
    n_cells, n_genes = matrix.shape
    if isinstance(matrix, np.ndarray):
        is_csr = is_row_major(matrix)
        lengths = np.full(n_cells, n_genes) if is_csr else np.full(n_genes, n_cells)
        return _split_major_axis(np.asarray(matrix), is_csr, lengths, 2 * TILE_ENTRIES, _slice_major_axis)
    # In an HDF5 or Zarr array, reading part of a compressed chunk costs as much as reading all of it.
    cells_per_stored_chunk = matrix.chunks[0] if matrix.chunks else 1
    max_entries = max(_READ_ENTRIES, cells_per_stored_chunk * n_genes)
    return _split_major_axis(matrix, True, np.full(n_cells, n_genes), max_entries, _read_file_chunk)


def unwrap_array(matrix: object) -> object:
    """Return the array inside an xarray `DataArray`, with masked entries as NaN. Other objects pass through."""
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(matrix, xarray.DataArray):
        matrix = matrix.data
    if isinstance(matrix, np.ma.MaskedArray):
        return np.ma.filled(matrix.astype(np.float64), np.nan)
    return matrix


def get_cell_reader(matrix: Matrix | None) -> Callable[[Ints], InMemoryMatrix] | None:
    """Return a function that copies the rows at given indices, or None unless `matrix` is row-major and in memory."""
    if isinstance(matrix, np.ndarray):
        return partial(np.take, np.asarray(matrix), axis=0) if matrix.flags.c_contiguous else None
    return matrix.__getitem__ if isinstance(matrix, CsrMatrix) else None


def is_row_major(matrix: np.ndarray) -> bool:
    """Return whether the elements of a row of the dense `matrix` are closer in memory than those of a column."""
    return abs(matrix.strides[0]) >= abs(matrix.strides[1])


def _split_major_axis[Stored: Matrix](
    matrix: Stored, is_csr: bool, lengths: Ints, max_entries: int, read: Callable[[Stored, slice, bool], ChunkData]
) -> list[Chunk]:
    """Split `matrix` into chunks of whole rows if `is_csr`, or else of whole columns, of up to about `max_entries`.

    `lengths` is the number of stored entries in each row or column. A chunk is read by `read(matrix, slice, is_csr)`.
    """
    n_cells, n_genes = matrix.shape
    chunks = []
    for major_slice in split_by_cost(lengths, max_entries):
        cells = major_slice if is_csr else slice(0, n_cells)
        genes = slice(0, n_genes) if is_csr else major_slice
        n_entries = int(lengths[major_slice].sum())
        chunks.append(Chunk(cells, genes, n_entries, is_csr, partial(read, matrix, major_slice, is_csr)))
    return chunks


def _view_sparse_chunk(matrix: CompressedMatrix, major_slice: slice, is_csr: bool) -> SparseEntries:
    """Return the entries in `major_slice` of the rows (CSR) or columns (CSC) of `matrix`, as views if possible."""
    indptr = matrix.indptr[major_slice.start : major_slice.stop + 1]
    positions = slice(indptr[0], indptr[-1])
    return SparseEntries.from_arrays(indptr - indptr[0], matrix.indices[positions], matrix.data[positions], is_csr)


def _slice_major_axis(matrix: np.ndarray | OnDiskMatrix, major_slice: slice, is_csr: bool) -> Matrix:
    """Return `major_slice` of the rows of `matrix` if `is_csr`, or else of its columns."""
    return validate_matrix(matrix[major_slice] if is_csr else matrix[:, major_slice])


def _read_file_chunk(matrix: OnDiskMatrix, major_slice: slice, is_csr: bool) -> Matrix:
    """Read `major_slice` of the rows of `matrix` if `is_csr`, or else of its columns. Failures raise an OSError."""
    with _wrap_read_errors():
        return _slice_major_axis(matrix, major_slice, is_csr)


def validate_file_size(file: h5py.File | None) -> None:
    """Raise an OSError if the read-only HDF5 `file` was truncated after opening: HDF5 would read zeros past its end."""
    if not file or file.driver != "sec2" or file.mode != "r":  # a closed file is false
        return
    with _wrap_read_errors():
        if os.fstat(file.id.get_vfd_handle()).st_size < file.id.get_filesize():
            raise EOFError(f"{file.filename} is shorter than when it was opened")


def _compute_major_lengths(indptr: Ints, n_entries: int) -> Ints:
    """Return the number of entries in each row or column, after validating `indptr` against `n_entries` stored ones.

    Kernels follow these pointers without bounds checks, so an invalid one raises a ValueError here.
    """
    lengths = np.diff(indptr)
    if indptr[0] < 0 or lengths.min(initial=0) < 0 or indptr[-1] > n_entries:
        raise make_corruption_error("its index pointers (indptr) decrease or are out of bounds")
    return lengths


def make_corruption_error(symptom: str) -> ValueError:
    """Return the error for a sparse matrix whose arrays are inconsistent, as the clause `symptom` describes."""
    return ValueError(
        f"The sparse matrix is corrupt: {symptom}. If it is from a file, that may be truncated or partly copied. Copy, "
        "read or build it again."
    )


@contextmanager
def _wrap_read_errors() -> Iterator[None]:
    """Convert any exception but MemoryError into an OSError that names the likely causes of a failed read."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise OSError(
            f"Could not read the counts ({type(error).__name__}: {error}). If they are in a file, it may be truncated, "
            "corrupt or deleted: copy or write it again, and reopen it."
        ) from error


@dataclass(frozen=True)
class DaskChunkReader:
    """A callable that computes one chunk of a Dask array in the calling thread."""

    graph: TaskGraph
    key: Key  # of the chunk in `graph`
    is_csr: bool  # whether to convert the chunk to CSR, or to C order if it is dense

    def get_subgraph(self) -> TaskGraph:
        """Return a new graph of only the tasks that this chunk depends on."""
        from dask.optimization import cull

        subgraph, _ = cull(self.graph, [self.key])
        return subgraph

    def __call__(self, precomputed: dict[Key, object] | None = None) -> Matrix:
        """Compute the chunk. `precomputed` holds the values of any keys that have been removed from the graph."""
        from dask.core import get, quote

        reader = self
        if precomputed:
            reader = replace(self, graph=self.graph | {key: quote(value) for key, value in precomputed.items()})
        with _wrap_read_errors():
            (values,) = get(reader.get_subgraph(), [self.key])
        values = unwrap_array(values)
        if self.is_csr:
            values = values.tocsr() if is_sparse_matrix(values) else np.ascontiguousarray(values)
        return validate_matrix(values)


def map_dask_chunks(function: Callable[[object, slice, slice], Floats], matrix: DaskArray) -> DaskArray:
    """Return a lazy, dense float32 array whose chunks are `function(chunk, cells, genes)` of those of `matrix`."""
    import dask
    from dask.array.core import normalize_chunks

    def apply_to_chunk(
        chunk: object, function: Callable[[object, slice, slice], Floats], block_info: Any = None
    ) -> Floats:
        """Call `function` with `chunk` and its location, which Dask passes in `block_info`."""
        cell_range, gene_range = block_info[0]["array-location"]
        return function(chunk, slice(*cell_range), slice(*gene_range))

    # A sparse chunk may be too large when dense, so its rows are split to Dask's default chunk size.
    default_row_chunks, _ = normalize_chunks(("auto", -1), (matrix.shape[0], matrix.chunksize[1]), dtype=np.float32)
    max_rows = default_row_chunks[0]
    row_chunks = tuple(min(max_rows, size - start) for size in matrix.chunks[0] for start in range(0, size, max_rows))
    rechunked = matrix.rechunk({0: row_chunks}, method="tasks")
    # With its own key, the function is serialized once and not with every task.
    delayed_function = dask.delayed(function, pure=False, traverse=False)
    return rechunked.map_blocks(apply_to_chunk, delayed_function, meta=np.empty((0, 0), np.float32))


def _split_dask_array(matrix: DaskArray) -> list[Chunk]:
    """Return a :class:`Chunk` for each chunk of the Dask array `matrix`, row by row."""
    from dask.array.core import Array as GraphArray
    from dask.array.utils import meta_from_array

    if not isinstance(matrix, GraphArray):  # under query planning, `dask.array.Array` is another class
        raise TypeError(
            "Dask arrays with query planning are not supported. Set the Dask option array.query-planning to False "
            "before dask.array is imported."
        )
    graph = dict(matrix.__dask_graph__())
    keys = cast("list[list[Key]]", matrix.__dask_keys__())
    for dataset in find_sparse_datasets(graph.values()):
        validate_chunks(dataset)
    cell_slices, gene_slices = map(_convert_sizes_to_slices, matrix.chunks)
    meta = meta_from_array(matrix)
    n_entries = np.outer(*matrix.chunks) * (_ASSUMED_DENSITY if is_sparse_matrix(meta) else 1)
    is_csr = len(gene_slices) == 1 and (len(cell_slices) > 1 or isinstance(meta, CsrMatrix))
    return [
        Chunk(cells, genes, int(np.ceil(n_entries[i, j])), is_csr, DaskChunkReader(graph, keys[i][j], is_csr))
        for i, cells in enumerate(cell_slices)
        for j, genes in enumerate(gene_slices)
    ]


def _convert_sizes_to_slices(sizes: tuple[int, ...]) -> list[slice]:
    """Return consecutive slices from 0 whose lengths are `sizes`."""
    return [slice(start, stop) for start, stop in pairwise(np.cumsum((0, *sizes)).tolist())]
