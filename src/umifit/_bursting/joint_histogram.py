"""The joint histogram of count and exposure, for likelihoods that do not factor into marginal sums.

It is W[y, k] = Σ_{i: y_i = y} L_k(t_i), where t_i is the log exposure of cell i and L_k the Lagrange basis function of
interpolation node k.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, get_entry_range, locate_entry
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.jit import kernel
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows, load_row, store_row
from umifit._core.summaries.batches import iter_group_batches
from umifit._core.summaries.keyed_sums import BasisCache, KeyedAccumulator
from umifit._core.summaries.observation_weights import (
    ObservationWeights,
    accumulate_missing_weights,
    iter_observation_weights,
)
from umifit._core.utils.arrays import Bools, Floats, Ints

_MAX_DENSE_COUNT = 32  # counts up to this have preallocated rows; larger ones are too sparse, and are hashed
MIN_OCCUPIED_WEIGHT = 0.5  # a row's weights sum to its number of cells, so less than this is rounding error

# The rows of the array that lists the entries with large counts.
_SLOT_ROW = 0
_COUNT_ROW = 1
_CELL_ROW = 2


class JointHistogram(NamedTuple):
    """The histogram of one group of cells, with a row for each gene, subinterval and positive count that occurs.

    The rows of gene g in subinterval p start at `row_offsets[g × n_subintervals + p]`, in order of increasing count.
    """

    observation_weights: ObservationWeights  # the row of y = 0 is these weights minus the other rows
    n_nodes: Ints  # by subinterval
    is_exact: Bools  # by subinterval: whether its nodes are the cells' exposures, so that nothing is interpolated
    row_offsets: Ints  # genes × subintervals + 1
    counts: Ints  # y, by row
    weights: Floats  # W: rows × SIMD_WIDTH

    def select_genes(self, genes: slice) -> JointHistogram:
        """Return the histogram of the contiguous range `genes`, renumbered from 0."""
        n_subintervals = len(self.n_nodes)
        offsets = self.row_offsets[genes.start * n_subintervals : genes.stop * n_subintervals + 1]
        rows = slice(offsets[0], offsets[-1])
        return self._replace(
            observation_weights=self.observation_weights.select_genes(genes),
            row_offsets=offsets - offsets[0],
            counts=self.counts[rows],
            weights=self.weights[rows],
        )


@dataclass
class _HistogramSums:
    """The partial sums of the histogram over some tiles, which `+=` merges."""

    small_count_weights: Floats  # the dense rows of `_HistogramLayout` × SIMD_WIDTH
    large_count_weights: KeyedAccumulator  # by the keys of `_HistogramLayout`
    missing_weights: KeyedAccumulator  # of the NaN entries, by subinterval and gene

    def __iadd__(self, other: _HistogramSums) -> _HistogramSums:
        self.small_count_weights += other.small_count_weights
        self.large_count_weights += other.large_count_weights
        self.missing_weights += other.missing_weights
        return self


class _HistogramLayout(NamedTuple):
    """The addressing of `_HistogramSums`. There is a slot for each group, gene and subinterval, in that order."""

    first_slot: Ints  # by subinterval: the slot of gene 0
    gene_stride: Ints  # by subinterval: the distance between the slots of consecutive genes
    row_offsets: Ints  # slots + 1: a slot's dense rows, for the counts 1, 2, …, run from its offset to the next
    key_stride: int  # the key of a hashed count is slot × key_stride + count


def iter_joint_histograms(counts: Counts, grid: InterpolationGrid, max_counts: Floats) -> Iterator[JointHistogram]:
    """Read `counts` and yield the histogram of each group of `grid`, in order.

    `max_counts` (groups × genes) is each gene's largest count, or 0 for a gene that is to get no rows.
    """
    n_genes = counts.shape[1]
    for groups, batch_counts, batch_grid in iter_group_batches(counts, grid, max_counts.sum(axis=1)):
        layout = _build_histogram_layout(batch_grid, max_counts[groups])
        accumulate = partial(_accumulate_histogram, grid=batch_grid, layout=layout)
        sums = batch_counts.reduce(accumulate, table_size=layout.row_offsets[-1] * SIMD_WIDTH)
        keys, weights = _merge_small_and_large_counts(sums, layout)
        weights_by_group = iter_observation_weights(sums.missing_weights, batch_grid, n_genes)
        for group, observation_weights in enumerate(weights_by_group):
            subintervals = batch_grid.get_subinterval_slice(group, group + 1)
            slots = np.arange(subintervals.start * n_genes, subintervals.stop * n_genes + 1)
            offsets = keys.searchsorted(slots * layout.key_stride)
            rows = slice(offsets[0], offsets[-1])
            yield JointHistogram(
                observation_weights=observation_weights,
                n_nodes=batch_grid.n_nodes[subintervals],
                is_exact=batch_grid.is_exact[subintervals],
                row_offsets=offsets - offsets[0],
                counts=keys[rows] % layout.key_stride,
                weights=weights[rows].reshape(-1, SIMD_WIDTH),
            )


def _build_histogram_layout(grid: InterpolationGrid, max_counts: Floats) -> _HistogramLayout:
    """Assign slots and dense rows to the subintervals of `grid`, for counts up to `max_counts` (groups × genes)."""
    n_subintervals = np.bincount(grid.group)
    n_genes = max_counts.shape[1]
    first_subinterval = np.cumsum(n_subintervals) - n_subintervals
    rows_per_gene = np.minimum(max_counts, _MAX_DENSE_COUNT).astype(np.int64)
    rows_per_slot = rows_per_gene.ravel().repeat(n_subintervals.repeat(n_genes))
    return _HistogramLayout(
        first_slot=first_subinterval[grid.group] * (n_genes - 1) + np.arange(len(grid)),
        gene_stride=n_subintervals[grid.group],
        row_offsets=np.r_[0, np.cumsum(rows_per_slot)],
        key_stride=int(max_counts.max()) + 1,
    )


def _merge_small_and_large_counts(sums: _HistogramSums, layout: _HistogramLayout) -> tuple[Ints, Floats]:
    """Add the occupied dense rows of `sums` to its keyed rows in place, and return the sorted keys and weights."""
    occupied_rows = np.flatnonzero(sums.small_count_weights.sum(axis=1) > MIN_OCCUPIED_WEIGHT)
    slots = layout.row_offsets.searchsorted(occupied_rows, side="right") - 1
    small_counts = occupied_rows - layout.row_offsets[slots] + 1
    keys = slots * layout.key_stride + small_counts
    sums.large_count_weights.add_weights(keys, sums.small_count_weights[occupied_rows])
    return sums.large_count_weights.to_sorted_arrays()


def _accumulate_histogram(
    tiles: Iterable[Tile], *, grid: InterpolationGrid, layout: _HistogramLayout
) -> _HistogramSums:
    """Return the sums of the interpolation weights of the positive and the missing entries of `tiles`."""
    sums = _HistogramSums(allocate_zero_rows(layout.row_offsets[-1]), KeyedAccumulator(), KeyedAccumulator())
    get_basis = BasisCache(grid)
    n_genes = (len(layout.row_offsets) - 1) // len(grid)
    for tile in tiles:
        subinterval = grid.cell_subinterval[tile.cells]
        gene_stride = layout.gene_stride[subinterval]
        large_entries = np.empty((3, len(tile.counts.data)), dtype=np.int64)
        n_large = _scatter_count_weights(
            tile.counts,
            tile.order_major_indices(subinterval),
            layout.first_slot[subinterval] + gene_stride * tile.genes.start,
            gene_stride,
            layout.row_offsets,
            get_basis(tile),
            sums.small_count_weights,
            large_entries,
        )
        slots, large_counts, cells = large_entries[:, :n_large]
        sums.large_count_weights.add_basis_rows(slots * layout.key_stride + large_counts, cells.copy(), get_basis(tile))
        accumulate_missing_weights(tile, grid, get_basis, n_genes, sums.missing_weights)
    return sums


@kernel
def _scatter_count_weights(
    entries: SparseEntries,
    major_indices: Ints,
    first_slot: Ints,
    gene_stride: Ints,
    row_offsets: Ints,
    basis: Floats,
    small_count_weights: Floats,
    large_entries: Ints,
) -> int:
    """Add W[y, k] += L_k(t) for a tile's small counts y, list its large counts, and return the number of those.

    `major_indices` is the order in which to visit the rows or columns of `entries`. `first_slot` and `gene_stride` are
    by cell of the tile, `row_offsets` is by slot, and `basis` (cells × SIMD_WIDTH) holds L_k(t). Write to
    `small_count_weights` (dense rows × SIMD_WIDTH) and `large_entries` ((slot, count, cell) × entries). Skip the slots
    that have no dense rows.
    """
    n_large = 0
    for major_index in major_indices:
        for position in get_entry_range(entries, major_index):
            cell, gene = locate_entry(entries, major_index, position)
            slot = np.uint64(first_slot[cell]) + np.uint64(gene_stride[cell]) * gene
            y = int(entries.data[position])
            start = row_offsets[slot]
            stop = row_offsets[slot + np.uint64(1)]
            if start + y <= stop:
                row = start + y - 1
                store_row(small_count_weights, row, load_row(small_count_weights, row) + load_row(basis, cell))
            elif start < stop:
                large_entries[_SLOT_ROW, n_large] = slot
                large_entries[_COUNT_ROW, n_large] = y
                large_entries[_CELL_ROW, n_large] = cell
                n_large += 1
    return n_large
