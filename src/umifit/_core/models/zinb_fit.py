"""The maximum-likelihood fit of the zero-inflated negative binomial, from one group's marginal statistics.

The search is over (log mean, log v, logit c), where v is the total overdispersion and c is the fraction of log(1 + v)
that is due to structural zeros. The data determine the first two well, so the ridge between the dispersion φ and the
zero fraction π lies along one axis.
"""

from dataclasses import fields

import numpy as np

from umifit._core.numerics.jit import inline_jitable, jitable, kernel
from umifit._core.numerics.simd import SimdVector, fill_lanes, load_row, select_if_less, simd_exp, simd_log, simd_sum
from umifit._core.numerics.special import compute_log1p_ratio_derivatives
from umifit._core.numerics.trust_region import (
    OBJECTIVE_SLOT,
    TrustRegionState,
    advance_optimizer,
    detect_divergence,
    extrapolate_step,
    start_optimizer,
)
from umifit._core.summaries.marginals import MarginalStatistics
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import run_in_threads, split_by_equal_cost

from .base import Model
from .nb import FINITE_DIFFERENCE_STEP
from .nb_fit import fit_nb_mle
from .nb_likelihood import compute_count_terms
from .zinb import ZeroInflatedNegativeBinomial

ZINB_SUBINTERVAL_SPAN = 0.5  # in log exposure; log(π + (1 − π) e^−μ) has high curvature where its two terms cross
_MIN_LOGLIK_INCREASE = 1e-7  # by which a more complex fit must exceed a simpler one
_INITIAL_LOGITS = (-2.0, 2.0)  # one start near the negative binomial, and one near the zero-inflated Poisson
_ROWS_PER_TASK = 2**12
_DISPERSION_SCORE_STEP = 1e-6  # of φμ, for the forward difference at φ = 0
_MAX_NEG_LOG_P_ZERO = 600.0  # keeps 1 / P(0) from overflowing

# The bounds of the search.
_MAX_LOG_MEAN_CHANGE = 12  # from the negative binomial fit
_MIN_SCALED_OVERDISPERSION = 0.01  # v × cells
_MAX_OVERDISPERSION_PER_CELL = 1e6  # v / cells
_MAX_ABS_LOGIT = 20.0

# The coordinates of the search.
_N_COORDINATES = 3
_LOG_MEAN, _LOG_OVERDISPERSION, _LOGIT = range(_N_COORDINATES)

# The columns of the table of estimates. The first is the mean of the negative binomial component, and the others are
# the fields of `ZeroInflatedNegativeBinomial` with the same names.
_NB_MEAN, _DISPERSION, _ZERO_FRACTION, _LOGLIK, _DISPERSION_SCORE, _ZERO_LOGLIK_INCREASE = range(6)


def fit_zinb_group(marginals: MarginalStatistics, *, n_jobs: int | None) -> ZeroInflatedNegativeBinomial:
    """Fit the zero-inflated negative binomial to each gene of one group by maximum likelihood.

    `marginals` must include the weighted detections. The log-likelihood is never below the negative binomial's, and π
    or φ is exactly 0 at a maximum on its boundary.
    """
    nb = fit_nb_mle(marginals, n_jobs=n_jobs)
    genes = np.flatnonzero(nb.is_fitted)
    zeros = np.zeros(len(nb.mean))
    estimates = np.column_stack([nb.mean, nb.dispersion, zeros, nb.loglik, zeros, zeros])
    estimates[~nb.is_fitted] = np.nan
    n_rows = len(marginals.observation_weights.exposure) + np.diff(marginals.large_indptr)[genes]
    run_in_threads(
        lambda task: _fit_zinb_genes(
            marginals, genes[task], nb.n_cells, estimates, TrustRegionState.from_dimension(_N_COORDINATES)
        ),
        split_by_equal_cost(n_rows, _ROWS_PER_TASK),
        n_jobs=n_jobs,
        label="Fitting zero inflation",
    )
    base_fields = {field.name: getattr(nb, field.name) for field in fields(Model)}
    base_fields["mean"] = estimates[:, _NB_MEAN] * (1 - estimates[:, _ZERO_FRACTION])
    base_fields["loglik"] = estimates[:, _LOGLIK]
    base_fields["n_parameters"] = nb.n_parameters + 1
    return ZeroInflatedNegativeBinomial(
        **base_fields,
        dispersion=estimates[:, _DISPERSION],
        zero_fraction=estimates[:, _ZERO_FRACTION],
        dispersion_score=estimates[:, _DISPERSION_SCORE],
        zero_loglik_increase=estimates[:, _ZERO_LOGLIK_INCREASE],
    )


