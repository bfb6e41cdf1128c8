"""Size factors by pooling and deconvolution (Lun, Bach and Marioni 2016).

Within a cluster, each cell's counts are divided by its library size, and the cells are arranged in a ring. Every window
of the ring is a pool with few zeros, whose median ratio to the cluster's average estimates the sum of its cells'
corrections: their size factors / their library sizes. Least squares then gives each cell's correction, and median
ratios put the clusters on one scale.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.size_factors.provenance import MIN_SIZE_FACTOR_GENES
from umifit._core.utils.arrays import Bools, Floats, Ints, group_indices_by_label
from umifit._core.utils.threads import map_in_threads

POOL_SIZES = np.arange(21, 102, 5)
MIN_CLUSTER_SIZE = 100  # the smallest that the paper's settings are meant for
MAX_CLUSTER_SIZE = 3000  # a cluster is held in memory, so a larger one is split round-robin into equal parts
_MIN_RING_SIZE = 42  # with fewer cells, the pools overlap too much to identify the corrections
_RIDGE_PENALTY = 1e-6  # the weight of the equations "a cell's correction is 1", which make the solution unique
_MIN_CORRECTION = 0.1  # a smaller estimate is treated as noise around 0
_THRESHOLD_RTOL = 1e-12  # means of small clusters can equal `min_mean`, and rounding error must not exclude those genes
_POOL_SUMS_PER_CHUNK = 2**16  # genes × pools whose medians are computed together, so that they fit in the CPU cache
_CELLS_PER_CHUNK = 256


@dataclass(frozen=True)
class _ClusterDeconvolution:
    """The result of deconvolution within one cluster."""

    corrections: Floats  # (cells,): size factor / library size, on the cluster's scale
    n_unpooled: int  # the number of cells without a valid estimate, which get the median correction
    mean_counts: Floats  # (genes,): the expected counts of a cell with the mean library size
    mean_library_size: float


def estimate_pooled_size_factors(
    counts: Counts, library_sizes: Floats, cluster_codes: Ints, cell_order: Ints, min_mean: float
) -> tuple[Floats, int]:
    """Return positive size factors (cells,) on an arbitrary scale, and the number of cells that could not be pooled.

    Those cells get factors proportional to their `library_sizes`, which must be positive. `cell_order` is a permutation
    that breaks ties independently of the stored order. Only genes with a mean count of at least `min_mean` are used.
    """
    part_codes = _split_round_robin(cluster_codes, cell_order)
    cell_rank = np.argsort(cell_order)
    part_cells = group_indices_by_label(part_codes)
    part_counts = counts.split_cells_locally(part_codes)

    def deconvolve_part(index: int) -> _ClusterDeconvolution:
        """Load and deconvolve one cluster, or one part of a large cluster."""
        cells = part_cells[index]
        matrix = replace(part_counts[index], n_jobs=1).to_sparse().tocsr()
        return _deconvolve_cluster(matrix, library_sizes[cells], cell_rank[cells], min_mean)

    results = list(
        map_in_threads(deconvolve_part, range(len(part_counts)), n_jobs=counts.n_jobs, label="Pooling cells")
    )

    n_expressed_genes = np.array([np.count_nonzero(result.mean_counts) for result in results])
    min_rank = [cell_rank[cells].min() for cells in part_cells]
    reference = results[np.lexsort((min_rank, -n_expressed_genes))[0]]
    size_factors = np.empty(len(library_sizes))
    for cells, result in zip(part_cells, results, strict=True):
        scale = _estimate_cluster_scale(result, reference, min_mean)
        size_factors[cells] = result.corrections * library_sizes[cells] / result.mean_library_size * scale
    return size_factors, sum(result.n_unpooled for result in results)


def _split_round_robin(cluster_codes: Ints, cell_order: Ints) -> Ints:
    """Return new cluster codes (cells,), with each cluster above MAX_CLUSTER_SIZE split round-robin in `cell_order`."""
    sizes = np.bincount(cluster_codes)
    n_parts = -(-sizes // MAX_CLUSTER_SIZE)
    sorted_cells = cell_order[np.argsort(cluster_codes[cell_order], kind="stable")]
    rank_in_cluster = np.argsort(sorted_cells) - (sizes.cumsum() - sizes)[cluster_codes]
    first_part = n_parts.cumsum() - n_parts
    return first_part[cluster_codes] + rank_in_cluster % n_parts[cluster_codes]


def _deconvolve_cluster(
    matrix: sparse.csr_array, library_sizes: Floats, cell_rank: Ints, min_mean: float
) -> _ClusterDeconvolution:
    """Estimate the corrections of one cluster from its counts `matrix` (cells, genes), which is overwritten.

    `cell_rank` breaks ties in `library_sizes`. Only genes with a mean count of at least `min_mean` are used.
    """
    matrix.data /= library_sizes.repeat(np.diff(matrix.indptr))
    mean_proportions = matrix.sum(axis=0) / len(library_sizes)
    mean_counts = mean_proportions * library_sizes.mean()
    genes = np.flatnonzero(_is_at_least_threshold(mean_counts, min_mean))
    ratios = matrix[:, genes]
    ratios.data /= mean_proportions[genes][ratios.indices]
    corrections = _estimate_cell_corrections(ratios, np.lexsort((cell_rank, library_sizes)))
    is_pooled = corrections >= _MIN_CORRECTION
    corrections[~is_pooled] = np.median(corrections[is_pooled]) if is_pooled.any() else 1
    return _ClusterDeconvolution(corrections, int((~is_pooled).sum()), mean_counts, float(library_sizes.mean()))


def _estimate_cell_corrections(ratios: sparse.csr_array, sorted_cells: Ints) -> Floats:
    """Return each cell's correction, or 0 if it cannot be pooled.

    `ratios` (cells, genes) holds each cell's proportions over the cluster's mean proportions, and `sorted_cells` lists
    the cells by ascending library size. A pool whose median is 0 is uninformative and would bias the other cells, so
    its cells are removed from the ring. That is done only once, since each new ring can have such pools again.
    """
    corrections = np.zeros(len(sorted_cells))
    for is_last_attempt in (False, True):
        if len(sorted_cells) < _MIN_RING_SIZE or ratios.shape[1] < MIN_SIZE_FACTOR_GENES:
            break
        # Library sizes increase along one half of the ring and decrease along the other, so neighbors are similar.
        ring = np.r_[sorted_cells[::2], sorted_cells[1::2][::-1]]
        pool_sizes = POOL_SIZES[len(sorted_cells) >= POOL_SIZES]
        medians = compute_pool_medians(ratios, ring, pool_sizes)
        zero_pool_starts = np.flatnonzero(medians[0] == 0)
        excluded_cells = ring.take(zero_pool_starts[:, None] + np.arange(pool_sizes[0]), mode="wrap")
        if is_last_attempt or excluded_cells.size == 0:
            corrections[ring] = deconvolve_pool_sums(medians, pool_sizes)
            corrections[excluded_cells] = 0
            break
        sorted_cells = sorted_cells[~np.isin(sorted_cells, excluded_cells)]
    return corrections


def _is_at_least_threshold(means: Floats, threshold: float) -> Bools:
    """Return `means >= threshold`, with a tolerance for rounding error."""
    return means >= threshold * (1 - _THRESHOLD_RTOL)


def compute_pool_medians(matrix: sparse.csr_array, ring: Ints, pool_sizes: Ints) -> Floats:
    """Return the median over genes of each pool's sum of `matrix` (cells, genes), as (pool sizes, ring positions).

    `ring` lists rows of `matrix` in circular order, and the pool [i, j] has `pool_sizes[i]` of them, from position j.
    """
    n_cells = len(ring)
    n_genes = matrix.shape[1]
    middle = n_genes // 2
    pools_per_chunk = max(_POOL_SUMS_PER_CHUNK // n_genes, 1)
    medians = np.empty((len(pool_sizes), n_cells))
    buffer = np.empty((min(_CELLS_PER_CHUNK, n_cells) + pool_sizes.max(), n_genes))
    for offset in range(0, n_cells, _CELLS_PER_CHUNK):
        n_pools = min(_CELLS_PER_CHUNK, n_cells - offset)
        # One extra cell comes first, so that every pool is a difference of two cumulative sums.
        cells = ring.take(np.arange(offset - 1, offset - 1 + n_pools + pool_sizes.max()), mode="wrap")
        cumulative = matrix[cells].toarray(out=buffer[: len(cells)])
        for row in range(1, len(cumulative)):  # several times faster than `cumsum(axis=0)`
            cumulative[row] += cumulative[row - 1]
        for start in range(0, n_pools, pools_per_chunk):
            stop = min(start + pools_per_chunk, n_pools)
            for size_index, size in enumerate(pool_sizes):
                pool_sums = cumulative[start + size : stop + size] - cumulative[start:stop]
                pool_sums.partition(middle, axis=1)
                lower_median = pool_sums[:, middle] if n_genes % 2 else pool_sums[:, :middle].max(axis=1)
                medians[size_index, offset + start : offset + stop] = (lower_median + pool_sums[:, middle]) / 2
    return medians


def deconvolve_pool_sums(pool_sums: Floats, pool_sizes: Ints) -> Floats:
    """Return the value at each ring position from `pool_sums` (pool sizes, ring positions), by least squares.

    The equations of each pool size form a circulant matrix, so the Fourier transform solves the sparse system exactly.
    A small ridge penalty shrinks the values toward 1.
    """
    n_cells = pool_sums.shape[1]
    window_spectra = np.fft.rfft(np.arange(n_cells) < pool_sizes[:, None])
    numerator = (window_spectra * np.fft.rfft(pool_sums - pool_sizes[:, None])).sum(axis=0)
    denominator = (np.abs(window_spectra) ** 2).sum(axis=0) + _RIDGE_PENALTY
    return 1 + np.fft.irfft(numerator / denominator, n_cells)


def _estimate_cluster_scale(cluster: _ClusterDeconvolution, reference: _ClusterDeconvolution, min_mean: float) -> float:
    """Return the median ratio of the mean counts of `cluster` to those of `reference`.

    It uses the genes whose average over the two reaches `min_mean`. If those are too few, or the median is 0 or
    infinite, the result is the ratio of the mean library sizes.
    """
    # A small cluster's ratios are too discrete for a median, unless its genes have as many counts as a larger one's.
    threshold = min_mean * max(1, MIN_CLUSTER_SIZE / min(len(cluster.corrections), len(reference.corrections)))
    proportion_sum = (
        cluster.mean_counts / cluster.mean_library_size + reference.mean_counts / reference.mean_library_size
    )
    average_counts = proportion_sum * (cluster.mean_library_size + reference.mean_library_size) / 4
    genes = _is_at_least_threshold(average_counts, threshold)
    with np.errstate(divide="ignore"):
        ratios = cluster.mean_counts[genes] / reference.mean_counts[genes]
    median = float(np.median(ratios)) if len(ratios) >= MIN_SIZE_FACTOR_GENES else 0.0
    return median if 0 < median < np.inf else cluster.mean_library_size / reference.mean_library_size
