"""The inputs, outputs and scratch tables of the regression solver, and the copying of genes between them."""

from typing import NamedTuple, Self

import numpy as np

from umifit._core.counts.tile import get_entry_range
from umifit._core.numerics.jit import inline_jitable
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows
from umifit._core.utils.arrays import Floats, Ints

from .observations import GlmObservations

# The fixed parameters of one gene's fit.
N_PARAMETERS = 2
DISPERSION, PSEUDO_RATE = range(N_PARAMETERS)

# Its results. FITTED_TOTAL is Σ μ, and CONVERGED is 0 or 1. The others are the fields of `ProfileLikelihood`, without
# the terms that do not depend on β.
N_RESULTS = 7
PARTIAL_LOGLIK, FITTED_TOTAL, SCORE, INFORMATION, EXPECTED_INFORMATION, SCORE_BIAS, CONVERGED = range(N_RESULTS)


class GlmProblems(NamedTuple):
    """The inputs and outputs of some genes' fits, with one entry of the first axis for each fit."""

    genes: Ints  # input: the gene's index in the batch of observations
    parameters: Floats  # input: fits × N_PARAMETERS
    results: Floats  # output: fits × N_RESULTS
    covariance: Floats  # output: fits × m × m, the lower triangle of the last m rows and columns of (X'WX)⁻¹
    predictor_variance: Floats  # output: fits × design rows, the variance of x·β; no columns if it is not needed


class GlmWorkspace(NamedTuple):
    """One thread's scratch tables, with a column (a SIMD lane) for each of the genes that are fitted together.

    For n coefficients a vector has n rows, and a symmetric matrix has its element (i, j ≤ i) in row i × n + j.
    """

    count_sums: Floats  # by observation: u, the sum of its cells' counts
    missing_weights: Floats  # by observation, or one row of zeros if no count is missing
    parameters: Floats  # N_PARAMETERS rows
    results: Floats  # N_RESULTS rows
    trial_coefficients: Floats  # vector: the β to evaluate, and finally the estimate
    accepted_coefficients: Floats  # vector: the last β that was not rejected
    step: Floats  # vector: from the accepted β to the trial
    gradient: Floats  # vector: ∂ℓ/∂β
    newton_step: Floats  # vector: the full step, before the trust radius limits it
    observed_information: Floats  # matrix: −∂²ℓ/∂β²
    expected_information: Floats  # matrix: its expectation X'WX, with W = μ / (1 + φμ)
    squared_weight_gram: Floats  # matrix: X'W²X = −∂(X'WX)/∂φ

    @classmethod
    def from_observations(cls, observations: GlmObservations, n_coefficients: int) -> Self:
        """Allocate zeroed tables for fitting `n_coefficients` coefficients to `observations`."""
        n_observations = len(observations.exposure)
        return cls(
            count_sums=allocate_zero_rows(n_observations),
            missing_weights=allocate_zero_rows(n_observations if len(observations.missing_weights.data) else 1),
            parameters=allocate_zero_rows(N_PARAMETERS),
            results=allocate_zero_rows(N_RESULTS),
            trial_coefficients=allocate_zero_rows(n_coefficients),
            accepted_coefficients=allocate_zero_rows(n_coefficients),
            step=allocate_zero_rows(n_coefficients),
            gradient=allocate_zero_rows(n_coefficients),
            newton_step=allocate_zero_rows(n_coefficients),
            observed_information=allocate_zero_rows(n_coefficients**2),
            expected_information=allocate_zero_rows(n_coefficients**2),
            squared_weight_gram=allocate_zero_rows(n_coefficients**2),
        )


@inline_jitable
def load_problem_into_lane(
    observations: GlmObservations,
    problems: GlmProblems,
    i: int,
    coefficients: Floats,
    lane: int,
    workspace: GlmWorkspace,
) -> None:
    """Copy problem `i`'s counts, missing weights, parameters and initial `coefficients` to a `lane` of `workspace`.

    Only the nonzero entries of the sparse fields of `observations` are written, so the caller clears those tables.
    """
    gene = problems.genes[i]
    counts = observations.counts
    missing_weights = observations.missing_weights
    n_genes = len(counts.indptr) - 1
    column = np.uint64(lane)  # unsigned indices spare numba the test for negative ones
    for subinterval in range(len(observations.node_counts) // n_genes):
        row = np.uint64(subinterval * n_genes + gene)
        for k in range(SIMD_WIDTH):
            workspace.count_sums[np.uint64(subinterval * SIMD_WIDTH + k), column] = observations.node_counts[row, k]
    for entry in get_entry_range(counts, gene):
        workspace.count_sums[counts.indices[entry], column] = counts.data[entry]
    for entry in get_entry_range(missing_weights, gene):
        workspace.missing_weights[missing_weights.indices[entry], column] = missing_weights.data[entry]
    for j in range(N_PARAMETERS):
        workspace.parameters[j, lane] = problems.parameters[i, j]
    for j in range(len(workspace.trial_coefficients)):
        workspace.trial_coefficients[j, lane] = coefficients[gene, j]


@inline_jitable
def store_lane_results(workspace: GlmWorkspace, lane: int, problems: GlmProblems, i: int, coefficients: Floats) -> None:
    """Copy a `lane` of `workspace` to the results and covariance of problem `i`, and to its gene's `coefficients`.

    If a covariance is requested, `workspace.expected_information` must already be inverted.
    """
    n = len(workspace.trial_coefficients)
    for j in range(n):
        coefficients[problems.genes[i], j] = workspace.trial_coefficients[j, lane]
    for j in range(N_RESULTS):
        problems.results[i, j] = workspace.results[j, lane]
    n_covariances = problems.covariance.shape[1]
    offset = n - n_covariances
    for j in range(n_covariances):
        for k in range(j + 1):
            problems.covariance[i, j, k] = workspace.expected_information[(offset + j) * n + offset + k, lane]
