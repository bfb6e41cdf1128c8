"""A block of counts in memory: estimation of negative binomial components, and the log-likelihoods of its cells.

`responsibilities` is always (cells, clusters), and holds each cell's posterior probability of each cluster.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.polynomial import polynomial
from scipy import sparse

from umifit._core.counts.tile import SparseEntries
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import split_by_cost

from . import kernels
from .components import ComponentParameters, DispersionMode

# The bounds on the shape of a rate's gamma prior, which is the prior's weight in counts.
_MIN_PSEUDOCOUNT = 0.5
_MAX_PSEUDOCOUNT = 100.0
_MIN_RATE = 1e-150  # replaces 0, whose logarithm kernels cannot take
_MIN_DENOMINATOR = 1e-9  # keeps a quotient finite where an expected count, a variance or a dispersion is 0
_MIN_RESIDUAL_VARIANCE = np.float32(1e-11)  # gives a residual of 0 where the expected count is 0
_LOG_DISPERSION_GRID = np.linspace(np.log(5e-4), np.log(50), SIMD_WIDTH)
_LOG_DISPERSION_PRIOR_SD = 1.5  # around the pooled log dispersion; it matters only where counts are few
_N_NEWTON_ITERATIONS = 4
_VALUES_PER_CHUNK = 2**17


@dataclass(frozen=True)
class CountBlock:
    """Negative binomial counts with mean exposure × rate."""

    matrix: sparse.csr_array  # (cells, features)
    exposure: Floats  # (cells,): 0 for a cell that lacks the block, whose log-likelihood is then 0
    exposure_nodes: Floats  # (nodes,): the exposures at which smooth functions of the exposure are evaluated
    interpolation_basis: Floats  # (cells, nodes): interpolates values at the nodes to each cell's exposure

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array, exposure: Floats) -> CountBlock:
        """Build a block from counts (cells, features), with interpolation nodes that cover the positive exposures."""
        present_cells = np.flatnonzero(exposure)
        if not len(present_cells):
            return cls(matrix, exposure, np.ones(1), np.zeros((len(exposure), 1)))
        grid = InterpolationGrid.from_exposures(exposure[present_cells], np.zeros(len(present_cells), dtype=np.int64))
        basis = np.zeros((len(exposure), grid.nodes.size))
        basis_by_subinterval = basis.reshape(len(exposure), -1, SIMD_WIDTH)
        basis_by_subinterval[present_cells, grid.cell_subinterval] = grid.compute_basis(slice(None))
        is_node_used = basis.any(axis=0)
        return cls(matrix, exposure, np.exp(grid.nodes).ravel()[is_node_used], basis[:, is_node_used])

    def select_cells(self, cells: Ints) -> CountBlock:
        """Return the block of the cells with these indices, in that order."""
        return CountBlock(
            self.matrix[cells], self.exposure[cells], self.exposure_nodes, self.interpolation_basis[cells]
        )

    def select_features(self, features: Ints) -> CountBlock:
        """Return the block of the features with these indices, in that order."""
        return replace(self, matrix=self.matrix[:, features])

    @cached_property
    def _entries(self) -> SparseEntries:
        """The non-zeros of `matrix`, in the form that kernels take."""
        return SparseEntries.from_arrays(self.matrix.indptr, self.matrix.indices, self.matrix.data, True)

    def fit_components(self, responsibilities: Floats, dispersion: Floats | None) -> ComponentParameters:
        """Estimate each cluster's rates at a fixed `dispersion` (1 or clusters, features); None means Poisson.

        This is one Fisher scoring step from the Poisson rates: (Σ y w + a) / (Σ exposure w + a / pooled rate), with
        w = 1 / (1 + φμ), a the pseudocount of the prior, and sums over cells weighted by their responsibilities.
        """
        n_clusters = responsibilities.shape[1]
        n_features = self.matrix.shape[1]
        if dispersion is None:
            dispersion = np.zeros((1, n_features))
        responsibility_tables = _pack_simd_tables(responsibilities.T)
        count_tables = _allocate_simd_tables(n_clusters, n_features)
        for responsibility_table, count_table in zip(responsibility_tables, count_tables, strict=True):
            kernels.accumulate_cluster_counts(self._entries, responsibility_table, count_table)
        cluster_exposure = (self.exposure @ responsibilities)[:, None]
        poisson = _shrink_rates(_unpack_simd_tables(count_tables, n_clusters), cluster_exposure, dispersion)
        if not dispersion.any():
            return poisson

        phi_rate_tables = _pack_simd_tables(dispersion * poisson.mean)
        node_weight_tables = _pack_simd_tables(responsibilities.T @ self.interpolation_basis)
        count_tables = _allocate_simd_tables(n_clusters, n_features)
        exposure_tables = _allocate_simd_tables(n_clusters, n_features)
        for index, phi_rate in enumerate(phi_rate_tables):
            kernels.accumulate_weighted_counts(
                self._entries, self.exposure, responsibility_tables[index], phi_rate, count_tables[index]
            )
            kernels.sum_weighted_exposures(
                self.exposure_nodes, node_weight_tables[index], phi_rate, exposure_tables[index]
            )
        weighted_counts = _unpack_simd_tables(count_tables, n_clusters)
        weighted_exposure = _unpack_simd_tables(exposure_tables, n_clusters)
        return _shrink_rates(weighted_counts, weighted_exposure, dispersion)

    def estimate_dispersions(
        self, responsibilities: Floats, components: ComponentParameters, mode: DispersionMode
    ) -> Floats:
        """Return the posterior modes of the dispersions at the rates of `components`.

        A feature's dispersion has a wide log-normal prior around the block's, and a cluster's around the feature's.
        The result is (clusters, features) for `mode="cluster"`, and (1, features) otherwise.
        """
        n_clusters, n_features = components.mean.shape
        if not isinstance(mode, str):
            return np.full((1, n_features), mode)
        grid = np.exp(_LOG_DISPERSION_GRID)[None]
        node_weights = responsibilities.T @ self.interpolation_basis
        rates = components.mean.copy()
        grid_loglik = np.zeros((n_clusters, n_features, SIMD_WIDTH))
        for cluster in range(n_clusters):
            kernels.accumulate_dispersion_loglik(
                self._entries,
                self.exposure,
                responsibilities[:, cluster].copy(),
                self.exposure_nodes,
                node_weights[cluster],
                rates[cluster],
                grid,
                grid_loglik[cluster],
            )
        log_dispersion = _maximize_over_dispersion_grid(grid_loglik.sum(axis=(0, 1))[None, None])
        if mode != "shared":
            log_dispersion = _shrink_log_dispersions(grid_loglik.sum(axis=0)[None], log_dispersion)
        if mode == "cluster":
            log_dispersion = _shrink_log_dispersions(grid_loglik, log_dispersion)
        return np.exp(log_dispersion) * np.ones(n_features)

    def compute_loglik(
        self, components: ComponentParameters, responsibilities: Floats | None = None, *, include_constants: bool = True
    ) -> Floats:
        """Return the log-likelihood of each cell under each component, as (cells, clusters).

        If `responsibilities` are those that `components` were fitted with, the result is leave-one-out, to first order.
        Without `include_constants`, terms that are equal for all clusters may be omitted.
        """
        rate = np.maximum(components.mean, _MIN_RATE)
        n_clusters = len(rate)
        zero_loglik, zero_correction = self._compute_zero_loglik(rate, components)
        loglik = self.interpolation_basis @ zero_loglik
        if responsibilities is not None:
            loglik = loglik - responsibilities * (self.interpolation_basis @ zero_correction)

        can_multiply_means = bool(rate.min(initial=1) * self.exposure_nodes.min() > kernels.MIN_SAFE_MEAN)
        has_cluster_dispersions = len(components.dispersion) > 1
        rate_tables = _pack_simd_tables(rate, padding=1.0)
        phi_tables = _pack_simd_tables(np.broadcast_to(components.dispersion, rate.shape))
        leverage_tables = _pack_simd_tables(components.leverage)
        table_loglik = allocate_zero_rows(len(self.exposure))
        for index, start in enumerate(range(0, n_clusters, SIMD_WIDTH)):
            clusters = slice(start, start + SIMD_WIDTH)
            if responsibilities is None:
                responsibility_table = allocate_zero_rows(0)
            else:
                (responsibility_table,) = _pack_simd_tables(responsibilities.T[clusters])
            kernels.compute_nonzero_loglik(
                self._entries,
                self.exposure,
                rate_tables[index],
                phi_tables[index],
                leverage_tables[index],
                responsibility_table,
                can_multiply_means,
                table_loglik,
            )
            if has_cluster_dispersions:
                kernels.add_loglik_constants(self._entries, phi_tables[index], table_loglik)
            loglik[:, clusters] += table_loglik[:, : n_clusters - start]
        if include_constants and not has_cluster_dispersions:
            table_loglik[:] = 0
            kernels.add_loglik_constants(self._entries, phi_tables[-1], table_loglik)
            loglik += table_loglik[:, :1]
        return loglik

    def _compute_zero_loglik(self, rate: Floats, components: ComponentParameters) -> tuple[Floats, Floats]:
        """Return the log-likelihood of an all-zero cell and its leave-one-out correction, each (nodes, clusters).

        `rate` replaces `components.mean`, and is positive.
        """
        n_clusters = len(rate)
        n_nodes = len(self.exposure_nodes)
        node_rows = np.resize(self.exposure_nodes, (-(-n_nodes // SIMD_WIDTH), SIMD_WIDTH))
        loglik = allocate_zero_rows(n_clusters * len(node_rows))
        correction = allocate_zero_rows(n_clusters * len(node_rows))
        kernels.compute_zero_loglik(
            node_rows,
            np.array(rate, order="C"),
            np.array(components.dispersion, order="C"),
            np.array(components.leverage, order="C"),
            loglik,
            correction,
        )
        return loglik.reshape(n_clusters, -1)[:, :n_nodes].T, correction.reshape(n_clusters, -1)[:, :n_nodes].T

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
        """Return Σ clip(deviance − `threshold`, 0, `max_excess`) for each cell, under its cluster in `labels`.

        The sum is over the counts that exceed their mean and are at least `min_count`. Dispersions are capped at
        `max_dispersion`.
        """
        rate = np.maximum(components.mean, _MIN_RATE, order="C")
        phi = np.clip(np.broadcast_to(components.dispersion, rate.shape), _MIN_DENOMINATOR, max_dispersion, order="C")
        excess = np.zeros(len(labels))
        kernels.accumulate_excess_deviance(
            self._entries,
            self.exposure,
            labels,
            rate,
            phi,
            float(threshold),
            float(max_excess),
            float(min_count),
            excess,
        )
        return excess

    def compute_discriminant_axes(self, components: ComponentParameters, exposure: float) -> Floats:
        """Return linear weights on counts (features, clusters − 1) that separate each cluster from the first.

        They hold for a cell with this `exposure`, and are orthogonal to a change in library size alone.
        """
        rate = components.mean.mean(axis=0)
        weight = 1 / (1 + components.dispersion.mean(axis=0) * exposure * rate)
        log_ratios = np.log(components.mean[1:] / components.mean[0])
        mean_log_ratios = (log_ratios @ (weight * rate))[:, None] / (weight @ rate)
        return (weight * (log_ratios - mean_log_ratios)).T

    def project_residuals(self, components: ComponentParameters, labels: Ints, axes: Floats) -> Floats:
        """Project each cell's count / exposure − the rate of its cluster on `axes` (features, axes)."""
        return self.matrix @ axes / self.exposure[:, None] - (components.mean @ axes)[labels]

    def compute_noise_covariance(self, components: ComponentParameters, axes: Floats) -> Floats:
        """Return the Poisson covariance of the projected residuals at exposure 1, as (clusters, axes, axes)."""
        return np.stack([axes.T * rate @ axes for rate in components.mean])

    def scale_counts(self, factors: Floats) -> CountBlock:
        """Return the block with each cell's counts and exposure multiplied by its entry of `factors`."""
        if (factors == 1).all():
            return self
        return self._build_rescaled_block(self.matrix.data * self._broadcast_to_entries(factors), factors)

    def downsample_counts(self, fractions: Floats, rng: np.random.Generator) -> CountBlock:
        """Return the block after binomial thinning of each cell to its entry of `fractions` of its library size."""
        counts = rng.binomial(self.matrix.data.astype(np.int64), self._broadcast_to_entries(fractions))
        downsampled = self._build_rescaled_block(counts.astype(np.float64), fractions)
        downsampled.matrix.eliminate_zeros()
        return downsampled

    def _broadcast_to_entries(self, cell_values: Floats) -> Floats:
        """Repeat each cell's value once for each of its stored entries."""
        return cell_values.repeat(np.diff(self.matrix.indptr))

    def _build_rescaled_block(self, data: Floats, factors: Floats) -> CountBlock:
        """Return a block with the same sparsity pattern, `data` as its values, and exposures times `factors`."""
        matrix = sparse.csr_array((data, self.matrix.indices.copy(), self.matrix.indptr.copy()), self.matrix.shape)
        return CountBlock.from_matrix(matrix, self.exposure * factors)

    def standardize_values(self) -> Floats:
        """Return arcsinh(r / 3) of the Pearson residuals r at the pooled rates and φ = 0.1, as dense float32.

        The transformation limits the influence of the heavy tails.
        """
        rate = (self.matrix.sum(axis=0) / max(self.exposure.sum(), _MIN_RATE)).astype(np.float32)
        values = np.empty(self.matrix.shape, dtype=np.float32)
        for cells in split_by_cost(np.full(len(values), len(rate)), _VALUES_PER_CHUNK):
            expected = self.exposure[cells, None].astype(np.float32) * rate
            residuals = self.matrix[cells].toarray().astype(np.float32) - expected
            scaled_variance = expected * (9 + 0.9 * expected) + _MIN_RESIDUAL_VARIANCE  # 3² × (μ + 0.1 μ²)
            np.arcsinh(residuals / np.sqrt(scaled_variance), out=values[cells])
        return values


