"""Dense Pearson, deviance and quantile residuals of any model, evaluated chunk by chunk."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import ndtri

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile
from umifit._core.models.base import Model
from umifit._core.numerics.jit import kernel
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.hashing import hash_to_uniform

from .pearson import PearsonResiduals

if TYPE_CHECKING:
    from dask.array import Array as DaskArray

type ResidualKind = Literal["pearson", "deviance", "quantile"]

_CHUNK_ENTRIES = 2**16  # small enough that NumPy's temporaries stay in cache
_MIN_PMF_BY_COMPLEMENT = 1e-5  # a smaller probability would lose too many digits as 1 minus the two tails


@dataclass(frozen=True)
class ResidualSpec:
    """Everything but the counts that determines the residuals of a fit."""

    model: Model  # groups × genes
    cells: Cells
    kind: ResidualKind
    clip: float  # the maximum absolute residual
    cell_hashes: Ints  # by cell; with `gene_hashes`, they seed each entry's draw for a quantile residual
    gene_hashes: Ints  # by gene

    @property
    def pearson_fast_path(self) -> PearsonResiduals | None:
        """The same residuals in the form that kernels evaluate, or None if they have no such form.

        They have one if they are Pearson residuals for the variance μ + φμ², without covariates.
        """
        model = self.model
        if self.kind != "pearson" or self.cells.covariates is not None:
            return None
        if (model.shot_noise[model.is_fitted] != 1).any():
            return None
        rate, dispersion, _ = np.moveaxis(model.build_variance_table(), -1, 0)
        has_failed = ~(model.is_fitted | model.is_all_zero)
        clip = np.full(len(rate), self.clip)
        return PearsonResiduals(self.cells, np.where(has_failed, np.nan, rate), dispersion, clip)

    def select_submatrix(self, cells: slice, genes: slice) -> ResidualSpec:
        """Return the specification restricted to a range of `cells` and a range of `genes`."""
        return ResidualSpec(
            self.model[:, genes],
            self.cells[cells],
            self.kind,
            self.clip,
            self.cell_hashes[cells],
            self.gene_hashes[genes],
        )

    def to_array(self, counts: Counts) -> Floats:
        """Compute the residuals of `counts` as a float64 array of cells × genes; meant for a small selection."""
        n_cells, n_genes = counts.shape
        out = np.zeros((n_cells, n_genes))
        if counts.is_lazy:
            counts = Counts.from_matrix(counts.to_sparse(), n_jobs=counts.n_jobs)
        self._write_residuals(counts, out, np.arange(n_cells), np.arange(n_genes))
        return out

    def to_layer(self, counts: Counts, obs_mask: Bools, fitted_mask: Bools, gene_mask: Bools) -> Floats | DaskArray:
        """Compute the residuals as a float32 array over all cells and genes, which is a Dask array if `counts` is lazy.

        `counts` holds the cells in `fitted_mask` and the genes in `gene_mask`. Entries outside `obs_mask` or
        `gene_mask` are NaN. The remaining cells of `obs_mask` have no counts, and get 0.
        """
        n_cells_before = np.r_[0, fitted_mask.cumsum()]
        n_genes_before = np.r_[0, gene_mask.cumsum()]

        def compute_layer_chunk(chunk_counts: Counts, cells: slice, genes: slice) -> Floats:
            """Compute `layer[cells, genes]` from `chunk_counts`, the counts of the fitted cells and genes in it."""
            out = np.zeros((len(fitted_mask[cells]), len(gene_mask[genes])), dtype=np.float32)
            out[~obs_mask[cells]] = np.nan
            out[:, ~gene_mask[genes]] = np.nan
            chunk_spec = self.select_submatrix(
                slice(n_cells_before[cells.start], n_cells_before[cells.stop]),
                slice(n_genes_before[genes.start], n_genes_before[genes.stop]),
            )
            rows = np.flatnonzero(fitted_mask[cells])
            columns = np.flatnonzero(gene_mask[genes])
            chunk_spec._write_residuals(chunk_counts, out, rows, columns)
            return out

        return counts.map_to_dense(compute_layer_chunk)

    def _write_residuals(self, counts: Counts, out: Floats, rows: Ints, columns: Ints) -> None:
        """Write the residual of each cell i and gene j of `counts` to `out[rows[i], columns[j]]`.

        Those entries must be 0 beforehand, which is the residual of a gene with no counts. A missing count, or a gene
        whose fit failed, gets NaN. `counts` must be read in this process, not by Dask workers.
        """
        fast_path = self.pearson_fast_path
        write_tile = self._write_tile if fast_path is None else fast_path.write_tile
        deque(counts.map(partial(write_tile, out=out, rows=rows, columns=columns)), maxlen=0)

    def _write_tile(self, tile: Tile, out: Floats, rows: Ints, columns: Ints) -> None:
        """Write the residuals of `tile` to the zero-initialized `out[rows[cell], columns[gene]]`, using NumPy."""
        matrix = tile.to_sparse()
        cell_groups = self.cells.group[tile.cells]
        for group in np.unique(cell_groups):
            group_rows = np.flatnonzero(cell_groups == group)
            group_matrix = matrix if len(group_rows) == len(cell_groups) else matrix[group_rows]
            gene_major = group_matrix.T.tocsr()
            # The residuals of a gene with no counts are already 0, unless it has missing entries.
            has_entries = np.diff(gene_major.indptr) > 0
            active_genes = np.flatnonzero(~self.model.is_all_zero[group, tile.genes] | has_entries)
            cells = tile.cells.start + group_rows
            genes_per_chunk = max(_CHUNK_ENTRIES // len(cells), 1)
            for start in range(0, len(active_genes), genes_per_chunk):
                chunk = active_genes[start : start + genes_per_chunk]
                genes = tile.genes.start + chunk
                residuals = self._compute_chunk(gene_major[chunk].toarray(), group, genes, cells)
                _scatter_transposed(residuals, rows[cells], columns[genes], out)

    def _compute_chunk(self, values: Floats, group: int, genes: Ints, cells: Ints) -> Floats:
        """Overwrite the dense counts `values` (`genes` × `cells`, all in `group`) with their residuals, and return it.

        A gene with no counts gets 0. A missing count, or a gene whose fit failed, gets NaN.
        """
        model = self.model[group, genes]
        is_fitted = model.is_fitted
        is_missing = np.isnan(values)
        values[is_missing] = 0
        fitted_model = model[is_fitted]
        counts = values[is_fitted]
        exposure = fitted_model.compute_exposures(self.cells[cells])
        residuals: Floats
        match self.kind:
            case "pearson":
                mean, variance = fitted_model.compute_moments(exposure)
                residuals = (counts - mean) / np.sqrt(variance)
            case "deviance":
                mean, _ = fitted_model.compute_moments(exposure)
                residuals = np.copysign(np.sqrt(fitted_model.compute_unit_deviance(counts, exposure)), counts - mean)
            case "quantile":
                uniform_draws = hash_to_uniform(self.gene_hashes[genes[is_fitted]], self.cell_hashes[cells])
                residuals = _compute_quantile_residuals(fitted_model, counts, exposure, uniform_draws)
        values[is_fitted] = np.clip(residuals, -self.clip, self.clip)
        values[~is_fitted] = np.where(model.is_all_zero[~is_fitted], 0, np.nan)[:, None]
        values[is_missing] = np.nan
        return values


def _compute_quantile_residuals(model: Model, counts: Floats, exposure: Floats, uniform_draws: Floats) -> Floats:
    """Return the randomized quantile residuals Φ⁻¹(P(Y < y) + u · P(Y = y)) of Dunn and Smyth (1996).

    `counts` (y), `uniform_draws` (u) and the result are genes × cells; `exposure` is that too, or by cell. The smaller
    tail is used, so that no probability rounds to 1.
    """
    counts = counts[:, None]
    is_exposure_by_gene = exposure.ndim > 1
    if is_exposure_by_gene:
        exposure = exposure[:, None]
    p_below, p_above = (tail[:, 0] for tail in model.compute_tail_probabilities(counts, exposure))
    pmf = 1 - p_below - p_above
    inexact_genes = np.flatnonzero(pmf.min(axis=1) < _MIN_PMF_BY_COMPLEMENT)
    if len(inexact_genes):
        gene_exposure = exposure[inexact_genes] if is_exposure_by_gene else exposure
        exact_pmf = np.exp(model[inexact_genes].log_pmf(counts[inexact_genes], gene_exposure))[:, 0]
        pmf[inexact_genes] = np.where(pmf[inexact_genes] < _MIN_PMF_BY_COMPLEMENT, exact_pmf, pmf[inexact_genes])
    lower_tail = p_below + uniform_draws * pmf
    upper_tail = p_above + (1 - uniform_draws) * pmf
    smaller_tail = np.maximum(np.minimum(lower_tail, upper_tail), np.finfo(np.float64).tiny)
    return np.copysign(ndtri(smaller_tail), lower_tail - upper_tail)


@kernel
def _scatter_transposed(values: Floats, rows: Ints, columns: Ints, out: Floats) -> None:
    """Set out[rows[i], columns[j]] = values[j, i] for `values` of genes × cells, several times faster than NumPy."""
    for cell in range(len(rows)):
        for gene in range(len(columns)):
            out[rows[cell], columns[gene]] = values[gene, cell]
