"""Newton's method for the negative binomial regression, with a different gene in each SIMD lane.

An observation stands for w cells with exposure s whose counts sum to u, and has the mean μ = s exp(x·β). The part of
the log-likelihood that depends on β is Σ u x·β − (w + φu) μ h(φμ), with h(x) = log(1 + x) / x. It is concave in β.
`design` holds the distinct design rows x in CSR form.
"""

import numpy as np

from umifit._core.counts.tile import SparseEntries
from umifit._core.models.nb_terms import compute_mean_derivatives, compute_observation_terms
from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    fill_lanes,
    load_row,
    select_if_less,
    simd_exp,
    simd_sum,
    store_row,
)
from umifit._core.numerics.simd_linalg import (
    clear_rows,
    factorize_cholesky,
    invert_symmetric_matrix,
    simd_abs,
    simd_max,
    solve_cholesky,
)
from umifit._core.utils.arrays import Floats, Ints

from .design_products import (
    add_scaled_design_row,
    add_scaled_outer_product,
    compute_linear_predictor,
    compute_quadratic_form,
)
from .observations import GlmObservations
from .workspace import (
    CONVERGED,
    DISPERSION,
    EXPECTED_INFORMATION,
    FITTED_TOTAL,
    INFORMATION,
    PARTIAL_LOGLIK,
    PSEUDO_RATE,
    SCORE,
    SCORE_BIAS,
    GlmProblems,
    GlmWorkspace,
    load_problem_into_lane,
    store_lane_results,
)

MAX_LOG_RATE = 100.0  # the cube of a rate must neither overflow nor become subnormal, which is slow
_MAX_UNCHECKED_STEP = 0.2  # with covariates of order 1, a Newton step this short always increases the likelihood
_MIN_RELATIVE_INCREASE = 1e-17  # of the information: a step with a smaller predicted increase follows rounding errors
_DECREASE_TOLERANCE = 1e-12  # of the magnitude of the likelihood's terms: a smaller decrease does not reject a step
_INITIAL_TRUST_RADIUS = 4.0
_RADIUS_GROWTH_FACTOR = 2.0  # after an accepted step, the radius is at least this multiple of its length
_BACKTRACKING_FACTOR = 0.25  # shortens a rejected step
_MAX_STEPS = 300


@kernel
def fit_glm_coefficients(
    design: SparseEntries,
    observations: GlmObservations,
    problems: GlmProblems,
    indices: Ints,
    tolerance: float,
    with_inverse: bool,
    workspace: GlmWorkspace,
    coefficients: Floats,
) -> None:
    """Fit the `problems` with these `indices` until a Newton step is below `tolerance`, and write their outputs.

    `coefficients` (the batch's genes × coefficients) holds the initial values, and is overwritten with the estimates.
    Each cell's count is increased by its exposure times the problem's pseudo-rate. The covariance, the predictor
    variance and the score's bias need `with_inverse`, which inverts the expected information.
    """
    n = len(workspace.trial_coefficients)
    for start in range(0, len(indices), SIMD_WIDTH):
        n_lanes = min(SIMD_WIDTH, len(indices) - start)
        if len(observations.node_counts) == 0:
            clear_rows(workspace.count_sums)
        clear_rows(workspace.missing_weights)
        for lane in range(SIMD_WIDTH):
            i = indices[start + min(lane, n_lanes - 1)]  # spare lanes repeat the last problem
            load_problem_into_lane(observations, problems, i, coefficients, lane, workspace)
        _maximize_glm_loglik(design, observations, workspace, tolerance)
        _compute_glm_results(design, observations, workspace, with_inverse)
        for lane in range(n_lanes):
            store_lane_results(workspace, lane, problems, indices[start + lane], coefficients)
        for design_row in range(problems.predictor_variance.shape[1]):
            # Single lanes can be read only from a table, and `step` is no longer needed.
            store_row(workspace.step, 0, compute_quadratic_form(design, design_row, workspace.expected_information, n))
            for lane in range(n_lanes):
                problems.predictor_variance[indices[start + lane], design_row] = workspace.step[0, lane]


