"""Tempering of log-likelihoods, which overstate the evidence when a cell's features are not independent.

Two halves of the features give log-likelihood ratios A and B between two clusters. In one cluster and at one exposure,
independent features make Var(A + B) = Var(A − B), while variation that the features share enters only the sum.
`responsibilities` is always (cells, clusters).
"""

from dataclasses import dataclass

import numpy as np

from umifit._core.utils.arrays import Floats, Ints

from .block_data import Block
from .components import ComponentParameters
from .em import compute_softmax, estimate_mixing_weights

_MIN_CELLS_PER_CLUSTER = 10  # for an estimate of the correlation between the halves
_MIN_CORRELATION_Z_SCORE = 2.0  # at which independence is rejected
_TEMPERING_GRID = 2.0 ** -np.arange(0, 5, 0.25)
_AGREEMENT_TOLERANCE = 1e-4  # of the exponents within this of the best agreement, the largest is selected
_MIN_RESPONSIBILITY = 1e-4  # a cell below this is omitted from a cluster's sums of squares
_EXPOSURE_POWERS = np.array([0, 0.5, 1])  # the basis of the trend of a log-likelihood ratio in the exposure
_N_INFLATION_ITERATIONS = 8

# These keep quotients and logarithms finite for empty or identical clusters.
_EPSILON = 1e-300
_MIN_SUM_OF_SQUARES = 1e-12
_MIN_SEPARATION = 1e-9
_MIN_CLUSTER_TOTAL = 1e-100


@dataclass(frozen=True)
class SplitHalfScores:
    """A block's leave-one-out log-likelihoods from two halves of its features."""

    first_half: Floats  # (cells, clusters)
    second_half: Floats  # (cells, clusters)
    exposure: Floats  # (cells,)

    @classmethod
    def from_block(cls, block: Block, components: ComponentParameters, responsibilities: Floats) -> SplitHalfScores:
        """Score `block` on alternate features, in the order of their variation between the clusters of `components`.

        If the block has a single feature, the second half is 0.
        """

        def compute_half_loglik(features: Ints) -> Floats:
            """Return the leave-one-out log-likelihoods (cells, clusters) from `features` alone."""
            if not len(features):
                return 0 * responsibilities
            half = block.select_features(features)
            return half.compute_loglik(components.select_features(features), responsibilities, include_constants=False)

        order = np.argsort(components.mean.std(axis=0), kind="stable")
        return cls(compute_half_loglik(np.sort(order[::2])), compute_half_loglik(np.sort(order[1::2])), block.exposure)

    def compute_sums_of_squares(self, responsibilities: Floats) -> Floats:
        """Return three residual sums of squares of log-likelihood ratios, as (3, clusters, clusters).

        Entry [:, a, b] sums over the cells of a, for their ratios of b against a. The first is of A + B and the second
        of A − B, both around a trend in the exposure. The third is of A + B around a multiple of the best single power
        of the exposure, which retains a biological gradient that is correlated with library size.
        """
        n_clusters = responsibilities.shape[1]
        trend_basis = (self.exposure[:, None] / (self.exposure.max() or 1)) ** _EXPOSURE_POWERS
        sum_and_difference = self.first_half + self.second_half, self.first_half - self.second_half
        sums_of_squares = np.zeros((3, n_clusters, n_clusters))
        for cluster, responsibility in enumerate(responsibilities.T):
            cells = np.flatnonzero(responsibility * self.exposure > _MIN_RESPONSIBILITY * self.exposure)
            sqrt_weight = np.sqrt(responsibility[cells, None])
            design = sqrt_weight * trend_basis[cells]
            ratios = np.hstack([loglik[cells] - loglik[cells, cluster, None] for loglik in sum_and_difference])
            ratios = sqrt_weight * ratios
            residuals = ratios - design @ np.linalg.lstsq(design, ratios)[0]
            sums_of_squares[:2, cluster] = (residuals**2).sum(axis=0).reshape(2, -1)
            summed_ratios = ratios[:, :n_clusters]
            explained_by_power = (design.T @ summed_ratios) ** 2 / ((design**2).sum(axis=0)[:, None] + _EPSILON)
            sums_of_squares[2, cluster] = (summed_ratios**2).sum(axis=0) - explained_by_power.max(axis=0)
        return np.maximum(sums_of_squares, _MIN_SUM_OF_SQUARES)

    def compute_cluster_separation(self, responsibilities: Floats) -> Floats:
        """Return the difference of two clusters' mean log-likelihood ratios at exposure 1, as (clusters, clusters)."""
        total_loglik = responsibilities.T @ (self.first_half + self.second_half)
        total_exposure = responsibilities.T @ self.exposure + _EPSILON
        mean_ratios = (np.diag(total_loglik)[:, None] - total_loglik) / total_exposure[:, None]
        return np.maximum(mean_ratios + mean_ratios.T, _MIN_SEPARATION)