@inline_jitable
def _get_cell_and_zero_weights(
    marginals: MarginalStatistics, gene: int, subinterval: int
) -> tuple[SimdVector, SimdVector]:
    """Return the node weights on `subinterval` of the cells where `gene` is not NaN, and of those with count 0."""
    nodes = marginals.observation_weights
    cell_weights = load_row(nodes.weights, nodes.first_row[gene] + subinterval)
    detection_weights = load_row(marginals.weighted_detections, subinterval * len(marginals.total_count) + gene)
    zero_weights = cell_weights - detection_weights
    has_zeros = simd_sum(zero_weights) > 0.5  # otherwise the difference is only rounding error
    return cell_weights, zero_weights if has_zeros else fill_lanes(0.0)


@jitable
def _compute_zinb_loglik(
    marginals: MarginalStatistics, gene: int, nb_mean: float, phi: float, zero_fraction: float
) -> float:
    """Compute the zero-inflated log-likelihood of `gene`, whose negative binomial component has `nb_mean` and `phi`.

    With that component's PMF P and π = `zero_fraction`, a positive count y adds log((1 − π) P(y)), and a zero adds
    log(π + (1 − π) P(0)).
    """
    exposure = marginals.observation_weights.exposure
    value = compute_count_terms(marginals, gene, phi)[0]
    for subinterval in range(len(exposure)):
        cell_weights, zero_weights = _get_cell_and_zero_weights(marginals, gene, subinterval)
        mu = nb_mean * load_row(exposure, subinterval)
        neg_log_p_zero = mu * compute_log1p_ratio_derivatives(phi * mu)[0]
        count_sums = load_row(marginals.weighted_counts, subinterval * len(marginals.total_count) + gene)
        value = value - (cell_weights - zero_weights + phi * count_sums) * neg_log_p_zero
        if zero_fraction > 0:
            zero_loglik = simd_log(zero_fraction + (1 - zero_fraction) * simd_exp(0.0 - neg_log_p_zero))
        else:
            zero_loglik = 0.0 - neg_log_p_zero
        value = value + zero_weights * zero_loglik
    n_positive = marginals.n_exceeding[gene, 0]
    positive_terms = n_positive * np.log1p(-zero_fraction) + marginals.total_count[gene] * np.log(nb_mean)
    return simd_sum(value) + positive_terms + marginals.loglik_constant[gene]


@inline_jitable
def _to_zinb_parameters(log_mean: float, log_overdispersion: float, logit: float) -> tuple[float, float, float]:
    """Convert the coordinates of the search to the negative binomial component's mean, φ and the zero fraction π."""
    total_part = np.log1p(np.exp(log_overdispersion))  # log(1 + v), the sum of the next two
    zero_part = total_part / (1 + np.exp(-logit))  # −log(1 − π)
    dispersion_part = total_part / (1 + np.exp(logit))  # log(1 + φ)
    return np.exp(log_mean + zero_part), np.expm1(dispersion_part), -np.expm1(-zero_part)


@kernel
def _fit_zinb_genes(
    marginals: MarginalStatistics, genes: Ints, n_cells: Floats, estimates: Floats, state: TrustRegionState
) -> None:
    """Replace the negative binomial fit in the row of `estimates` of each of `genes` with its zero-inflated fit.

    `estimates` is all genes × the columns `_NB_MEAN` to `_ZERO_LOGLIK_INCREASE`. `n_cells` holds every gene's number of
    non-missing cells, and `state` is scratch space.
    """
    max_exposure = marginals.observation_weights.exposure[-1, -1]
    for gene in genes:
        estimate = estimates[gene]
        n_zeros = n_cells[gene] - marginals.n_exceeding[gene, 0]
        log_mean = np.log(estimate[_NB_MEAN])
        initial_overdispersion = max(estimate[_DISPERSION], min(1 / (estimate[_NB_MEAN] * max_exposure), 1.0))
        state.lower_bounds[_LOG_MEAN] = log_mean - _MAX_LOG_MEAN_CHANGE
        state.upper_bounds[_LOG_MEAN] = log_mean + _MAX_LOG_MEAN_CHANGE
        state.lower_bounds[_LOG_OVERDISPERSION] = np.log(_MIN_SCALED_OVERDISPERSION / n_cells[gene])
        state.upper_bounds[_LOG_OVERDISPERSION] = np.log(_MAX_OVERDISPERSION_PER_CELL * n_cells[gene])
        state.lower_bounds[_LOGIT] = -_MAX_ABS_LOGIT
        state.upper_bounds[_LOGIT] = _MAX_ABS_LOGIT
        if n_zeros > 0:
            for logit in _INITIAL_LOGITS:
                state.stencil_points[0, _LOG_MEAN] = log_mean
                state.stencil_points[0, _LOG_OVERDISPERSION] = np.log(initial_overdispersion)
                state.stencil_points[0, _LOGIT] = logit
                _maximize_zinb_loglik(marginals, gene, state, estimate)
        _compute_boundary_scores(marginals, gene, estimate)


