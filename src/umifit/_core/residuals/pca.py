"""Exact principal components of Pearson residuals, without a dense residual matrix unless it is the smaller form."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile, rechunk_tiles
from umifit._core.numerics.sparse_products import GRAM_CHUNK_ROWS, GramAccumulator, PackedDenseMatrix
from umifit._core.summaries.batches import MAX_TABLE_ROWS
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.memory import require_memory
from umifit._core.utils.threads import resolve_n_threads

from .pearson import PearsonResiduals
from .residuals import ResidualSpec
from .variable_genes import iter_group_ranges

logger = logging.getLogger("umifit")

type FactorFunction = Callable[[Tile], sparse.csr_array]

_MAX_SUBINTERVALS_PER_PARTITION = 64  # each adds its nodes to the columns of the Gram matrix
_GRAMS_PER_TABLE = 4  # an entry costs far more here than in other passes, so a task can have fewer chunks


@dataclass(frozen=True)
class PrincipalComponents:
    """Principal components in descending order of variance, each signed so that its largest loading is positive."""

    scores: Floats  # cells × components, in float32
    loadings: Floats  # genes × components
    explained_variance: Floats  # by component
    total_variance: float  # the sum of all genes' variances
    zero_residual_scores: Floats  # by component: the scores of a cell whose residuals are all 0


@dataclass(frozen=True)
class _CellPartition:
    """A subset of the cells, whose residuals are S + B Z for a sparse factor [S B] and a small dense matrix Z."""

    cell_indices: Ints  # among all cells
    counts: Counts  # of these cells
    build_factor: FactorFunction  # returns [S B] for a tile: cells × (genes + nodes)
    zero_residuals: Floats  # Z, nodes × genes: the residual of a zero at each exposure node


class _Decomposition(NamedTuple):
    """The leading eigenpairs of the scatter matrix of the centered residuals."""

    gene_means: Floats  # the mean residual of each gene
    total_sum_of_squares: float  # of the centered residuals
    eigenvalues: Floats  # by component, in descending order
    loadings: Floats  # genes × components


def resolve_n_components(n_comps: int, counts: Counts) -> int:
    """Return `n_comps`, or with a logged warning the lower maximum that the shape of `counts` allows.

    Raise MemoryError if the decomposition would not fit in memory.
    """
    n_cells, n_genes = counts.shape
    description = f"An exact PCA of {n_cells:,} cells × {n_genes:,} genes"
    n_bytes = _estimate_pca_memory_bytes(counts.shape, counts.n_jobs)
    require_memory(n_bytes, description, "Select fewer genes with umifit.pp.highly_variable_genes.")
    max_components = min(n_cells - 1, n_genes)
    if n_comps > max_components:
        message = "%s has only %d component(s), so n_comps=%d is reduced to that number."
        logger.warning(message, description, max_components, n_comps)
    return min(n_comps, max_components)


def _estimate_pca_memory_bytes(shape: tuple[int, int], n_jobs: int | None) -> int:
    """Estimate the peak memory, in bytes, of decomposing a matrix of `shape` (cells, genes) in `n_jobs` threads."""
    n_cells, n_genes = shape
    if n_cells < n_genes:
        return 8 * n_cells * (n_genes + 2 * n_cells)
    return 8 * n_genes**2 * (3 + resolve_n_threads(n_jobs))


def compute_principal_components(
    counts: Counts, residuals: PearsonResiduals | ResidualSpec, n_comps: int
) -> PrincipalComponents:
    """Compute the first `n_comps` principal components of the centered `residuals` of `counts`.

    One pass accumulates the covariance, and a second one computes the scores.
    """
    n_cells, n_genes = counts.shape
    abundance = residuals.rate.sum(axis=0) if isinstance(residuals, PearsonResiduals) else np.zeros(n_genes)
    # GramAccumulator is fastest with the densest columns first.
    column_index = np.argsort(np.argsort(-abundance, kind="stable"))
    with threadpool_limits(counts.n_jobs and resolve_n_threads(counts.n_jobs), "blas"):
        partitions = list(_iter_cell_partitions(counts.to_cell_major().materialize(), residuals, column_index))
        decompose = _decompose_cell_gram if n_cells < n_genes else _decompose_gene_scatter
        decomposition = decompose(partitions, counts.shape, n_comps)
        loadings = decomposition.loadings
        loadings = loadings * np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(n_comps)])
        zero_residual_scores = -decomposition.gene_means @ loadings
        scores = np.empty((n_cells, n_comps), dtype=np.float32)
        for partition in partitions:
            projection = PackedDenseMatrix(np.vstack([loadings, partition.zero_residuals @ loadings]))
            project = partial(_project_onto_components, projection=projection, offset=zero_residual_scores)
            _write_partition_rows(partition, project, scores)
    return PrincipalComponents(
        scores=scores,
        loadings=loadings[column_index],
        explained_variance=np.maximum(decomposition.eigenvalues, 0) / (n_cells - 1),
        total_variance=decomposition.total_sum_of_squares / (n_cells - 1),
        zero_residual_scores=zero_residual_scores,
    )


def _iter_cell_partitions(
    counts: Counts, residuals: PearsonResiduals | ResidualSpec, column_index: Ints
) -> Iterator[_CellPartition]:
    """Partition the cells by ranges of groups, so that each partition has few exposure nodes.

    Gene g becomes column `column_index[g]`. A ResidualSpec gives one partition with no nodes, whose factor holds all
    residuals in the genes' original order.
    """
    n_cells, n_genes = counts.shape
    if isinstance(residuals, ResidualSpec):
        build_factor = partial(_evaluate_tile_residuals, residuals)
        yield _CellPartition(np.arange(n_cells), counts, build_factor, np.empty((0, n_genes)))
        return
    group_ranges = iter_group_ranges(counts, residuals.cells, MAX_TABLE_ROWS / _MAX_SUBINTERVALS_PER_PARTITION)
    for groups, cell_indices, range_counts, range_cells in group_ranges:
        range_residuals = PearsonResiduals(
            range_cells, residuals.rate[groups], residuals.dispersion[groups], residuals.clip[groups]
        )
        yield _CellPartition(
            cell_indices,
            range_counts,
            partial(range_residuals.build_sparse_factor, column_index=column_index),
            range_residuals.compute_node_zero_residuals()[:, np.argsort(column_index)],
        )


def _evaluate_tile_residuals(spec: ResidualSpec, tile: Tile) -> sparse.csr_array:
    """Return all residuals of `tile` as a CSR matrix that stores every entry, for models without a fast path."""
    tile_counts = Counts.from_matrix(tile.to_sparse(), n_jobs=1)
    values = spec.select_submatrix(tile.cells, tile.genes).to_array(tile_counts)
    n_cells, n_genes = tile.shape
    indices = np.tile(np.arange(n_genes, dtype=np.int32), n_cells)
    indptr = (n_genes * np.arange(n_cells + 1)).astype(np.int32)
    return sparse.csr_array((values.ravel(), indices, indptr), shape=tile.shape)


def _decompose_gene_scatter(
    partitions: Iterable[_CellPartition], shape: tuple[int, int], n_comps: int
) -> _Decomposition:
    """Find `n_comps` components of the residuals of `shape` (cells, genes) from their genes × genes scatter matrix.

    That matrix is accumulated from the Gram matrices of the partitions' sparse factors.
    """
    n_cells, n_genes = shape
    scatter = np.zeros((n_genes, n_genes), order="F")
    gene_means = np.zeros(n_genes)
    for partition in partitions:
        zero_residuals = np.asarray(partition.zero_residuals, dtype=np.float64)
        n_columns = n_genes + len(zero_residuals)
        accumulate = partial(_accumulate_gram, build_factor=partition.build_factor, n_columns=n_columns)
        accumulator = partition.counts.reduce(accumulate, table_size=n_columns**2 // _GRAMS_PER_TABLE)
        gram = accumulator.to_array()
        column_sums = accumulator.column_sums
        gene_means += (column_sums[:n_genes] + column_sums[n_genes:] @ zero_residuals) / n_cells
        # For R = S + B Z, RᵀR = SᵀS + ZᵀW + WᵀZ, with the cross term W = BᵀS + BᵀB Z / 2.
        cross_term = gram[n_genes:, :n_genes] + gram[n_genes:, n_genes:] @ zero_residuals / 2
        scatter += gram[:n_genes, :n_genes].T
        del accumulator, gram  # each is as large as `scatter`
        scatter = linalg.blas.dsyr2k(
            1.0, zero_residuals.T, cross_term.T, beta=1.0, c=scatter, lower=True, overwrite_c=True
        )
    scatter = linalg.blas.dsyr(-n_cells, gene_means, a=scatter, lower=True, overwrite_a=True)
    total_sum_of_squares = float(np.trace(scatter))
    eigenvalues, loadings = _compute_leading_eigenpairs(scatter, n_comps)
    return _Decomposition(gene_means, total_sum_of_squares, eigenvalues, loadings)


def _decompose_cell_gram(partitions: Iterable[_CellPartition], shape: tuple[int, int], n_comps: int) -> _Decomposition:
    """Find `n_comps` components of the residuals of `shape` (cells, genes) from their cells × cells Gram matrix.

    The residuals are held densely, which with fewer cells than genes takes less memory than the genes' scatter matrix.
    """
    residuals = np.empty(shape)
    for partition in partitions:
        expand = partial(_expand_factor_to_residuals, zero_residuals=partition.zero_residuals)
        _write_partition_rows(partition, expand, residuals)
    gene_means = residuals.mean(axis=0)
    residuals -= gene_means
    gram = residuals @ residuals.T
    total_sum_of_squares = float(np.trace(gram))
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(gram, n_comps)
    return _Decomposition(gene_means, total_sum_of_squares, eigenvalues, np.linalg.qr(residuals.T @ eigenvectors).Q)


def _accumulate_gram(tiles: Iterable[Tile], *, build_factor: FactorFunction, n_columns: int) -> GramAccumulator:
    """Accumulate FᵀF and the column sums of the factors F = build_factor(tile), which have `n_columns` columns."""
    accumulator = GramAccumulator(n_columns)
    for tile in rechunk_tiles(tiles, GRAM_CHUNK_ROWS):
        accumulator.add_matrix(build_factor(tile))
    return accumulator


def _compute_leading_eigenpairs(matrix: Floats, n_pairs: int) -> tuple[Floats, Floats]:
    """Return the `n_pairs` largest eigenvalues of a symmetric `matrix`, descending, and their eigenvectors as columns.

    Only the lower triangle is read, and `matrix` may be overwritten.
    """
    size = len(matrix)
    eigenvalues, eigenvectors = linalg.eigh(matrix, subset_by_index=(size - n_pairs, size - 1), overwrite_a=True)
    return eigenvalues[::-1], eigenvectors[:, ::-1]


def _project_onto_components(factor: sparse.csr_array, *, projection: PackedDenseMatrix, offset: Floats) -> Floats:
    """Return the float32 scores `factor @ projection + offset` (cells × components) of a sparse factor [S B]."""
    return (projection.multiply_sparse_by_self(factor) + offset).astype(np.float32)


def _expand_factor_to_residuals(factor: sparse.csr_array, *, zero_residuals: Floats) -> Floats:
    """Return the dense residuals S + B Z (cells × genes) for `factor` [S B] and `zero_residuals` Z (nodes × genes)."""
    n_genes = zero_residuals.shape[1]
    return factor[:, :n_genes].toarray() + factor[:, n_genes:] @ zero_residuals


def _write_partition_rows(
    partition: _CellPartition, transform_factor: Callable[[sparse.csr_array], Floats], out: Floats
) -> None:
    """Apply `transform_factor` to the factor of each tile of `partition`, and write the rows to its cells in `out`."""
    build_factor = partition.build_factor  # the closure must not refer to `partition`, as Counts cannot be pickled

    def transform_tiles(tiles: Iterable[Tile]) -> list[tuple[slice, Floats]]:
        """Return the range of cells and the transformed factor of each chunk of `tiles`."""
        return [(tile.cells, transform_factor(build_factor(tile))) for tile in rechunk_tiles(tiles, GRAM_CHUNK_ROWS)]

    for cells, values in chain.from_iterable(partition.counts.map_batches(transform_tiles)):
        out[partition.cell_indices[cells]] = values
