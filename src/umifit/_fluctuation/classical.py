"""Estimators of m that match one statistic of the counts: the fraction of zeros, the median, or the mean of z^Y."""

from collections.abc import Callable

import numpy as np
from scipy.special import bdtr, betaincinv, ndtri, wrightomega

from .cultures import CONFIDENCE_LEVEL, Cultures, MutationEstimate
from .distribution import EVENT_LESS_EQUAL, VALUE_ROW, GrowthParameters
from .likelihood import LOG_M_RANGE, compute_jones_estimate

_TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
_LEA_COULSON_CONSTANT = 1.24  # the median r solves r / m − log m = 1.24
# Hamon and Ycart's tuning: z = _PGF_ARGUMENT^(1 / (q + 1)), where q is the _PGF_QUANTILE quantile of the counts.
_PGF_ARGUMENT = 0.8
_PGF_QUANTILE = 0.1
_MAX_CENSORED_PGF_FRACTION = 1e-3  # of Σ z^Y; censored counts that contribute more would bias the estimate
_FINITE_DIFFERENCE_STEP = 1e-4  # in log m
_LOG_M_TOLERANCE = 1e-12  # of a root: near the accuracy of the probabilities


def estimate_m_from_zeros(cultures: Cultures, growth: GrowthParameters) -> MutationEstimate:
    """Estimate m by Luria and Delbrück's p0 method, with the Clopper-Pearson interval of the fraction of zeros.

    If no count is zero, only the interval is returned, with the status "no_zeros".
    """
    n_cultures = len(cultures)
    n_zeros = int(np.count_nonzero(cultures.counts == 0))
    n_positive = n_cultures - n_zeros
    max_fraction = betaincinv(n_zeros + 1, n_positive, 1 - _TAIL_PROBABILITY) if n_positive else 1
    min_fraction = betaincinv(n_zeros, n_positive + 1, _TAIL_PROBABILITY) if n_zeros else 0
    compute_zero_probability = _build_mean_pgf(cultures, growth, 0)
    low = _solve_for_m(compute_zero_probability, float(max_fraction))
    high = _solve_for_m(compute_zero_probability, float(min_fraction))
    if n_zeros == 0:
        return MutationEstimate(np.nan, low, high, "no_zeros")
    return MutationEstimate(_solve_for_m(compute_zero_probability, n_zeros / n_cultures), low, high)


def estimate_m_from_median(
    cultures: Cultures, growth: GrowthParameters, *, use_jones_formula: bool = False
) -> MutationEstimate:
    """Estimate m from the median count, with the interval that two order statistics give for the median.

    Lea and Coulson's formula, or Jones's with `use_jones_formula`, is used where its assumptions hold. Otherwise the
    estimate is the m whose exact distribution has the observed median. It is NaN if the median is below 1 or censored.
    """
    n_cultures = len(cultures)
    distribution = cultures.build_distribution(growth)
    relative_size = cultures.relative_size
    lower_bounds = np.sort(cultures.counts)
    upper_bounds = np.sort(np.where(cultures.is_censored, np.inf, cultures.counts))

    def match_median(*counts: float) -> float:
        """Return the m at which P(Y ≤ count), averaged over `counts` and the cultures, is ½."""
        if not 0 <= max(counts) < np.inf:
            return max(*counts, 0)

        def compute_mean_cdf(m: float) -> float:
            """Return P(Y ≤ count) at `m`, averaged over `counts` and the cultures."""
            results = (distribution.compute_log_probability(y, m * relative_size, EVENT_LESS_EQUAL) for y in counts)
            return np.mean([np.exp(result[VALUE_ROW]) for result in results])

        return _solve_for_m(compute_mean_cdf, 0.5)

    # The rank, from either end, of the order statistics that bound the median; 0 if there are too few cultures.
    rank = np.count_nonzero(bdtr(np.arange(n_cultures), n_cultures, 0.5) <= _TAIL_PROBABILITY)
    low = match_median(lower_bounds[rank - 1] - 1) if rank else 0
    high = match_median(upper_bounds[-rank]) if rank else np.inf
    median = float(np.median(lower_bounds))
    if median < 1:
        return MutationEstimate(np.nan, low, high, "median_zero")
    if median != np.median(upper_bounds):
        return MutationEstimate(np.nan, low, high, "median_censored")
    are_cultures_equal = np.ptp(relative_size) == np.ptp(cultures.plating) == 0
    is_basic_model = growth == GrowthParameters() and (cultures.fitness == 1).all() and are_cultures_equal
    if is_basic_model and use_jones_formula:
        m = float(np.median(compute_jones_estimate(lower_bounds / cultures.plating[0])))
    elif is_basic_model and cultures.plating[0] == 1:
        m = median / float(wrightomega(np.log(median) + _LEA_COULSON_CONSTANT))
    else:
        m = match_median(np.ceil(median) - 1, np.floor(median))
    return MutationEstimate(m, low, high)


def estimate_m_from_pgf(cultures: Cultures, growth: GrowthParameters) -> MutationEstimate:
    """Estimate m by Hamon and Ycart's method, which matches the mean of z^Y, with a Wald interval for log m.

    The status is "too_censored", with no estimate, if censored counts contribute appreciably to that mean.
    """
    if not cultures.counts.any():
        return estimate_m_from_zeros(cultures, growth)  # the same estimator at z = 0, which has an interval for m = 0
    z = _PGF_ARGUMENT ** (1 / float(np.quantile(cultures.counts, _PGF_QUANTILE) + 1))
    powers = z**cultures.counts
    if powers[cultures.is_censored].sum() > _MAX_CENSORED_PGF_FRACTION * powers.sum():
        return MutationEstimate(status="too_censored")
    compute_mean_pgf = _build_mean_pgf(cultures, growth, z)
    m = _solve_for_m(compute_mean_pgf, powers.mean())

    distribution = cultures.build_distribution(growth)
    first_moments = np.exp(distribution.compute_log_pgf(z, m * cultures.relative_size))
    second_moments = np.exp(distribution.compute_log_pgf(z * z, m * cultures.relative_size))
    total_sd = np.sqrt((second_moments - first_moments**2).sum())
    step = _FINITE_DIFFERENCE_STEP
    slope = (compute_mean_pgf(m * np.exp(-step)) - compute_mean_pgf(m * np.exp(step))) / (2 * step)
    half_width = ndtri(1 - _TAIL_PROBABILITY) * total_sd / (len(cultures) * slope)
    return MutationEstimate(m, m * np.exp(-half_width), m * np.exp(half_width))


def _build_mean_pgf(cultures: Cultures, growth: GrowthParameters, z: float) -> Callable[[float], float]:
    """Return the function that maps m to E[z^Y], averaged over `cultures`."""
    distribution = cultures.build_distribution(growth)
    relative_size = cultures.relative_size
    return lambda m: float(np.exp(distribution.compute_log_pgf(z, m * relative_size)).mean())


def _solve_for_m(function: Callable[[float], float], target: float) -> float:
    """Return the m at which `function`, which decreases from 1 to 0, equals `target`; infinity beyond `LOG_M_RANGE`."""
    from scipy.optimize import brentq

    min_log_m, max_log_m = LOG_M_RANGE
    if target >= 1:
        return 0.0
    if target <= 0 or function(np.exp(max_log_m)) > target:
        return np.inf
    root = brentq(lambda log_m: function(np.exp(log_m)) - target, min_log_m, max_log_m, xtol=_LOG_M_TOLERANCE)
    return float(np.exp(root))
