"""Shrinkage of log fold changes under a Cauchy prior, whose heavy tails leave large effects nearly unchanged."""

import numpy as np
from scipy import special

from umifit._core.utils.arrays import Floats

_LOG_SCALE_TOLERANCE = 1e-6  # of the prior's log scale; far below its sampling error


def shrink_log_fold_changes(effect: Floats, standard_error: Floats, pvalue: Floats) -> tuple[Floats, Floats]:
    """Return each gene's posterior mean and standard deviation of `effect`, under a Cauchy prior fitted to all genes.

    The estimates are assumed normal. If one condition has few counts, `standard_error` overstates how well an effect of
    0 would fit, so it is capped at the value that reproduces `pvalue`. Genes with no finite estimate get NaN.
    """
    z_score = -special.ndtri(np.maximum(pvalue, np.finfo(np.float64).tiny) / 2)
    is_capped = (z_score > 1) & (effect != 0)
    implied_error = np.divide(np.abs(effect), z_score, out=standard_error.copy(), where=is_capped)
    standard_error = np.minimum(standard_error, implied_error)
    is_finite = np.isfinite(effect * standard_error)
    posterior_mean, posterior_sd = np.full((2, len(effect)), np.nan)
    if is_finite.any():
        prior_scale = _estimate_cauchy_scale(effect[is_finite], standard_error[is_finite])
        moments = compute_posterior_moments(effect[is_finite], standard_error[is_finite], prior_scale)
        posterior_mean[is_finite], posterior_sd[is_finite] = moments
    return posterior_mean, posterior_sd


def compute_posterior_moments(effect: Floats, standard_error: Floats, prior_scale: float) -> tuple[Floats, Floats]:
    """Return the posterior mean and SD for a normal estimate `effect` and a Cauchy(0, `prior_scale`) prior.

    They follow from Tweedie's formula. The marginal density is Voigt's: the real part of the Faddeeva function w(z).
    """
    z = (effect + 1j * prior_scale) / (np.sqrt(2) * standard_error)
    w = special.wofz(z)
    w_derivative = 2j / np.sqrt(np.pi) - 2 * z * w
    # The derivatives of the marginal density in z, divided by the density.
    first_derivative = w_derivative.real / w.real
    second_derivative = -2 * (w + z * w_derivative).real / w.real
    mean = effect + standard_error * first_derivative / np.sqrt(2)
    variance_ratio = np.maximum(1 + (second_derivative - first_derivative**2) / 2, 0)
    return mean, standard_error * np.sqrt(variance_ratio)


def _estimate_cauchy_scale(effect: Floats, standard_error: Floats) -> float:
    """Return the scale of the Cauchy prior that maximizes the marginal likelihood of the estimates `effect`."""
    from scipy.optimize import minimize_scalar

    def compute_negative_loglik(log_scale: float) -> float:
        """Return the negative marginal log-likelihood at the prior scale exp(`log_scale`)."""
        return -np.log(special.voigt_profile(effect, standard_error, np.exp(log_scale))).sum()

    bounds = np.log([0.01 * np.quantile(standard_error, 0.1), np.abs(effect).max() + standard_error.max()])
    optimum = minimize_scalar(compute_negative_loglik, bounds=bounds, options={"xatol": _LOG_SCALE_TOLERANCE})
    return float(np.exp(optimum.x))
