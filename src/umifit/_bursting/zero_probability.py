"""P(Y = 0) of the telegraph model from a series, so that the recurrence can skip the tail beyond the largest count.

With a = k_on, b = k_off and K = k_syn + b, expanding (1 − p)^(b − 1) e^(bp) under the integral over p gives

    P(0) = Γ(a + b) / (Γ(b) K^a) Σ T_n,
    T_0 = 1,   T_{n+1} = (a + n) / K · (T_n − (a + n − 1) b T_{n−1} / ((n + 1) K)).

The series is asymptotic in K, so it applies where tails are long. At the negative binomial limit it is its first term.
Below, m is the mean, ρ = a / (a + b) is the on-fraction, and β = a (1 − ρ) = ρb.
"""

import math

import numpy as np

from umifit._core.models.telegraph_distribution import TelegraphParameters
from umifit._core.numerics.jit import inline_jitable, jitable
from umifit._core.numerics.simd import SIMD_WIDTH, SimdVector, fill_lanes, simd_log, simd_sum
from umifit._core.numerics.special import (
    STIRLING_THRESHOLD,
    compute_log1p_ratio_derivatives,
    compute_rising_antidifference,
)

_MAX_SERIES_TERMS = 60
_MAX_CANCELLATION_RATIO = 100.0  # the largest term divided by the sum
_MIN_ON_FRACTION = 1e-300  # keeps K finite at the negative binomial limit


@inline_jitable
def _compute_next_series_term(
    parameters: TelegraphParameters, inverse_rate: SimdVector, n: int, term: SimdVector, previous_term: SimdVector
) -> SimdVector:
    """Return T_{n+1} from `term` = T_n and `previous_term` = T_{n−1} of the series for P(0).

    `inverse_rate` is 1 / (ρK) = 1 / (m + β), which stays finite at ρ = 0.
    """
    a_plus_n = parameters.k_on + n
    previous_weight = (a_plus_n - 1.0) * (parameters.k_on * parameters.off_fraction * inverse_rate) * (1.0 / (n + 1))
    return a_plus_n * (parameters.on_fraction * inverse_rate) * (term - previous_weight * previous_term)


@jitable
def count_required_series_terms(parameters: TelegraphParameters, log_tolerance: float) -> int:
    """Return how many series terms give P(0) a relative error below e^−`log_tolerance`, or 0 if no number does.

    `parameters` are scalars. The number also suffices for all larger means.
    """
    a = parameters.k_on
    beta = parameters.k_on * parameters.off_fraction
    rho = parameters.on_fraction + _MIN_ON_FRACTION
    rate = (parameters.mean + beta) / rho
    log_tolerance = log_tolerance + max(np.log(rho / beta), 0.0)  # a small b puts weight 1 / b at p = 1
    # Chernoff's bound on the part of the integral beyond p = 1, which the series includes.
    if not (rate > a and rate - a - a * np.log(rate / a) > log_tolerance):
        return 0
    inverse_rate = 1 / (parameters.mean + beta)
    tolerance = np.exp(-log_tolerance)
    previous_term = 0.0
    term = partial_sum = max_term = 1.0
    for n in range(_MAX_SERIES_TERMS):
        previous_term, term = term, _compute_next_series_term(parameters, inverse_rate, n, term, previous_term)
        partial_sum += term
        max_term = max(max_term, abs(term))
        if abs(term) + abs(previous_term) < tolerance * partial_sum:
            return n + 1 if max_term < _MAX_CANCELLATION_RATIO * partial_sum else 0
    return 0


@jitable
def compute_log_prefactor(k_on: float, on_fraction: float, off_fraction: float) -> float:
    """Return log(Γ(a + b) / (Γ(b) b^a)) for a = k_on and b = k_off: the factor of P(0) that is free of the mean."""
    inverse_b = on_fraction / (k_on * off_fraction)
    if inverse_b > 1 / STIRLING_THRESHOLD:
        return math.lgamma(k_on + 1 / inverse_b) - math.lgamma(1 / inverse_b) + k_on * np.log(inverse_b)
    # For large b the log-gammas cancel, so use F(a) − F(0). The loop inlines the antidifference F only once.
    difference = 0.0
    for endpoint in range(2):
        antidifference = compute_rising_antidifference(fill_lanes(k_on * endpoint), fill_lanes(inverse_b))[0]
        difference = simd_sum(antidifference) / SIMD_WIDTH - difference
    return difference


@inline_jitable
def compute_log_p_zero(parameters: TelegraphParameters, log_prefactor: SimdVector, n_terms: int) -> SimdVector:
    """Return log P(Y = 0) in each SIMD lane, from `n_terms` series terms and :func:`compute_log_prefactor`'s result."""
    inverse_rate = 1.0 / (parameters.mean + parameters.k_on * parameters.off_fraction)
    previous_term = fill_lanes(0.0)
    term = partial_sum = fill_lanes(1.0)
    for n in range(n_terms):
        previous_term, term = term, _compute_next_series_term(parameters, inverse_rate, n, term, previous_term)
        partial_sum = partial_sum + term
    scaled_mean = parameters.mean / parameters.off_fraction
    log_power = scaled_mean * compute_log1p_ratio_derivatives(scaled_mean / parameters.k_on)[0]  # a log(K / b)
    return log_prefactor + simd_log(partial_sum) - log_power
