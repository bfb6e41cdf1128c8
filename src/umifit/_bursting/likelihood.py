"""The telegraph log-likelihood of one gene, from its joint histogram.

It is evaluated at points (log mean, log dispersion, log switching time); see :func:`to_telegraph_parameters`.
"""

from typing import NamedTuple

import numpy as np

from umifit._core.models.telegraph import to_telegraph_parameters
from umifit._core.models.telegraph_distribution import (
    MAX_RECURRENCE_LENGTH,
    MAX_SAFE_EXPONENT,
    TelegraphParameters,
    compute_log_pmf_ratios,
    compute_max_rescaling_interval,
    convolve_at_count,
    find_recurrence_start,
    tabulate_pmf_and_survival,
)
from umifit._core.numerics.interpolation import CHEBYSHEV_POLYNOMIALS, CHEBYSHEV_TRANSFORM
from umifit._core.numerics.jit import inline_jitable, jitable
from umifit._core.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_zero_rows,
    fill_lanes,
    load_row,
    simd_log,
    simd_sum,
    store_row,
)
from umifit._core.utils.arrays import Floats, Ints

from .joint_histogram import MIN_OCCUPIED_WEIGHT, JointHistogram
from .zero_probability import compute_log_p_zero, compute_log_prefactor, count_required_series_terms

# The coordinates of a point.
LOG_MEAN = 0
LOG_DISPERSION = 1
LOG_SWITCHING_TIME = 2
N_COORDINATES = 3

DISPERSION_OFFSET = 1e-300  # keeps the log dispersion of a Poisson fit finite

# The columns of `GeneWorkspace.point_parameters`, and the rows of `GeneWorkspace.simd_scratch`.
_MEAN = 0
_K_ON = 1
_ON_FRACTION = 2
_OFF_FRACTION = 3
_LOG_PREFACTOR = 4  # of the series for P(0)
_N_PARAMETERS = 5

# The slots of `GeneWorkspace.scalars`.
COPIES_SLOT = 0
_MAX_RECURRENCE_LENGTH_SLOT = 1

_TAIL_LOG_TOLERANCE = 21.0  # truncating the tail gives each cell's probability a relative error of about e^−21 = 1e-9
_MAX_TAIL_LENGTH_FACTOR = 2000  # times the largest count: a distribution with a longer tail is not worth evaluating
_SERIES_COST_IN_STEPS = 12  # in recurrence steps: a tail no longer than this is cheaper to sum than the series for P(0)
_N_ERROR_TERMS = 4  # the number of highest Chebyshev terms whose contribution estimates that of the truncated terms


class GeneWorkspace(NamedTuple):
    """One gene's histogram, with the zeros as the first row of each subinterval, and scratch arrays.

    A subinterval with few nodes repeats them across the SIMD lanes, so that one recurrence evaluates several points.
    """

    row_offsets: Ints  # subintervals + 1: subinterval p has the rows from row_offsets[p] to row_offsets[p + 1]
    lane_period: Ints  # by subinterval: the number of lanes after which its nodes repeat
    exposure: Floats  # at the nodes: subintervals × SIMD_WIDTH
    counts: Ints  # by row
    weights: Floats  # rows × SIMD_WIDTH
    point_parameters: Floats  # points × _N_PARAMETERS
    simd_scratch: Floats  # _N_PARAMETERS × SIMD_WIDTH
    log_pmf: Floats  # from the last evaluation: rows × SIMD_WIDTH
    scalars: Ints  # the number of gene copies, and the maximum length of the recurrence
    single_copy_pmf: Floats  # P(Y = y) of one copy: (largest count + 1) × SIMD_WIDTH
    single_copy_survival: Floats  # P(Y ≥ y), likewise

    @classmethod
    def from_histogram(cls, histogram: JointHistogram, n_points: int) -> GeneWorkspace:
        """Allocate a workspace that can hold any gene of `histogram` and evaluate up to `n_points` points per call."""
        n_subintervals = len(histogram.n_nodes)
        n_rows = n_subintervals + int(np.diff(histogram.row_offsets[::n_subintervals]).max())
        support_size = int(histogram.counts.max()) + 1
        lane_period = 2 ** np.ceil(np.log2(histogram.n_nodes)).astype(np.int64)
        node_by_lane = np.arange(SIMD_WIDTH) % lane_period[:, None]
        return cls(
            row_offsets=np.zeros(n_subintervals + 1, np.int64),
            lane_period=lane_period,
            exposure=np.take_along_axis(histogram.observation_weights.exposure, node_by_lane, axis=1),
            counts=np.zeros(n_rows, np.int64),
            weights=allocate_zero_rows(n_rows),
            point_parameters=np.zeros((n_points, _N_PARAMETERS)),
            simd_scratch=allocate_zero_rows(_N_PARAMETERS),
            log_pmf=allocate_zero_rows(n_rows),
            scalars=np.zeros(2, np.int64),
            single_copy_pmf=allocate_zero_rows(support_size),
            single_copy_survival=allocate_zero_rows(support_size),
        )


