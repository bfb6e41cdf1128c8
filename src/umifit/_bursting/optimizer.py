"""Multistart maximization of the telegraph likelihood, which can have several local maxima."""

from typing import NamedTuple

import numpy as np

from umifit._core.models.nb import NegativeBinomial
from umifit._core.models.telegraph import MAX_LOG_SWITCHING_TIME
from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.simd import fill_lanes, load_row, simd_sum
from umifit._core.numerics.trust_region import (
    OBJECTIVE_SLOT,
    TrustRegionState,
    advance_optimizer,
    detect_divergence,
    extrapolate_step,
    is_near_optimum,
    start_optimizer,
)
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import split_by_equal_cost

from .joint_histogram import JointHistogram
from .likelihood import (
    DISPERSION_OFFSET,
    LOG_DISPERSION,
    LOG_MEAN,
    LOG_SWITCHING_TIME,
    N_COORDINATES,
    GeneWorkspace,
    estimate_interpolation_error,
    evaluate_telegraph_loglik,
    load_gene,
)

MAX_LOG_MEAN_DISTANCE = 12  # from the initial log mean to its bounds

# A later maximum must exceed an earlier one by this much, so that rounding never decides between them.
_MIN_LOGLIK_INCREASE = 1e-6
# A maximum at the negative binomial limit that is this close to the best one is the same, and supplies its score.
_SAME_LOGLIK_TOLERANCE = 1e3 * _MIN_LOGLIK_INCREASE
# Each is combined with the moment estimate of the dispersion: a gene between the two limits, and a bimodal gene.
_INITIAL_LOG_SWITCHING_TIMES = (0.7, 3.0)
_SLOW_LOG_SWITCHING_TIME = 5  # above this, a maximum is compared with the limit of a promoter that never switches
_MIN_MEAN_FOR_ZERO_OUTLIER = 3.0  # the expected count above which a zero is an outlier
_NEAR_POISSON_MAX_Z_SCORE = 5.0  # in standard errors of the dispersion
_TERMS_PER_TASK = 2**14  # summed over one evaluation of each gene; a task then takes some tens of milliseconds

_KNOWN_LOGLIK_SLOT = N_COORDINATES  # `known_optimum` holds the coordinates of a point, and then its log-likelihood


class TelegraphOptimum(NamedTuple):
    """The maximum-likelihood estimates. Each field has one element for each gene."""

    mean: Floats
    dispersion: Floats
    log_switching_time: Floats
    loglik: Floats
    dispersion_score: Floats  # the derivatives of the log-likelihood, which are 0 except on a boundary
    log_switching_time_score: Floats
    interpolation_error: Floats  # of the log-likelihood: the largest over the local maxima that were found


def maximize_telegraph_loglik(
    histogram: JointHistogram, gene_indices: Ints, nb: NegativeBinomial, copies: Floats
) -> TelegraphOptimum:
    """Return the maximum-likelihood telegraph parameters of the genes `gene_indices` of `histogram`.

    `nb` and `copies` are those genes' negative binomial fits and copy numbers. The search starts from `nb` and from
    moment estimates, and the log-likelihood is never below that of `nb`.
    """
    best = TelegraphOptimum(*np.zeros((len(TelegraphOptimum._fields), len(gene_indices))))
    best.mean[:] = nb.mean
    best.dispersion[:] = nb.dispersion
    best.loglik[:] = nb.loglik
    best.dispersion_score[:] = np.where(nb.dispersion == 0, nb.dispersion_score, 0)
    optimizer = TrustRegionState.from_dimension(N_COORDINATES)
    workspace = GeneWorkspace.from_histogram(histogram, len(optimizer.stencil_points))
    _run_multistart_search(histogram, gene_indices, copies, best, workspace, optimizer, np.zeros(N_COORDINATES + 1))
    return best


def split_genes_by_cost(histogram: JointHistogram, gene_indices: Ints) -> list[slice]:
    """Return slices of `gene_indices` of about equal fitting time, which grows with a gene's largest count."""
    n_subintervals = len(histogram.n_nodes)
    max_counts = np.maximum.reduceat(histogram.counts, histogram.row_offsets[gene_indices * n_subintervals])
    return split_by_equal_cost(n_subintervals * (20.0 + 3 * max_counts), _TERMS_PER_TASK)


