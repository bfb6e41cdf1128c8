"""The Luria-Delbrück distribution: small counts by the Ma-Sandri-Sarkar recursion, large ones by a contour integral."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.utils.arrays import Floats, Ints

from .clone_sizes import MAX_RECURSION_COUNT, compute_clone_size_pmf, compute_detection_probability
from .contour_integral import CultureParameters, ScaledProbability, compute_cgf, integrate_contour

EVENT_EQUAL, EVENT_LESS_EQUAL, EVENT_GREATER = range(3)  # the events Y = count, Y ≤ count and Y > count
# The rows of a result, and the first three rows of the recursion's scratch table.
VALUE_ROW, FIRST_DERIVATIVE_ROW, SECOND_DERIVATIVE_ROW = range(3)
_CLONE_SIZE_ROW = 3  # of the scratch table

# The ranges within which the numerics are tested.
FITNESS_RANGE = (0.1, 10.0)
MIN_PLATING = 1e-9
MAX_DEATH_PROBABILITY = 0.49
MAX_CV = 2.0
MAX_MUTATIONS = 1e12

_MAX_COMPLEMENTED_PROBABILITY = 0.99  # for a larger P(Y ≤ n), 1 − P(Y ≤ n) loses digits
_MIN_TILT_POWER = 1e-200  # smaller powers of 1 / tilt are set to 0, so that they do not become subnormal


@dataclass(frozen=True)
class GrowthParameters:
    """The parameters that all cultures share."""

    death: float = 0.0  # the probability that a cell dies rather than divides
    cv: float = 0.0  # the coefficient of variation of the final cell number, which is gamma-distributed

    @property
    def survival_probability(self) -> float:
        """The probability that a cell's lineage never becomes extinct."""
        return (1 - 2 * self.death) / (1 - self.death)


class _CloneSizeTables(NamedTuple):
    """The clone size distribution of each distinct pair of plating and fitness."""

    pair_index: Ints  # (n_cultures,): each culture's pair
    effective_plating: Floats  # (n_pairs,): the plated fraction over the survival probability
    inverse_fitness: Floats  # (n_pairs,)
    pmf: Floats  # (n_pairs, MAX_RECURSION_COUNT): the probabilities of 1, 2, ... colonies


@dataclass(frozen=True)
class LuriaDelbruck:
    """The distributions of the mutant counts of several cultures, as functions of m.

    m is the expected number of mutations whose clones would never become extinct. On that scale, cell death only
    replaces the plated fraction e by e / survival probability, which may exceed 1.
    """

    plating: Floats  # (n_cultures,): the plated fraction
    fitness: Floats  # (n_cultures,): the mutants' net growth rate over the wild type's
    growth: GrowthParameters

    @cached_property
    def _clone_size_tables(self) -> _CloneSizeTables:
        """The clone size distributions of the cultures, which do not depend on m."""
        pairs, pair_index = np.unique(self.plating + 1j * self.fitness, return_inverse=True)
        effective_plating = pairs.real / self.growth.survival_probability
        inverse_fitness = 1 / pairs.imag
        pmf = compute_clone_size_pmf(effective_plating, inverse_fitness)
        return _CloneSizeTables(pair_index, effective_plating, inverse_fitness, pmf)

    def compute_log_probability(self, counts: ArrayLike, m: ArrayLike, event: ArrayLike) -> Floats:
        """Return each culture's log-probability of `event`, and its first and second derivatives in log m.

        `counts`, `m` and `event` (an `EVENT_*` code) are scalars or have shape (n_cultures,). The result has shape
        (3, n_cultures). Consecutive cultures with the same parameters share one recursion.
        """
        n_cultures = len(self.plating)
        results = np.empty((3, n_cultures))
        _compute_event_log_probabilities(
            np.full(n_cultures, counts, np.float64),
            np.full(n_cultures, m, np.float64),
            np.full(n_cultures, event, np.int64),
            *self._clone_size_tables,
            float(self.growth.cv) ** 2,
            np.empty((4, MAX_RECURSION_COUNT + 1)),
            results,
        )
        return results

    def compute_log_pgf(self, z: float, m: Floats) -> Floats:
        """Return each culture's log E[z^Y], the log probability generating function, for 0 ≤ `z` < 1."""
        tables = self._clone_size_tables
        s = tables.effective_plating * (1 - z)
        detection_probability = list(map(_compute_detection_on_real_axis, s, tables.inverse_fitness, strict=True))
        detected_clones = m * np.array(detection_probability)[tables.pair_index]
        squared_cv = self.growth.cv**2
        return -np.log1p(squared_cv * detected_clones) / squared_cv if squared_cv else -detected_clones