@jitable
def _maximize_glm_loglik(
    design: SparseEntries, observations: GlmObservations, workspace: GlmWorkspace, tolerance: float
) -> None:
    """Move `workspace.trial_coefficients` to each lane's maximum by Newton steps within a trust radius.

    A lane stops once its step is below `tolerance`, so no gene's result depends on the other lanes. The row CONVERGED
    of `workspace.results` gets 1 for those lanes, and 0 for the others.
    """
    n = len(workspace.trial_coefficients)
    accepted_loglik = fill_lanes(-np.inf)
    radius = fill_lanes(_INITIAL_TRUST_RADIUS)
    last_length = converged = fill_lanes(0.0)
    with_loglik = False  # the log-likelihood is expensive, and is not evaluated until some lane needs a long step
    for _ in range(_MAX_STEPS):
        loglik, magnitude, information = _compute_glm_derivatives(design, observations, workspace, with_loglik)
        factorize_cholesky(workspace.observed_information, n)
        decrement, newton_length = _solve_newton_step(workspace)
        if (
            not with_loglik
            and simd_sum(select_if_less(newton_length, _MAX_UNCHECKED_STEP, 1.0, converged)) < SIMD_WIDTH
        ):
            with_loglik = True
            accepted_loglik = fill_lanes(-np.inf)
            continue

        # A lane accepts its trial if threshold < loglik. Each `select_if_less(threshold, loglik, a, b)` below gives a
        # in those lanes, and b in the lanes that backtrack.
        threshold = accepted_loglik - _DECREASE_TOLERANCE * magnitude
        threshold = select_if_less(last_length, _MAX_UNCHECKED_STEP, -np.inf, threshold)
        grown_radius = simd_max(radius, _RADIUS_GROWTH_FACTOR * last_length)
        radius = select_if_less(threshold, loglik, grown_radius, _BACKTRACKING_FACTOR * last_length)
        step_fraction = select_if_less(radius, newton_length, radius / newton_length, 1.0)
        for j in range(n):
            trial = load_row(workspace.trial_coefficients, j)
            accepted = select_if_less(threshold, loglik, trial, load_row(workspace.accepted_coefficients, j))
            new_step = step_fraction * load_row(workspace.newton_step, j)
            step = select_if_less(threshold, loglik, new_step, _BACKTRACKING_FACTOR * load_row(workspace.step, j))
            store_row(workspace.accepted_coefficients, j, accepted)
            store_row(workspace.step, j, step)
            store_row(workspace.trial_coefficients, j, select_if_less(converged, 0.5, accepted + step, trial))
        meets_criteria = select_if_less(decrement, _MIN_RELATIVE_INCREASE * information, 1.0, converged)
        meets_criteria = select_if_less(newton_length, tolerance, 1.0, meets_criteria)
        converged = select_if_less(threshold, loglik, meets_criteria, converged)
        last_length = select_if_less(threshold, loglik, step_fraction * newton_length, radius)
        accepted_loglik = select_if_less(threshold, loglik, loglik, accepted_loglik)
        if simd_sum(converged) == SIMD_WIDTH:
            break
    store_row(workspace.results, CONVERGED, converged)


