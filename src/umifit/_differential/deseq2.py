"""Wald and likelihood-ratio tests with outlier handling and independent filtering (Love, Huber and Anders 2014)."""

from dataclasses import replace

import numpy as np
from scipy import special

from umifit._core.numerics.local_regression import fit_local_regression
from umifit._core.numerics.special import compute_count_variance
from umifit._core.utils.arrays import Bools, Floats

from .contrast_fit import ContrastData, FullModelFit, TestResult
from .dispersion_shrinkage import DispersionPrior, estimate_genewise_dispersions

# In samples that share a row of the design.
_MIN_REPLICATES_TO_FLAG = 3
_MIN_REPLICATES_TO_REPLACE = 7

_COOKS_CUTOFF_QUANTILE = 0.99
_MIN_ROBUST_DISPERSION = 0.04  # so that replicates with little variance do not make an ordinary count an outlier
_REPLACEMENT_TRIM_FRACTION = 0.2  # at each end, for the mean that replaces an outlier
_TRIM_ROUNDING_TOLERANCE = 1e-9  # so that rounding error cannot truncate a whole number of samples downward
_MIN_DISCOVERIES_TO_FILTER = 10  # with no more than this, the best threshold is noise
_FILTER_QUANTILES = np.linspace(0, 0.95, 50)  # of the base mean: the candidate thresholds
_FILTER_CURVE_SPAN = 0.2


def run_deseq2_test(data: ContrastData, *, use_wald: bool) -> TestResult:
    """Run DESeq2's Wald test (`use_wald`) or likelihood-ratio test on every gene, with shrunk dispersions.

    A count with a large Cook's distance is replaced and its gene refitted if the sample has at least 7 replicates. With
    3 to 6, the gene is flagged in `outlier_mask`.
    """
    genewise_dispersions = estimate_genewise_dispersions(data)
    prior = DispersionPrior.from_estimates(genewise_dispersions, data.base_mean, data.residual_df)
    dispersion_estimates = prior.shrink_dispersions(data, genewise_dispersions)
    fit = data.fit_full_model(dispersion_estimates["final"])

    is_outlier = _flag_cooks_outliers(data, fit)
    is_replaceable = np.bincount(data.design_row)[data.design_row, None] >= _MIN_REPLICATES_TO_REPLACE
    is_outlier_gene = _flag_outlier_genes(data, is_outlier & ~is_replaceable)
    trimmed_mean = _compute_trimmed_mean(data.normalized_counts, _REPLACEMENT_TRIM_FRACTION)
    counts = np.where(is_outlier & is_replaceable, np.round(data.size_factors[:, None] * trimmed_mean), data.counts)
    has_only_outliers = ~counts.any(axis=0)
    counts[:, has_only_outliers] = data.counts[:, has_only_outliers]
    is_replaced = (counts != data.counts).any(axis=0)
    if is_replaced.any():
        replaced_data = data.with_counts(counts[:, is_replaced])
        new_estimates = prior.shrink_dispersions(replaced_data, estimate_genewise_dispersions(replaced_data))
        for step, values in new_estimates.items():
            dispersion_estimates[step][is_replaced] = values
        data = data.with_counts(counts)
        fit = data.fit_full_model(dispersion_estimates["final"])

    statistic, pvalue = _run_wald_test(data, fit) if use_wald else _run_likelihood_ratio_test(data, fit)
    return replace(
        TestResult.from_fit(fit, statistic, pvalue, 1.0, dispersion_estimates),
        outlier_mask=is_outlier_gene | has_only_outliers,
        extra_columns={"outlier_replaced": is_replaced},
    )


def _run_likelihood_ratio_test(data: ContrastData, fit: FullModelFit) -> tuple[Floats, Floats]:
    """Return each gene's likelihood-ratio statistic for the tested coefficients, and its χ² p-value."""
    statistic = data.compute_lrt_statistic(fit, data.gene_indices)
    return statistic, special.chdtrc(data.n_tested_coefficients, statistic)


def _run_wald_test(data: ContrastData, fit: FullModelFit) -> tuple[Floats, Floats]:
    """Return each gene's Wald statistic, a z-score for one tested coefficient and χ² for several, and its p-value.

    A gene with an unbounded effect gets the likelihood-ratio statistic instead.
    """
    chi_square = np.full(len(fit.loglik), np.nan)
    is_regular = np.isfinite(fit.loglik) & ~fit.unbounded
    effect = fit.effect[is_regular]
    precision_times_effect = np.linalg.solve(fit.covariance[is_regular], effect[..., None])[..., 0]
    chi_square[is_regular] = (effect * precision_times_effect).sum(axis=1)
    chi_square[fit.unbounded] = data.compute_lrt_statistic(fit, np.flatnonzero(fit.unbounded))
    statistic = np.copysign(np.sqrt(chi_square), fit.effect[:, 0]) if data.n_tested_coefficients == 1 else chi_square
    return statistic, special.chdtrc(data.n_tested_coefficients, chi_square)


