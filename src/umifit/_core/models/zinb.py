"""The zero-inflated negative binomial model: a fraction π of the cells are structural zeros at any exposure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from umifit._core.numerics.special import compute_count_variance
from umifit._core.utils.arrays import Floats

from .base import Model
from .nb import FINITE_DIFFERENCE_STEP, compute_dispersion_step
from .nb_distribution import compute_nb_log_pmf, compute_nb_tails


@dataclass(frozen=True)
class ZeroInflatedNegativeBinomial(Model):
    """A zero-inflated fit. `mean` is over all cells, so the negative binomial component has mean / (1 − π)."""

    family: ClassVar[str] = "zinb"
    title: ClassVar[str] = "Zero-inflated NB"

    dispersion: Floats  # φ of the negative binomial component
    zero_fraction: Floats  # π
    dispersion_score: Floats  # ∂ℓ/∂φ, which is 0 unless φ = 0
    zero_loglik_increase: Floats  # from the finite-difference step in π, less its expectation; 0 unless π = 0

    @property
    def overdispersion(self) -> Floats:
        """The coefficient of μ² in the variance, (φ + π) / (1 − π), for φ = `dispersion` and π = `zero_fraction`."""
        return (self.dispersion + self.zero_fraction) / (1 - self.zero_fraction)

    def _compute_component_parameters(self, exposure: Floats) -> tuple[Floats, Floats, Floats]:
        """Return π and the negative binomial component's mean and φ, which broadcast to genes × 1 × exposures."""
        zero_fraction = self.zero_fraction[:, None, None]
        nb_mean = self.mean[:, None, None] / (1 - zero_fraction) * exposure
        return zero_fraction, nb_mean, self.dispersion[:, None, None]

    def log_pmf(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute log P(Y = y) as genes × counts × exposures."""
        zero_fraction, nb_mean, dispersion = self._compute_component_parameters(exposure)
        log_pmf = compute_nb_log_pmf(counts, nb_mean, dispersion) + np.log1p(-zero_fraction)
        log_zero_fraction = np.log(zero_fraction, out=np.full_like(zero_fraction, -np.inf), where=zero_fraction > 0)
        return np.logaddexp(log_pmf, log_zero_fraction, out=log_pmf, where=counts == 0)

    def compute_tail_probabilities(self, counts: Floats, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute P(Y < y) and P(Y > y), each as genes × counts × exposures."""
        zero_fraction, nb_mean, dispersion = self._compute_component_parameters(exposure)
        lower_tail, upper_tail = compute_nb_tails(counts, nb_mean, dispersion)
        return zero_fraction * (counts > 0) + (1 - zero_fraction) * lower_tail, (1 - zero_fraction) * upper_tail

    def perturb_parameters(self, max_exposure: float) -> list[tuple[Self, Floats]]:
        """Return the models after a small step in the mean, in φ and in π, each with its increase in log-likelihood.

        The step in π keeps the negative binomial component fixed.
        """
        step = compute_dispersion_step(self.dispersion, self.mean * max_exposure / (1 - self.zero_fraction))
        more_inflated = replace(
            self,
            mean=self.mean * (1 - FINITE_DIFFERENCE_STEP),
            zero_fraction=1 - (1 - self.zero_fraction) * (1 - FINITE_DIFFERENCE_STEP),
        )
        return [
            (replace(self, mean=self.mean * (1 + FINITE_DIFFERENCE_STEP)), np.zeros_like(step)),
            (replace(self, dispersion=self.dispersion + step), self.dispersion_score * step),
            (more_inflated, self.zero_loglik_increase),
        ]

    def compute_min_peak_width(self, count: Floats) -> Floats:
        """Compute the standard deviation of the negative binomial component at the mean `count`."""
        return np.sqrt(compute_count_variance(count, self.dispersion, 1))

    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the report columns of the dispersion and the fraction of structural zeros."""
        return {"dispersion": self.dispersion, "zero_fraction": self.zero_fraction}