@kernel
def _run_multistart_search(
    histogram: JointHistogram,
    gene_indices: Ints,
    copies: Floats,
    best: TelegraphOptimum,
    workspace: GeneWorkspace,
    optimizer: TrustRegionState,
    known_optimum: Floats,
) -> None:
    """Maximize each gene's log-likelihood from up to four initial points, and write the highest maximum to `best`.

    `copies` and the fields of `best` are aligned with `gene_indices`, and `best` initially holds the negative binomial
    fits. `workspace`, `optimizer` and `known_optimum` (N_COORDINATES + 1) are scratch space.
    """
    for i in range(len(gene_indices)):
        nb_mean = best.mean[i]
        nb_dispersion = best.dispersion[i]
        load_gene(histogram, gene_indices[i], copies[i], workspace)
        n_cells, mean, dispersion, dispersion_se = _compute_moment_estimates(workspace)
        _set_search_bounds(optimizer, n_cells, mean, dispersion_se, nb_dispersion)

        first_attempt = 0 if nb_dispersion > 0 else 1
        for attempt in range(first_attempt, 2 + len(_INITIAL_LOG_SWITCHING_TIMES)):
            if attempt == 0:
                _set_initial_point(optimizer, nb_mean, nb_dispersion, 0.0)
            elif attempt <= len(_INITIAL_LOG_SWITCHING_TIMES):
                initial_dispersion = max(dispersion, min(dispersion_se, 1.0))
                _set_initial_point(optimizer, mean, initial_dispersion, _INITIAL_LOG_SWITCHING_TIMES[attempt - 1])
            else:
                is_near_poisson = best.dispersion[i] < _NEAR_POISSON_MAX_Z_SCORE * dispersion_se
                if not (is_near_poisson and _can_have_zero_outlier(workspace, mean)):
                    break
                # One cell is a structural zero, and the others are Poisson.
                _set_initial_point(optimizer, mean, 1 / n_cells, np.log(n_cells) + 2)
            known_optimum[LOG_MEAN] = np.log(best.mean[i])
            known_optimum[LOG_DISPERSION] = np.log(best.dispersion[i] + DISPERSION_OFFSET)
            known_optimum[LOG_SWITCHING_TIME] = best.log_switching_time[i]
            # Before the first attempt, the negative binomial fit is not known to be a local maximum.
            known_optimum[_KNOWN_LOGLIK_SLOT] = best.loglik[i] if attempt > 0 else -np.inf
            if _find_local_optimum(workspace, optimizer, known_optimum):
                _update_best_optimum(histogram, workspace, optimizer, best, i)


@inline_jitable
def _set_search_bounds(
    optimizer: TrustRegionState, n_cells: float, mean: float, dispersion_se: float, nb_dispersion: float
) -> None:
    """Set the box constraints of `optimizer` from a gene's moment estimates and its negative binomial dispersion."""
    # Below this dispersion, neither the variance nor a single structural zero is distinguishable from the Poisson.
    min_dispersion = min(dispersion_se / 100, 0.1 / n_cells, nb_dispersion / 10 if nb_dispersion > 0 else np.inf)
    optimizer.lower_bounds[LOG_MEAN] = np.log(mean) - MAX_LOG_MEAN_DISTANCE
    optimizer.upper_bounds[LOG_MEAN] = np.log(mean) + MAX_LOG_MEAN_DISTANCE
    optimizer.lower_bounds[LOG_DISPERSION] = np.log(min_dispersion)
    optimizer.upper_bounds[LOG_DISPERSION] = np.log(1e6 * n_cells)
    optimizer.lower_bounds[LOG_SWITCHING_TIME] = 0.0
    optimizer.upper_bounds[LOG_SWITCHING_TIME] = MAX_LOG_SWITCHING_TIME


@inline_jitable
def _set_initial_point(optimizer: TrustRegionState, mean: float, dispersion: float, log_switching_time: float) -> None:
    """Write (log `mean`, log `dispersion`, `log_switching_time`) to the point from which `optimizer` starts."""
    optimizer.stencil_points[0, LOG_MEAN] = np.log(mean)
    optimizer.stencil_points[0, LOG_DISPERSION] = np.log(dispersion)
    optimizer.stencil_points[0, LOG_SWITCHING_TIME] = log_switching_time


@jitable
def _compute_moment_estimates(workspace: GeneWorkspace) -> tuple[float, float, float, float]:
    """Return the cell count, mean, dispersion and dispersion's standard error of the gene in `workspace`.

    With counts y and exposures s, the mean is μ = Σy / Σs and the dispersion Σy(y − 1) / (μ² Σs²) − 1. The standard
    error is that under the Poisson.
    """
    cell_sum = count_sum = factorial_sum = exposure_sum = squared_exposure_sum = fill_lanes(0.0)
    for subinterval in range(len(workspace.lane_period)):
        s = load_row(workspace.exposure, subinterval)
        for row in range(workspace.row_offsets[subinterval], workspace.row_offsets[subinterval + 1]):
            # With this factor every cell is counted `n_lanes` times, however often its subinterval's nodes repeat.
            weight = load_row(workspace.weights, row) * workspace.lane_period[subinterval]
            y = workspace.counts[row]
            cell_sum = cell_sum + weight
            exposure_sum = exposure_sum + weight * s
            squared_exposure_sum = squared_exposure_sum + weight * s * s
            count_sum = count_sum + weight * y
            factorial_sum = factorial_sum + weight * (y * (y - 1))
    n_lanes = simd_sum(fill_lanes(1.0))
    mean = simd_sum(count_sum) / simd_sum(exposure_sum)
    poisson_factorial_sum = mean * mean * simd_sum(squared_exposure_sum)
    dispersion = simd_sum(factorial_sum) / poisson_factorial_sum - 1
    return simd_sum(cell_sum) / n_lanes, mean, dispersion, np.sqrt(2 * n_lanes / poisson_factorial_sum)