@jitable
def load_gene(histogram: JointHistogram, gene_index: int, copies: float, workspace: GeneWorkspace) -> None:
    """Copy the rows of one gene from `histogram` into `workspace`, add its rows of zeros, and set its `copies`."""
    n_subintervals = len(workspace.lane_period)
    observation_weights = histogram.observation_weights
    n_rows = 0
    max_count = 0
    for subinterval in range(n_subintervals):
        zero_weights = load_row(observation_weights.weights, observation_weights.first_row[gene_index] + subinterval)
        zero_row = n_rows
        workspace.counts[zero_row] = 0
        n_rows += 1
        slot = gene_index * n_subintervals + subinterval
        for source_row in range(histogram.row_offsets[slot], histogram.row_offsets[slot + 1]):
            weights = load_row(histogram.weights, source_row)
            workspace.counts[n_rows] = histogram.counts[source_row]
            store_row(workspace.weights, n_rows, weights)
            zero_weights = zero_weights - weights
            n_rows += 1
        has_zeros = simd_sum(zero_weights) > MIN_OCCUPIED_WEIGHT
        store_row(workspace.weights, zero_row, zero_weights if has_zeros else fill_lanes(0.0))
        workspace.row_offsets[subinterval + 1] = n_rows
        max_count = max(max_count, workspace.counts[n_rows - 1])

        period = workspace.lane_period[subinterval]
        for row in range(zero_row, n_rows):
            for lane in range(period, SIMD_WIDTH):
                workspace.weights[row, lane] = workspace.weights[row, lane - period]
    max_length = min(_MAX_TAIL_LENGTH_FACTOR * (max_count + 10), MAX_RECURRENCE_LENGTH)
    workspace.scalars[COPIES_SLOT] = copies
    workspace.scalars[_MAX_RECURRENCE_LENGTH_SLOT] = max_length


