"""Poisson and negative binomial fits of one group of cells, from its marginal statistics or its regression."""

from dataclasses import fields
from typing import Literal

import numpy as np

from umifit._core.summaries.marginals import MarginalStatistics
from umifit._core.utils.arrays import Floats, Ints

from . import nb_trend
from .base import Status
from .nb import NegativeBinomial, Poisson
from .nb_likelihood import DispersionLikelihood, InterceptOnlyLikelihood, ProfileLikelihood

type DispersionMode = Literal["gene", "shrunk", "trend", "shared"]


def fit_poisson_group(marginals: MarginalStatistics, *, n_jobs: int | None) -> Poisson:
    """Fit the Poisson model to each gene of one group; the mean is Σ counts / Σ exposures."""
    genes = np.flatnonzero(marginals.total_count)
    profile = InterceptOnlyLikelihood(marginals, n_jobs).evaluate_profile(genes, np.zeros(len(genes)))
    return _assemble_nb_model(Poisson, marginals, genes, profile, n_parameters=1)


def fit_nb_mle(marginals: MarginalStatistics, *, n_jobs: int | None) -> NegativeBinomial:
    """Fit each gene's mean and dispersion in one group by maximum likelihood, with no trend or standard error."""
    genes = np.flatnonzero(marginals.total_count)
    likelihood = InterceptOnlyLikelihood(marginals, n_jobs)
    dispersion = likelihood.optimize_dispersions(genes, np.zeros(len(genes)), 0.0)
    profile = likelihood.evaluate_profile(genes, dispersion)
    return _assemble_nb_model(NegativeBinomial, marginals, genes, profile, n_parameters=2)


def fit_nb_group(likelihood: DispersionLikelihood, mode: DispersionMode | float) -> NegativeBinomial:
    """Fit the negative binomial model to each gene of one group, with the dispersion trend and standard errors.

    `mode` is the `dispersion` argument of `tl.fit_nb`: an estimator's name or a fixed value. The mean is the
    maximum-likelihood estimate at the resulting dispersion.
    """
    genes = np.flatnonzero(likelihood.marginals.total_count)
    if len(genes) == 0:
        return fit_nb_mle(likelihood.marginals, n_jobs=1)
    trend = nb_trend.fit_dispersion_trend(likelihood, genes)
    information = np.full(len(genes), np.nan)
    n_parameters = 1
    match mode:
        case "gene" | "shrunk":
            profile, information = _fit_gene_dispersions(likelihood, genes, trend, shrink=mode == "shrunk")
            n_parameters = 2
        case "shared":
            shared_dispersion = nb_trend.estimate_shared_dispersion(likelihood, genes)
            profile = likelihood.evaluate_profile(genes, np.full(len(genes), shared_dispersion))
            information[:] = (profile.information if shared_dispersion > 0 else profile.expected_information).sum()
        case "trend":
            profile = likelihood.evaluate_profile(genes, trend)
        case _:
            profile = likelihood.evaluate_profile(genes, np.full(len(genes), float(mode)))
    return _assemble_nb_model(
        NegativeBinomial,
        likelihood.marginals,
        genes,
        profile,
        n_parameters=n_parameters,
        dispersion_se=information**-0.5,
        dispersion_trend=trend,
    )


def _fit_gene_dispersions(
    likelihood: DispersionLikelihood, genes: Ints, trend: Floats, *, shrink: bool
) -> tuple[ProfileLikelihood, Floats]:
    """Estimate one dispersion for each of `genes`, and return the profile there and the information about it.

    The estimate is the maximum of the likelihood, or with `shrink` the posterior mode under a log-normal prior
    centered on `trend`, whose precision then adds to the information.
    """
    dispersion = likelihood.optimize_dispersions(genes, np.log(trend), 0.0)
    prior_precision = 0.0
    if shrink:
        trend_profile = likelihood.evaluate_profile(genes, trend, low_precision=True)
        prior_precision = nb_trend.estimate_prior_precision(dispersion, trend_profile)
        dispersion = likelihood.optimize_dispersions(genes, np.log(trend), prior_precision)
    profile = likelihood.evaluate_profile(genes, dispersion)
    # At φ = 0 the observed information can have either sign, so the expected information replaces it.
    is_interior = (dispersion > 0) & (profile.information > 0)
    information = np.where(is_interior, profile.information, profile.expected_information)
    if prior_precision:
        information += prior_precision / dispersion**2
    return profile, information


def _assemble_nb_model[Fit: NegativeBinomial](
    model_type: type[Fit],
    marginals: MarginalStatistics,
    genes: Ints,
    profile: ProfileLikelihood,
    **extra_fields: Floats | float,
) -> Fit:
    """Build a `model_type` of all genes from `profile` and `extra_fields`, which hold the values for `genes`.

    Other genes, and those whose log-likelihood is not finite, get NaN estimates and a status that gives the reason.
    """
    n_genes = len(marginals.total_count)
    arrays: dict[str, Floats] = {field.name: np.full(n_genes, np.nan) for field in fields(model_type)}
    estimates = {
        "mean": profile.mean,
        "loglik": profile.loglik,
        "dispersion": profile.dispersion,
        "dispersion_score": profile.score,
    }
    is_converged = np.isfinite(profile.loglik)
    for name, values in (estimates | extra_fields).items():
        arrays[name][genes] = np.where(is_converged, values, np.nan)
    arrays["n_cells"] = marginals.observation_weights.n_cells
    arrays["total"] = marginals.total_count
    arrays["status"][:] = np.where(arrays["n_cells"] > 0, Status.all_zero, Status.all_missing)
    arrays["status"][genes] = np.where(is_converged, Status.ok, Status.not_converged)
    return model_type(**arrays)
