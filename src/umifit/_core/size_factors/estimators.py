"""Size factor estimators: normalized library sizes, and medians of ratios for genes and for antibody panels."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from umifit._core.counts.accumulators import AccumulatorTuple, CellSums
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile
from umifit._core.summaries.totals import add_by_cell, add_by_gene, compute_group_totals
from umifit._core.utils.arrays import Floats

MIN_PANEL_FEATURES = 3  # the minimum number of antibodies for a median of ratios
_LOG_ROUNDING_STEP = 2.0**-24  # logarithms are rounded to this so that their sums are exact, in any order

# The rows of the sums by gene: Σ log y over the non-zeros, their number, and the number of missing entries.
_N_GENE_SUMS = 3
_LOG_SUM, _N_POSITIVE, _N_MISSING = range(_N_GENE_SUMS)


def normalize_library_sizes(library_sizes: Floats) -> Floats:
    """Divide `library_sizes` by the mean of the positive ones; raise ValueError if all are 0."""
    if not library_sizes.any():
        raise ValueError("Every cell is empty, so there are no size factors. Check that this matrix holds the counts.")
    return library_sizes / library_sizes[library_sizes > 0].mean()


def compute_median_of_ratios(counts: Counts, *, allow_zeros: bool) -> Floats:
    """Return each cell's median over genes of count / geometric mean (Anders and Huber 2010); 0 for an empty cell.

    Only genes with no zeros are used, unless `allow_zeros`. Then, as in DESeq2's "poscounts", zeros enter the geometric
    means as ones and are excluded from the medians, and the factors are scaled to a geometric mean of 1. A cell with no
    count in any usable gene gets NaN.
    """
    n_genes = counts.shape[1]
    summarize = partial(_sum_log_counts, n_genes=n_genes)
    gene_sums, cell_totals = counts.reduce(summarize, table_size=_N_GENE_SUMS * n_genes)
    has_counts = normalize_library_sizes(cell_totals.to_array(counts.shape[0])) > 0
    counts = counts.select(cells=has_counts)
    n_cells = has_counts.sum()
    if gene_sums[_N_MISSING].any() and not has_counts.all():  # the missing entries of empty cells must not count
        gene_sums, _ = counts.reduce(summarize, table_size=_N_GENE_SUMS * n_genes)

    log_sum, n_positive, n_missing = gene_sums
    is_usable = (n_positive > 0) & (allow_zeros | (n_positive + n_missing == n_cells))
    if not is_usable.any():
        raise ValueError('Every gene has a zero count, so the median of ratios is undefined. Use method="poscounts".')
    log_geometric_mean = log_sum[is_usable] / (n_cells - n_missing[is_usable])
    compute_medians = partial(_compute_median_log_ratios, log_geometric_mean=log_geometric_mean)
    log_factors = np.concatenate(list(counts.select(genes=is_usable).map_cell_tiles(compute_medians)))
    factors = np.zeros(len(has_counts))
    factors[has_counts] = np.exp(log_factors - log_factors.mean() if allow_zeros else log_factors)
    return factors


def _sum_log_counts(tiles: Iterable[Tile], *, n_genes: int) -> AccumulatorTuple:
    """Return two accumulators for `tiles`: the sums by gene, and each cell's total count.

    The first is 3 × genes: Σ log y over the non-zeros, the number of non-zeros, and the number of missing entries.
    """
    gene_sums = np.zeros((_N_GENE_SUMS, n_genes))
    cell_totals = CellSums()
    for tile in tiles:
        add_by_cell(tile.counts, tile.counts.data, cell_totals.get_sums(tile.cells))
        add_by_gene(tile.counts, np.log(tile.counts.data, dtype=np.float64), gene_sums[_LOG_SUM, tile.genes])
        add_by_gene(tile.counts, np.ones(len(tile.counts.data)), gene_sums[_N_POSITIVE, tile.genes])
        if tile.missing is not None:
            add_by_gene(tile.missing, np.ones(len(tile.missing.data)), gene_sums[_N_MISSING, tile.genes])
    return AccumulatorTuple((gene_sums, cell_totals))


def _compute_median_log_ratios(tile: Tile, *, log_geometric_mean: Floats) -> Floats:
    """Return for each cell of a CSR `tile` the median of log y − `log_geometric_mean[gene]` over its non-zeros y.

    A cell with no non-zeros gets NaN.
    """
    indptr = tile.counts.indptr
    log_ratios = np.log(tile.counts.data, dtype=np.float64) - log_geometric_mean[tile.counts.indices]
    for start, stop in zip(indptr[:-1].tolist(), indptr[1:].tolist(), strict=True):
        log_ratios[start:stop].sort()
    log_ratios = np.append(log_ratios, np.nan)  # at index −1, for the cells with no non-zeros
    n_entries = np.diff(indptr)
    lower_middle = np.where(n_entries > 0, indptr[:-1] + (n_entries - 1) // 2, -1)
    upper_middle = np.where(n_entries > 0, indptr[:-1] + n_entries // 2, -1)
    return (log_ratios[lower_middle] + log_ratios[upper_middle]) / 2


def estimate_median_exposures(counts: Counts, reference_count: Floats | None = None) -> tuple[Floats, Floats]:
    """Return each cell's median over features of (count + 1) / `reference_count`, and the reference counts.

    By default those are the geometric means of count + 1, scaled so that the medians have mean 1. A cell with no counts
    gets 0. Most antibodies of a panel do not bind a given cell, so the median follows the background, not the markers.
    """
    n_cells = counts.shape[0]
    if reference_count is None:
        log_sums = compute_group_totals(counts, np.zeros(n_cells, dtype=np.int64), _compute_rounded_log1p)[0]
        log_reference_count = log_sums / n_cells
    else:
        log_reference_count = np.log(reference_count)
    compute_medians = partial(_compute_median_ratios, log_reference_count=log_reference_count)
    exposure = np.concatenate(list(counts.map_cell_tiles(compute_medians)))
    # Sorting makes the mean bit-identical for any order of the cells.
    scale = np.sort(exposure).mean() if reference_count is None else 1.0
    return exposure / scale, np.exp(log_reference_count) * scale


def _compute_rounded_log1p(tile: Tile) -> Floats:
    """Return log(1 + y) for each non-zero y of `tile`, rounded to a multiple of _LOG_ROUNDING_STEP."""
    return np.round(np.log1p(tile.counts.data, dtype=np.float64) / _LOG_ROUNDING_STEP) * _LOG_ROUNDING_STEP


def _compute_median_ratios(tile: Tile, *, log_reference_count: Floats) -> Floats:
    """Return for each cell of `tile` exp(median of log(1 + y) − `log_reference_count`), or 0 if it has no counts."""
    log_counts = np.log1p(tile.to_sparse().toarray())
    return np.exp(np.median(log_counts - log_reference_count, axis=1)) * log_counts.any(axis=1)
