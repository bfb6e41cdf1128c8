"""The distribution of the number of colonies that one mutation leaves on the plate.

With a = 1 / fitness and a plated fraction e, its probability generating function is 1 − h(e (1 − z)), where

    h(s) = a ∫₀¹ x^(a − 1) s / (s + (1 − s) x) dx = ₂F₁(1, a; 1 + a; 1 − 1/s).

h is analytic except on a branch cut along the negative axis, which is z ≥ 1. It is needed on and below the real axis.
"""

import cmath
import math
from functools import cache

import numpy as np
from scipy.special import expit

from umifit._core.numerics.jit import inline_jitable, jitable
from umifit._core.utils.arrays import Floats

MAX_RECURSION_COUNT = 128  # the largest clone size whose probability is tabulated
_TRUNCATION_LOG_TOLERANCE = 38.0  # −log of the error at which an expansion is truncated
_TRAPEZOID_STEP = 0.2  # in log(z − 1): accurate to rounding for a ≤ 10
_MIN_LOG_WEIGHT = -400  # smaller quadrature weights are set to 0, so that their products are not subnormal
_ZERO_GUARD = 1e-300  # added to a divisor or a logarithm's argument that can be 0
_MIN_CLOSED_FORM_SQUARED_DISTANCE = 0.1  # for a smaller |s − 1|², s log(s) / (s − 1) loses digits
_MIN_DERIVATIVE_SQUARED_DISTANCE = 1e-14  # for a smaller |s − 1|², h′(1) is more accurate than the quotient for h′(s)
_MAX_TAYLOR_ANGLE = 0.03  # below it, four Taylor terms give log(angle / sin(angle)) to rounding


@inline_jitable
def compute_complex_expm1(z: complex) -> complex:
    """Return exp(z) − 1, with a small relative error in both the real and the imaginary part near z = 0."""
    real_expm1 = math.expm1(z.real)
    half_sine = math.sin(z.imag / 2)
    half_cosine = math.cos(z.imag / 2)
    modulus = real_expm1 + 1
    return complex(real_expm1 - 2 * half_sine * half_sine * modulus, 2 * half_sine * half_cosine * modulus)


@inline_jitable
def compute_squared_modulus(z: complex) -> float:
    """Return |z|²."""
    return z.real * z.real + z.imag * z.imag


@inline_jitable
def _compute_log_below_cut(z: complex) -> complex:
    """Return log z for `z` on or below the real axis, with the negative axis approached from below."""
    return complex(math.log(abs(z)), -math.atan2(abs(z.imag), z.real))


@jitable
def compute_detection_probability(s: complex, a: float) -> complex:
    """Return h(s) = ₂F₁(1, a; 1 + a; 1 − 1/s) for a = 1 / fitness, by the expansion that converges fastest.

    For 0 < s ≤ 1, h(s) is the probability that a clone leaves at least one colony when a fraction `s` is plated.
    """
    squared_distance = compute_squared_modulus(s - 1)
    if a == 1 and squared_distance > _MIN_CLOSED_FORM_SQUARED_DISTANCE:
        return s * _compute_log_below_cut(s) / (s - 1)
    # Each term multiplies the error of an expansion by its rate. The fraction is used if it needs half as many terms.
    series_rate = math.sqrt(compute_squared_modulus(s) / (squared_distance + _ZERO_GUARD))
    if series_rate > 0.5:
        sqrt_s = cmath.sqrt(s)
        fraction_rate = math.sqrt(compute_squared_modulus(sqrt_s - 1) / compute_squared_modulus(sqrt_s + 1))
        if fraction_rate < series_rate * series_rate:
            return _evaluate_continued_fraction(1 - 1 / s, a, 3 + _count_required_terms(fraction_rate))
    return _evaluate_power_series(s / (s - 1), a, 2 + _count_required_terms(series_rate))


