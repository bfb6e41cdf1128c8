"""The diagnostic sums of a negative binomial regression, and their null cumulants.

As for a fit without covariates, each sum is evaluated as if every count were zero, and the non-zeros add sparse
corrections. The zeros are evaluated on :class:`.EvaluationPoints`. For the null cumulants, the points' weights are
projected onto nodes in log μ, which :mod:`.null_cumulants` treats as exposures.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile
from umifit._core.glm import observations
from umifit._core.glm.model import NegativeBinomialRegression
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.special import compute_log1p_ratio
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.observation_weights import ObservationWeights
from umifit._core.utils.arrays import Bools, Floats
from umifit._core.utils.threads import map_in_threads, split_by_cost

from .null_cumulants import (
    BIAS,
    EXPECTATION,
    FOURTH_CUMULANT,
    N_CUMULANT_COLUMNS,
    THIRD_CUMULANT,
    VARIANCE,
    compute_null_cumulants,
)
from .regression_points import EvaluationPoints
from .residual_sums import (
    EXTREME_INDEX,
    LIBRARY_SIZE_SCORE,
    N_CELL_COLUMNS,
    N_EXTREME_COLUMNS,
    N_TERMS,
    N_TESTS,
    TOTAL_COUNT,
    ZERO_COUNT,
    DiagnosticTerms,
    ExtremeCounts,
    ResidualSums,
    add_tile_corrections,
    build_parameter_table,
)

_CHUNK_ENTRIES = 2**16  # non-zeros plus points in one task, so that NumPy's temporaries stay in cache
_RELATIVE_RIDGE = 1e-8  # times the trace of the information, which is singular if a factor's level has no counts
_MIN_POINT_WEIGHT = 1e-8  # a smaller weight is rounding error, left where all of a point's cells are missing
_LOG_MEAN_RANGE = 11.9  # of the nodes, below a gene's largest log μ; a cell under it adds only its expected zero
_N_GRID_VALUES = 2**14  # enough distinct values that every subinterval of the log μ grid gets Chebyshev nodes
_MIN_LOG_EXPOSURE_RANGE = 1e-6  # with less variation left by the design, there is no library size trend to test


class _ChunkSums(NamedTuple):
    """The sums of a chunk of genes, and the inputs of their null cumulants."""

    gene_sums: Floats  # genes × N_TERMS
    extreme_counts: Floats  # genes × N_EXTREME_COLUMNS
    cell_corrections: Floats  # cells × N_CELL_COLUMNS: the corrections for the non-zeros and the missing entries
    point_sums: Floats  # 2 × points: the sums over genes of a zero's residual, and of its square
    library_size_cumulants: Floats  # genes × N_CUMULANT_COLUMNS
    zeros_below_grid: Floats  # by gene: the expected number of zeros in the cells whose mean is below the log μ grid
    max_exposure: Floats  # by gene: the largest exposure, with the covariate effects
    node_weights: Floats  # (genes · subintervals) × SIMD_WIDTH: the cells' weights on the log μ grid
    leverage_weights: Floats  # the same, with each cell weighted by the relative variance of its estimated log μ


def compute_regression_sums(
    counts: Counts, cells: Cells, model: NegativeBinomialRegression
) -> tuple[ResidualSums, Floats, bool]:
    """Sum the diagnostic terms of the regression `model` (by gene) in one pass over `counts`.

    Return the sums; their null cumulants (genes × N_TESTS × N_CUMULANT_COLUMNS); and whether the log exposures vary
    beyond what the design explains, without which the library size score cannot be tested.
    """
    n_genes = counts.shape[1]
    points = EvaluationPoints.from_cells(cells)
    gene_sums = np.zeros((n_genes, N_TERMS))
    extremes = np.zeros((n_genes, N_EXTREME_COLUMNS))
    cumulants = np.zeros((n_genes, N_TESTS, N_CUMULANT_COLUMNS))
    cell_corrections = np.zeros((len(cells), N_CELL_COLUMNS))
    point_sums = np.zeros((2, len(points.weight)))

    max_stored_entries = np.nan_to_num(np.minimum(model.total, model.n_cells) + len(cells) - model.n_cells)
    batches = split_by_cost(max_stored_entries + _get_log_mean_grid().nodes.size, observations.MAX_BATCH_ENTRIES)
    for batch, batch_counts in zip(batches, observations.split_into_gene_batches(counts, batches), strict=True):
        matrix = batch_counts.to_sparse(is_csr=False).T.tocsr()
        fitted_rows = np.flatnonzero(model.is_fitted[batch])
        genes = batch.start + fitted_rows
        if len(genes):
            gene_sums[genes], extremes[genes], cumulants[genes] = _sum_gene_batch(
                matrix[fitted_rows], model[genes], points, cell_corrections, point_sums, counts.n_jobs
            )
        observed_counts = sparse.csr_array((np.nan_to_num(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
        gene_sums[batch, TOTAL_COUNT] = observed_counts.sum(axis=1)
    extremes[:, EXTREME_INDEX] = np.arange(n_genes)  # a regression has one group

    residual_correction, square_correction, n_genes_correction = cell_corrections.T
    point_residuals, point_squares = point_sums
    sums = ResidualSums(
        gene_sums=DiagnosticTerms(*gene_sums.T),
        extreme_counts=ExtremeCounts(*extremes.T),
        cell_residual_sum=residual_correction + points.interpolate_to_cells(point_residuals),
        cell_sum_of_squares=square_correction + points.interpolate_to_cells(point_squares),
        cell_n_genes=n_genes_correction + model.is_fitted.sum(),
        observation_weights=[],
        mean_log_exposure=np.zeros(1),
    )
    unexplained_log_exposure = points.cell_log_exposure - points.fitted_log_exposure[points.cells.group]
    return sums, cumulants, bool(np.ptp(unexplained_log_exposure) > _MIN_LOG_EXPOSURE_RANGE)


def _sum_gene_batch(
    matrix: sparse.csr_array,
    model: NegativeBinomialRegression,
    points: EvaluationPoints,
    cell_corrections: Floats,
    point_sums: Floats,
    n_jobs: int | None,
) -> tuple[Floats, Floats, Floats]:
    """Return the sums, the extreme counts and the null cumulants of the genes in `matrix` (genes × cells), by gene.

    Their contributions to `cell_corrections` and `point_sums`, laid out as in :class:`_ChunkSums`, are added in place.
    """
    costs = np.diff(matrix.indptr) + len(points.weight)
    chunks = split_by_cost(costs, max(_CHUNK_ENTRIES, len(points.cells)))
    chunk_results = []
    with threadpool_limits(1):
        for result in map_in_threads(
            lambda chunk: _sum_gene_chunk(matrix[chunk], model[chunk], points),
            chunks,
            n_jobs=n_jobs,
            label="Residuals",
            tasks_ahead=2,
        ):
            cell_corrections += result.cell_corrections
            point_sums += result.point_sums
            # Releasing the arrays by cell keeps the memory independent of the number of chunks.
            chunk_results.append(result._replace(cell_corrections=np.empty(0), point_sums=np.empty(0)))
    sums = _ChunkSums(*map(np.concatenate, zip(*chunk_results, strict=True)))

    nodes = _get_log_mean_grid().nodes
    observation_weights = ObservationWeights(np.exp(nodes), sums.node_weights, len(nodes) * np.arange(matrix.shape[0]))
    scaled_model = model.to_negative_binomial().scale_by_exposure(sums.max_exposure)
    cumulants = compute_null_cumulants(scaled_model, observation_weights, sums.leverage_weights, 0.0, n_jobs)
    cumulants[:, ZERO_COUNT, EXPECTATION] += sums.zeros_below_grid
    cumulants[:, LIBRARY_SIZE_SCORE] = sums.library_size_cumulants
    return sums.gene_sums, sums.extreme_counts, cumulants


@cache
def _get_log_mean_grid() -> InterpolationGrid:
    """Return the cached interpolation grid for log(μ / a gene's largest μ), from −_LOG_MEAN_RANGE to 0."""
    relative_means = np.exp(np.linspace(-_LOG_MEAN_RANGE, 0, _N_GRID_VALUES))
    return InterpolationGrid.from_exposures(relative_means, np.zeros(_N_GRID_VALUES, dtype=np.int64))


def _sum_gene_chunk(
    matrix: sparse.csr_array, model: NegativeBinomialRegression, points: EvaluationPoints
) -> _ChunkSums:
    """Compute the sums, and the inputs of the null cumulants, for the genes in `matrix`.

    `matrix` is genes × cells, with NaN stored at the missing entries, and each of its genes must have counts.
    """
    n_genes = matrix.shape[0]
    design_row = points.design_row
    tile = _convert_to_tile(matrix)
    covariate_effect = model.compute_exposures(points.unit_exposure_cells)  # genes × design rows

    # These arrays are genes × points.
    weight = points.compute_observed_weights(n_genes, tile.missing)
    exposure = covariate_effect[:, design_row] * points.exposure
    mean = model.mean[:, None] * exposure
    inverse_fano = 1 / (1 + model.dispersion[:, None] * mean)
    squared_zero_residual = mean * inverse_fano  # which is also one cell's Fisher information on log μ
    information = weight * squared_zero_residual

    # Estimating the coefficients removes from log exposure its weighted regression on the design.
    log_exposure = np.log(points.exposure) - points.fitted_log_exposure[design_row]
    explained_log_exposure, predictor_variance = _regress_on_design(log_exposure, information, points)
    t = log_exposure - explained_log_exposure[:, design_row]
    log_exposure_center = explained_log_exposure + points.fitted_log_exposure

    # The design rows are the groups of `points.cells`.
    rate = model.mean[:, None] * covariate_effect
    parameter_table = build_parameter_table(rate.T, model.dispersion, 1.0, log_exposure_center.T)
    gene_corrections = np.zeros((n_genes, N_TERMS))
    cell_corrections = np.zeros((len(points.cells), N_CELL_COLUMNS))
    extremes = np.zeros((n_genes, N_EXTREME_COLUMNS))
    add_tile_corrections(
        tile, points.cells, points.cell_log_exposure, parameter_table, gene_corrections, cell_corrections, extremes
    )

    # The sums of `compute_diagnostic_terms` at y = 0 and κ = 1, in closed form: NumPy would spend most of its time
    # on the tail score, which is 0.
    abs_zero_residual = np.sqrt(squared_zero_residual)
    t_information = t * information
    zero_sums = DiagnosticTerms(
        dispersion_score=_compute_rowwise_dot(information, squared_zero_residual),
        n_zeros=weight.sum(axis=1),
        tail_score=np.zeros(n_genes),
        library_size_score=-t_information.sum(axis=1),
        residual=-_compute_rowwise_dot(weight, abs_zero_residual),
        squared_residual=information.sum(axis=1),
        total_count=np.zeros(n_genes),
    )

    max_exposure = np.where(np.abs(weight) > _MIN_POINT_WEIGHT, exposure, 0).max(axis=1)
    log_relative_mean = np.log(exposure / max_exposure[:, None]).clip(max=0)
    below_grid = np.nonzero(log_relative_mean < -_LOG_MEAN_RANGE)
    gene_below_grid, _ = below_grid
    neg_log_p_zero = mean[below_grid] * compute_log1p_ratio(model.dispersion[gene_below_grid] * mean[below_grid])
    zeros_below_grid = np.bincount(gene_below_grid, weight[below_grid] * np.exp(-neg_log_p_zero), n_genes)
    weight[below_grid] = 0
    log_relative_mean[below_grid] = -_LOG_MEAN_RANGE
    leverage = weight * predictor_variance * information.sum(axis=1, keepdims=True)
    node_weights, leverage_weights = _project_weights_to_nodes(log_relative_mean, weight, leverage)
    return _ChunkSums(
        gene_sums=gene_corrections + np.column_stack(zero_sums),
        extreme_counts=extremes,
        cell_corrections=cell_corrections,
        point_sums=np.stack([-abs_zero_residual.sum(axis=0), squared_zero_residual.sum(axis=0)]),
        library_size_cumulants=_compute_library_size_cumulants(t, t_information, inverse_fano, predictor_variance),
        zeros_below_grid=zeros_below_grid.astype(np.float64),
        max_exposure=max_exposure,
        node_weights=node_weights,
        leverage_weights=leverage_weights,
    )


def _regress_on_design(response: Floats, information: Floats, points: EvaluationPoints) -> tuple[Floats, Floats]:
    """Regress `response` (by point) on the design, weighted for each gene by its `information` (genes × points).

    Return the fitted values (genes × design rows), and the variance xᵀI⁻¹x of the estimated linear predictor
    (genes × points), where I is the Fisher information on the coefficients.
    """
    basis = points.design_basis
    indicator = points.design_row_indicator
    information_matrix = (basis.T * (indicator @ information.T).T[:, None]) @ basis
    trace = np.einsum("gii->g", information_matrix)
    information_matrix += _RELATIVE_RIDGE * trace[:, None, None] * np.eye(basis.shape[1])
    basis_times_covariance = basis @ np.linalg.inv(information_matrix)
    predictor_variance = np.einsum("gdp,dp->gd", basis_times_covariance, basis)
    cross_products = (indicator @ (information * response).T).T @ basis
    fitted_values = (basis_times_covariance @ cross_products[..., None])[..., 0]
    return fitted_values, predictor_variance[:, points.design_row]


def _compute_library_size_cumulants(
    t: Floats, t_information: Floats, inverse_fano: Floats, predictor_variance: Floats
) -> Floats:
    """Return the null cumulants of the library size score Σ t·u in closed form: genes × N_CUMULANT_COLUMNS.

    All arguments are genes × points. `t` is the log exposure less its regression on the design, and `inverse_fano` is
    s = 1 / (1 + φμ). The score u for log μ has the cumulants i = μs, i(2 − s) and i(s² + 6(1 − s)). `t_information` is
    t·i times the point's weight, and `predictor_variance` the variance of the estimated log μ.
    """
    variance_terms = t * t_information
    skewness_terms = t_information * (2 - inverse_fano)
    kurtosis_factor = inverse_fano * inverse_fano + 6 * (1 - inverse_fano)
    cumulants = np.zeros((len(t), N_CUMULANT_COLUMNS))
    cumulants[:, BIAS] = -0.5 * _compute_rowwise_dot(predictor_variance, skewness_terms)
    cumulants[:, VARIANCE] = variance_terms.sum(axis=1)
    cumulants[:, THIRD_CUMULANT] = _compute_rowwise_dot(t * t, skewness_terms)
    cumulants[:, FOURTH_CUMULANT] = _compute_rowwise_dot(variance_terms * t * t, kurtosis_factor)
    return cumulants


def _convert_to_tile(matrix: sparse.csr_array) -> Tile:
    """Convert `matrix` (genes × cells, with NaN stored at the missing entries) to a CSC tile of cells × genes."""
    n_genes, n_cells = matrix.shape
    is_missing = np.isnan(matrix.data)

    def select_entries(mask: Bools) -> SparseEntries:
        """Return the stored entries of `matrix` where `mask` is True."""
        indptr = np.r_[0, mask.cumsum()][matrix.indptr]
        return SparseEntries.from_arrays(indptr, matrix.indices[mask], matrix.data[mask], False)

    if is_missing.any():
        counts = select_entries(~is_missing)
        missing = select_entries(is_missing)
    else:
        counts = SparseEntries.from_arrays(matrix.indptr, matrix.indices, matrix.data, False)
        missing = None
    return Tile(slice(0, n_cells), slice(0, n_genes), counts, missing)


def _compute_rowwise_dot(left: Floats, right: Floats) -> Floats:
    """Return the dot product of each row of `left` with the same row of `right`."""
    return np.einsum("gi,gi->g", left, right)


def _project_weights_to_nodes(log_relative_mean: Floats, *point_weights: Floats) -> list[Floats]:
    """Convert each of `point_weights` into quadrature weights on the log μ grid: (genes · subintervals) × SIMD_WIDTH.

    All arguments are genes × points, and `log_relative_mean` is each point's coordinate on that grid.
    """
    grid = _get_log_mean_grid()
    n_genes, n_points = log_relative_mean.shape
    coordinate = log_relative_mean.ravel()
    subinterval = grid.nodes[1:, 0].searchsorted(coordinate)
    basis = replace(grid, log_exposure=coordinate, cell_subinterval=subinterval).compute_basis(slice(None))
    # Each point is a column with one entry, in the row of its gene and subinterval.
    rows = np.arange(n_genes).repeat(n_points) * len(grid) + subinterval
    indptr = np.arange(len(coordinate) + 1)
    shape = n_genes * len(grid), len(coordinate)
    return [sparse.csc_array((weights.ravel(), rows, indptr), shape) @ basis for weights in point_weights]
