"""Initial partitions for EM, from k-means and from two-way splits of a PCA embedding."""

import numpy as np

from umifit._core.numerics.two_means import compute_principal_axis, enumerate_ordered_splits
from umifit._core.utils.arrays import Floats, Ints

from .block_data import Block

_N_PRINCIPAL_COMPONENTS = 30
_N_OVERSAMPLES = 10
_N_POWER_ITERATIONS = 3
_NOISE_FRACTION = 0.9  # of the last component's variance, which is subtracted from every component's
_N_SEED_CANDIDATES = 4  # drawn for each center in greedy k-means++
_MIN_SEED_WEIGHT = 1e-12  # lets k-means++ draw a duplicate of a center if no other point remains
_MAX_LLOYD_ITERATIONS = 15
_MIN_NORM = 1e-12  # keeps a point at the origin there
_N_OUTGROUP_SEEDS = 50
_N_OUTGROUP_ITERATIONS = 3
_MAX_OUTGROUP_FRACTION = 0.25  # of the points


def compute_pca_embedding(block: Block, rng: np.random.Generator) -> Floats:
    """Return the leading principal components (cells, components) of the standardized block, with total variance 1.

    They are found by randomized subspace iteration, and each is shrunk by its fraction of noise variance.
    """
    values = block.standardize_values()
    values -= values.mean(axis=0)
    basis_shape = values.shape[1], _N_PRINCIPAL_COMPONENTS + _N_OVERSAMPLES
    basis: Floats = rng.standard_normal(basis_shape, dtype=np.float32)
    for _ in range(_N_POWER_ITERATIONS):
        basis = np.linalg.qr(values.T @ (values @ basis)).Q
    left_vectors, singular_values, _ = np.linalg.svd((values @ basis).astype(np.float64), full_matrices=False)
    singular_values = singular_values[:_N_PRINCIPAL_COMPONENTS]
    signal = np.sqrt(singular_values**2 - _NOISE_FRACTION * singular_values[-1] ** 2)
    return left_vectors[:, :_N_PRINCIPAL_COMPONENTS] * signal * np.sqrt(len(values) / ((signal**2).sum() or 1))


def run_kmeans(points: Floats, n_clusters: int, rng: np.random.Generator) -> Ints:
    """Return cluster labels of `points` (points, dimensions) from Lloyd's algorithm. No cluster is empty."""
    seeds = _select_kmeans_seeds(points, n_clusters, rng)
    labels = _find_nearest_centroids(points, points[seeds])
    labels[seeds] = np.arange(n_clusters)
    for _ in range(_MAX_LLOYD_ITERATIONS):
        one_hot = np.eye(n_clusters)[labels]
        centroids = one_hot.T @ points / one_hot.sum(axis=0)[:, None]
        updated = _find_nearest_centroids(points, centroids)
        if (updated == labels).all() or len(np.unique(updated)) < n_clusters:
            break
        labels = updated
    return labels


def propose_bipartitions(points: Floats) -> list[Ints]:
    """Return up to three splits of `points` (points, dimensions) into two non-empty parts, as labels 0 and 1.

    They split along the principal axis of the points, along that of their directions, and around a small outgroup.
    """
    centered = points - points.mean(axis=0)
    candidates = (
        _split_on_principal_axis(centered),
        _split_on_principal_axis(normalize_to_unit_length(centered)),
        _find_outgroup(centered),
    )
    return [labels for labels in candidates if 0 < labels.mean() < 1]


def normalize_to_unit_length(points: Floats) -> Floats:
    """Return each row of `points` scaled to length 1, which removes most of the effect of library size."""
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), _MIN_NORM)


def _select_kmeans_seeds(points: Floats, n_clusters: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of `n_clusters` distinct points as initial centers, by greedy k-means++."""
    squared_norms = (points**2).sum(axis=1)
    seeds = [int(rng.integers(len(points)))]
    min_squared_distance = ((points - points[seeds[0]]) ** 2).sum(axis=1)
    for _ in range(n_clusters - 1):
        weights = np.maximum(min_squared_distance, _MIN_SEED_WEIGHT)
        weights[seeds] = 0
        candidates = rng.choice(len(points), _N_SEED_CANDIDATES, p=weights / weights.sum())
        squared_distances = squared_norms + squared_norms[candidates, None] - 2 * points[candidates] @ points.T
        squared_distances = np.minimum(squared_distances, min_squared_distance)
        best = squared_distances.sum(axis=1).argmin()
        seeds.append(int(candidates[best]))
        min_squared_distance = squared_distances[best]
    return seeds


def _split_on_principal_axis(points: Floats) -> Ints:
    """Return labels 0 and 1 from the exact two-means split of the projections of `points` on their principal axis."""
    centered = points - points.mean(axis=0)
    projections = centered @ compute_principal_axis(centered)
    splits = enumerate_ordered_splits(projections[:, None], projections, min_size=1)
    prefix_size = splits.prefix_sizes[(splits.squared_norms / splits.size_products).argmax()]
    return (np.argsort(splits.order) >= prefix_size).astype(np.int64)


def _find_outgroup(centered: Floats) -> Ints:
    """Return label 1 for a small outlying group of the `centered` points, and 0 for the others.

    Groups are grown from the points farthest from the origin, and the one with the largest sum of squares is selected.
    """
    centroids = centered[np.argsort(-(centered**2).sum(axis=1), kind="stable")[:_N_OUTGROUP_SEEDS]]
    for _ in range(_N_OUTGROUP_ITERATIONS):
        is_member = 2 * centered @ centroids.T > (centroids**2).sum(axis=1)  # nearer to the centroid than to the origin
        sizes = np.maximum(is_member.sum(axis=0), 1)
        centroids = is_member.T @ centered / sizes[:, None]
    is_small = sizes < _MAX_OUTGROUP_FRACTION * len(centered)
    sum_of_squares = (centroids**2).sum(axis=1) * (sizes - 1) * is_small
    return is_member[:, sum_of_squares.argmax()].astype(np.int64)


def _find_nearest_centroids(points: Floats, centroids: Floats) -> Ints:
    """Return the index of the nearest row of `centroids` for each row of `points`."""
    return ((centroids**2).sum(axis=1) - 2 * points @ centroids.T).argmin(axis=1)
