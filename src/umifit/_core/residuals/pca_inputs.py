"""The genes, counts and residuals that enter a PCA, for the offset model or for a stored fit."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from umifit._core.counts.counts import Counts
from umifit._core.fits.io.inputs import FitInputs
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.models.nb import NegativeBinomial
from umifit._core.summaries.totals import compute_group_totals
from umifit._core.utils.arrays import Bools

from .pearson import PearsonResiduals
from .residuals import ResidualSpec
from .variable_genes import compute_clip_limits, estimate_offset_rates

logger = logging.getLogger("umifit")


@dataclass(frozen=True)
class PcaInputs:
    """The arguments of a PCA."""

    gene_mask: Bools  # among all genes: those that are decomposed
    counts: Counts  # of the fitted cells and those genes
    residuals: PearsonResiduals | ResidualSpec  # of `counts`


def replace_fit_dispersion(fit: StoredFit, dispersion: float) -> StoredFit:
    """Return a copy of `fit` with one `dispersion` for all genes; raise unless it is Poisson or negative binomial."""
    if not isinstance(fit.model, NegativeBinomial):
        raise ValueError(
            f"dispersion={dispersion!r} requires a Poisson or negative binomial fit, and model={fit.key!r} is neither. "
            "Omit dispersion."
        )
    return replace(fit, model=replace(fit.model, dispersion=np.full(fit.model.mean.shape, dispersion)))


def prepare_pca_inputs(
    inputs: FitInputs, requested_genes: Bools, fit: StoredFit | None, dispersion: float | None, clip: float | None
) -> PcaInputs:
    """Read the counts of `requested_genes` (a mask over all genes), and define their clipped Pearson residuals.

    The model is `fit`, or if that is None the offset model with `dispersion`. A `clip` of None means √n for n cells.
    Genes that are not in `inputs`, or have no counts or no estimates, are excluded; raise ValueError if none is left.
    """
    cells = inputs.cell_selection.cells
    is_requested = requested_genes[inputs.gene_mask]
    counts = inputs.counts.select(genes=is_requested).to_cell_major().materialize()
    totals = compute_group_totals(counts, np.zeros(len(cells), dtype=np.int64))
    has_counts = totals[0] > 0
    clip_limits = compute_clip_limits(clip, np.full(cells.n_groups, len(cells)))
    residuals: PearsonResiduals | ResidualSpec
    if fit is None:
        is_usable = has_counts
        rate = estimate_offset_rates(totals[:, is_usable], cells)
        residuals = PearsonResiduals(cells, rate, np.full(rate.shape, dispersion), clip_limits)
    else:
        fit = fit.select_genes(is_requested)
        fit.verify_gene_totals(totals[0])
        is_usable = fit.usable_gene_mask
        n_excluded = np.count_nonzero(requested_genes & ~inputs.gene_mask) + np.count_nonzero(has_counts & ~is_usable)
        if n_excluded:
            logger.warning("Excluding %d gene(s) that have no estimates in the fit %r.", n_excluded, fit.key)
        spec = ResidualSpec(
            fit.select_genes(is_usable).model,
            cells,
            "pearson",
            float(clip_limits[0]),
            cell_hashes=np.zeros(len(cells), dtype=np.uint64),  # only quantile residuals use the hashes
            gene_hashes=np.zeros(is_usable.sum(), dtype=np.uint64),
        )
        residuals = spec.pearson_fast_path or spec
    if not is_usable.any():
        raise ValueError(
            "None of the genes selected for the PCA varies and has estimates. Check the selection in "
            "adata.var['highly_variable'], or mask_var."
        )
    gene_mask = requested_genes & inputs.gene_mask
    gene_mask[gene_mask] = is_usable
    return PcaInputs(gene_mask, counts.select(genes=is_usable), residuals)
