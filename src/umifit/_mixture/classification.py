"""The classification of query cells with a fitted reference."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from umifit._core.utils.arrays import Bools, Floats, Ints

from .block_data import BlockData
from .model import ReferenceModel
from .outliers import compute_relative_outlier_score


@dataclass(frozen=True)
class Classification:
    """The scores of the query cells against the classes of a reference."""

    posterior: Floats  # (cells, classes)
    block_logliks: Floats  # (blocks, cells, classes), with their constant terms
    is_outlier: Bools  # (cells,): whether in any block the cell is an outlier of its most likely class


def classify_cells(
    reference: ReferenceModel, query_blocks: list[BlockData], query_features: list[Ints], obs_mask: Bools, prior: Floats
) -> Classification:
    """Score the cells of `obs_mask` against `reference`, with the class probabilities `prior`.

    `query_blocks` has one entry for each block of the reference, and `query_features` gives the query's feature index
    for each column of that block's components. Cells outside the mask get log-likelihoods of 0, and so the prior.
    """
    block_logliks = np.empty((len(reference.blocks), len(obs_mask), len(prior)))
    is_outlier = np.zeros(len(obs_mask), dtype=bool)
    for index, (fit, block, features) in enumerate(zip(reference.blocks, query_blocks, query_features, strict=True)):
        outlier_scorer = partial(compute_relative_outlier_score, outlier_model=fit.outlier_model)
        block_logliks[index], outlier_scores = block.score_cells(fit.components, features, obs_mask, outlier_scorer)
        is_outlier |= outlier_scores > 1
    exposures = np.stack([block.exposure for block in query_blocks])
    return Classification(reference.compute_posterior(block_logliks, exposures, prior), block_logliks, is_outlier)