@inline_jitable
def _can_have_zero_outlier(workspace: GeneWorkspace, mean: float) -> bool:
    """Return whether `mean` × the largest exposure is so high that one zero can create a maximum near the Poisson."""
    return mean * workspace.exposure[-1, -1] > _MIN_MEAN_FOR_ZERO_OUTLIER


@jitable
def _find_local_optimum(workspace: GeneWorkspace, optimizer: TrustRegionState, known_optimum: Floats) -> bool:
    """Maximize the log-likelihood from `optimizer.stencil_points[0]`, and leave the result in `optimizer.position`.

    Return False if the initial point cannot be evaluated, or if the search heads for the Poisson limit or for
    `known_optimum`, which holds the coordinates and then the log-likelihood of an earlier maximum.
    """
    start_optimizer(optimizer)
    while True:
        evaluate_telegraph_loglik(workspace, optimizer.stencil_points, optimizer.stencil_values)
        if not advance_optimizer(optimizer):
            return np.isfinite(optimizer.scalars[OBJECTIVE_SLOT])
        approaches_poisson = detect_divergence(optimizer, LOG_DISPERSION) < 0
        if approaches_poisson and not _can_have_zero_outlier(workspace, np.exp(optimizer.position[LOG_MEAN])):
            return False
        approaches_no_switching = detect_divergence(optimizer, LOG_SWITCHING_TIME) > 0
        n_compared_coordinates = N_COORDINATES
        if approaches_no_switching and known_optimum[LOG_SWITCHING_TIME] == MAX_LOG_SWITCHING_TIME:
            n_compared_coordinates = N_COORDINATES - 1  # the switching time will reach that of the known optimum
        if is_near_optimum(optimizer, known_optimum, n_compared_coordinates):
            return False
        if approaches_no_switching:
            extrapolate_step(optimizer, LOG_SWITCHING_TIME)


@jitable
def _update_best_optimum(
    histogram: JointHistogram, workspace: GeneWorkspace, optimizer: TrustRegionState, best: TelegraphOptimum, index: int
) -> None:
    """Record the local maximum at which `optimizer` stopped in element `index` of the fields of `best`.

    The interpolation error is always updated, and the estimates only if their log-likelihood is the highest so far.
    """
    position = optimizer.position
    loglik = optimizer.scalars[OBJECTIVE_SLOT]
    points = optimizer.stencil_points[:1]
    for coordinate in range(N_COORDINATES):
        points[0, coordinate] = position[coordinate]
    evaluate_telegraph_loglik(workspace, points, optimizer.stencil_values)
    error = estimate_interpolation_error(histogram, workspace)
    best.interpolation_error[index] = max(best.interpolation_error[index], error)

    if loglik > best.loglik[index] + _MIN_LOGLIK_INCREASE:
        # A search toward a promoter that never switches meets its convergence tolerance before it reaches the bound.
        points[0, LOG_SWITCHING_TIME] = MAX_LOG_SWITCHING_TIME
        evaluate_telegraph_loglik(workspace, points, optimizer.stencil_values)
        limit_loglik = optimizer.stencil_values[0]
        log_switching_time = position[LOG_SWITCHING_TIME]
        if log_switching_time > _SLOW_LOG_SWITCHING_TIME and limit_loglik > loglik - _MIN_LOGLIK_INCREASE:
            log_switching_time = MAX_LOG_SWITCHING_TIME
        best.mean[index] = np.exp(position[LOG_MEAN])
        best.dispersion[index] = np.exp(position[LOG_DISPERSION])
        best.log_switching_time[index] = log_switching_time
        best.loglik[index] = loglik
        best.dispersion_score[index] = 0.0
        best.log_switching_time_score[index] = 0.0

    is_best_at_nb_limit = best.log_switching_time[index] == 0 and best.dispersion[index] > 0
    matches_best = position[LOG_SWITCHING_TIME] == 0 and loglik > best.loglik[index] - _SAME_LOGLIK_TOLERANCE
    if is_best_at_nb_limit and matches_best:
        best.log_switching_time_score[index] = optimizer.gradient[LOG_SWITCHING_TIME]