def _shrink_rates(counts: Floats, exposure: Floats, dispersion: Floats) -> ComponentParameters:
    """Return components whose rates are posterior means under a gamma prior around each feature's pooled rate.

    `counts` (clusters, features) and `exposure` (clusters, features or 1) are sums over cells. The prior's variance is
    the moment estimate of the variance of the feature's rate between clusters. `dispersion` is passed through.
    """
    pooled_rate = (counts.sum(axis=0) + _MIN_PSEUDOCOUNT) / np.maximum(exposure.sum(axis=0), _MIN_RATE)
    expected = np.maximum(exposure * pooled_rate, _MIN_DENOMINATOR)
    total_expected = expected.sum(axis=0)
    excess_chi_square = ((counts - expected) ** 2 / expected).sum(axis=0) - (len(counts) - 1)
    effective_total = total_expected - (expected**2).sum(axis=0) / total_expected
    pseudocount = effective_total / np.maximum(excess_chi_square, _MIN_DENOMINATOR)
    pseudocount = np.clip(pseudocount, _MIN_PSEUDOCOUNT, _MAX_PSEUDOCOUNT)
    rate = pooled_rate * (counts + pseudocount) / (expected + pseudocount)
    return ComponentParameters(rate, dispersion, 1 / (counts + pseudocount))


