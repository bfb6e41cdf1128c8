"""Sums of functions of the residuals, by gene and by cell, computed from the non-zeros alone.

The residual of a zero depends only on its gene and its exposure. Each sum is therefore evaluated on the interpolation
nodes as if every count were zero, and one pass adds the sparse corrections: each non-zero's terms minus a zero's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from umifit._core.counts.accumulators import CellSums
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, compute_coordinates, locate_entry
from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_zero_rows,
    fill_lanes,
    load_row,
    select_if_less,
    simd_sqrt,
    simd_sum,
    store_row,
)
from umifit._core.numerics.special import compute_count_variance
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.keyed_sums import BasisCache, KeyedAccumulator
from umifit._core.summaries.observation_weights import (
    ObservationWeights,
    accumulate_missing_weights,
    iter_observation_weights,
)
from umifit._core.utils.arrays import Floats, Ints


class DiagnosticTerms(NamedTuple):
    """The terms that one count adds to each sum, or their sums by gene. The first N_TESTS are the test statistics."""

    dispersion_score: SimdVector  # the score for a larger dispersion, before centering
    n_zeros: SimdVector  # 1 for a zero, else 0
    tail_score: SimdVector  # a smooth step from 0 to 1, which is ½ near the 97% quantile
    library_size_score: SimdVector  # the score for a slope in log exposure
    residual: SimdVector  # the unclipped Pearson residual
    squared_residual: SimdVector
    total_count: SimdVector  # the count itself


class ExtremeCounts(NamedTuple):
    """For each gene, the count with the highest tail score. That score is 0 if no count exceeds its mean."""

    tail_score: Floats
    observed_count: Floats
    mean: Floats  # the fitted mean in that cell
    group_gene_index: Floats  # group × n_genes + gene


# The indices of the fields of DiagnosticTerms, and of ExtremeCounts.
DISPERSION_SCORE, ZERO_COUNT, TAIL_SCORE, LIBRARY_SIZE_SCORE, _RESIDUAL, _SQUARED_RESIDUAL, TOTAL_COUNT = range(7)
N_TESTS = 4
N_TERMS = len(DiagnosticTerms._fields)
_EXTREME_SCORE, _EXTREME_COUNT, _EXTREME_MEAN, EXTREME_INDEX = range(4)
N_EXTREME_COLUMNS = len(ExtremeCounts._fields)

# The columns of the sums by cell.
N_CELL_COLUMNS = 3
_CELL_RESIDUAL, _CELL_SQUARED_RESIDUAL, _CELL_N_GENES = range(N_CELL_COLUMNS)

# The columns of a variance table: the mean at exposure 1, and φ and κ of the variance κμ + φμ².
# A parameter table has a fourth: the value that is subtracted from log exposure in the library size score.
MEAN, OVERDISPERSION, SHOT_NOISE, _LOG_EXPOSURE_CENTER = range(4)

# The rows of the scratch array that gathers the arguments of `compute_diagnostic_terms`.
_N_ARGUMENTS = 5
_Y_ROW, _MEAN_ROW, _OVERDISPERSION_ROW, _SHOT_NOISE_ROW, _T_ROW = range(_N_ARGUMENTS)

# The 97% quantile of a count exceeds its mean by about these multiples of its standard deviation and its Fano factor.
_TAIL_SD_MULTIPLE = 1.6
_TAIL_FANO_MULTIPLE = 0.5


@inline_jitable
def compute_diagnostic_terms(
    y: SimdVector, mean: SimdVector, overdispersion: SimdVector, shot_noise: SimdVector, t: SimdVector
) -> DiagnosticTerms:
    """Compute, elementwise, the terms of a count `y` with `mean` μ > 0 at the centered log exposure `t`.

    The variance is v = κμ + φμ², with κ = `shot_noise` and φ = `overdispersion`. With u = (y − μ)μ / v, the score for
    log μ, the dispersion score is u² and the library size score is t·u. The tail score is d⁶ / (d⁶ + h⁶), where
    d = max(y − μ, 0) and μ + h approximates the 97% quantile.
    """
    variance = compute_count_variance(mean, overdispersion, shot_noise)
    precision = 1.0 / variance
    sd = simd_sqrt(variance)
    deviation = y - mean
    mean_score = deviation * mean * precision

    fano_factor = shot_noise + overdispersion * mean
    excess = select_if_less(deviation, 0.0, 0.0, deviation)
    threshold = _TAIL_SD_MULTIPLE * sd + _TAIL_FANO_MULTIPLE * fano_factor
    excess_cubed = excess * excess * excess
    threshold_cubed = threshold * threshold * threshold
    tail_score = excess_cubed * excess_cubed / (excess_cubed * excess_cubed + threshold_cubed * threshold_cubed)

    is_zero = select_if_less(y, 0.5, 1.0, 0.0)
    residual = deviation * sd * precision
    squared_residual = deviation * deviation * precision
    return DiagnosticTerms(mean_score * mean_score, is_zero, tail_score, t * mean_score, residual, squared_residual, y)


@dataclass(frozen=True)
class ResidualSums:
    """Sums over the non-NaN entries whose fitted mean is positive; `gene_sums.total_count` includes the others."""

    gene_sums: DiagnosticTerms  # of arrays by gene
    extreme_counts: ExtremeCounts
    cell_residual_sum: Floats  # by cell: the sum of the Pearson residuals
    cell_sum_of_squares: Floats  # by cell: the sum of their squares
    cell_n_genes: Floats  # by cell: their number
    observation_weights: list[ObservationWeights]  # by group; empty for a regression
    mean_log_exposure: Floats  # by group; a single 0 for a regression


@dataclass
class _SparseCorrections:
    """The accumulator of one pass: how the non-zeros and the missing entries change the sums of an all-zero matrix."""

    gene_sums: Floats  # genes × N_TERMS
    cell_sums: CellSums  # N_CELL_COLUMNS for each cell
    extreme_counts: Floats  # genes × N_EXTREME_COLUMNS
    missing_weights: KeyedAccumulator  # the node weights of the missing entries, by subinterval and gene

    def __iadd__(self, other: _SparseCorrections) -> Self:
        """Add the sums of `other`, and keep each gene's more extreme count."""
        self.gene_sums += other.gene_sums
        self.cell_sums += other.cell_sums
        is_more_extreme = other.extreme_counts[:, _EXTREME_SCORE] > self.extreme_counts[:, _EXTREME_SCORE]
        self.extreme_counts[is_more_extreme] = other.extreme_counts[is_more_extreme]
        self.missing_weights += other.missing_weights
        return self


