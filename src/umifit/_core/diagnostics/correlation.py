"""Dependence that a per-gene model cannot represent: correlation between genes' residuals, and sample effects."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from umifit._core.utils.arrays import Floats, Ints, Seed, create_rng

N_CORRELATION_GENES = 200  # the most expressed genes
N_CORRELATION_CELLS = 5000  # a random sample
N_EIGENVALUES = 20
_N_PERMUTATIONS = 3
_MIN_RESIDUAL_NORM = 1e-9  # centered residuals with a smaller norm are rounding errors of a constant


@dataclass(frozen=True)
class ResidualCorrelation:
    """The correlation between genes' residuals, and its leading eigenvalues."""

    matrix: Floats  # genes × genes
    eigenvalues: Floats  # up to N_EIGENVALUES, in descending order
    null_eigenvalues: Floats  # their means after permuting each gene's cells (Horn's parallel analysis)


def standardize_residuals(residuals: Floats) -> Floats:
    """Transpose `residuals` (cells × genes) to genes × cells, and scale each gene to mean 0 and Euclidean norm 1.

    NaN entries become 0, as do all entries of a constant gene.
    """
    is_observed = ~np.isnan(residuals.T)
    values = np.where(is_observed, residuals.T, 0)
    means = values.sum(axis=1) / np.maximum(is_observed.sum(axis=1), 1)
    centered = np.where(is_observed, values - means[:, None], 0)
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    return np.ascontiguousarray(centered / np.where(norms > _MIN_RESIDUAL_NORM, norms, np.inf))


def compute_residual_correlation(standardized: Floats, rng: Seed) -> ResidualCorrelation:
    """Compute the genes' correlation matrix, its leading eigenvalues, and those of a permutation null.

    `standardized` (genes × cells) comes from :func:`standardize_residuals`, and `rng` seeds the permutations.
    """
    generator = create_rng(rng)
    null_eigenvalues = []
    for _ in range(_N_PERMUTATIONS):
        permuted = generator.permuted(standardized, axis=1)
        null_eigenvalues.append(_compute_leading_eigenvalues(permuted @ permuted.T))
    matrix = standardized @ standardized.T
    return ResidualCorrelation(matrix, _compute_leading_eigenvalues(matrix), np.mean(null_eigenvalues, axis=0))


def _compute_leading_eigenvalues(matrix: Floats) -> Floats:
    """Return up to N_EIGENVALUES of the largest eigenvalues of a symmetric `matrix`, in descending order."""
    return np.linalg.eigvalsh(matrix)[::-1][:N_EIGENVALUES]


def compute_sample_effects(standardized: Floats, sample_index: Ints, n_samples: int) -> Floats:
    """Return for each sample the squared z-score of its mean residual, averaged over genes: about 1 with no effect.

    `standardized` (genes × cells) comes from :func:`standardize_residuals`, and `sample_index` gives each cell's
    sample. A sample with none or all of the cells gets NaN.
    """
    n_cells = len(sample_index)
    sample_sizes = np.bincount(sample_index, minlength=n_samples)
    indicator = sparse.csr_array((np.ones(n_cells), (sample_index, np.arange(n_cells))), shape=(n_samples, n_cells))
    # The variance of a sum of cells drawn without replacement, added over genes.
    expected = sample_sizes * (n_cells - sample_sizes) / (n_cells * max(n_cells - 1, 1)) * (standardized**2).sum()
    observed = ((indicator @ standardized.T) ** 2).sum(axis=1)
    return np.divide(observed, expected, out=np.full(n_samples, np.nan), where=expected > 0)
