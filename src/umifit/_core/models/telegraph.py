"""A fitted telegraph (two-state promoter) model, and the coordinates in which it is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from umifit._core.numerics.jit import inline_jitable
from umifit._core.numerics.simd import SimdVector
from umifit._core.utils.arrays import Floats

from .base import Model, decode_enum_names
from .nb import FINITE_DIFFERENCE_STEP, compute_dispersion_step
from .telegraph_distribution import TelegraphParameters, compute_telegraph_log_probs

MAX_TELEGRAPH_COUNT = 50_000  # the cost of a gene grows with its counts, and is several seconds at this count
MAX_LOG_SWITCHING_TIME = 20.0  # represents a promoter that never switches


class Regime(IntEnum):
    """The promoter kinetics that a gene's counts support. The codes are stored in files, so they never change."""

    poisson = 0
    bursty = 1
    two_state = 2


@inline_jitable
def to_telegraph_parameters(
    mean: SimdVector, dispersion: SimdVector, log_switching_time: SimdVector, copies: SimdVector
) -> TelegraphParameters:
    """Convert the coordinates of a fit to the distribution parameters of each of the gene's independent `copies`.

    The sum of the copies has mean μ and variance μ + φμ², for a dispersion φ > 0, and each copy has
    k_on = exp(−log_switching_time) / (copies φ). These coordinates are nearly orthogonal and fill a box:
    `log_switching_time` 0 is the negative binomial, and its limit ∞ is a zero-inflated Poisson.
    """
    switching_rate = np.exp(-log_switching_time)
    copy_dispersion = copies * dispersion
    k_on = switching_rate / copy_dispersion
    on_fraction = (1 - switching_rate) / (1 + copy_dispersion)
    off_fraction = (copy_dispersion + switching_rate) / (1 + copy_dispersion)
    return TelegraphParameters(mean / copies, k_on, on_fraction, off_fraction)


@dataclass(frozen=True)
class Telegraph(Model):
    """A telegraph fit, in the coordinates of :func:`to_telegraph_parameters`."""

    family: ClassVar[str] = "telegraph"
    title: ClassVar[str] = "Telegraph"

    dispersion: Floats  # φ in variance = μ + φμ²; 0 is the Poisson
    log_switching_time: Floats  # −log(k_on · copies · φ); 0 is the negative binomial
    dispersion_score: Floats  # ∂ℓ/∂φ, which is 0 away from a boundary
    log_switching_time_score: Floats  # the same for `log_switching_time`
    regime: Floats  # a `Regime` code
    copies: Floats  # the number of independent gene copies, 1 or 2
    half_life: Floats  # of the mRNA, in hours
    frequency_low: Floats  # the confidence interval of the burst frequency, per mRNA lifetime
    frequency_high: Floats
    size_low: Floats  # the confidence interval of the burst size, in detected molecules
    size_high: Floats

    @property
    def overdispersion(self) -> Floats:
        """The coefficient of μ² in the variance: the squared coefficient of variation of the transcription rate."""
        return self.dispersion

    @property
    def distribution_parameters(self) -> TelegraphParameters:
        """The parameters of one copy's stationary distribution; a Poisson gene is always on."""
        is_overdispersed = self.dispersion != 0
        positive_dispersion = np.where(is_overdispersed, self.dispersion, 1)
        parameters = to_telegraph_parameters(self.mean, positive_dispersion, self.log_switching_time, self.copies)
        return parameters._replace(
            on_fraction=np.where(is_overdispersed, parameters.on_fraction, 1),
            off_fraction=parameters.off_fraction * is_overdispersed,
        )

    def log_pmf(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute log P(Y = y) as genes × counts × exposures."""
        log_pmf, _ = compute_telegraph_log_probs(
            self.distribution_parameters, counts, exposure, lower_tail=False, copies=self.copies
        )
        return log_pmf

    def compute_tail_probabilities(self, counts: Floats, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute P(Y < y) and P(Y > y), each as genes × counts × exposures."""
        _, log_upper_tail, log_lower_tail = compute_telegraph_log_probs(
            self.distribution_parameters, counts, exposure, lower_tail=True, copies=self.copies
        )
        return np.exp(log_lower_tail), np.exp(log_upper_tail)

    def perturb_parameters(self, max_exposure: float) -> list[tuple[Self, Floats]]:
        """Return the models after a small step in the mean, in φ and in `log_switching_time`.

        Each is paired with its increase in log-likelihood.
        """
        step = compute_dispersion_step(self.dispersion, self.mean * max_exposure)
        slower_switching = replace(self, log_switching_time=self.log_switching_time + FINITE_DIFFERENCE_STEP)
        return [
            (replace(self, mean=self.mean * (1 + FINITE_DIFFERENCE_STEP)), np.zeros_like(step)),
            (replace(self, dispersion=self.dispersion + step), self.dispersion_score * step),
            (slower_switching, self.log_switching_time_score * FINITE_DIFFERENCE_STEP),
        ]

    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the report columns of each copy's rates per mRNA lifetime and burst size; NaN where not identifiable.

        Molecule numbers are divided by `params["capture"]`. Confidence intervals and hourly rates are included unless
        `params["intervals"]` and `params["half_life"]`, respectively, are None.
        """
        parameters = self.distribution_parameters
        capture = params["capture"]
        is_switching = self.log_switching_time < MAX_LOG_SWITCHING_TIME
        has_bursts = self.regime > Regime.poisson
        k_on = np.where(has_bursts, parameters.k_on * is_switching, np.nan)
        two_state_on_fraction = np.where(self.regime == Regime.two_state, parameters.on_fraction, np.nan)
        rates = {
            "k_on": k_on,
            "k_off": k_on * parameters.off_fraction / two_state_on_fraction,
            "k_syn": parameters.mean / two_state_on_fraction / capture,
            "burst_frequency": k_on,
        }
        size_divisor = np.where(has_bursts & is_switching, parameters.k_on * parameters.off_fraction * capture, np.nan)
        sizes = {"burst_size": parameters.mean / size_divisor}
        if params["intervals"] is not None:
            rates |= {"burst_frequency_low": self.frequency_low, "burst_frequency_high": self.frequency_high}
            sizes |= {"burst_size_low": self.size_low / capture, "burst_size_high": self.size_high / capture}
        columns = rates | sizes
        if params["half_life"] is not None:
            columns |= {f"{name}_per_hour": rate * np.log(2) / self.half_life for name, rate in rates.items()}
        return columns | {
            "on_fraction": np.where(has_bursts, parameters.on_fraction, np.nan),
            "regime": decode_enum_names(self.regime, Regime),
            "n_cells": self.n_cells,
        }
