"""The joint confidence region of one gene's k_on and k_off, on an adaptive grid for plotting."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.models.telegraph import Telegraph
from umifit._core.numerics.interpolation import MAX_SUBINTERVAL_WIDTH, InterpolationGrid
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Floats

from .joint_histogram import iter_joint_histograms
from .loglik_surface import compute_loglik_surface

# Maps an array with (log k_on, log k_off) along its first axis to √Δℓ at those rates.
type _RootFunction = Callable[[Floats], Floats]

_N_GRID_POINTS = 25  # on each axis, before the midpoints are added
_MAX_PLOTTED_LOGLIK_DEFICIT = 30.0  # far outside any confidence region
_MAX_LOGLIK_DEFICIT = 1e4  # keeps the points that cannot be evaluated finite, for interpolation
_MIN_AXIS_COVERAGE = 0.6  # a region that spans this fraction of both axes needs no further zoom
_MAX_ZOOM_STEPS = 2
_ROOT_INTERPOLATION_TOLERANCE = 0.02  # in √Δℓ
_MIN_ON_FRACTION = 1e-12  # keeps k_off finite at the negative binomial limit
_CENTER_RATE_RANGE = (1e-3, 1e3)  # estimates outside it are clipped before the grid is placed around them


@dataclass(frozen=True)
class LikelihoodRootGrid:
    """√Δℓ on a grid of switching rates, where Δℓ is the deficit of the profile log-likelihood from its maximum."""

    k_on: Floats  # the grid's first axis
    k_off: Floats  # its second axis
    likelihood_root: Floats  # √Δℓ: k_on × k_off


def compute_confidence_region(
    counts: Counts, cells: Cells, model: Telegraph, loglik_threshold: float
) -> LikelihoodRootGrid:
    """Return √Δℓ on a log-spaced grid of k_on and k_off that encloses the region where Δℓ < `loglik_threshold`.

    `counts`, `cells` and the fitted `model` are those of one gene in one group. The grid starts wide, zooms in on the
    region, and is then refined.
    """
    compute_roots = _build_likelihood_root_function(counts, cells, model)
    parameters = model.distribution_parameters
    k_off_estimate = parameters.k_on * parameters.off_fraction / np.maximum(parameters.on_fraction, _MIN_ON_FRACTION)
    center = np.clip([parameters.k_on, k_off_estimate], *_CENTER_RATE_RANGE).ravel()
    k_on, k_off = center
    k_on_range = [min(k_on, 1) / 50, max(k_on, 1) * 50]
    k_off_range = [min(k_on, k_off, 1) / 100, max(k_off * 10, 1e3)]
    log_ranges = np.log([k_on_range, k_off_range])
    for zoom_step in range(_MAX_ZOOM_STEPS + 1):
        axes = np.linspace(log_ranges[:, 0], log_ranges[:, 1], _N_GRID_POINTS).T
        roots = compute_roots(_build_mesh(axes))
        indices_inside = np.nonzero(roots**2 < 2 * loglik_threshold)
        for i, log_center in enumerate(np.log(center)):
            log_ranges[i] = _compute_padded_range(axes[i], np.r_[axes[i, indices_inside[i]], log_center])
        if zoom_step > 0 and (np.ptp(log_ranges, axis=1) > _MIN_AXIS_COVERAGE * np.ptp(axes, axis=1)).all():
            break
    return _refine_root_grid(compute_roots, axes, roots, np.sqrt(loglik_threshold))


def _build_mesh(axes: Floats) -> Floats:
    """Return the coordinates (2 × n × n) of all points of the grid whose two axes are the rows of `axes` (2 × n)."""
    return np.array(np.meshgrid(*axes, indexing="ij"))


def _refine_root_grid(compute_roots: _RootFunction, axes: Floats, roots: Floats, max_root: float) -> LikelihoodRootGrid:
    """Return the grid `roots` (n × n), over the log rates `axes` (2 × n), at twice the resolution.

    New points are interpolated linearly. Where cubic interpolation disagrees, and the value may be near or below the
    outermost contour `max_root`, they are evaluated with `compute_roots`.
    """
    from scipy.interpolate import RectBivariateSpline

    fine_axes = np.linspace(axes[:, 0], axes[:, -1], 2 * _N_GRID_POINTS - 1).T
    log_k_on, log_k_off = fine_axes
    fine_roots = RectBivariateSpline(axes[0], axes[1], roots, kx=1, ky=1)(log_k_on, log_k_off)
    cubic_roots = RectBivariateSpline(axes[0], axes[1], roots, kx=3, ky=3)(log_k_on, log_k_off)
    discrepancy = np.abs(fine_roots - cubic_roots)
    may_be_visible = fine_roots - 4 * discrepancy < 1.5 * max_root
    needs_evaluation = (discrepancy > _ROOT_INTERPOLATION_TOLERANCE) & may_be_visible
    if needs_evaluation.any():
        fine_roots[needs_evaluation] = compute_roots(_build_mesh(fine_axes)[:, needs_evaluation])
    return LikelihoodRootGrid(np.exp(log_k_on), np.exp(log_k_off), fine_roots)


def _build_likelihood_root_function(counts: Counts, cells: Cells, model: Telegraph) -> _RootFunction:
    """Read one gene's `counts`, and return the function from log switching rates to √Δℓ, relative to the fit `model`.

    The interpolation in the exposure is accurate enough for a plot.
    """
    counts = counts.materialize()
    max_loglik = model.loglik.item()
    max_count = np.nanmax(counts.to_sparse().data)
    subinterval_width = min(MAX_SUBINTERVAL_WIDTH, 8 / np.sqrt(max_count.item()))
    grid = InterpolationGrid.from_exposures(cells.exposure, cells.group, subinterval_width)
    (histogram,) = iter_joint_histograms(counts, grid, np.array([[max_count]]))
    min_loglik = max_loglik - _MAX_PLOTTED_LOGLIK_DEFICIT
    compute_logliks = partial(compute_loglik_surface, histogram, 0, model.mean.item(), model.copies.item(), min_loglik)

    def compute_roots(log_rates: Floats) -> Floats:
        """Return √Δℓ at the (log k_on, log k_off) along the first axis of `log_rates`, computed in parallel."""
        rates = np.exp(log_rates)
        batches = np.array_split(rates.reshape(2, -1), math.ceil(rates[0].size / _N_GRID_POINTS), axis=1)
        tasks = [partial(compute_logliks, k_on, k_off) for k_on, k_off in batches]
        logliks = np.concatenate(list(counts.map_tasks(tasks, "Computing the likelihood surface")))
        return np.sqrt(np.clip(max_loglik - logliks, 0, _MAX_LOGLIK_DEFICIT)).reshape(rates.shape[1:])

    return compute_roots


def _compute_padded_range(axis: Floats, values: Floats) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, widened by one step of the evenly spaced `axis` and clipped to it."""
    step = axis[1] - axis[0]
    return max(values.min() - step, axis[0]), min(values.max() + step, axis[-1])
