"""Histograms of single genes' counts, with the predictions of the stored fits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from umifit._core.diagnostics.predictive import compute_expected_histogram
from umifit._core.fits.io.storage import iter_non_stale_fits, list_fit_keys
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.storage import columns
from umifit._core.utils.arrays import Bools, Floats
from umifit._mixture.io.storage import load_gene_fit_or_mixture

from . import _utils

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_HISTOGRAM_BINS = 40
_MAX_GENES = 60
_LINE_STYLES = ("-", "--", ":", "-.")  # models that agree would otherwise hide each other
_MIN_DATA_HEIGHT = 0.5  # the fraction of the axes' height that a long legend still leaves to the data
_LEGEND_MARGIN = 0.03  # of the axes' height, which the figure's layout may still reduce after the legend is measured


def gene_fit(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    model: str | Sequence[str] | None = None,
    group: object = None,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Plot the histogram of a gene's counts, with the histogram that each stored fit predicts for the same cells.

    The y-axis has a square root scale, on which the sampling noise is about equally large in every bar.

    Parameters
    ----------
    adata
        Holds the counts and the fits.
    genes
        One gene's name, which gives an Axes, or up to 60 names, which give a Figure.
    model
        The keys of the fits or mixtures to draw; by default all fits that are not stale. Only the cells that are in all
        of them are shown.
    group
        The label of one group of the fits that were made with `groupby`, or of one cluster of a mixture.
    ax
        The axes to draw a single gene on; by default those of a new figure.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_telegraph(), copy=True)
    >>> uf.tl.fit_telegraph(adata)
    >>> ax = uf.pl.gene_fit(adata, "gene_0")
    """
    fits, cell_mask = _load_comparable_fits(adata, model, group)
    names = columns.to_unique_list(genes)
    if not 0 < len(names) <= _MAX_GENES:
        raise ValueError(f"genes must have from 1 to {_MAX_GENES} names, not {len(names):,}.")
    gene_indices = [index for name in names for index in _find_var_indices(fits, name)]
    if ax is not None and len(gene_indices) > 1:
        raise ValueError(
            f"ax= shows one gene, but genes selects {len(gene_indices):,}. Call once for each gene, or omit ax=."
        )

    counts = _read_gene_counts(fits, np.isin(np.arange(adata.n_vars), gene_indices), cell_mask)
    if len(gene_indices) == 1:
        (index,) = gene_indices
        return _draw_gene_histogram(fits, index, counts[index], cell_mask, _utils.get_axes(ax), show_legend=True)
    figure, axes = _utils.create_wrapped_subplots(len(gene_indices), 0.85)
    for index, gene_ax in zip(gene_indices, axes, strict=True):
        _draw_gene_histogram(fits, index, counts[index], cell_mask, gene_ax, show_legend=gene_ax is axes[0])
    return figure


def _load_comparable_fits(
    adata: AnnData, model: str | Sequence[str] | None, group: object
) -> tuple[list[StoredFit], Bools]:
    """Return the fits that `model` names, by default all that are not stale, and the mask of their common cells.

    Fits that have groups are restricted to `group`. All fits must be of the same layer, and have cells in common.
    """
    if model is None:
        fits = list(iter_non_stale_fits(adata, list_fit_keys(adata)))
    else:
        fits = [load_gene_fit_or_mixture(adata, key) for key in columns.to_unique_list(model)]
    if not fits:
        fits = [load_gene_fit_or_mixture(adata, None)]
    if any(fit.cell_selection.group_labels is not None for fit in fits):
        fits = [fit if fit.cell_selection.group_labels is None else fit.select_group(group) for fit in fits]
    else:
        fits = [fit.select_group(group) for fit in fits]  # raises unless `group` is None
    cell_mask = np.logical_and.reduce([fit.cell_selection.fitted_mask for fit in fits])
    if not cell_mask.any() or len({fit.layer for fit in fits}) > 1:
        raise ValueError(
            f"The fits {[fit.key for fit in fits]} are of different cells or layers. Choose among them with model=."
        )
    return fits, cell_mask


def _find_var_indices(fits: list[StoredFit], name: str) -> list[int]:
    """Return the indices in `adata.var` of the genes called `name`, in the first of `fits` with estimates for one."""
    # If no fit has the gene, the first fit raises the error that explains why.
    fit = next((fit for fit in fits if name in fit.gene_names[fit.usable_gene_mask]), fits[0])
    return np.flatnonzero(fit.gene_mask)[fit.find_gene_indices(name)].tolist()


def _read_gene_counts(fits: list[StoredFit], gene_mask: Bools, cell_mask: Bools) -> dict[int, Floats]:
    """Return the counts of each gene of `gene_mask` in the cells of `cell_mask`, by the gene's index in `adata.var`.

    Raise if the genes' total counts differ from those of any of `fits`.
    """
    counts_by_gene: dict[int, Floats] = {}
    for fit in fits:
        subset_fit = fit.select_genes(gene_mask[fit.gene_mask])
        if not subset_fit.gene_mask.any():
            continue
        counts = subset_fit.get_counts(verify=False).to_sparse().toarray()
        subset_fit.verify_gene_totals(np.nansum(counts, axis=0))
        selected_counts = counts[cell_mask[subset_fit.cell_selection.fitted_mask]]
        counts_by_gene |= zip(np.flatnonzero(subset_fit.gene_mask).tolist(), selected_counts.T, strict=True)
    return counts_by_gene


