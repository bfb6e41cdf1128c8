"""Probabilities of the negative binomial distribution with mean μ and variance μ + φμ², for any φ ≥ 0."""

import numpy as np
from scipy import special

from umifit._core.numerics.jit import kernel
from umifit._core.numerics.special import compute_log1p_ratio, compute_log_rising_product
from umifit._core.utils.arrays import Floats

_MAX_SERIES_TERMS = 1000  # summing this many terms costs as much as an incomplete beta function
_MIN_TAIL_BY_COMPLEMENT = 1e-3  # a smaller upper tail would lose too many digits as 1 − P(Y ≤ y)
_MIN_LOG_FIRST_TERM = -600  # a series that starts from a smaller P(0) risks underflow
_SERIES_TOLERANCE = 1e-17  # relative; a smaller term does not change a sum in double precision


def compute_nb_log_pmf(counts: Floats, mean: Floats, dispersion: Floats) -> Floats:
    """Compute the negative binomial log P(Y = y) for arguments that broadcast together, with mean μ > 0.

    The formula is Σ_{j<y} log(1 + jφ) − log y! + y log(μ / (1 + φμ)) − log(1 + φμ) / φ.
    """
    phi_mu = dispersion * mean
    counts, dispersion = np.broadcast_arrays(counts, dispersion)
    count_terms = np.zeros(counts.shape)
    exceeds_one = (counts != 0) & (counts != 1)  # or is NaN, which must propagate
    log_rising_product = compute_log_rising_product(counts[exceeds_one], dispersion[exceeds_one])
    count_terms[exceeds_one] = log_rising_product - special.gammaln(counts[exceeds_one] + 1)
    return count_terms + counts * np.log(mean / (1 + phi_mu)) - mean * compute_log1p_ratio(phi_mu)


def compute_nb_tails(counts: Floats, mean: Floats, dispersion: Floats) -> tuple[Floats, Floats]:
    """Compute the negative binomial P(Y < y) and P(Y > y) for arguments that broadcast together."""
    counts, mean, dispersion = (
        np.array(values, np.float64, order="C") for values in np.broadcast_arrays(counts, mean, dispersion)
    )
    log_p_zero = -mean * compute_log1p_ratio(dispersion * mean)
    lower_tail = np.zeros(counts.shape)
    upper_tail = -np.expm1(log_p_zero)
    n_unresolved = _sum_nb_tail_series(
        *(values.ravel() for values in (counts, mean, dispersion, log_p_zero, lower_tail, upper_tail))
    )
    if n_unresolved:
        mask = np.isnan(lower_tail)
        lower_tail[mask] = compute_nb_cdf(counts[mask] - 1, mean[mask], dispersion[mask])
        mask = np.isnan(upper_tail)
        upper_tail[mask] = compute_nb_cdf(counts[mask], mean[mask], dispersion[mask], upper=True)
    return lower_tail, upper_tail


def compute_nb_cdf(counts: Floats, mean: Floats, dispersion: Floats, *, upper: bool = False) -> Floats:
    """Compute the negative binomial P(Y ≤ y), or P(Y > y) if `upper`, for y ≥ 0 and arguments that broadcast."""
    counts, mean, dispersion = np.broadcast_arrays(counts, mean, dispersion)
    phi_mu = dispersion * mean
    probability = np.empty(counts.shape)

    mask = dispersion == 0
    incomplete_gamma = special.gammainc if upper else special.gammaincc
    probability[mask] = incomplete_gamma(counts[mask] + 1, mean[mask])

    # The beta function gets the smaller of p = φμ / (1 + φμ) and 1 − p, which has the smaller rounding error.
    mask = (dispersion > 0) & (phi_mu <= 1)
    incomplete_beta = special.betainc if upper else special.betaincc
    probability[mask] = incomplete_beta(counts[mask] + 1, 1 / dispersion[mask], phi_mu[mask] / (1 + phi_mu[mask]))

    mask = phi_mu > 1
    reflected_beta = special.betaincc if upper else special.betainc
    probability[mask] = reflected_beta(1 / dispersion[mask], counts[mask] + 1, 1 / (1 + phi_mu[mask]))
    return probability


@kernel
def _sum_nb_tail_series(
    counts: Floats, mean: Floats, dispersion: Floats, log_p_zero: Floats, lower_tail: Floats, upper_tail: Floats
) -> int:
    """Write P(Y < y) to `lower_tail` and P(Y > y) to `upper_tail` for each positive count y, by summing the PMF.

    All arrays are vectors of one length. The terms follow P(j + 1) = P(j) (1 + jφ) μ / ((j + 1) (1 + φμ)) from
    P(0) = exp(`log_p_zero`). A tail that would need too many terms, or underflow, is set to NaN. Return the number of
    counts with such a tail.
    """
    n_unresolved = 0
    for i in range(len(counts)):
        if not counts[i] > 0:
            continue
        lower_tail[i] = upper_tail[i] = np.nan
        n_unresolved += 1
        if counts[i] > _MAX_SERIES_TERMS or not log_p_zero[i] > _MIN_LOG_FIRST_TERM:
            continue
        y = int(counts[i])
        phi = dispersion[i]
        ratio = mean[i] / (1 + phi * mean[i])
        term = np.exp(log_p_zero[i])
        lower_sum = 0.0
        for j in range(y):
            lower_sum += term
            term *= (1 + j * phi) * ratio / (j + 1)
        lower_tail[i] = lower_sum
        complement = 1 - lower_sum - term
        if complement > _MIN_TAIL_BY_COMPLEMENT:
            upper_tail[i] = complement
            n_unresolved -= 1
            continue
        upper_sum = 0.0
        for j in range(y, y + _MAX_SERIES_TERMS):
            term *= (1 + j * phi) * ratio / (j + 1)
            upper_sum += term
            if term <= _SERIES_TOLERANCE * upper_sum:
                upper_tail[i] = upper_sum
                n_unresolved -= 1
                break
    return n_unresolved
