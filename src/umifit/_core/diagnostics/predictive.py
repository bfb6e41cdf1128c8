"""The marginal distribution of the counts that a fit predicts, pooled over cells."""

import numpy as np

from umifit._core.models.base import Model
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Floats
from umifit._core.utils.threads import split_by_cost

_CHUNK_ENTRIES = 2**18  # of the genes × cells exposures of a regression that are in memory at once
_N_EXPOSURE_STRATA = 256  # accurate enough for a plot


def compute_marginal_variance(model: Model, cells: Cells) -> Floats:
    """Return each gene's predicted variance across all `cells`, including that between exposures and groups.

    `model` is groups × genes.
    """
    mean_exposure, mean_squared_exposure = _compute_exposure_moments(model, cells)
    mean, overdispersion, shot_noise = np.moveaxis(model.build_variance_table(), 2, 0)
    group_fraction = model.n_cells / np.maximum(model.n_cells.sum(axis=0), 1)
    marginal_mean = (group_fraction * mean * mean_exposure).sum(axis=0)
    # E[Y²] = κμ + (1 + φ)μ², where μ = mean × exposure.
    second_moment_over_mean = shot_noise * mean_exposure + mean * (1 + overdispersion) * mean_squared_exposure
    return (group_fraction * mean * second_moment_over_mean).sum(axis=0) - marginal_mean**2


def _compute_exposure_moments(model: Model, cells: Cells) -> tuple[Floats, Floats]:
    """Return the mean exposure and the mean squared exposure of `cells`.

    Each is groups × 1, or 1 × genes for a regression, whose exposures include each gene's covariate effects.
    """
    if cells.covariates is None:
        group_sizes = np.bincount(cells.group)[:, None]
        return (
            np.bincount(cells.group, cells.exposure)[:, None] / group_sizes,
            np.bincount(cells.group, cells.exposure**2)[:, None] / group_sizes,
        )
    mean_exposure = np.zeros(model.mean.shape)
    mean_squared_exposure = np.zeros(model.mean.shape)
    fitted_genes = np.flatnonzero(model.is_fitted[0])
    for chunk in split_by_cost(np.full(len(fitted_genes), len(cells)), _CHUNK_ENTRIES):
        genes = fitted_genes[chunk]
        exposure = model[0, genes].compute_exposures(cells)
        mean_exposure[0, genes] = exposure.mean(axis=1)
        mean_squared_exposure[0, genes] = (exposure**2).mean(axis=1)
    return mean_exposure, mean_squared_exposure


def compute_expected_histogram(gene_model: Model, cells: Cells, edges: Floats) -> Floats:
    """Return for each bin i the expected number of `cells` with edges[i] ≤ count < edges[i + 1].

    `gene_model` is groups × 1 gene. Cells are approximated by the mean exposures of equally large strata.
    """
    n_below_edge = np.zeros(len(edges))
    for group in np.unique(cells.group):
        group_cells = cells[cells.group == group]
        if not gene_model.is_fitted[group, 0]:
            n_below_edge += len(group_cells) * (edges > 0)  # all counts are 0
            continue
        exposure = np.sort(gene_model[group].compute_exposures(group_cells).ravel())
        stratum = np.arange(len(exposure)) * min(_N_EXPOSURE_STRATA, len(exposure)) // len(exposure)
        stratum_sizes = np.bincount(stratum)
        stratum_exposure = np.bincount(stratum, exposure) / stratum_sizes
        lower_tail, _ = gene_model[group].compute_tail_probabilities(edges[:, None], stratum_exposure)
        n_below_edge += lower_tail[0] @ stratum_sizes
    return np.diff(n_below_edge)