@inline_jitable
def compute_detection_derivative(s: complex, a: float, h: complex) -> complex:
    """Return h′(s) = a (s − h) / (s (s − 1)), given `h` = `compute_detection_probability(s, a)`.

    It is only used to choose the path of integration, so six digits suffice.
    """
    if compute_squared_modulus(s - 1) > _MIN_DERIVATIVE_SQUARED_DISTANCE:
        return a * (s - h) / (s * (s - 1))
    return complex(a / (a + 1))


@inline_jitable
def _count_required_terms(convergence_rate: float) -> int:
    """Return the number of terms n at which `convergence_rate`ⁿ reaches the truncation tolerance, rounded down."""
    return int(_TRUNCATION_LOG_TOLERANCE / -math.log(convergence_rate + _ZERO_GUARD))


@inline_jitable
def _evaluate_continued_fraction(y: complex, a: float, n_terms: int) -> complex:
    """Return ₂F₁(1, a; 1 + a; y) from the first `n_terms` terms of Gauss's continued fraction."""
    denominator = complex(1.0)
    for k in range(n_terms, 0, -1):
        factor = k // 2 + a * (k % 2)
        coefficient = factor * factor / ((a + k - 1) * (a + k) * compute_squared_modulus(denominator))
        denominator = 1 - y * denominator.conjugate() * coefficient
    return 1 / denominator


@inline_jitable
def _evaluate_power_series(x: complex, a: float, n_terms: int) -> complex:
    """Return h(s) = a π (−x)^a / sin(πa) − a Σ x^k / (a − k), for x = s / (s − 1) and k from 1 to `n_terms`.

    The first term and the one with k nearest to a have opposite poles at integer a, so they are evaluated as a pair.
    """
    nearest_k = int(a + 0.5)
    offset = a - nearest_k
    log_minus_x = _compute_log_below_cut(-x)
    total = complex(0.0)
    for k in range(n_terms, 0, -1):
        total = x * (total + (0.0 if k == nearest_k else 1 / (k - a)))
    if nearest_k == 0:
        return a * (total + math.pi / math.sin(math.pi * a) * cmath.exp(a * log_minus_x))
    angle = math.pi * offset
    if abs(angle) < _MAX_TAYLOR_ANGLE:
        log_inverse_sinc = angle**2 * (1 / 6 + angle**2 * (1 / 180 + angle**2 * (1 / 2835 + angle**2 / 37800)))
    else:
        log_inverse_sinc = math.log(angle / math.sin(angle))
    if offset == 0:
        pole_pair = log_minus_x
    else:
        pole_pair = compute_complex_expm1(offset * log_minus_x + log_inverse_sinc) * (1 / offset)
    for _ in range(nearest_k):
        pole_pair *= x
    return a * (total + pole_pair)


@cache
def _build_trapezoid_rule() -> tuple[Floats, Floats]:
    """Return the nodes in log(z − 1), and the weights of z^(−k−1) dz as (n_nodes, MAX_RECURSION_COUNT), k from 1."""
    nodes = np.arange(-45, 60, _TRAPEZOID_STEP)
    log_weights = nodes[:, None] - np.arange(2, MAX_RECURSION_COUNT + 2) * np.logaddexp(0, nodes)[:, None]
    return nodes, np.where(log_weights > _MIN_LOG_WEIGHT, _TRAPEZOID_STEP * np.exp(log_weights), 0)


def compute_clone_size_pmf(plating: Floats, inverse_fitness: Floats) -> Floats:
    """Return the probabilities q_k that one mutation leaves k = 1 to `MAX_RECURSION_COUNT` colonies.

    `plating` (e) and `inverse_fitness` (a) have shape (n,), and the result (n, MAX_RECURSION_COUNT). The probabilities
    are integrals along the branch cut: q_k = a ∫₁^∞ x^a z^(−k−1) dz, with x / (1 − x) = e (z − 1).
    """
    nodes, weights = _build_trapezoid_rule()
    a = inverse_fitness[:, None]
    x = expit(nodes + np.log(plating)[:, None])
    return np.einsum("en,nk->ek", a * x**a, weights)
