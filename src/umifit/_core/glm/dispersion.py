"""The search for each gene's dispersion in a regression, where every evaluation is a fit of the coefficients.

The objective is that of the search without covariates in `models.nb_likelihood`, which scans the whole range of φ for
one gene at a time. Evaluations cost far more here, so this search is local and advances all genes of a batch together.
"""

from typing import Protocol

import numpy as np

from umifit._core.models.nb_likelihood import ProfileLikelihood
from umifit._core.models.nb_terms import compute_log_posterior_derivatives
from umifit._core.utils.arrays import Floats, Ints

_MAX_LOG_STEP = 2.0  # in log φ
_LOG_STEP_TOLERANCE = 3e-4  # of the last Newton step in log φ; the error after that step is its square
_MIN_LOG_DISPERSION, _MAX_LOG_DISPERSION = np.log([1e-12, 1e9])
_SCAN_RATIO = 6.0  # between successive dispersions of the scan for a second maximum
_MAX_STEPS = 100
_TINY = 1e-300  # prevents 0 / 0


class ProfileFunction(Protocol):
    """The profile likelihood of one batch of genes."""

    def __call__(self, genes: Ints, dispersion: Floats, *, sign_only: bool = False) -> ProfileLikelihood:
        """Evaluate the profile of `genes` (indices into the batch); `sign_only` if only the score's sign is needed."""


def optimize_glm_dispersions(
    evaluate_profile: ProfileFunction,
    prior_mean: Floats,
    prior_precision: float,
    cells_per_detection: Floats,
    n_adjusted: int,
) -> Floats:
    """Return each gene's φ ≥ 0 that maximizes ℓ − prior_precision · (log φ − prior_mean)² / 2; NaN if a fit failed.

    The search is local, and starts from `prior_mean` even if `prior_precision` is 0. `n_adjusted` is 0, or the number
    of coefficients if ℓ includes the adjustment −½ log det X'WX of Cox and Reid (1987). `cells_per_detection` is each
    gene's number of cells over its number of positive counts, and limits the scan for a second maximum.
    """
    genes = np.arange(len(prior_mean))
    if prior_precision > 0:
        dispersion, _ = _maximize_glm_profile(
            evaluate_profile, genes, prior_mean, prior_mean, prior_precision, n_adjusted, None
        )
        return dispersion
    poisson = evaluate_profile(genes, np.zeros(len(genes)))
    poisson_score, _ = _compute_adjusted_derivatives(poisson, n_adjusted)
    increases_at_zero = poisson_score > 0
    log_start = np.where(increases_at_zero, prior_mean, np.nan)
    if not n_adjusted:
        # With unequal means the likelihood can decrease from φ = 0 and then rise higher, so scan for a positive score.
        pending = np.flatnonzero(~increases_at_zero)
        scan_dispersion = np.exp(prior_mean)
        while len(pending):
            is_increasing = evaluate_profile(pending, scan_dispersion[pending], sign_only=True).score > 0
            log_start[pending[is_increasing]] = np.log(scan_dispersion[pending[is_increasing]])
            scan_dispersion = scan_dispersion * _SCAN_RATIO
            pending = pending[~is_increasing & (scan_dispersion[pending] < cells_per_detection[pending])]
    searched = np.flatnonzero(np.isfinite(log_start))
    poisson_se = poisson.expected_information[searched] ** -0.5
    optimum, loglik = _maximize_glm_profile(
        evaluate_profile, searched, log_start[searched], prior_mean[searched], 0.0, n_adjusted, poisson_se
    )
    is_poisson_better = ~increases_at_zero[searched] & (loglik <= poisson.loglik[searched])
    dispersion = np.where(np.isfinite(poisson.loglik), 0, np.nan)
    dispersion[searched] = np.where(is_poisson_better, 0, optimum)
    return dispersion


