"""Dispersion estimates that pool genes: one shared value, the mean-dispersion trend, and the prior around the trend."""

import numpy as np
from scipy import sparse

from umifit._core.utils.arrays import Floats, Ints

from .nb_likelihood import DispersionLikelihood, ProfileLikelihood, estimate_poisson_mean

_SHARED_DISPERSION_TOLERANCE = 1e-10  # relative; far below the standard error
_KNOT_SPACING = 0.5  # in log mean
_CURVATURE_PENALTY = 300.0  # the precision of the trend's second differences, worth a few hundred genes
_SLOPE_PENALTY = 1.0  # the precision of its first differences, which keeps it defined where genes are uninformative
_RIDGE_PENALTY = 1e-9  # keeps the Newton system nonsingular if no gene is informative
_BETWEEN_GENE_VARIANCE = 0.5  # of φ / trend, assumed in the weights so that no abundant gene dominates
_SCORE_CLIP_SD = 4.0  # a gene's influence is bounded at this many standard deviations above the trend
_INITIAL_TREND_DISPERSION = 0.3
_MIN_TREND_DISPERSION = 1e-8  # keeps log φ finite for Poisson data
_MAX_LOG_STEP = 1.5  # of a knot in one iteration
_TREND_TOLERANCE = 1.0  # the χ² of a step, below which the change is well within the trend's sampling error
_MAX_ITERATIONS = 40
_ONE_SD_QUANTILE = 0.8413  # Φ(1)
_MIN_MEDIAN_LOG_RATIO = -1  # of φ / trend; a lower median reflects estimates of 0 and not the prior
_MIN_PRIOR_SD = 0.25  # of log φ; a tighter prior would override real differences between genes


def estimate_shared_dispersion(likelihood: DispersionLikelihood, genes: Ints) -> float:
    """Estimate the single dispersion φ ≥ 0 that maximizes the summed log-likelihood of `genes`."""
    from scipy.optimize import brentq

    def compute_total_score(dispersion: float) -> float:
        """Compute dℓ/dφ at `dispersion`, summed over the genes."""
        return np.nansum(likelihood.evaluate_profile(genes, np.full(len(genes), dispersion)).score)

    if compute_total_score(0.0) <= 0:
        return 0.0
    lower = 0.0
    upper = 1.0
    while compute_total_score(upper) > 0:
        lower = upper
        upper *= 10
    return brentq(compute_total_score, lower, upper, xtol=1e-300, rtol=_SHARED_DISPERSION_TOLERANCE, disp=False)


def fit_dispersion_trend(likelihood: DispersionLikelihood, genes: Ints) -> Floats:
    """Fit a penalized linear spline of log dispersion in log mean, and return its dispersion for each of `genes`.

    The spline is fitted to the genes' scores at the trend, not to their estimates: at low counts those are 0 or far
    too large, while a score is unbiased however few the counts.
    """
    log_mean = np.log(estimate_poisson_mean(likelihood.marginals, genes))
    trend_indices = likelihood.select_trend_genes(genes)
    trend_genes = genes[trend_indices]
    position = (log_mean - log_mean[trend_indices].min()) / _KNOT_SPACING
    basis = _build_linear_spline_basis(position[trend_indices])
    n_knots = basis.shape[1]
    first_differences = np.diff(np.eye(n_knots), 1, axis=0)
    second_differences = np.diff(np.eye(n_knots), 2, axis=0)
    penalty = (
        _CURVATURE_PENALTY * second_differences.T @ second_differences
        + _SLOPE_PENALTY * first_differences.T @ first_differences
    )

    knot_values = np.full(n_knots, np.log(_INITIAL_TREND_DISPERSION))
    for _ in range(_MAX_ITERATIONS):
        profile = likelihood.evaluate_profile(trend_genes, np.exp(basis @ knot_values), low_precision=True)
        score, information = _compute_trend_derivatives(profile)
        curvature = np.diag(information @ basis + _RIDGE_PENALTY) + penalty
        step = np.linalg.solve(curvature, score @ basis - penalty @ knot_values)
        step = np.clip(step, -_MAX_LOG_STEP, _MAX_LOG_STEP)
        new_values = np.maximum(knot_values + step, np.log(_MIN_TREND_DISPERSION))
        change = new_values - knot_values
        knot_values = new_values
        if change @ curvature @ change < _TREND_TOLERANCE:
            break
    return np.exp(np.interp(position, np.arange(n_knots), knot_values))


def _build_linear_spline_basis(position: Floats) -> sparse.csr_array:
    """Build the points × knots matrix that interpolates linearly to each `position` ≥ 0 from knots at 0, 1, 2, ..."""
    left_knot = position.astype(np.int64)
    fraction = position % 1
    weights = np.column_stack([1 - fraction, fraction]).ravel()
    knots = np.column_stack([left_knot, left_knot + 1]).ravel()
    return sparse.csr_array((weights, knots, np.arange(0, len(knots) + 1, 2)))


def _compute_trend_derivatives(profile: ProfileLikelihood) -> tuple[Floats, Floats]:
    """Compute each gene's score and expected information for log φ from its `profile` at the trend.

    Both are down-weighted for the variance between genes. The score is bias-corrected and clipped above, and is 0
    where the fit failed.
    """
    score = profile.dispersion * (profile.score + profile.score_bias)
    information = profile.dispersion**2 * profile.expected_information
    weight = 1 / (1 + _BETWEEN_GENE_VARIANCE * information)
    # The 1 admits one unusual cell, which is all the information that a rare gene has.
    max_score = 1 + _SCORE_CLIP_SD * np.sqrt(information / weight)
    weighted_score = np.where(np.isfinite(profile.loglik), weight * np.minimum(score, max_score), 0)
    return weighted_score, np.nan_to_num(weight * information)


def estimate_prior_precision(dispersion: Floats, trend_profile: ProfileLikelihood) -> float:
    """Estimate 1 / variance of log φ around the trend, net of sampling variance.

    `dispersion` holds the genes' maximum-likelihood estimates, and `trend_profile` their profile at the trend. Only the
    quarter of the genes with the most information is used.
    """
    information = trend_profile.dispersion**2 * trend_profile.expected_information
    is_informative = information >= np.quantile(information, 0.75)
    estimates = np.maximum(dispersion[is_informative], _MIN_TREND_DISPERSION)
    log_ratio = np.log(estimates / trend_profile.dispersion[is_informative])
    # The standard deviation comes from the upper half, because estimates of 0 have no logarithm.
    median, upper_quantile = np.nanquantile(log_ratio, [0.5, _ONE_SD_QUANTILE])
    total_variance = (upper_quantile - max(median, _MIN_MEDIAN_LOG_RATIO)) ** 2
    sampling_variance = np.median(1 / information[is_informative])
    return 1 / max(total_variance - sampling_variance, _MIN_PRIOR_SD**2)
