"""Splitting many groups of cells into batches whose summary tables fit in memory."""

from collections.abc import Iterator

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.numerics.interpolation import InterpolationGrid
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.threads import split_by_cost

MAX_TABLE_ROWS = 2**20  # rows of SIMD_WIDTH weights in the table of one pass: 128 MB


def iter_group_batches(
    counts: Counts, grid: InterpolationGrid, rows_per_subinterval: Floats | Ints
) -> Iterator[tuple[slice, Counts, InterpolationGrid]]:
    """Yield ranges of groups whose tables fit in `MAX_TABLE_ROWS` together, each with its cells' counts and grid.

    `rows_per_subinterval` (groups,) is the number of table rows that each subinterval of a group needs.
    """
    batches = split_by_cost(np.bincount(grid.group) * rows_per_subinterval, MAX_TABLE_ROWS)
    if len(batches) == 1:
        yield batches[0], counts, grid
        return
    subinterval_batch = np.searchsorted([groups.stop for groups in batches], grid.group, side="right")
    cell_batch = subinterval_batch[grid.cell_subinterval]
    for index, (groups, batch_counts) in enumerate(zip(batches, counts.split_cells(cell_batch), strict=True)):
        yield groups, batch_counts, grid.select_groups(groups, cell_batch == index)
