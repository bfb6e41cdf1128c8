"""Maximization of a smooth log-likelihood with few parameters, and profile intervals whose ends may be infinite."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from umifit._core.utils.arrays import Bools, Floats

_LOGLIK_TOLERANCE = 1e-9  # a Newton step with a smaller predicted increase is the last
_LOGLIK_ROUNDING_ERROR = 1e3 * _LOGLIK_TOLERANCE  # a smaller increase can be lost in rounding a large log-likelihood
_MIN_RELATIVE_CURVATURE = 1e-13  # relative to the largest eigenvalue; smaller ones are rounding error
_MIN_CURVATURE = 1e-100  # prevents division by zero on a flat log-likelihood
_MAX_INITIAL_STEP = 2.0  # in units of `parameter_scale`
_MAX_PROFILE_DISTANCE = 100.0  # in units of `parameter_scale`; an interval that extends this far is unbounded
_ENDPOINT_TOLERANCE = 1e-5  # in log-likelihood, at the end of an interval
_MAX_WARM_START_DEFICIT = 4  # in thresholds; a profile point with a larger deficit is a poor start for the next
_MAX_STEPS = 200


class ConvergenceError(RuntimeError):
    """An iteration did not converge within its maximum number of steps."""


@dataclass(frozen=True)
class LoglikPoint:
    """A log-likelihood and its first two derivatives at one vector of n parameters."""

    parameters: Floats  # (n,)
    loglik: float
    gradient: Floats  # (n,)
    curvature: Floats  # (n, n): the negative Hessian


class LoglikSurface(Protocol):
    """A twice differentiable log-likelihood of n parameters."""

    parameter_scale: Floats  # (n,): for each parameter, a change that alters the model appreciably

    def evaluate_loglik(self, parameters: Floats, /) -> LoglikPoint:
        """Return the log-likelihood, its gradient and its curvature at `parameters`."""


def maximize_loglik(surface: LoglikSurface, start: Floats, is_free: Bools) -> LoglikPoint:
    """Return the maximum of `surface` over the parameters that `is_free` marks, by Newton's method from `start`.

    If the supremum lies at infinity, return a finite point whose log-likelihood is within rounding error of it.
    Raise ConvergenceError after `_MAX_STEPS` steps.
    """
    point = surface.evaluate_loglik(start)
    if not is_free.any():
        return point
    max_step_length = _MAX_INITIAL_STEP
    for _ in range(_MAX_STEPS):
        step = _solve_newton_system(point, point.gradient, is_free, surface.parameter_scale)
        predicted_increase = float(step @ point.gradient / 2)
        step_length = np.abs(step / surface.parameter_scale).max()
        if predicted_increase < _LOGLIK_TOLERANCE:
            # The last step is not evaluated, so it is taken only if it is short.
            parameters = point.parameters + step * (step_length < 1)
            return replace(point, parameters=parameters, loglik=point.loglik + predicted_increase)
        trial = surface.evaluate_loglik(point.parameters + step * min(max_step_length / step_length, 1))
        if trial.loglik > point.loglik - _LOGLIK_TOLERANCE:
            point = trial
            if step_length > max_step_length:
                max_step_length *= 2
        elif predicted_increase < _LOGLIK_ROUNDING_ERROR:
            return point
        else:
            max_step_length = min(max_step_length, step_length) / 4
    raise ConvergenceError


def compute_profile_interval(
    surface: LoglikSurface, optimum: LoglikPoint, index: int, loglik_threshold: float
) -> tuple[float, float, float]:
    """Return the estimate of parameter `index`, and the lower and upper ends of its profile likelihood interval.

    At the ends, the profile is `loglik_threshold` below `optimum`. An infinite end replaces the estimate, as in
    :func:`make_interval_estimate`.
    """
    low = find_interval_endpoint(surface, optimum, index, loglik_threshold, -1)
    high = find_interval_endpoint(surface, optimum, index, loglik_threshold, 1)
    return make_interval_estimate(optimum.parameters[index], low, high)


def make_interval_estimate(estimate: float, low: float, high: float) -> tuple[float, float, float]:
    """Return `(estimate, low, high)`, with the estimate replaced by an infinite end, or by NaN if both are infinite."""
    if np.isinf([low, high]).any():
        estimate = float(low) + float(high)
    return float(estimate), low, high


def find_interval_endpoint(
    surface: LoglikSurface, optimum: LoglikPoint, index: int, loglik_threshold: float, direction: int
) -> float:
    """Return the value of parameter `index` at which its profile likelihood is `loglik_threshold` below `optimum`.

    `direction` is −1 for the lower end and 1 for the upper. The result is ±∞ if the profile never decreases that far.
    The search is Newton's method, safeguarded by bisection, on the square root of the log-likelihood deficit, which is
    nearly linear in the distance from the optimum. Raise ConvergenceError after `_MAX_STEPS` steps.
    """
    estimate = float(optimum.parameters[index])
    if loglik_threshold < 2 * _ENDPOINT_TOLERANCE:
        return estimate
    is_nuisance = np.arange(len(optimum.parameters)) != index
    scale = surface.parameter_scale[index]
    max_distance = _MAX_PROFILE_DISTANCE * scale + 2 * abs(estimate)

    def compute_tangent(point: LoglikPoint) -> Floats:
        """Return the derivative of all parameters along the profile at `point`, with respect to parameter `index`."""
        return ~is_nuisance - _solve_newton_system(point, point.curvature[index], is_nuisance, surface.parameter_scale)

    profile_curvature = abs(optimum.curvature[index] @ compute_tangent(optimum)) + _MIN_CURVATURE
    distance = min(np.sqrt(2 * loglik_threshold / profile_curvature), _MAX_INITIAL_STEP * scale, max_distance)
    # These two distances from the estimate bracket the endpoint.
    inside_distance = 0.0
    outside_distance = np.inf
    warm_start = optimum
    for _ in range(_MAX_STEPS):
        value = estimate + direction * distance
        start = warm_start.parameters + compute_tangent(warm_start) * (value - warm_start.parameters[index])
        point = maximize_loglik(surface, start, is_nuisance)
        deficit = max(optimum.loglik - point.loglik, 0)
        if deficit < loglik_threshold:
            if distance >= max_distance:
                return direction * np.inf
            inside_distance = distance
        else:
            outside_distance = distance
        if deficit < _MAX_WARM_START_DEFICIT * loglik_threshold:
            warm_start = point

        slope = -direction * point.gradient[index]
        if slope > 0 and deficit > _LOGLIK_TOLERANCE:
            step = 2 * (np.sqrt(loglik_threshold * deficit) - deficit) / slope
        else:
            step = np.inf
        if abs(deficit - loglik_threshold) < _ENDPOINT_TOLERANCE:
            return float(value + direction * step)  # the error after this last step is of the order of its square
        distance += step
        expansion_limit = 2 * inside_distance + _MAX_INITIAL_STEP * scale
        if not inside_distance < distance < min(outside_distance, expansion_limit):
            distance = min((inside_distance + outside_distance) / 2, expansion_limit)
        distance = min(distance, max_distance)
    raise ConvergenceError


def _solve_newton_system(point: LoglikPoint, right_hand_side: Floats, is_free: Bools, scale: Floats) -> Floats:
    """Solve `point.curvature @ x = right_hand_side` for the parameters that `is_free` marks; the rest of x is 0.

    The curvature is first made positive definite: in units of `scale`, its eigenvalues become their absolute values.
    """
    solution = np.zeros(len(is_free))
    if is_free.any():
        scale = scale[is_free]
        eigenvalues, eigenvectors = np.linalg.eigh(point.curvature[is_free][:, is_free] * scale * scale[:, None])
        eigenvalues = np.abs(eigenvalues)
        eigenvalues = np.maximum(eigenvalues, _MIN_RELATIVE_CURVATURE * eigenvalues.max() + _MIN_CURVATURE)
        solution[is_free] = scale * (eigenvectors @ ((scale * right_hand_side[is_free]) @ eigenvectors / eigenvalues))
    return solution
