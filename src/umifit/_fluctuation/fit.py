"""The fit of one assay: the estimate of m, the mutation rate, and the test against induced mutation."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from umifit._core.numerics.profile_likelihood import ConvergenceError
from umifit._core.utils.arrays import Floats

from . import classical
from .cultures import Cultures, MutationEstimate
from .distribution import MAX_MUTATIONS, GrowthParameters
from .fitness import FitnessProfileLikelihood
from .induced_mutation import compute_poisson_pvalue
from .likelihood import FluctuationLikelihood
from .posterior import Prior, create_default_prior, estimate_m_from_posterior

type ResultRow = dict[str, float | np.number | str]  # one row of a results table, by column name

ESTIMATION_METHODS = ("ml", "bayes", "p0", "median", "jones", "gf")
_MAX_MEDIAN_MUTANTS = 100 * MAX_MUTATIONS  # in a whole culture; a larger median implies an m out of range
_MAX_ESTIMATE = 0.99 * MAX_MUTATIONS  # a larger estimate may have been truncated at the limit of m


@dataclass(frozen=True)
class FluctuationSettings:
    """The validated settings that all assays of a call share."""

    growth: GrowthParameters
    free_fitness: bool  # whether fitness is estimated jointly with m
    method: str  # one of `ESTIMATION_METHODS`
    prior: Prior | None  # for the method "bayes"; None is the default prior


def fit_single_assay(cultures: Cultures, settings: FluctuationSettings, seed: int) -> ResultRow:
    """Fit one assay and return its row of the results table. `seed` seeds the bootstrap of "poisson_pvalue"."""
    cultures = cultures.sort_rows()
    estimate = MutationEstimate(status=_determine_input_status(cultures))
    loglik = poisson_pvalue = np.nan
    if estimate.status == "ok":
        estimate = _estimate_m(cultures, settings)
        loglik = _compute_loglik_at_estimate(cultures, settings.growth, estimate)
        # Seeded by the counts too: with the same draws for all assays, their errors would not average out.
        rng = np.random.default_rng([seed, zlib.crc32(cultures.counts.astype(np.uint64).tobytes())])
        poisson_pvalue = compute_poisson_pvalue(cultures, settings.growth.cv, rng)
    mean_final_cells = _compute_shifted_mean(cultures.final_cells)
    m_by_suffix = {"": estimate.m, "_low": estimate.low, "_high": estimate.high}
    if settings.free_fitness:
        fitness_interval = estimate.fitness or [np.nan] * 3
        fitness_columns = dict(zip(["fitness", "fitness_low", "fitness_high"], fitness_interval, strict=True))
    else:
        fitness_columns = {"fitness": _compute_shifted_mean(cultures.fitness)}
    return {
        **{"m" + suffix: float(m) for suffix, m in m_by_suffix.items()},
        **{"rate" + suffix: m / mean_final_cells for suffix, m in m_by_suffix.items()},
        "loglik": loglik,
        "poisson_pvalue": poisson_pvalue,
        "n_cultures": len(cultures),
        "n_censored": np.count_nonzero(cultures.is_censored),
        "method": settings.method,
        "plating": _compute_shifted_mean(cultures.plating),
        "final_cells": mean_final_cells,
        "censor_at": _compute_shifted_mean(cultures.censor_at[np.isfinite(cultures.censor_at)]),
        **fitness_columns,
        "death": settings.growth.death,
        "cv": settings.growth.cv,
        "status": estimate.status,
    }


def _compute_shifted_mean(values: Floats) -> float:
    """Return the mean of `values`, or NaN if there are none. Shifting by the first makes it exact if all are equal."""
    return float(values[0] + (values - values[0]).mean()) if len(values) else np.nan


def _determine_input_status(cultures: Cultures) -> str:
    """Return "ok" if the assay can be fitted, and otherwise the status that names the missing or out-of-range data."""
    if len(cultures) == 0:
        return "no_counts"
    if np.isnan(cultures.plating).any():
        return "no_plating"
    if np.isnan(cultures.fitness).any():
        return "no_fitness"
    return "m_too_large" if np.median(cultures.counts / cultures.plating) > _MAX_MEDIAN_MUTANTS else "ok"


def _estimate_m(cultures: Cultures, settings: FluctuationSettings) -> MutationEstimate:
    """Estimate m by `settings.method`, with a status that reports non-convergence or an estimate at a boundary."""
    growth = settings.growth
    try:
        match settings.method:
            case "ml":
                estimate = _fit_maximum_likelihood(cultures, growth, free_fitness=settings.free_fitness)
            case "bayes":
                estimate = estimate_m_from_posterior(cultures, growth, settings.prior or create_default_prior())
            case "p0":
                estimate = classical.estimate_m_from_zeros(cultures, growth)
            case "gf":
                estimate = classical.estimate_m_from_pgf(cultures, growth)
            case "jones":
                estimate = classical.estimate_m_from_median(cultures, growth, use_jones_formula=True)
            case _:
                estimate = classical.estimate_m_from_median(cultures, growth)
    except ConvergenceError:
        return MutationEstimate(status="not_converged")
    if estimate.status != "ok":
        return estimate
    if cultures.is_censored.all():
        return replace(estimate, status="all_censored")
    if estimate.m > _MAX_ESTIMATE:
        return MutationEstimate(status="m_too_large")
    return estimate if cultures.counts.any() else replace(estimate, status="all_zero")


def _fit_maximum_likelihood(cultures: Cultures, growth: GrowthParameters, *, free_fitness: bool) -> MutationEstimate:
    """Return the maximum-likelihood estimate of m with its profile interval, and that of fitness if `free_fitness`.

    If all counts are zero or all are censored, m is only bounded on one side, and fitness is not estimated.
    """
    likelihood = FluctuationLikelihood(cultures, growth)
    if not free_fitness or not cultures.counts.any() or cultures.is_censored.all():
        return MutationEstimate(*np.exp(likelihood.compute_profile_interval(likelihood.find_optimum(), 0)))
    profile = FitnessProfileLikelihood(likelihood)
    m, low, high = np.exp(profile.compute_profile_interval(0))
    status = "fitness_at_limit" if profile.is_at_bound else "ok"
    return MutationEstimate(m, low, high, status, profile.compute_fitness_interval())


def _compute_loglik_at_estimate(cultures: Cultures, growth: GrowthParameters, estimate: MutationEstimate) -> float:
    """Return the log-likelihood of `cultures` at the estimated m and fitness, or NaN if there is no estimate."""
    if np.isnan(estimate.m):
        return np.nan
    if not 0 < estimate.m < np.inf:  # at either boundary, the counts that gave the estimate have probability 1
        return 0.0
    if estimate.fitness is not None:
        fitness, _, _ = estimate.fitness
        cultures = replace(cultures, fitness=np.full(len(cultures), fitness))
    return FluctuationLikelihood(cultures, growth).evaluate_loglik(np.log([estimate.m])).loglik
