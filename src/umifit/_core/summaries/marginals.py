"""The two marginals of each gene's count × exposure table, which suffice for Poisson and negative binomial fits.

In the formulas, y_i is the count and t_i the log exposure of cell i, and L_k is the Lagrange basis of the interpolation
grid. A count is *large* if it exceeds `SIMD_WIDTH`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, get_entry_range, locate_entry
from umifit._core.counts.validation import MAX_COUNT
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.jit import kernel
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows, load_row, simd_sum, store_row
from umifit._core.utils.arrays import Floats, Ints

from .batches import iter_group_batches
from .cells import Cells
from .keyed_sums import BasisCache, KeyedAccumulator
from .observation_weights import ObservationWeights, accumulate_missing_weights, iter_observation_weights

_COUNT_KEY_STRIDE = int(MAX_COUNT) + 1


class MarginalStatistics(NamedTuple):
    """The sufficient statistics of all genes in one group of cells."""

    observation_weights: ObservationWeights
    weighted_counts: Floats  # (subintervals × genes, SIMD_WIDTH): Σ_i y_i L_k(t_i), in row subinterval × n_genes + gene
    weighted_detections: Floats  # the same with 1 for each y_i > 0; it has no rows unless requested
    n_exceeding: Floats  # (genes, SIMD_WIDTH): in column j, the number of cells with y > j
    large_indptr: Ints  # (genes + 1,): gene g has the rows large_indptr[g] to large_indptr[g + 1] of the next two
    large_counts: Floats  # (rows, SIMD_WIDTH): the distinct large counts in ascending order, padded with SIMD_WIDTH
    large_frequencies: Floats  # (rows, SIMD_WIDTH): the number of cells with each of those counts, and 0 for padding
    total_count: Floats  # (genes,): Σ y
    max_count: Floats  # (genes,): max y
    loglik_constant: Floats  # (genes,): Σ y t − log y!, the part of the log-likelihood that has no parameter


@dataclass
class _MarginalAccumulator:
    """The additive sums over some tiles, for all groups of one grid."""

    weighted_counts: Floats  # as in `MarginalStatistics`, for the subintervals of all groups
    weighted_detections: Floats
    histogram: Ints  # (SIMD_WIDTH, groups × genes): cells by row min(y, SIMD_WIDTH) − 1, column group × n_genes + gene
    large_frequencies: KeyedAccumulator  # by the key: histogram column × _COUNT_KEY_STRIDE + y
    missing_weights: KeyedAccumulator  # by the key: subinterval × n_genes + gene

    def __iadd__(self, other: _MarginalAccumulator) -> _MarginalAccumulator:
        self.weighted_counts += other.weighted_counts
        self.weighted_detections += other.weighted_detections
        self.histogram += other.histogram
        self.large_frequencies += other.large_frequencies
        self.missing_weights += other.missing_weights
        return self


def iter_group_marginals(
    counts: Counts, cells: Cells, *, detection_grid: InterpolationGrid | None = None
) -> Iterator[MarginalStatistics]:
    """Yield the statistics of each group of `cells`, from one pass unless their tables exceed `MAX_TABLE_ROWS`.

    A zero-inflated model passes a `detection_grid`, which replaces `cells.grid` and requests `weighted_detections`.
    """
    n_genes = counts.shape[1]
    include_detections = detection_grid is not None
    batches = iter_group_batches(counts, detection_grid or cells.grid, np.full(cells.n_groups, n_genes))
    for _, batch_counts, grid in batches:
        summarize = partial(
            _summarize_marginal_tiles, grid=grid, n_genes=n_genes, include_detections=include_detections
        )
        sums = batch_counts.reduce(summarize, table_size=len(grid) * n_genes * SIMD_WIDTH)
        large_keys, large_frequencies = sums.large_frequencies.to_sorted_arrays()
        large_columns, large_counts = np.divmod(large_keys, _COUNT_KEY_STRIDE)
        for group, observation_weights in enumerate(iter_observation_weights(sums.missing_weights, grid, n_genes)):
            subintervals = grid.get_subinterval_slice(group, group + 1)
            rows = slice(subintervals.start * n_genes, subintervals.stop * n_genes)
            columns = slice(group * n_genes, (group + 1) * n_genes)
            large_slice = slice(*large_columns.searchsorted([columns.start, columns.stop]))
            yield _finalize_marginals(
                observation_weights,
                sums.weighted_counts[rows],
                sums.weighted_detections[rows],
                np.ascontiguousarray(sums.histogram[:, columns]),
                large_columns[large_slice] - columns.start,
                large_counts[large_slice].astype(np.float64),
                large_frequencies[large_slice],
            )


def _summarize_marginal_tiles(
    tiles: Iterable[Tile], *, grid: InterpolationGrid, n_genes: int, include_detections: bool
) -> _MarginalAccumulator:
    """Return the sums over `tiles` for all groups of `grid`, with `weighted_detections` if `include_detections`."""
    n_groups = grid.group[-1] + 1
    n_rows = len(grid) * n_genes
    sums = _MarginalAccumulator(
        weighted_counts=allocate_zero_rows(n_rows),
        weighted_detections=allocate_zero_rows(n_rows if include_detections else 0),
        histogram=np.zeros((SIMD_WIDTH, n_groups * n_genes), dtype=np.uint32),
        large_frequencies=KeyedAccumulator(),
        missing_weights=KeyedAccumulator(),
    )
    get_basis = BasisCache(grid)
    for tile in tiles:
        entries = tile.counts
        subinterval = grid.cell_subinterval[tile.cells]
        major_order = tile.order_major_indices(subinterval)
        first_row = subinterval * n_genes + tile.genes.start
        _accumulate_weighted_counts(entries, major_order, get_basis(tile), first_row, sums.weighted_counts)
        if include_detections:
            ones = SparseEntries.from_arrays(entries.indptr, entries.indices, np.sign(entries.data), entries.is_csr)
            _accumulate_weighted_counts(ones, major_order, get_basis(tile), first_row, sums.weighted_detections)

        first_column = grid.group[subinterval] * n_genes + tile.genes.start
        large_keys = np.empty(len(entries.data), dtype=np.int64)
        n_large = _accumulate_count_histogram(entries, major_order, first_column, sums.histogram, large_keys)
        sums.large_frequencies.count_keys(large_keys[:n_large])
        accumulate_missing_weights(tile, grid, get_basis, n_genes, sums.missing_weights)
    return sums


def _finalize_marginals(
    observation_weights: ObservationWeights,
    weighted_counts: Floats,
    weighted_detections: Floats,
    histogram: Ints,
    large_genes: Ints,
    large_counts: Floats,
    large_frequencies: Floats,
) -> MarginalStatistics:
    """Return one group's statistics from its part of the sums in a `_MarginalAccumulator`.

    `histogram` has the shape (SIMD_WIDTH, genes). The last three arrays list each distinct pair of a gene and a large
    count with its number of cells, sorted by gene and then by count.
    """
    n_genes = histogram.shape[1]
    n_large = np.bincount(large_genes, minlength=n_genes)
    rows_per_gene = -(-n_large // SIMD_WIDTH)
    large_indptr = np.r_[0, np.cumsum(rows_per_gene)]
    padding_before_gene = SIMD_WIDTH * large_indptr[:-1] - (np.cumsum(n_large) - n_large)
    padded_positions = np.arange(len(large_genes)) + padding_before_gene[large_genes]
    padded_counts = allocate_zero_rows(large_indptr[-1]) + SIMD_WIDTH
    padded_counts.flat[padded_positions] = large_counts
    padded_frequencies = allocate_zero_rows(large_indptr[-1])
    padded_frequencies.flat[padded_positions] = large_frequencies

    n_exceeding = allocate_zero_rows(n_genes)
    total_count, max_count, loglik_constant = np.zeros((3, n_genes))
    nodes = np.log(observation_weights.exposure)
    log_integers = np.log(np.arange(1.0, SIMD_WIDTH + 1))[None]
    _finalize_capped_counts(
        histogram, weighted_counts, nodes, log_integers, n_exceeding, total_count, max_count, loglik_constant
    )
    total_count += np.bincount(large_genes, large_frequencies * (large_counts - SIMD_WIDTH), n_genes)
    excess_log_factorials = gammaln(large_counts + 1) - gammaln(SIMD_WIDTH + 1)
    loglik_constant -= np.bincount(large_genes, large_frequencies * excess_log_factorials, n_genes)
    max_count[large_genes] = large_counts  # a gene's counts ascend, and the last assignment wins
    return MarginalStatistics(
        observation_weights,
        weighted_counts,
        weighted_detections,
        n_exceeding,
        large_indptr,
        padded_counts,
        padded_frequencies,
        total_count,
        max_count,
        loglik_constant,
    )


@kernel
def _accumulate_weighted_counts(
    entries: SparseEntries, major_order: Ints, basis: Floats, first_row: Ints, weighted_counts: Floats
) -> None:
    """Add y · `basis[cell]` to `weighted_counts[first_row[cell] + gene]` for each count y in the `entries` of a tile.

    `basis` has the shape (cells, SIMD_WIDTH), and `first_row` (cells,). Rows or columns are visited in `major_order`.
    """
    for major_index in major_order:
        if entries.is_csr:
            # This is the hottest loop of a fit, so the cell's basis is loaded into registers once.
            cell_basis = load_row(basis, major_index)
            cell_first_row = first_row[major_index]
            for position in get_entry_range(entries, major_index):
                row = cell_first_row + entries.indices[position]
                store_row(weighted_counts, row, load_row(weighted_counts, row) + entries.data[position] * cell_basis)
        else:
            for position in get_entry_range(entries, major_index):
                cell = entries.indices[position]
                row = first_row[cell] + major_index
                updated = load_row(weighted_counts, row) + entries.data[position] * load_row(basis, cell)
                store_row(weighted_counts, row, updated)


@kernel
def _accumulate_count_histogram(
    entries: SparseEntries, major_order: Ints, first_column: Ints, histogram: Ints, large_keys: Ints
) -> int:
    """Increment `histogram[min(y, SIMD_WIDTH) − 1, first_column[cell] + gene]` for each count y in a tile's `entries`.

    For each y above `SIMD_WIDTH`, write column × `_COUNT_KEY_STRIDE` + y to `large_keys` (entries,), and return the
    number of these keys. Rows or columns of the tile are visited in `major_order`.
    """
    n_large = 0
    for major_index in major_order:
        for position in get_entry_range(entries, major_index):
            cell, gene = locate_entry(entries, major_index, position)
            y = int(entries.data[position])
            column = np.uint64(first_column[cell]) + gene
            histogram[np.uint64(min(y, SIMD_WIDTH) - 1), column] += 1
            if y > SIMD_WIDTH:
                large_keys[n_large] = np.int64(column) * _COUNT_KEY_STRIDE + y
                n_large += 1
    return n_large


@kernel
def _finalize_capped_counts(
    histogram: Ints,
    weighted_counts: Floats,
    nodes: Floats,
    log_integers: Floats,
    n_exceeding: Floats,
    total_count: Floats,
    max_count: Floats,
    loglik_constant: Floats,
) -> None:
    """Write the last four arguments, fields of `MarginalStatistics`, as if all counts were capped at `SIMD_WIDTH`.

    The term Σ y t is not capped: it comes from `weighted_counts` and the log exposures `nodes` (subintervals,
    SIMD_WIDTH). Σ log y! = Σ_j N_j log(j + 1), where N_j counts the cells with y > j in `histogram`
    (SIMD_WIDTH, genes), and `log_integers` (1, SIMD_WIDTH) holds log(j + 1). `max_count` must be zero on entry.
    """
    n_genes = histogram.shape[1]
    for gene in range(n_genes):
        n_above = 0.0
        for j in range(SIMD_WIDTH - 1, -1, -1):
            n_above += histogram[j, gene]
            n_exceeding[gene, j] = n_above
            max_count[gene] += n_above > 0
        total_count[gene] = simd_sum(load_row(n_exceeding, gene))
        terms = 0.0 - load_row(n_exceeding, gene) * load_row(log_integers, 0)
        for subinterval in range(len(nodes)):
            terms = terms + load_row(weighted_counts, subinterval * n_genes + gene) * load_row(nodes, subinterval)
        loglik_constant[gene] = simd_sum(terms)
