"""P-values from cumulants and likelihood ratios, and their combination and adjustment, which skip NaN."""

import numpy as np
from scipy.special import chdtrc, chdtri, gammaln, ndtr

from umifit._core.utils.arrays import Floats, Ints

_MIN_JUMP_SIZE = 1e-3  # in standard deviations; with smaller jumps the distribution is practically normal
# In units of the skewness. ½ suits a count of events and 0 a continuous statistic; our statistics lie between.
_CONTINUITY_CORRECTION = 0.35
_MIN_JUMP_SKEWNESS_RATIO = 1.05  # keeps some jumps toward the short tail, which would otherwise end abruptly
_MIN_SADDLEPOINT = 1e-4  # closer to 0, the correction log(u / w) / w cancels, and its limit is used


def compute_upper_tail_pvalue(
    deviation: Floats, variance: Floats, third_cumulant: Floats, fourth_cumulant: Floats
) -> Floats:
    """Approximate P(T − E T ≥ `deviation`) elementwise, for a statistic T with the given cumulants.

    Sums over sparse counts are dominated by a few rare events, where a normal approximation is wrong by orders of
    magnitude. So T is matched to h (N₊ − N₋), with a jump size h and Poisson N₊ and N₋, whose saddlepoint has a closed
    form. The tail is Barndorff-Nielsen's r* = w + log(u / w) / w, with a continuity correction.
    """
    skewness = third_cumulant / variance**1.5
    excess_kurtosis = fourth_cumulant / variance**2
    jump_size = np.sqrt(np.maximum(excess_kurtosis, (_MIN_JUMP_SKEWNESS_RATIO * skewness) ** 2) + _MIN_JUMP_SIZE**2)
    up_rate = (1 + skewness / jump_size) / (2 * jump_size**2)
    down_rate = (1 - skewness / jump_size) / (2 * jump_size**2)
    centered_jumps = (deviation / np.sqrt(variance) - _CONTINUITY_CORRECTION * np.abs(skewness)) / jump_size
    net_jumps = centered_jumps + up_rate - down_rate

    # The second derivative of the cumulant generating function at the saddlepoint.
    tilted_variance = np.sqrt(net_jumps**2 + 4 * up_rate * down_rate)
    numerator = tilted_variance + np.abs(net_jumps)
    saddlepoint = np.where(net_jumps > 0, np.log(numerator / (2 * up_rate)), -np.log(numerator / (2 * down_rate)))
    rate_function = (
        saddlepoint * centered_jumps
        - up_rate * (np.expm1(saddlepoint) - saddlepoint)
        - down_rate * (np.expm1(-saddlepoint) + saddlepoint)
    )
    w = np.sign(saddlepoint) * np.sqrt(2 * np.abs(rate_function))
    u = 2 * np.sinh(saddlepoint / 2) * np.sqrt(tilted_variance)
    is_central = np.abs(saddlepoint) < _MIN_SADDLEPOINT
    nonzero_w = np.where(is_central, 1, w)
    correction = np.log(np.where(is_central, 1, u) / nonzero_w) / nonzero_w
    return ndtr(-(w + np.where(is_central, skewness / 6, correction)))


def compute_two_sided_pvalue(
    deviation: Floats, variance: Floats, third_cumulant: Floats, fourth_cumulant: Floats
) -> Floats:
    """Return twice the smaller tail probability, at most 1, of a statistic that is `deviation` above its mean."""
    upper_tail = compute_upper_tail_pvalue(deviation, variance, third_cumulant, fourth_cumulant)
    lower_tail = compute_upper_tail_pvalue(-deviation, variance, -third_cumulant, fourth_cumulant)
    return np.minimum(2 * np.minimum(upper_tail, lower_tail), 1)


def compute_lrt_pvalue(loglik_increase: Floats) -> Floats:
    """Return the χ²₁ p-value of a likelihood ratio test, from the `loglik_increase` due to one more parameter."""
    return chdtrc(1, 2 * np.maximum(loglik_increase, 0))


def compute_boundary_lrt_pvalue(loglik_increase: Floats, n_parameters: Ints | int = 1) -> Floats:
    """Return the p-value of a likelihood ratio test of `n_parameters` independent parameters at their boundaries.

    The null distribution of twice the `loglik_increase` is a mixture of χ² distributions whose degrees of freedom are
    Binomial(`n_parameters`, ½), which is ½χ²₀ + ½χ²₁ for one parameter.
    """
    n = np.asarray(n_parameters)
    statistic = 2 * loglik_increase.clip(0)
    pvalues = 0 * loglik_increase  # propagates NaN
    for k in range(1, n.max() + 1):
        weight = np.exp(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1) - n * np.log(2))
        pvalues = pvalues + weight * chdtrc(k, statistic)
    return np.where(loglik_increase <= 0, 1, pvalues.clip(max=1))


def compute_loglik_threshold(confidence_level: float) -> float:
    """Return the log-likelihood deficit at the ends of a profile interval: 1.92 for a `confidence_level` of 0.95."""
    return float(chdtri(1, 1 - confidence_level) / 2)


def compute_simes_pvalue(pvalues: Floats) -> Floats:
    """Combine each row of `pvalues` into a p-value for the joint null hypothesis (Simes 1986), skipping NaN."""
    n_tests = np.isfinite(pvalues).sum(axis=1, keepdims=True)
    ranks = np.arange(1, pvalues.shape[1] + 1)
    return np.fmin.reduce(np.sort(pvalues, axis=1) * n_tests / ranks, axis=1)


def adjust_pvalues(pvalues: Floats) -> Floats:
    """Return Benjamini-Hochberg adjusted `pvalues`. NaN entries stay NaN, and do not count as tests."""
    from scipy.stats import false_discovery_control  # slow to import

    adjusted = pvalues.copy()
    is_tested = np.isfinite(pvalues)
    if is_tested.any():
        adjusted[is_tested] = false_discovery_control(pvalues[is_tested])
    return adjusted
