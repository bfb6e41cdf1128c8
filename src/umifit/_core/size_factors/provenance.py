"""Heuristics for whether recorded library sizes and stored size factors still describe the cells.

Row sums below the recorded library sizes mean either that genes were dropped, and the recorded values are correct, or
that counts were downsampled, and the row sums are.
"""

from collections import Counter
from fractions import Fraction

import numpy as np

from umifit._core.utils.arrays import Bools, Floats

MIN_SIZE_FACTOR_GENES = 10  # with fewer, a cell's total is mostly the count that it should explain
MIN_TRANSCRIPTOME_GENES = 10_000  # no selection of variable genes is this large
_MIN_CELL_FRACTION = 0.05  # of the cells must show a sign of downsampling
_THINNING_Z_THRESHOLD = 4.0  # standard errors by which binomial thinning may exceed its expected variance
_RATIO_TOLERANCE = 5e-16  # the relative rounding error of a ratio of two size factors
_MAX_LIBRARY_SIZE = 10**6  # with larger denominators, any ratio is too often close to a fraction
_N_RATIO_SAMPLES = 64
_MAX_ATTEMPTS = 6
_MAX_LOG_RATIO_SD = 0.15  # of log library size; adds about 0.02 to each dispersion. Two alleles' totals differ by 0.05


def are_plausible_original_totals(recorded: Floats, row_sums: Floats) -> bool:
    """Return whether the `recorded` library sizes are integers, none below `row_sums` and at least one above."""
    are_integers = np.isfinite(recorded).all() and (recorded == np.round(recorded)).all()
    return bool(are_integers and (recorded >= row_sums * (1 - 1e-6)).all() and (recorded > row_sums * (1 + 1e-6)).any())


def detect_downsampling(recorded: Floats, row_sums: Floats, n_genes: int) -> bool:
    """Return whether the `row_sums` over `n_genes` genes look like the `recorded` library sizes after downsampling.

    If a subset of genes passes this test, its row sums are as good as the recorded library sizes.
    """
    if n_genes < MIN_SIZE_FACTOR_GENES:
        return False
    row_sums = row_sums[recorded > 0]
    recorded = recorded[recorded > 0]
    min_cells = max(2, _MIN_CELL_FRACTION * len(recorded))
    is_capped = np.count_nonzero(row_sums == row_sums.max()) >= min_cells
    # Dropping genes lowers the total of nearly every cell.
    has_unchanged_cells = np.count_nonzero(row_sums == recorded) >= min_cells
    fraction = row_sums.sum() / recorded.sum()
    variance = np.mean((row_sums - fraction * recorded) ** 2 / recorded)
    is_thinned = variance <= fraction * (1 - fraction) * (1 + _THINNING_Z_THRESHOLD * np.sqrt(2 / len(recorded)))
    return bool(is_capped or has_unchanged_cells or is_thinned or n_genes >= MIN_TRANSCRIPTOME_GENES)


def is_lower_depth_layer(other_sums: Floats, row_sums: Floats) -> bool:
    """Return whether another layer's totals `other_sums` are lower than `row_sums` and not proportional to them."""
    other_sums = other_sums[row_sums > 0]
    row_sums = row_sums[row_sums > 0]
    if other_sums.sum() >= row_sums.sum():
        return False
    return bool(np.log(np.maximum(other_sums, 0.5) / row_sums).std() > _MAX_LOG_RATIO_SD)


def were_normalized_separately(factors: Floats) -> bool:
    """Return whether `factors` are library sizes divided by the means of different objects, even after subsetting.

    Such factors are integer multiples of 1 / mean library size, and a mean of integers is a fraction. Factors from any
    other method, or rescaled on purpose, do not have this structure.
    """
    unexplained = factors[(factors > 0) & np.isfinite(factors)]
    first_mean = None
    for _ in range(_MAX_ATTEMPTS):
        if (mean := _infer_mean_library_size(unexplained)) is None:
            return False
        if first_mean is not None and _find_matching_fraction(mean / first_mean, 1000) is None:
            return True
        unexplained = unexplained[~_are_nearly_integers(unexplained * mean)]
        first_mean = first_mean or mean
    return False


def _infer_mean_library_size(factors: Floats) -> float | None:
    """Infer the mean library size that `factors[0]` was divided by, up to a simple fraction; None if there is none.

    The first cell's library size is the common denominator of the other factors' ratios to its factor.
    """
    distinct = list(dict.fromkeys(factors[: 4 * _N_RATIO_SAMPLES].tolist()))[:_N_RATIO_SAMPLES]
    ratios = (_find_matching_fraction(factor / distinct[0], _MAX_LIBRARY_SIZE) for factor in distinct[1:])
    denominators = Counter(ratio.denominator for ratio in ratios if ratio is not None)
    if not (repeated := [denominator for denominator, count in denominators.items() if min(denominator, count) > 1]):
        return None
    mean = max(repeated, key=lambda denominator: denominators[denominator] / denominator**0.25) / distinct[0]
    # Any number is close to some fraction, so the denominator (the number of cells) is limited to make that unlikely.
    fraction = _find_matching_fraction(mean, max(int((0.01 / (_RATIO_TOLERANCE * mean)) ** 0.5), 1))
    is_mean = fraction is not None and fraction.denominator > 2  # a median can be a half-integer
    is_same_object = _are_nearly_integers(factors * mean * 60)  # 60 is a multiple of every simple denominator
    return mean if is_mean or abs(factors[is_same_object].mean() - 1) < 1e-9 else None


def _are_nearly_integers(values: Floats) -> Bools:
    """Return for each of the positive `values` whether it is an integer up to rounding error."""
    return np.abs(values - values.round()) <= 4 * _RATIO_TOLERANCE * values


def _find_matching_fraction(value: float, max_denominator: int) -> Fraction | None:
    """Return a fraction with a denominator of at most `max_denominator` that equals `value` up to rounding, or None."""
    fraction = Fraction(value).limit_denominator(max_denominator)
    return fraction if abs(fraction - value) <= _RATIO_TOLERANCE * value else None
