"""Summaries of batches of tiles that `Counts.reduce` adds with `+=`."""

import operator
from dataclasses import dataclass, field

import numpy as np

from umifit._core.utils.arrays import Floats


class AccumulatorTuple(tuple):
    """Several summaries from one pass, which `+=` adds elementwise."""

    def __iadd__(self, other: AccumulatorTuple) -> AccumulatorTuple:  # type: ignore[misc, override]
        return AccumulatorTuple(map(operator.iadd, self, other, strict=False))


@dataclass
class CellSums:
    """Per-cell sums, allocated by range of cells: a table of all cells in each batch would cost cells × batches."""

    shape: tuple[int, ...] = ()  # of one cell's sums
    _sums_by_range: dict[tuple[int, int], Floats] = field(default_factory=dict)  # by the start and stop of the cells

    def get_sums(self, cells: slice) -> Floats:
        """Return the array (cells, *shape) in which to accumulate the sums of `cells`, initially zero."""
        cell_range = cells.start, cells.stop
        if cell_range not in self._sums_by_range:
            self._sums_by_range[cell_range] = np.zeros((cells.stop - cells.start, *self.shape))
        return self._sums_by_range[cell_range]

    def __iadd__(self, other: CellSums) -> CellSums:
        for (start, stop), sums in other._sums_by_range.items():
            self.get_sums(slice(start, stop))[...] += sums
        return self

    def to_array(self, n_cells: int) -> Floats:
        """Return the sums of all cells as one array of shape (`n_cells`, *shape)."""
        totals = np.zeros((n_cells, *self.shape))
        for (start, stop), sums in self._sums_by_range.items():
            totals[start:stop] += sums
        return totals
