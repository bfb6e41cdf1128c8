"""Trust-region Newton maximization within bounds, with finite-difference derivatives from one batch of evaluations.

The caller runs the loop (reverse communication), since passing a function into a kernel would defeat numba's cache::

    start_optimizer(state)  # from state.stencil_points[0]
    while True:
        ...  # write the objective at each row of state.stencil_points to state.stencil_values
        if not advance_optimizer(state):
            break

Step lengths and the trust radius are in the maximum norm.
"""

from typing import NamedTuple

import numpy as np

from umifit._core.utils.arrays import Bools, Floats

from .jit import inline_jitable, jitable

_STENCIL_SPACING = 5e-4  # for coordinates of order 1: balances truncation error against rounding in the curvature
_INCREASE_TOLERANCE = 1e-8  # the optimization ends when a step's predicted increase is below this
_MAX_TRUST_RADIUS = 2.0
_BOUNDARY_TOLERANCE = 1e-6  # a start this close to a lower bound is moved onto it
_STEP_OVERSHOOT = 1 + 1e-9  # so that rounding cannot leave a truncated step just short of its bound
_MAX_STEPS = 100
_MIN_DAMPING = 1e-7  # the first positive damping that is tried
_MAX_DAMPING_TRIALS = 200  # the damping doubles each time, so only non-finite derivatives exhaust these
_MAX_DIVERGENT_INCREASE = 0.1  # above this, a single outlier's term in log e^−x could be masked by the other terms
_DIVERGENT_STEP_TOLERANCE = 0.1  # the distance from ±1 of the Newton steps of a diverging coordinate
_SAME_OPTIMUM_DISTANCE = 0.05  # two distinct maxima are never this close in every coordinate

# The slots of `TrustRegionState.scalars`.
OBJECTIVE_SLOT = 0  # the objective at `position`
PREDICTED_INCREASE_SLOT = 1  # of the proposed step
_RADIUS_SLOT = 2
_STEP_LENGTH_SLOT = 3  # of the proposed step, after truncation at the bounds
_N_STEPS_SLOT = 4
_PREVIOUS_INCREASE_SLOT = 5  # the predicted increase of the previous step, or 0 if it was rejected
_N_SLOTS = 6


class TrustRegionState(NamedTuple):
    """The state and scratch arrays of a maximization over n coordinates."""

    lower_bounds: Floats  # (n,): set by the caller
    upper_bounds: Floats  # (n,): set by the caller
    position: Floats  # (n,): the best point so far
    gradient: Floats  # (n,): at `position`
    curvature: Floats  # (n, n): the negative Hessian at `position`
    stencil_points: Floats  # ((n + 1)(n + 2) / 2, n): the points to evaluate; row 0 is the trial point
    stencil_values: Floats  # ((n + 1)(n + 2) / 2,): the objective at `stencil_points`, written by the caller
    step: Floats  # (n,): the proposed step, before truncation at the bounds
    previous_step: Floats  # (n,): the last accepted step
    is_free: Bools  # (n,): whether a coordinate is not held at a bound
    scratch_matrix: Floats  # (n, n)
    scalars: Floats  # indexed by the `_SLOT` constants

    @classmethod
    def from_dimension(cls, n: int) -> TrustRegionState:
        """Allocate a state of zeros for `n` coordinates."""
        n_points = (n + 1) * (n + 2) // 2
        return cls(
            lower_bounds=np.zeros(n),
            upper_bounds=np.zeros(n),
            position=np.zeros(n),
            gradient=np.zeros(n),
            curvature=np.zeros((n, n)),
            stencil_points=np.zeros((n_points, n)),
            stencil_values=np.zeros(n_points),
            step=np.zeros(n),
            previous_step=np.zeros(n),
            is_free=np.zeros(n, bool),
            scratch_matrix=np.zeros((n, n)),
            scalars=np.zeros(_N_SLOTS),
        )


@jitable
def start_optimizer(state: TrustRegionState) -> None:
    """Reset `state` to start from `state.stencil_points[0]`, clipped to the bounds, and write the first stencil."""
    for i in range(len(state.position)):
        start = min(state.stencil_points[0, i], state.upper_bounds[i])
        # From just inside a bound, the first step would be truncated to nothing, and its rejection end the search.
        if not start > state.lower_bounds[i] + _BOUNDARY_TOLERANCE:
            start = state.lower_bounds[i]
        state.position[i] = start
        state.stencil_points[0, i] = start
    state.scalars[OBJECTIVE_SLOT] = -np.inf
    state.scalars[_RADIUS_SLOT] = 1.0
    state.scalars[_N_STEPS_SLOT] = 0
    state.scalars[_STEP_LENGTH_SLOT] = 0.0
    _build_stencil(state)


