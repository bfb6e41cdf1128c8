"""Differential bursting: telegraph fits of a contrast's test and reference, and the table that compares them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from umifit._core.counts.counts import Counts
from umifit._core.models.base import Status, decode_enum_names
from umifit._core.models.telegraph import Telegraph
from umifit._core.numerics.pvalues import adjust_pvalues
from umifit._core.summaries.cells import Cells
from umifit._core.utils.arrays import Bools, Floats, Ints

from . import differences
from .differences import BurstDifference
from .fit import fit_telegraph_with_profiles
from .profile_likelihood import BURST_FREQUENCY, BURST_SIZE, THETA

MIN_REPLICATES = 2  # samples in each contrast group, for a test between samples


@dataclass(frozen=True)
class ContrastGroup:
    """The data of a contrast's test or reference."""

    counts: Counts  # of all cells and genes
    obs_mask: Bools  # the cells that belong to the contrast group


@dataclass(frozen=True)
class _ContrastGroupFits:
    """The fits of one contrast group: one for each combination of a `groupby` group and a sample that occurs in it."""

    group_codes: Ints  # by fit
    sample_codes: Ints  # by fit
    model: Telegraph  # fits × genes
    profile_curves: Floats  # fits × genes × (frequency, size) × (down, up) × roots × (θ, r)

    def __len__(self) -> int:
        return len(self.group_codes)

    def select_fits(self, mask: Bools) -> Self:
        """Return the fits for which `mask` is true."""
        indices = np.flatnonzero(mask)
        return type(self)(
            self.group_codes[indices], self.sample_codes[indices], self.model[indices], self.profile_curves[indices]
        )


def run_bursting_tests(
    contrast_groups: list[ContrastGroup],
    exposure: Floats,
    gene_mask: Bools,
    copies: Floats,
    *,
    group_codes: Ints,
    sample_codes: Ints | None,
) -> pd.DataFrame:
    """Fit the test and the reference in `contrast_groups`, and compare their burst frequencies and sizes.

    `exposure`, `group_codes` and `sample_codes` are by cell, and `copies` is by gene of `gene_mask`. The codes are
    consecutive from 0. With `sample_codes` the tests are between per-sample fits; with None they are likelihood-ratio
    tests over cells. Return the fold changes, p-values and status, with a row for each group and gene, in that order.
    """
    by_sample = sample_codes is not None
    target_roots = differences.STANDARD_ERROR_ROOT if by_sample else differences.PROFILE_ROOTS
    if sample_codes is None:
        sample_codes = np.zeros_like(group_codes)
    n_samples = sample_codes.max() + 1
    combined_codes = group_codes * n_samples + sample_codes
    fits = []
    for contrast_group in contrast_groups:
        obs_mask = contrast_group.obs_mask
        fit_codes, fit_indices = np.unique(combined_codes[obs_mask], return_inverse=True)
        counts = contrast_group.counts.select(cells=obs_mask, genes=gene_mask)
        cells = Cells(exposure[obs_mask], fit_indices, len(fit_codes))
        model, curves = fit_telegraph_with_profiles(counts, cells, target_roots, copies)
        fits.append(_ContrastGroupFits(fit_codes // n_samples, fit_codes % n_samples, model, curves))

    tables = []
    for group in range(group_codes.max() + 1):
        test, reference = (fit.select_fits(fit.group_codes == group) for fit in fits)
        tables.append(_build_result_table(*_compare_fits(test, reference, by_sample=by_sample)))
    return pd.concat(tables, ignore_index=True)


def _compare_fits(
    test: _ContrastGroupFits, reference: _ContrastGroupFits, *, by_sample: bool
) -> tuple[BurstDifference, np.ndarray]:
    """Return the differences between the `test` and `reference` fits of one `groupby` group, and each gene's status.

    If `by_sample` and at least half of the samples of each are shared, those are paired and the others are excluded.
    """
    shared_samples = np.intersect1d(test.sample_codes, reference.sample_codes)
    paired = by_sample and len(shared_samples) >= max(MIN_REPLICATES, len(test) / 2, len(reference) / 2)
    if paired:
        test = test.select_fits(np.isin(test.sample_codes, shared_samples))
        reference = reference.select_fits(np.isin(reference.sample_codes, shared_samples))

    if min(len(test), len(reference)) < (MIN_REPLICATES if by_sample else 1):
        n_genes = test.profile_curves.shape[1]
        difference = BurstDifference(*np.full((len(BurstDifference._fields), n_genes, 2), np.nan))
        return difference, np.full(n_genes, "too_few_samples" if by_sample else "absent", dtype=object)

    models = [test.model, reference.model]
    curves = [test.profile_curves, reference.profile_curves]
    estimates = [differences.compute_log_burst_estimates(model) for model in models]
    if by_sample:
        intervals = [curve[..., 0, THETA] for curve in curves]
        difference = differences.compare_sample_estimates(estimates, intervals, paired=paired)
    else:
        difference = differences.compare_profile_likelihoods(np.concatenate(estimates), np.concatenate(curves))
    return difference, _determine_test_status(models, difference)


def _determine_test_status(models: list[Telegraph], difference: BurstDifference) -> np.ndarray:
    """Return each gene's status name: "ok", or the reason why `difference` has no estimate.

    That is the fit's status if one of `models` (test and reference) has no fit of the gene, and else "not_identified".
    """
    status = np.where(np.isfinite(difference.estimate).all(axis=1), Status.ok.name, "not_identified").astype(object)
    for model in models:
        has_no_fit = ~model.is_fitted.any(axis=0)
        status[has_no_fit] = decode_enum_names(model.status.max(axis=0), Status)[has_no_fit]
    return status


def _build_result_table(difference: BurstDifference, status: np.ndarray) -> pd.DataFrame:
    """Return a row for each gene, with the log2 fold changes, their intervals, raw and adjusted p-values and status."""
    columns: dict[str, np.ndarray] = {}
    for prefix, quantity in (("frequency", BURST_FREQUENCY), ("size", BURST_SIZE)):
        pvalue = difference.pvalue[:, quantity]
        columns |= {
            f"{prefix}_log2FoldChange": difference.estimate[:, quantity] / np.log(2),
            f"{prefix}_log2FoldChange_low": difference.low[:, quantity] / np.log(2),
            f"{prefix}_log2FoldChange_high": difference.high[:, quantity] / np.log(2),
            f"{prefix}_pvalue": pvalue,
            f"{prefix}_padj": adjust_pvalues(pvalue.copy()),
        }
    return pd.DataFrame(columns | {"status": status})
