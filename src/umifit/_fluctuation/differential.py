"""The likelihood-ratio test of a contrast in a linear model for the logarithm of the mutation rate."""

from functools import partial

import numpy as np
from scipy.special import chdtrc

from umifit._core.glm.design import reparameterize_for_contrast
from umifit._core.numerics.profile_likelihood import ConvergenceError
from umifit._core.utils.arrays import Floats

from .cultures import Cultures
from .fit import FluctuationSettings, ResultRow
from .fitness import FitnessProfileLikelihood
from .likelihood import FluctuationLikelihood

_FOLD_CHANGE_COLUMNS = ("log2FoldChange", "log2FoldChange_low", "log2FoldChange_high")


def compare_mutation_rates(
    cultures: Cultures, design_matrix: Floats, contrast_matrix: Floats, settings: FluctuationSettings
) -> ResultRow:
    """Test a contrast of the log mutation rate by a likelihood ratio, and return one row of the results table.

    `design_matrix` has shape (n_cultures, n_coefficients), and `contrast_matrix` (n_tested, n_coefficients). A joint
    test, with n_tested > 1, has no fold change. "padj" is left as NaN for the caller to fill.
    """
    n_tested = len(contrast_matrix)
    row: ResultRow = dict.fromkeys([*_FOLD_CHANGE_COLUMNS, "stat", "pvalue", "padj"], np.nan)
    if settings.free_fitness:
        row["fitness"] = np.nan
    row |= {"df": n_tested, "n_cultures": len(cultures)}

    # Each distinct row is transformed once, so that equal rows stay bitwise equal.
    distinct_rows, row_index = np.unique(design_matrix, axis=0, return_inverse=True)
    reparameterized = reparameterize_for_contrast(distinct_rows, contrast_matrix) if len(cultures) else None
    if reparameterized is None:
        return row | {"status": "not_estimable"}
    if not cultures.counts.any() or cultures.is_censored.all():
        return row | {"stat": 0.0, "pvalue": 1.0, "status": "all_censored" if cultures.counts.any() else "all_zero"}

    # The tested effects are now the last columns.
    full_likelihood = FluctuationLikelihood(cultures, settings.growth, reparameterized[row_index.ravel()])
    null_likelihood = FluctuationLikelihood(cultures, settings.growth, reparameterized[row_index.ravel(), :-n_tested])
    status = "ok"
    try:
        if settings.free_fitness:
            profile = FitnessProfileLikelihood(full_likelihood)
            full_optimum = profile.optimum
            null_optimum = FitnessProfileLikelihood(null_likelihood).optimum
            compute_interval = profile.compute_profile_interval
            row["fitness"] = profile.fitness
        else:
            full_optimum = full_likelihood.find_optimum()
            null_optimum = null_likelihood.find_optimum()
            compute_interval = partial(full_likelihood.compute_profile_interval, full_optimum)
        if n_tested == 1:
            log2_interval = np.array(compute_interval(reparameterized.shape[1] - 1)) / np.log(2)
            row |= zip(_FOLD_CHANGE_COLUMNS, log2_interval, strict=True)
            status = "ok" if np.isfinite(log2_interval[0]) else "unbounded"
    except ConvergenceError:
        return row | {"status": "not_converged"}
    statistic = max(2 * (full_optimum.loglik - null_optimum.loglik), 0.0)
    return row | {"stat": statistic, "pvalue": chdtrc(n_tested, statistic), "status": status}