def _shrink_log_dispersions(grid_loglik: Floats, prior_mean: Floats) -> Floats:
    """Return the posterior modes of log dispersions with a normal prior, from log-likelihoods (..., grid points)."""
    z_scores = (_LOG_DISPERSION_GRID - prior_mean[..., None]) / _LOG_DISPERSION_PRIOR_SD
    return _maximize_over_dispersion_grid(grid_loglik - 0.5 * z_scores**2)


def _maximize_over_dispersion_grid(objective: Floats) -> Floats:
    """Return the log dispersion that maximizes `objective` (..., grid points) along its last axis.

    Newton's method maximizes the quartic through the five grid points around the highest, within one step of it.
    """
    best_index = objective.argmax(axis=-1)
    center_index = np.clip(best_index, 2, SIMD_WIDTH - 3)
    offsets = np.arange(-2, 3)
    window = np.take_along_axis(objective, center_index[..., None] + offsets, axis=-1)
    _, c1, c2, c3, c4 = np.moveaxis(window @ np.linalg.inv(polynomial.polyvander(offsets, 4)).T, -1, 0)
    best_offset = (best_index - center_index).astype(np.float64)
    x = best_offset
    for _ in range(_N_NEWTON_ITERATIONS):
        first_derivative = c1 + x * (2 * c2 + x * (3 * c3 + x * 4 * c4))
        second_derivative = 2 * c2 + x * (6 * c3 + x * 12 * c4)
        step = first_derivative / np.where(second_derivative < 0, second_derivative, -np.inf)  # 0 unless concave
        x = np.clip(x - step, best_offset - 1, best_offset + 1)
    return np.interp(center_index + x, np.arange(SIMD_WIDTH), _LOG_DISPERSION_GRID)


def _allocate_simd_tables(n_clusters: int, n_rows: int) -> list[Floats]:
    """Return a table of zeros (`n_rows`, SIMD_WIDTH) for every SIMD_WIDTH clusters."""
    return [allocate_zero_rows(n_rows) for _ in range(0, n_clusters, SIMD_WIDTH)]


def _pack_simd_tables(values: Floats, padding: float = 0.0) -> list[Floats]:
    """Transpose `values` (clusters, rows) into tables (rows, SIMD_WIDTH), with `padding` in the unused lanes."""
    tables = _allocate_simd_tables(*values.shape)
    for start, table in zip(range(0, len(values), SIMD_WIDTH), tables, strict=True):
        table[:, len(values) - start :] = padding
        table[:, : len(values) - start] = values[start : start + SIMD_WIDTH].T
    return tables


def _unpack_simd_tables(tables: list[Floats], n_clusters: int) -> Floats:
    """Transpose tables (rows, SIMD_WIDTH) back into one array (`n_clusters`, rows)."""
    return np.concatenate([table.T[: n_clusters - index * SIMD_WIDTH] for index, table in enumerate(tables)])
