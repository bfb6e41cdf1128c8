"""Sums of counts by cell, by gene, and by group and gene. Missing entries are skipped."""

from collections.abc import Callable, Iterable

import numpy as np

from umifit._core.counts.accumulators import CellSums
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, get_entry_range, locate_entry
from umifit._core.numerics.jit import kernel
from umifit._core.utils.arrays import Floats, Ints


def compute_cell_totals(counts: Counts) -> Floats:
    """Return each cell's sum of observed counts, which is its library size."""

    def summarize_tiles(tiles: Iterable[Tile]) -> CellSums:
        """Return the cells' sums over `tiles`."""
        sums = CellSums()
        for tile in tiles:
            add_by_cell(tile.counts, tile.counts.data, sums.get_sums(tile.cells))
        return sums

    return counts.reduce(summarize_tiles, table_size=0).to_array(counts.shape[0])


def compute_gene_totals(counts: Counts) -> Floats:
    """Return each gene's sum of observed counts."""
    return compute_group_totals(counts, np.zeros(counts.shape[0], dtype=np.int8))[0]


def compute_group_totals(counts: Counts, groups: Ints, *value_functions: Callable[[Tile], Floats]) -> Floats:
    """Return the sums (groups, genes) of the non-NaN `counts`, where `groups` gives each cell's group index.

    Each of `value_functions` returns a value for every non-zero count of a tile, which is summed instead of the count.
    The sums of several functions are stacked into the shape (functions × groups, genes).
    """
    functions = value_functions or (get_nonzero_counts,)
    n_rows = len(functions) * (int(groups.max()) + 1)
    n_genes = counts.shape[1]

    def summarize_tiles(tiles: Iterable[Tile]) -> Floats:
        """Return the stacked sums over `tiles`."""
        sums = np.zeros((n_rows, n_genes))
        for tile in tiles:
            for compute_values, function_sums in zip(functions, np.split(sums, len(functions)), strict=True):
                add_by_group(tile, compute_values(tile), groups, function_sums)
        return sums

    return counts.reduce(summarize_tiles, table_size=n_rows * n_genes)


def get_nonzero_counts(tile: Tile) -> Floats:
    """Return the non-zero counts of `tile` in storage order: the default values of :func:`compute_group_totals`."""
    return tile.counts.data


def compute_gene_power_sums(counts: Counts) -> Floats:
    """Return each gene's Σ y and Σ y² over its observed counts y, as the rows of an array of shape (2, genes)."""
    single_group = np.zeros(counts.shape[0], dtype=np.int8)
    return compute_group_totals(
        counts, single_group, get_nonzero_counts, lambda tile: np.square(tile.counts.data, dtype=np.float64)
    )


def add_by_cell(entries: SparseEntries, values: Floats, sums: Floats) -> None:
    """Add `values`, one for each of the `entries` of a tile, to the `sums` (cells,) of their cells."""
    add_values = _add_by_major_index if entries.is_csr else _add_by_minor_index
    add_values(entries, values, sums)


def add_by_gene(entries: SparseEntries, values: Floats, sums: Floats) -> None:
    """Add `values`, one for each of the `entries` of a tile, to the `sums` (genes,) of their genes."""
    add_values = _add_by_minor_index if entries.is_csr else _add_by_major_index
    add_values(entries, values, sums)


def add_by_group(tile: Tile, values: Floats, groups: Ints, sums: Floats) -> None:
    """Add `values`, one for each non-zero count of `tile`, to the C-contiguous `sums` (groups, all genes).

    `groups` gives the group index of every cell of the matrix, and not only of the tile.
    """
    n_groups, n_genes = sums.shape
    if n_groups == 1:
        add_by_gene(tile.counts, values, sums[0, tile.genes])
    else:
        cell_offsets = groups[tile.cells].astype(np.int64, copy=False) * n_genes + tile.genes.start
        _add_by_cell_offset(tile.counts, values, cell_offsets, sums.ravel())


@kernel
def _add_by_major_index(entries: SparseEntries, values: Floats, sums: Floats) -> None:
    """Add `values` (entries,) to `sums` (major,), by the row of each entry if CSR, or by its column if CSC."""
    for major_index in range(len(sums)):
        segment = values[entries.indptr[major_index] : entries.indptr[major_index + 1]]
        # Two independent chains of additions overlap in the CPU's pipeline.
        even_sum = 0.0
        odd_sum = 0.0
        for pair in range(len(segment) // 2):
            even_sum += np.float64(segment[2 * pair])
            odd_sum += np.float64(segment[2 * pair + 1])
        unpaired = np.float64(segment[-1]) if len(segment) % 2 else 0.0
        sums[major_index] += even_sum + odd_sum + unpaired


@kernel
def _add_by_minor_index(entries: SparseEntries, values: Floats, sums: Floats) -> None:
    """Add `values` (entries,) to `sums` (minor,), by the column of each entry if CSR, or by its row if CSC."""
    for position in range(len(values)):
        sums[entries.indices[position]] += values[position]


@kernel
def _add_by_cell_offset(entries: SparseEntries, values: Floats, cell_offsets: Ints, sums: Floats) -> None:
    """Add each entry's element of `values` (entries,) to `sums[cell_offsets[cell] + gene]`, where `sums` is flat."""
    for major_index in range(len(entries.indptr) - 1):
        for position in get_entry_range(entries, major_index):
            cell, gene = locate_entry(entries, major_index, position)
            sums[np.uint64(cell_offsets[cell]) + gene] += values[position]
