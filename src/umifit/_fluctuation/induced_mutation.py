"""The test against induced mutation: if selection induced resistance, counts would be Poisson in the cells plated."""

import numpy as np

from umifit._core.models.nb_distribution import compute_nb_cdf, compute_nb_log_pmf
from umifit._core.utils.arrays import Floats, Ints

from .cultures import Cultures

N_BOOTSTRAP_DRAWS = 1999  # so p-values are multiples of 0.0005
_COUNTS_PER_BATCH = 2**20
_LOG_FACTOR_BOUNDS = (-1, 5)  # of the correction of the means for censoring, which mostly raises them
_LOG_FACTOR_TOLERANCE = 1e-4  # far below the Monte Carlo error of the bootstrap
_TIE_TOLERANCE = 1e-12  # relative; a simulated statistic that equals the observed one up to rounding counts as a tie


def estimate_induced_means(cultures: Cultures, cv: float) -> Floats:
    """Estimate each culture's expected count under induced mutation, in proportion to its number of plated cells.

    With censored counts the common factor maximizes the likelihood, which is Poisson, or negative binomial if the cell
    number has a positive coefficient of variation `cv`.
    """
    from scipy.optimize import minimize_scalar

    counts = cultures.counts
    exposure = cultures.plating * cultures.relative_size
    naive_means = exposure * counts.sum() / exposure.sum()
    if not cultures.is_censored.any():
        return naive_means
    dispersion = np.full(len(counts), cv**2)

    def compute_negative_loglik(log_factor: float) -> float:
        """Return minus the censored log-likelihood at the means `naive_means * exp(log_factor)`."""
        means = naive_means * np.exp(log_factor)
        log_pmf = compute_nb_log_pmf(counts, means, dispersion)
        tail = compute_nb_cdf(counts - 1, means, dispersion, upper=True)
        log_tail = np.log(tail, out=log_pmf.copy(), where=tail > 0)  # on underflow, the tail's first term replaces it
        return -np.where(cultures.is_censored, log_tail, log_pmf).sum()

    result = minimize_scalar(
        compute_negative_loglik, bounds=_LOG_FACTOR_BOUNDS, options={"xatol": _LOG_FACTOR_TOLERANCE}
    )
    return naive_means * np.exp(result.x)


def _compute_cantelli_bound(statistic: float, total: float, proportions: Floats) -> float:
    """Return Cantelli's upper bound on the p-value of Pearson's `statistic`, from its exact mean and variance.

    The counts are multinomial, with the sum `total` and the probabilities `proportions`.
    """
    n = len(proportions)
    if n == 1 or statistic <= n:
        return 1.0
    variance = 2 * (n - 1) + ((1 / proportions).sum() - n * n - 2 * n + 2) / total
    return variance / (variance + (statistic - n + 1) ** 2)


def _compute_pearson_statistic(counts: Floats | Ints, proportions: Floats, censor_at: Floats) -> Floats:
    """Return Pearson's χ² of `counts` (..., n_cultures), capped at `censor_at`, against the expected `proportions`."""
    capped_counts = np.minimum(counts, censor_at)
    total = capped_counts.sum(axis=-1, keepdims=True)
    return ((capped_counts - total * proportions) ** 2 / proportions).sum(axis=-1) / np.maximum(total[..., 0], 1)


def compute_poisson_pvalue(cultures: Cultures, cv: float, rng: np.random.Generator) -> float:
    """Return the p-value against induced mutation, by a parametric bootstrap of Pearson's index of dispersion.

    The simulated counts are Poisson, or negative binomial if `cv` is positive, and are censored like the observed ones.
    """
    exposure = cultures.plating * cultures.relative_size
    proportions = exposure / exposure.sum()
    means = estimate_induced_means(cultures, cv)
    # An entry such as ">500" below `censor_at` shows where counting stopped. Capping all counts there keeps the test
    # valid.
    entered_bounds = cultures.counts[cultures.is_censored & (cultures.counts < cultures.censor_at)]
    censor_at = np.minimum(cultures.censor_at, entered_bounds.min(initial=np.inf))
    observed = _compute_pearson_statistic(cultures.counts, proportions, censor_at) * (1 - _TIE_TOLERANCE)

    if cv == 0 and np.isinf(censor_at).all():
        max_pvalue = _compute_cantelli_bound(float(observed), float(cultures.counts.sum()), proportions)
        if max_pvalue < 0.1 / N_BOOTSTRAP_DRAWS:  # fewer than 0.1 draws are expected to reach the observed statistic
            return 1 / (1 + N_BOOTSTRAP_DRAWS)

    n_extreme_draws = 0
    draws_per_batch = max(_COUNTS_PER_BATCH // len(means), 1)
    for start in range(0, N_BOOTSTRAP_DRAWS, draws_per_batch):
        shape = min(draws_per_batch, N_BOOTSTRAP_DRAWS - start), len(means)
        rates = means * rng.gamma(cv**-2, cv**2, shape) if cv else means
        simulated = _compute_pearson_statistic(rng.poisson(rates, shape), proportions, censor_at)
        n_extreme_draws += int(np.count_nonzero(simulated >= observed))
    return (1 + n_extreme_draws) / (1 + N_BOOTSTRAP_DRAWS)
