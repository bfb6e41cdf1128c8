"""Clipped Pearson residuals of a model with mean μ = rate × exposure and variance μ + φμ², from the non-zeros alone.

The residual of a zero is a smooth function of log exposure, which is interpolated on the grid's nodes. Each non-zero
adds a sparse correction: its residual minus that of a zero. Where clipping affects a gene's zeros, they are not smooth
and are evaluated cell by cell; such a gene has a high mean, so few of its counts are zeros.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, get_entry_range, locate_entry
from umifit._core.numerics.jit import inline_jitable, kernel
from umifit._core.numerics.simd import SIMD_WIDTH, SimdVector, select_if_less, simd_sqrt
from umifit._core.numerics.special import compute_count_variance
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats, Ints, group_indices_by_label

_MAX_INTERPOLATED_RESIDUAL = 100.0  # a larger residual of a zero would lose digits by cancellation with the corrections
_VARIANCE_EPSILON = 1e-300  # makes the residual of a zero 0 where the mean is 0

_RATE, _DISPERSION = range(2)  # the columns of the parameter table
_SUM, _SUM_OF_SQUARES = range(2)  # the columns of the residual sums


@inline_jitable
def compute_pearson_residual_pair(
    y: SimdVector, mean: SimdVector, dispersion: SimdVector, clip: SimdVector
) -> tuple[SimdVector, SimdVector]:
    """Return, elementwise, the residuals (y − μ) / √(μ + φμ²) of the count `y` and of a zero, clipped to ±`clip`."""
    inverse_sd = 1.0 / simd_sqrt(compute_count_variance(mean, dispersion, 1.0) + _VARIANCE_EPSILON)
    residual = (y - mean) * inverse_sd
    zero_residual = (0.0 - mean) * inverse_sd
    clipped_above = select_if_less(clip, residual, clip, residual)
    return (
        select_if_less(residual, -clip, -clip, clipped_above),
        select_if_less(zero_residual, -clip, -clip, zero_residual),
    )


@dataclass(frozen=True)
class PearsonResiduals:
    """The clipped Pearson residuals of a negative binomial model with parameters by group and gene."""

    cells: Cells
    rate: Floats  # groups × genes: the mean at exposure 1
    dispersion: Floats  # groups × genes
    clip: Floats  # by group: the maximum absolute residual

    def compute_variances(self, counts: Counts) -> Floats:
        """Return the residuals' variance (groups × genes) from one pass over `counts`, with divisor n for n cells."""

        def sum_corrections(tiles: Iterable[Tile]) -> Floats:
            """Return the sparse corrections of `tiles` to Σ r and Σ r²: (groups · genes) × 2."""
            corrections = np.zeros((self.rate.size, 2))
            for tile in tiles:
                _add_sparse_corrections(tile.counts, *self._get_tile_parameters(tile), corrections)
            return corrections

        sums = counts.reduce(sum_corrections, table_size=2 * self.rate.size)
        grid = self.cells.grid
        parameters = self._parameter_table
        for group, exposure in enumerate(self._split_exposures_by_group()):
            row_offset = group * self.rate.shape[1]
            interpolated_rows = row_offset + np.flatnonzero(~self._needs_exact_evaluation[group])
            exact_rows = row_offset + np.flatnonzero(self._needs_exact_evaluation[group])
            subintervals = grid.get_subinterval_slice(group, group + 1)
            node_exposure = np.exp(grid.nodes[subintervals]).ravel()
            node_weights = grid.weights[subintervals].ravel()
            _add_zero_residuals(interpolated_rows, node_exposure, node_weights, parameters, self.clip[group], sums)
            _add_zero_residuals(exact_rows, exposure, np.ones(len(exposure)), parameters, self.clip[group], sums)
        mean, mean_square = sums.T.reshape(2, *self.rate.shape) / np.bincount(self.cells.group)[:, None]
        return np.maximum(mean_square - mean**2, 0)

    def compute_node_zero_residuals(self) -> Floats:
        """Return the residual of a zero at each exposure node (nodes × genes); 0 where zeros are evaluated by cell."""
        grid = self.cells.grid
        node_group = grid.group.repeat(SIMD_WIDTH)
        mean = np.where(self._needs_exact_evaluation, 0, self.rate)[node_group] * np.exp(grid.nodes).reshape(-1, 1)
        _, zero_residuals = compute_pearson_residual_pair(0.0, mean, self.dispersion[node_group], np.inf)
        return zero_residuals

    def build_sparse_factor(self, tile: Tile, column_index: Ints) -> sparse.csr_array:
        """Build the sparse matrix [S B], cells × (genes + nodes), such that the residuals of `tile` are S + B Z.

        Z is :meth:`compute_node_zero_residuals`, B holds the cells' interpolation weights, and S the sparse corrections
        and the zeros that are not interpolated. Gene g is column `column_index[g]` of S. `tile` must be CSR and span
        all genes.
        """
        grid = self.cells.grid
        n_cells, n_genes = tile.shape
        indptr = (tile.counts.indptr + SIMD_WIDTH * np.arange(n_cells + 1)).astype(np.int32)
        indices = np.empty(indptr[-1], dtype=np.int32)
        data = np.empty(indptr[-1])
        first_node_column = n_genes + SIMD_WIDTH * grid.cell_subinterval[tile.cells]
        basis = grid.compute_basis(tile.cells)
        _write_sparse_factor(
            tile.counts, *self._get_tile_parameters(tile), column_index, first_node_column, basis, indices, data
        )
        factor = sparse.csr_array((data, indices, indptr), shape=(n_cells, n_genes + grid.nodes.size))
        if not self._needs_exact_evaluation.any():
            return factor
        tile_cells = self.cells[tile.cells]
        cell, gene = np.nonzero(self._needs_exact_evaluation[tile_cells.group])
        group = tile_cells.group[cell]
        mean = self.rate[group, gene] * tile_cells.exposure[cell]
        _, zero_residuals = compute_pearson_residual_pair(0.0, mean, self.dispersion[group, gene], self.clip[group])
        return factor + sparse.csr_array((zero_residuals, (cell, column_index[gene])), shape=factor.shape)

    def write_tile(self, tile: Tile, out: Floats, rows: Ints, columns: Ints) -> None:
        """Write the residual of each cell i and gene j of `tile` to `out[rows[i], columns[j]]`.

        i and j are indices in the whole matrix. A count or a rate that is NaN gives NaN.
        """
        _write_dense_residuals(
            tile.to_entries(), *self._get_tile_parameters(tile), rows[tile.cells], columns[tile.genes], out
        )

    @cached_property
    def _parameter_table(self) -> Floats:
        """The rate and the dispersion as two columns, in the row group × n_genes + gene."""
        return np.stack([self.rate.ravel(), self.dispersion.ravel()], axis=1)

    @cached_property
    def _needs_exact_evaluation(self) -> Bools:
        """The mask (groups × genes) of where the residual of a zero can be clipped, or too large to interpolate."""
        max_exposure = np.array([[exposure.max()] for exposure in self._split_exposures_by_group()])
        _, min_residual = compute_pearson_residual_pair(0.0, self.rate * max_exposure, self.dispersion, np.inf)
        return -min_residual > np.minimum(self.clip, _MAX_INTERPOLATED_RESIDUAL)[:, None]

    def _split_exposures_by_group(self) -> list[Floats]:
        """Return the exposures of each group's cells."""
        return [self.cells.exposure[indices] for indices in group_indices_by_label(self.cells.group)]

    def _get_tile_parameters(self, tile: Tile) -> tuple[Floats, Floats, Ints, Floats]:
        """Return the kernels' arguments `exposure`, `clip`, `row_offset` and `parameters` for `tile`.

        The first three are by cell. An entry's row in the parameter table is row_offset[cell] + its gene in the tile.
        """
        tile_cells = self.cells[tile.cells]
        row_offset = tile_cells.group * self.rate.shape[1] + tile.genes.start
        return tile_cells.exposure, self.clip[tile_cells.group], row_offset, self._parameter_table