@kernel
def _compute_detection_on_real_axis(s: float, a: float) -> float:
    """Return the probability that a clone leaves a colony, for the plated fraction `s` and `a` = 1 / fitness."""
    return compute_detection_probability(complex(s), a).real


@inline_jitable
def _store_tilted_clone_sizes(table: Floats, clone_size_pmf: Floats, pair: int, tilt: float) -> None:
    """Write q_k / `tilt`^k to `table[_CLONE_SIZE_ROW, k]` for k ≥ 1, where q_k is `clone_size_pmf[pair, k − 1]`."""
    power = 1.0
    for k in range(MAX_RECURSION_COUNT):
        power = power / tilt if power > _MIN_TILT_POWER else 0.0
        table[_CLONE_SIZE_ROW, k + 1] = clone_size_pmf[pair, k] * power


@jitable
def _extend_recursion(table: Floats, last_count: int, n: int, coefficient: float, squared_cv: float) -> None:
    """Extend R_i = (c / i) Σ_k (k + κ (i − k)) q_k R_(i−k) from i = `last_count` + 1 to `n`, in place in `table`.

    c is `coefficient`, and κ is `squared_cv`. `table` has shape (4, MAX_RECURSION_COUNT + 1). Its first three rows hold
    R and its two derivatives in log c, and `_CLONE_SIZE_ROW` holds q.
    """
    for i in range(last_count + 1, n + 1):
        value = first_derivative = second_derivative = 0.0
        for k in range(1, i + 1):
            weight = (k + squared_cv * (i - k)) * table[_CLONE_SIZE_ROW, k]
            value += weight * table[VALUE_ROW, i - k]
            first_derivative += weight * table[FIRST_DERIVATIVE_ROW, i - k]
            second_derivative += weight * table[SECOND_DERIVATIVE_ROW, i - k]
        factor = coefficient / i
        table[VALUE_ROW, i] = factor * value
        table[FIRST_DERIVATIVE_ROW, i] = factor * (value + first_derivative)
        table[SECOND_DERIVATIVE_ROW, i] = factor * (value + 2 * first_derivative + second_derivative)


@jitable
def _sum_recursion_probabilities(
    table: Floats, low: int, high: int, detected_clones: float, squared_cv: float, tilt: float
) -> ScaledProbability:
    """Return P(`low` ≤ Y ≤ `high`) = P(0) Σ R_k `tilt`^k, from a `table` that :func:`_extend_recursion` has filled.

    `detected_clones` is the expected number of clones that leave a colony, which with `squared_cv` determines P(0).
    """
    value = first_sum = second_sum = 0.0  # of R and its derivatives in log c
    for k in range(low, high + 1):
        value = value / tilt + table[VALUE_ROW, k]
        first_sum = first_sum / tilt + table[FIRST_DERIVATIVE_ROW, k]
        second_sum = second_sum / tilt + table[SECOND_DERIVATIVE_ROW, k]
    damping = 1 / (1 + squared_cv * detected_clones)  # d log c / d log m
    score = -detected_clones * damping  # d log P(0) / d log m
    first_derivative = damping * first_sum + score * value
    second_derivative = damping * (damping * second_sum + (2 + squared_cv) * score * first_sum)
    second_derivative += score * (score + damping) * value
    log_scale = compute_cgf(complex(detected_clones), squared_cv).real + high * math.log(tilt)
    return ScaledProbability(log_scale, value, first_derivative, second_derivative)