def estimate_tempering(halves: SplitHalfScores, responsibilities: Floats) -> float:
    """Return the exponent on a block's likelihood that corrects for correlated features; 1 if they are independent.

    Otherwise it is at most 1 / the variance inflation, and lower if one half of the features then predicts the other
    better.
    """
    if responsibilities.shape[1] == 1:
        return 1.0
    inflation = _estimate_correlation_inflation(halves, responsibilities)
    if inflation == 1:
        return 1.0
    prior = estimate_mixing_weights(responsibilities)
    exponents = _TEMPERING_GRID / inflation
    agreements = np.array([_compute_half_agreement(halves, prior, exponent) for exponent in exponents])
    return float(exponents[np.argmax(agreements > agreements.max() - _AGREEMENT_TOLERANCE)])


def _compute_half_agreement(halves: SplitHalfScores, prior: Floats, exponent: float) -> float:
    """Return the mean over cells of log P(second half | first half) / P(second half), at a tempering `exponent`.

    That ratio is Σ first posterior × second posterior / `prior` over clusters, normalized by its mean over all pairs.
    """
    first_posterior, _ = compute_softmax(exponent * halves.first_half + np.log(prior))
    second_posterior, _ = compute_softmax(exponent * halves.second_half + np.log(prior))
    paired_ratios = (first_posterior * second_posterior) @ (1 / prior)
    unpaired_ratio = (first_posterior.mean(axis=0) * second_posterior.mean(axis=0)) @ (1 / prior)
    return float(np.log(paired_ratios + _EPSILON).mean() - np.log(unpaired_ratio))


def _estimate_correlation_inflation(halves: SplitHalfScores, responsibilities: Floats) -> float:
    """Return the geometric mean of Var(A + B) / Var(A − B) between nearest clusters, or 1 if it is not significant."""
    sizes = (halves.exposure > 0) @ responsibilities
    clusters = np.flatnonzero(sizes >= _MIN_CELLS_PER_CLUSTER)
    if not len(clusters):
        return 1.0
    total_loglik = responsibilities.T @ (halves.first_half + halves.second_half)
    nearest = np.where(np.eye(len(sizes), dtype=bool), -np.inf, total_loglik).argmax(axis=1)
    sum_squares, difference_squares = halves.compute_sums_of_squares(responsibilities)[:2, clusters, nearest[clusters]]
    log_inflation = np.average(np.log(sum_squares / difference_squares), weights=sizes[clusters])
    # The logarithm of a ratio of two variances from n cells has standard error 2 / √n.
    is_significant = log_inflation > _MIN_CORRELATION_Z_SCORE * 2 / np.sqrt(sizes[clusters].sum())
    return float(np.exp(log_inflation)) if is_significant else 1.0


