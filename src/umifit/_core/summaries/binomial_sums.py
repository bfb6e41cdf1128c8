"""The terms of a binomial log-likelihood that do not depend on its parameter. Zero counts add nothing to them."""

from collections.abc import Iterable
from functools import partial
from math import lgamma, prod

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import SparseEntries, Tile, get_entry_range, locate_entry
from umifit._core.numerics.jit import kernel
from umifit._core.utils.arrays import Floats, Ints

from .cells import Cells

# The last axis of the sums.
_LOG_COEFFICIENT_SLOT = 0
_SATURATED_LOGLIK_SLOT = 1
_N_SLOTS = 2


def compute_binomial_sums(counts: Counts, cells: Cells, trials: Floats) -> Floats:
    """Return two sums over each group's cells, of shape (groups, genes, 2), for counts y out of n `trials` (cells,).

    The first is Σ log C(n, y). The second is the saturated log-likelihood without that term,
    Σ y log(y / n) + (n − y) log(1 − y / n).
    """
    shape = cells.n_groups, counts.shape[1], _N_SLOTS
    summarize = partial(_summarize_binomial_tiles, groups=cells.group, trials=trials, shape=shape)
    return counts.reduce(summarize, table_size=prod(shape))


def _summarize_binomial_tiles(
    tiles: Iterable[Tile], *, groups: Ints, trials: Floats, shape: tuple[int, int, int]
) -> Floats:
    """Return the sums of :func:`compute_binomial_sums` over `tiles`, given all cells' `groups` and `trials`."""
    sums = np.zeros(shape)
    for tile in tiles:
        _accumulate_binomial_terms(tile.counts, groups[tile.cells], trials[tile.cells], tile.genes.start, sums)
    return sums


@kernel
def _accumulate_binomial_terms(
    entries: SparseEntries, groups: Ints, trials: Floats, first_gene: int, sums: Floats
) -> None:
    """Add log C(n, y) and y log(y / n) + (n − y) log(1 − y / n) of each count y to `sums` (groups, all genes, 2).

    `groups` and `trials` (cells,) give the group and the n of the tile's cells. Its genes start at `first_gene`.
    """
    for major_index in range(len(entries.indptr) - 1):
        for position in get_entry_range(entries, major_index):
            cell, gene = locate_entry(entries, major_index, position)
            y = np.float64(entries.data[position])
            n = trials[cell]
            gene_sums = sums[groups[cell], first_gene + np.int64(gene)]
            log_coefficient = np.log(n) if y == 1 else lgamma(n + 1) - lgamma(n - y + 1) - lgamma(y + 1)
            gene_sums[_LOG_COEFFICIENT_SLOT] += log_coefficient
            gene_sums[_SATURATED_LOGLIK_SLOT] += y * np.log(y / n) + (n - y) * np.log1p(-y / n) if y < n else 0.0
