"""Per-gene fits of a count matrix: summarize the counts, then fit each group of cells."""

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.glm.model import NegativeBinomialRegression
from umifit._core.glm.regression import RegressionLikelihood, fit_nb_regression
from umifit._core.models import nb_fit, zinb_fit
from umifit._core.models.binomial import Binomial
from umifit._core.models.nb import NegativeBinomial, Poisson
from umifit._core.models.nb_likelihood import InterceptOnlyLikelihood
from umifit._core.models.zinb import ZeroInflatedNegativeBinomial
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.summaries.binomial_sums import compute_binomial_sums
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.marginals import iter_group_marginals
from umifit._core.utils.threads import iter_with_progress


def fit_poisson_by_group(counts: Counts, cells: Cells) -> Poisson:
    """Fit the Poisson model to each group of `cells` and each gene (groups × genes), in one pass over `counts`."""
    groups = iter_group_marginals(counts, cells)
    return Poisson.from_groups([nb_fit.fit_poisson_group(marginals, n_jobs=counts.n_jobs) for marginals in groups])


def fit_offset_model(counts: Counts, cells: Cells, dispersion: float) -> NegativeBinomial:
    """Return a negative binomial model (groups × genes) with the Poisson fit's means and a fixed `dispersion`.

    It serves only for residuals: its log-likelihood is still that of the Poisson fit.
    """
    poisson = fit_poisson_by_group(counts, cells)
    return NegativeBinomial(**poisson.to_arrays() | {"dispersion": poisson.dispersion + dispersion})


def fit_nb_by_group(counts: Counts, cells: Cells, dispersion: nb_fit.DispersionMode | float) -> NegativeBinomial:
    """Fit the negative binomial model to each group of `cells` and each gene (groups × genes).

    `dispersion` is an estimator's name or a fixed value. If `cells` has covariates, the fit is a regression on them
    with a single group; otherwise it takes one pass over `counts`.
    """
    if cells.covariates is not None:
        likelihood = RegressionLikelihood(counts, cells.exposure, *cells.covariates)
        return NegativeBinomialRegression.from_groups([fit_nb_regression(likelihood, dispersion)])
    groups = iter_with_progress(iter_group_marginals(counts, cells), cells.n_groups, "Fitting groups")
    return NegativeBinomial.from_groups(
        [nb_fit.fit_nb_group(InterceptOnlyLikelihood(marginals, counts.n_jobs), dispersion) for marginals in groups]
    )


def fit_zinb_by_group(counts: Counts, cells: Cells) -> ZeroInflatedNegativeBinomial:
    """Fit the zero-inflated model to each group of `cells` and each gene (groups × genes), in one pass."""
    grid = InterpolationGrid.from_exposures(cells.exposure, cells.group, zinb_fit.ZINB_SUBINTERVAL_SPAN)
    groups = iter_group_marginals(counts, cells, detection_grid=grid)
    groups = iter_with_progress(groups, cells.n_groups, "Fitting groups")
    return ZeroInflatedNegativeBinomial.from_groups(
        [zinb_fit.fit_zinb_group(marginals, n_jobs=counts.n_jobs) for marginals in groups]
    )


def fit_binomial_by_group(counts: Counts, cells: Cells, mean_library_size: float) -> Binomial:
    """Fit the binomial model to each group of `cells` and each gene (groups × genes), in two passes over `counts`.

    A cell has `mean_library_size` × its exposure trials.
    """
    poisson = fit_poisson_by_group(counts, cells)
    binomial_sums = compute_binomial_sums(counts, cells, np.round(cells.exposure * mean_library_size))
    return Binomial.from_poisson(poisson, binomial_sums, mean_library_size)
