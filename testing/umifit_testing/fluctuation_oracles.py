"""Direct implementations of the Luria-Delbrück distribution, which share no code with the package."""

import mpmath
import numpy as np
from scipy import integrate, optimize, stats

LOGLIK_THRESHOLD = stats.chi2.ppf(0.95, 1) / 2  # the log-likelihood deficit at the endpoint of a 95% interval


def compute_clone_size_probabilities(max_count, plating, fitness, death=0.0):
    """Return the probabilities that a mutation leaves 1 to `max_count` colonies, and that it leaves at least one.

    A clone is a birth-death process, which is averaged over its exponentially distributed age.
    """
    extinction_probability = death / (1 - death)
    k = np.arange(max_count)
    # The trapezoid rule in log age converges geometrically, in relative terms for every k.
    ages = np.exp(np.arange(-40, np.log(min(700 / fitness, 400)), 0.02))[:, None]
    mean_size = np.exp(fitness * ages)
    # The size of a detected clone is geometric, with these odds.
    odds = plating * np.expm1(fitness * ages) / (1 - extinction_probability)
    detection_probability = plating * mean_size / (1 + odds)
    geometric_pmf = np.exp(-k * np.log1p(1 / odds)) / (1 + odds)
    integrand = np.exp(-ages) * detection_probability * np.hstack([np.ones_like(ages), geometric_pmf])
    probabilities = integrate.trapezoid(integrand * ages, dx=0.02, axis=0) / (1 - extinction_probability)
    return probabilities[1:], probabilities[0]


def compute_pmf_by_recursion(m, clone_size_pmf, detection_probability, cv=0.0):
    """Return P(Y = 0) to P(Y = len(`clone_size_pmf`)) in extended precision.

    The recursion is Ma, Sandri and Sarkar's, or Panjer's if m is gamma-distributed with a positive `cv`.
    """
    m = np.longdouble(m)
    squared_cv = cv**2
    k = np.arange(1, len(clone_size_pmf) + 1)
    divisor = 1 + squared_cv * m * detection_probability
    pmf = np.zeros(len(clone_size_pmf) + 1, np.longdouble)
    pmf[0] = divisor ** (-1 / squared_cv) if cv else np.exp(-m * detection_probability)
    for n in k:
        weights = (k[:n] + squared_cv * (n - k[:n])) * clone_size_pmf[:n]
        pmf[n] = m / divisor / n * weights @ pmf[n - 1 :: -1]
    return pmf


def compute_luria_delbruck_pmf(max_count, m, plating=1.0, fitness=1.0, death=0.0, cv=0.0):
    """Return P(Y = 0) to P(Y = `max_count`) in extended precision."""
    return compute_pmf_by_recursion(m, *compute_clone_size_probabilities(max_count, plating, fitness, death), cv)


def integrate_far_tail_probability(count, m, plating, fitness, is_tail):
    """Return P(Y > `count`) if `is_tail`, else P(Y = `count`), by a 30-digit integral along the branch cut.

    `count` must be far above the median.
    """
    with mpmath.workdps(30):
        a = 1 / mpmath.mpf(fitness)

        def evaluate_integrand(t):
            """Return the integrand at t = log(count · ζ), where z = exp(ζ) lies on the cut."""
            zeta = mpmath.exp(t) / count
            x = 1 / (1 + 1 / (plating * mpmath.expm1(zeta)))
            if a == 1:
                real_part = x * mpmath.log(x / (1 - x))
            else:  # the principal value, as a power series
                series = sum(x**k / (a - k) for k in range(1, 9))
                real_part = a * mpmath.pi * mpmath.cot(mpmath.pi * a) * x**a - a * series
            value = mpmath.exp(-m * real_part - count * zeta) * mpmath.sin(m * mpmath.pi * a * x**a) * zeta
            return value / mpmath.expm1(zeta) if is_tail else value

        nodes = np.arange(-32 / min(float(a), 1), 5.1, 0.25)
        return float(0.25 * sum(evaluate_integrand(mpmath.mpf(t)) for t in nodes) / mpmath.pi)


def make_loglik_function(counts, is_censored=False, relative_size=1.0, cv=0.0, *, plating=1.0, fitness=1.0, death=0.0):
    """Return the log-likelihood of `counts` as a function of log m. A culture's m is scaled by its `relative_size`."""
    counts, is_censored, relative_size = np.broadcast_arrays(counts, is_censored, relative_size)
    clone_sizes = compute_clone_size_probabilities(counts.max(), plating, fitness, death)

    def compute_loglik(log_m):
        """Return the log-likelihood at `log_m`, in which a censored count contributes P(Y ≥ count)."""
        pmfs = {size: compute_pmf_by_recursion(np.exp(log_m) * size, *clone_sizes, cv) for size in set(relative_size)}
        probabilities = [
            1 - pmfs[size][:count].sum() if is_lower_bound else pmfs[size][count]
            for count, is_lower_bound, size in zip(counts, is_censored, relative_size, strict=True)
        ]
        return float(np.log(probabilities).sum())

    return compute_loglik


def maximize_scalar(function, low=-4, high=5):
    """Return the argmax and the maximum of a unimodal `function` between `low` and `high`."""
    result = optimize.minimize_scalar(lambda x: -function(x), bounds=(low, high), options={"xatol": 1e-8})
    return result.x, -result.fun
