"""Stationary probabilities of the telegraph model: Y ~ Poisson(k_syn p), with p ~ Beta(k_on, k_off).

With mean m, a = k_on and on-fraction ρ, let f_n be the probability that the gene is off given n molecules. The master
equation gives a backward recurrence that never subtracts, so it is stable for all parameters:

    U = m f_{n+1} + β,   D = U + ρ (n + a),   f_n = U / D,   P(n + 1) / P(n) = m (n + a) / ((n + 1) D),

where β = a (1 − ρ). ρ = 0 is exactly the negative binomial with φ = 1/a, and ρ = 1 is the Poisson.
"""

from typing import NamedTuple

import numpy as np

from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_zero_rows,
    fill_lanes,
    load_row,
    simd_log,
    store_row,
)
from umifit._core.utils.arrays import Floats, Ints

MIN_CONVOLVED_PROBABILITY = 1e-300  # of two copies, which are convolved without logarithms
MAX_RECURRENCE_LENGTH = 20_000_000  # terms; about a tenth of a second
MAX_SAFE_EXPONENT = 600.0  # numbers within e^±600 are safe from overflow and underflow
_TABLE_LOG_TOLERANCE = 40.0  # the recurrence starts where probabilities have fallen by e^−40, below double precision
_RESCALING_INTERVAL = 10  # steps between rescalings, which is safe while a step changes a product by less than 1e30
_MIN_MEAN = 1e-20  # smaller means are extrapolated from this one
_TINY = 1e-300  # prevents a division by 0 and a logarithm of 0

# The columns of a table of distributions: the fields of `TelegraphParameters`, and the number of gene copies.
_MEAN, _K_ON, _ON_FRACTION, _OFF_FRACTION, _COPIES = range(5)
# The first axis of the result of `compute_telegraph_log_probs`.
_LOG_PMF, _LOG_UPPER_TAIL, _LOG_LOWER_TAIL = range(3)


class TelegraphParameters(NamedTuple):
    """The parameters of the stationary distribution, as scalars, SIMD vectors or arrays.

    Both fractions are kept, because either may be too small to recover from the other.
    """

    mean: SimdVector  # m
    k_on: SimdVector  # a, per mRNA lifetime
    on_fraction: SimdVector  # ρ = k_on / (k_on + k_off)
    off_fraction: SimdVector  # 1 − ρ


@jitable
def find_recurrence_start(
    parameters: TelegraphParameters,
    min_mean: float,
    max_count: int,
    tail_start: float,
    log_tolerance: float,
    max_length: int,
) -> tuple[int, int]:
    """Return the counts at which the backward recurrence must start: one for probabilities, and one for their ratios.

    `parameters` holds scalars, and the starts are valid for means from `min_mean` to `parameters.mean`. For both, the
    error of the initial f must shrink by exp(−log_tolerance) before the count `max_count`. For probabilities, the PMF
    must also have fallen by that factor since the count `tail_start`. Both rates follow from the fixed point of the
    recurrence at each n. Return (−1, −1) if the first start would exceed `max_length`.
    """
    m = parameters.mean
    a = parameters.k_on
    rho = parameters.on_fraction
    beta = a * parameters.off_fraction
    n = np.floor(min(tail_start, max_count))
    log_pmf_ratio = 0.0
    log_error = 0.0
    if rho * (max_count + a) < m:  # below k_syn, the initial f can be too small by this factor
        log_error = np.log1p(rho * (max_count + a) / max(beta, _TINY))
    ratio_start = 0
    while n < max_length:
        # Near a narrow peak a long stride would overshoot by far, so stop at `tail_start` and at `max_count`.
        tail_stop = np.ceil(tail_start) if n < tail_start else np.inf
        count_stop = max_count if n < max_count else np.inf
        stride = min(1 + np.floor(n / 8), min(tail_stop, count_stop) - n)
        offset = beta + rho * (n + a)
        if n >= tail_start:
            step_ratio = m * (n + a) / ((n + 1) * _solve_recurrence_fixed_point(m, offset, beta))
            log_pmf_ratio = min(log_pmf_ratio + stride * np.log(step_ratio), 0.0)
        if n >= max_count and ratio_start == 0:
            # Errors shrink least where the mean equals the offset, so take the mean and the step nearest to that.
            worst_mean = min(max(offset, min_mean), m)
            offset_increase = min(max(min_mean - offset, 0.0), rho * stride)
            denominator = _solve_recurrence_fixed_point(worst_mean, offset + offset_increase, beta)
            contraction = worst_mean * (rho * (n + a) + offset_increase) / denominator**2
            log_error += stride * np.log(contraction + _TINY)
        n += stride
        if log_error < -log_tolerance and ratio_start == 0:
            ratio_start = int(n) + 1
        if max(log_pmf_ratio, log_error) < -log_tolerance:
            return int(n) + 1, ratio_start
    return -1, -1


