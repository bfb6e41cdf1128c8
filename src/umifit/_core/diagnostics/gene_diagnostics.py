"""The per-gene results of the goodness-of-fit tests."""

from typing import NamedTuple

from umifit._core.utils.arrays import Floats


class GeneDiagnostics(NamedTuple):
    """The results of the goodness-of-fit tests. Each array has one entry per gene, which is NaN if undefined."""

    residual_variance: Floats  # of the unclipped Pearson residuals
    fit_pvalue: Floats  # Simes' combination of the two-sided tests
    fit_padj: Floats  # `fit_pvalue` with the Benjamini-Hochberg adjustment
    zeros_observed: Floats  # the number of cells with count 0
    zeros_expected: Floats  # its expectation under the model
    zeros_pvalue: Floats  # one-sided, for excess zeros
    tail_pvalue: Floats  # one-sided, for too many high counts or one outlier
    depth_pvalue: Floats  # two-sided, for a trend of the residuals with log exposure
