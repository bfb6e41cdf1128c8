"""The posterior distribution of m, by quadrature over log m."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from umifit._core.numerics.profile_likelihood import ConvergenceError
from umifit._core.utils.arrays import Floats

from .cultures import CONFIDENCE_LEVEL, Cultures, MutationEstimate
from .distribution import MAX_MUTATIONS, GrowthParameters
from .likelihood import FluctuationLikelihood

type _LogMFunction = Callable[[Floats], Floats]  # an elementwise function of log m

_M_BOUNDS = (1e-30, MAX_MUTATIONS)
# 95% of the default prior lies between 0.001 and 8,000.
_DEFAULT_PRIOR_MEDIAN = 3.0
_DEFAULT_PRIOR_LOG_SD = 4.0
_SUPPORT_MARGIN = 1e-14  # relative; keeps exp(log m) inside the prior's support despite rounding
_MIN_CURVATURE = 1e-100  # keeps the standard error of a flat likelihood finite
_INITIAL_KNOT_OFFSETS = np.array([-8, -4, -2, 0, 2, 4, 8])  # in standard errors from the maximum likelihood
_PRIOR_GRID_PROBABILITIES = np.array([1e-14, 1e-6, 0.01, 0.5, 0.99, 1 - 1e-6, 1 - 1e-14])
_REPORTED_PROBABILITIES = np.array([0.5, (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
_DENSITY_TOLERANCE = 1e-6  # of the interpolated posterior density, relative to its maximum
_LOG_DENSITY_CUTOFF = 30.0  # the log-density is ignored where it is further than this below its maximum
_MIN_KNOT_SPACING = 1e-6  # in log m; in a narrower subinterval, the error estimate is mostly rounding error
_SUBDIVISION_FRACTIONS = np.linspace(0, 1, 32, endpoint=False)
_N_QUADRATURE_NODES = 8001
_MAX_SPLINE_REFINEMENTS = 60


class Prior(Protocol):
    """A frozen continuous SciPy distribution of m. Its methods take and return a scalar or an array."""

    def support(self) -> tuple[Any, Any]:
        """Return the lower and the upper bound of m."""

    def logpdf(self, m: Any, /) -> Any:
        """Return the log-density at `m`."""

    def cdf(self, m: Any, /) -> Any:
        """Return the probability of values up to `m`."""

    def ppf(self, probability: Any, /) -> Any:
        """Return the quantile at `probability`."""


def create_default_prior() -> Prior:
    """Return the default prior of m, a wide log-normal distribution."""
    from scipy.stats import lognorm

    return lognorm(_DEFAULT_PRIOR_LOG_SD, scale=_DEFAULT_PRIOR_MEDIAN)


def estimate_m_from_posterior(cultures: Cultures, growth: GrowthParameters, prior: Prior) -> MutationEstimate:
    """Return the posterior median of m under `prior`, with its equal-tailed credible interval."""
    m_bounds = np.clip(prior.support(), *_M_BOUNDS)
    min_m, max_m = m_bounds

    def compute_log_prior(log_m: Floats) -> Floats:
        """Return the prior log-density of log m, which includes the Jacobian."""
        with np.errstate(all="ignore"):
            m = np.exp(log_m).clip(min_m * (1 + _SUPPORT_MARGIN), max_m * (1 - _SUPPORT_MARGIN))
            return prior.logpdf(m) + log_m

    likelihood = FluctuationLikelihood(cultures, growth)
    optimum = likelihood.find_optimum()
    standard_error = min(abs(optimum.curvature[0, 0] + _MIN_CURVATURE) ** -0.5, 1)
    knots = np.r_[np.log(m_bounds), optimum.parameters[0] + standard_error * _INITIAL_KNOT_OFFSETS]
    knots = np.unique(knots.clip(*np.log(m_bounds)))
    prior_quantiles = np.log(prior.ppf(_PRIOR_GRID_PROBABILITIES).clip(min_m, max_m))
    interpolate_loglik, grid = _build_loglik_spline(likelihood, compute_log_prior, knots, prior_quantiles)

    for _ in range(2):  # shrink the grid to the range where the density is not negligible
        log_density = interpolate_loglik(grid) + compute_log_prior(grid)
        retained = np.flatnonzero(log_density > log_density.max() - _LOG_DENSITY_CUTOFF)
        first_index = max(retained[0] - 1, 0)
        last_index = min(retained[-1] + 1, len(grid) - 1)
        grid = np.linspace(grid[first_index], grid[last_index], _N_QUADRATURE_NODES)
    log_density = interpolate_loglik(grid) + compute_log_prior(grid)
    density = np.exp(log_density - log_density.max())
    # Below `min_m`, the likelihood is constant.
    mass_below_bound = np.exp(interpolate_loglik(np.log(min_m)) - log_density.max()) * prior.cdf(min_m)
    cumulative_mass = mass_below_bound + np.r_[0, np.cumsum(density[1:] + density[:-1])] * (grid[1] - grid[0]) / 2
    log_quantiles = np.interp(cumulative_mass[-1] * _REPORTED_PROBABILITIES, cumulative_mass, grid)
    return MutationEstimate(*np.exp(log_quantiles))


def _build_loglik_spline(
    likelihood: FluctuationLikelihood, compute_log_prior: _LogMFunction, new_knots: Floats, prior_quantiles: Floats
) -> tuple[_LogMFunction, Floats]:
    """Interpolate the log-likelihood in log m, adding knots until it is accurate wherever the posterior has mass.

    `new_knots` are the initial knots. Return the interpolant and a grid of log m that resolves the posterior; the grid
    includes `prior_quantiles`, so that it cannot miss a narrow prior. The cubic Hermite spline uses values and slopes,
    and the second derivatives estimate its error. Raise `ConvergenceError` if the refinement does not end.
    """
    from scipy.interpolate import CubicHermiteSpline

    evaluations = np.empty((0, 4))  # columns: log m, the log-likelihood, and its first and second derivatives
    for _ in range(_MAX_SPLINE_REFINEMENTS):
        points = [likelihood.evaluate_loglik(np.array([knot])) for knot in new_knots]
        new_rows = [(point.parameters[0], point.loglik, point.gradient[0], -point.curvature[0, 0]) for point in points]
        evaluations = np.vstack([evaluations, new_rows])
        knots, loglik, slope, second_derivative = evaluations[np.argsort(evaluations[:, 0])].T
        spline = CubicHermiteSpline(knots, loglik, slope)
        widths = np.diff(knots)
        cubic, quadratic = spline.c[:2]
        left_mismatch = np.abs(2 * quadratic - second_derivative[:-1])
        right_mismatch = np.abs(6 * cubic * widths + 2 * quadratic - second_derivative[1:])
        errors = (left_mismatch + right_mismatch) * widths**2 / 64

        subdivisions = knots[:-1, None] + widths[:, None] * _SUBDIVISION_FRACTIONS
        grid = np.unique(np.r_[subdivisions.ravel(), knots[-1], prior_quantiles])
        log_prior = compute_log_prior(grid)
        # An upper bound on the log-posterior in each subinterval. The likelihood is unimodal, so between two knots it
        # is highest at one of them.
        max_log_prior = np.maximum.reduceat(log_prior, grid.searchsorted(knots[:-1]))
        upper_bounds = np.maximum(loglik[:-1], loglik[1:]) + max_log_prior
        # A lower bound on the maximum of the log-posterior, from the grid and from the knots.
        grid_bound = (spline(grid) + log_prior - errors[_locate_subintervals(knots, grid)]).max()
        mode_lower_bound = max(grid_bound, (loglik + log_prior[grid.searchsorted(knots)]).max())
        with np.errstate(divide="ignore"):
            log_error_ratio = np.log(errors / _DENSITY_TOLERANCE) + np.minimum(upper_bounds - mode_lower_bound, 0)
        needs_refinement = (log_error_ratio > 0) & (widths > _MIN_KNOT_SPACING)
        if not needs_refinement.any():
            return _clip_spline_overshoot(spline, knots, loglik, errors), grid
        new_knots = (knots[:-1] + widths / 2)[needs_refinement]
    raise ConvergenceError


def _locate_subintervals(knots: Floats, log_m: Floats) -> np.ndarray:
    """Return the index of the subinterval of the sorted `knots` that contains each `log_m`, or of the nearest one."""
    return (knots.searchsorted(log_m, "right") - 1).clip(0, len(knots) - 2)


def _clip_spline_overshoot(spline: _LogMFunction, knots: Floats, values: Floats, errors: Floats) -> _LogMFunction:
    """Return `spline`, capped at the larger of its two knots' `values` in each subinterval whose error exceeds 1."""
    max_values = np.where(errors > 1, np.maximum(values[:-1], values[1:]), np.inf)
    return lambda log_m: np.minimum(spline(log_m), max_values[_locate_subintervals(knots, log_m)])
