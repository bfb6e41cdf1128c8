"""Profile likelihoods of burst frequency and burst size.

Let θ be the log of either quantity. Fixing θ leaves two free coordinates: the log mean, and a slack u ≥ 0 by which the
log dispersion lies below that of the negative binomial with this θ. The data determine both well, and u = 0 is a simple
bound. A profile is measured by its likelihood root r = √(2 Δℓ), where Δℓ is the deficit from the maximum
log-likelihood; r is close to linear in θ. The ridge is the path of the maximizing coordinates as θ varies.
"""

from typing import NamedTuple

import numpy as np

from umifit._core.models.telegraph import to_telegraph_parameters
from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.simd import SimdVector
from umifit._core.numerics.trust_region import (
    OBJECTIVE_SLOT,
    PREDICTED_INCREASE_SLOT,
    TrustRegionState,
    advance_optimizer,
    is_near_optimum,
    start_optimizer,
)
from umifit._core.utils.arrays import Floats, Ints

from .joint_histogram import JointHistogram
from .likelihood import (
    COPIES_SLOT,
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
from .optimizer import MAX_LOG_MEAN_DISTANCE, TelegraphOptimum

# The indices along the axes of a gene's profile curves: quantity × direction × target root × (θ, r).
BURST_FREQUENCY = 0
BURST_SIZE = 1
DOWN = 0
UP = 1
THETA = 0
ROOT = 1

# The slots of a profile point, after THETA and ROOT.
_POINT_LOG_MEAN = 2
_POINT_LOG_DISPERSION = 3
_N_POINT_SLOTS = 4

# The free coordinates at a fixed θ are LOG_MEAN and _SLACK. Two arrays of `_ProfileTraceState` append one slot to them.
_SLACK = 1
_N_FREE_COORDINATES = 2
_DIRECTION_THETA = 2
_COMPETING_LOGLIK = 2

PREDICTED_INCREASE_TOLERANCE = 3e-5  # a step that predicts a smaller increase in ℓ is accepted without evaluation
_LIMIT_LOG_SWITCHING_TIME = 14.0  # from here on, a profile has reached its limit for a promoter that never switches
_MAX_THETA_DISTANCE = 25.0  # from the estimate; an interval that extends further is open
_MAX_SLACK = 60.0
_MAX_UNEVALUATED_SLACK_STEP = 0.05  # a longer step with a negligible increase runs along a flat ridge
_ROOT_TOLERANCE = 0.02  # in r: from this close, the secant locates the end of an interval to about 0.001
_CURVE_TOLERANCE_FRACTION = 0.4  # with several target roots, the tolerance in r as a fraction of their spacing
_MAX_ERROR_CHECK_ROOT = 3.0  # beyond this r, interpolation error changes no interval and no test decision
_MAX_SECANT_STEPS = 60
_BASE_THETA_STEP = 0.5  # the maximum step at the estimate, and the step where the secant fails without a bracket
_MIN_SLOPE = 1e-3  # of r in θ; keeps the secant step finite and outward on a flat profile
_EVALUATION_LIMIT_TOLERANCE = 1e-3  # in θ: how closely the limit of the points that can be evaluated is located
_MIN_BRACKET_WIDTH = 1e-6  # in θ: a narrower bracket contains a jump in r, and no solution
_MIN_EXTRAPOLATION_SLOPE = 5.0  # of r in θ: above this, steps are so short that the ridge is straight
_MAX_EXTRAPOLATION = 2.5  # how far the ridge is extrapolated, in multiples of the step that gave its direction


class _ProfileTraceState(NamedTuple):
    """The state of following one profile outward from the estimate."""

    optimizer: TrustRegionState  # over the free coordinates: log mean and slack
    stencil: Floats  # the optimizer's stencil in the likelihood's coordinates: points × N_COORDINATES
    inner_point: Floats  # (θ, r, log mean, log dispersion) of the last point that does not exceed the target root
    trial_point: Floats  # the same, of the latest point evaluated
    path_direction: Floats  # the last step along the ridge, in (log mean, slack, θ); 0 in θ disables extrapolation
    competing_optimum: Floats  # (log mean, slack, ℓ) of a maximum already found at the current θ


def trace_profiles(
    histogram: JointHistogram,
    gene_indices: Ints,
    optimum: TelegraphOptimum,
    copies: Floats,
    poisson_loglik: Floats,
    target_roots: Floats,
) -> tuple[Floats, Floats]:
    """Find where the profile likelihoods of burst frequency and size reach the increasing likelihood `target_roots`.

    `optimum`, `copies` and `poisson_loglik` are aligned with `gene_indices`, which index `histogram`. Return the
    profile curves, as genes × (frequency, size) × (down, up) × `target_roots` × (θ, r), and each gene's interpolation
    error. A single target is met to 0.001, and several only approximately. Where a profile stays below a target, θ is
    ±∞.
    """
    curves = np.empty((len(gene_indices), 2, 2, len(target_roots), 2))
    errors = np.zeros(len(gene_indices))
    # The Poisson is a limit at every frequency and size, so no profile falls below its log-likelihood.
    max_roots = np.sqrt(2 * np.maximum(optimum.loglik - poisson_loglik, 0))
    if len(target_roots) == 1:
        tolerances = np.array([_ROOT_TOLERANCE])
    else:
        tolerances = _CURVE_TOLERANCE_FRACTION * np.diff(target_roots, prepend=0)
    optimizer = TrustRegionState.from_dimension(_N_FREE_COORDINATES)
    n_points = len(optimizer.stencil_points)
    state = _ProfileTraceState(
        optimizer=optimizer,
        stencil=np.zeros((n_points, N_COORDINATES)),
        inner_point=np.zeros(_N_POINT_SLOTS),
        trial_point=np.zeros(_N_POINT_SLOTS),
        path_direction=np.zeros(_N_FREE_COORDINATES + 1),
        competing_optimum=np.zeros(_N_FREE_COORDINATES + 1),
    )
    workspace = GeneWorkspace.from_histogram(histogram, n_points)
    _trace_gene_profiles(
        histogram, gene_indices, optimum, copies, max_roots, target_roots, tolerances, workspace, state, curves, errors
    )
    return curves, errors


@inline_jitable
def compute_log_frequency_and_size(
    mean: SimdVector, dispersion: SimdVector, log_switching_time: SimdVector, copies: SimdVector
) -> tuple[SimdVector, SimdVector]:
    """Return one copy's log burst frequency, log k_on, and log burst size, log(k_syn / k_off), for `dispersion` > 0."""
    parameters = to_telegraph_parameters(mean, dispersion, log_switching_time, copies)
    return np.log(parameters.k_on), np.log(parameters.mean / (parameters.k_on * parameters.off_fraction))


@inline_jitable
def predict_max_loglik(optimizer: TrustRegionState) -> float:
    """Return the optimizer's log-likelihood plus the increase predicted for its next step, capped at the tolerance."""
    increase = min(optimizer.scalars[PREDICTED_INCREASE_SLOT], PREDICTED_INCREASE_TOLERANCE)
    return optimizer.scalars[OBJECTIVE_SLOT] + increase


@inline_jitable
def _compute_max_log_dispersion(quantity: int, theta: float, log_mean: float, copies: int) -> float:
    """Return the log dispersion at slack 0: that of the negative binomial whose log burst `quantity` is `theta`."""
    return -theta - np.log(copies) if quantity == BURST_FREQUENCY else theta - log_mean


@inline_jitable
def _compute_slack(quantity: int, theta: float, point: Floats, copies: int) -> float:
    """Return the slack, possibly negative, that the mean and dispersion of the profile `point` have at `theta`."""
    return _compute_max_log_dispersion(quantity, theta, point[_POINT_LOG_MEAN], copies) - point[_POINT_LOG_DISPERSION]


@inline_jitable
def _compute_log_switching_time(quantity: int, slack: float, copy_dispersion: float) -> float:
    """Return the log switching time at the `slack` u, given the dispersion v of one gene copy.

    It is u for the burst frequency. For the burst size it is log z, where z solves (1 + v) z² = e^u (v z + 1).
    """
    if quantity == BURST_FREQUENCY:
        return slack
    half_linear = np.exp(slack) * copy_dispersion / 2
    discriminant = half_linear * half_linear + (1 + copy_dispersion) * np.exp(slack)
    return max(np.log((half_linear + np.sqrt(discriminant)) / (1 + copy_dispersion)), 0.0)


@inline_jitable
def _convert_profile_coordinates(
    quantity: int, theta: float, free_coordinates: Floats, copies: int, point: Floats
) -> None:
    """Write (log mean, log dispersion, log switching time) to `point`, for `theta` and the (log mean, slack) given."""
    log_mean = free_coordinates[LOG_MEAN]
    slack = free_coordinates[_SLACK]
    log_dispersion = _compute_max_log_dispersion(quantity, theta, log_mean, copies) - slack
    point[LOG_MEAN] = log_mean
    point[LOG_DISPERSION] = log_dispersion
    point[LOG_SWITCHING_TIME] = _compute_log_switching_time(quantity, slack, copies * np.exp(log_dispersion))


@jitable
def _maximize_at_fixed_theta(
    workspace: GeneWorkspace,
    quantity: int,
    theta: float,
    initial_log_mean: float,
    initial_slack: float,
    max_loglik: float,
    state: _ProfileTraceState,
) -> float:
    """Find a local maximum over the log mean and the slack, with the log burst `quantity` fixed at `theta`.

    Write it to `state.trial_point`, with r measured from the gene's `max_loglik`, or ∞ if the initial point cannot be
    evaluated. Return its slack. The search stops early if it approaches `state.competing_optimum`.
    """
    optimizer = state.optimizer
    copies = workspace.scalars[COPIES_SLOT]
    optimizer.lower_bounds[LOG_MEAN] = initial_log_mean - MAX_LOG_MEAN_DISTANCE
    optimizer.upper_bounds[LOG_MEAN] = initial_log_mean + MAX_LOG_MEAN_DISTANCE
    optimizer.lower_bounds[_SLACK] = 0.0
    optimizer.upper_bounds[_SLACK] = _MAX_SLACK
    next_point = optimizer.stencil_points[0]
    next_point[LOG_MEAN] = initial_log_mean
    next_point[_SLACK] = initial_slack
    start_optimizer(optimizer)
    while True:
        for i in range(len(state.stencil)):
            _convert_profile_coordinates(quantity, theta, optimizer.stencil_points[i], copies, state.stencil[i])
        evaluate_telegraph_loglik(workspace, state.stencil, optimizer.stencil_values)
        has_next_step = advance_optimizer(optimizer)
        if not has_next_step or optimizer.scalars[PREDICTED_INCREASE_SLOT] < PREDICTED_INCREASE_TOLERANCE:
            break
        if is_near_optimum(optimizer, state.competing_optimum, _N_FREE_COORDINATES):
            # Evaluate that optimum last, since the interpolation error is estimated from the last evaluation.
            _convert_profile_coordinates(quantity, theta, state.competing_optimum, copies, state.stencil[0])
            evaluate_telegraph_loglik(workspace, state.stencil[:1], optimizer.stencil_values)
            break
    solution = optimizer.position
    if abs(next_point[_SLACK] - solution[_SLACK]) < _MAX_UNEVALUATED_SLACK_STEP:
        solution = next_point
    log_mean = solution[LOG_MEAN]
    slack = solution[_SLACK]
    trial = state.trial_point
    trial[THETA] = theta
    trial[ROOT] = np.sqrt(2 * max(max_loglik - predict_max_loglik(optimizer), 0.0))
    trial[_POINT_LOG_MEAN] = log_mean
    trial[_POINT_LOG_DISPERSION] = _compute_max_log_dispersion(quantity, theta, log_mean, copies) - slack
    return slack


@jitable
def _evaluate_profile(
    workspace: GeneWorkspace,
    quantity: int,
    theta: float,
    target_root: float,
    tolerance: float,
    max_loglik: float,
    state: _ProfileTraceState,
) -> None:
    """Write the profile point of the burst `quantity` at `theta` to `state.trial_point`, and update the path direction.

    The search starts from the mean and dispersion of `state.inner_point`, extrapolated where the ridge is straight. If
    it fails, or would end a confidence interval (r within `tolerance` of `target_root`), a second search from another
    slack looks for a higher maximum.
    """
    inner = state.inner_point
    trial = state.trial_point
    direction = state.path_direction
    competing = state.competing_optimum
    copies = workspace.scalars[COPIES_SLOT]
    theta_step = theta - inner[THETA]
    inner_slack = _compute_slack(quantity, inner[THETA], inner, copies)
    if abs(theta_step) < _MAX_EXTRAPOLATION * abs(direction[_DIRECTION_THETA]):
        step_ratio = theta_step / direction[_DIRECTION_THETA]
        initial_log_mean = inner[_POINT_LOG_MEAN] + step_ratio * direction[LOG_MEAN]
        initial_slack = max(inner_slack + step_ratio * direction[_SLACK], 0.0)
    else:
        initial_log_mean = inner[_POINT_LOG_MEAN]
        initial_slack = max(_compute_slack(quantity, theta, inner, copies), 0.0)

    first_root = np.inf
    first_log_mean = first_log_dispersion = 0.0
    competing[_COMPETING_LOGLIK] = -np.inf
    for _ in range(2):
        slack = _maximize_at_fixed_theta(workspace, quantity, theta, initial_log_mean, initial_slack, max_loglik, state)
        if trial[ROOT] > first_root:
            trial[ROOT] = first_root
            trial[_POINT_LOG_MEAN] = first_log_mean
            trial[_POINT_LOG_DISPERSION] = first_log_dispersion
        is_finite = trial[ROOT] < np.inf
        ends_interval = abs(trial[ROOT] - target_root) < tolerance <= _ROOT_TOLERANCE
        if is_finite and not ends_interval:
            break
        first_root = trial[ROOT]
        first_log_mean = trial[_POINT_LOG_MEAN]
        first_log_dispersion = trial[_POINT_LOG_DISPERSION]
        competing[LOG_MEAN] = first_log_mean
        competing[_SLACK] = slack
        competing[_COMPETING_LOGLIK] = max_loglik - trial[ROOT] ** 2 / 2
        # Restart near the negative binomial boundary if the first maximum is away from it, and otherwise further out.
        initial_log_mean = inner[_POINT_LOG_MEAN]
        initial_slack = slack / 4 if slack > 0.3 and is_finite else initial_slack + 1.5

    is_steep = _MIN_EXTRAPOLATION_SLOPE * abs(theta_step) < trial[ROOT] - inner[ROOT] < np.inf
    direction[_DIRECTION_THETA] = theta_step * is_steep
    direction[LOG_MEAN] = trial[_POINT_LOG_MEAN] - inner[_POINT_LOG_MEAN]
    direction[_SLACK] = _compute_slack(quantity, theta, trial, copies) - inner_slack


@jitable
def _trace_to_likelihood_root(
    workspace: GeneWorkspace,
    quantity: int,
    sign: int,
    target_root: float,
    tolerance: float,
    slope: float,
    theta_estimate: float,
    max_loglik: float,
    state: _ProfileTraceState,
) -> float:
    """Move `state.inner_point` along the profile until r is within `tolerance` of `target_root`.

    The steps are secant steps safeguarded by bisection, away from `theta_estimate` in the direction `sign` (±1).
    `slope` is the initial estimate of |dr/dθ|. Return the final slope, or 0 if the profile does not reach the target.
    """
    inner = state.inner_point
    trial = state.trial_point
    outer_theta = sign * np.inf  # the nearest θ at which r exceeds the target
    last_theta = inner[THETA]
    last_root = inner[ROOT]
    is_toward_no_switching = (sign > 0) == (quantity == BURST_SIZE)
    for _ in range(_MAX_SECANT_STEPS):
        if tolerance <= _ROOT_TOLERANCE:  # on a flat profile, the same error in r is a larger error in θ
            tolerance = min(max(0.01 * slope, 1e-3), _ROOT_TOLERANCE)
        max_step = _BASE_THETA_STEP + abs(inner[THETA] - theta_estimate)
        theta = last_theta + sign * min((target_root - last_root) / slope, max_step)
        if not sign * inner[THETA] < sign * theta < sign * outer_theta:
            is_bracketed = abs(outer_theta) < np.inf
            theta = (inner[THETA] + outer_theta) / 2 if is_bracketed else inner[THETA] + sign * _BASE_THETA_STEP
        _evaluate_profile(workspace, quantity, theta, target_root, tolerance, max_loglik, state)
        if trial[ROOT] < np.inf:
            slope = max((trial[ROOT] - last_root) / (sign * (theta - last_theta)), _MIN_SLOPE)
            last_theta = theta
            last_root = trial[ROOT]
        if trial[ROOT] < target_root + tolerance:
            for slot in range(_N_POINT_SLOTS):
                inner[slot] = trial[slot]
            if trial[ROOT] > target_root - tolerance:
                return slope
            is_at_limit = is_toward_no_switching and state.stencil[0, LOG_SWITCHING_TIME] > _LIMIT_LOG_SWITCHING_TIME
            if is_at_limit or abs(theta - theta_estimate) > _MAX_THETA_DISTANCE:
                return 0.0
        else:
            outer_theta = theta
            if abs(outer_theta - inner[THETA]) < _EVALUATION_LIMIT_TOLERANCE and trial[ROOT] == np.inf:
                return 0.0  # further out, the distribution's tail is too long to evaluate
        if abs(outer_theta - inner[THETA]) < _MIN_BRACKET_WIDTH:
            outer_theta = sign * np.inf  # its r came from a lower local maximum, so discard the bracket
    return slope


@kernel
def _trace_gene_profiles(
    histogram: JointHistogram,
    gene_indices: Ints,
    optimum: TelegraphOptimum,
    copies: Floats,
    max_roots: Floats,
    target_roots: Floats,
    tolerances: Floats,
    workspace: GeneWorkspace,
    state: _ProfileTraceState,
    curves: Floats,
    errors: Floats,
) -> None:
    """Trace each gene's frequency and size profiles down and up from `optimum`, and write `curves` and `errors`.

    `optimum`, `copies`, `max_roots` (r at the Poisson limit) and `errors` (the largest interpolation error, initially
    0) are aligned with `gene_indices`. `tolerances`, in r, are aligned with `target_roots`. `curves` is genes ×
    (frequency, size) × (down, up) × `target_roots` × (θ, r). `workspace` and `state` are scratch space.
    """
    inner = state.inner_point
    for i in range(len(gene_indices)):
        mean = optimum.mean[i]
        dispersion = optimum.dispersion[i]
        log_switching_time = min(optimum.log_switching_time[i], _LIMIT_LOG_SWITCHING_TIME)
        max_loglik = optimum.loglik[i]
        max_root = max_roots[i]
        load_gene(histogram, gene_indices[i], copies[i], workspace)
        slope = 0.0
        for branch in range(4):
            quantity, direction = divmod(branch, 2)
            sign = 1 if direction == UP else -1
            estimate = 0.0
            if max_root > 0:
                estimate = compute_log_frequency_and_size(mean, dispersion, log_switching_time, copies[i])[quantity]
            inner[THETA] = estimate
            inner[ROOT] = 0.0
            inner[_POINT_LOG_MEAN] = np.log(mean)
            inner[_POINT_LOG_DISPERSION] = np.log(dispersion + DISPERSION_OFFSET)
            state.path_direction[_DIRECTION_THETA] = 0.0
            # The upward branch reuses the downward slope. Otherwise guess: information grows with the evidence against
            # the Poisson.
            if direction == DOWN or slope == 0:
                slope = max(max_root / 4, 2.0)
            for j in range(len(target_roots)):
                target_root = target_roots[j]
                point = curves[i, quantity, direction, j]
                point[THETA] = sign * np.inf
                point[ROOT] = target_root
                if not (slope > 0 and target_root < max_root):
                    continue
                if inner[ROOT] < target_root - tolerances[j]:
                    slope = _trace_to_likelihood_root(
                        workspace, quantity, sign, target_root, tolerances[j], slope, estimate, max_loglik, state
                    )
                if len(target_roots) > 1:
                    point[THETA] = inner[THETA]
                    point[ROOT] = inner[ROOT]
                elif slope > 0:
                    point[THETA] = inner[THETA] + sign * (target_root - inner[ROOT]) / slope
                if slope > 0 and target_root < _MAX_ERROR_CHECK_ROOT:
                    errors[i] = max(errors[i], estimate_interpolation_error(histogram, workspace))
