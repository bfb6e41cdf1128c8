"""Reference likelihoods, evaluated directly for each cell and sharing no code with the package.

`counts` and `exposure` are one gene's vectors over cells. Cells with a NaN count are ignored, unless stated otherwise.
"""

import mpmath
import numpy as np
from scipy import optimize, special, stats

_MAX_DOUBLE_PRECISION_COUNT = 2000  # larger counts lose too many digits to cancellation in double precision


def _drop_missing_cells(counts, exposure):
    """Return `counts` and `exposure` without the cells whose count is NaN."""
    is_observed = ~np.isnan(counts)
    return counts[is_observed], exposure[is_observed]


def compute_nb_log_pmf(count, mean, dispersion):
    """Compute the negative binomial log P(Y = count) of scalar arguments in 50 digits, as an mpmath number."""
    with mpmath.workdps(50):
        y, mu, phi = (mpmath.mpf(float(value)) for value in (count, mean, dispersion))
        if phi == 0:
            return y * mpmath.log(mu) - mu - mpmath.loggamma(y + 1)
        coefficient = mpmath.loggamma(y + 1 / phi) - mpmath.loggamma(1 / phi) - mpmath.loggamma(y + 1)
        return coefficient + y * mpmath.log(phi * mu) - (y + 1 / phi) * mpmath.log1p(phi * mu)


def compute_nb_loglik(counts, exposure, mean, dispersion):
    """Compute the negative binomial log-likelihood of `counts` with the means `mean` × `exposure`.

    Large counts are evaluated in 50 digits, and small ones in double precision in a form without cancellation.
    """
    counts, exposure = _drop_missing_cells(counts, exposure)
    mu = mean * exposure
    if counts.max() > _MAX_DOUBLE_PRECISION_COUNT:
        return float(sum(compute_nb_log_pmf(y, m, dispersion) for y, m in zip(counts, mu, strict=True)))
    if dispersion == 0:
        return stats.poisson.logpmf(counts, mu).sum()
    log_rising_products = np.r_[0, np.cumsum(np.log1p(dispersion * np.arange(counts.max())))]
    terms = log_rising_products[counts.astype(int)] - special.gammaln(counts + 1) + counts * np.log(mu)
    return (terms - (counts + 1 / dispersion) * np.log1p(dispersion * mu)).sum()


def find_nb_mle(counts, exposure):
    """Return the most likely (mean, dispersion) among the Poisson fit and SciPy's optima from three starting points."""
    counts, exposure = _drop_missing_cells(counts, exposure)
    poisson_mean = counts.sum() / exposure.sum()

    def compute_loss(point):
        """Return minus the log-likelihood, up to a constant, and its gradient at (log mean, log dispersion)."""
        mu = np.exp(point[0]) * exposure
        size = np.exp(-point[1])
        log_coefficient = special.gammaln(counts + size) - special.gammaln(size)
        loglik = log_coefficient + counts * np.log(mu / (mu + size)) - size * np.log1p(mu / size)
        log_mean_score = size * (counts - mu) / (mu + size)
        digamma_difference = special.digamma(counts + size) - special.digamma(size)
        size_score = digamma_difference - np.log1p(mu / size) + (mu - counts) / (mu + size)
        return -loglik.sum(), -np.array([log_mean_score.sum(), -size * size_score.sum()])

    log_mean = np.log(poisson_mean)
    bounds = [(log_mean - 15, log_mean + 15), (-16, 16)]
    options = {"ftol": 1e-15, "gtol": 1e-9}
    candidates = [(poisson_mean, 0.0)]
    for log_dispersion in (-3, 1, 6):
        result = optimize.minimize(compute_loss, [log_mean, log_dispersion], jac=True, bounds=bounds, options=options)
        candidates.append(tuple(np.exp(result.x)))
    return max(candidates, key=lambda estimate: compute_nb_loglik(counts, exposure, *estimate))