def _draw_gene_histogram(
    fits: list[StoredFit], gene_index: int, counts: Floats, cell_mask: Bools, ax: Axes, *, show_legend: bool
) -> Axes:
    """Draw one gene's observed histogram, and the expected histogram under each of `fits` that has it; return `ax`.

    `gene_index` is the gene's index in `adata.var`. `counts` holds its counts in the cells of `cell_mask`, with NaN for
    those not observed.
    """
    n_common_cells = len(counts)
    is_observed = np.isfinite(counts)
    observed_mask = cell_mask.copy()
    observed_mask[cell_mask] = is_observed
    counts = counts[is_observed]

    edges = _compute_bin_edges(counts)
    bin_width = edges[1] - edges[0]
    bin_centers = edges[:-1] + (bin_width - 1) / 2
    histogram, _ = np.histogram(counts, edges - 0.5)
    ax.set_yscale("function", functions=(lambda y: np.sqrt(np.maximum(y, 0)), np.square))
    ax.stairs(histogram, edges - 0.5, fill=True, color="#d4d4d4", label="observed")
    max_heights = histogram.astype(np.float64)
    for fit_index, fit in enumerate(fits):
        single_gene_fit = fit.select_genes(np.flatnonzero(fit.gene_mask) == gene_index)
        if not single_gene_fit.usable_gene_mask.any():
            continue
        observed_cells = fit.cells[observed_mask[fit.cell_selection.fitted_mask]]
        expected = compute_expected_histogram(single_gene_fit.model, observed_cells, edges)
        label = _utils.format_fit_title(fit)
        if len(fit.cells) > n_common_cells:
            label += f" (fitted to {len(fit.cells):,} cells)"
        color = _utils.PALETTE[fit_index % len(_utils.PALETTE)]
        line_style = _LINE_STYLES[fit_index % len(_LINE_STYLES)]
        ax.plot(bin_centers, expected, color=color, linestyle=line_style, linewidth=1.7, label=label)
        max_heights = np.fmax(max_heights, expected)
    ax.set_ylim(0, 1.15 * ax.dataLim.y1)

    n_beyond_axis = len(counts) - histogram.sum()
    note = f", {n_beyond_axis:,} beyond the axis" if n_beyond_axis else ""
    title = f"{fits[0].adata.var_names[gene_index]} ({len(counts):,} cells{note})"
    ylabel = "Cells" if bin_width == 1 else f"Cells per {bin_width:,.0f} counts"
    _utils.label_axes(ax, title, "Count", ylabel, "upper right" if show_legend else None)
    _extend_y_axis_below_legend(ax, bin_centers, max_heights)
    _set_histogram_ticks(ax)
    return ax


def _compute_bin_edges(counts: Floats) -> Floats:
    """Return equally spaced integer edges, from 0, of about `_MAX_HISTOGRAM_BINS` bins or fewer for `counts`.

    Extreme outliers lie beyond the last edge, since they would compress all other counts into one bin.
    """
    outlier_threshold = 2 * np.quantile(np.r_[counts, 0], 0.998) + 5
    upper_limit = min(counts.max(initial=0), outlier_threshold) + 1
    bin_width = np.ceil((upper_limit + 1) / _MAX_HISTOGRAM_BINS)
    return np.arange(0, upper_limit + bin_width + 1, bin_width)


def _set_histogram_ticks(ax: Axes) -> None:
    """Set integer x-ticks on `ax`, and y-ticks at 0 and at 1, 2 and 5 times powers of ten within its y-limits."""
    _, y_max = ax.get_ylim()
    min_tick = y_max / 115  # the labels of lower ticks would overlap
    ticks = np.outer(10 ** np.arange(10), [1, 2, 5]).ravel()
    ax.set_yticks([0, *ticks[(ticks > min_tick) & (ticks < y_max)]])
    ax.locator_params(axis="x", integer=True, nbins=7)


def _extend_y_axis_below_legend(ax: Axes, bin_centers: Floats, max_heights: Floats) -> None:
    """Raise the limit of the square root y-axis of `ax` until its legend, if any, is above the bars and the curves.

    `max_heights` holds the highest value of a bar or a curve at each of `bin_centers`.
    """
    legend = ax.get_legend()
    if legend is None:
        return
    legend_box = legend.get_window_extent()
    legend_left, _ = ax.transData.inverted().transform(legend_box.min)
    first_covered_bin = max(int(np.searchsorted(bin_centers, legend_left)) - 1, 0)
    free_fraction = max((legend_box.y0 - ax.bbox.y0) / ax.bbox.height - _LEGEND_MARGIN, _MIN_DATA_HEIGHT)
    _, y_max = ax.get_ylim()
    ax.set_ylim(0, max(y_max, float(max_heights[first_covered_bin:].max()) / free_fraction**2))
