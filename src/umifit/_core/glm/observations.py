"""Counts as the observations of a regression: the cells, or each design row's interpolation nodes if they are fewer.

A design row is a distinct row of the design matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.simd import SIMD_WIDTH, allocate_zero_rows
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.marginals import MarginalStatistics, iter_group_marginals
from umifit._core.summaries.pseudobulk import sum_by_sample
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import iter_with_progress, split_by_cost

MAX_BATCH_ENTRIES = 2**23  # sparse entries in memory at once; a few hundred megabytes while they are sorted
_WEIGHTS_PER_ENTRY = 2  # node weights that cost as much as one sparse entry, since they need no indices or sorting


class GlmObservations(NamedTuple):
    """The observations (cells or nodes) of a batch of genes, sorted by design row.

    The sparse fields have the genes as their major axis, and the observations as their indices.
    """

    design_row_offsets: Ints  # design row d has the observations from design_row_offsets[d] to that of d + 1
    exposure: Floats  # by observation
    weight: Floats  # by observation: the number of cells that it stands for
    counts: SparseEntries  # empty unless the observations are cells
    node_counts: Floats  # empty unless they are nodes: `MarginalStatistics.weighted_counts`
    missing_weights: SparseEntries  # the weight of the cells in which the gene was not observed


@dataclass(frozen=True)
class _CellsWithDesignGrid(Cells):
    """One group of cells on the grid of its design rows, so that one summary serves the group and each design row."""

    design_row_grid: InterpolationGrid | None = None  # required; the default only satisfies the order of the fields

    @cached_property
    def grid(self) -> InterpolationGrid:
        """The subintervals of all design rows, assigned to group 0."""
        assert self.design_row_grid is not None
        return replace(self.design_row_grid, group=np.zeros_like(self.design_row_grid.group))


class ObservationBatches:
    """The observations of all genes in batches of bounded size, and the `marginals` of all cells together.

    If the nodes of all genes fit in one batch, the pass for the marginal statistics is the only one. Otherwise there
    are at most two more passes over the counts, and several batches are read from a temporary copy ordered by gene.
    """

    def __init__(self, counts: Counts, exposure: Floats, design_row: Ints) -> None:
        """Summarize `counts`, given each cell's `exposure` and `design_row` index; every index must occur."""
        self._counts = counts
        self._cells = Cells(exposure, design_row, int(design_row.max()) + 1)
        self._uses_nodes = has_fewer_nodes_than_cells(self._cells)
        if self._uses_nodes:
            gene_costs = np.full(counts.shape[1], len(self._cells.grid) * SIMD_WIDTH / _WEIGHTS_PER_ENTRY)
        self._is_single_pass = self._uses_nodes and gene_costs.sum() <= MAX_BATCH_ENTRIES
        if self._is_single_pass:
            self.marginals = self._compute_design_marginals(counts)
        else:
            self.marginals = _compute_ungrouped_marginals(counts, Cells.from_exposures(exposure))
        if not self._uses_nodes:
            n_missing = len(exposure) - self.marginals.observation_weights.n_cells
            gene_costs = self.marginals.n_exceeding[:, 0] + n_missing
        self._gene_batches = split_by_cost(gene_costs, MAX_BATCH_ENTRIES)

    def iter_batches(self, genes: Ints) -> Iterator[tuple[GlmObservations, slice, int]]:
        """Yield each batch that has any of the sorted `genes`: its observations, its slice of `genes`, its first gene.

        The observations number their genes from that first gene.
        """
        for i, batch in iter_with_progress(enumerate(self._gene_batches), len(self._gene_batches), "Fitting genes"):
            gene_slice = slice(*genes.searchsorted([batch.start, batch.stop]))
            if gene_slice.stop > gene_slice.start:
                observations = self._single_batch if len(self._gene_batches) == 1 else self._read_batch(i)
                yield observations, gene_slice, batch.start

    def sum_counts_by_pattern(self, pattern: Ints) -> Floats:
        """Sum the counts over the design rows with the same `pattern` index, as patterns × genes.

        A gene with missing counts gets 0 throughout.
        """
        if self._is_single_pass:
            n_genes = len(self.marginals.total_count)
            subinterval_sums = np.einsum("rk->r", self.marginals.weighted_counts).reshape(-1, n_genes).round()
            subintervals = np.arange(len(subinterval_sums))
            indicator = sparse.csr_array((np.ones(len(subintervals)), (pattern[self._cells.grid.group], subintervals)))
            sums = indicator @ subinterval_sums
        else:
            sums = sum_by_sample(self._counts, pattern[self._cells.group], int(pattern.max()) + 1)
        has_missing = self.marginals.observation_weights.first_row > 0
        sums[:, has_missing] = 0
        return np.asarray(sums)

    @cached_property
    def _single_batch(self) -> GlmObservations:
        """The observations of all genes, kept in memory when they form one batch."""
        return _build_node_observations(self.marginals, self._cells) if self._is_single_pass else self._read_batch(0)

    @cached_property
    def _batch_counts(self) -> list[Counts]:
        """The counts of each batch of genes."""
        return split_into_gene_batches(self._counts, self._gene_batches)

    def _read_batch(self, batch_index: int) -> GlmObservations:
        """Read the counts of one batch of genes, and return them as observations."""
        counts = self._batch_counts[batch_index]
        if self._uses_nodes:
            return _build_node_observations(self._compute_design_marginals(counts), self._cells)
        return _build_cell_observations(counts, self._cells)

    def _compute_design_marginals(self, counts: Counts) -> MarginalStatistics:
        """Compute the marginal statistics of all cells of `counts` together, on the nodes of each design row."""
        cells = self._cells
        single_group = _CellsWithDesignGrid(cells.exposure, np.zeros_like(cells.group), 1, design_row_grid=cells.grid)
        return _compute_ungrouped_marginals(counts, single_group)


