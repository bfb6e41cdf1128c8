"""One gene's telegraph log-likelihood as a function of k_on and k_off, maximized over the mean."""

import numpy as np

from umifit._core.numerics.jit import kernel
from umifit._core.numerics.trust_region import (
    OBJECTIVE_SLOT,
    PREDICTED_INCREASE_SLOT,
    TrustRegionState,
    advance_optimizer,
    start_optimizer,
)
from umifit._core.utils.arrays import Floats

from .joint_histogram import JointHistogram
from .likelihood import (
    LOG_DISPERSION,
    LOG_MEAN,
    LOG_SWITCHING_TIME,
    N_COORDINATES,
    GeneWorkspace,
    evaluate_telegraph_loglik,
    load_gene,
)
from .profile_likelihood import PREDICTED_INCREASE_TOLERANCE, predict_max_loglik

_MAX_LOG_MEAN_DISTANCE = 3  # from the fitted log mean to the bounds of the search
_MAX_INCREASE_FACTOR = 12.0  # within those bounds, a concave function rises by at most this many predicted increases


def compute_loglik_surface(
    histogram: JointHistogram,
    gene_index: int,
    mean: float,
    copies: float,
    min_loglik: float,
    k_on: Floats,
    k_off: Floats,
) -> Floats:
    """Return a gene's log-likelihood at each pair of `k_on` and `k_off`, maximized over the mean starting from `mean`.

    The result has the shape of `k_on`. It is −∞ where the likelihood cannot be evaluated, and only approximate far
    below `min_loglik`.
    """
    on_fraction = k_on / (k_on + k_off)
    copy_dispersion = (1 - on_fraction) / (k_on + on_fraction)
    points = np.empty((k_on.size, N_COORDINATES))
    points[:, LOG_MEAN] = np.log(mean)
    points[:, LOG_DISPERSION] = np.log(copy_dispersion / copies).ravel()
    points[:, LOG_SWITCHING_TIME] = -np.log(k_on * copy_dispersion).ravel()
    optimizer = TrustRegionState.from_dimension(1)
    stencil = np.zeros((len(optimizer.stencil_points), N_COORDINATES))
    workspace = GeneWorkspace.from_histogram(histogram, len(stencil))
    logliks = np.empty(k_on.size)
    _maximize_over_mean(histogram, gene_index, copies, min_loglik, points, workspace, optimizer, stencil, logliks)
    return logliks.reshape(k_on.shape)


@kernel
def _maximize_over_mean(
    histogram: JointHistogram,
    gene_index: int,
    copies: float,
    min_loglik: float,
    points: Floats,
    workspace: GeneWorkspace,
    optimizer: TrustRegionState,
    stencil: Floats,
    logliks: Floats,
) -> None:
    """Maximize a gene's log-likelihood over the log mean from each row of `points`, and write the maxima to `logliks`.

    `points` is points × (log mean, log dispersion, log switching time). A search stops as soon as it cannot reach
    `min_loglik`. `workspace`, the one-dimensional `optimizer` and `stencil` (3 × N_COORDINATES) are scratch space.
    """
    load_gene(histogram, gene_index, copies, workspace)
    for i in range(len(points)):
        initial_log_mean = points[i, LOG_MEAN]
        optimizer.lower_bounds[LOG_MEAN] = initial_log_mean - _MAX_LOG_MEAN_DISTANCE
        optimizer.upper_bounds[LOG_MEAN] = initial_log_mean + _MAX_LOG_MEAN_DISTANCE
        optimizer.stencil_points[0, LOG_MEAN] = initial_log_mean
        start_optimizer(optimizer)
        while True:
            for row in range(len(stencil)):
                stencil[row, LOG_MEAN] = optimizer.stencil_points[row, LOG_MEAN]
                stencil[row, LOG_DISPERSION] = points[i, LOG_DISPERSION]
                stencil[row, LOG_SWITCHING_TIME] = points[i, LOG_SWITCHING_TIME]
            evaluate_telegraph_loglik(workspace, stencil, optimizer.stencil_values)
            if not advance_optimizer(optimizer):
                break
            required_increase = (min_loglik - optimizer.scalars[OBJECTIVE_SLOT]) / _MAX_INCREASE_FACTOR
            if optimizer.scalars[PREDICTED_INCREASE_SLOT] < max(PREDICTED_INCREASE_TOLERANCE, required_increase):
                break
        logliks[i] = predict_max_loglik(optimizer)
