"""Maximum-likelihood fits in which the mutants' fitness is estimated too.

With large counts, the likelihood of m and fitness has a curved ridge whose width can be 1e-6 of its length. A joint
optimizer cannot follow it, so the coefficients of log m are optimized separately at each fitness.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from umifit._core.numerics.profile_likelihood import LoglikPoint, find_interval_endpoint, make_interval_estimate

from .distribution import FITNESS_RANGE
from .likelihood import LOGLIK_THRESHOLD, FluctuationLikelihood

_LOG_FITNESS_BOUNDS = np.log(FITNESS_RANGE[0]), np.log(FITNESS_RANGE[1])
_LOG_FITNESS_TOLERANCE = 1e-7  # about the precision to which rounding errors determine an argmax
_LOW_PRECISION_TOLERANCE = 1e-4  # in log fitness, where only the value of the maximum is used
_ENDPOINT_TOLERANCE = 1e-9  # in log fitness; a root is better determined than an argmax
_TIE_TOLERANCE = 1e-9  # the optimizer's error: a bound whose value is this close to the maximum counts as the argmax
_INFINITE_BOUND_SENTINEL = 1e6  # replaces an infinite endpoint of a coefficient, which the optimizer cannot take


class FitnessProfileLikelihood:
    """The profile likelihood of one fitness that all cultures share.

    Attributes
    ----------
    optimum
        The maximum over the coefficients of log m and over fitness.
    fitness
        The fitness at that maximum.
    is_at_bound
        Whether that fitness is an end of `FITNESS_RANGE`.
    """

    def __init__(self, likelihood: FluctuationLikelihood) -> None:
        """Maximize `likelihood` over its coefficients and over fitness."""
        self._likelihood = likelihood
        self._fits: dict[float, tuple[FluctuationLikelihood, LoglikPoint]] = {}  # by log fitness
        self._best_log_fitness = _find_bounded_argmax(
            self._compute_profile_loglik, *_LOG_FITNESS_BOUNDS, _LOG_FITNESS_TOLERANCE
        )
        _, self.optimum = self._fit_at_log_fitness(self._best_log_fitness)
        self.fitness = float(np.exp(self._best_log_fitness))
        self.is_at_bound = self._best_log_fitness in _LOG_FITNESS_BOUNDS

    def compute_fitness_interval(self) -> tuple[float, float, float]:
        """Return the fitness and its two profile endpoints. An endpoint outside `FITNESS_RANGE` is 0 or infinite."""
        log_low, log_high = map(self._find_log_fitness_endpoint, _LOG_FITNESS_BOUNDS)
        low = 0.0 if log_low in _LOG_FITNESS_BOUNDS else np.exp(log_low)
        high = np.inf if log_high in _LOG_FITNESS_BOUNDS else np.exp(log_high)
        return self.fitness, low, high

    def compute_profile_interval(self, index: int) -> tuple[float, float, float]:
        """Return the coefficient `index` and its two profile endpoints, with fitness as a nuisance parameter."""
        log_low, log_high = map(self._find_log_fitness_endpoint, _LOG_FITNESS_BOUNDS)
        low = self._find_coefficient_endpoint(index, -1, log_low, log_high)
        high = self._find_coefficient_endpoint(index, 1, log_low, log_high)
        return make_interval_estimate(self.optimum.parameters[index], low, high)

    def _fit_at_log_fitness(self, log_fitness: float) -> tuple[FluctuationLikelihood, LoglikPoint]:
        """Return the likelihood at a fixed `log_fitness`, and its maximum over the coefficients. Both are cached."""
        if log_fitness not in self._fits:
            likelihood = self._likelihood.with_fitness(np.exp(log_fitness))
            self._fits[log_fitness] = (likelihood, likelihood.find_optimum())
        return self._fits[log_fitness]

    def _compute_profile_loglik(self, log_fitness: float) -> float:
        """Return the log-likelihood at `log_fitness`, maximized over the coefficients."""
        _, optimum = self._fit_at_log_fitness(log_fitness)
        return optimum.loglik

    def _compute_threshold_slack(self, log_fitness: float) -> float:
        """Return how far the profile at `log_fitness` lies above the confidence region's threshold; negative below."""
        return LOGLIK_THRESHOLD - (self.optimum.loglik - self._compute_profile_loglik(log_fitness))

    def _find_log_fitness_endpoint(self, bound: float) -> float:
        """Return the profile endpoint of log fitness between the estimate and `bound`, or `bound` if there is none."""
        from scipy.optimize import brentq

        if self._compute_threshold_slack(bound) >= 0:
            return bound

        def compute_root_excess(log_fitness: float) -> float:
            """Return √(log-likelihood deficit) − √threshold, which is nearly linear in `log_fitness`."""
            deficit = abs(LOGLIK_THRESHOLD - self._compute_threshold_slack(log_fitness))
            return np.sqrt(deficit) - np.sqrt(LOGLIK_THRESHOLD)

        return brentq(compute_root_excess, self._best_log_fitness, bound, xtol=_ENDPOINT_TOLERANCE)

    def _find_coefficient_endpoint(
        self, index: int, side: int, min_log_fitness: float, max_log_fitness: float
    ) -> float:
        """Return the lowest (`side` −1) or highest (`side` 1) value of coefficient `index` in the confidence region.

        The region spans `min_log_fitness` to `max_log_fitness`. The result is infinite if it is unbounded on that side.
        """

        @cache
        def compute_signed_endpoint(log_fitness: float) -> float:
            """Return `side` times the coefficient's endpoint at a fixed `log_fitness`, capped at the sentinel."""
            likelihood, optimum = self._fit_at_log_fitness(log_fitness)
            slack = self._compute_threshold_slack(log_fitness)
            return min(side * find_interval_endpoint(likelihood, optimum, index, slack, side), _INFINITE_BOUND_SENTINEL)

        if compute_signed_endpoint(self._best_log_fitness) == _INFINITE_BOUND_SENTINEL:
            return side * np.inf
        log_fitness = _find_bounded_argmax(
            compute_signed_endpoint, min_log_fitness, max_log_fitness, _LOW_PRECISION_TOLERANCE
        )
        signed_endpoint = compute_signed_endpoint(log_fitness)
        return side * (np.inf if signed_endpoint == _INFINITE_BOUND_SENTINEL else signed_endpoint)


def _find_bounded_argmax(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    """Return the argmax of a unimodal `function` on [`low`, `high`] to within `tolerance`, or exactly at a bound."""
    from scipy.optimize import minimize_scalar

    argmax = minimize_scalar(lambda x: -function(x), bounds=(low, high), options={"xatol": tolerance}).x
    # Brent's method never evaluates the bounds themselves.
    nearest_bound = low if argmax - low < high - argmax else high
    is_near_bound = abs(argmax - nearest_bound) < 10 * _LOW_PRECISION_TOLERANCE
    if is_near_bound and function(nearest_bound) >= function(argmax) - _TIE_TOLERANCE:
        return nearest_bound
    return argmax
