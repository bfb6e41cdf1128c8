"""Local regression with tricube weights (Cleveland 1979; Loader 1999)."""

import numpy as np

from umifit._core.utils.arrays import Floats

_N_BINS = 400  # the points in one bin of x are merged, which makes the cost independent of their number
_N_GRID_POINTS = 50  # the regression is solved at these, and interpolated linearly between them
_SINGULAR_VALUE_CUTOFF = 1e-10  # relative; a window with too few distinct x does not determine the whole polynomial
_MIN_INITIAL_VARIANCE_RATIO = 1e-3  # to the median, so that variances near 0 do not dominate the initial fit to logs
_MAX_LOG_MEAN = 300  # keeps the exponential finite
_STEP_TOLERANCE = 1e-8  # in the coefficients of the log mean
_MAX_STEPS = 100


def fit_local_regression(
    x: Floats,
    y: Floats,
    new_x: Floats,
    *,
    span: float,
    degree: int,
    weights: Floats | None = None,
    use_gamma_likelihood: bool = False,
) -> Floats:
    """Return the smoothed mean of `y` at each of `new_x`, from local polynomials of `degree` in `x`.

    Each polynomial is fitted to the nearest fraction `span` of the points, which may have prior `weights`. With
    `use_gamma_likelihood`, `y` is a variance: the polynomial is for its log mean, and maximizes the gamma likelihood.
    Outside the range of `x`, the result is the value at the nearer end.
    """
    if weights is None:
        weights = np.ones(len(x))
    min_x = x.min()
    extent = np.ptp(x) or 1.0
    _, bins = np.unique(np.round((x - min_x) / extent * _N_BINS), return_inverse=True)
    bin_weight = np.bincount(bins, weights)
    bin_x = np.bincount(bins, weights * x) / bin_weight
    bin_y = np.bincount(bins, weights * y) / bin_weight

    grid = np.linspace(min_x, min_x + extent, _N_GRID_POINTS)
    n_neighbors = min(max(int(span * len(x)), degree + 2), len(x))
    bandwidth = _compute_neighbor_distance(x, grid, n_neighbors) + extent / _N_BINS
    distance = np.clip((bin_x - grid[:, None]) / bandwidth[:, None], -1, 1)
    local_weights = bin_weight * (1 - np.abs(distance) ** 3) ** 3
    design = distance[..., None] ** np.arange(degree + 1)
    weighted_design = (design * local_weights[..., None]).swapaxes(1, 2)
    projection = np.linalg.pinv(weighted_design @ design, _SINGULAR_VALUE_CUTOFF, hermitian=True) @ weighted_design
    if use_gamma_likelihood:
        return np.exp(np.interp(new_x, grid, _fit_gamma_log_mean(bin_y, design, projection)))
    return np.interp(new_x, grid, projection[:, 0] @ bin_y)


def _compute_neighbor_distance(x: Floats, grid: Floats, n_neighbors: int) -> Floats:
    """Return, for each point of `grid`, the distance to the farthest of its `n_neighbors` nearest values of `x`."""
    # The neighbors are a window of the sorted values: one of the two whose midpoints bracket the grid point.
    sorted_x = np.sort(x)
    left = sorted_x[: len(x) - n_neighbors + 1]
    right = sorted_x[n_neighbors - 1 :]
    next_window = (left + right).searchsorted(2 * grid)
    windows = np.clip(np.stack([next_window, next_window - 1]), 0, len(left) - 1)
    return np.maximum(grid - left[windows], right[windows] - grid).min(axis=0)


def _fit_gamma_log_mean(y: Floats, design: Floats, projection: Floats) -> Floats:
    """Return the log mean of `y` (bins,) at each grid point, by Fisher scoring of local gamma regressions.

    `design` (grid points, bins, coefficients) holds each regression's design matrix, whose first column is the
    intercept. `projection` (grid points, coefficients, bins) maps responses to weighted least-squares coefficients.
    """
    min_y = _MIN_INITIAL_VARIANCE_RATIO * np.median(y) + 1e-300  # positive even if the median is 0
    coefficients = projection @ np.log(np.maximum(y, min_y))[:, None]
    for _ in range(_MAX_STEPS):
        ratio = y * np.exp(-np.clip(design @ coefficients, -_MAX_LOG_MEAN, _MAX_LOG_MEAN))[..., 0]
        step = projection @ (ratio - 1)[..., None]
        coefficients += step / np.maximum(np.abs(step).max(axis=1, keepdims=True), 1)
        if np.abs(step).max() < _STEP_TOLERANCE:
            break
    return coefficients[:, 0, 0]
