"""Information criteria and likelihood-ratio tests between per-gene fits of the same counts."""

import numpy as np

from umifit._core.models.base import Model
from umifit._core.numerics.pvalues import compute_boundary_lrt_pvalue
from umifit._core.utils.arrays import Bools, Floats, Ints

# By (full family, null family): the bias that is subtracted from the likelihood root √(2Δℓ). Each full model adds one
# parameter, whose null value is on the boundary. The telegraph's score is dominated by the far tail, so its root is too
# high by about this much with hundreds or thousands of cells.
_LIKELIHOOD_ROOT_BIAS = {("nb", "poisson"): 0.0, ("zinb", "nb"): 0.0, ("telegraph", "nb"): 0.15}
_TIE_TOLERANCE = 1e-6  # smaller differences between log-likelihoods or criteria are numerical error


def compute_information_criteria(model: Model, usable_gene_mask: Bools) -> dict[str, Floats]:
    """Return each gene's `"aic"` and `"bic"` over all groups of `model`; NaN outside `usable_gene_mask`."""
    n_parameters = np.nansum(model.n_parameters, axis=0)
    loglik = np.where(usable_gene_mask, np.nansum(model.loglik, axis=0), np.nan)
    bic_penalty = np.log(np.maximum(model.n_cells.sum(axis=0), 2))
    return {"aic": 2 * n_parameters - 2 * loglik, "bic": bic_penalty * n_parameters - 2 * loglik}


def find_best_model_indices(criteria: Floats) -> Ints:
    """Return each gene's row with the lowest value in `criteria` (models × genes): the first if tied, -1 if all NaN."""
    is_best = criteria < np.fmin.reduce(criteria) + _TIE_TOLERANCE
    return np.where(is_best.any(axis=0), is_best.argmax(axis=0), -1)


def is_nested_pair(full: Model, null: Model) -> bool:
    """Return whether the family of `full` adds one parameter to that of `null`, so that the two can be tested."""
    return (full.family, null.family) in _LIKELIHOOD_ROOT_BIAS


def compute_nested_model_pvalues(full: Model, null: Model, usable_gene_mask: Bools) -> Floats:
    """Return each gene's p-value in the likelihood-ratio test of `full` against `null`; NaN outside `usable_gene_mask`.

    The models are a nested pair of maximum-likelihood fits, groups × genes. The statistic is the sum over groups of the
    squared, bias-corrected likelihood roots, and each fitted group adds one parameter on the boundary.
    """
    bias = _LIKELIHOOD_ROOT_BIAS[full.family, null.family]
    increase_by_group = np.nan_to_num(full.loglik - null.loglik)
    corrected_roots = np.sqrt(2 * increase_by_group.clip(0)) - bias
    corrected_roots = np.where(increase_by_group < _TIE_TOLERANCE, 0, corrected_roots).clip(0)
    loglik_increase = np.where(usable_gene_mask, (corrected_roots**2).sum(axis=0) / 2, np.nan)
    return compute_boundary_lrt_pvalue(loglik_increase, full.is_fitted.sum(axis=0))
