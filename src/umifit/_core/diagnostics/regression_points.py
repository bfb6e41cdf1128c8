"""The weighted points at which a regression's diagnostics evaluate functions of the cells."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from umifit._core.counts.tile import SparseEntries, compute_coordinates
from umifit._core.glm import observations
from umifit._core.numerics.interpolation import scatter_add_rows
from umifit._core.numerics.simd import SIMD_WIDTH
from umifit._core.summaries.cells import Cells, Covariates
from umifit._core.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class EvaluationPoints:
    """The points that represent the cells: the exposure nodes of each distinct design row, or the cells if fewer."""

    cells: Cells  # with their distinct design rows as groups
    cell_log_exposure: Floats  # by cell
    uses_nodes: bool  # whether the points are nodes, and not the cells
    exposure: Floats  # by point
    design_row: Ints  # by point
    weight: Floats  # by point: the quadrature weight, or 1 for a cell
    design_row_indicator: sparse.csr_array  # design rows × points
    unit_exposure_cells: Cells  # one cell of exposure 1 for each design row
    design_basis: Floats  # design rows × coefficients: orthonormal columns that span the design
    fitted_log_exposure: Floats  # by design row: the least-squares fit of the cells' log exposures to the design

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        """Build the points for `cells`, which must have covariates."""
        assert cells.covariates is not None
        design_matrix, design_row = cells.covariates
        n_design_rows = len(design_matrix)
        cells = Cells(cells.exposure, design_row, n_design_rows)
        uses_nodes = observations.has_fewer_nodes_than_cells(cells)
        if uses_nodes:
            exposure = np.exp(cells.grid.nodes).ravel()
            design_row = cells.grid.group.repeat(SIMD_WIDTH)
            weight = cells.grid.weights.ravel()
        else:
            exposure = cells.exposure
            weight = np.ones(len(cells))
        indicator = sparse.csr_array((np.ones(len(design_row)), (design_row, np.arange(len(design_row)))))
        unit_exposure_cells = replace(
            Cells.from_exposures(np.ones(n_design_rows)), covariates=Covariates(design_matrix, np.arange(n_design_rows))
        )

        basis = np.linalg.qr(design_matrix).Q
        row_sizes = np.bincount(cells.group)
        cell_log_exposure = np.log(cells.exposure)
        log_exposure_sums = np.bincount(cells.group, cell_log_exposure)
        fitted_log_exposure = basis @ np.linalg.solve((basis.T * row_sizes) @ basis, basis.T @ log_exposure_sums)
        return cls(
            cells,
            cell_log_exposure,
            uses_nodes,
            exposure,
            design_row,
            weight,
            indicator,
            unit_exposure_cells,
            basis,
            fitted_log_exposure,
        )

    def compute_observed_weights(self, n_genes: int, missing: SparseEntries | None) -> Floats:
        """Return each gene's point weights (genes × points), less those of its `missing` entries (cells × genes)."""
        if missing is None:
            return np.tile(self.weight, (n_genes, 1))
        missing_weights = np.zeros((n_genes, len(self.weight)))
        missing_cell, missing_gene = compute_coordinates(missing)
        if not self.uses_nodes:
            missing_weights[missing_gene, missing_cell] = 1
        else:
            grid = self.cells.grid
            subinterval = grid.cell_subinterval[missing_cell]
            missing_grid = replace(grid, log_exposure=grid.log_exposure[missing_cell], cell_subinterval=subinterval)
            scatter_add_rows(
                missing_gene * len(grid) + subinterval,
                missing_grid.compute_basis(slice(None)),
                missing_weights.reshape(-1, SIMD_WIDTH),
            )
        return self.weight - missing_weights

    def interpolate_to_cells(self, values: Floats) -> Floats:
        """Return at each cell a smooth function of log exposure, given its `values` at the points."""
        return self.cells.grid.interpolate_at_cells(values.reshape(-1, SIMD_WIDTH)) if self.uses_nodes else values
