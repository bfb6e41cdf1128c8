"""The data of a fluctuation assay, and the record of an estimate of m, the expected number of mutations per culture."""

from dataclasses import dataclass, fields

import numpy as np

from umifit._core.utils.arrays import Bools, Floats, Ints

from .distribution import GrowthParameters, LuriaDelbruck

CONFIDENCE_LEVEL = 0.95  # of every interval


@dataclass(frozen=True)
class Cultures:
    """The data of some cultures. Every array has shape (n_cultures,), and NaN is a value that was not recorded."""

    counts: Floats  # the number of mutant colonies
    is_censored: Bools  # whether the count is only a lower bound
    censor_at: Floats  # the count from which the culture would have been censored; infinite if there is none
    plating: Floats  # the plated fraction
    final_cells: Floats  # the final number of cells in the whole culture
    fitness: Floats  # the mutants' growth rate over the wild type's

    def __len__(self) -> int:
        """Return the number of cultures."""
        return len(self.counts)

    def __getitem__(self, rows: Bools | Ints) -> Cultures:
        """Return the cultures that the mask or the indices `rows` select."""
        return Cultures(*(getattr(self, field.name)[rows] for field in fields(self)))

    def sort_rows(self) -> Cultures:
        """Return the cultures sorted by all fields, so that results do not depend on the order of the input."""
        return self[np.lexsort([getattr(self, field.name) for field in fields(self)])]

    @property
    def relative_size(self) -> Floats:
        """Each culture's final cell number over the mean, which scales its m; all ones if any number is missing."""
        return np.ones(len(self)) if np.isnan(self.final_cells).any() else self.final_cells / self.final_cells.mean()

    def build_distribution(self, growth: GrowthParameters) -> LuriaDelbruck:
        """Return the distributions of the counts, with the cultures' plating and fitness and the shared `growth`."""
        return LuriaDelbruck(self.plating, self.fitness, growth)


@dataclass(frozen=True)
class MutationEstimate:
    """An estimate of m for a culture of the assay's mean size."""

    m: float = np.nan
    low: float = np.nan  # the endpoints of the interval of m
    high: float = np.nan
    status: str = "ok"  # the value of the `status` column of the results
    fitness: tuple[float, float, float] | None = None  # the estimate and its two endpoints, if fitness was estimated