@jitable
def advance_optimizer(state: TrustRegionState) -> bool:
    """Accept or reject the trial point from `state.stencil_values`, and write the next `state.stencil_points`.

    Return whether to continue: False at convergence or after `_MAX_STEPS` steps, with the result in `state.position`.
    A start whose value is NaN or −∞ ends at once, with the objective −∞.
    """
    scalars = state.scalars
    if state.stencil_values[0] > scalars[OBJECTIVE_SLOT]:
        scalars[OBJECTIVE_SLOT] = state.stencil_values[0]
        scalars[_PREVIOUS_INCREASE_SLOT] = scalars[PREDICTED_INCREASE_SLOT]
        scalars[_RADIUS_SLOT] = min(max(scalars[_RADIUS_SLOT], 2 * scalars[_STEP_LENGTH_SLOT]), _MAX_TRUST_RADIUS)
        _accept_step(state)
    elif scalars[OBJECTIVE_SLOT] == -np.inf:
        return False
    else:
        scalars[_RADIUS_SLOT] = scalars[_STEP_LENGTH_SLOT] / 4
        scalars[_PREVIOUS_INCREASE_SLOT] = 0.0
    scalars[_STEP_LENGTH_SLOT], scalars[PREDICTED_INCREASE_SLOT] = _propose_step(state, scalars[_RADIUS_SLOT])
    scalars[_N_STEPS_SLOT] += 1
    _build_stencil(state)
    return scalars[PREDICTED_INCREASE_SLOT] > _INCREASE_TOLERANCE and scalars[_N_STEPS_SLOT] < _MAX_STEPS


@inline_jitable
def detect_divergence(state: TrustRegionState, i: int) -> int:
    """Return 1 or −1 if the last two steps show that coordinate `i` is diverging to +∞ or −∞, and 0 otherwise.

    On an objective c − e^−x, every Newton step is 1, and its predicted increase is 1 / e of the previous one, so
    convergence would take a dozen more steps.
    """
    increase = state.scalars[PREDICTED_INCREASE_SLOT]
    sign = 1 if state.step[i] > 0 else -1
    has_unit_steps = max(abs(state.step[i] - sign), abs(state.previous_step[i] - sign)) < _DIVERGENT_STEP_TOLERANCE
    is_decaying = 2 * increase < state.scalars[_PREVIOUS_INCREASE_SLOT] < 4 * increase
    return sign if has_unit_steps and increase < _MAX_DIVERGENT_INCREASE and is_decaying else 0


@inline_jitable
def extrapolate_step(state: TrustRegionState, i: int) -> None:
    """Move the trial point up the diverging coordinate `i` to where the search would end, and rebuild the stencil.

    The predicted increase decays as e^−x, so it reaches the tolerance after log(increase / tolerance). The move stops
    at the upper bound.
    """
    distance = np.log(state.scalars[PREDICTED_INCREASE_SLOT] / _INCREASE_TOLERANCE)
    state.stencil_points[0, i] = min(state.stencil_points[0, i] + distance, state.upper_bounds[i])
    _build_stencil(state)


@inline_jitable
def is_near_optimum(state: TrustRegionState, optimum: Floats, n_coordinates: int) -> bool:
    """Return whether the trial point is close to a known maximum that is higher than the current objective.

    `optimum` holds that maximum's coordinates, of which the first `n_coordinates` are compared, and last its objective.
    """
    distance = 0.0
    for i in range(n_coordinates):
        distance = max(distance, abs(state.stencil_points[0, i] - optimum[i]))
    return distance < _SAME_OPTIMUM_DISTANCE and state.scalars[OBJECTIVE_SLOT] < optimum[-1]


@jitable
def _build_stencil(state: TrustRegionState) -> None:
    """Write the finite-difference points around the trial point in row 0 to the other rows of `state.stencil_points`.

    Rows 2i + 1 and 2i + 2 are one spacing forward and backward along coordinate i; the second is two spacings forward
    if it would cross the lower bound. The remaining rows are one spacing forward along each pair of coordinates.
    """
    points = state.stencil_points
    n = len(state.position)
    for row in range(1, len(points)):
        for i in range(n):
            points[row, i] = points[0, i]
    row = 2 * n + 1
    for i in range(n):
        points[2 * i + 1, i] += _STENCIL_SPACING
        can_step_backward = points[0, i] - _STENCIL_SPACING >= state.lower_bounds[i]
        points[2 * i + 2, i] += -_STENCIL_SPACING if can_step_backward else 2 * _STENCIL_SPACING
        for j in range(i):
            points[row, i] += _STENCIL_SPACING
            points[row, j] += _STENCIL_SPACING
            row += 1


