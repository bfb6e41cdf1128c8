"""Plots of a fit's residuals: their variance, their quantiles, and their correlation between genes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import betaincinv, ndtr, ndtri

from umifit._core.diagnostics.gene_diagnostics import GeneDiagnostics
from umifit._core.diagnostics.io import (
    ResidualSubset,
    find_most_expressed_genes,
    load_or_compute_correlation,
    load_or_compute_diagnostics,
)
from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.storage import columns
from umifit._core.storage.accessors import Key, resolve_accessors
from umifit._core.utils.arrays import Floats, Ints, Seed
from umifit._core.utils.validation import validate_positive_integer
from umifit._docs import add_shared_docs
from umifit._mixture.io.storage import load_gene_fit_or_mixture

from . import _utils
from ._point_labels import annotate_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VARIANCE_LABEL = "Variance of Pearson residuals"
_MAX_CATEGORICAL_LEVELS = 12  # a numeric column with at most this many distinct values is treated as categorical
_N_QQ_GENES = 200
_MAX_QQ_CELLS = 2000
_MAX_QQ_POINTS = 400  # for each curve
_N_ANNOTATED_GENES = 6
_MIN_CORRELATION_COLOR_LIMIT = 0.2  # keeps correlations that are only noise pale


@add_shared_docs
def residuals(
    adata: AnnData, model: str | None = None, *, by: Key = "mean", group: object = None, ax: Axes | None = None
) -> Axes:
    """Plot the variance of the Pearson residuals of each gene or each cell, which is near 1 if the model fits.

    Parameters
    ----------
    adata
        Holds the counts and the fit.
    $model
    by
        `"mean"` shows genes against their mean count, and labels the rejected genes of highest variance. `"depth"`
        shows cells against their size factor. The name of an `.obs` column shows cells against that column; a
        categorical one gives a box plot for each level, with the mean, the central 50% and the central 90%.
    $group
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.residuals(adata, by="depth")
    """
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    fitted_mask = fit.cell_selection.fitted_mask
    # Checked before accessors become names, because A.obs["depth"] is a column and not the option "depth".
    is_option = isinstance(by, str) and by in {"mean", "depth"}
    by = resolve_accessors(adata, "by", by)
    covariate = None if is_option else columns.get_column(adata, "obs", by, "by")[fitted_mask]
    gene_diagnostics, cell_variances = load_or_compute_diagnostics(fit)
    title = _utils.format_fit_title(fit)
    if covariate is None:
        if by == "mean":
            return draw_gene_residual_variances(fit, gene_diagnostics, ax, title)
        return draw_variance_by_size_factor(fit, cell_variances, ax, title)
    if pd.api.types.is_numeric_dtype(covariate) and covariate.nunique() > _MAX_CATEGORICAL_LEVELS:
        x = covariate.to_numpy(np.float64, na_value=np.nan)
        return _draw_cell_residual_variances(x, cell_variances, ax, title, by, log_x=False)
    group_indices, labels = columns.encode_group_labels(
        adata, by, fitted_mask, missing_label=_utils.MISSING_GROUP_LABEL
    )
    ax = _utils.get_axes(ax)
    _utils.draw_box_plots(ax, cell_variances, group_indices, labels)
    ax.axvline(1, **_utils.REFERENCE_LINE_STYLE)
    return _utils.label_axes(ax, title, f"{_VARIANCE_LABEL} in a cell", by)


def draw_gene_residual_variances(
    fit: StoredFit, gene_diagnostics: GeneDiagnostics, ax: Axes | None, title: str
) -> Axes:
    """Draw each gene's residual variance against its mean count, marking the rejected genes, and return the axes."""
    is_shown = gene_diagnostics.residual_variance > 0
    mean = fit.mean_counts[is_shown]
    variance = gene_diagnostics.residual_variance[is_shown]
    is_rejected = gene_diagnostics.fit_padj[is_shown] < _utils.FALSE_DISCOVERY_RATE
    ax = _utils.get_axes(ax)
    ax.set(xscale="log", yscale="log")
    _utils.draw_flagged_points(ax, mean, variance, is_rejected, "rejected at 5% FDR")
    ax.axhline(1, **_utils.REFERENCE_LINE_STYLE)
    _utils.extend_y_axis_for_legend(ax)
    _utils.label_axes(ax, title, _utils.MEAN_COUNT_LABEL, _VARIANCE_LABEL, "upper left")
    labeled_indices = np.flatnonzero(is_rejected)[np.argsort(-variance[is_rejected])][:_N_ANNOTATED_GENES]
    annotate_points(ax, mean[labeled_indices], variance[labeled_indices], fit.gene_names[is_shown][labeled_indices])
    return ax


