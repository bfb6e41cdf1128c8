"""The Luria-Delbrück likelihood of a linear model for log m."""

from copy import copy
from dataclasses import replace

import numpy as np

from umifit._core.numerics.profile_likelihood import LoglikPoint, compute_profile_interval, maximize_loglik
from umifit._core.numerics.pvalues import compute_loglik_threshold
from umifit._core.utils.arrays import Floats

from .cultures import CONFIDENCE_LEVEL, Cultures
from .distribution import EVENT_EQUAL, EVENT_GREATER, FIRST_DERIVATIVE_ROW, MAX_MUTATIONS, VALUE_ROW, GrowthParameters

LOG_M_RANGE = (-100.0, float(np.log(10 * MAX_MUTATIONS)))  # outside it, log-probabilities are extrapolated
LOGLIK_THRESHOLD = compute_loglik_threshold(CONFIDENCE_LEVEL)  # the log-likelihood deficit at an interval's endpoint
_PSEUDOCOUNT = 0.75  # makes Jones's formula defined for a count of 0
_MAX_LOG_PROBABILITY = -1e-15  # keeps a log-probability that has rounded to 0 usable as a divisor


class FluctuationLikelihood:
    """The likelihood of the coefficients in log m = design matrix · coefficients + log relative size.

    Attributes
    ----------
    parameter_scale
        For each coefficient, the change that alters log m by at most 1. Shape (n_coefficients,).
    """

    def __init__(self, cultures: Cultures, growth: GrowthParameters, design_matrix: Floats | None = None) -> None:
        """Prepare the likelihood for `design_matrix` (n_cultures, n_coefficients), by default an intercept only."""
        if design_matrix is None:
            design_matrix = np.ones((len(cultures), 1))
        offset = np.log(cultures.relative_size)
        # Equal cultures are evaluated once, and sorting makes those that can share a recursion consecutive.
        sort_keys = np.column_stack(
            [design_matrix, offset, cultures.plating, cultures.fitness, cultures.is_censored, cultures.counts]
        )
        _, rows, self._multiplicities = np.unique(sort_keys, axis=0, return_index=True, return_counts=True)
        self._design_matrix = design_matrix[rows]
        self._offset = offset[rows]
        self._cultures = cultures[rows]
        self._distribution = self._cultures.build_distribution(growth)
        self._counts = self._cultures.counts - self._cultures.is_censored  # Y ≥ count is the event Y > count − 1
        self._event_codes = np.where(self._cultures.is_censored, EVENT_GREATER, EVENT_EQUAL)
        self.parameter_scale = 1 / np.abs(design_matrix).max(axis=0)

    def with_fitness(self, fitness: float) -> FluctuationLikelihood:
        """Return a copy of the likelihood in which all cultures have this `fitness`."""
        likelihood = copy(self)
        likelihood._distribution = replace(self._distribution, fitness=np.full(len(self._counts), fitness))
        return likelihood

    def evaluate_loglik(self, position: Floats) -> LoglikPoint:
        """Return the log-likelihood, its gradient and minus its Hessian at the coefficients `position`."""
        matrix = self._design_matrix
        loglik, first_derivative, second_derivative = self._compute_loglik_terms(matrix @ position + self._offset)
        gradient = first_derivative @ matrix
        curvature = -(matrix.T * second_derivative) @ matrix
        return LoglikPoint(position, float(loglik.sum()), gradient, curvature)

    def find_optimum(self) -> LoglikPoint:
        """Return the maximum-likelihood point, starting from a least-squares fit to each culture's Jones estimate."""
        total_mutants = (self._cultures.counts + _PSEUDOCOUNT) / self._cultures.plating
        initial_log_m = np.log(compute_jones_estimate(total_mutants)) - self._offset
        sqrt_weights = np.sqrt(self._multiplicities)
        scaled_matrix = sqrt_weights[:, None] * self._design_matrix * self.parameter_scale
        start = self.parameter_scale * np.linalg.lstsq(scaled_matrix, sqrt_weights * initial_log_m)[0]
        return maximize_loglik(self, start, np.ones(len(start), dtype=bool))

    def compute_profile_interval(self, optimum: LoglikPoint, index: int) -> tuple[float, float, float]:
        """Return the coefficient `index` at `optimum`, and the two endpoints of its profile likelihood interval."""
        return compute_profile_interval(self, optimum, index, LOGLIK_THRESHOLD)

    def _compute_loglik_terms(self, log_m: Floats) -> Floats:
        """Return each distinct culture's log-probability and its two derivatives in `log_m`, times its multiplicity.

        The result has shape (3, n_distinct_cultures). Outside `LOG_M_RANGE`, a log-probability is extrapolated
        linearly, except that for a censored count it approaches 0 exponentially as m increases.
        """
        clipped_log_m = log_m.clip(*LOG_M_RANGE)
        terms = self._distribution.compute_log_probability(self._counts, np.exp(clipped_log_m), self._event_codes)
        excess = log_m - clipped_log_m
        if excess.any():
            saturates = (excess > 0) & self._cultures.is_censored
            slope = terms[FIRST_DERIVATIVE_ROW]
            decay_rate = slope[saturates] / np.minimum(terms[VALUE_ROW, saturates], _MAX_LOG_PROBABILITY)
            terms[VALUE_ROW, ~saturates] += (slope * excess)[~saturates]
            terms[:, saturates] *= np.exp(np.minimum(decay_rate, 0) * excess[saturates])
        return terms * self._multiplicities


def compute_jones_estimate(median: Floats) -> Floats:
    """Return Jones's approximation to m, (r − 0.693) / (log r + 0.367), for the `median` r of mutants per culture.

    The constants are log 2 and −log log 2, with their conventional rounding.
    """
    with np.errstate(divide="ignore"):
        return (median - 0.693) / (np.log(median) + 0.367)
