"""One Luria-Delbrück probability by Cauchy's formula, at a cost that does not grow with the count.

With z = exp(ζ) and the generating function G = exp(K), P(n) = Im ∫ exp(K − nζ) dζ / π along any path that leaves the
real axis left of the branch cut ζ ≥ 0 and ends where the integrand is negligible. A factor 1 / (1 − z) gives the tails.
The path is chosen to avoid cancellation, which keeps the relative error small however improbable the count:

- By default it is a ray from the saddle point, at 60°. K is a positive mixture of simple poles on the cut, and at that
  angle each of them makes the integrand decrease, while its phase changes by at most √3 radians for each factor e.
- In the right tail of slow-growing mutants the probability is far below the integrand anywhere off the cut. The path
  then follows the cut, where the imaginary part is explicit, and turns onto such a ray if the integrand stops
  decreasing.

K is the cumulant generating function (CGF). It depends on ζ through m h, with h from :mod:`.clone_sizes`. At z = 0,
m h is the expected number of detected clones, so the code calls it `detected_clones` for every z.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from umifit._core.numerics.jit import inline_jitable, jitable

from .clone_sizes import (
    compute_complex_expm1,
    compute_detection_derivative,
    compute_detection_probability,
    compute_squared_modulus,
)

_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = np.polynomial.legendre.leggauss(16)  # on [−1, 1]
_SEGMENT_NODES = (1 + _LEGENDRE_NODES) / 2  # on [0, 1]
_SEGMENT_WEIGHTS = _LEGENDRE_WEIGHTS / 2
_RAY_DIRECTION = cmath.exp(1j * math.pi / 3)
_MAX_LOG_CHANGE_PER_SEGMENT = 14.0  # the change in the integrand's logarithm that one segment integrates to 1e-13
_TRUNCATION_TOLERANCE = 1e-14  # the path ends where the integrand is this fraction of the integral
_MAX_TAIL_INDEX_FOR_RAY = 1.25  # up to this a = 1 / fitness, a ray loses a factor of at most n^(a − 1) to cancellation
# K's curvature between 0 and the saddle point. Below it, the count is about 3 standard deviations above the mean.
_MAX_CURVATURE_FOR_CUT = 0.1
_SADDLE_TOLERANCE = 0.4  # of the derivative in log u; the integral is exact from any start, so this can be loose
_MAX_ITERATIONS = 500


class CultureParameters(NamedTuple):
    """The parameters of the distribution of one culture's mutant count."""

    m: float  # the expected number of mutations
    plating: float  # the effective plated fraction e, which cell death can raise above 1
    inverse_fitness: float  # a = 1 / fitness
    squared_cv: float  # κ, the squared coefficient of variation of a gamma-distributed m; 0 for a fixed m


class ScaledProbability(NamedTuple):
    """A probability P and its derivatives in log m, each divided by exp(`log_scale`) to avoid underflow."""

    log_scale: float
    value: float
    first_derivative: float
    second_derivative: float


@inline_jitable
def compute_cgf(detected_clones: complex, squared_cv: float) -> complex:
    """Return K = −log(1 + κ m h) / κ, or its limit −m h at κ = 0, for `detected_clones` m h and `squared_cv` κ."""
    if squared_cv == 0:
        return -detected_clones
    x = squared_cv * detected_clones
    if compute_squared_modulus(x) < 0.25:
        log_squared_modulus = math.log1p(2 * x.real + compute_squared_modulus(x))
    else:
        log_squared_modulus = math.log(compute_squared_modulus(1 + x))
    return complex(log_squared_modulus / 2, math.atan2(x.imag, 1 + x.real)) * (-1 / squared_cv)