@kernel
def _add_sparse_corrections(
    entries: SparseEntries, exposure: Floats, clip: Floats, row_offset: Ints, parameters: Floats, sums: Floats
) -> None:
    """Add r − r₀ and r² − r₀² to `sums` for each of `entries`, where r is its clipped residual and r₀ that of a zero.

    `exposure`, `clip` and `row_offset` are by cell. `parameters` (rate, dispersion) and `sums` (Σ r, Σ r²) are
    (groups · genes) × 2, and an entry's row in both is row_offset[cell] + gene.
    """
    for major_index in range(len(entries.indptr) - 1):
        for position in get_entry_range(entries, major_index):
            cell, gene = locate_entry(entries, major_index, position)
            row = np.uint64(row_offset[cell]) + gene
            mean = parameters[row, _RATE] * exposure[cell]
            residual, zero_residual = compute_pearson_residual_pair(
                entries.data[position], mean, parameters[row, _DISPERSION], clip[cell]
            )
            sums[row, _SUM] += residual - zero_residual
            sums[row, _SUM_OF_SQUARES] += (residual - zero_residual) * (residual + zero_residual)


@kernel
def _add_zero_residuals(
    rows: Ints, exposure: Floats, weights: Floats, parameters: Floats, clip: float, sums: Floats
) -> None:
    """Add Σ w r₀ and Σ w r₀² to the `rows` of `sums`, where r₀ is the clipped residual of a zero at each `exposure`.

    `weights` has one w for each exposure. `parameters` (rate, dispersion) and `sums` are (groups · genes) × 2.
    """
    for row in rows:
        for i in range(len(exposure)):
            mean = parameters[row, _RATE] * exposure[i]
            _, zero_residual = compute_pearson_residual_pair(0.0, mean, parameters[row, _DISPERSION], clip)
            sums[row, _SUM] += weights[i] * zero_residual
            sums[row, _SUM_OF_SQUARES] += weights[i] * zero_residual * zero_residual


