"""Quasi-likelihood F-tests with moderated dispersions (Lund, Nettleton, McCarthy and Smyth 2012).

A count has variance σ² (μ + φμ²). The dispersion φ follows a trend in the mean, and each gene's quasi-dispersion σ² is
shrunk toward a second trend.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import special

from umifit._core.glm.solver import MAX_LOG_RATE
from umifit._core.models import nb_trend
from umifit._core.models.base import compute_nb_unit_deviance
from umifit._core.models.nb_distribution import compute_nb_log_pmf
from umifit._core.numerics.local_regression import fit_local_regression
from umifit._core.numerics.quadrature import build_count_quadrature
from umifit._core.numerics.special import compute_count_variance
from umifit._core.utils.arrays import Floats, Ints

from .contrast_fit import ContrastData, FullModelFit, TestResult

_PRIOR_TREND_SPAN = 0.3
_MIN_GENES_FOR_PRIOR = 3
_MIN_GENES_FOR_TREND = 100  # with fewer, the prior of σ² is the same for all genes
_TOP_GENE_FRACTION = 0.01  # the most abundant genes, which are too few and too scattered to determine the trend of φ
_MIN_INFORMATIVE_MEAN = 5.0  # the mean count per sample from which a gene informs the prior degrees of freedom
_MIN_DF = 0.1
_MIN_QUASI_DISPERSION = 1e-5  # keeps the logarithm finite for a gene that fits exactly
_HALF_PRIOR_DF_BRACKET = (1e-6, 1e12)
_HYPERVARIABLE_PRIOR_DF = 1.0  # the prior degrees of freedom of a gene whose σ² is not drawn from the prior
_OUTLIER_SCREEN_ALPHA = 0.05  # a gene whose σ² has a lower tail probability under the prior is searched for an outlier
_OUTLIER_COUNT_ALPHA = 0.01  # the significance level for an outlier, Bonferroni-corrected over a gene's samples
_MIN_RESIDUAL_FRACTION = 0.05  # of 1 − leverage; keeps the standardized residual finite for a sample fitted exactly
# Outside these grids, the deviance adjustment is nearly constant.
_LOG_MEAN_GRID = np.arange(-10, 6.5, 0.4)
_LOG_DISPERSION_GRID = np.arange(-7, 4.0, 0.7)


def run_quasi_likelihood_test(data: ContrastData) -> TestResult:
    """Test every gene with F = likelihood ratio / moderated σ², on the residual plus the prior degrees of freedom.

    A gene with one outlying count is also tested with that count replaced, and gets the result with the larger p-value.
    """
    fit = data.fit_full_model(_fit_capped_dispersion_trend(data))
    deviance, df = _compute_adjusted_deviance(data, fit, n_replaced=0)
    quasi_dispersion = np.divide(deviance, df, out=np.full(len(df), np.nan), where=df > 0)
    mean_count = data.counts.mean(axis=0)
    prior_scale, prior_df = _fit_quasi_dispersion_prior(quasi_dispersion, df, mean_count)
    tail_probability = special.fdtrc(df, prior_df, quasi_dispersion / prior_scale)
    robust_prior_df = _compute_robust_prior_df(tail_probability, prior_df)
    result, moderated = _run_moderated_f_test(data, fit, deviance, df, prior_scale, robust_prior_df)

    is_replaced = np.zeros(len(df), dtype=bool)
    screened_genes = np.flatnonzero(tail_probability < _OUTLIER_SCREEN_ALPHA)
    if len(screened_genes) > 0:
        retest = _run_test_without_outliers(data, fit, screened_genes, prior_scale, prior_df)
        is_weaker = retest.pvalue > result.pvalue[screened_genes]
        replaced_genes = screened_genes[is_weaker]
        for name in ("effect", "standard_error", "statistic", "pvalue", "unbounded"):
            getattr(result, name)[replaced_genes] = getattr(retest, name)[is_weaker]
        moderated[replaced_genes] = retest.dispersion_estimates["final"][is_weaker]
        is_replaced[replaced_genes] = True
    dispersion_estimates = {"count": mean_count, "gene": quasi_dispersion, "trend": prior_scale, "final": moderated}
    return replace(result, dispersion_estimates=dispersion_estimates, extra_columns={"outlier_replaced": is_replaced})


def _fit_capped_dispersion_trend(data: ContrastData) -> Floats:
    """Return each gene's φ on the mean-dispersion trend, which may not rise within the most abundant 1% of genes.

    Contamination can put a gene among those, and the trend would otherwise follow its high dispersion.
    """
    trend = nb_trend.fit_dispersion_trend(data.regression, data.gene_indices)
    total_counts = data.counts.sum(axis=0)
    is_abundant = total_counts >= np.quantile(total_counts, 1 - _TOP_GENE_FRACTION, method="lower")
    cap = trend[is_abundant][total_counts[is_abundant].argmin()]
    return np.where(is_abundant, np.minimum(trend, cap), trend)


def _compute_adjusted_deviance(data: ContrastData, fit: FullModelFit, n_replaced: int) -> tuple[Floats, Floats]:
    """Return each gene's residual deviance and its degrees of freedom, both adjusted for small counts.

    `n_replaced` counts of each gene were imputed, and reduce the degrees of freedom. Where those are negligible, both
    results are 0.
    """
    deviance_factor, unit_df = _interpolate_deviance_adjustment(fit.mean, fit.dispersion)
    df = (unit_df * (1 - fit.leverage)).sum(axis=0) * (1 - n_replaced / data.residual_df)
    deviance = (deviance_factor * compute_nb_unit_deviance(data.counts, fit.mean, fit.dispersion)).sum(axis=0)
    return np.where(df > _MIN_DF, deviance, 0), np.where(df > _MIN_DF, df, 0)


def _run_moderated_f_test(
    data: ContrastData, fit: FullModelFit, deviance: Floats, df: Floats, prior_scale: Floats, prior_df: Floats | float
) -> tuple[TestResult, Floats]:
    """Return each gene's F-test of the tested coefficients, and the moderated σ² in its denominator.

    That σ² is the average of `deviance` / `df` and `prior_scale`, weighted by `df` and `prior_df`, but at least the
    value at which the variance is Poisson.
    """
    poisson_bound = 1 / (1 + fit.dispersion * data.counts.mean(axis=0))
    moderated = np.maximum((prior_df * prior_scale + deviance) / (prior_df + df), poisson_bound)
    statistic = data.compute_lrt_statistic(fit, data.gene_indices) / (data.n_tested_coefficients * moderated)
    pvalue = special.fdtrc(data.n_tested_coefficients, prior_df + df, statistic)
    return TestResult.from_fit(fit, statistic, pvalue, moderated, {"final": moderated}), moderated


def _compute_robust_prior_df(tail_probability: Floats, prior_df: float) -> Floats:
    """Return each gene's prior degrees of freedom: `prior_df`, reduced for hypervariable genes (Phipson et al. 2016).

    `tail_probability` is the upper tail probability of each gene's σ² under the prior. Divided by the fraction of genes
    that are at least as extreme, it estimates the probability that the gene is not hypervariable.
    """
    order = np.argsort(tail_probability)[: np.isfinite(tail_probability).sum()]
    sorted_tail = tail_probability[order]
    tail_ratio = sorted_tail * len(order) / (sorted_tail.searchsorted(sorted_tail, side="right") - 0.5)
    inlier_probability = np.ones(len(tail_probability))
    inlier_probability[order] = np.maximum.accumulate(np.minimum(tail_ratio, 1))
    return inlier_probability * prior_df + (1 - inlier_probability) * min(_HYPERVARIABLE_PRIOR_DF, prior_df)


def _run_test_without_outliers(
    data: ContrastData, fit: FullModelFit, gene_indices: Ints, prior_scale: Floats, prior_df: float
) -> TestResult:
    """Retest `gene_indices` with the count of each gene's highest residual replaced by the other samples' prediction.

    `data`, `fit` and `prior_scale` cover all genes, and the result only `gene_indices`. Its p-value is 0 where the
    count is not a significant outlier, so that the original result is the weaker one.
    """
    counts = data.counts[:, gene_indices]
    mean = fit.mean[:, gene_indices]
    residual_fraction = np.maximum(1 - fit.leverage[:, gene_indices], _MIN_RESIDUAL_FRACTION)
    residual_variance = residual_fraction * compute_count_variance(mean, fit.dispersion[gene_indices], 1)
    outlier_samples = ((counts - mean) / np.sqrt(residual_variance)).argmax(axis=0)
    columns = np.arange(len(gene_indices))
    outlier_entries = (outlier_samples, columns)
    outlier_counts = counts[outlier_entries]

    # Refit with the outlier missing. A gene with no other counts keeps a count of 1, since all zeros cannot be fitted.
    new_counts = counts.astype(np.float64)
    new_counts[outlier_entries] = np.where(counts.sum(axis=0) > outlier_counts, np.nan, 1)
    held_out_fit = data.with_counts(new_counts).regression.fit_coefficients(columns, fit.dispersion[gene_indices])
    log_rate = np.einsum("gi,gi->g", data.design_matrix[outlier_samples], held_out_fit.coefficients)
    predicted = np.exp(log_rate.clip(max=MAX_LOG_RATE)) * data.size_factors[outlier_samples]
    predicted = np.minimum(np.nan_to_num(predicted, nan=np.inf), outlier_counts)
    new_counts[outlier_entries] = np.where(np.isnan(new_counts[outlier_entries]), predicted.round(), 1)

    # The outlier also moved the gene along both trends, so read them at its new total.
    total_counts = data.counts.sum(axis=0)
    order = np.argsort(total_counts)
    new_totals = new_counts.sum(axis=0)
    new_dispersion = np.interp(new_totals, total_counts[order], fit.dispersion[order])
    new_prior_scale = np.interp(new_totals, total_counts[order], prior_scale[order])

    new_data = data.with_counts(new_counts)
    new_fit = new_data.fit_full_model(new_dispersion)
    deviance, df = _compute_adjusted_deviance(new_data, new_fit, n_replaced=1)
    result, moderated = _run_moderated_f_test(new_data, new_fit, deviance, df, new_prior_scale, prior_df)
    outlier_deviance = compute_nb_unit_deviance(outlier_counts, predicted, new_dispersion)
    outlier_statistic = residual_fraction[outlier_entries] * outlier_deviance / moderated
    is_outlier = len(counts) * special.fdtrc(1, prior_df + df, outlier_statistic) < _OUTLIER_COUNT_ALPHA
    return replace(result, pvalue=np.where(is_outlier, result.pvalue, 0))


def _interpolate_deviance_adjustment(mean: Floats, dispersion: Floats) -> tuple[Floats, Floats]:
    """Return the factor and the degrees of freedom that give each count's unit deviance the mean and variance of a χ².

    `mean` and both results are samples × genes, and `dispersion` is by gene. Both are 1 for large counts. At small
    means the unadjusted deviance is far from χ²₁, and a mean of 0 contributes no degrees of freedom.
    """
    from scipy.ndimage import map_coordinates

    rows = (np.log(mean) - _LOG_MEAN_GRID[0]) / (_LOG_MEAN_GRID[1] - _LOG_MEAN_GRID[0])
    columns = np.interp(np.log(dispersion), _LOG_DISPERSION_GRID, np.arange(len(_LOG_DISPERSION_GRID)))
    coordinates = np.nan_to_num(np.stack(np.broadcast_arrays(rows, columns)))
    factor, df = (map_coordinates(table, coordinates, order=1, mode="nearest") for table in _build_adjustment_tables())
    return factor, df


@cache
def _build_adjustment_tables() -> tuple[Floats, Floats]:
    """Return the deviance factor 2 E[d] / Var[d] and the degrees of freedom 2 E[d]² / Var[d] of the unit deviance d.

    Both tables are `_LOG_MEAN_GRID` × `_LOG_DISPERSION_GRID`.
    """
    counts, weights = build_count_quadrature(32, 14)
    mean = np.exp(_LOG_MEAN_GRID)[:, None, None]
    dispersion = np.exp(_LOG_DISPERSION_GRID)[:, None]
    probability = weights * np.exp(compute_nb_log_pmf(counts, mean, dispersion))
    deviance = compute_nb_unit_deviance(*np.broadcast_arrays(counts, mean, dispersion))
    expectation = (probability * deviance).sum(axis=2)
    variance = (probability * deviance**2).sum(axis=2) - expectation**2
    return 2 * expectation / variance, 2 * expectation**2 / variance


def _fit_quasi_dispersion_prior(quasi_dispersion: Floats, df: Floats, mean_count: Floats) -> tuple[Floats, float]:
    """Fit a scaled inverse χ² prior to the genes' σ² estimates, by the first two moments of their logs (Smyth 2004).

    `df` is each estimate's degrees of freedom. Return the prior's scale for each gene, a trend in `mean_count`, and its
    degrees of freedom. Those come from the genes with enough counts: the other estimates take so few distinct values
    that they would give the prior zero variance.
    """
    from scipy.optimize import brentq

    has_estimate = (df > 0) & np.isfinite(quasi_dispersion)
    if has_estimate.sum() < _MIN_GENES_FOR_PRIOR:
        return np.ones(len(df)), _MIN_DF
    half_df = df[has_estimate] / 2
    log_estimates = np.log(np.maximum(quasi_dispersion[has_estimate], _MIN_QUASI_DISPERSION))
    log_estimates = log_estimates - special.digamma(half_df) + np.log(half_df)  # removes the bias of the logarithm
    sampling_variance = special.zeta(2, half_df)  # the trigamma function
    weights = 1 / (1 + sampling_variance)
    log_mean = np.log(mean_count)
    log_trend: Floats
    if len(log_estimates) < _MIN_GENES_FOR_TREND:
        log_trend = np.full(len(df), np.average(log_estimates, weights=weights))
    else:
        log_trend = fit_local_regression(
            log_mean[has_estimate], log_estimates, log_mean, span=_PRIOR_TREND_SPAN, degree=1, weights=weights
        )

    min_mean = np.minimum(_MIN_INFORMATIVE_MEAN, np.quantile(mean_count[has_estimate], 0.75))
    is_informative = mean_count[has_estimate] >= min_mean
    squared_residuals = (log_estimates - log_trend[has_estimate])[is_informative] ** 2
    sampling_variance = sampling_variance[is_informative]
    prior_variance = np.average(squared_residuals - sampling_variance, weights=(1 + sampling_variance) ** -2)
    # A variance near 0 is known only to within its standard error, and must not give infinite degrees of freedom.
    prior_variance = max(prior_variance, np.median(sampling_variance) / np.sqrt(is_informative.sum()))
    half_prior_df = brentq(lambda x: special.zeta(2, x) - prior_variance, *_HALF_PRIOR_DF_BRACKET)
    return np.exp(log_trend + special.digamma(half_prior_df) - np.log(half_prior_df)), 2 * half_prior_df
