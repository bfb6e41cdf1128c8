"""Diagnostics of a stored fit: computing them for an AnnData, storing them and loading them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.residuals.residuals import ResidualKind, ResidualSpec
from umifit._core.storage import columns, keys
from umifit._core.storage.schema import STORED_KEYS, CorrelationRecord, DiagnosisRecord, serialize_fields
from umifit._core.storage.transaction import Changes
from umifit._core.summaries.totals import compute_gene_totals
from umifit._core.utils.arrays import Floats, Ints, Seed, make_index_mask
from umifit._core.utils.hashing import find_smallest_indices, hash_names

from . import correlation
from .gene_diagnostics import GeneDiagnostics
from .goodness_of_fit import FitDiagnostics, compute_diagnostics, summarize_residuals_by_sample


@dataclass(frozen=True)
class ResidualSubset:
    """The residuals of some genes in a random sample of the fitted cells, computed on demand."""

    fit: StoredFit
    gene_indices: Ints  # among the fit's genes
    cell_indices: Ints  # among the fitted cells
    counts: Counts  # all of the fit's counts; a pass over them caches the subset, which then needs no second pass
    compute_residuals: Callable[[], Floats]  # returns cells × genes, ordered as `cell_indices` and `gene_indices`

    @classmethod
    def from_fit(
        cls, fit: StoredFit, genes: Ints, n_cells: int, kind: ResidualKind, rng: Seed, n_jobs: int | None = None
    ) -> Self:
        """Select the `genes` (indices among the fit's) in up to `n_cells` random cells, without reading any counts.

        `rng` seeds the sample and any quantile residuals. Pearson residuals are clipped at √n for n sampled cells.
        """
        cell_hashes = hash_names(fit.adata.obs_names[fit.cell_selection.fitted_mask], rng)
        cell_indices = find_smallest_indices(cell_hashes, n_cells)
        cell_mask = make_index_mask(cell_indices, len(cell_hashes))
        gene_mask = make_index_mask(genes, len(fit.total_counts))
        clip = np.sqrt(len(cell_indices)) if kind == "pearson" else np.inf
        gene_hashes = hash_names(fit.gene_names, rng)
        spec = ResidualSpec(
            fit.model[:, gene_mask], fit.cells[cell_mask], kind, clip, cell_hashes[cell_mask], gene_hashes[gene_mask]
        )
        counts, get_subset_counts = fit.get_counts(n_jobs, verify=False).with_subset_cache(cell_mask, gene_mask)
        requested_order = np.ix_(cell_indices.argsort().argsort(), genes.argsort().argsort())
        return cls(fit, genes, cell_indices, counts, lambda: spec.to_array(get_subset_counts())[requested_order])

    def verify_counts(self) -> Self:
        """Check in one pass that the gene totals still match the fit's, and return `self`; else raise StaleFitError."""
        self.fit.verify_gene_totals(compute_gene_totals(self.counts))
        return self


def find_most_expressed_genes(fit: StoredFit, n_genes: int) -> Ints:
    """Return the indices, among the fit's genes, of up to `n_genes` fitted genes with the highest total counts.

    The highest comes first. Ties are broken by a hash of the name, so that the order of the genes has no effect.
    """
    candidates = np.flatnonzero(fit.usable_gene_mask)
    order = np.lexsort((hash_names(fit.gene_names, 0)[candidates], -fit.total_counts[candidates]))
    return candidates[order[:n_genes]]


def compute_diagnostics_changes(
    adata: AnnData, fit: StoredFit, groupby: str | None, rng: Seed, n_jobs: int | None
) -> Changes:
    """Diagnose `fit` in one pass, and return the changes that store the results of `tl.diagnose` in `adata`.

    `groupby` is an `.obs` column of samples to summarize, and `rng` seeds the residual correlation.
    """
    samples = None if groupby is None else columns.encode_group_labels(adata, groupby, fit.cell_selection.fitted_mask)
    subset = _select_correlation_subset(fit, rng, n_jobs)
    diagnostics = _diagnose_stored_fit(fit, subset.counts)
    correlation_record, standardized = _build_correlation_record(subset, rng)
    record: DiagnosisRecord = {"params": {"groupby": groupby}, "correlation": correlation_record}
    if samples is not None:
        sample_index, labels = samples
        table = summarize_residuals_by_sample(diagnostics, sample_index)
        table.insert(0, "sample", labels)
        effects = correlation.compute_sample_effects(standardized, sample_index[subset.cell_indices], len(labels))
        record["samples"] = table.assign(effect=effects)

    changes = _build_column_changes(fit, diagnostics)
    fit_record = {**fit.record, "diagnosis": record, "diagnosis_slots": changes.list_keys_by_slot()}
    return changes | Changes(uns={fit.key: fit_record})


def load_or_compute_diagnostics(fit: StoredFit) -> tuple[GeneDiagnostics, Floats]:
    """Return the diagnostics of the fit's genes and the residual variances of its cells.

    They are computed, and not stored, if none are stored or if `fit` is one group of a grouped fit.
    """
    adata = fit.adata
    varm_key = keys.format_diagnosis_key(fit.key)
    obs_key = keys.format_cell_variance_key(fit.key)
    if fit.has_all_groups and "diagnosis" in fit.record and varm_key in adata.varm and obs_key in adata.obs:
        stored_columns = np.asarray(adata.varm[varm_key])[fit.gene_mask].T
        gene_diagnostics = GeneDiagnostics(**dict(zip(STORED_KEYS["gene_diagnostics"], stored_columns, strict=True)))
        return gene_diagnostics, columns.get_numeric_column(adata, obs_key, "model")[fit.cell_selection.fitted_mask]
    diagnostics = _diagnose_stored_fit(fit, fit.get_counts(verify=False))
    return diagnostics.gene_diagnostics, diagnostics.cell_residual_variance


def load_or_compute_correlation(fit: StoredFit) -> CorrelationRecord:
    """Return the record of the fit's residual correlation.

    It is computed, and not stored, if none is stored, if its genes were renamed or dropped, or if `fit` is one group
    of a grouped fit.
    """
    if fit.has_all_groups and "diagnosis" in fit.record:
        stored = fit.record["diagnosis"]["correlation"]
        if pd.Index(stored["genes"]).isin(fit.gene_names).all():
            return stored
    subset = _select_correlation_subset(fit, rng=None, n_jobs=None).verify_counts()
    record, _ = _build_correlation_record(subset, rng=None)
    return record


def _diagnose_stored_fit(fit: StoredFit, counts: Counts) -> FitDiagnostics:
    """Compute the diagnostics of `fit` in one pass over `counts`; raise StaleFitError if their gene totals changed."""
    diagnostics = compute_diagnostics(counts, fit.cells, fit.model)
    fit.verify_gene_totals(diagnostics.gene_totals)
    return diagnostics


def _select_correlation_subset(fit: StoredFit, rng: Seed, n_jobs: int | None) -> ResidualSubset:
    """Select the Pearson residuals to correlate: those of the most expressed genes in a random sample of cells."""
    genes = find_most_expressed_genes(fit, correlation.N_CORRELATION_GENES)
    return ResidualSubset.from_fit(fit, genes, correlation.N_CORRELATION_CELLS, "pearson", rng, n_jobs)


def _build_correlation_record(subset: ResidualSubset, rng: Seed) -> tuple[CorrelationRecord, Floats]:
    """Return the record of the residual correlation in `subset`, and its standardized residuals (genes × cells)."""
    standardized = correlation.standardize_residuals(subset.compute_residuals())
    result = correlation.compute_residual_correlation(standardized, rng)
    record: CorrelationRecord = serialize_fields("correlation", result)
    record["genes"] = np.asarray(subset.fit.gene_names[subset.gene_indices], dtype=object)
    record["n_cells"] = len(subset.cell_indices)
    return record, standardized


def _build_column_changes(fit: StoredFit, diagnostics: FitDiagnostics) -> Changes:
    """Return the `.obs`, `.var` and `.varm` changes that store `diagnostics`.

    Cells and genes outside the fit get NaN, and selected cells with no counts get a residual variance of 0.
    """
    stored_columns = serialize_fields("gene_diagnostics", diagnostics.gene_diagnostics)
    gene_table = np.full((len(fit.gene_mask), len(stored_columns)), np.nan)
    gene_table[fit.gene_mask] = np.column_stack(list(stored_columns.values()))
    cell_variance = np.where(fit.cell_selection.obs_mask, 0, np.nan)
    cell_variance[fit.cell_selection.fitted_mask] = diagnostics.cell_residual_variance
    return Changes(
        obs={keys.format_cell_variance_key(fit.key): cell_variance},
        var={keys.format_column_name(fit.key, name): gene_table[:, i].copy() for i, name in enumerate(stored_columns)},
        varm={keys.format_diagnosis_key(fit.key): gene_table},
    )
