"""Preclustering for deconvolution: deterministic bisecting k-means with a minimum cluster size, in linear time."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.numerics.two_means import compute_principal_axis, enumerate_ordered_splits
from umifit._core.residuals import variable_genes
from umifit._core.residuals.pca import compute_principal_components
from umifit._core.residuals.pearson import PearsonResiduals
from umifit._core.residuals.variable_genes import DEFAULT_DISPERSION
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Floats, Ints

_N_VARIABLE_GENES = 500
_N_PRINCIPAL_COMPONENTS = 20
_MAX_PRECLUSTERS = 40
_MAX_TWO_MEANS_ITERATIONS = 10
_TWO_MEANS_RTOL = 1e-3  # the iteration stops when it improves the split by less than this fraction
_N_REASSIGNMENT_ITERATIONS = 3
_SPLIT_SAMPLE_SIZE = 2000  # the maximum number of cells that determine the direction of a split


@dataclass(frozen=True, order=True)
class _Bisection:
    """A cluster with its best split. The one that lowers the sum of squares most sorts first."""

    sum_of_squares_change: float  # negative, or 0 if the cluster cannot be split
    cells: Ints = field(compare=False)  # sorted along the direction of the split
    split_index: int = field(compare=False)  # the index in `cells` at which the second part starts


class _DirectionalSplit(NamedTuple):
    """The best split of centered points that are sorted along one direction."""

    sum_of_squares_decrease: float
    order: Ints  # (points,): their indices in sorted order
    prefix_size: int  # the number of points in the first part
    prefix_sum: Floats  # (dimensions,): the sum of those, which is parallel to the line between the two centroids


def precluster_cells(counts: Counts, library_sizes: Floats, cell_order: Ints, gene_rank: Ints, min_size: int) -> Ints:
    """Return cluster codes (cells,), largest cluster first, from the principal components of the Pearson residuals.

    The permutation `cell_order` and `gene_rank` break ties. Clusters are split into parts of at least `min_size` cells.
    """
    single_cluster = np.zeros(len(library_sizes), dtype=np.int64)
    if len(library_sizes) < 2 * min_size:
        return single_cluster
    cells = Cells.from_exposures(library_sizes / library_sizes.mean())
    gene_scores = variable_genes.compute_pearson_scores(counts, cells, DEFAULT_DISPERSION, None)
    gene_mask = np.isfinite(variable_genes.select_top_genes(gene_scores, _N_VARIABLE_GENES, gene_rank).rank)
    if not gene_mask.any():
        return single_cluster
    rate = variable_genes.estimate_offset_rates(gene_scores.totals[:, gene_mask], cells)
    residuals = PearsonResiduals(cells, rate, np.full(rate.shape, DEFAULT_DISPERSION), np.sqrt([len(cells)]))
    n_components = min(_N_PRINCIPAL_COMPONENTS, int(gene_mask.sum()), len(cells) - 1)
    pca = compute_principal_components(counts.select(genes=gene_mask), residuals, n_components)
    points = pca.scores[cell_order].astype(np.float64)
    # A cell type's residuals grow with library size, but keep their direction.
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), np.finfo(np.float64).tiny)
    return run_bisecting_kmeans(points, min_size)[np.argsort(cell_order)]


def run_bisecting_kmeans(points: Floats, min_size: int) -> Ints:
    """Return cluster codes for `points` (points, dimensions), largest cluster first.

    The split that lowers the sum of squares most is applied, until there are enough clusters or none has two parts of
    `min_size` points. Points then move to the nearest centroid, which can leave a cluster with half of `min_size`.
    """
    heap = [_find_best_bisection(points, np.arange(len(points)), min_size)]
    while len(heap) < _MAX_PRECLUSTERS and heap[0].sum_of_squares_change < 0:
        best = heapq.heappop(heap)
        for cells in np.split(best.cells, [best.split_index]):
            heapq.heappush(heap, _find_best_bisection(points, np.sort(cells), min_size))
    cluster_codes: Ints = np.empty(len(points), dtype=np.int64)
    for code, bisection in enumerate(heap):
        cluster_codes[bisection.cells] = code
    for _ in range(_N_REASSIGNMENT_ITERATIONS):
        cluster_codes = _reassign_to_nearest_centroid(points, cluster_codes, min_size // 2)
    _, first_index, sizes = np.unique(cluster_codes, return_index=True, return_counts=True)
    size_rank = np.argsort(np.lexsort((first_index, -sizes)))
    return size_rank[cluster_codes]


def _reassign_to_nearest_centroid(points: Floats, cluster_codes: Ints, min_size: int) -> Ints:
    """Return the codes after one Lloyd iteration, which rejoins a cell type that a split divided.

    Clusters left with fewer than `min_size` points are removed, and their points go to the nearest remaining centroid.
    """
    from scipy.cluster.vq import vq

    sums = np.column_stack([np.bincount(cluster_codes, coordinates) for coordinates in points.T])
    centroids = sums / np.bincount(cluster_codes)[:, None]
    cluster_codes = vq(points, centroids)[0].astype(np.int64)
    while len(centroids) > 1:
        sizes = np.bincount(cluster_codes, minlength=len(centroids))
        smallest_cluster = sizes.argmin()
        if sizes[smallest_cluster] >= min_size:
            break
        centroids = np.delete(centroids, smallest_cluster, axis=0)
        is_unassigned = cluster_codes == smallest_cluster
        cluster_codes -= cluster_codes > smallest_cluster
        if is_unassigned.any():
            cluster_codes[is_unassigned] = vq(points[is_unassigned], centroids)[0]
    return cluster_codes


def _find_best_bisection(points: Floats, cells: Ints, min_size: int) -> _Bisection:
    """Split the rows `cells` of `points` into two parts of at least `min_size` by two-means, if they are enough.

    The direction starts at the principal axis of a sample, and is updated to the line between the two centroids.
    """
    if len(cells) < 2 * min_size:
        return _Bisection(0.0, cells, 0)
    centered = points[cells] - points[cells].mean(axis=0)
    stride = -(-len(cells) // _SPLIT_SAMPLE_SIZE)
    sample = centered[::stride] - centered[::stride].mean(axis=0)
    direction = compute_principal_axis(sample)
    previous_decrease = 0.0
    for _ in range(_MAX_TWO_MEANS_ITERATIONS):
        split = _split_along_direction(sample, direction, max(min_size // stride, 1))
        direction = split.prefix_sum
        if split.sum_of_squares_decrease <= previous_decrease * (1 + _TWO_MEANS_RTOL):
            break
        previous_decrease = split.sum_of_squares_decrease
    split = _split_along_direction(centered, direction, min_size)
    return _Bisection(-split.sum_of_squares_decrease, cells[split.order], split.prefix_size)


def _split_along_direction(centered: Floats, direction: Floats, min_size: int) -> _DirectionalSplit:
    """Return the split perpendicular to `direction` that lowers the sum of squares of `centered` most.

    The sum of squares is over all dimensions, and each part has at least `min_size` points.
    """
    splits = enumerate_ordered_splits(centered, centered @ direction, min_size)
    decreases = splits.squared_norms * len(centered) / splits.size_products
    best = int(decreases.argmax())
    return _DirectionalSplit(
        float(decreases[best]), splits.order, int(splits.prefix_sizes[best]), splits.prefix_sums[best]
    )