def compute_residual_sums(counts: Counts, cells: Cells, variance_table: Floats) -> ResidualSums:
    """Sum the diagnostic terms of a fit without covariates by gene and by cell, in one pass over `counts`.

    `variance_table` is groups × genes × (mean, overdispersion, shot noise), where a mean of 0 marks no fit.
    """
    grid = cells.grid
    n_cells, n_genes = counts.shape
    mean, overdispersion, shot_noise = np.moveaxis(variance_table, 2, 0)
    mean_log_exposure = np.bincount(cells.group, grid.log_exposure) / np.bincount(cells.group)
    parameter_table = build_parameter_table(mean, overdispersion, shot_noise, mean_log_exposure[:, None])
    summarize = partial(_sum_sparse_corrections, cells=cells, parameter_table=parameter_table)
    corrections = counts.reduce(summarize, table_size=N_TERMS * n_genes)
    observation_weights = list(iter_observation_weights(corrections.missing_weights, grid, n_genes))

    node_residuals = np.zeros(grid.nodes.shape)
    node_squares = np.zeros(grid.nodes.shape)
    for group, weights in enumerate(observation_weights):
        subintervals = grid.get_subinterval_slice(group, group + 1)
        _add_zero_terms(
            weights,
            np.flatnonzero(mean[group]),
            variance_table[group],
            grid.nodes[subintervals] - mean_log_exposure[group],
            corrections.gene_sums,
            node_residuals[subintervals],
            node_squares[subintervals],
        )
    residual_correction, square_correction, n_genes_correction = corrections.cell_sums.to_array(n_cells).T
    return ResidualSums(
        gene_sums=DiagnosticTerms(*corrections.gene_sums.T),
        extreme_counts=ExtremeCounts(*corrections.extreme_counts.T),
        cell_residual_sum=residual_correction + grid.interpolate_at_cells(node_residuals),
        cell_sum_of_squares=square_correction + grid.interpolate_at_cells(node_squares),
        cell_n_genes=n_genes_correction + np.count_nonzero(mean, axis=1)[cells.group],
        observation_weights=observation_weights,
        mean_log_exposure=mean_log_exposure,
    )


def build_parameter_table(
    mean: Floats, overdispersion: Floats, shot_noise: Floats | float, log_exposure_center: Floats
) -> Floats:
    """Stack the arguments, broadcast to groups × genes, into the groups × genes × 4 table of the sparse corrections.

    `mean` is at exposure 1, and `log_exposure_center` is subtracted from log exposure in the library size score.
    """
    table = np.empty((*mean.shape, 4))
    table[..., MEAN] = mean
    table[..., OVERDISPERSION] = overdispersion
    table[..., SHOT_NOISE] = shot_noise
    table[..., _LOG_EXPOSURE_CENTER] = log_exposure_center
    return table


