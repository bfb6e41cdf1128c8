"""The figure that summarizes the diagnostics of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._core.diagnostics.gene_diagnostics import GeneDiagnostics
from umifit._core.diagnostics.io import load_or_compute_correlation, load_or_compute_diagnostics
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.utils.arrays import Floats, Ints, Seed
from umifit._docs import add_shared_docs
from umifit._mixture.io.storage import load_gene_fit_or_mixture

from . import _utils
from ._genes import draw_zero_fractions
from ._residuals import (
    draw_gene_residual_variances,
    draw_qq_plot,
    draw_variance_by_size_factor,
    sample_quantile_residuals,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SIGNIFICANCE_LEVEL = 0.05
_MIN_GENES_PER_BIN = 40
_MAX_BINS = 12


@add_shared_docs
def diagnostics(adata: AnnData, model: str | None = None, *, group: object = None, rng: Seed = None) -> Figure:
    """Plot the goodness of fit of a model: the title counts the rejected genes, and six subplots show the causes.

    In each subplot, a model that fits follows the dashed line.

    Parameters
    ----------
    adata
        Holds the counts and the fit. If :func:`umifit.tl.diagnose` has stored no results, they are computed.
    $model
    $group
    $rng

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> uf.tl.diagnose(adata)
    >>> figure = uf.pl.diagnostics(adata)
    """
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    quantile_residuals = sample_quantile_residuals(fit, None, rng)
    gene_diagnostics, cell_variances = load_or_compute_diagnostics(fit)

    figure, (rejection_ax, variance_ax, zeros_ax, qq_ax, size_factor_ax, eigenvalue_ax) = _utils.create_subplots(2, 3)
    _draw_rejection_rates(fit, gene_diagnostics, rejection_ax)
    draw_gene_residual_variances(fit, gene_diagnostics, variance_ax, "Is each gene's variance right?")
    draw_zero_fractions(fit, gene_diagnostics, zeros_ax, "Are there too many zeros?")
    draw_qq_plot(quantile_residuals, qq_ax, "Are the tails right?")
    draw_variance_by_size_factor(fit, cell_variances, size_factor_ax, "Is library size accounted for?")
    _draw_eigenvalues(fit, eigenvalue_ax)

    n_tested = np.isfinite(gene_diagnostics.fit_padj).sum()
    n_rejected = (gene_diagnostics.fit_padj < _utils.FALSE_DISCOVERY_RATE).sum()
    summary = f"{n_rejected:,} of {n_tested:,} genes ({n_rejected / max(n_tested, 1):.1%}) do not fit at 5% FDR"
    title = f"{_utils.format_fit_title(fit)}: {summary}, in {len(fit.cells):,} cells"
    figure.suptitle(title, fontweight="bold", parse_math=False)
    return figure


def _draw_rejection_rates(fit: StoredFit, gene_diagnostics: GeneDiagnostics, ax: Axes) -> None:
    """Draw the percentage of genes that each test of fit rejects at p < 0.05, in bins of the mean count."""
    mean_counts = fit.mean_counts
    bins = _bin_genes_by_mean(mean_counts, np.flatnonzero(np.isfinite(gene_diagnostics.fit_pvalue)))
    bin_centers = [np.median(mean_counts[gene_indices]) for gene_indices in bins]
    pvalues_by_test = {
        "overall fit": gene_diagnostics.fit_pvalue,
        "excess zeros": gene_diagnostics.zeros_pvalue,
        "heavy tail": gene_diagnostics.tail_pvalue,
        "trend with library size": gene_diagnostics.depth_pvalue,
    }
    ax.set_xscale("log")
    for (label, pvalues), color in zip(pvalues_by_test.items(), ("black", *_utils.PALETTE), strict=False):
        if np.isfinite(pvalues).any():
            percentages = [100 * np.mean(pvalues[gene_indices] < _SIGNIFICANCE_LEVEL) for gene_indices in bins]
            ax.plot(bin_centers, percentages, "o-", color=color, markersize=3, linewidth=1.3, label=label)
    ax.axhline(100 * _SIGNIFICANCE_LEVEL, label="nominal rate", **_utils.REFERENCE_LINE_STYLE)
    _, y_max = ax.get_ylim()
    ax.set_ylim(0, np.clip(1.3 * y_max, 20, 103))
    _utils.label_axes(ax, "Which tests reject, and where?", _utils.MEAN_COUNT_LABEL, "Genes with p < 0.05 (%)")


def _bin_genes_by_mean(mean_counts: Floats, gene_indices: Ints) -> list[Ints]:
    """Split `gene_indices` into log-spaced bins of their `mean_counts`, and return the indices in each bin.

    Adjacent bins are merged until each has `_MIN_GENES_PER_BIN` genes, or only one bin is left.
    """
    sorted_indices = gene_indices[np.argsort(mean_counts[gene_indices])]
    means = mean_counts[sorted_indices]
    inner_edges = np.geomspace(means.min(initial=1), means.max(initial=1), _MAX_BINS + 1)[1:-1]
    bin_starts = [0]
    for start in means.searchsorted(inner_edges):
        if min(start - bin_starts[-1], len(means) - start) >= _MIN_GENES_PER_BIN:
            bin_starts.append(start)
    return [indices for indices in np.split(sorted_indices, bin_starts[1:]) if len(indices)]


def _draw_eigenvalues(fit: StoredFit, ax: Axes) -> None:
    """Draw the leading eigenvalues of the residual correlation matrix of `fit`, with those of independent genes."""
    correlation = load_or_compute_correlation(fit)
    ranks = np.arange(1, len(correlation["eigenvalues"]) + 1)
    label = f"{len(correlation['genes']):,} most expressed genes"
    ax.plot(ranks, correlation["eigenvalues"], "o", color=_utils.BLUE, markersize=4, label=label)
    ax.plot(ranks, correlation["null_eigenvalues"], label="independent genes", **_utils.REFERENCE_LINE_STYLE)
    _, y_max = ax.get_ylim()
    ax.set_ylim(0, max(y_max, 3))
    ax.set_xticks(ranks[(ranks == 1) | (ranks % 5 == 0)])
    _utils.label_axes(ax, "Do genes vary together?", "Component", "Eigenvalue of residual correlation", "upper right")
