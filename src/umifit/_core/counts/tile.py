"""Tiles: the validated, compressed rectangles of a matrix in which kernels receive all counts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from umifit._core.numerics.jit import inline_jitable
from umifit._core.utils.arrays import Floats, Index, Ints

from .array_types import CompressedArray


class SparseEntries(NamedTuple):
    """The CSR or CSC arrays of a rectangle of cells × genes, with indices relative to its first cell and gene."""

    indptr: Ints  # (major + 1,) int64
    indices: Ints  # (entries,) uint32, which spares kernels the check for negative indices
    data: Floats  # (entries,) float32 or float64
    is_csr: bool  # whether the major axis is cells, and not genes

    @classmethod
    def from_arrays(cls, indptr: Ints, indices: Ints, data: np.ndarray, is_csr: bool) -> SparseEntries:
        """Return read-only entries in the types that kernels are compiled for, copying only arrays of other types."""
        if indices.dtype != np.uint32:
            indices = np.ascontiguousarray(indices, dtype=np.int32).view(np.uint32)
        # New views, so that the caller's arrays stay writable.
        arrays = np.ascontiguousarray(indptr, dtype=np.int64).view(), indices.view(), as_floats(data).view()
        for array in arrays:
            array.flags.writeable = False
        return cls(*arrays, is_csr)

    def to_sparse(self, shape: tuple[int, int]) -> CompressedArray:
        """Copy the entries into a float64 CSR or CSC array whose `shape` is cells × genes."""
        arrays = self.data.astype(np.float64), self.indices.astype(np.int64), self.indptr.copy()
        return sparse.csr_array(arrays, shape=shape) if self.is_csr else sparse.csc_array(arrays, shape=shape)


def as_floats(values: np.ndarray) -> Floats:
    """Return `values` as a C-contiguous array of float32 if that represents their type exactly, or else of float64."""
    return np.ascontiguousarray(values, dtype=np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


def downcast(values: np.ndarray) -> np.ndarray:
    """Cast non-negative integer `values` to the smallest unsigned type, unless one is NaN or at least 2³²."""
    max_value = values.max(initial=0)
    return values.astype(np.min_scalar_type(int(max_value))) if max_value < 2**32 else values


@inline_jitable
def get_entry_range(entries: SparseEntries, major_index: int) -> range:
    """Return the range of positions in `entries.data` of the cell (CSR) or gene (CSC) `major_index`."""
    return range(np.uint64(entries.indptr[major_index]), np.uint64(entries.indptr[major_index + 1]))


@inline_jitable
def locate_entry(entries: SparseEntries, major_index: int, position: Index) -> tuple[Index, Index]:
    """Return the cell and the gene, as uint64, of the entry at `position` in the row or column `major_index`."""
    major = np.uint64(major_index)
    minor = np.uint64(entries.indices[position])
    return (major, minor) if entries.is_csr else (minor, major)


def compute_coordinates(entries: SparseEntries) -> tuple[Ints, Ints]:
    """Return the cell indices and the gene indices of all `entries`, relative to their tile."""
    major_indices = np.repeat(np.arange(len(entries.indptr) - 1), np.diff(entries.indptr))
    minor_indices = entries.indices.astype(int)
    return (major_indices, minor_indices) if entries.is_csr else (minor_indices, major_indices)


@dataclass(frozen=True)
class Tile:
    """A validated rectangle of a count matrix."""

    cells: slice  # among the selected cells
    genes: slice  # among the selected genes
    counts: SparseEntries  # positive integers, without duplicate coordinates
    missing: SparseEntries | None  # the NaN entries, if there are any

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cells and genes."""
        return self.cells.stop - self.cells.start, self.genes.stop - self.genes.start

    def order_major_indices(self, cell_keys: Ints) -> Ints:
        """Return the order to visit the major axis in: cells sorted by `cell_keys` for CSR, genes in order for CSC.

        Visiting cells with equal keys together keeps the tables that they update in the CPU cache.
        """
        return np.argsort(cell_keys, kind="stable") if self.counts.is_csr else np.arange(self.shape[1])

    def to_sparse(self) -> CompressedArray:
        """Copy the tile into a float64 CSR or CSC array, with the missing entries stored as NaN."""
        matrix = self.counts.to_sparse(self.shape)
        return matrix if self.missing is None else matrix + self.missing.to_sparse(self.shape)

    def to_entries(self) -> SparseEntries:
        """Return the counts and the missing entries, as NaN, in one set of entries."""
        if self.missing is None:
            return self.counts
        matrix = self.to_sparse()
        return SparseEntries.from_arrays(matrix.indptr, matrix.indices, matrix.data, self.counts.is_csr)


