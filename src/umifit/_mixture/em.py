"""Expectation-maximization (EM) over several blocks, with leave-one-out log-likelihoods.

In plain EM, a cell is scored against rates that it helped to estimate. With thousands of genes, that bias keeps every
cell in its initial cluster. `responsibilities` is always (cells, clusters).
"""

from dataclasses import dataclass, replace

import numpy as np

from umifit._core.utils.arrays import Floats, Ints

from .block_data import Block
from .components import ComponentParameters, DispersionMode

_CONVERGENCE_TOLERANCE = 1e-3  # the fraction of cells that may still change cluster in an iteration
_MIN_LOG_PROBABILITY = -200.0  # smaller probabilities become 0: their products would be subnormal, which is very slow
_PRIOR_CELL_COUNT = 1e-3  # added to each cluster's size, so that its log mixing weight is finite


def compute_softmax(logits: Floats) -> tuple[Floats, Floats]:
    """Return the softmax (rows, columns) and the log-sum-exp (rows,) of each row of `logits`."""
    row_max = logits.max(axis=1, keepdims=True)
    shifted = logits - row_max
    weights = np.where(shifted < _MIN_LOG_PROBABILITY, 0, np.exp(np.maximum(shifted, _MIN_LOG_PROBABILITY)))
    total = weights.sum(axis=1, keepdims=True)
    return weights / total, (row_max + np.log(total))[:, 0]


def estimate_mixing_weights(responsibilities: Floats) -> Floats:
    """Return each cluster's proportion of the cells, which is never 0."""
    sizes = responsibilities.sum(axis=0) + _PRIOR_CELL_COUNT
    return sizes / sizes.sum()


@dataclass(frozen=True)
class EMState:
    """The result of an EM run.

    Objectives are comparable between runs on one :class:`EMProblem`, and between runs with `include_constants`.
    """

    responsibilities: Floats  # (cells, clusters)
    weighted_loglik: Floats  # (cells, clusters): the weighted sum of the blocks' leave-one-out log-likelihoods
    objective: float  # the mixture's leave-one-out log-likelihood, summed over cells

    @property
    def labels(self) -> Ints:
        """Each cell's most probable cluster."""
        return self.responsibilities.argmax(axis=1)


@dataclass(frozen=True)
class EMProblem:
    """Blocks of the same cells, and the settings that are fixed during EM. Its length is the number of cells."""

    blocks: list[Block]
    dispersion_modes: list[DispersionMode]  # by block
    block_weights: Floats  # (blocks,): the factors on their log-likelihoods
    dispersions: list[Floats | None]  # by block: (1 or clusters, features), or None before they are fitted

    def __len__(self) -> int:
        return len(self.blocks[0].exposure)

    def select_cells(self, cells: Ints) -> EMProblem:
        """Return the problem for the cells with these indices, in that order."""
        return replace(self, blocks=[block.select_cells(cells) for block in self.blocks])

    def fit_components(self, responsibilities: Floats) -> list[ComponentParameters]:
        """Estimate each block's components at its fixed dispersions, which is the M-step."""
        return [
            block.fit_components(responsibilities, dispersion)
            for block, dispersion in zip(self.blocks, self.dispersions, strict=True)
        ]

    def compute_block_logliks(
        self,
        components: list[ComponentParameters],
        responsibilities: Floats | None = None,
        *,
        include_constants: bool = True,
    ) -> Floats:
        """Return the log-likelihoods (blocks, cells, clusters) under each block's `components`.

        If `responsibilities` are those that `components` were fitted with, the result is leave-one-out. Without
        `include_constants`, terms that are equal for all clusters may be omitted.
        """
        logliks = [
            block.compute_loglik(block_components, responsibilities, include_constants=include_constants)
            for block, block_components in zip(self.blocks, components, strict=True)
        ]
        return np.stack(logliks)

    def combine_block_logliks(self, block_logliks: Floats) -> Floats:
        """Sum `block_logliks` (blocks, cells, clusters) over blocks, weighted by `block_weights`."""
        return np.tensordot(self.block_weights, block_logliks, 1)

    def refit_dispersions(self, responsibilities: Floats, *, per_cluster: bool = False) -> EMProblem:
        """Return the problem with its dispersions estimated within the clusters of `responsibilities`.

        Without `per_cluster`, the mode "cluster" is fitted as "gene", so that clusters can still be split and merged.
        """
        modes = ["gene" if mode == "cluster" and not per_cluster else mode for mode in self.dispersion_modes]
        dispersions: list[Floats | None] = [
            block.estimate_dispersions(responsibilities, components, mode)
            for block, components, mode in zip(self.blocks, self.fit_components(responsibilities), modes, strict=True)
        ]
        return replace(self, dispersions=dispersions)

    def run_em(self, responsibilities: Floats, max_iterations: int, *, include_constants: bool = False) -> EMState:
        """Iterate from `responsibilities` until they converge or for `max_iterations`. No cluster becomes empty."""
        for _ in range(max_iterations):
            components = self.fit_components(responsibilities)
            loglik = self.combine_block_logliks(
                self.compute_block_logliks(components, responsibilities, include_constants=include_constants)
            )
            updated, marginal_loglik = compute_softmax(loglik + np.log(estimate_mixing_weights(responsibilities)))
            updated = restore_empty_clusters(updated, responsibilities)
            n_moved_cells = np.abs(updated - responsibilities).sum() / 2
            responsibilities = updated
            if n_moved_cells < _CONVERGENCE_TOLERANCE * len(self):
                break
        return EMState(responsibilities, loglik, float(marginal_loglik.sum()))


def restore_empty_clusters(updated: Floats, previous: Floats) -> Floats:
    """Give each cluster that lost all its cells one back, by modifying the responsibilities `updated`; return them.

    Of the cluster's cells in `previous`, the one with the highest updated responsibility for it gets its previous row.
    """
    n_clusters = updated.shape[1]
    previous_labels = previous.argmax(axis=1)
    had_cells = np.isin(range(n_clusters), previous_labels)
    for _ in range(n_clusters):  # restoring a cell can empty another cluster
        is_empty = (np.bincount(updated.argmax(axis=1), minlength=n_clusters) == 0) & had_cells
        if not is_empty.any():
            break
        for cluster in np.flatnonzero(is_empty):
            cell = np.where(previous_labels == cluster, updated[:, cluster], -1).argmax()
            updated[cell] = previous[cell]
    return updated