def draw_variance_by_size_factor(fit: StoredFit, cell_variances: Floats, ax: Axes | None, title: str) -> Axes:
    """Draw `cell_variances`, the residual variance of each cell of `fit`, against the size factors; return the axes."""
    return _draw_cell_residual_variances(fit.cells.exposure, cell_variances, ax, title, "Size factor", log_x=True)


def _draw_cell_residual_variances(
    x: Floats, cell_variances: Floats, ax: Axes | None, title: str, xlabel: str, *, log_x: bool
) -> Axes:
    """Draw each cell's residual variance against its covariate `x`, with the binned mean, and return the axes."""
    is_shown = np.isfinite(x) & (cell_variances > 0)
    ax = _utils.get_axes(ax)
    ax.set(xscale="log" if log_x else "linear", yscale="log")
    _utils.draw_scatter_or_density(ax, x[is_shown], cell_variances[is_shown])
    # The median would be below 1 in cells with a small library size, even under the true model.
    _utils.draw_binned_statistic(ax, x[is_shown], cell_variances[is_shown], "mean", "mean", log_x=log_x)
    ax.axhline(1, **_utils.REFERENCE_LINE_STYLE)
    return _utils.label_axes(ax, title, xlabel, _VARIANCE_LABEL, "upper right")


@add_shared_docs
def qq(
    adata: AnnData,
    model: str | None = None,
    *,
    genes: str | Sequence[str] | None = None,
    group: object = None,
    rng: Seed = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the randomized quantile residuals of up to 2,000 cells against normal quantiles, as a Q-Q plot.

    If the model fits, the residuals have a standard normal distribution. The band is a pointwise 95% interval.

    Parameters
    ----------
    adata
        Holds the counts and the fit.
    $model
    genes
        The genes to draw, each as one curve. By default the 200 most expressed genes are pooled, since the residuals of
        a rare gene mostly reflect the randomization.
    $group
    $rng
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.qq(adata, genes=["gene_0", "gene_1"])
    """
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    return draw_qq_plot(sample_quantile_residuals(fit, genes, rng), ax, _utils.format_fit_title(fit))


def sample_quantile_residuals(fit: StoredFit, genes: str | Sequence[str] | None, rng: Seed) -> list[tuple[str, Floats]]:
    """Return (label, randomized quantile residuals) for each of `genes`, in at most `_MAX_QQ_CELLS` cells of `fit`.

    If `genes` is None, return one pair that pools the most expressed genes. The same pass over the counts verifies that
    they match `fit`.
    """
    gene_indices = find_most_expressed_genes(fit, _N_QQ_GENES) if genes is None else fit.find_gene_indices(genes)
    subset = ResidualSubset.from_fit(fit, gene_indices, _MAX_QQ_CELLS, "quantile", rng)
    residual_matrix = subset.verify_counts().compute_residuals()
    if genes is None:
        return [(f"{len(gene_indices):,} most expressed genes", residual_matrix.ravel())]
    return list(zip(fit.gene_names[gene_indices], residual_matrix.T, strict=True))


def draw_qq_plot(labeled_residuals: list[tuple[str, Floats]], ax: Axes | None, title: str) -> Axes:
    """Draw a normal Q-Q curve for each (label, residuals) pair, with a 95% band for the first; return the axes."""
    ax = _utils.get_axes(ax)
    for curve_index, (label, values) in enumerate(labeled_residuals):
        sorted_values = np.sort(values[np.isfinite(values)])
        n_values = len(sorted_values)
        ranks = _select_qq_ranks(n_values)
        normal_quantiles = ndtri((ranks - 0.5) / n_values)
        if curve_index == 0:
            # The k-th smallest of n uniform variables has the distribution Beta(k, n + 1 − k).
            low = ndtri(betaincinv(ranks, n_values + 1 - ranks, 0.025))
            high = ndtri(betaincinv(ranks, n_values + 1 - ranks, 0.975))
            ax.fill_between(normal_quantiles, low, high, color="#dddddd", linewidth=0, label="95% band")
        color = _utils.PALETTE[curve_index % len(_utils.PALETTE)]
        ax.plot(normal_quantiles, sorted_values[ranks - 1], ".", markersize=3.5, color=color, label=label)
    ax.axline((0, 0), slope=1, **_utils.REFERENCE_LINE_STYLE)
    return _utils.label_axes(ax, title, "Normal quantile", "Quantile residual", "upper left")


def _select_qq_ranks(n_values: int) -> Ints:
    """Return at most `_MAX_QQ_POINTS` distinct ranks from 1 to `n_values`, evenly spaced in their normal quantiles."""
    ranks = np.round(n_values * ndtr(np.linspace(-5, 5, _MAX_QQ_POINTS)) + 0.5)
    return np.unique(np.clip(ranks, 1, n_values)).astype(int)[:n_values]  # the slice leaves none if `n_values` is 0


@add_shared_docs
def residual_correlation(
    adata: AnnData, model: str | None = None, *, n_genes: int = 40, group: object = None, ax: Axes | None = None
) -> Axes:
    """Plot a clustered heat map of the correlation between genes' residuals: the structure that the model omits.

    Parameters
    ----------
    adata
        Holds the counts and the fit.
    $model
    n_genes
        The number of genes to show: those most correlated with others, among the 200 most expressed.
    $group
    $ax

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.tl.fit_nb(uf.datasets.simulate_nb(), copy=True)
    >>> ax = uf.pl.residual_correlation(adata)
    """
    n_genes = validate_positive_integer("n_genes", n_genes)
    fit = load_gene_fit_or_mixture(adata, model).select_group(group)
    record = load_or_compute_correlation(fit)
    correlation = np.array(record["matrix"])
    np.fill_diagonal(correlation, np.nan)
    gene_indices = _select_correlated_genes(correlation, n_genes)
    correlation = correlation[np.ix_(gene_indices, gene_indices)]
    gene_names = np.asarray(record["genes"])[gene_indices]

    ax = _utils.get_axes(ax, scale=1.5)
    color_limit = max(np.nanmax(np.abs(correlation)), _MIN_CORRELATION_COLOR_LIMIT)
    image = ax.imshow(correlation, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, shrink=0.6, label="Correlation of residuals")
    _utils.set_tick_labels(ax.xaxis, gene_names, rotation=90)
    _utils.set_tick_labels(ax.yaxis, gene_names)
    return _utils.label_axes(ax, f"{_utils.format_fit_title(fit)}: {record['n_cells']:,} cells", "", "")


def _select_correlated_genes(correlation: Floats, n_genes: int) -> Ints:
    """Return the indices of the `n_genes` genes with the largest sums of squared correlations, in dendrogram order.

    `correlation` has shape (genes, genes), with NaN on its diagonal. The clustering uses average linkage.
    """
    from scipy.cluster import hierarchy

    gene_indices = np.argsort(-np.nansum(correlation**2, axis=1), kind="stable")[:n_genes]
    if len(gene_indices) < 2:
        raise ValueError(
            f"Correlations need at least two genes with counts, but the fit has {len(correlation):,} and "
            f"n_genes={n_genes}. Fit more genes, or raise n_genes."
        )
    distances = 1 - correlation[np.ix_(gene_indices, gene_indices)][np.triu_indices(len(gene_indices), 1)]
    linkage = hierarchy.linkage(distances.clip(0), "average", optimal_ordering=True)
    return gene_indices[hierarchy.leaves_list(linkage)]