def has_fewer_nodes_than_cells(cells: Cells) -> bool:
    """Return whether the interpolation grids of all groups of `cells` together have fewer nodes than cells."""
    # Every group has at least one subinterval, so the first test can avoid building the grid.
    return cells.n_groups * SIMD_WIDTH < len(cells) and len(cells.grid) * SIMD_WIDTH < len(cells)


def split_into_gene_batches(counts: Counts, batches: list[slice]) -> list[Counts]:
    """Split `counts` into `batches`, consecutive slices that cover all genes, at the cost of at most one pass."""
    return counts.split_genes(batches) if len(batches) > 1 else [counts]


def _compute_ungrouped_marginals(counts: Counts, cells: Cells) -> MarginalStatistics:
    """Compute the marginal statistics of `counts`, for `cells` that form a single group."""
    return next(iter_group_marginals(counts, cells))


def _build_cell_observations(counts: Counts, cells: Cells) -> GlmObservations:
    """Read `counts` into one observation for each of `cells`, sorted by group (the design row) and then by exposure."""
    order = np.lexsort((cells.exposure, cells.group))
    matrix = counts.to_sparse(is_csr=False)
    matrix.indices = np.argsort(order).astype(np.int32)[matrix.indices]
    missing_entries = np.flatnonzero(np.isnan(matrix.data))
    missing_weights = SparseEntries.from_arrays(
        missing_entries.searchsorted(matrix.indptr),
        matrix.indices[missing_entries],
        np.ones(len(missing_entries)),
        False,
    )
    matrix.data[missing_entries] = 0
    return GlmObservations(
        design_row_offsets=np.r_[0, np.cumsum(np.bincount(cells.group))],
        exposure=cells.exposure[order],
        weight=np.ones(len(cells)),
        counts=_to_gene_major_entries(matrix),
        node_counts=allocate_zero_rows(0),
        missing_weights=missing_weights,
    )


def _build_node_observations(marginals: MarginalStatistics, cells: Cells) -> GlmObservations:
    """Build one observation for each node of `marginals`, computed on the grid of `cells` grouped by design row."""
    nodes = marginals.observation_weights
    # The first row has the weights of all cells, and each other row those of one gene with missing counts.
    weights = nodes.weights.reshape(-1, nodes.exposure.size)
    missing_weights = sparse.csr_array(weights[0] - weights)[nodes.first_row // len(nodes.exposure)]
    return GlmObservations(
        design_row_offsets=SIMD_WIDTH * cells.grid.group.searchsorted(np.arange(cells.n_groups + 1)),
        exposure=nodes.exposure.ravel(),
        weight=weights[0],
        counts=_to_gene_major_entries(sparse.csr_array(missing_weights.shape)),
        node_counts=marginals.weighted_counts,
        missing_weights=_to_gene_major_entries(missing_weights),
    )


def _to_gene_major_entries(matrix: sparse.csr_array | sparse.csc_array) -> SparseEntries:
    """Convert a compressed `matrix` whose major axis is the genes to the form that kernels take."""
    return SparseEntries.from_arrays(matrix.indptr, matrix.indices, matrix.data, False)