@kernel
def _write_dense_residuals(
    entries: SparseEntries,
    exposure: Floats,
    clip: Floats,
    row_offset: Ints,
    parameters: Floats,
    out_rows: Ints,
    out_columns: Ints,
    out: Floats,
) -> None:
    """Write the clipped residual of every cell i and gene j of a tile to `out[out_rows[i], out_columns[j]]`.

    Counts that are not among `entries` are zeros. `exposure`, `clip` and `row_offset` are by cell, and row
    row_offset[i] + j of `parameters` holds the rate and the dispersion.
    """
    for cell in range(len(out_rows)):
        out_row = out[out_rows[cell]]
        cell_parameters = parameters[row_offset[cell] :]
        for gene in range(len(out_columns)):
            mean = cell_parameters[gene, _RATE] * exposure[cell]
            _, zero_residual = compute_pearson_residual_pair(0.0, mean, cell_parameters[gene, _DISPERSION], clip[cell])
            out_row[np.uint64(out_columns[gene])] = zero_residual
    for major_index in range(len(entries.indptr) - 1):
        for position in get_entry_range(entries, major_index):
            i, j = locate_entry(entries, major_index, position)
            row = np.uint64(row_offset[i]) + j
            residual, _ = compute_pearson_residual_pair(
                entries.data[position], parameters[row, _RATE] * exposure[i], parameters[row, _DISPERSION], clip[i]
            )
            out[out_rows[i], out_columns[j]] = residual


@kernel
def _write_sparse_factor(
    entries: SparseEntries,
    exposure: Floats,
    clip: Floats,
    row_offset: Ints,
    parameters: Floats,
    column_index: Ints,
    first_node_column: Ints,
    basis: Floats,
    indices: Ints,
    data: Floats,
) -> None:
    """Write the CSR arrays `indices` and `data` of a matrix that has SIMD_WIDTH more entries per cell than `entries`.

    A cell's row holds each non-zero's clipped residual minus a zero's, in column column_index[gene], and then its
    interpolation weights from `basis` (cells × SIMD_WIDTH), from column first_node_column[cell] on. `exposure`, `clip`
    and `row_offset` are by cell, and row row_offset[cell] + gene of `parameters` holds the rate and the dispersion.
    """
    for cell in range(len(exposure)):
        n_earlier_weights = np.uint64(SIMD_WIDTH * cell)
        for position in get_entry_range(entries, cell):
            gene = entries.indices[position]
            row = np.uint64(row_offset[cell]) + gene
            mean = parameters[row, _RATE] * exposure[cell]
            residual, zero_residual = compute_pearson_residual_pair(
                entries.data[position], mean, parameters[row, _DISPERSION], clip[cell]
            )
            indices[position + n_earlier_weights] = column_index[gene]
            data[position + n_earlier_weights] = residual - zero_residual
        for node in range(SIMD_WIDTH):
            out_position = entries.indptr[cell + 1] + SIMD_WIDTH * cell + node
            indices[out_position] = first_node_column[cell] + node
            data[out_position] = basis[cell, node]