def _sum_sparse_corrections(tiles: Iterable[Tile], *, cells: Cells, parameter_table: Floats) -> _SparseCorrections:
    """Accumulate the corrections for the non-zeros and the missing entries of `tiles`.

    `parameter_table` comes from :func:`build_parameter_table`.
    """
    n_genes = parameter_table.shape[1]
    basis_cache = BasisCache(cells.grid)
    corrections = _SparseCorrections(
        gene_sums=np.zeros((n_genes, N_TERMS)),
        cell_sums=CellSums((N_CELL_COLUMNS,)),
        extreme_counts=np.zeros((n_genes, N_EXTREME_COLUMNS)),
        missing_weights=KeyedAccumulator(),
    )
    for tile in tiles:
        add_tile_corrections(
            tile,
            cells[tile.cells],
            cells.grid.log_exposure[tile.cells],
            parameter_table,
            corrections.gene_sums,
            corrections.cell_sums.get_sums(tile.cells),
            corrections.extreme_counts,
        )
        accumulate_missing_weights(tile, cells.grid, basis_cache, n_genes, corrections.missing_weights)
    return corrections


def add_tile_corrections(
    tile: Tile,
    tile_cells: Cells,
    log_exposure: Floats,
    parameter_table: Floats,
    gene_sums: Floats,
    cell_sums: Floats,
    extremes: Floats,
) -> None:
    """Add the sparse corrections of `tile` to `gene_sums` and `cell_sums`, and update each gene's `extremes`.

    `tile_cells`, `log_exposure` and `cell_sums` (N_CELL_COLUMNS) cover the tile's cells. `parameter_table` (from
    :func:`build_parameter_table`), `gene_sums` (N_TERMS) and `extremes` (N_EXTREME_COLUMNS) cover all genes. Missing
    entries are removed only from `cell_sums`; the caller removes them from each gene's weights for the zeros.
    """
    _, n_genes, n_columns = parameter_table.shape
    parameters = parameter_table.reshape(-1, n_columns)
    row_offset = tile_cells.group * n_genes + tile.genes.start
    _add_nonzero_terms(
        tile.counts,
        tile_cells.exposure,
        log_exposure,
        row_offset,
        parameters,
        gene_sums[tile.genes],
        cell_sums,
        extremes[tile.genes],
        allocate_zero_rows(_N_ARGUMENTS),
        allocate_zero_rows(N_TERMS),
    )
    if tile.missing is not None:
        cell, gene = compute_coordinates(tile.missing)
        _subtract_missing_entries(cell, tile_cells.exposure, parameters[row_offset[cell] + gene], cell_sums)


def _subtract_missing_entries(cell: Ints, exposure: Floats, entry_parameters: Floats, cell_sums: Floats) -> None:
    """Remove from `cell_sums` (cells × N_CELL_COLUMNS) the zeros that were assumed at the missing entries.

    `cell` and `entry_parameters` hold each missing entry's cell index and its row of the parameter table. `exposure`
    is by cell.
    """
    is_fitted = entry_parameters[:, MEAN] > 0
    cell = cell[is_fitted]
    parameters = entry_parameters[is_fitted].T
    mean = parameters[MEAN] * exposure[cell]
    zero_terms = compute_diagnostic_terms(0.0, mean, parameters[OVERDISPERSION], parameters[SHOT_NOISE], 0.0)
    n_cells = len(cell_sums)
    cell_sums[:, _CELL_RESIDUAL] -= np.bincount(cell, zero_terms.residual, n_cells)
    cell_sums[:, _CELL_SQUARED_RESIDUAL] -= np.bincount(cell, zero_terms.squared_residual, n_cells)
    cell_sums[:, _CELL_N_GENES] -= np.bincount(cell, minlength=n_cells)