def assemble_tiles(tiles: Iterable[Tile], cells: slice, genes: slice, *, is_csr: bool = True) -> CompressedArray:
    """Join the `tiles` that cover `cells` × `genes` into one CSR array, or CSC unless `is_csr`, with NaN if missing."""
    matrices = []
    cell_slices = []
    gene_slices = []
    for tile in tiles:
        matrices.append(tile.to_sparse())
        cell_slices.append(tile.cells)
        gene_slices.append(tile.genes)

    joined: CompressedArray | sparse.coo_array
    if len(matrices) == 1:
        joined = matrices[0]
    elif all(tile_genes == genes for tile_genes in gene_slices):
        joined = sparse.vstack(matrices, format="csr")
    elif all(tile_cells == cells for tile_cells in cell_slices):
        joined = sparse.hstack(matrices, format="csc")
    else:
        triplets = [
            (coo.data, coo.row + (tile_cells.start - cells.start), coo.col + (tile_genes.start - genes.start))
            for coo, tile_cells, tile_genes in zip(
                (matrix.tocoo() for matrix in matrices), cell_slices, gene_slices, strict=True
            )
        ]
        data, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
        joined = sparse.coo_array((data, (rows, columns)), shape=(cells.stop - cells.start, genes.stop - genes.start))
    return joined.tocsr() if is_csr else joined.tocsc()


def rechunk_tiles(tiles: Iterable[Tile], cells_per_tile: int) -> Iterator[Tile]:
    """Split and join `tiles` into tiles of `cells_per_tile` cells, of which the last may have fewer.

    `tiles` must be consecutive CSR tiles that span all genes and have no missing entries.
    """
    pending: list[Tile] = []
    for tile in tiles:
        start = tile.cells.start
        while start < tile.cells.stop:
            output_start = pending[0].cells.start if pending else start
            output_stop = output_start + cells_per_tile
            stop = min(output_stop, tile.cells.stop)
            pending.append(_slice_tile_cells(tile, slice(start, stop)))
            if stop == output_stop:
                yield _concatenate_tiles(pending)
                pending = []
            start = stop
    if pending:
        yield _concatenate_tiles(pending)


def _slice_tile_cells(tile: Tile, cells: slice) -> Tile:
    """Return a view of the `cells`, indexed as `tile.cells` is, of a CSR `tile` without missing entries."""
    indptr, indices, data, _ = tile.counts
    indptr = indptr[cells.start - tile.cells.start : cells.stop - tile.cells.start + 1]
    positions = slice(indptr[0], indptr[-1])
    entries = SparseEntries.from_arrays(indptr - indptr[0], indices[positions], data[positions], is_csr=True)
    return Tile(cells, tile.genes, entries, missing=None)


def _concatenate_tiles(tiles: list[Tile]) -> Tile:
    """Stack CSR `tiles` of consecutive cells, with the same genes and no missing entries, into one tile."""
    indptrs, indices, data, _ = zip(*(tile.counts for tile in tiles), strict=True)
    indptr = np.concatenate([[0], *map(np.diff, indptrs)]).cumsum()
    entries = SparseEntries.from_arrays(indptr, np.concatenate(indices), np.concatenate(data), is_csr=True)
    return Tile(slice(tiles[0].cells.start, tiles[-1].cells.stop), tiles[0].genes, entries, missing=None)
