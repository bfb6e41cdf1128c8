"""The interface of every fitted model. Diagnostics, residuals and plots depend on this interface alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from umifit._core.numerics.special import compute_count_variance, compute_log1p_ratio
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats

type _AxisIndex = int | np.integer | slice | np.ndarray | list[int]


class Status(IntEnum):
    """The outcome of one gene's fit. The codes are stored in files, so they never change."""

    ok = 0
    all_zero = 1
    all_missing = 2
    masked = 3
    counts_too_large = 4
    not_converged = 5
    many_missing = 6  # fitted, but missing (NaN) in over 20% of the cells


FITTED_STATUSES = (Status.ok, Status.many_missing)
FAILED_STATUSES = (Status.counts_too_large, Status.not_converged)


def decode_enum_names(codes: Floats, enum_type: type[IntEnum]) -> np.ndarray:
    """Return an object array of the names of the `enum_type` members with these codes; a NaN code gives None."""
    names = np.array([*(member.name for member in enum_type), None], dtype=object)
    return names[np.nan_to_num(codes, nan=len(enum_type)).astype(int)]


def compute_nb_unit_deviance(counts: Floats, mean: Floats, dispersion: Floats) -> Floats:
    """Compute the negative binomial deviance of each count y at mean μ: 2 ∫_μ^y (y − u) / (u + φu²) du.

    `counts` and `mean` have the same shape, to which `dispersion` (φ ≥ 0) broadcasts.
    """
    half_deviance = mean * compute_log1p_ratio(dispersion * mean)  # exact for y = 0
    is_positive = counts > 0
    y, mu, phi = (np.broadcast_to(values, counts.shape)[is_positive] for values in (counts, mean, dispersion))
    scaled_residual = (y - mu) / (1 + phi * mu)
    x = phi * scaled_residual
    log1p_ratio = np.divide(np.log1p(x), x, out=np.ones_like(x), where=x != 0)
    half_deviance[is_positive] = y * np.log1p((y - mu) / mu) - (1 + phi * y) * scaled_residual * log1p_ratio
    return 2 * np.maximum(half_deviance, 0)


@dataclass(frozen=True)
class Model(ABC):
    """The estimates of a per-gene fit, as float arrays of one shape.

    That shape is groups × genes for all groups, and genes for one group, as in `model[group]`. Methods that evaluate
    the distribution need one group.
    """

    family: ClassVar[str]  # the stored name of the model, such as "nb"
    title: ClassVar[str]  # its name in plots

    status: Floats  # a `Status` code
    n_cells: Floats  # the number of cells in which the gene's count is not missing (NaN)
    total: Floats  # the sum of the gene's counts
    n_parameters: Floats  # the number of parameters estimated from this gene
    mean: Floats  # the expected count at exposure 1
    loglik: Floats  # the log-likelihood at the estimates

    @property
    @abstractmethod
    def overdispersion(self) -> Floats:
        """The coefficient φ in variance = κμ + φμ²."""

    @property
    def shot_noise(self) -> Floats:
        """The coefficient κ in variance = κμ + φμ², which is 1 for any mixture of Poisson distributions."""
        return np.ones_like(self.mean)

    @abstractmethod
    def log_pmf(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute log P(Y = y) as genes × counts × exposures, a shape to which `counts` broadcasts."""

    @abstractmethod
    def compute_tail_probabilities(self, counts: Floats, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute P(Y < y) and P(Y > y) in the shape of :meth:`log_pmf`, each accurate where it is small."""

    @abstractmethod
    def perturb_parameters(self, max_exposure: float) -> list[tuple[Self, Floats]]:
        """Return, for each parameter, the model after a small step in it and each gene's increase in log-likelihood.

        The mean comes first. The increase is 0 at an interior maximum. Goodness-of-fit tests take finite-difference
        scores from both, to account for the estimated parameters. The steps are small for exposures up to
        `max_exposure`.
        """

    @abstractmethod
    def get_estimate_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the report columns that are specific to the model, for a fit called with the arguments `params`."""

    def compute_moments(self, exposure: Floats) -> tuple[Floats, Floats]:
        """Compute the mean and the variance of a count, each as genes × exposures."""
        mean = self.mean[:, None] * exposure
        return mean, compute_count_variance(mean, self.overdispersion[:, None], self.shot_noise[:, None])

    def build_variance_table(self) -> Floats:
        """Stack `mean`, `overdispersion` and `shot_noise` along a last axis, with 0, 0 and 1 for unfitted genes."""
        table = np.stack([self.mean, self.overdispersion, self.shot_noise], -1)
        return np.where(self.is_fitted[..., None], table, [0, 0, 1])

    def compute_unit_deviance(self, counts: Floats, exposure: Floats) -> Floats:
        """Compute the negative binomial deviance of `counts` (genes × exposures): a quasi-deviance for other models."""
        return compute_nb_unit_deviance(counts, self.mean[:, None] * exposure, self.overdispersion[:, None])

    def compute_exposures(self, cells: Cells) -> Floats:
        """Return the factor that multiplies `mean` in each cell: by cell, or genes × cells if it varies by gene."""
        return cells.exposure

    def scale_by_exposure(self, exposure: Floats) -> Self:
        """Return the model whose distribution at exposure 1 is this model's at `exposure`, given for each gene."""
        return replace(self, mean=self.mean * exposure)

    def compute_min_peak_width(self, count: Floats) -> Floats:
        """Compute a lower bound on the width of any peak of the PMF near each gene's `count`; by default √count."""
        return np.sqrt(count)

    @property
    def is_fitted(self) -> Bools:
        """The mask of the entries that have estimates."""
        return (self.status == FITTED_STATUSES[0]) | (self.status == FITTED_STATUSES[1])

    @property
    def is_all_zero(self) -> Bools:
        """The mask of the entries whose counts are all 0, so that their residuals are 0."""
        return self.status == Status.all_zero

    @property
    def is_complete(self) -> Bools:
        """The mask of the genes that have estimates in every group where they have counts; needs groups × genes.

        It is True for a gene whose counts are all 0, and False for a masked gene or one whose counts are all NaN.
        """
        is_usable = self.is_fitted | self.is_all_zero
        return is_usable.any(axis=0) & (is_usable | (self.status == Status.all_missing)).all(axis=0)

    def get_report_columns(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the columns that users see: the mean, :meth:`get_estimate_columns`, the log-likelihood and status."""
        return {
            "mean": self.mean,
            **self.get_estimate_columns(params),
            "loglik": self.loglik,
            "status": decode_enum_names(self.status, Status),
        }

    def to_arrays(self) -> dict[str, Floats]:
        """Return every field's array by field name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __getitem__(self, index: _AxisIndex | tuple[_AxisIndex, ...]) -> Self:
        """Return the model with the NumPy `index` applied to every field."""
        return type(self)(**{name: values[index] for name, values in self.to_arrays().items()})

    @classmethod
    def from_groups(cls, groups: Sequence[Self]) -> Self:
        """Stack the fits of single groups into one model of groups × genes."""
        return cls(**{field.name: np.stack([getattr(group, field.name) for group in groups]) for field in fields(cls)})

    def expand_to_all_genes(self, gene_mask: Bools) -> Self:
        """Expand a model of groups × `gene_mask` to all genes; the others get NaN and the status `masked`."""
        if gene_mask.all():
            return self
        expanded = {}
        for name, values in self.to_arrays().items():
            fill_value = float(Status.masked) if name == "status" else np.nan
            expanded[name] = np.full((len(values), len(gene_mask), *values.shape[2:]), fill_value)
            expanded[name][:, gene_mask] = values
        return type(self)(**expanded)