@jitable
def evaluate_telegraph_loglik(workspace: GeneWorkspace, points: Floats, logliks: Floats) -> None:
    """Write ℓ = Σ_y Σ_k W[y, k] log P(y | s_k) of the gene in `workspace` to `logliks`, for each row of `points`.

    W is the histogram and s_k the exposure at node k. `points` is points × (log mean, log dispersion, log switching
    time), and its rows must be close to each other. `logliks[0]` is NaN if the tail is too long to evaluate.
    `workspace.log_pmf` keeps the values of the last point.
    """
    copies = workspace.scalars[COPIES_SLOT]
    parameters = workspace.point_parameters[: len(points)]
    # All points share one truncation, or its discontinuities would affect their finite differences. It is that of the
    # highest on-fraction, whose recurrence converges last.
    limiting = _convert_points_to_parameters(points, copies, parameters)
    for point in range(len(points)):
        logliks[point] = 0.0
    has_prefactors = False
    for subinterval in range(len(workspace.lane_period)):
        rows = slice(workspace.row_offsets[subinterval], workspace.row_offsets[subinterval + 1])
        period = workspace.lane_period[subinterval]
        counts = workspace.counts[rows]
        log_pmf = workspace.log_pmf[rows]

        min_mean = limiting.mean * workspace.exposure[subinterval, 0]
        max_mean = limiting.mean * workspace.exposure[subinterval, -1]
        at_min_mean = TelegraphParameters(min_mean, limiting.k_on, limiting.on_fraction, limiting.off_fraction)
        at_max_mean = TelegraphParameters(max_mean, limiting.k_on, limiting.on_fraction, limiting.off_fraction)
        max_length = workspace.scalars[_MAX_RECURRENCE_LENGTH_SLOT]
        pmf_start, ratio_start = find_recurrence_start(
            at_max_mean, min_mean, counts[-1], max_mean, _TAIL_LOG_TOLERANCE, max_length
        )
        if pmf_start < 0:
            logliks[0] = np.nan
            return
        n_terms = 0
        if copies == 1 and pmf_start > ratio_start + _SERIES_COST_IN_STEPS:
            n_terms = count_required_series_terms(at_min_mean, _TAIL_LOG_TOLERANCE)
        if n_terms > 0 and not has_prefactors:
            _fill_log_prefactors(parameters)
            has_prefactors = True
        rescaling_interval = compute_max_rescaling_interval(at_max_mean, min_mean, pmf_start)

        points_per_vector = SIMD_WIDTH // period
        for first_point in range(0, len(points), points_per_vector):
            batch = slice(first_point, min(first_point + points_per_vector, len(points)))
            packed, log_prefactor = _pack_points_into_lanes(
                parameters[batch], period, load_row(workspace.exposure, subinterval), workspace.simd_scratch
            )
            # Each branch gives log P(0), and fills `log_pmf` up to an additive constant.
            if copies == 2:
                _fill_two_copy_log_pmf(workspace, packed, pmf_start, counts, log_pmf)
                log_p_zero = load_row(log_pmf, 0)
            elif n_terms > 0:
                log_p_zero = compute_log_p_zero(packed, log_prefactor, n_terms)
                compute_log_pmf_ratios(packed, ratio_start, rescaling_interval, counts, False, log_pmf)
            else:
                may_underflow = max_mean > MAX_SAFE_EXPONENT  # P(0) ≥ e^−mean
                log_p_zero = compute_log_pmf_ratios(
                    packed, pmf_start, rescaling_interval, counts, may_underflow, log_pmf
                )
            shift = log_p_zero - load_row(log_pmf, 0)
            lane_logliks = fill_lanes(0.0)
            for row in range(len(counts)):
                store_row(log_pmf, row, load_row(log_pmf, row) + shift)
                lane_logliks = lane_logliks + load_row(workspace.weights, rows.start + row) * load_row(log_pmf, row)
            _accumulate_lanes_by_point(lane_logliks, period, workspace.simd_scratch, logliks[batch])


@inline_jitable
def _convert_points_to_parameters(points: Floats, copies: int, parameters: Floats) -> TelegraphParameters:
    """Write one copy's mean, k_on, on-fraction and off-fraction at each row of `points` to that row of `parameters`.

    Return the parameters of the point with the highest on-fraction.
    """
    limiting_point = 0
    for point in range(len(points)):
        mean = np.exp(points[point, LOG_MEAN])
        dispersion = np.exp(points[point, LOG_DISPERSION])
        converted = to_telegraph_parameters(mean, dispersion, points[point, LOG_SWITCHING_TIME], copies)
        parameters[point, _MEAN] = converted.mean
        parameters[point, _K_ON] = converted.k_on
        parameters[point, _ON_FRACTION] = converted.on_fraction
        parameters[point, _OFF_FRACTION] = converted.off_fraction
        if converted.on_fraction > parameters[limiting_point, _ON_FRACTION]:
            limiting_point = point
    row = parameters[limiting_point]
    return TelegraphParameters(row[_MEAN], row[_K_ON], row[_ON_FRACTION], row[_OFF_FRACTION])