@jitable
def _evaluate_cgf_derivative(zeta: complex, culture: CultureParameters) -> tuple[complex, complex]:
    """Return m h, the argument of :func:`compute_cgf`, and the derivative dK/dζ, both at z = exp(`zeta`)."""
    z_minus_one = compute_complex_expm1(zeta)
    s = -culture.plating * z_minus_one
    h = compute_detection_probability(s, culture.inverse_fitness)
    h_derivative = compute_detection_derivative(s, culture.inverse_fitness, h)
    fixed_m_derivative = culture.m * culture.plating * (z_minus_one + 1) * h_derivative
    return culture.m * h, fixed_m_derivative / (1 + culture.squared_cv * culture.m * h)


@jitable
def _find_saddle_point(n: float, culture: CultureParameters) -> float:
    """Return approximately the u > 0 that minimizes K(−u) + n u − log u, by bisection in log u.

    The contour for the count `n` starts at ζ = −u. The term −log u keeps it away from the branch point at 0.
    """
    low = 1 / n
    high = math.inf
    low_slope = -math.inf
    high_slope = math.inf
    for _ in range(_MAX_ITERATIONS):
        if high != math.inf:
            u = math.sqrt(low * high)
        elif low_slope == -math.inf:  # the first iteration
            u = low * 1.5
        else:
            u = low * 8.0
        _, cgf_derivative = _evaluate_cgf_derivative(complex(-u), culture)
        slope = n - cgf_derivative.real - 1 / u
        if abs(slope) * u < _SADDLE_TOLERANCE:
            return u
        if slope < 0:
            low = u
            low_slope = slope
        else:
            high = u
            high_slope = slope
        if (high_slope - low_slope) * (high - low) < 1:  # the objective varies by less than 1 within the bracket
            break
    return math.sqrt(low * high)


@jitable
def _integrate_segment(
    start: complex, span: complex, n: float, culture: CultureParameters, is_tail: bool, subtract_one: bool,
    log_scale: float,
) -> tuple[ScaledProbability, float]:  # fmt: skip
    """Integrate Im exp(K − nζ − `log_scale`) from ζ = `start` to `start + span`, by Gauss-Legendre quadrature.

    `is_tail` divides the integrand by 1 − z, and `subtract_one` replaces exp(K) by exp(K) − 1. Return the integral with
    its derivatives in log m, and |`span`| times the modulus of the integrand at the last node.
    """
    value = first_derivative = second_derivative = 0.0
    term = complex(0.0)
    for j in range(len(_SEGMENT_NODES)):
        node = _SEGMENT_NODES[j]
        jacobian = 1.0
        if start == 0:  # substitute t⁴ for t, to concentrate the nodes near the branch point
            jacobian = 4 * node**3
            node = node**4
        zeta = start + span * node
        z_minus_one = compute_complex_expm1(zeta)
        h = compute_detection_probability(-culture.plating * z_minus_one, culture.inverse_fitness)
        detected_clones = culture.m * h
        cgf = compute_cgf(detected_clones, culture.squared_cv)
        weight = span * (_SEGMENT_WEIGHTS[j] * jacobian)
        if is_tail:
            weight /= -z_minus_one
        if subtract_one:
            weight *= cmath.exp(-n * zeta - log_scale)
            term = weight * compute_complex_expm1(cgf)
            full_term = term + weight
        else:
            term = full_term = weight * cmath.exp(cgf - n * zeta - log_scale)
        damping = 1 / (1 + culture.squared_cv * detected_clones) if culture.squared_cv else complex(1.0)
        score = -detected_clones * damping  # dK / d log m
        value += term.imag
        first_derivative += (full_term * score).imag
        second_derivative += (full_term * score * (score + damping)).imag
    return ScaledProbability(log_scale, value, first_derivative, second_derivative), abs(term) / _SEGMENT_WEIGHTS[-1]


@inline_jitable
def _compute_log_derivative_bound(
    cgf_derivative: complex, n: float, culture: CultureParameters, subtract_one: bool
) -> float:
    """Return a bound on |d log(integrand) / dζ| where K′ is `cgf_derivative`, which limits a segment's length.

    κ K′ is the inverse distance to the singularity of the gamma mixture. `subtract_one` adds a term exp(−nζ).
    """
    return max(abs(cgf_derivative - n), 12 * culture.squared_cv * abs(cgf_derivative), n if subtract_one else 0.0)


