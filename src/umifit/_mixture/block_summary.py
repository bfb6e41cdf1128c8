"""The totals, hashes and numbers of missing values of a block, from one pass over its matrix."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from umifit._core.counts.accumulators import AccumulatorTuple, CellSums
from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile
from umifit._core.summaries.totals import add_by_cell, add_by_gene
from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.hashing import hash_array, hash_names

from .kernels import accumulate_weighted_cell_totals

_ROWS_PER_CHUNK = 4096
_HASH_WEIGHT_RANGE = 2**24  # small enough that sums of count × weight are exact, and so independent of their order


@dataclass(frozen=True)
class BlockSummary:
    """Statistics of a block's matrix. A Gaussian block has library sizes and feature totals of 0."""

    library_size: Floats  # (rows,): the total count
    row_hash: Ints  # (rows,): a hash of the values that is independent of the order of the features
    n_missing: Floats  # (rows,): the number of NaNs
    feature_totals: Floats  # (features,): the total count in the selected rows


def summarize_block(matrix: Counts | Floats, feature_names: pd.Index, row_mask: Bools) -> BlockSummary:
    """Summarize `matrix` (rows, features) in one pass. Counts outside `row_mask` are not read, and are taken as 0."""
    n_rows = len(row_mask)
    feature_hashes = hash_names(feature_names, None)
    if not isinstance(matrix, Counts):
        chunks = np.split(matrix, range(_ROWS_PER_CHUNK, n_rows, _ROWS_PER_CHUNK))
        row_hash = np.concatenate([hash_array(hash_array(chunk) + feature_hashes).sum(axis=1) for chunk in chunks])
        return BlockSummary(np.zeros(n_rows), row_hash, np.isnan(matrix).sum(axis=1), np.zeros(len(feature_names)))
    counts = matrix.select(cells=row_mask)
    hash_weights = (feature_hashes % np.uint64(_HASH_WEIGHT_RANGE)).astype(np.float64)
    summarize_tiles = partial(_summarize_tiles, hash_weights=hash_weights)
    feature_totals, *row_accumulators = counts.reduce(summarize_tiles, table_size=len(feature_names))
    row_sums = np.zeros((len(row_accumulators), n_rows))
    row_sums[:, row_mask] = [accumulator.to_array(counts.shape[0]) for accumulator in row_accumulators]
    library_size, weighted_totals, n_missing = row_sums
    row_hash = hash_array(hash_array(library_size) + hash_array(weighted_totals + 0.5))
    return BlockSummary(library_size, row_hash, n_missing, feature_totals)


def _summarize_tiles(tiles: Iterable[Tile], *, hash_weights: Floats) -> AccumulatorTuple:
    """Return the feature totals of `tiles`, and by row the totals, Σ count × `hash_weights` and the numbers of NaNs."""
    feature_totals = np.zeros(len(hash_weights))
    library_size = CellSums()
    weighted_totals = CellSums()
    n_missing = CellSums()
    for tile in tiles:
        add_by_gene(tile.counts, tile.counts.data, feature_totals[tile.genes])
        accumulate_weighted_cell_totals(
            tile.counts,
            hash_weights[tile.genes],
            library_size.get_sums(tile.cells),
            weighted_totals.get_sums(tile.cells),
        )
        if tile.missing is not None:
            add_by_cell(tile.missing, np.ones(len(tile.missing.data)), n_missing.get_sums(tile.cells))
    return AccumulatorTuple((feature_totals, library_size, weighted_totals, n_missing))
