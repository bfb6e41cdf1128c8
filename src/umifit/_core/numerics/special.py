"""Special functions that stay accurate as the dispersion φ tends to 0.

The jitable ones take SIMD vectors or scalars in kernels, and arrays elsewhere.
"""

import numpy as np
from scipy.special import gammaln

from umifit._core.utils.arrays import Floats

from .jit import inline_jitable
from .simd import SimdVector, select_if_less, simd_log

STIRLING_THRESHOLD = 16  # from this argument on, five terms of Stirling's series are accurate to rounding error
_SERIES_THRESHOLD = 0.01  # below this the closed forms of h' and h'' cancel, and eight terms of a Taylor series suffice


@inline_jitable
def compute_count_variance(mean: SimdVector, overdispersion: SimdVector, shot_noise: SimdVector) -> SimdVector:
    """Return the variance κμ + φμ², for the `mean` μ, the `overdispersion` φ and the `shot_noise` κ.

    With κ = 1, it is that of a Poisson count whose rate has the squared coefficient of variation φ.
    """
    return mean * (shot_noise + overdispersion * mean)


@inline_jitable
def compute_log1p_ratio_derivatives(x: SimdVector) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return h(x) = log(1 + x) / x, h'(x) and h''(x), for x ≥ 0."""
    series_h2 = 2 / 3 - x * (3 / 2 - x * (12 / 5 - x * (10 / 3 - x * (30 / 7 - x * (21 / 4 - x * (56 / 9 - x * 7.2))))))
    reciprocal = 1.0 / (1.0 + x)
    series_h1 = -0.5 * (reciprocal * reciprocal + x * series_h2)
    inverse_x = 1.0 / select_if_less(x, _SERIES_THRESHOLD, 1.0, x)
    # The second term corrects the rounding error of 1 + x.
    h = (simd_log(1.0 + x) + (x - ((1.0 + x) - 1.0)) * reciprocal) * inverse_x
    h1 = (reciprocal - h) * inverse_x
    return (
        select_if_less(x, _SERIES_THRESHOLD, reciprocal - x * series_h1, h),
        select_if_less(x, _SERIES_THRESHOLD, series_h1, h1),
        select_if_less(x, _SERIES_THRESHOLD, series_h2, (-2.0 * h1 - reciprocal * reciprocal) * inverse_x),
    )


@inline_jitable
def compute_rising_antidifference(y: SimdVector, phi: SimdVector) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return F(y), ∂F/∂φ and ∂²F/∂φ², where F(y + 1) − F(y) = log(1 + yφ), for y + 1/φ ≥ `STIRLING_THRESHOLD`.

    F(y) = (y − ½) log(1 + yφ) + y (h(yφ) − 1) + δ(v), where h(x) = log(1 + x) / x, and δ is Stirling's series in
    v = 1 / (y + 1/φ). In the names of variables, a suffix 1 or 2 marks a first or second derivative.
    """
    x = y * phi
    h, h1, h2 = compute_log1p_ratio_derivatives(x)
    reciprocal = 1.0 / (1.0 + x)
    v = phi * reciprocal
    v1 = reciprocal * reciprocal
    square = v * v
    delta = v * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square * (1 / 1188)))))
    delta1 = 1 / 12 - square * (1 / 120 - square * (1 / 252 - square * (1 / 240 - square * (1 / 132))))
    delta2 = v * (square * (1 / 63 - square * (1 / 40)) - 1 / 60)
    return (
        (y - 0.5) * x * h + y * (h - 1.0) + delta,
        (y - 0.5) * y * reciprocal + y * y * h1 + delta1 * v1,
        y * y * (y * h2 - (y - 0.5) * v1) + v1 * (delta2 * v1 - 2.0 * y * reciprocal * delta1),
    )


def compute_log_rising_product(counts: Floats, dispersion: Floats) -> Floats:
    """Return Σ_{j < y} log(1 + jφ) for the `counts` y and the `dispersion` φ, which broadcast together.

    This is log Γ(y + 1/φ) − log Γ(1/φ) + y log φ, without the cancellation of that formula at small φ.
    """
    small_dispersion = np.minimum(dispersion, 1 / STIRLING_THRESHOLD)
    upper, _, _ = compute_rising_antidifference(counts, small_dispersion)
    lower, _, _ = compute_rising_antidifference(0.0, small_dispersion)
    size = 1 / np.maximum(dispersion, 1 / STIRLING_THRESHOLD)
    from_log_gamma = gammaln(counts + size) - gammaln(size) - counts * np.log(size)
    return np.where(dispersion <= small_dispersion, upper - lower, from_log_gamma)


def compute_log1p_ratio(x: Floats) -> Floats:
    """Return log(1 + x) / x for an array x ≥ 0, with the limit 1 at 0. Outside kernels, NumPy's `log1p` is fastest."""
    x = np.maximum(x, np.finfo(np.float64).tiny)
    return np.log1p(x) / x