def estimate_variance_inflation(
    split_halves: list[SplitHalfScores], block_weights: Floats, exponents: Floats, responsibilities: Floats
) -> Floats:
    """Return the biological variance of cells between two clusters / the noise variance at exposure 1.

    The result is (blocks, clusters, clusters); `exponents` are the blocks' tempering exponents. Along the line between
    them, two clusters are refitted as normal components with soft assignments. Separate clusters do not change, while
    two halves of a continuum widen until they overlap.
    """
    n_clusters = responsibilities.shape[1]
    block_logliks = np.stack([halves.first_half + halves.second_half for halves in split_halves])
    exposures = np.stack([halves.exposure for halves in split_halves])
    log_prior = np.log(estimate_mixing_weights(responsibilities))
    separations = [halves.compute_cluster_separation(responsibilities) for halves in split_halves]
    inflations = np.zeros((len(split_halves), n_clusters, n_clusters))
    for _ in range(_N_INFLATION_ITERATIONS):
        logits = compute_tempered_logits(block_logliks, exposures, block_weights, exponents, inflations, log_prior)
        responsibilities, _ = compute_softmax(logits)
        for index, halves in enumerate(split_halves):
            inflations[index] = _estimate_pairwise_inflation(halves, responsibilities, separations[index])
    return inflations


def _estimate_pairwise_inflation(
    halves: SplitHalfScores, responsibilities: Floats, initial_separation: Floats
) -> Floats:
    """Return one block's variance inflation per unit of exposure (clusters, clusters); 0 where it is not significant.

    `initial_separation` is the cluster separation under the responsibilities that the components were fitted with.
    """
    sum_squares, difference_squares, within_squares = (
        squares + squares.T for squares in halves.compute_sums_of_squares(responsibilities)
    )
    cluster_size = (halves.exposure > 0) @ responsibilities + _MIN_CLUSTER_TOTAL
    cluster_exposure = halves.exposure @ responsibilities + _MIN_CLUSTER_TOTAL
    pair_size = np.add.outer(cluster_size, cluster_size)
    pair_exposure = np.add.outer(cluster_exposure, cluster_exposure)
    is_significant = np.log(sum_squares / difference_squares) > _MIN_CORRELATION_Z_SCORE * 2 / np.sqrt(pair_size)
    is_significant &= pair_size >= _MIN_CELLS_PER_CLUSTER
    separation = halves.compute_cluster_separation(responsibilities)
    variance_ratio = within_squares / difference_squares * initial_separation / separation
    return is_significant * np.maximum(variance_ratio - 1, 0) * pair_size / pair_exposure


def compute_tempered_logits(
    block_logliks: Floats,
    exposures: Floats,
    block_weights: Floats,
    exponents: Floats,
    inflations: Floats,
    log_prior: Floats,
) -> Floats:
    """Return the unnormalized log posterior (cells, clusters), with each ratio against the best cluster tempered.

    `block_logliks` is (blocks, cells, clusters), `exposures` is (blocks, cells), and `inflations` is (blocks, clusters,
    clusters or 1). A block's ratio is multiplied by min(exponent, 1 / (1 + inflation × exposure)), since a larger
    library size cannot resolve clusters that overlap. These factors are averaged over blocks, weighted by the absolute
    ratios, so the best cluster does not change.
    """
    logits = np.tensordot(block_weights * exponents, block_logliks, 1) + log_prior
    cells = np.arange(len(logits))
    best_cluster = logits.argmax(axis=1)
    total_evidence = np.full(logits.shape, _EPSILON)
    retained_evidence = np.full(logits.shape, _EPSILON)
    for loglik, exposure, weight, exponent, inflation in zip(
        block_logliks, exposures, block_weights, exponents, inflations, strict=True
    ):
        ratios = weight * np.abs(loglik - loglik[cells, best_cluster][:, None])
        total_evidence += exponent * ratios
        retained_evidence += np.minimum(exponent, 1 / (1 + inflation[best_cluster] * exposure[:, None])) * ratios
    return (logits - logits[cells, best_cluster][:, None]) * (retained_evidence / total_evidence)
