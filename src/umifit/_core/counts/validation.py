"""The steps from the values of a chunk to the entries of a tile: compression, selection and validation."""

import numpy as np

from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.utils.arrays import Bools, Floats, Index, Ints

from .backends import is_row_major, make_corruption_error
from .tile import SparseEntries, as_floats

MAX_COUNT = 1e12  # lets a count and its gene share one 64-bit key
_MIN_ZEROED_INDICES = 64  # fewer duplicates of one index can be the result of building a matrix by hand
_MAX_CAPACITY_RATIO = 4  # entries that fill less of their buffer are copied, so that caching them does not retain it


class InvalidEntryError(ValueError):
    """The `value` at the indices `cell` and `gene` is not a count."""

    def __init__(self, value: float, cell: int, gene: int) -> None:
        super().__init__(value, cell, gene)
        self.value = value
        self.cell = cell
        self.gene = gene


def compress_dense_chunk(values: np.ndarray, cell_mask: Bools | None, gene_mask: Bools | None) -> SparseEntries:
    """Return the non-zeros of the dense `values` under the masks (None for all): CSR if row-major, or else CSC."""
    is_csr = is_row_major(values)
    if not is_csr:
        values = values.T
    major_mask = cell_mask if is_csr else gene_mask
    minor_mask = gene_mask if is_csr else cell_mask
    if major_mask is not None:
        values = values[major_mask]
    if minor_mask is not None:
        values = values.compress(minor_mask, axis=1)
    values = as_floats(values).view()
    values.flags.writeable = False  # numba would compile writable and read-only arrays separately
    indptr, indices, data = _allocate_entry_arrays(len(values), values.size, values.dtype)
    _copy_nonzeros(values, indptr, indices, data)
    n_entries = indptr[-1]
    return SparseEntries.from_arrays(indptr, indices[:n_entries], data[:n_entries], is_csr)


def select_entries(
    entries: SparseEntries, shape: tuple[int, int], cell_mask: Bools | None, gene_mask: Bools | None
) -> SparseEntries:
    """Return the `entries` of a chunk of `shape` under the masks (None for all), reindexed and with duplicates summed.

    Raise a ValueError if an index is out of bounds, and an OSError if the duplicates indicate an incomplete Zarr store.
    """
    n_cells, n_genes = shape
    major_mask = cell_mask if entries.is_csr else gene_mask
    minor_mask = gene_mask if entries.is_csr else cell_mask
    minor_length = n_genes if entries.is_csr else n_cells
    if major_mask is not None or minor_mask is not None:
        entries = _apply_masks(entries, major_mask, minor_mask, minor_length)
    max_index, is_sorted = _scan_indices(entries)
    if max_index >= minor_length:
        raise make_corruption_error("it has indices outside its shape")
    if is_sorted or not _has_duplicates(entries, np.full(minor_length, -1)):
        return entries
    major_length = len(entries.indptr) - 1
    matrix = entries.to_sparse((major_length, minor_length) if entries.is_csr else (minor_length, major_length))
    matrix.sum_duplicates()
    if minor_mask is None and minor_length > 1:
        _validate_duplicates(entries.indices, matrix.indices)
    return SparseEntries.from_arrays(matrix.indptr, matrix.indices, matrix.data, entries.is_csr)


def _apply_masks(
    entries: SparseEntries, major_mask: Bools | None, minor_mask: Bools | None, minor_length: int
) -> SparseEntries:
    """Copy the `entries` under the masks of their major and minor axes (None for all), reindexed from 0."""
    major_indices = np.arange(len(entries.indptr) - 1) if major_mask is None else np.flatnonzero(major_mask)
    minor_map = np.arange(minor_length) if minor_mask is None else np.where(minor_mask, np.cumsum(minor_mask) - 1, -1)
    capacity = int((entries.indptr[major_indices + 1] - entries.indptr[major_indices]).sum())
    indptr, indices, data = _allocate_entry_arrays(len(major_indices), capacity, entries.data.dtype)
    _copy_selected_entries(entries, major_indices, minor_map, indptr, indices, data)
    n_entries = indptr[-1]
    indices = indices[:n_entries]
    data = data[:n_entries]
    if _MAX_CAPACITY_RATIO * n_entries < capacity:
        indices = indices.copy()
        data = data.copy()
    return SparseEntries.from_arrays(indptr, indices, data, entries.is_csr)


def _validate_duplicates(indices: Ints, unique_indices: Ints) -> None:
    """Raise an OSError if many entries are duplicates and all have index 0, the sign of an incomplete Zarr store.

    `indices` and `unique_indices` are the minor indices before and after summing the duplicates.
    """
    n_duplicates = len(indices) - len(unique_indices)
    if n_duplicates >= _MIN_ZEROED_INDICES and np.count_nonzero(indices) == np.count_nonzero(unique_indices):
        raise OSError(
            f"The sparse matrix repeats the index 0 in {n_duplicates:,} or more entries, as it does when read from a "
            "Zarr store that lacks a chunk of its indices. Copy or write the store again. If the duplicates are "
            "intended, call X.sum_duplicates()."
        )