@jitable
def _solve_recurrence_fixed_point(m: float, offset: float, beta: float) -> float:
    """Return the recurrence's denominator D at its fixed point f_n = f_{n+1}, for mean m and offset = β + ρ (n + a)."""
    return (offset + m + np.sqrt((offset - m) ** 2 + 4 * m * beta)) / 2


@inline_jitable
def _run_recurrence_segment(
    parameters: TelegraphParameters, n: int, stop: int, off_probability: SimdVector, hazard: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    """Run the recurrence from count `n` down to `stop`, given f_n (`off_probability`) and `hazard` = P(n) / P(Y ≥ n).

    Return f_stop, the hazard at `stop` over that at `n`, P(Y ≥ n) / P(Y ≥ stop), and P(stop) / P(n).
    """
    scale = 1.0 / (parameters.mean + parameters.k_on + parameters.on_fraction)
    m = parameters.mean * scale
    rho = parameters.on_fraction * scale
    beta = parameters.k_on * parameters.off_fraction * scale
    # f is kept as numerator / denominator, which takes the vector division out of the loop.
    numerator = off_probability
    denominator = survival = step_product = fill_lanes(1.0)
    for i in range(n - 1, stop - 1, -1):
        shifted_count = parameters.k_on + i
        off_term = m * numerator
        numerator = off_term + beta * denominator
        denominator = off_term + (beta + rho * shifted_count) * denominator
        step = m * shifted_count * (1.0 / (i + 1))
        step_product = step_product * step
        survival = step * survival + hazard * denominator
    inverse = 1.0 / survival
    return numerator / denominator, denominator * inverse, step_product * inverse, denominator / step_product


@inline_jitable
def _initialize_off_probability(parameters: TelegraphParameters, n: int) -> SimdVector:
    """Return an initial f_n = P(off | n molecules), which is exact in the negative binomial and Poisson limits."""
    beta = parameters.k_on * parameters.off_fraction
    return beta / (beta + parameters.on_fraction * (parameters.k_on + n))


@jitable
def run_backward_recurrence(
    parameters: TelegraphParameters, start: int, counts: Ints, log_pmf: Floats, log_survival: Floats
) -> None:
    """Write log P(Y = y) to `log_pmf` and log P(Y ≥ y) to `log_survival`, in row i for y = `counts[i]`.

    `counts` is increasing, and the tables have one column for each SIMD lane of `parameters`. The recurrence runs down
    from the count `start`, which :func:`find_recurrence_start` gives.
    """
    off_probability = _initialize_off_probability(parameters, start)
    hazard = fill_lanes(1.0)
    log_hazard = log_tail = fill_lanes(0.0)  # `log_tail` is log(P(Y ≥ n) / P(Y ≥ start))
    n = start
    row = len(counts) - 1
    while n > 0:
        stop = max(n - _RESCALING_INTERVAL, counts[row] if row >= 0 else 0)
        off_probability, hazard_ratio, survival_ratio, _ = _run_recurrence_segment(
            parameters, n, stop, off_probability, hazard
        )
        hazard = hazard * hazard_ratio
        log_hazard = log_hazard + simd_log(hazard_ratio)
        log_tail = log_tail - simd_log(survival_ratio)
        n = stop
        if row >= 0 and n == counts[row]:
            store_row(log_pmf, row, log_hazard)
            store_row(log_survival, row, log_tail)
            row -= 1
    for row in range(len(counts)):
        normalized_tail = load_row(log_survival, row) - log_tail
        store_row(log_survival, row, normalized_tail)
        store_row(log_pmf, row, load_row(log_pmf, row) + normalized_tail)


@inline_jitable
def compute_max_rescaling_interval(parameters: TelegraphParameters, min_mean: float, start: int) -> int:
    """Compute how many steps a recurrence from the count `start` can take before a product may overflow or underflow.

    `parameters` holds scalars, and the result is valid for means from `min_mean` to `parameters.mean`.
    """
    upper_bound = 2 * (parameters.mean + parameters.k_on + start + 1)
    max_step_factor = upper_bound / (min(min_mean, 1.0) * min(parameters.k_on, 1.0))
    return max(int(MAX_SAFE_EXPONENT / np.log(max_step_factor)), 1)


@inline_jitable
def compute_log_pmf_ratios(
    parameters: TelegraphParameters,
    start: int,
    rescaling_interval: int,
    counts: Ints,
    p_zero_may_underflow: bool,
    log_ratios: Floats,
) -> SimdVector:
    """Write log(P(counts[i]) / P(counts[-1])) to row i of `log_ratios`, and return log P(0), for each SIMD lane.

    `counts` increases from 0. The recurrence runs down from the count `start`, with one logarithm for each count and
    each `rescaling_interval` steps, or two if `p_zero_may_underflow`. The result is correct only if `start` lies beyond
    the upper tail, and costs nothing if the caller discards it.
    """
    off_probability = _initialize_off_probability(parameters, start)
    hazard = fill_lanes(1.0)
    log_hazard = log_ratio = fill_lanes(0.0)
    n = start
    row = len(counts) - 1
    while n > 0:
        stop = max(n - rescaling_interval, counts[row])
        off_probability, hazard_ratio, _, pmf_ratio = _run_recurrence_segment(
            parameters, n, stop, off_probability, hazard
        )
        if row < len(counts) - 1:
            log_ratio = log_ratio + simd_log(pmf_ratio)
        if p_zero_may_underflow:
            log_hazard = log_hazard + simd_log(hazard_ratio)
        hazard = hazard * hazard_ratio
        n = stop
        if n == counts[row]:
            store_row(log_ratios, row, log_ratio)
            row -= 1
    return log_hazard if p_zero_may_underflow else simd_log(hazard)


@jitable
def tabulate_pmf_and_survival(parameters: TelegraphParameters, start: int, pmf: Floats, survival: Floats) -> None:
    """Write P(Y = y) to every row y of `pmf` and P(Y ≥ y) to that of `survival`, without logarithms, for convolution.

    The tables have one column for each SIMD lane of `parameters`. The recurrence runs down from the count `start`.
    """
    off_probability = _initialize_off_probability(parameters, start)
    hazard = fill_lanes(1.0)
    n = start
    while n > 0:
        stop = min(n - 1, max(n - _RESCALING_INTERVAL, len(pmf) - 1))
        off_probability, hazard_ratio, survival_ratio, _ = _run_recurrence_segment(
            parameters, n, stop, off_probability, hazard
        )
        hazard = hazard * hazard_ratio
        n = stop
        if n < len(pmf):
            store_row(pmf, n, hazard)
            store_row(survival, n, survival_ratio)
    tail = fill_lanes(1.0)
    for y in range(len(pmf)):
        survival_ratio = load_row(survival, y)
        store_row(survival, y, tail)
        store_row(pmf, y, load_row(pmf, y) * tail)
        tail = tail * survival_ratio


@inline_jitable
def convolve_at_count(left: Floats, right: Floats, y: int) -> SimdVector:
    """Compute Σ_{j ≤ y} left[j] right[y − j] from two counts × lanes tables, plus `MIN_CONVOLVED_PROBABILITY`."""
    sums = fill_lanes(MIN_CONVOLVED_PROBABILITY)
    for j in range(y + 1):
        sums = sums + load_row(left, j) * load_row(right, y - j)
    return sums


@jitable
def _run_two_copy_recurrence(
    parameters: TelegraphParameters, start: int, log_pmf: Floats, log_survival: Floats
) -> None:
    """Write log P(Y = y) and log P(Y ≥ y) to every row y of the tables, where Y sums two independent copies.

    The tables have one column for each SIMD lane of `parameters`. The recurrence runs down from the count `start`.
    """
    # The tables first hold one copy's probabilities. Overwriting from the last row preserves the rows still needed.
    pmf = log_pmf
    survival = log_survival
    tabulate_pmf_and_survival(parameters, start, pmf, survival)
    for y in range(len(pmf) - 1, -1, -1):
        # Either the first copy has j < y and the second at least y − j, or the first has at least y.
        tail = convolve_at_count(pmf, survival[1:], y - 1) + load_row(survival, y)
        store_row(log_pmf, y, simd_log(convolve_at_count(pmf, pmf, y)))
        store_row(log_survival, y, simd_log(tail))


def compute_telegraph_log_probs(
    parameters: TelegraphParameters, counts: Floats, exposure: Floats, *, lower_tail: bool, copies: Floats | int = 1
) -> Floats:
    """Compute log P(Y = y), log P(Y > y) and, if `lower_tail`, log P(Y < y), stacked along a first axis.

    `parameters` holds one array entry for each distribution, and Y sums one or two independent `copies` of it. Each
    result is distributions × counts × exposures, a shape to which `counts` broadcasts. Raise ValueError if the
    recurrence would be longer than `MAX_RECURRENCE_LENGTH`.
    """
    shape = np.broadcast_shapes(counts.shape, (len(parameters.mean), 1, len(exposure)))
    results = np.empty((3 if lower_tail else 2, *shape))
    n_rows = min(int(counts.max(initial=0)), MAX_RECURRENCE_LENGTH) + 2
    is_computed = _fill_log_probabilities(
        np.ascontiguousarray(np.column_stack(np.broadcast_arrays(*parameters, copies)), dtype=np.float64),
        np.broadcast_to(np.ascontiguousarray(counts, dtype=np.int64), shape),
        np.array(exposure, dtype=np.float64),
        results,
        np.arange(n_rows),
        allocate_zero_rows(1),
        allocate_zero_rows(n_rows),
        allocate_zero_rows(n_rows),
    )
    if not is_computed:
        raise ValueError(
            f"The telegraph distribution would need a recurrence over more than {MAX_RECURRENCE_LENGTH:,} counts. "
            "Molecular noise is negligible at counts this large: use the negative binomial."
        )
    return results


@kernel
def _fill_log_probabilities(
    distributions: Floats,
    counts: Ints,
    exposure: Floats,
    results: Floats,
    count_range: Ints,
    lane_means: Floats,
    log_pmf: Floats,
    log_survival: Floats,
) -> bool:
    """Fill `results` for :func:`compute_telegraph_log_probs`, and return False if a recurrence would be too long.

    `distributions` has the columns `_MEAN` to `_COPIES`, `counts` is distributions × counts × exposures, and `results`
    has a first axis of 2 or 3 before those. `count_range` is 0, 1, ..., max(counts) + 1. The other arrays are scratch
    tables with a lane for each of `SIMD_WIDTH` exposures: `lane_means` has one row, and the others one for each count.
    """
    for i in range(len(distributions)):
        mean = distributions[i, _MEAN]
        k_on = distributions[i, _K_ON]
        on_fraction = distributions[i, _ON_FRACTION]
        off_fraction = distributions[i, _OFF_FRACTION]
        for first_column in range(0, len(exposure), SIMD_WIDTH):
            n_lanes = min(SIMD_WIDTH, len(exposure) - first_column)
            max_count = 1
            min_mean = np.inf
            max_mean = 0.0
            for lane in range(SIMD_WIDTH):
                column = first_column + min(lane, n_lanes - 1)
                lane_means[0, lane] = max(mean * exposure[column], _MIN_MEAN)
                min_mean = min(min_mean, lane_means[0, lane])
                max_mean = max(max_mean, lane_means[0, lane])
                for j in range(counts.shape[1]):
                    max_count = max(max_count, counts[i, j, column] + 1)  # P(Y > y) is P(Y ≥ y + 1)
            start, _ = find_recurrence_start(
                TelegraphParameters(max_mean, k_on, on_fraction, off_fraction),
                min_mean,
                max_count,
                max(max_mean, max_count),
                _TABLE_LOG_TOLERANCE,
                MAX_RECURRENCE_LENGTH,
            )
            if start < 0:
                return False
            parameters = TelegraphParameters(
                load_row(lane_means, 0), fill_lanes(k_on), fill_lanes(on_fraction), fill_lanes(off_fraction)
            )
            if distributions[i, _COPIES] == 1:
                run_backward_recurrence(parameters, start, count_range[: max_count + 1], log_pmf, log_survival)
            else:
                _run_two_copy_recurrence(parameters, start, log_pmf[: max_count + 1], log_survival[: max_count + 1])
            for lane in range(n_lanes):
                column = first_column + lane
                is_clipped = lane_means[0, lane] == _MIN_MEAN
                log_mean_ratio = np.log(mean * exposure[column] / _MIN_MEAN) if is_clipped else 0.0
                _copy_lane_results(log_pmf, log_survival, lane, log_mean_ratio, counts, i, column, results)
    return True


@inline_jitable
def _copy_lane_results(
    log_pmf: Floats,
    log_survival: Floats,
    lane: int,
    log_mean_ratio: float,
    counts: Ints,
    i: int,
    column: int,
    results: Floats,
) -> None:
    """Look up `counts[i, :, column]` in one `lane` of the tables, and write to `results[:, i, :, column]`.

    `log_mean_ratio` is the log of the true mean over the tabulated one. It is 0 except below `_MIN_MEAN`, where P(y) is
    proportional to mean^y.
    """
    n_summed = 0
    log_lower_tail = -np.inf  # log P(Y < n_summed), which is reused while the counts increase
    for j in range(counts.shape[1]):
        y = counts[i, j, column]
        results[_LOG_PMF, i, j, column] = log_pmf[y, lane] + y * log_mean_ratio
        results[_LOG_UPPER_TAIL, i, j, column] = log_survival[y + 1, lane] + (y + 1) * log_mean_ratio
        if len(results) > _LOG_LOWER_TAIL:
            if y < n_summed:
                n_summed = 0
                log_lower_tail = -np.inf
            for n in range(n_summed, y):
                log_lower_tail = np.logaddexp(log_lower_tail, log_pmf[n, lane])
            n_summed = y
            results[_LOG_LOWER_TAIL, i, j, column] = log_lower_tail
