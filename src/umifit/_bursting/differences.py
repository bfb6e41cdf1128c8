"""Confidence intervals and p-values for differences in log burst frequency and size, test minus reference.

θ is the log of either quantity, and r = √(2 Δℓ) is the likelihood root of its profile.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from umifit._core.models.telegraph import MAX_LOG_SWITCHING_TIME, Telegraph
from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.pvalues import compute_loglik_threshold, compute_lrt_pvalue
from umifit._core.utils.arrays import Floats

from .profile_likelihood import DOWN, ROOT, THETA, UP, compute_log_frequency_and_size

CONFIDENCE_LEVEL = 0.95
# The roots at which profiles are traced: densely near the usual significance levels, and then up to a p-value of 1e-10.
PROFILE_ROOTS = np.r_[np.arange(1, 8) * 0.4, 3.5, 4.6, 6.5]
STANDARD_ERROR_ROOT = np.ones(1)  # r = 1 is one standard error from the estimate

# The indices of the two contrast groups.
TEST = 0
REFERENCE = 1

_ROOT_SPLIT_SINES = np.sin(np.linspace(0, np.pi / 2, 65))  # the splits (r sin α, r cos α) between the contrast groups
_INFINITE_THETA = 30  # stands in for an infinite estimate, so that differences are defined
_MIN_SQUARED_ROOT_STEP = 1e-9  # keeps the extrapolation of a flat profile finite
_MAX_ROOT = 40.0  # its p-value underflows to 0
_N_ROOT_BISECTIONS = 20
_MAX_BETWEEN_SAMPLE_SD = 30.0  # in θ
_N_SD_BISECTIONS = 24
_VARIANCE_OFFSET = 1e-12  # keeps the weight of an estimate with zero variance finite
_MIN_TOTAL_WEIGHT = 1e-300  # avoids dividing by 0 where no sample has an estimate


class BurstDifference(NamedTuple):
    """Test minus reference, in natural logarithms. Each array is genes × (frequency, size)."""

    estimate: Floats
    low: Floats  # the ends of the confidence interval
    high: Floats
    pvalue: Floats


class _SampleEstimates(NamedTuple):
    """The estimates of independent samples, or the differences of pairs: samples × genes × (frequency, size)."""

    theta: Floats  # NaN where the data do not bound it
    variance: Floats  # the sampling variance


class _PooledEstimates(NamedTuple):
    """Inverse-variance weighted summaries of one or two `_SampleEstimates`. Each array is genes × (frequency, size)."""

    means: list[Floats]  # one for each set of samples
    variance: Floats  # the sum of the variances of the means
    sum_of_squares: Floats  # weighted, of the deviations from the means


def compute_log_burst_estimates(model: Telegraph) -> Floats:
    """Return the log burst frequency and size of each fit in `model`, along a new last axis.

    They are NaN for a Poisson fit, and (−∞, ∞) for a promoter that never switches.
    """
    dispersion = np.where(model.dispersion > 0, model.dispersion, np.nan)
    estimates = compute_log_frequency_and_size(model.mean, dispersion, model.log_switching_time, model.copies)
    never_switches = model.log_switching_time >= MAX_LOG_SWITCHING_TIME
    return np.where(never_switches[..., None], [-np.inf, np.inf], np.stack(estimates, axis=-1))


def compare_profile_likelihoods(estimates: Floats, curves: Floats) -> BurstDifference:
    """Return likelihood-ratio tests and intervals for the differences in θ between the test and the reference.

    `estimates` is (test, reference) × genes × (frequency, size), and `curves` has the further axes (down, up) × roots ×
    (θ, r). The two likelihoods share no parameter, so the profile of the difference follows from their profiles.
    """
    clipped_estimates = np.nan_to_num(estimates, posinf=_INFINITE_THETA, neginf=-_INFINITE_THETA)
    interval_root = np.sqrt(2 * compute_loglik_threshold(CONFIDENCE_LEVEL))
    results = np.empty((3, *estimates.shape[1:]))
    low, high, null_root = results
    flat_curves = curves.reshape(2, -1, *curves.shape[3:])
    _combine_profiles(
        clipped_estimates.reshape(2, -1), flat_curves, interval_root, low.ravel(), high.ravel(), null_root.ravel()
    )
    results[:, np.isnan(curves).any(axis=(0, 3, 4, 5))] = np.nan
    finite_estimates = np.where(np.isfinite(estimates), estimates, np.nan)
    difference = finite_estimates[TEST] - finite_estimates[REFERENCE]
    return BurstDifference(difference, low, high, compute_lrt_pvalue(null_root**2 / 2))


@inline_jitable
def _interpolate_theta_at_root(estimate: float, curve: Floats, target_root: float) -> float:
    """Return the θ at which one branch of a profile reaches `target_root`, or ±∞ if the branch is open before that.

    `curve` is points × (θ, r), outward from `estimate`. θ is linear in r between the points, and in ℓ beyond the last.
    """
    theta = estimate
    root = 0.0
    for point in range(len(curve)):
        next_theta = curve[point, THETA]
        next_root = curve[point, ROOT]
        if abs(next_theta) == np.inf:
            return next_theta
        if next_root > target_root:
            return theta + (next_theta - theta) * (target_root - root) / (next_root - root)
        theta = next_theta
        root = next_root
    squared_root_step = max(root**2 - curve[-2, ROOT] ** 2, _MIN_SQUARED_ROOT_STEP)
    return theta + (theta - curve[-2, THETA]) * (target_root**2 - root**2) / squared_root_step


@inline_jitable
def _compute_difference_bound(
    estimates: Floats, curves: Floats, index: int, direction: int, root: float, stop_value: float
) -> float:
    """Return the maximum of ±(θ_test − θ_reference) subject to r_test² + r_reference² = `root`², in comparison `index`.

    The sign is + if `direction` is UP. The search returns early once it reaches `stop_value`. The arrays are those of
    :func:`_combine_profiles`.
    """
    sign = 1 if direction == UP else -1
    test_curve = curves[TEST, index, direction]
    reference_curve = curves[REFERENCE, index, 1 - direction]
    bound = -np.inf
    for step in range(len(_ROOT_SPLIT_SINES)):
        test_root = root * _ROOT_SPLIT_SINES[-1 - step]
        reference_root = root * _ROOT_SPLIT_SINES[step]
        test_theta = _interpolate_theta_at_root(estimates[TEST, index], test_curve, test_root)
        reference_theta = _interpolate_theta_at_root(estimates[REFERENCE, index], reference_curve, reference_root)
        bound = max(bound, sign * (test_theta - reference_theta))
        if bound >= stop_value:
            break
    return bound


@kernel
def _combine_profiles(
    estimates: Floats, curves: Floats, interval_root: float, low: Floats, high: Floats, null_root: Floats
) -> None:
    """Write the interval of θ_test − θ_reference at `interval_root`, and the likelihood root of a difference of 0.

    `estimates` is (test, reference) × comparisons, and `curves` has the further axes (down, up) × roots × (θ, r). The
    outputs `low`, `high` and `null_root` have one element for each comparison.
    """
    for i in range(len(low)):
        low[i] = -_compute_difference_bound(estimates, curves, i, DOWN, interval_root, np.inf)
        high[i] = _compute_difference_bound(estimates, curves, i, UP, interval_root, np.inf)

        # Bisect for the smallest root whose interval contains 0.
        direction = UP if estimates[TEST, i] < estimates[REFERENCE, i] else DOWN
        lower_root = 0.0
        upper_root = _MAX_ROOT
        for _ in range(_N_ROOT_BISECTIONS):
            middle_root = (lower_root + upper_root) / 2
            if _compute_difference_bound(estimates, curves, i, direction, middle_root, 0.0) >= 0:
                upper_root = middle_root
            else:
                lower_root = middle_root
        null_root[i] = lower_root


def compare_sample_estimates(estimates: list[Floats], intervals: list[Floats], *, paired: bool) -> BurstDifference:
    """Return random-effects t-tests and intervals for differences in θ, from per-sample fits (Knapp and Hartung 2003).

    Both lists hold the test and then the reference. `estimates` are samples × genes × (frequency, size), and
    `intervals` add a last axis with θ one standard error down and up. A sample whose interval is unbounded has no
    weight. If `paired`, the two contrast groups have the same samples in the same order.
    """
    test = _build_sample_estimates(estimates[TEST], intervals[TEST])
    reference = _build_sample_estimates(estimates[REFERENCE], intervals[REFERENCE])
    if paired:
        sample_sets = [_SampleEstimates(test.theta - reference.theta, test.variance + reference.variance)]
    else:
        sample_sets = [test, reference]
    n_samples = np.array([np.isfinite(samples.theta).sum(axis=0) for samples in sample_sets])
    df = np.where((n_samples >= 2).all(axis=0), (n_samples - 1).sum(axis=0), np.nan)

    pooled = _pool_sample_estimates(sample_sets, _estimate_between_sample_variance(sample_sets, df))
    difference = pooled.means[0] if paired else pooled.means[TEST] - pooled.means[REFERENCE]
    difference = np.where(np.isnan(df), np.nan, difference)
    standard_error = np.sqrt(pooled.variance)
    margin = stdtrit(df, (1 + CONFIDENCE_LEVEL) / 2) * standard_error
    pvalue = 2 * stdtr(df, -np.abs(difference) / standard_error)
    return BurstDifference(difference, difference - margin, difference + margin, pvalue)


def _build_sample_estimates(theta: Floats, intervals: Floats) -> _SampleEstimates:
    """Return `theta`, NaN if unbounded, with its variance: the squared half-width of `intervals` (… × (down, up))."""
    half_width = np.diff(np.nan_to_num(intervals, posinf=0, neginf=0))[..., 0] / 2
    variance = np.where(np.isfinite(intervals).all(axis=-1), half_width**2, np.inf)
    return _SampleEstimates(np.where(np.isfinite(variance) & np.isfinite(theta), theta, np.nan), variance)


def _pool_sample_estimates(sample_sets: list[_SampleEstimates], between_variance: Floats) -> _PooledEstimates:
    """Average each set's finite estimates, with the weights 1 / (sampling variance + `between_variance`)."""
    means: list[Floats] = []
    variance = np.zeros_like(between_variance)
    sum_of_squares = np.zeros_like(between_variance)
    for samples in sample_sets:
        weights = np.isfinite(samples.theta) / (samples.variance + between_variance + _VARIANCE_OFFSET)
        theta = np.nan_to_num(samples.theta)
        total_weight = np.maximum(weights.sum(axis=0), _MIN_TOTAL_WEIGHT)
        mean = (weights * theta).sum(axis=0) / total_weight
        means.append(mean)
        variance += 1 / total_weight
        sum_of_squares += (weights * (theta - mean) ** 2).sum(axis=0)
    return _PooledEstimates(means, variance, sum_of_squares)


def _estimate_between_sample_variance(sample_sets: list[_SampleEstimates], df: Floats) -> Floats:
    """Return the Paule-Mandel estimate of the variance between samples, for each gene and quantity.

    It is the smallest variance at which the weighted sum of squares does not exceed its expectation `df`.
    """
    lower_sd = np.zeros(df.shape)
    upper_sd = np.full(df.shape, _MAX_BETWEEN_SAMPLE_SD)
    for _ in range(_N_SD_BISECTIONS):
        middle_sd = (lower_sd + upper_sd) / 2
        is_too_small = _pool_sample_estimates(sample_sets, middle_sd**2).sum_of_squares > df
        lower_sd = np.where(is_too_small, middle_sd, lower_sd)
        upper_sd = np.where(is_too_small, upper_sd, middle_sd)
    return lower_sd**2
