"""Scores of each gene's deviation from a constant fraction of the counts, and the selection of the top genes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.special import xlog1py, xlogy

from umifit._core.counts.counts import Counts
from umifit._core.counts.tile import Tile
from umifit._core.numerics.simd import SIMD_WIDTH
from umifit._core.summaries.batches import iter_group_batches
from umifit._core.summaries.cells import Cells
from umifit._core.summaries.totals import compute_group_totals, get_nonzero_counts
from umifit._core.utils.arrays import Floats, Ints
from umifit._core.utils.ranking import make_descending_sort_key

from .pearson import PearsonResiduals

DEFAULT_DISPERSION = 0.01  # the technical noise that Lause, Berens and Kobak (2021) found in control data
# A smaller mean squared residual is rounding error, as when a gene is exactly proportional to the exposure.
MEAN_SQUARE_TOLERANCE = 1e-10
# A deviance below this fraction of the log-likelihoods whose difference it is, is rounding error too.
_CANCELLATION_TOLERANCE = 1e-13


@dataclass(frozen=True)
class VariabilityScores:
    """Each gene's variability and total count in each batch of cells."""

    mean_squares: Floats  # batches × genes: the variance of the Pearson residuals, or the deviance per cell
    totals: Floats  # batches × genes

    @classmethod
    def from_batch_ranges(cls, results: Sequence[tuple[Floats, Floats]]) -> Self:
        """Concatenate the (mean squares, totals) of consecutive ranges of batches, and set rounding errors to 0."""
        mean_squares, totals = map(np.concatenate, zip(*results, strict=True))
        return cls(np.where(mean_squares > MEAN_SQUARE_TOLERANCE, mean_squares, 0), totals)

    @property
    def batch_average(self) -> Floats:
        """Each gene's unweighted mean of `mean_squares` over the batches, bit-identical for any order of them."""
        return np.sort(self.mean_squares, axis=0).mean(axis=0)


@dataclass(frozen=True)
class GeneSelection:
    """The result of a selection of highly variable genes."""

    rank: Floats  # by gene: from 0, or NaN if not selected
    n_batches: Ints  # by gene: the number of batches in which it is among the top genes


def compute_clip_limits(clip: float | None, n_cells: Ints) -> Floats:
    """Return the maximum absolute residual for each entry n of `n_cells`: `clip`, or √n if that is None."""
    return np.sqrt(n_cells) if clip is None else np.full(len(n_cells), float(clip))


def iter_group_ranges(
    counts: Counts, cells: Cells, rows_per_subinterval: float
) -> Iterator[tuple[slice, Ints, Counts, Cells]]:
    """Split the groups of `cells` into consecutive ranges whose tables fit in memory together.

    A table needs `rows_per_subinterval` rows of SIMD_WIDTH numbers for each subinterval of the exposure grid. Yield for
    each range its slice of groups, and its cells' indices, counts and :class:`Cells`, with groups numbered from 0.
    """
    for groups, range_counts, _ in iter_group_batches(counts, cells.grid, np.array([rows_per_subinterval])):
        cell_indices = np.flatnonzero((cells.group >= groups.start) & (cells.group < groups.stop))
        n_groups = groups.stop - groups.start
        if n_groups == cells.n_groups:
            range_cells = cells  # which has its grid cached
        else:
            range_cells = Cells(cells.exposure[cell_indices], cells.group[cell_indices] - groups.start, n_groups)
        yield groups, cell_indices, range_counts, range_cells


def estimate_offset_rates(totals: Floats, cells: Cells) -> Floats:
    """Return the offset model's rates Σ counts / Σ exposures, given the `totals` Σ counts; both are groups × genes."""
    return totals / np.bincount(cells.group, cells.exposure)[:, None]