def compute_rounding_tolerance(counts):
    """Compute the absolute rounding error to allow in a log-likelihood of `counts`: 1e-14 × Σ log y!."""
    return 1e-14 * special.gammaln(np.nan_to_num(counts) + 1).sum()


def compute_telegraph_log_pmf(count, k_on, k_off, k_syn):
    """Compute the telegraph model's log P(Y = count) of scalar arguments in 40 digits, as a float.

    This is Peccoud and Ycart's closed form, after Kummer's transformation so that its series has positive terms.
    """
    with mpmath.workdps(40):
        y, a, b, k = (mpmath.mpf(float(value)) for value in (count, k_on, k_off, k_syn))
        series = mpmath.hyp1f1(b, a + b + y, k, maxterms=10**6)
        poisson_log_pmf = y * mpmath.log(k) - k - mpmath.loggamma(y + 1)
        return float(poisson_log_pmf + mpmath.log(mpmath.rf(a, y) / mpmath.rf(a + b, y) * series))


def compute_telegraph_loglik(counts, exposure, k_on, k_off, k_syn):
    """Compute the telegraph log-likelihood of `counts` with the synthesis rates `k_syn` × `exposure`.

    The series of :func:`compute_telegraph_log_pmf` is summed in logarithms, in double precision.
    """
    counts, exposure = _drop_missing_cells(counts, exposure)
    y = counts[:, None]
    k = k_syn * exposure[:, None]
    j = np.arange(k.max() + 12 * np.sqrt(k.max()) + 50)
    log_weights = special.betaln(k_on + y, k_off + j) - special.betaln(k_on, k_off)
    log_terms = stats.poisson.logpmf(y, k) + k + stats.poisson.logpmf(j, k) + log_weights
    return special.logsumexp(log_terms, axis=1).sum()


def compute_two_copy_loglik(counts, k_on, k_off, k_syn):
    """Compute the log-likelihood of `counts` (no NaN, exposure 1) as sums of two independent telegraph gene copies."""
    copy_pmf = np.exp([compute_telegraph_log_pmf(count, k_on, k_off, k_syn) for count in range(int(counts.max()) + 1)])
    return np.log(np.convolve(copy_pmf, copy_pmf)[counts.astype(int)]).sum()


def compute_telegraph_profile_loglik(counts, exposure, fixed_parameter, fixed_value, start):
    """Maximize the telegraph log-likelihood with one parameter at `fixed_value`, and return the maximum.

    `fixed_parameter` is "frequency" (k_on) or "size" (k_syn / k_off). `start` is the initial (k_on, k_off, size).
    """
    is_frequency_fixed = fixed_parameter == "frequency"

    def compute_loss(log_parameters):
        """Return minus the log-likelihood at the logs of the free burst parameter and of k_off."""
        free_value = np.exp(log_parameters[0])
        k_off = np.exp(log_parameters[1])
        k_on = fixed_value if is_frequency_fixed else free_value
        size = free_value if is_frequency_fixed else fixed_value
        return -compute_telegraph_loglik(counts, exposure, k_on, k_off, size * k_off)

    initial_k_on, initial_k_off, initial_size = start
    initial_point = np.log([initial_size if is_frequency_fixed else initial_k_on, initial_k_off])
    return -optimize.minimize(compute_loss, initial_point, bounds=[(-5, 6), (-5, 3)]).fun


def compute_loglik_at_reported_rates(counts, exposure, row):
    """Compute the log-likelihood of `counts` at a telegraph `row` of `get.params`, in a regime other than Poisson.

    The row's mean, burst frequency, burst size and on-fraction determine the distribution in every such regime.
    """
    if row.on_fraction == 0:
        return compute_nb_loglik(counts, exposure, row["mean"], 1 / row.k_on)
    k_syn = row["mean"] / row.on_fraction
    return compute_telegraph_loglik(counts, exposure, row.k_on, k_syn / row.burst_size, k_syn)