@inline_jitable
def _fill_log_prefactors(parameters: Floats) -> None:
    """Compute the log prefactor of P(0) in each row of `parameters` (points × _N_PARAMETERS) from the other columns."""
    for point in range(len(parameters)):
        row = parameters[point]
        row[_LOG_PREFACTOR] = compute_log_prefactor(row[_K_ON], row[_ON_FRACTION], row[_OFF_FRACTION])


@inline_jitable
def _fill_two_copy_log_pmf(
    workspace: GeneWorkspace, parameters: TelegraphParameters, start: int, counts: Ints, log_pmf: Floats
) -> None:
    """Write log P(Y₁ + Y₂ = y) of two independent copies to a row of `log_pmf` for each y of the increasing `counts`.

    `parameters` are one copy's, as SIMD vectors, and its backward recurrence begins at the count `start`.
    """
    pmf = workspace.single_copy_pmf[: counts[-1] + 1]
    tabulate_pmf_and_survival(parameters, start, pmf, workspace.single_copy_survival[: len(pmf)])
    for row in range(len(counts)):
        store_row(log_pmf, row, simd_log(convolve_at_count(pmf, pmf, counts[row])))


@inline_jitable
def _pack_points_into_lanes(
    parameters: Floats, period: int, exposure: SimdVector, scratch: Floats
) -> tuple[TelegraphParameters, SimdVector]:
    """Broadcast each row of `parameters` (points × _N_PARAMETERS) to `period` consecutive SIMD lanes.

    Return the distribution's parameters, with the mean multiplied by `exposure`, and the log prefactor of P(0), as
    SIMD vectors. Unused lanes hold the first point. `scratch` (_N_PARAMETERS × SIMD_WIDTH) is overwritten.
    """
    for column in range(len(scratch)):
        store_row(scratch, column, fill_lanes(parameters[0, column]))
        for point in range(1, len(parameters)):
            for lane in range(point * period, (point + 1) * period):
                scratch[column, lane] = parameters[point, column]
    packed = TelegraphParameters(
        load_row(scratch, _MEAN) * exposure,
        load_row(scratch, _K_ON),
        load_row(scratch, _ON_FRACTION),
        load_row(scratch, _OFF_FRACTION),
    )
    return packed, load_row(scratch, _LOG_PREFACTOR)


@inline_jitable
def _accumulate_lanes_by_point(lane_logliks: SimdVector, period: int, scratch: Floats, logliks: Floats) -> None:
    """Add the sum of the i-th run of `period` lanes of `lane_logliks` to `logliks[i]`, using row 0 of `scratch`."""
    if period == SIMD_WIDTH:
        logliks[0] += simd_sum(lane_logliks)
    else:
        store_row(scratch, 0, lane_logliks)
        for point in range(len(logliks)):
            for lane in range(point * period, (point + 1) * period):
                logliks[point] += scratch[0, lane]


@jitable
def estimate_interpolation_error(histogram: JointHistogram, workspace: GeneWorkspace) -> float:
    """Return a conservative estimate of the error that interpolation in the exposure gave the last log-likelihood.

    It is the sum of the absolute contributions of the highest Chebyshev terms of `workspace.log_pmf`.
    """
    error = 0.0
    for subinterval in range(len(workspace.lane_period)):
        if histogram.is_exact[subinterval]:
            continue
        for row in range(workspace.row_offsets[subinterval], workspace.row_offsets[subinterval + 1]):
            for degree in range(SIMD_WIDTH - _N_ERROR_TERMS, SIMD_WIDTH):
                coefficient = simd_sum(load_row(workspace.log_pmf, row) * load_row(CHEBYSHEV_TRANSFORM, degree))
                moment = simd_sum(load_row(workspace.weights, row) * load_row(CHEBYSHEV_POLYNOMIALS, degree))
                error += abs(coefficient * moment)
    return error
