"""The negative binomial model with mean μ and variance μ + φμ², and the Poisson model as its case φ = 0."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from umifit._core.numerics.special import compute_count_variance
from umifit._core.utils.arrays import Floats

from .base import Model
from .nb_distribution import compute_nb_log_pmf, compute_nb_tails

FINITE_DIFFERENCE_STEP = 1e-4  # relative; small enough for a derivative, and above rounding error at counts of 1e7


def compute_dispersion_step(dispersion: Floats, max_mean: Floats) -> Floats:
    """Compute a finite-difference step in the dispersion, which is positive even at dispersion 0.

    At means up to `max_mean`, it changes the variance by a fraction of at most `FINITE_DIFFERENCE_STEP`.
    """
    return FINITE_DIFFERENCE_STEP * (dispersion + 1 / (1 + max_mean))


@dataclass(frozen=True)
class NegativeBinomial(Model):
    """A negative binomial fit."""

    family: ClassVar[str] = "nb"
    title: ClassVar[str] = "Negative binomial"

    dispersion: Floats  # φ
    dispersion_se: Floats  # the standard error of φ; NaN if φ was fixed or taken from the trend
    dispersion_trend: Floats  # φ on the mean-dispersion trend; NaN if no trend was fitted
    dispersion_score: Floats  # ∂ℓ/∂φ at the estimates

    @property
    def overdispersion(self) -> Floats:
        """The coefficient of μ² in the variance, which is the dispersion."""
        return self.dispersion

    def log_pmf(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute log P(Y = y) as genes × counts × exposures."""
        return compute_nb_log_pmf(counts, self.mean[:, None, None] * exposure, self.dispersion[:, None, None])

    def compute_tail_probabilities(self, counts: Floats, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute P(Y < y) and P(Y > y), each as genes × counts × exposures."""
        return compute_nb_tails(counts, self.mean[:, None, None] * exposure, self.dispersion[:, None, None])

    def perturb_parameters(self, max_exposure: float) -> list[tuple[Self, Floats]]:
        """Return the models after a small step in the mean and in φ, each with its increase in log-likelihood."""
        step = compute_dispersion_step(self.dispersion, self.mean * max_exposure)
        return [
            (replace(self, mean=self.mean * (1 + FINITE_DIFFERENCE_STEP)), np.zeros_like(step)),
            (replace(self, dispersion=self.dispersion + step), self.dispersion_score * step),
        ]

    def compute_min_peak_width(self, count: Floats) -> Floats:
        """Compute the standard deviation at the mean `count`, which is the width of the PMF's only peak."""
        return np.sqrt(compute_count_variance(count, self.dispersion, 1))

    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the report columns of the dispersion, its standard error and its trend."""
        return {name: getattr(self, name) for name in ("dispersion", "dispersion_se", "dispersion_trend")}


@dataclass(frozen=True)
class Poisson(NegativeBinomial):
    """A Poisson fit: a negative binomial fit whose dispersion is 0."""

    family: ClassVar[str] = "poisson"
    title: ClassVar[str] = "Poisson"

    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return no report columns, since the mean is the only parameter."""
        return {}