@inline_jitable
def _should_follow_cut(u: float, cgf_derivative: complex, culture: CultureParameters) -> bool:
    """Return whether the count lies so far in the right tail of slow-growing mutants that a ray would lose digits.

    −`u` is the saddle point, and `cgf_derivative` is K′ there.
    """
    if culture.inverse_fitness <= _MAX_TAIL_INDEX_FOR_RAY:
        return False
    mean_count = culture.m * culture.plating * culture.inverse_fitness / (culture.inverse_fitness - 1)
    return u * (mean_count - cgf_derivative.real) < _MAX_CURVATURE_FOR_CUT


@jitable
def integrate_contour(n: float, culture: CultureParameters, is_tail: bool) -> tuple[ScaledProbability, bool]:
    """Compute P(Y = n), or a tail probability if `is_tail`, for a count `n` of at least `MAX_RECURSION_COUNT`.

    Return the probability, which is NaN if the integral does not converge, and whether a tail is P(Y > n) rather than
    P(Y ≤ n). The path determines which tail is computed. `log_scale` is 0 for the upper one.
    """
    u = _find_saddle_point(n, culture)
    detected_clones, cgf_derivative = _evaluate_cgf_derivative(complex(-u), culture)
    saddle_cgf = compute_cgf(detected_clones, culture.squared_cv).real
    is_on_cut = _should_follow_cut(u, cgf_derivative, culture)
    subtract_one = not is_on_cut and saddle_cgf > -1  # the constant 1 integrates to 0, and would dominate G − 1
    is_upper_tail = is_on_cut or subtract_one
    log_scale = 0.0 if is_upper_tail else saddle_cgf + n * u

    zeta = complex(0.0) if is_on_cut else complex(-u)
    step = u / 4 if is_on_cut else 1.5 * u
    start_bound = _compute_log_derivative_bound(cgf_derivative, n, culture, subtract_one)
    max_log_change = _MAX_LOG_CHANGE_PER_SEGMENT
    value = first_derivative = second_derivative = 0.0
    for _ in range(_MAX_ITERATIONS):
        step = min(step, max_log_change / start_bound)
        span = step * (complex(1.0) if is_on_cut else _RAY_DIRECTION)
        detected_clones, cgf_derivative = _evaluate_cgf_derivative(zeta + span, culture)
        end_bound = _compute_log_derivative_bound(cgf_derivative, n, culture, subtract_one)
        leaves_cut = is_on_cut and (cgf_derivative.real > n or culture.squared_cv * detected_clones.real < -1)
        if step * end_bound > 1.2 * max_log_change or (leaves_cut and step * max(start_bound, end_bound) > 2):
            step *= 0.6
            continue
        segment, end_magnitude = _integrate_segment(zeta, span, n, culture, is_tail, subtract_one, log_scale)
        value += segment.value
        first_derivative += segment.first_derivative
        second_derivative += segment.second_derivative
        if end_magnitude <= _TRUNCATION_TOLERANCE * abs(value):
            factor = (-1 if is_tail and is_upper_tail else 1) / math.pi
            result = ScaledProbability(log_scale, factor * value, factor * first_derivative, factor * second_derivative)
            return result, is_upper_tail
        zeta += span
        start_bound = end_bound
        is_on_cut = is_on_cut and not leaves_cut
        step = min(3 * step, 2.5 * abs(zeta))
        # A segment that contributes little to the integral can have a larger relative error.
        max_log_change = _MAX_LOG_CHANGE_PER_SEGMENT * max(abs(value) / end_magnitude, 1.0) ** (1 / 40)
    return ScaledProbability(math.nan, math.nan, math.nan, math.nan), is_upper_tail