def compute_pearson_scores(counts: Counts, cells: Cells, dispersion: float, clip: float | None) -> VariabilityScores:
    """Score each gene by the variance of the offset model's clipped Pearson residuals, within each group of `cells`.

    `dispersion` is φ for all genes. A `clip` of None means √n for a group of n cells.
    """
    results = []
    for _, _, range_counts, range_cells in iter_group_ranges(counts, cells, 4 * counts.shape[1] / SIMD_WIDTH):
        totals = compute_group_totals(range_counts, range_cells.group)
        residuals = PearsonResiduals(
            range_cells,
            rate=estimate_offset_rates(totals, range_cells),
            dispersion=np.full(totals.shape, dispersion),
            clip=compute_clip_limits(clip, np.bincount(range_cells.group)),
        )
        results.append((residuals.compute_variances(range_counts), totals))
    return VariabilityScores.from_batch_ranges(results)


def compute_deviance_scores(counts: Counts, cells: Cells) -> VariabilityScores:
    """Score each gene by its binomial deviance (Townes et al. 2019) per cell, within each group of `cells`.

    The exposures are the numbers of trials n. With h(y, n) = y log(y / n) + (n − y) log(1 − y / n), which is 0 for a
    zero, the deviance is 2 Σ h(y, n) − 2 h(Σ y, Σ n).
    """
    results = []
    for _, _, range_counts, range_cells in iter_group_ranges(counts, cells, 2 * counts.shape[1] / SIMD_WIDTH):
        compute_entry_logliks = partial(_compute_saturated_loglik, trials=range_cells.exposure)
        sums = compute_group_totals(range_counts, range_cells.group, get_nonzero_counts, compute_entry_logliks)
        totals, saturated_loglik = np.split(sums, 2)
        trials = np.bincount(range_cells.group, range_cells.exposure)[:, None]
        proportion = np.minimum(totals / trials, 1)
        null_loglik = xlogy(totals, proportion) + xlog1py((1 - proportion) * trials, -proportion)
        loglik_increase = saturated_loglik - null_loglik
        deviance = np.where(loglik_increase > _CANCELLATION_TOLERANCE * -null_loglik, 2 * loglik_increase, 0)
        results.append((deviance / np.bincount(range_cells.group)[:, None], totals))
    return VariabilityScores.from_batch_ranges(results)


def _compute_saturated_loglik(tile: Tile, *, trials: Floats) -> Floats:
    """Return y log(y / n) + (n − y) log(1 − y / n) for each non-zero y of `tile`, where n is its cell's `trials`."""
    entries = tile.counts
    tile_trials = trials[tile.cells]
    n = tile_trials.repeat(np.diff(entries.indptr)) if entries.is_csr else tile_trials[entries.indices]
    proportion = np.minimum(entries.data / n, 1 - np.finfo(np.float64).epsneg)
    return entries.data * np.log(proportion) + (n - entries.data) * np.log1p(-proportion)


def select_top_genes(scores: VariabilityScores, n_top: int, name_rank: Ints) -> GeneSelection:
    """Select up to `n_top` genes: those that are among the top `n_top` in the largest number of batches.

    Ties are broken by the median rank in those batches, then by the mean score, and then by `name_rank`, the rank of
    each gene's name. A gene whose scores are all 0 is never selected.
    """
    batch_ranks = np.full(scores.mean_squares.shape, np.inf, dtype=np.float32)
    for batch, batch_scores in enumerate(scores.mean_squares):
        order = np.lexsort((name_rank, make_descending_sort_key(batch_scores)))
        top_genes = order[: min(n_top, np.count_nonzero(batch_scores))]
        batch_ranks[batch, top_genes] = np.arange(len(top_genes))
    batch_ranks.sort(axis=0)
    n_batches = np.isfinite(batch_ranks).sum(axis=0)
    genes = np.arange(len(name_rank))
    median_rank = (batch_ranks[(n_batches - 1) // 2, genes] + batch_ranks[n_batches // 2, genes]) / 2

    order = np.lexsort((name_rank, make_descending_sort_key(scores.batch_average), median_rank, -n_batches))
    top_genes = order[: min(n_top, np.count_nonzero(n_batches))]
    rank = np.full(len(genes), np.nan)
    rank[top_genes] = np.arange(len(top_genes))
    return GeneSelection(rank, n_batches)
