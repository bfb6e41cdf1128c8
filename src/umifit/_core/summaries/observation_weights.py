"""For each gene, the quadrature weights of the cells in which it was observed, which are those without a NaN."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from umifit._core.counts.tile import Tile, compute_coordinates
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.numerics.simd import SIMD_WIDTH
from umifit._core.utils.arrays import Floats, Ints

from .keyed_sums import BasisCache, KeyedAccumulator


class ObservationWeights(NamedTuple):
    """One group's nodes s_k, and weights w_k such that Σ_k w_k f(s_k) is the sum of f over a gene's non-NaN cells.

    Genes without missing entries share the first set of weights, and each other gene has a set of its own.
    """

    exposure: Floats  # (subintervals, SIMD_WIDTH): the nodes s_k
    weights: Floats  # (sets × subintervals, SIMD_WIDTH)
    first_row: Ints  # (genes,): gene g has the rows first_row[g] + subinterval of `weights`

    def get_gene_weights(self, genes: Ints) -> Floats:
        """Return the weights of the genes with the indices `genes`, of shape (genes, subintervals × SIMD_WIDTH)."""
        return self._weight_sets[self.first_row[genes] // len(self.exposure)]

    def select_genes(self, genes: slice) -> ObservationWeights:
        """Return the weights of a range of `genes`, indexed from 0, without the sets that they do not use."""
        n_subintervals = len(self.exposure)
        used_sets, gene_set = np.unique(self.first_row[genes] // n_subintervals, return_inverse=True)
        weights = self._weight_sets[used_sets].reshape(-1, SIMD_WIDTH)
        return ObservationWeights(self.exposure, weights, gene_set * n_subintervals)

    def sum_over_cells(self, node_values: Floats) -> Floats:
        """Return each gene's sum of a function over its non-NaN cells, from its `node_values` at `exposure`."""
        set_sums = (self._weight_sets * node_values.ravel()).sum(axis=1)
        return set_sums[self.first_row // len(self.exposure)]

    @property
    def n_cells(self) -> Floats:
        """The number of non-NaN cells of each gene."""
        return np.round(self.sum_over_cells(np.ones_like(self.exposure)))

    @property
    def _weight_sets(self) -> Floats:
        """A view of `weights` with one row for each set, of shape (sets, subintervals × SIMD_WIDTH)."""
        return self.weights.reshape(-1, self.exposure.size)


def accumulate_missing_weights(
    tile: Tile, grid: InterpolationGrid, get_basis: BasisCache, n_genes: int, missing_weights: KeyedAccumulator
) -> None:
    """Add the cell's basis of each NaN in `tile` to `missing_weights`, under the key subinterval × `n_genes` + gene."""
    if tile.missing is not None:
        cells, genes = compute_coordinates(tile.missing)
        keys = grid.cell_subinterval[tile.cells][cells] * n_genes + tile.genes.start + genes
        missing_weights.add_basis_rows(keys, cells, get_basis(tile))


def iter_observation_weights(
    missing_weights: KeyedAccumulator, grid: InterpolationGrid, n_genes: int
) -> Iterator[ObservationWeights]:
    """Yield the weights of each group of `grid`: those of all its cells, minus each gene's `missing_weights`.

    `missing_weights` is the result of :func:`accumulate_missing_weights` over the whole matrix.
    """
    keys, missing_sums = missing_weights.to_sorted_arrays()
    for group in range(grid.group[-1] + 1):
        subintervals = grid.get_subinterval_slice(group, group + 1)
        rows = slice(*keys.searchsorted([subintervals.start * n_genes, subintervals.stop * n_genes]))
        key_subinterval, key_gene = np.divmod(keys[rows], n_genes)
        incomplete_genes, incomplete_index = np.unique(key_gene, return_inverse=True)
        weights = np.tile(grid.weights[subintervals], (1 + len(incomplete_genes), 1, 1))
        weights[1 + incomplete_index, key_subinterval - subintervals.start] -= missing_sums[rows].reshape(
            -1, SIMD_WIDTH
        )
        # A subinterval's weights sum to its number of non-NaN cells. If that is 0, they are only rounding error.
        weights[weights.sum(axis=2) < 0.5] = 0
        first_row = np.zeros(n_genes, dtype=np.int64)
        first_row[incomplete_genes] = (1 + np.arange(len(incomplete_genes))) * weights.shape[1]
        yield ObservationWeights(np.exp(grid.nodes[subintervals]), weights.reshape(-1, SIMD_WIDTH), first_row)
