"""Pseudobulk counts: sums over the cells of each sample."""

from collections.abc import Iterable

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile, compute_coordinates
from umifit._core.utils.arrays import Floats, Ints

from .totals import add_by_group


def sum_by_sample(counts: Counts, sample_indices: Ints, n_samples: int) -> Floats:
    """Return the sums (`n_samples`, genes) of `counts` by the cells' `sample_indices`; NaN where a count is missing."""
    n_genes = counts.shape[1]

    def summarize_tiles(tiles: Iterable[Tile]) -> Floats:
        """Return the sums over `tiles`."""
        sums = np.zeros((n_samples, n_genes))
        for tile in tiles:
            add_by_group(tile, tile.counts.data, sample_indices, sums)
            if tile.missing is not None:
                cells, genes = compute_coordinates(tile.missing)
                sums[sample_indices[tile.cells][cells], tile.genes.start + genes] = np.nan
        return sums

    return counts.reduce(summarize_tiles, table_size=n_samples * n_genes)
