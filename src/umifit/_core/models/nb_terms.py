"""The terms of the negative binomial log-likelihood that the fits with and without covariates share.

An observation (a cell or an interpolation node) stands for w cells with the mean μ = exp(η), whose counts sum to u. At
dispersion φ, its terms of the log-likelihood that depend on μ are

    ℓ = u η − (w + φu) μ h(φμ),   with h(x) = log(1 + x) / x.
"""

from typing import NamedTuple

from umifit._core.numerics.jit import inline_jitable
from umifit._core.numerics.simd import SimdVector
from umifit._core.numerics.special import compute_log1p_ratio_derivatives


class ObservationTerms(NamedTuple):
    """One observation's terms of the sums that make up a profile likelihood. W = μ / (1 + φμ) is the GLM weight."""

    log_normalizer: SimdVector  # u η − ℓ
    negative_score: SimdVector  # −∂ℓ/∂φ
    second_derivative: SimdVector  # ∂²ℓ/∂φ²
    mixed_information: SimdVector  # −∂²ℓ/∂η∂φ
    mean_score: SimdVector  # ∂ℓ/∂η
    mean_information: SimdVector  # −∂²ℓ/∂η²
    glm_weight: SimdVector  # w W, the expectation of `mean_information`
    squared_weight: SimdVector  # w W² = −∂(w W)/∂φ
    expected_information: SimdVector  # twice the approximate expected information in φ


@inline_jitable
def compute_mean_derivatives(
    u: SimdVector, w: SimdVector, mu: SimdVector, phi: SimdVector
) -> tuple[SimdVector, SimdVector]:
    """Compute the score and the observed information in log `mu`, for `w` cells whose counts sum to `u`.

    These are (u − wμ) / (1 + φμ) and (w + φu) μ / (1 + φμ)², at the dispersion φ = `phi`.
    """
    shrink = 1.0 / (1.0 + phi * mu)
    return (u - w * mu) * shrink, (w + phi * u) * mu * shrink * shrink


@inline_jitable
def compute_observation_terms(u: SimdVector, w: SimdVector, mu: SimdVector, phi: SimdVector) -> ObservationTerms:
    """Compute the log-likelihood terms and derivatives of `w` cells with mean `mu` whose counts sum to `u`.

    `phi` is the dispersion. The function is inlined, so the fields that a caller does not read cost nothing.
    """
    h, h1, h2 = compute_log1p_ratio_derivatives(phi * mu)
    shrink = 1.0 / (1.0 + phi * mu)
    weight = mu * shrink
    return ObservationTerms(
        log_normalizer=(w + phi * u) * mu * h,
        negative_score=u * weight + w * mu * mu * h1,
        second_derivative=u * weight * weight - w * mu * mu * mu * h2,
        mixed_information=(u - w * mu) * weight * shrink,
        mean_score=(u - w * mu) * shrink,
        mean_information=(w + phi * u) * weight * shrink,
        glm_weight=w * weight,
        squared_weight=w * weight * weight,
        expected_information=w * weight * mu / (1.0 + phi + phi * mu),
    )


@inline_jitable
def compute_log_posterior_derivatives(
    phi: SimdVector, score: SimdVector, information: SimdVector, log_deviation: SimdVector, prior_precision: float
) -> tuple[SimdVector, SimdVector]:
    """Compute the slope and minus the second derivative, in log φ, of ℓ − prior_precision · log_deviation² / 2.

    `score` and `information` are dℓ/dφ and −d²ℓ/dφ² at the dispersion `phi`, and `log_deviation` is log φ less its
    prior mean. The arguments are scalars or arrays.
    """
    slope = phi * score - prior_precision * log_deviation
    curvature = phi**2 * information - phi * score + prior_precision
    return slope, curvature
