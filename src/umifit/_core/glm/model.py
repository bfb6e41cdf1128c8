"""A negative binomial fit whose mean depends on the cells' covariates."""

from dataclasses import dataclass, replace

import numpy as np

from umifit._core.models.nb import NegativeBinomial
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Floats

from .solver import MAX_LOG_RATE


@dataclass(frozen=True)
class NegativeBinomialRegression(NegativeBinomial):
    """A fit of μ = exposure × exp(x·β). `mean` is Σ μ / Σ exposure, and covariates act as gene-specific exposures."""

    coefficients: Floats  # β in natural logs: the shape of the other fields × coefficients

    def compute_exposures(self, cells: Cells) -> Floats:
        """Compute the effective exposures μ / `mean` as genes × cells, from the covariates of `cells`."""
        assert cells.covariates is not None
        matrix, design_row = cells.covariates
        if len(design_row) < len(matrix):  # evaluate only the rows of these cells
            matrix = matrix[design_row]
            design_row = np.arange(len(design_row))
        rate = np.exp(np.clip(self.coefficients @ matrix.T, -MAX_LOG_RATE, MAX_LOG_RATE))
        return (rate / self.mean[:, None])[:, design_row] * cells.exposure

    def to_negative_binomial(self) -> NegativeBinomial:
        """Return the model of a count given its effective exposure, with all coefficients counted as one parameter."""
        arrays = replace(self, n_parameters=self.n_parameters + 1 - self.coefficients.shape[-1]).to_arrays()
        del arrays["coefficients"]
        return NegativeBinomial(**arrays)
