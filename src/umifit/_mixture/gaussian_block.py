"""A block of continuous measurements in memory, with the same methods as a block of counts.

`responsibilities` is always (cells, clusters), and holds each cell's posterior probability of each cluster.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from umifit._core.utils.arrays import Floats, Ints

from .components import ComponentParameters, DispersionMode

_PRIOR_CELL_COUNT = 0.5  # the weight of the overall mean in a cluster's mean
_MIN_VARIANCE_FRACTION = 1e-6  # the lower bound on a feature's within-cluster variance / its total variance


@dataclass(frozen=True)
class GaussianBlock:
    """Measurements that are normal and independent within a cluster."""

    matrix: Floats  # (cells, features)
    exposure: Floats  # (cells,): 1, or 0 for a cell that lacks the block, whose log-likelihood is then 0

    def select_cells(self, cells: Ints) -> GaussianBlock:
        """Return the block of the cells with these indices, in that order."""
        return GaussianBlock(self.matrix[cells], self.exposure[cells])

    def select_features(self, features: Ints) -> GaussianBlock:
        """Return the block of the features with these indices, in that order."""
        return GaussianBlock(self.matrix[:, features], self.exposure)

    @cached_property
    def _n_present_cells(self) -> float:
        """The number of cells that have the block, or 1 if none does."""
        return max(float(self.exposure.sum()), 1.0)

    @cached_property
    def _feature_mean(self) -> Floats:
        """Each feature's mean over the cells that have the block."""
        return self.exposure @ self.matrix / self._n_present_cells

    @cached_property
    def _centered_matrix(self) -> Floats:
        """`matrix` minus the feature means, and 0 for the cells that lack the block."""
        return (self.matrix - self._feature_mean) * self.exposure[:, None]

    @cached_property
    def _feature_variance(self) -> Floats:
        """Each feature's total variance, or 1 for a constant feature."""
        variance = (self._centered_matrix**2).sum(axis=0) / self._n_present_cells
        return np.where(variance > 0, variance, 1.0)

    def fit_components(self, responsibilities: Floats, dispersion: Floats | None) -> ComponentParameters:
        """Estimate each cluster's weighted means, shrunk slightly toward the overall means.

        `dispersion` (1 or clusters, features) holds the fixed variances; None means each feature's total variance.
        """
        cluster_size = (self.exposure @ responsibilities)[:, None] + _PRIOR_CELL_COUNT
        mean = self._feature_mean + responsibilities.T @ self._centered_matrix / cluster_size
        variance = self._feature_variance[None] if dispersion is None else dispersion
        return ComponentParameters(mean, variance, np.ones_like(mean) / cluster_size)

    def estimate_dispersions(
        self, responsibilities: Floats, components: ComponentParameters, mode: DispersionMode
    ) -> Floats:
        """Return the within-cluster variances around the means of `components`.

        For `mode="cluster"` they are (clusters, features), and include the pooled variance with the weight of one cell.
        Otherwise they are (1, features).
        """
        if not isinstance(mode, str):
            return np.full((1, self.matrix.shape[1]), mode)
        cluster_size = (self.exposure @ responsibilities)[:, None]
        centered_mean = components.mean - self._feature_mean
        sum_of_squares = (
            responsibilities.T @ self._centered_matrix**2
            - 2 * centered_mean * (responsibilities.T @ self._centered_matrix)
            + cluster_size * centered_mean**2
        )
        degrees_of_freedom = max(cluster_size.sum() - len(cluster_size), 1)
        min_variance = _MIN_VARIANCE_FRACTION * self._feature_variance
        pooled_variance = np.maximum(sum_of_squares.sum(axis=0) / degrees_of_freedom, min_variance)
        if mode == "cluster":
            return (np.maximum(sum_of_squares, 0) + pooled_variance) / (cluster_size + 1)
        if mode == "gene":
            return pooled_variance[None]
        return np.full((1, len(pooled_variance)), pooled_variance.mean())

    def compute_loglik(
        self, components: ComponentParameters, responsibilities: Floats | None = None, *, include_constants: bool = True
    ) -> Floats:
        """Return the log-likelihood of each cell under each component, as (cells, clusters).

        If `responsibilities` are those that `components` were fitted with, the result is leave-one-out. Constant terms
        are included regardless of `include_constants`.
        """
        centered_mean = components.mean - self._feature_mean
        precision = np.ones_like(components.mean) / components.dispersion
        centered = self._centered_matrix
        squared_distance = centered**2 @ precision.T - 2 * centered @ (centered_mean * precision).T
        squared_distance += (centered_mean**2 * precision).sum(axis=1)
        if responsibilities is not None:
            squared_distance /= (1 - responsibilities * self.exposure[:, None] * components.leverage[:, 0]) ** 2
        return -0.5 * (squared_distance + np.log(2 * np.pi / precision).sum(axis=1)) * self.exposure[:, None]

    def compute_excess_deviance(
        self,
        components: ComponentParameters,
        labels: Ints,
        threshold: float,
        max_excess: float,
        *,
        min_count: int = 0,
        max_dispersion: float = np.inf,
    ) -> Floats:
        """Return Σ clip(z² − `threshold`, 0, `max_excess`) for each cell, with z-scores under its cluster in `labels`.

        Deviations in both directions count. `min_count` and `max_dispersion` apply only to counts, and are ignored.
        """
        variance = np.broadcast_to(components.dispersion, components.mean.shape)[labels]
        deviance = (self.matrix - components.mean[labels]) ** 2 / variance
        return np.clip(deviance - threshold, 0, max_excess).sum(axis=1)

    def compute_discriminant_axes(self, components: ComponentParameters, exposure: float) -> Floats:
        """Return Fisher's discriminant of each cluster against the first, as (features, clusters − 1).

        `exposure` applies only to counts, and is ignored.
        """
        return ((components.mean[1:] - components.mean[0]) / components.dispersion.mean(axis=0)).T

    def project_residuals(self, components: ComponentParameters, labels: Ints, axes: Floats) -> Floats:
        """Project each cell's values − the means of its cluster in `labels` on `axes` (features, axes)."""
        return (self.matrix - components.mean[labels]) @ axes

    def compute_noise_covariance(self, components: ComponentParameters, axes: Floats) -> Floats:
        """Return the covariance of the projected residuals if features are independent, as (clusters, axes, axes)."""
        variances = np.broadcast_to(components.dispersion, components.mean.shape)
        return np.stack([axes.T * variance @ axes for variance in variances])

    def scale_counts(self, factors: Floats) -> GaussianBlock:
        """Return the block unchanged, since it has no library size."""
        return self

    def downsample_counts(self, fractions: Floats, rng: np.random.Generator) -> GaussianBlock:
        """Return the block unchanged, since it has no library size."""
        return self

    def standardize_values(self) -> Floats:
        """Return each feature's z-scores over all cells, as float32 (cells, features)."""
        return (self._centered_matrix / np.sqrt(self._feature_variance)).astype(np.float32)
