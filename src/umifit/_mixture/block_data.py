"""A block (one modality of a mixture) in its storage: samples of cells are loaded, and all other cells are streamed.

A cell index refers to the cells of the whole data set, and a row index to the block's matrix, which can lack cells.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile, rechunk_tiles
from umifit._core.residuals.variable_genes import DEFAULT_DISPERSION, compute_pearson_scores
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats, Ints, make_index_mask
from umifit._core.utils.hashing import hash_array, hash_names
from umifit._core.utils.ranking import make_descending_sort_key

from .components import ComponentParameters, DispersionMode
from .count_block import CountBlock
from .gaussian_block import GaussianBlock

type Block = CountBlock | GaussianBlock  # a block in memory
type OutlierScorer = Callable[[Block, ComponentParameters, Ints], Floats]  # of each cell, given its cluster label

MIN_SELECTED_FEATURES = 2000
# Few cells rank features poorly and make each one cheap, so a block keeps enough features to fill this many entries.
TARGET_MATRIX_SIZE = 2**22
_CELLS_PER_CHUNK = 4096
_SCORING_TABLE_SIZE = 2**18  # makes batches of tiles long enough to amortize packing the components for the kernels
_MAX_SORTED_COUNT = 2**24  # larger counts sort as equal, which bounds the sort keys


@dataclass(frozen=True)
class BlockData:
    """One block, with its exposures and the user's settings for it."""

    name: str
    feature_names: pd.Index
    matrix: Counts | Floats  # (rows, features): a dense array if the block is Gaussian
    row_index: Ints  # (cells,): each cell's row of `matrix`, or −1
    exposure: Floats  # (cells,): 0 if the cell lacks the block or is masked
    cell_hash: Ints  # (cells,): a hash of the cell's values
    exposure_method: str  # the source of the exposures: "total", "median", "column" or "equal"
    feature_totals: Floats  # (features,): the total count in the cells that have the block
    reference_count: Floats | None  # (features,): the denominators of the ratios of the method "median"
    dispersion_mode: DispersionMode
    feature_mask: Bools | None  # (features,): the user's `mask_var`

    def get_reference_counts(self) -> Floats:
        """Return each feature's typical count at exposure 1, which sets the scale of a query's exposures."""
        if self.reference_count is not None:
            return self.reference_count
        if not isinstance(self.matrix, Counts):
            return np.ones(len(self.feature_names))
        return self.feature_totals / np.sort(self.exposure).sum()  # sorted, to be independent of the cells' order

    def materialize_cells(self, cells: Ints) -> BlockData:
        """Read `cells` into memory in one pass, and return a block in which all other cells have exposure 0."""
        exposure = np.where(make_index_mask(cells, len(self.row_index)), self.exposure, 0)
        if not isinstance(self.matrix, Counts):
            return replace(self, exposure=exposure)
        present_cells = np.flatnonzero(exposure)
        (tile,) = rechunk_tiles(self.select_counts(present_cells, None).map_cell_tiles(replace), len(present_cells))
        csr_arrays = tile.counts.data, tile.counts.indices.view(np.int32), tile.counts.indptr.astype(np.int32)
        matrix = Counts.from_matrix(sparse.csr_array(csr_arrays, tile.shape), n_jobs=self.matrix.n_jobs)
        row_index = np.full_like(self.row_index, -1)
        row_index[present_cells] = self._rank_cells_by_row(present_cells)
        return replace(self, matrix=matrix, row_index=row_index, exposure=exposure)

    def order_features_by_hash(self, feature_mask: Bools) -> Ints:
        """Return the indices in `feature_mask`, sorted by a hash of their names, so the stored order has no effect."""
        return np.flatnonzero(feature_mask)[np.argsort(hash_names(self.feature_names, None)[feature_mask])]

    def select_informative_features(self, cells: Ints) -> tuple[Ints, Ints]:
        """Select the features to fit: those of `feature_mask`, or else the most variable in `cells`.

        Returns their indices in hash order, and the indices into that array of the subset that the search uses.
        """
        if self.feature_mask is not None or len(self.feature_names) <= MIN_SELECTED_FEATURES:
            mask = np.ones(len(self.feature_names), dtype=bool) if self.feature_mask is None else self.feature_mask
            features = self.order_features_by_hash(mask)
            return features, np.arange(len(features))
        max_features = max(MIN_SELECTED_FEATURES, TARGET_MATRIX_SIZE // len(cells))
        variance = self._compute_feature_variances(cells)
        ranking = np.lexsort((hash_names(self.feature_names, None), make_descending_sort_key(variance)))[:max_features]
        n_variable = max(np.count_nonzero(variance), 1)
        features = self.order_features_by_hash(make_index_mask(ranking[:n_variable], len(variance)))
        return features, np.flatnonzero(np.isin(features, ranking[:MIN_SELECTED_FEATURES]))

    def _compute_feature_variances(self, cells: Ints) -> Floats:
        """Return each feature's variance in `cells`, or in all cells if none of those has the block.

        For counts it is the variance of the Pearson residuals.
        """
        present_cells = cells[self.exposure[cells] > 0]
        if not len(present_cells):
            present_cells = np.flatnonzero(self.exposure)
        present_cells = self.sort_cells_by_row(present_cells)
        if not isinstance(self.matrix, Counts):
            return self.matrix[self.row_index[present_cells]].var(axis=0)
        counts = self.select_counts(present_cells, None)
        exposures = Cells.from_exposures(self.exposure[present_cells])
        return compute_pearson_scores(counts, exposures, DEFAULT_DISPERSION, None).batch_average

    def load_block(self, cells: Ints, features: Ints) -> Block:
        """Load `cells` and `features` into memory, in the given order. A cell that lacks the block gets zeros."""
        exposure = self.exposure[cells]
        is_present = exposure > 0
        if not isinstance(self.matrix, Counts):
            values = self.matrix[self.row_index[cells]][:, features]
            return GaussianBlock(np.where(is_present[:, None], values, 0), exposure)
        present_cells = cells[is_present]
        tiles = self.select_counts(present_cells, features).map_cell_tiles(Tile.to_sparse) if is_present.any() else ()
        zero_row = sparse.csr_array((1, len(features)))
        matrix = sparse.vstack([*tiles, zero_row], format="csr")
        rows = np.full(len(cells), len(present_cells))  # by default, the index of `zero_row`
        rows[is_present] = self._rank_cells_by_row(present_cells)
        matrix = matrix[rows]
        return CountBlock.from_matrix(_sort_entries_by_count(matrix, np.argsort(features).astype(np.int32)), exposure)

    def score_cells(
        self,
        components: ComponentParameters,
        features: Ints,
        cell_mask: Bools,
        outlier_scorer: OutlierScorer | None = None,
    ) -> tuple[Floats, Floats]:
        """Stream the cells of `cell_mask`; return log-likelihoods (cells, clusters) and outlier scores (cells,).

        `features` gives the block's feature for each column of `components`. Cells outside the mask get zeros. Without
        an `outlier_scorer`, the outlier scores are 0, and the log-likelihoods may omit terms that all clusters share.
        """
        loglik = np.zeros((len(cell_mask), len(components.mean)))
        outlier_scores = np.zeros(len(cell_mask))
        present_cells = self.sort_cells_by_row(np.flatnonzero(cell_mask & (self.exposure > 0)))
        components = components.select_features(np.argsort(features))
        if len(present_cells) and isinstance(self.matrix, Counts):
            score_tiles = partial(
                _score_tiles,
                exposure=self.exposure[present_cells],
                components=components,
                outlier_scorer=outlier_scorer,
            )
            counts = self.select_counts(present_cells, features).to_cell_major()
            for rows, results in chain.from_iterable(counts.map_batches(score_tiles, table_size=_SCORING_TABLE_SIZE)):
                cells = present_cells[rows]
                loglik[cells], outlier_scores[cells] = results
        else:
            for start in range(0, len(present_cells), _CELLS_PER_CHUNK):
                cells = present_cells[start : start + _CELLS_PER_CHUNK]
                block = self.load_block(cells, np.sort(features))
                loglik[cells], outlier_scores[cells] = _score_block(block, components, outlier_scorer)
        return loglik, outlier_scores

    def select_counts(self, cells: Ints, features: Ints | None) -> Counts:
        """Return the counts of `cells` and `features` (None for all), unread and in their stored order."""
        assert isinstance(self.matrix, Counts)
        feature_mask = None if features is None else make_index_mask(features, len(self.feature_names))
        row_mask = make_index_mask(self.row_index[cells], self.matrix.shape[0])
        return self.matrix.select(cells=row_mask, genes=feature_mask)

    def sort_cells_by_row(self, cells: Ints) -> Ints:
        """Return the indices `cells` in their stored order, which is the order of :meth:`select_counts`."""
        return cells[np.argsort(self.row_index[cells])]

    def _rank_cells_by_row(self, cells: Ints) -> Ints:
        """Return the row of each of `cells` in the result of :meth:`select_counts` for those cells."""
        return self.row_index[cells].argsort().argsort()


def shuffle_cells_by_hash(block_data: list[BlockData], rng: np.random.Generator, labels: Ints | None = None) -> Ints:
    """Return the indices of the cells that have any block, in a random order that depends only on their values.

    The cells' stored order has no effect. Exposures, and then `labels`, break ties between cells with equal values.
    """
    sort_key: Ints = np.full(len(block_data[0].row_index), rng.integers(2**64, dtype=np.uint64))
    for block in block_data:
        sort_key = hash_array(sort_key + block.cell_hash)
    exposures = np.array([block.exposure for block in block_data])
    label_keys = [] if labels is None else [labels]
    order = np.lexsort((*label_keys, *exposures, sort_key))
    return order[exposures.max(axis=0)[order] > 0]


def _sort_entries_by_count(matrix: sparse.csr_array, new_columns: Ints) -> sparse.csr_array:
    """Move column j of `matrix` to `new_columns[j]`, and sort each row's entries by count and then by column.

    The kernels are fastest on runs of equal counts. The result reuses the data array of `matrix`, which is invalidated.
    """
    n_rows, n_columns = matrix.shape
    sort_keys = np.minimum(matrix.data, _MAX_SORTED_COUNT).astype(np.int64) * n_columns + new_columns[matrix.indices]
    keyed = sparse.csr_array(
        (matrix.data, sort_keys, matrix.indptr), shape=(n_rows, (_MAX_SORTED_COUNT + 1) * n_columns)
    )
    keyed.sort_indices()
    columns = (keyed.indices % n_columns).astype(np.int32)
    return sparse.csr_array((keyed.data, columns, keyed.indptr.astype(np.int32)), shape=matrix.shape)


def _score_block(
    block: Block, components: ComponentParameters, outlier_scorer: OutlierScorer | None
) -> tuple[Floats, Floats]:
    """Return log-likelihoods (cells, clusters), and each cell's outlier score under its most likely cluster, or 0."""
    loglik = block.compute_loglik(components, include_constants=outlier_scorer is not None)
    if outlier_scorer is None:
        return loglik, np.zeros(len(loglik))
    return loglik, outlier_scorer(block, components, loglik.argmax(axis=1))


def _score_tiles(
    tiles: Iterable[Tile], *, exposure: Floats, components: ComponentParameters, outlier_scorer: OutlierScorer | None
) -> list[tuple[slice, tuple[Floats, Floats]]]:
    """Score CSR `tiles` in chunks; return each chunk's rows with its log-likelihoods and outlier scores."""
    results = []
    for tile in rechunk_tiles(tiles, _CELLS_PER_CHUNK):
        block = CountBlock.from_matrix(tile.to_sparse().tocsr(), exposure[tile.cells])
        results.append((tile.cells, _score_block(block, components, outlier_scorer)))
    return results