@jitable
def _maximize_zinb_loglik(marginals: MarginalStatistics, gene: int, state: TrustRegionState, estimate: Floats) -> None:
    """Maximize the zero-inflated likelihood of `gene` locally, starting from `state.stencil_points[0]`.

    `estimate` is the gene's row of the table of estimates. Its parameters and log-likelihood are overwritten if this
    maximum is higher.
    """
    points = state.stencil_points
    start_optimizer(state)
    while True:
        for i in range(len(points)):
            nb_mean, phi, zero_fraction = _to_zinb_parameters(
                points[i, _LOG_MEAN], points[i, _LOG_OVERDISPERSION], points[i, _LOGIT]
            )
            state.stencil_values[i] = _compute_zinb_loglik(marginals, gene, nb_mean, phi, zero_fraction)
        if not advance_optimizer(state):
            break
        if detect_divergence(state, _LOG_OVERDISPERSION) < 0 or detect_divergence(state, _LOGIT) < 0:
            return  # the limit is the Poisson or the negative binomial, and `estimate` is at least as good
        if detect_divergence(state, _LOGIT) > 0:
            if estimate[_DISPERSION] == 0 and estimate[_ZERO_FRACTION] > 0:
                return  # the limit is φ = 0, which an earlier start has reached
            extrapolate_step(state, _LOGIT)
    loglik = state.scalars[OBJECTIVE_SLOT]
    if loglik > estimate[_LOGLIK] + _MIN_LOGLIK_INCREASE:
        log_mean = state.position[_LOG_MEAN]
        log_overdispersion = state.position[_LOG_OVERDISPERSION]
        nb_mean, phi, zero_fraction = _to_zinb_parameters(log_mean, log_overdispersion, state.position[_LOGIT])
        _store_estimate(estimate, nb_mean, phi, zero_fraction, loglik)
        # A search toward φ = 0 meets its tolerance before it reaches the boundary, so evaluate the limit itself.
        nb_mean, _, zero_fraction = _to_zinb_parameters(log_mean, log_overdispersion, np.inf)
        boundary_loglik = _compute_zinb_loglik(marginals, gene, nb_mean, 0.0, zero_fraction)
        if boundary_loglik > loglik - _MIN_LOGLIK_INCREASE:
            _store_estimate(estimate, nb_mean, 0.0, zero_fraction, boundary_loglik)


@inline_jitable
def _store_estimate(estimate: Floats, nb_mean: float, phi: float, zero_fraction: float, loglik: float) -> None:
    """Write the parameters and the log-likelihood to `estimate`, one gene's row of the table of estimates."""
    estimate[_NB_MEAN] = nb_mean
    estimate[_DISPERSION] = phi
    estimate[_ZERO_FRACTION] = zero_fraction
    estimate[_LOGLIK] = loglik


@jitable
def _compute_boundary_scores(marginals: MarginalStatistics, gene: int, estimate: Floats) -> None:
    """Write the scores of the parameters that are at their boundary to `estimate`, the gene's row of estimates.

    If φ = 0, `_DISPERSION_SCORE` gets ∂ℓ/∂φ. If π = 0, `_ZERO_LOGLIK_INCREASE` gets the increase in ℓ from the model's
    finite-difference step in π, less its expectation. `perturb_parameters` needs both.
    """
    exposure = marginals.observation_weights.exposure
    nb_mean = estimate[_NB_MEAN]
    phi = estimate[_DISPERSION]
    zero_fraction = estimate[_ZERO_FRACTION]
    if phi == 0:
        step = _DISPERSION_SCORE_STEP / (1 + nb_mean * exposure[-1, -1])
        perturbed_loglik = _compute_zinb_loglik(marginals, gene, nb_mean, step, zero_fraction)
        loglik = _compute_zinb_loglik(marginals, gene, nb_mean, 0.0, zero_fraction)
        estimate[_DISPERSION_SCORE] = (perturbed_loglik - loglik) / step
    if zero_fraction == 0:
        step_odds = FINITE_DIFFERENCE_STEP / (1 - FINITE_DIFFERENCE_STEP)
        for subinterval in range(len(exposure)):
            cell_weights, zero_weights = _get_cell_and_zero_weights(marginals, gene, subinterval)
            mu = nb_mean * load_row(exposure, subinterval)
            neg_log_p_zero = mu * compute_log1p_ratio_derivatives(phi * mu)[0]
            clipped = select_if_less(neg_log_p_zero, _MAX_NEG_LOG_P_ZERO, neg_log_p_zero, _MAX_NEG_LOG_P_ZERO)
            increase_per_zero = simd_log(1 + step_odds * simd_exp(clipped))
            excess_zeros = zero_weights - cell_weights * simd_exp(0.0 - neg_log_p_zero)
            estimate[_ZERO_LOGLIK_INCREASE] += simd_sum(excess_zeros * increase_per_zero)
