"""The steps of a two-means split: an initial direction, and every split of the points that are sorted along it."""

from dataclasses import dataclass

import numpy as np

from umifit._core.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class OrderedSplits:
    """The candidate splits of n sorted points into a prefix and the remainder.

    A split lowers the within-cluster sum of squares by n × `squared_norms` / `size_products`.
    """

    order: Ints  # (points,): their indices in sorted order
    prefix_sizes: Ints  # (splits,): the number of points in the prefix
    prefix_sums: Floats  # (splits, dimensions): the sum of the prefix's centered points
    squared_norms: Floats  # (splits,): of `prefix_sums`
    size_products: Ints  # (splits,): the size of the prefix × the size of the remainder


def compute_principal_axis(centered: Floats) -> Floats:
    """Return the unit vector of maximum variance of `centered` (points, dimensions), whose columns have mean 0."""
    return np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]


def enumerate_ordered_splits(centered: Floats, sort_key: Floats, min_size: int) -> OrderedSplits:
    """Sort the points by `sort_key`, and return every split that leaves both parts at least `min_size` points.

    `centered` (points, dimensions) has columns of mean 0, and holds the coordinates in which a split is measured.
    """
    n_points = len(centered)
    order = np.argsort(sort_key, kind="stable")
    prefix_sizes = np.arange(min_size, n_points - min_size + 1)
    prefix_sums = centered[order].cumsum(axis=0)[prefix_sizes - 1]
    squared_norms = np.einsum("ij,ij->i", prefix_sums, prefix_sums)
    return OrderedSplits(order, prefix_sizes, prefix_sums, squared_norms, prefix_sizes * (n_points - prefix_sizes))
