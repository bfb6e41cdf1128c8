"""The binomial model of a gene's count out of each cell's library size: the marginal of the multinomial."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special

from umifit._core.utils.arrays import Floats

from .base import Model
from .nb import FINITE_DIFFERENCE_STEP, Poisson

_LOG_ZERO_PROBABILITY = -700.0  # of more successes than trials; finite, so that differences are defined
_MAX_SUCCESS_PROBABILITY = 1 - 1e-12  # a gene with all of the counts would have no variance to divide by
_INTEGER_TOLERANCE = 1e-12  # relative; absorbs the rounding error of library size × exposure
_MIN_BETA_SHAPE = 1e-9  # the incomplete beta function needs positive shape parameters


@dataclass(frozen=True)
class Binomial(Model):
    """A binomial fit. A cell has `library_size` × exposure trials, which at interpolation nodes may be fractional."""

    family: ClassVar[str] = "binomial"
    title: ClassVar[str] = "Binomial"

    library_size: Floats  # the number of trials at exposure 1
    total_deviance: Floats  # the binomial deviance, summed over cells

    @classmethod
    def from_poisson(cls, poisson: Poisson, binomial_sums: Floats, library_size: float) -> Self:
        """Build the binomial fit from the Poisson fit, which has the same mean.

        `binomial_sums` is the result of :func:`compute_binomial_sums`, and `library_size` the number of trials at
        exposure 1.
        """
        log_coefficient_sum = binomial_sums[..., 0]
        saturated_loglik = binomial_sums[..., 1]
        probability = np.minimum(poisson.mean / library_size, 1)
        n_failures = poisson.total * (1 / probability - 1)
        # Like `saturated_loglik`, this omits the binomial coefficients.
        fitted_loglik = poisson.total * np.log(probability) + special.xlog1py(n_failures, -probability)
        base_fields = {field.name: getattr(poisson, field.name) for field in fields(Model)}
        base_fields["loglik"] = log_coefficient_sum + fitted_loglik
        return cls(
            **base_fields,
            library_size=np.full_like(probability, library_size),
            total_deviance=2 * np.maximum(saturated_loglik - fitted_loglik, 0),
        )

    @property
    def success_probability(self) -> Floats:
        """The probability p that a molecule belongs to the gene."""
        return np.minimum(self.mean / self.library_size, _MAX_SUCCESS_PROBABILITY)

    @property
    def overdispersion(self) -> Floats:
        """The coefficient of μ² in the variance, which is 0."""
        return np.zeros_like(self.mean)

    @property
    def shot_noise(self) -> Floats:
        """The coefficient of μ in the variance, which is 1 − p."""
        return 1 - self.success_probability

    def _compute_trials(self, exposure: Floats) -> Floats:
        """Compute the numbers of trials as genes × 1 × exposures, rounding those that are nearly integers."""
        trials = self.library_size[:, None, None] * exposure
        rounded = np.round(trials)
        return np.where(np.abs(trials - rounded) < _INTEGER_TOLERANCE * trials, rounded, trials)

    def log_pmf(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute log P(Y = y) as genes × counts × exposures; a count above the trials gets a finite floor."""
        trials = self._compute_trials(exposure)
        probability = self.success_probability[:, None, None]
        failures = trials - counts
        log_coefficient = -np.log1p(trials) - special.betaln(np.maximum(failures, -0.5) + 1, counts + 1)
        log_pmf = log_coefficient + counts * np.log(probability) + failures * np.log1p(-probability)
        return np.where(failures > -0.5, log_pmf, _LOG_ZERO_PROBABILITY)

    def compute_tail_probabilities(self, counts: Floats, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute P(Y < y) and P(Y > y), each as genes × counts × exposures."""
        failures = self._compute_trials(exposure) - counts
        probability = self.success_probability[:, None, None]
        lower_tail = special.betaincc(np.maximum(counts, 1), np.maximum(failures + 1, _MIN_BETA_SHAPE), probability)
        upper_tail = special.betainc(counts + 1, np.maximum(failures, _MIN_BETA_SHAPE), probability)
        return lower_tail * (counts > 0), upper_tail * (failures > 0)

    def compute_unit_deviance(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute the binomial deviance of each of `counts` (genes × exposures)."""
        trials = self._compute_trials(exposure)[:, 0]
        probability = self.success_probability[:, None]
        success_term = special.kl_div(counts, trials * probability)
        failure_term = special.kl_div(trials - counts, trials * (1 - probability))
        return 2 * (success_term + failure_term)

    def scale_by_exposure(self, exposure: Floats) -> Self:
        """Return the model with each gene's mean and number of trials multiplied by its `exposure`."""
        return replace(self, mean=self.mean * exposure, library_size=self.library_size * exposure)

    def perturb_parameters(self, max_exposure: float) -> list[tuple[Self, Floats]]:
        """Return the model after a small step in the mean, with a log-likelihood increase of 0.

        The step is downward, so that the mean stays below the library size.
        """
        return [(replace(self, mean=self.mean * (1 - FINITE_DIFFERENCE_STEP)), np.zeros_like(self.mean))]

    def compute_min_peak_width(self, count: Floats) -> Floats:
        """Compute the standard deviation at the mean `count`, floored at 1."""
        return np.maximum(np.sqrt(count * self.shot_noise), 1)

    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the report column of the total deviance."""
        return {"deviance": self.total_deviance}