@jitable
def _accept_step(state: TrustRegionState) -> None:
    """Move `state.position` to the trial point, and set the gradient and curvature from the stencil's quadratic."""
    points = state.stencil_points
    values = state.stencil_values
    n = len(state.position)
    row = 2 * n + 1
    for i in range(n):
        state.previous_step[i] = points[0, i] - state.position[i]
        state.position[i] = points[0, i]
        second_offset = points[2 * i + 2, i] - points[0, i]
        first_slope = (values[2 * i + 1] - values[0]) / _STENCIL_SPACING
        second_slope = (values[2 * i + 2] - values[0]) / second_offset
        state.curvature[i, i] = -2 * (second_slope - first_slope) / (second_offset - _STENCIL_SPACING)
        state.gradient[i] = first_slope + state.curvature[i, i] * _STENCIL_SPACING / 2
        for j in range(i):
            mixed_difference = values[row] - values[2 * i + 1] - values[2 * j + 1] + values[0]
            state.curvature[i, j] = state.curvature[j, i] = -mixed_difference / _STENCIL_SPACING**2
            row += 1


@jitable
def _propose_step(state: TrustRegionState, radius: float) -> tuple[float, float]:
    """Write a Newton step within `radius` to `state.step`, and its end to `state.stencil_points[0]`.

    Coordinates at a bound that the step would cross are held there, and the trial point stops at the first bound that
    it meets. Return the length of the truncated step, and the predicted increase of the whole step.
    """
    position = state.position
    step = state.step
    n = len(position)
    for i in range(n):
        state.is_free[i] = not _is_blocked_by_bound(state, i, state.gradient[i])
    length = 0.0
    for _ in range(n + 1):
        length = _compute_damped_step(state, radius)
        is_feasible = True
        for i in range(n):
            if state.is_free[i] and _is_blocked_by_bound(state, i, step[i]):
                state.is_free[i] = False
                is_feasible = False
        if is_feasible:
            break
    predicted_increase = 0.0
    fraction = 1.0
    for i in range(n):
        predicted_increase += state.gradient[i] * step[i] / 2
        if step[i] != 0:
            bound = state.upper_bounds[i] if step[i] > 0 else state.lower_bounds[i]
            fraction = min(fraction, (bound - position[i]) / step[i])
    for i in range(n):
        trial = position[i] + fraction * _STEP_OVERSHOOT * step[i]
        state.stencil_points[0, i] = min(max(trial, state.lower_bounds[i]), state.upper_bounds[i])
    return fraction * length, predicted_increase


@jitable
def _is_blocked_by_bound(state: TrustRegionState, i: int, direction: float) -> bool:
    """Return whether coordinate `i` is at the bound toward which the sign of `direction` points."""
    return state.position[i] <= state.lower_bounds[i] if direction < 0 else state.position[i] >= state.upper_bounds[i]


@jitable
def _compute_damped_step(state: TrustRegionState, radius: float) -> float:
    """Write the solution of (curvature + λI) step = gradient to `state.step`, and return its length.

    The damping λ is about the smallest that makes the matrix positive definite and the length at most `radius`. If the
    derivatives are not finite, the step is 0.
    """
    n = len(state.step)
    min_damping = 0.0  # no smaller damping can succeed, so those systems are not solved
    for i in range(n):
        if state.is_free[i]:
            absolute_row_sum = 0.0
            for j in range(n):
                absolute_row_sum += abs(state.curvature[i, j]) * state.is_free[j]
            min_damping = max(min_damping, -state.curvature[i, i], abs(state.gradient[i]) / radius - absolute_row_sum)
    damping = 0.0
    for _ in range(_MAX_DAMPING_TRIALS):
        if damping >= min_damping and _solve_damped_system(state, damping):
            length = 0.0
            for component in state.step:
                length = max(length, abs(component))
            if length <= radius:
                return length
        damping = max(2 * damping, _MIN_DAMPING)
    for i in range(n):
        state.step[i] = 0.0
    return 0.0


@jitable
def _solve_damped_system(state: TrustRegionState, damping: float) -> bool:
    """Solve (curvature + `damping` I) step = gradient for the free coordinates of `state.step`, and zero the others.

    Return whether the matrix is positive definite; if not, the step is invalid. Uses Gauss-Jordan elimination.
    """
    matrix = state.scratch_matrix
    step = state.step
    n = len(step)
    for i in range(n):
        step[i] = state.gradient[i] if state.is_free[i] else 0.0
        for j in range(n):
            matrix[i, j] = state.curvature[i, j] if state.is_free[i] and state.is_free[j] else 0.0
        matrix[i, i] += damping if state.is_free[i] else 1.0
    for i in range(n):
        if not matrix[i, i] > 0:
            return False
        for row in range(n):
            if row != i:
                ratio = matrix[row, i] / matrix[i, i]
                step[row] -= ratio * step[i]
                for j in range(i, n):
                    matrix[row, j] -= ratio * matrix[i, j]
    for i in range(n):
        step[i] /= matrix[i, i]
    return True
