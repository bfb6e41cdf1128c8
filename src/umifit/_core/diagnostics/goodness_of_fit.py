"""Goodness-of-fit tests and residual variances, in time proportional to the number of non-zeros."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from umifit._core.counts.counts import Counts
from umifit._core.glm.model import NegativeBinomialRegression
from umifit._core.models.base import Model
from umifit._core.numerics import pvalues
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats, Ints

from .gene_diagnostics import GeneDiagnostics
from .null_cumulants import EXPECTATION, sum_null_cumulants
from .regression_sums import compute_regression_sums
from .residual_sums import (
    DISPERSION_SCORE,
    LIBRARY_SIZE_SCORE,
    N_TESTS,
    TAIL_SCORE,
    ZERO_COUNT,
    DiagnosticTerms,
    ExtremeCounts,
    ResidualSums,
    compute_residual_sums,
)

# Added to each cumulant, as an event of this probability would be: rarer events are below the quadrature's accuracy.
_MIN_PROBABILITY = 1e-12
# The fraction of the tail test's significance level that is spent on the most extreme count, not on many high counts.
_OUTLIER_ALPHA_FRACTION = 0.15


@dataclass(frozen=True)
class FitDiagnostics:
    """The diagnostics of a fit, by gene and by cell."""

    gene_diagnostics: GeneDiagnostics
    gene_totals: Floats  # by gene: the sum of the counts that were read
    cell_residual_mean: Floats  # by cell: the mean Pearson residual of the non-missing genes that have counts
    cell_residual_variance: Floats  # by cell: the variance of those residuals
    cell_n_genes: Floats  # by cell: the number of those residuals


class _FitPvalues(NamedTuple):
    """The p-values by gene; NaN for an untested gene."""

    combined: Floats  # Simes' combination of the two-sided tests
    excess_zeros: Floats  # one-sided
    heavy_tail: Floats  # one-sided
    library_size_trend: Floats  # two-sided


def compute_diagnostics(counts: Counts, cells: Cells, model: Model) -> FitDiagnostics:
    """Test the fit of `model` (groups × genes) to `counts` and summarize its residuals, in one pass.

    All groups of a gene are tested jointly.
    """
    if isinstance(model, NegativeBinomialRegression):
        sums, cumulants, exposure_varies = compute_regression_sums(counts, cells, model[0])
        model = model.to_negative_binomial()
    else:
        sums = compute_residual_sums(counts, cells, model.build_variance_table())
        cumulants = sum_null_cumulants(model, sums, n_jobs=counts.n_jobs)
        exposure_varies = any(np.ptp(weights.exposure) > 0 for weights in sums.observation_weights)
    n_genes = np.maximum(sums.cell_n_genes, 1)
    cell_mean = sums.cell_residual_sum / n_genes
    cell_variance = np.maximum(sums.cell_sum_of_squares / n_genes - cell_mean**2, 0)
    gene_diagnostics = _compute_gene_diagnostics(model, sums, cumulants, exposure_varies=exposure_varies)
    return FitDiagnostics(gene_diagnostics, sums.gene_sums.total_count, cell_mean, cell_variance, sums.cell_n_genes)


def _compute_gene_diagnostics(
    model: Model, sums: ResidualSums, cumulants: Floats, *, exposure_varies: bool
) -> GeneDiagnostics:
    """Compute each gene's residual variance, zero counts and p-values from its `sums` and their null `cumulants`.

    `model` is groups × genes. A gene whose fit failed in any group gets NaN, and without `exposure_varies` so does
    every `depth_pvalue`.
    """
    gene_sums = sums.gene_sums
    is_complete = model.is_complete
    n_cells = np.maximum((model.n_cells * model.is_fitted).sum(axis=0), 1)  # a group with no counts has no residuals
    residual_variance = np.maximum(gene_sums.squared_residual / n_cells - (gene_sums.residual / n_cells) ** 2, 0)

    n_cells_in_all_zero_groups = (model.n_cells * model.is_all_zero).sum(axis=0)
    zeros_observed = np.round(gene_sums.n_zeros) + n_cells_in_all_zero_groups
    zeros_expected = np.maximum(cumulants[:, ZERO_COUNT, EXPECTATION], 0) + n_cells_in_all_zero_groups

    fit_pvalues = _compute_fit_pvalues(
        gene_sums,
        cumulants,
        _compute_outlier_pvalues(model, sums.extreme_counts),
        is_tested=is_complete & model.is_fitted.any(axis=0),
        has_fitted_dispersion=((model.n_parameters > 1) & (model.overdispersion > 0)).any(axis=0),
        exposure_varies=exposure_varies,
    )
    return GeneDiagnostics(
        residual_variance=np.where(is_complete, residual_variance, np.nan),
        fit_pvalue=fit_pvalues.combined,
        fit_padj=pvalues.adjust_pvalues(fit_pvalues.combined),
        zeros_observed=np.where(is_complete, zeros_observed, np.nan),
        zeros_expected=np.where(is_complete, zeros_expected, np.nan),
        zeros_pvalue=fit_pvalues.excess_zeros,
        tail_pvalue=fit_pvalues.heavy_tail,
        depth_pvalue=fit_pvalues.library_size_trend,
    )


def _compute_outlier_pvalues(model: Model, extremes: ExtremeCounts) -> Floats:
    """Return for each gene the Bonferroni bound n · P(Y ≥ y) for its most extreme count y among n cells.

    The bound can exceed 1, and is infinite for a gene with no count above its mean. `model` is groups × genes.
    """
    n_genes = len(extremes.tail_score)
    genes = np.flatnonzero(extremes.tail_score)
    groups = extremes.group_gene_index[genes].astype(np.int64) // n_genes
    cell_model = model[groups, genes].scale_by_exposure(extremes.mean[genes] / model.mean[groups, genes])
    _, upper_tail = cell_model.compute_tail_probabilities(extremes.observed_count[genes, None, None] - 1, np.ones(1))
    bound = np.full(n_genes, np.inf)
    bound[genes] = upper_tail.ravel() * (model.n_cells * model.is_fitted).sum(axis=0)[genes]
    return bound


def _compute_fit_pvalues(
    gene_sums: DiagnosticTerms,
    cumulants: Floats,
    outlier_pvalues: Floats,
    *,
    is_tested: Bools,
    has_fitted_dispersion: Bools,
    exposure_varies: bool,
) -> _FitPvalues:
    """Compute the p-values of the test statistics in `gene_sums`, for the genes in `is_tested`.

    `cumulants` (genes × tests × cumulant columns) describes their null distributions. The tail test is a weighted
    Bonferroni combination of its statistic with `outlier_pvalues`. The combined p-value omits the dispersion score
    where `has_fitted_dispersion`, and the library size score unless `exposure_varies`.
    """
    expectation, bias, variance, third, fourth = np.moveaxis(cumulants[is_tested], 2, 0)
    excess = np.column_stack(gene_sums[:N_TESTS])[is_tested] - expectation - bias
    null_cumulants = np.abs(variance) + _MIN_PROBABILITY, third + _MIN_PROBABILITY, fourth + _MIN_PROBABILITY
    upper_tail = pvalues.compute_upper_tail_pvalue(excess, *null_cumulants)
    two_sided = pvalues.compute_two_sided_pvalue(excess, *null_cumulants)
    weighted_outlier = outlier_pvalues[is_tested] / _OUTLIER_ALPHA_FRACTION
    for table in (upper_tail, two_sided):
        weighted_tail = table[:, TAIL_SCORE] / (1 - _OUTLIER_ALPHA_FRACTION)
        table[:, TAIL_SCORE] = np.minimum(weighted_tail, weighted_outlier).clip(max=1)
    two_sided[has_fitted_dispersion[is_tested], DISPERSION_SCORE] = np.nan
    if not exposure_varies:
        two_sided[:, LIBRARY_SIZE_SCORE] = np.nan

    results = _FitPvalues(*np.full((len(_FitPvalues._fields), len(is_tested)), np.nan))
    results.combined[is_tested] = pvalues.compute_simes_pvalue(two_sided)
    results.excess_zeros[is_tested] = upper_tail[:, ZERO_COUNT]
    results.heavy_tail[is_tested] = upper_tail[:, TAIL_SCORE]
    results.library_size_trend[is_tested] = two_sided[:, LIBRARY_SIZE_SCORE]
    return results


def summarize_residuals_by_sample(diagnostics: FitDiagnostics, sample_index: Ints) -> pd.DataFrame:
    """Tabulate each sample's `n_cells` and the `mean` and `variance` of all its Pearson residuals.

    `sample_index` gives each cell's sample, numbered from 0.
    """
    n_genes = diagnostics.cell_n_genes
    cell_mean_square = diagnostics.cell_residual_variance + diagnostics.cell_residual_mean**2
    n_entries = np.maximum(np.bincount(sample_index, n_genes), 1)
    mean = np.bincount(sample_index, n_genes * diagnostics.cell_residual_mean) / n_entries
    mean_square = np.bincount(sample_index, n_genes * cell_mean_square) / n_entries
    return pd.DataFrame({"n_cells": np.bincount(sample_index), "mean": mean, "variance": mean_square - mean**2})