@inline_jitable
def _compute_complement(probability: ScaledProbability) -> ScaledProbability:
    """Return 1 − `probability`, with a `log_scale` of 0."""
    scale = math.exp(probability.log_scale)
    value = 1 - scale * probability.value
    return ScaledProbability(0.0, value, -scale * probability.first_derivative, -scale * probability.second_derivative)


@inline_jitable
def _add_mass_beyond_recursion(probability: ScaledProbability, culture: CultureParameters) -> ScaledProbability:
    """Return `probability` + P(Y > MAX_RECURSION_COUNT), with a `log_scale` of 0."""
    tail, is_upper_tail = integrate_contour(float(MAX_RECURSION_COUNT), culture, True)
    if not is_upper_tail:
        tail = _compute_complement(tail)
    scale = math.exp(probability.log_scale)
    return ScaledProbability(
        tail.log_scale,
        tail.value + scale * probability.value,
        tail.first_derivative + scale * probability.first_derivative,
        tail.second_derivative + scale * probability.second_derivative,
    )


@kernel
def _compute_event_log_probabilities(
    counts: Floats, m: Floats, event: Ints, pair_index: Ints, plating: Floats, inverse_fitness: Floats,
    clone_size_pmf: Floats, squared_cv: float, table: Floats, results: Floats,
) -> None:  # fmt: skip
    """Write each culture's log-probability of `event`, and its two derivatives in log m, to `results` (3, n_cultures).

    `counts`, `m` and `event` have shape (n_cultures,). The next four arrays are the fields of `_CloneSizeTables`.
    `table` (4, MAX_RECURSION_COUNT + 1) is scratch space for :func:`_extend_recursion`.
    """
    last_count = 0  # the largest count in `table`, or −1 if `table` is for other parameters
    detected_clones = coefficient = 0.0
    tilt = 1.0
    table[VALUE_ROW, 0] = 1.0
    table[FIRST_DERIVATIVE_ROW, 0] = 0.0
    table[SECOND_DERIVATIVE_ROW, 0] = 0.0
    for i in range(len(counts)):
        pair = pair_index[i]
        culture = CultureParameters(m[i], plating[pair], inverse_fitness[pair], squared_cv)
        is_tail = event[i] != EVENT_EQUAL
        if i == 0 or m[i] != m[i - 1] or pair != pair_index[i - 1]:
            last_count = -1
        if counts[i] > MAX_RECURSION_COUNT:
            probability, is_upper_tail = integrate_contour(counts[i], culture, is_tail)
        else:
            if last_count < 0:
                last_count = 0
                h = compute_detection_probability(complex(culture.plating), culture.inverse_fitness).real
                detected_clones = culture.m * h
                coefficient = culture.m / (1 + squared_cv * detected_clones)
                # R_n is P(n) / P(0) / tilt^n, so that it cannot overflow.
                tilt = max(coefficient * clone_size_pmf[pair, 0] / 16, 1.0)
                _store_tilted_clone_sizes(table, clone_size_pmf, pair, tilt)
            n = int(counts[i])
            _extend_recursion(table, last_count, n, coefficient, squared_cv)
            last_count = max(last_count, n)
            probability = _sum_recursion_probabilities(table, 0 if is_tail else n, n, detected_clones, squared_cv, tilt)
            is_upper_tail = False
            if (
                event[i] == EVENT_GREATER
                and math.exp(probability.log_scale) * probability.value > _MAX_COMPLEMENTED_PROBABILITY
            ):
                _extend_recursion(table, last_count, MAX_RECURSION_COUNT, coefficient, squared_cv)
                last_count = MAX_RECURSION_COUNT
                probability = _sum_recursion_probabilities(table, n + 1, last_count, detected_clones, squared_cv, tilt)
                probability = _add_mass_beyond_recursion(probability, culture)
                is_upper_tail = True
        if is_tail and is_upper_tail != (event[i] == EVENT_GREATER):
            probability = _compute_complement(probability)
        score = probability.first_derivative / probability.value
        results[VALUE_ROW, i] = probability.log_scale + np.log(probability.value)
        results[FIRST_DERIVATIVE_ROW, i] = score
        results[SECOND_DERIVATIVE_ROW, i] = probability.second_derivative / probability.value - score**2