def _compute_adjusted_derivatives(profile: ProfileLikelihood, n_adjusted: int) -> tuple[Floats, Floats]:
    """Return the score and the information in φ, with the Cox-Reid adjustment for `n_adjusted` coefficients, if any.

    The adjustment's term in the information is approximated as if all cells had the same mean.
    """
    if not n_adjusted:
        return profile.score, profile.information
    return profile.score + profile.score_bias, profile.information + 2 * profile.score_bias**2 / n_adjusted


def _maximize_glm_profile(
    evaluate_profile: ProfileFunction,
    genes: Ints,
    log_start: Floats,
    prior_mean: Floats,
    prior_precision: float,
    n_adjusted: int,
    poisson_se: Floats | None,
) -> tuple[Floats, Floats]:
    """Maximize the objective of :func:`optimize_glm_dispersions` locally, from log φ = `log_start` for each of `genes`.

    Newton steps in log φ that would leave the bracket are replaced by bisection. If `poisson_se`, the expected standard
    error of φ at φ = 0, is given, the steps of :func:`_compute_scaled_score_step` are preferred. Return φ (NaN if a
    fit failed) and the log-likelihood of the last fit.
    """
    log_dispersion = log_start.copy()
    loglik = np.full(len(genes), np.nan)
    lower = np.full(len(genes), _MIN_LOG_DISPERSION)
    upper = np.full(len(genes), _MAX_LOG_DISPERSION)
    previous_phi = np.zeros(len(genes))
    previous_se = None if poisson_se is None else poisson_se.copy()
    active = np.arange(len(genes))
    for _ in range(_MAX_STEPS):
        if len(active) == 0:
            break
        log_phi = log_dispersion[active]
        phi = np.exp(log_phi)
        profile = evaluate_profile(genes[active], phi)
        score, information = _compute_adjusted_derivatives(profile, n_adjusted)
        log_deviation = log_phi - prior_mean[active]
        slope, curvature = compute_log_posterior_derivatives(phi, score, information, log_deviation, prior_precision)
        lower[active] = np.where(slope > 0, log_phi, lower[active])
        upper[active] = np.where(slope > 0, upper[active], log_phi)
        step = slope / np.maximum(curvature, np.abs(slope) / _MAX_LOG_STEP + _TINY)
        if previous_se is not None:
            with np.errstate(all="ignore"):
                se = profile.expected_information**-0.5
                scaled_step = _compute_scaled_score_step(
                    phi, score, information, se, previous_phi[active], previous_se[active]
                )
            step = np.where(np.isnan(scaled_step), step, scaled_step)
            previous_se[active] = se
            previous_phi[active] = phi
        is_converged = np.abs(step) < _LOG_STEP_TOLERANCE
        proposal = log_phi + step
        is_accepted = is_converged | ((proposal > lower[active]) & (proposal < upper[active]))
        log_dispersion[active] = np.where(is_accepted, proposal, (lower + upper)[active] / 2)
        loglik[active] = profile.loglik
        is_bracket_open = (upper - lower)[active] > _LOG_STEP_TOLERANCE**2
        active = active[~is_converged & is_bracket_open & np.isfinite(profile.loglik)]
    return np.where(np.isfinite(loglik), np.exp(log_dispersion), np.nan), loglik


def _compute_scaled_score_step(
    phi: Floats, score: Floats, information: Floats, se: Floats, previous_phi: Floats, previous_se: Floats
) -> Floats:
    """Compute the change in log φ from a Newton step in φ on score / E, where E is the expected information.

    The score is nearly E(φ) (φ̂ − φ), so these steps need a third fewer evaluations than Newton steps in log φ. `se` is
    E^−½ at `phi`; it is nearly linear in φ, so the secant to the previous point gives its slope. The result is NaN
    where the step is not uphill or is too long.
    """
    information_decay = np.clip(2 * (1 - previous_se / se) * phi / (phi - previous_phi), 0, 2)  # −d log E / d log φ
    curvature = phi * information - information_decay * score
    step = np.log1p(score / curvature)
    return np.where((curvature > 0) & (np.abs(step) < 2 * _MAX_LOG_STEP), step, np.nan)