def validate_entries(entries: SparseEntries) -> tuple[SparseEntries, SparseEntries | None]:
    """Return the positive counts among `entries`, and the NaN entries or None. Stored zeros are dropped.

    Raise an InvalidEntryError, with indices relative to the tile, for any other value.
    """
    data = entries.data
    if _are_positive_counts(data):
        return entries, None
    is_missing = np.isnan(data)
    is_invalid = ~(is_missing | (data == 0) | is_positive_count(data))
    if is_invalid.any():
        # A negative value is reported first, since it best identifies how the data were transformed.
        is_negative = data < 0
        position = int(np.argmax(is_negative if is_negative.any() else is_invalid))
        raise InvalidEntryError(float(data[position]), *find_entry_coordinates(entries, position))
    missing = _filter_entries(entries, is_missing) if is_missing.any() else None
    return _filter_entries(entries, data > 0), missing


def find_entry_coordinates(entries: SparseEntries, position: int) -> tuple[int, int]:
    """Return the cell and the gene, relative to the tile, of the entry at `position` in `entries.data`."""
    major_index = int(np.searchsorted(entries.indptr, position, side="right")) - 1
    minor_index = int(entries.indices[position])
    return (major_index, minor_index) if entries.is_csr else (minor_index, major_index)


@inline_jitable
def is_positive_count(value: Floats) -> Bools:
    """Return whether `value`, a scalar or each element of an array, is an integer from 1 to `MAX_COUNT`."""
    return (value > 0) & (value <= MAX_COUNT) & (np.floor(value) == value)


def _filter_entries(entries: SparseEntries, mask: Bools) -> SparseEntries:
    """Return the `entries` at which `mask`, which has an element for each entry, is True."""
    positions = np.flatnonzero(mask)
    indptr = np.searchsorted(positions, entries.indptr)
    return SparseEntries.from_arrays(indptr, entries.indices[positions], entries.data[positions], entries.is_csr)


def _allocate_entry_arrays(major_length: int, capacity: int, dtype: np.dtype) -> tuple[Ints, Ints, Floats]:
    """Return a zero `indptr` (`major_length` + 1,), and uninitialized `indices` and `data` for `capacity` entries."""
    return np.zeros(major_length + 1, np.int64), np.empty(capacity, np.uint32), np.empty(capacity, dtype)


@kernel
def _are_positive_counts(data: Floats) -> bool:
    """Return whether every element of `data` (entries,) is an integer from 1 to `MAX_COUNT`."""
    n_valid: Index = 0  # counting, unlike an early return, lets the loop be vectorized
    for position in range(len(data)):
        n_valid += is_positive_count(data[position])
    return n_valid == len(data)


@kernel
def _scan_indices(entries: SparseEntries) -> tuple[Index, bool]:
    """Return the maximum minor index (−1 if empty), and whether the indices strictly increase in each row or column."""
    indices = entries.indices
    if len(indices) == 0:
        return -1, True
    # One flat loop, which is vectorized, counts all descents. Those between rows or columns are then subtracted.
    n_descents = 0
    max_index = indices[0]
    next_indices = indices[1:]
    for position in range(len(next_indices)):
        n_descents += next_indices[position] <= indices[position]
        max_index = max(max_index, next_indices[position])
    for major_index in range(1, len(entries.indptr) - 1):
        start = entries.indptr[major_index]
        if 0 < start < entries.indptr[major_index + 1]:
            n_descents -= indices[start] <= indices[start - 1]
    return np.int64(max_index), n_descents == 0


@kernel
def _has_duplicates(entries: SparseEntries, last_major_index: Ints) -> bool:
    """Return whether two `entries` share coordinates. The scratch `last_major_index` (minor,) must start as −1."""
    for major_index in range(len(entries.indptr) - 1):
        for minor_index in entries.indices[entries.indptr[major_index] : entries.indptr[major_index + 1]]:
            if last_major_index[minor_index] == major_index:
                return True
            last_major_index[minor_index] = major_index
    return False


@kernel
def _copy_nonzeros(values: Floats, indptr: Ints, indices: Ints, data: Floats) -> None:
    """Compress the rows of the dense `values` into `indptr` (rows + 1,), `indices` and `data` (values.size,)."""
    # Every value is written and the zeros are overwritten, since a branch here would be unpredictable.
    n_entries = np.uint64(0)
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            value = values[row, column]
            indices[n_entries] = column
            data[n_entries] = value
            n_entries += np.uint64(value != 0)
        indptr[row + 1] = n_entries


@kernel
def _copy_selected_entries(
    entries: SparseEntries, major_indices: Ints, minor_map: Ints, indptr: Ints, indices: Ints, data: Floats
) -> None:
    """Write the rows or columns `major_indices` of `entries` to `indptr`, `indices` and `data`.

    `minor_map` (minor,) gives the new value of each minor index, or −1 to drop its entries. `indices` and `data` must
    have the capacity for the dropped entries too. An index that is out of bounds stays so, for the caller to detect.
    """
    n_entries = np.uint64(0)
    for i in range(len(major_indices)):
        for position in range(entries.indptr[major_indices[i]], entries.indptr[major_indices[i] + 1]):
            old_index = entries.indices[position]
            new_index = minor_map[old_index] if old_index < len(minor_map) else len(minor_map)
            indices[n_entries] = max(new_index, 0)
            data[n_entries] = entries.data[position]
            n_entries += np.uint64(new_index >= 0)
        indptr[i + 1] = n_entries