@kernel
def _add_nonzero_terms(
    entries: SparseEntries,
    exposure: Floats,
    log_exposure: Floats,
    row_offset: Ints,
    parameters: Floats,
    gene_sums: Floats,
    cell_sums: Floats,
    extremes: Floats,
    arguments: Floats,
    corrections: Floats,
) -> None:
    """Add each entry's diagnostic terms minus those of a zero to `gene_sums` and `cell_sums`, and update `extremes`.

    `exposure`, `log_exposure` and `row_offset` are by cell. An entry's row of the flattened parameter table
    `parameters` is row_offset[cell] + gene; if its mean is 0, only the count is added. `gene_sums` is genes × N_TERMS,
    `cell_sums` cells × N_CELL_COLUMNS, and `extremes` genes × N_EXTREME_COLUMNS. SIMD_WIDTH entries at a time are
    gathered into the scratch array `arguments` (_N_ARGUMENTS rows) and evaluated into `corrections` (N_TERMS rows).
    """
    for major_index in range(len(entries.indptr) - 1):
        for start in range(entries.indptr[major_index], entries.indptr[major_index + 1], SIMD_WIDTH):
            n_lanes = min(SIMD_WIDTH, entries.indptr[major_index + 1] - start)
            for lane in range(n_lanes):
                position = np.uint64(start + lane)
                cell, gene = locate_entry(entries, major_index, position)
                row = np.uint64(row_offset[cell]) + gene
                arguments[_Y_ROW, lane] = entries.data[position]
                arguments[_MEAN_ROW, lane] = parameters[row, MEAN] * exposure[cell]
                arguments[_OVERDISPERSION_ROW, lane] = parameters[row, OVERDISPERSION]
                arguments[_SHOT_NOISE_ROW, lane] = parameters[row, SHOT_NOISE]
                arguments[_T_ROW, lane] = log_exposure[cell] - parameters[row, _LOG_EXPOSURE_CENTER]
            _compute_lane_corrections(arguments, corrections)
            for lane in range(n_lanes):
                cell, gene = locate_entry(entries, major_index, np.uint64(start + lane))
                for term in range(N_TERMS):
                    gene_sums[gene, term] += corrections[term, lane]
                cell_sums[cell, _CELL_RESIDUAL] += corrections[_RESIDUAL, lane]
                cell_sums[cell, _CELL_SQUARED_RESIDUAL] += corrections[_SQUARED_RESIDUAL, lane]
                # The tail score of a zero is 0, so this correction is the count's score itself.
                if corrections[TAIL_SCORE, lane] > extremes[gene, _EXTREME_SCORE]:
                    extremes[gene, _EXTREME_SCORE] = corrections[TAIL_SCORE, lane]
                    extremes[gene, _EXTREME_COUNT] = arguments[_Y_ROW, lane]
                    extremes[gene, _EXTREME_MEAN] = arguments[_MEAN_ROW, lane]
                    extremes[gene, EXTREME_INDEX] = np.uint64(row_offset[cell]) + gene


@inline_jitable
def _compute_lane_corrections(arguments: Floats, corrections: Floats) -> None:
    """Write to `corrections` (N_TERMS × SIMD_WIDTH) the diagnostic terms of each lane's count minus those of a zero.

    `arguments` (_N_ARGUMENTS × SIMD_WIDTH) holds the arguments of :func:`compute_diagnostic_terms`. In a lane whose
    mean is 0, all corrections but the count are 0.
    """
    y = load_row(arguments, _Y_ROW)
    mean = load_row(arguments, _MEAN_ROW)
    positive_mean = select_if_less(fill_lanes(0.0), mean, mean, 1.0)
    overdispersion = load_row(arguments, _OVERDISPERSION_ROW)
    shot_noise = load_row(arguments, _SHOT_NOISE_ROW)
    t = load_row(arguments, _T_ROW)
    count_terms = compute_diagnostic_terms(y, positive_mean, overdispersion, shot_noise, t)
    zero_terms = compute_diagnostic_terms(fill_lanes(0.0), positive_mean, overdispersion, shot_noise, t)
    for term in range(TOTAL_COUNT):
        store_row(corrections, term, select_if_less(fill_lanes(0.0), mean, count_terms[term] - zero_terms[term], 0.0))
    store_row(corrections, TOTAL_COUNT, y)


@kernel
def _add_zero_terms(
    observation_weights: ObservationWeights,
    genes: Ints,
    parameters: Floats,
    t: Floats,
    gene_sums: Floats,
    node_residuals: Floats,
    node_squares: Floats,
) -> None:
    """Add the diagnostic terms that the `genes` (indices) would have in one group if all their counts were zero.

    `parameters` is the group's variance table (genes × 3), and `t` the centered log exposures of its nodes. The sums
    over the non-NaN cells are added to `gene_sums` (genes × N_TERMS). The sums over genes of the residual and its
    square are added to `node_residuals` and `node_squares`, which like `t` are subintervals × SIMD_WIDTH.
    """
    for gene in genes:
        for subinterval in range(len(t)):
            mean = parameters[gene, MEAN] * load_row(observation_weights.exposure, subinterval)
            zero_terms = compute_diagnostic_terms(
                fill_lanes(0.0),
                mean,
                parameters[gene, OVERDISPERSION],
                parameters[gene, SHOT_NOISE],
                load_row(t, subinterval),
            )
            weights = load_row(observation_weights.weights, observation_weights.first_row[gene] + subinterval)
            for term in range(N_TERMS):
                gene_sums[gene, term] += simd_sum(weights * zero_terms[term])
            store_row(node_residuals, subinterval, load_row(node_residuals, subinterval) + zero_terms.residual)
            store_row(node_squares, subinterval, load_row(node_squares, subinterval) + zero_terms.squared_residual)
