"""The per-cell inputs of a model: exposures, groups and covariates."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.utils.arrays import Bools, Floats, Ints


class Covariates(NamedTuple):
    """A design matrix, stored as its distinct rows."""

    matrix: Floats  # (distinct rows, coefficients)
    design_row: Ints  # (cells,): each cell's row of `matrix`


@dataclass(frozen=True)
class Cells:
    """The exposures, groups and covariates of the cells of a fit. `len` is their number."""

    exposure: Floats  # (cells,): positive size factors
    group: Ints  # (cells,): indices below `n_groups`, each of which occurs
    n_groups: int
    covariates: Covariates | None = None

    @classmethod
    def from_exposures(cls, exposure: Floats) -> Cells:
        """Return cells with the given `exposure`, all in one group and without covariates."""
        return cls(exposure, np.zeros(len(exposure), dtype=np.int64), n_groups=1)

    def __len__(self) -> int:
        return len(self.exposure)

    def __getitem__(self, cells: Bools | Ints | slice) -> Cells:
        """Return a subset of the cells. Groups may become empty, so it serves to evaluate a model, not to summarize."""
        covariates = self.covariates
        if covariates is not None:
            covariates = Covariates(covariates.matrix, covariates.design_row[cells])
        return Cells(self.exposure[cells], self.group[cells], self.n_groups, covariates)

    @cached_property
    def grid(self) -> InterpolationGrid:
        """The grid that interpolates functions as smooth as the negative binomial likelihood to rounding error."""
        return InterpolationGrid.from_exposures(self.exposure, self.group)