@inline_jitable
def _compute_glm_derivatives(
    design: SparseEntries, observations: GlmObservations, workspace: GlmWorkspace, with_loglik: bool
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Write `gradient` and `observed_information` of `workspace` at its trial coefficients, with pseudo-counts.

    Return the part of the log-likelihood that depends on β, the sum of its terms' magnitudes, and the information in
    x·β summed over the observations. The first two are 0 unless `with_loglik`.
    """
    n = len(workspace.trial_coefficients)
    phi = load_row(workspace.parameters, DISPERSION)
    pseudo_rate = load_row(workspace.parameters, PSEUDO_RATE)
    offsets = observations.design_row_offsets
    clear_rows(workspace.gradient)
    clear_rows(workspace.observed_information)
    loglik = magnitude = total_information = fill_lanes(0.0)
    for design_row in range(len(offsets) - 1):
        eta = compute_linear_predictor(design, design_row, workspace.trial_coefficients)
        rate = _compute_clipped_rate(eta)
        count_sum = log_normalizer = mean_score = mean_information = fill_lanes(0.0)
        for i in range(offsets[design_row], offsets[design_row + 1]):
            w = _get_observed_weight(observations, workspace, i)
            u = load_row(workspace.count_sums, i) + pseudo_rate * w * observations.exposure[i]
            mu = rate * observations.exposure[i]
            if with_loglik:
                count_sum = count_sum + u
                log_normalizer = log_normalizer + compute_observation_terms(u, w, mu, phi).log_normalizer
            score, information = compute_mean_derivatives(u, w, mu, phi)
            mean_score = mean_score + score
            mean_information = mean_information + information
        loglik = loglik + (count_sum * eta - log_normalizer)
        magnitude = magnitude + (simd_abs(count_sum * eta) + log_normalizer)
        total_information = total_information + mean_information
        add_scaled_design_row(design, design_row, mean_score, workspace.gradient)
        add_scaled_outer_product(design, design_row, mean_information, workspace.observed_information, n)
    return loglik, magnitude, total_information


@jitable
def _compute_glm_results(
    design: SparseEntries, observations: GlmObservations, workspace: GlmWorkspace, with_inverse: bool
) -> None:
    """Write every row of `workspace.results` except CONVERGED, at the trial coefficients and without pseudo-counts.

    `with_inverse` also leaves (X'WX)⁻¹ in `workspace.expected_information`; without it SCORE_BIAS is 0. The workspace's
    steps, gradient and other matrices are overwritten.
    """
    n = len(workspace.trial_coefficients)
    phi = load_row(workspace.parameters, DISPERSION)
    offsets = observations.design_row_offsets
    coefficient_score = workspace.step  # ∂ℓ/∂β
    mixed_vector = workspace.gradient  # −∂²ℓ/∂β∂φ, in the table that `_solve_newton_step` reads
    clear_rows(coefficient_score)
    clear_rows(mixed_vector)
    clear_rows(workspace.observed_information)
    clear_rows(workspace.expected_information)
    clear_rows(workspace.squared_weight_gram)
    loglik = fitted_total = score = second_derivative = expected_information = fill_lanes(0.0)
    for design_row in range(len(offsets) - 1):
        eta = compute_linear_predictor(design, design_row, workspace.trial_coefficients)
        rate = _compute_clipped_rate(eta)
        mean_score = mixed_information = mean_information = glm_weight = squared_weight = fill_lanes(0.0)
        for i in range(offsets[design_row], offsets[design_row + 1]):
            u = load_row(workspace.count_sums, i)
            w = _get_observed_weight(observations, workspace, i)
            mu = rate * observations.exposure[i]
            terms = compute_observation_terms(u, w, mu, phi)
            loglik = loglik + (u * eta - terms.log_normalizer)
            fitted_total = fitted_total + w * mu
            score = score - terms.negative_score
            second_derivative = second_derivative + terms.second_derivative
            expected_information = expected_information + terms.expected_information
            mixed_information = mixed_information + terms.mixed_information
            mean_information = mean_information + terms.mean_information
            mean_score = mean_score + terms.mean_score
            glm_weight = glm_weight + terms.glm_weight
            squared_weight = squared_weight + terms.squared_weight
        add_scaled_design_row(design, design_row, mean_score, coefficient_score)
        add_scaled_design_row(design, design_row, mixed_information, mixed_vector)
        add_scaled_outer_product(design, design_row, mean_information, workspace.observed_information, n)
        if with_inverse:
            add_scaled_outer_product(design, design_row, glm_weight, workspace.expected_information, n)
            add_scaled_outer_product(design, design_row, squared_weight, workspace.squared_weight_gram, n)

    factorize_cholesky(workspace.observed_information, n)
    information_lost, _ = _solve_newton_step(workspace)  # the information in φ that estimating β takes away
    for j in range(n):  # correct the score in φ to its value after one more Newton step in β
        score = score - load_row(workspace.newton_step, j) * load_row(coefficient_score, j)
    trace = fill_lanes(0.0)
    if with_inverse:
        invert_symmetric_matrix(workspace.expected_information, workspace.newton_step)
        trace = _compute_product_trace(workspace.expected_information, workspace.squared_weight_gram, n)
    store_row(workspace.results, PARTIAL_LOGLIK, loglik)
    store_row(workspace.results, FITTED_TOTAL, fitted_total)
    store_row(workspace.results, SCORE, score)
    store_row(workspace.results, INFORMATION, 0.0 - second_derivative - information_lost)
    store_row(workspace.results, EXPECTED_INFORMATION, 0.5 * expected_information)
    store_row(workspace.results, SCORE_BIAS, 0.5 * trace)


@inline_jitable
def _solve_newton_step(workspace: GlmWorkspace) -> tuple[SimdVector, SimdVector]:
    """Write A⁻¹g to `workspace.newton_step`, from g in `gradient` and A's Cholesky factor in `observed_information`.

    Return the squared Newton decrement g'A⁻¹g, and the step's largest absolute element.
    """
    n = len(workspace.trial_coefficients)
    for j in range(n):
        store_row(workspace.newton_step, j, load_row(workspace.gradient, j))
    solve_cholesky(workspace.observed_information, workspace.newton_step, np.int64(0))
    decrement = length = fill_lanes(0.0)
    for j in range(n):
        step = load_row(workspace.newton_step, j)
        decrement = decrement + step * load_row(workspace.gradient, j)
        length = simd_max(simd_abs(step), length)
    return decrement, length


@inline_jitable
def _compute_product_trace(left: Floats, right: Floats, n: int) -> SimdVector:
    """Compute tr(AB) in each lane, for the lower triangles `left` and `right` of symmetric n × n matrices A and B."""
    trace = fill_lanes(0.0)
    for i in range(n):
        for j in range(i + 1):
            product = load_row(left, i * n + j) * load_row(right, i * n + j)
            trace = trace + (1.0 if i == j else 2.0) * product
    return trace


@inline_jitable
def _compute_clipped_rate(eta: SimdVector) -> SimdVector:
    """Compute exp(`eta`), with the linear predictor `eta` clipped to ±`MAX_LOG_RATE`."""
    return simd_exp(simd_max(select_if_less(eta, MAX_LOG_RATE, eta, MAX_LOG_RATE), -MAX_LOG_RATE))


@inline_jitable
def _get_observed_weight(observations: GlmObservations, workspace: GlmWorkspace, i: int) -> SimdVector:
    """Return the number of cells that observation `i` stands for, less those in which each lane's gene is missing."""
    return observations.weight[i] - load_row(workspace.missing_weights, min(i, len(workspace.missing_weights) - 1))
