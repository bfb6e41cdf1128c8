"""A fitted mixture or classifier, and its posterior probabilities."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import Floats, Ints

from .calibration import Calibration
from .components import ComponentParameters
from .em import compute_softmax
from .outliers import OutlierModel
from .tempering import compute_tempered_logits

_CELLS_PER_CHUNK = 2**15


@dataclass(frozen=True)
class BlockFit:
    """The fitted parameters of one block, which suffice to score that block of other cells."""

    name: str
    is_gaussian: bool
    feature_names: pd.Index  # all features of the block, fitted or not
    exposure_method: str  # the source of the exposures: "total", "median", "column" or "equal"
    reference_count: Floats  # (all features,): the typical count at exposure 1
    feature_indices: Ints  # (fitted features,): the index in `feature_names` of each column of `components`
    components: ComponentParameters
    weight: float  # the factor on the block's log-likelihood in the posterior
    tempering_exponent: float = 1.0  # a second factor, at most 1, which corrects for correlated features
    variance_inflation: Floats | None = None  # (clusters, clusters) of a mixture: see `estimate_variance_inflation`
    outlier_model: OutlierModel | None = None


@dataclass(frozen=True)
class ReferenceModel:
    """The components of all blocks, and the conversion of their log-likelihoods to posterior probabilities."""

    blocks: list[BlockFit]
    mixing_weights: Floats  # (clusters,): the proportions in the fitted cells
    calibration: Calibration | None = None  # of a labeled reference, where it replaces tempering

    def compute_posterior(self, block_logliks: Floats, exposures: Floats, prior: Floats) -> Floats:
        """Return the posterior (cells, clusters) from `block_logliks` (blocks, cells, clusters).

        `exposures` is (blocks, cells), and `prior` is (clusters,). A cell with no measurements gets the prior.
        """
        posterior = np.empty(block_logliks.shape[1:])
        with np.errstate(divide="ignore"):
            log_prior = np.log(prior)
        for start in range(0, len(posterior), _CELLS_PER_CHUNK):
            cells = slice(start, start + _CELLS_PER_CHUNK)
            logits = self._compute_logits(block_logliks[:, cells], exposures[:, cells], log_prior)
            posterior[cells], _ = compute_softmax(logits)
        return posterior

    def _compute_logits(self, block_logliks: Floats, exposures: Floats, log_prior: Floats) -> Floats:
        """Return the unnormalized log posterior (cells, clusters): calibrated if possible, and otherwise tempered."""
        if self.calibration is not None:
            has_measurements = np.expand_dims(block_logliks.any(axis=(0, 2)), 1)
            return self.calibration.compute_logits(block_logliks) * has_measurements + log_prior
        weights = np.array([block.weight for block in self.blocks])
        exponents = np.array([block.tempering_exponent for block in self.blocks])
        no_inflation = np.zeros((len(log_prior), 1))
        inflations = np.array(
            [no_inflation if block.variance_inflation is None else block.variance_inflation for block in self.blocks]
        )
        return compute_tempered_logits(block_logliks, exposures, weights, exponents, inflations, log_prior)