def _flag_cooks_outliers(data: ContrastData, fit: FullModelFit) -> Bools:
    """Return a mask (samples × genes) of the counts whose Cook's distance exceeds the 99% quantile of F.

    The distance uses a robust dispersion, which an outlier cannot inflate. Only samples with at least 3 replicates are
    flagged.
    """
    has_replicates = np.bincount(data.design_row) >= _MIN_REPLICATES_TO_FLAG
    is_checked = has_replicates[data.design_row]
    is_outlier = np.zeros(data.counts.shape, dtype=bool)
    if not is_checked.any():
        return is_outlier
    replicate_sets = [data.normalized_counts[data.design_row == row] for row in np.flatnonzero(has_replicates)]
    variance = np.max([_estimate_robust_variance(replicates) for replicates in replicate_sets], axis=0)
    dispersion = np.maximum((variance - data.base_mean) / data.base_mean**2, _MIN_ROBUST_DISPERSION)
    mean = fit.mean[is_checked]
    leverage = fit.leverage[is_checked]
    squared_residual = (data.counts[is_checked] - mean) ** 2 / compute_count_variance(mean, dispersion, 1)
    n_coefficients = data.design_matrix.shape[1]
    cutoff = n_coefficients * special.fdtri(n_coefficients, data.residual_df, _COOKS_CUTOFF_QUANTILE)
    is_outlier[is_checked] = squared_residual * leverage > cutoff * (1 - leverage) ** 2
    return is_outlier


def _flag_outlier_genes(data: ContrastData, is_outlier: Bools) -> Bools:
    """Return a mask of the genes that have an outlier in `is_outlier` (samples × genes).

    In a design of two conditions, a gene is not flagged if at least 3 counts exceed its largest outlier.
    """
    has_outlier = np.asarray(is_outlier.any(axis=0))
    if data.design_row.max() == 1:
        max_outlier = np.where(is_outlier, data.counts, 0).max(axis=0)
        has_outlier &= (data.counts > max_outlier).sum(axis=0) < _MIN_REPLICATES_TO_FLAG
    return has_outlier


def _compute_trimmed_mean(values: Floats, trim_fraction: float) -> Floats:
    """Return the mean of each column of `values` without its lowest and its highest `trim_fraction`."""
    n_trimmed = int(trim_fraction * len(values) + _TRIM_ROUNDING_TOLERANCE)
    return np.sort(values, axis=0)[n_trimmed : len(values) - n_trimmed].mean(axis=0)


def _estimate_robust_variance(values: Floats) -> Floats:
    """Return a robust variance of each column of `values`: the trimmed mean square, divided by that of χ²₁.

    The fewer rows there are, the larger the fraction that is trimmed.
    """
    if len(values) <= 3:
        trim_fraction = 1 / 3
    elif len(values) < 24:
        trim_fraction = 1 / 4
    else:
        trim_fraction = 1 / 8
    # The partial expectation of χ²₁ up to a quantile is the distribution function of χ²₃ there.
    lower, upper = special.chdtr(3, special.chdtri(1, [1 - trim_fraction, trim_fraction]))
    squared_deviations = (values - _compute_trimmed_mean(values, trim_fraction)) ** 2
    return _compute_trimmed_mean(squared_deviations, trim_fraction) * (1 - 2 * trim_fraction) / (upper - lower)


def compute_independent_filter(pvalue: Floats, base_mean: Floats, alpha: float) -> Bools:
    """Return a mask of the genes that pass independent filtering on `base_mean` (Bourgon et al. 2010).

    The threshold is the lowest whose number of Benjamini-Hochberg discoveries at the false discovery rate `alpha` is
    within noise of the maximum. NaN in `pvalue` marks a gene that was not tested.
    """
    thresholds = np.quantile(base_mean, _FILTER_QUANTILES)
    order = np.argsort(pvalue)[: np.isfinite(pvalue).sum()]
    sorted_pvalues = pvalue[order]
    sorted_means = base_mean[order]
    n_discoveries = np.zeros(len(thresholds))
    for i, threshold in enumerate(thresholds):
        passing_pvalues = sorted_pvalues[sorted_means >= threshold]
        n_tests = len(passing_pvalues)
        is_below_bound = passing_pvalues * n_tests < alpha * np.arange(1, n_tests + 1)
        n_discoveries[i] = np.flatnonzero(is_below_bound).max(initial=-1) + 1
    if n_discoveries.max() <= _MIN_DISCOVERIES_TO_FILTER:
        return np.ones(len(base_mean), dtype=bool)
    smoothed = fit_local_regression(
        _FILTER_QUANTILES, n_discoveries, _FILTER_QUANTILES, span=_FILTER_CURVE_SPAN, degree=1
    )
    residual_sd = np.sqrt(np.mean((n_discoveries - smoothed)[n_discoveries > 0] ** 2))
    return base_mean >= thresholds[np.argmax(n_discoveries >= smoothed.max() - residual_sd)]
