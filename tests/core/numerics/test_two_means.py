"""The shared steps of a two-means split."""

import numpy as np
import pytest

from umifit._core.numerics.two_means import compute_principal_axis, enumerate_ordered_splits


def compute_sum_of_squares(points):
    """Return the sum of the squared distances of `points` from their centroid."""
    return ((points - points.mean(axis=0)) ** 2).sum()


@pytest.mark.parametrize(("n_dimensions", "min_size"), [(1, 1), (3, 4)])
def test_ordered_splits_give_the_decrease_in_the_sum_of_squares(n_dimensions, min_size):
    points = np.random.default_rng(0).normal(size=(12, n_dimensions))
    centered = points - points.mean(axis=0)
    projections = centered @ compute_principal_axis(centered)
    assert (projections**2).sum() == pytest.approx(np.linalg.norm(centered, 2) ** 2)

    splits = enumerate_ordered_splits(centered, projections, min_size)
    assert splits.prefix_sizes.tolist() == list(range(min_size, 13 - min_size))
    assert (np.diff(projections[splits.order]) > 0).all()
    within = [sum(map(compute_sum_of_squares, np.split(points[splits.order], [size]))) for size in splits.prefix_sizes]
    decreases = 12 * splits.squared_norms / splits.size_products
    np.testing.assert_allclose(decreases, compute_sum_of_squares(points) - np.array(within))
