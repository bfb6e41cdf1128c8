"""MA and volcano plots of a test for differential expression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import columns, keys
from umifit._core.storage.schema import ResultsRecord
from umifit._core.utils.arrays import Floats
from umifit._core.utils.messages import format_suggestion

from . import _utils
from ._differential_axes import NORMALIZED_MEAN_LABEL, GroupSubplot, create_group_subplots, load_expression_results
from ._point_labels import annotate_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIN_PVALUE = np.finfo(np.float64).tiny  # replaces p-values that underflow to 0, whose logarithm cannot be drawn


def ma(
    adata: AnnData,
    key: str = keys.DIFFERENTIAL_EXPRESSION_KEY,
    *,
    group: object = None,
    alpha: float = _utils.FALSE_DISCOVERY_RATE,
    n_labels: int = 0,
    genes: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Plot each gene's log fold change, shrunk if available, against its mean count, with a subplot for each group.

    Parameters
    ----------
    adata
        Holds the results of :func:`umifit.tl.differential_expression`.
    key
        The `key_added` of those results.
    group
        The label of the group to show; by default all tested groups. Several groups give a Figure.
    alpha
        The false discovery rate below which genes are colored.
    n_labels
        The number of significant genes to label, in order of p-value. A label that does not fit is omitted.
    genes
        The genes to label instead.
    ax
        The axes to draw a single group on; by default those of a new figure.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(6, 200, mean=50)
    >>> adata.obs["condition"] = list("aaabbb")
    >>> table = uf.tl.differential_expression(adata, "~ condition", ("condition", "b", "a"), sample_key=None)
    >>> ax = uf.pl.ma(adata)
    """
    record = _load_single_contrast_results(adata, key, genes, alpha)
    subplots, axes_or_figure = create_group_subplots(record, group, ax)
    coordinates = []
    for subplot in subplots:
        mean = subplot.table["baseMean"].to_numpy()
        log_fold_change, ylabel = _get_fold_changes_and_label(subplot.table)
        subplot.ax.set_xscale("log")
        subplot.ax.axhline(0, **_utils.REFERENCE_LINE_STYLE)
        _draw_genes_by_significance(subplot, mean, log_fold_change, alpha)
        _utils.label_axes(subplot.ax, subplot.title, NORMALIZED_MEAN_LABEL, ylabel, _utils.LEGEND_ABOVE)
        coordinates.append((mean, log_fold_change))
    _annotate_genes(subplots, coordinates, alpha, n_labels, genes)
    return axes_or_figure


def volcano(
    adata: AnnData,
    key: str = keys.DIFFERENTIAL_EXPRESSION_KEY,
    *,
    group: object = None,
    alpha: float = _utils.FALSE_DISCOVERY_RATE,
    n_labels: int = 10,
    genes: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes | Figure:
    """Plot each gene's p-value against its log fold change, shrunk if available, with a subplot for each group.

    Parameters
    ----------
    adata
        Holds the results of :func:`umifit.tl.differential_expression`.
    key
        The `key_added` of those results.
    group
        The label of the group to show; by default all tested groups. Several groups give a Figure.
    alpha
        The false discovery rate below which genes are colored.
    n_labels
        The number of significant genes to label, in order of p-value. A label that does not fit is omitted.
    genes
        The genes to label instead.
    ax
        The axes to draw a single group on; by default those of a new figure.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_nb(6, 200, mean=50)
    >>> adata.obs["condition"] = list("aaabbb")
    >>> table = uf.tl.differential_expression(adata, "~ condition", ("condition", "b", "a"), sample_key=None)
    >>> ax = uf.pl.volcano(adata)
    """
    record = _load_single_contrast_results(adata, key, genes, alpha)
    subplots, axes_or_figure = create_group_subplots(record, group, ax)
    coordinates = []
    for subplot in subplots:
        log_fold_change, xlabel = _get_fold_changes_and_label(subplot.table)
        neg_log_pvalue = -np.log10(np.maximum(subplot.table["pvalue"].to_numpy(), _MIN_PVALUE))
        _draw_genes_by_significance(subplot, log_fold_change, neg_log_pvalue, alpha)
        x_max = 1.15 * np.abs(log_fold_change).max(initial=0.1)
        subplot.ax.set(xlim=(-x_max, x_max), ylim=(0, 1.1 * neg_log_pvalue.max(initial=1)))
        _utils.label_axes(subplot.ax, subplot.title, xlabel, "−log₁₀ p", _utils.LEGEND_ABOVE)
        coordinates.append((log_fold_change, neg_log_pvalue))
    _annotate_genes(subplots, coordinates, alpha, n_labels, genes)
    return axes_or_figure


def _load_single_contrast_results(
    adata: AnnData, key: str, genes: str | Sequence[str] | None, alpha: float
) -> ResultsRecord:
    """Return the differential expression record `uns[key]`, after validating the arguments of a plot of it.

    The test must have one contrast, `genes` must be in its table, and `alpha` must be between 0 and 1.
    """
    record = load_expression_results(adata, key)
    if len(record["params"]["weights"]) > 1:
        raise ValueError(f"key={key!r} is a joint test, which has no fold change to plot. Test one contrast.")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be a false discovery rate between 0 and 1, not {alpha!r}.")
    gene_names = pd.Index(record["table"]["gene"].unique())
    requested_genes = [] if genes is None else columns.to_unique_list(genes)
    for name in requested_genes:
        if name not in gene_names:
            raise KeyError(f"{name!r} is not a gene of the results {key!r}. {format_suggestion(name, gene_names)}")
    return record


def _get_fold_changes_and_label(table: pd.DataFrame) -> tuple[Floats, str]:
    """Return the log₂ fold changes in the results `table`, the shrunk ones if it has them, and their axis label."""
    if "log2FoldChange_shrunk" in table:
        return table["log2FoldChange_shrunk"].to_numpy(), "Shrunk log₂ fold change"
    return table["log2FoldChange"].to_numpy(), "log₂ fold change"


def _draw_genes_by_significance(subplot: GroupSubplot, x: Floats, y: Floats, alpha: float) -> None:
    """Draw the genes of `subplot` at (`x`, `y`): gray, or colored by direction if their `padj` is below `alpha`."""
    is_significant = (subplot.table["padj"] < alpha).to_numpy()
    is_upregulated = (subplot.table["log2FoldChange"] > 0).to_numpy()
    down_mask = is_significant & ~is_upregulated
    up_mask = is_significant & is_upregulated
    for mask, color, label in (
        (~is_significant, _utils.GRAY, None),
        (down_mask, _utils.BLUE, f"{down_mask.sum():,} down"),
        (up_mask, _utils.VERMILION, f"{up_mask.sum():,} up at {100 * alpha:g}% FDR"),
    ):
        _utils.draw_points(subplot.ax, x[mask], y[mask], color, label, n_total_points=len(x))


def _annotate_genes(
    subplots: list[GroupSubplot],
    coordinates: list[tuple[Floats, Floats]],
    alpha: float,
    n_labels: int,
    genes: str | Sequence[str] | None,
) -> None:
    """Label `genes` in each subplot or, if it is None, the `n_labels` most significant genes with `padj` < `alpha`.

    `coordinates` holds, for each of `subplots`, the x and y of every row of its table.
    """
    # Labels are positioned in pixels, so the layout must be final.
    figure = subplots[0].ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    for subplot, (x, y) in zip(subplots, coordinates, strict=True):
        table = subplot.table
        if genes is None:
            is_requested = table["padj"] < alpha
            max_labels = max(n_labels, 0)
        else:
            is_requested = table["gene"].isin(columns.to_unique_list(genes))
            max_labels = len(table)
        is_candidate = is_requested.to_numpy() & np.isfinite(x + y)
        order = np.lexsort((-table["stat"].abs().to_numpy(), table["pvalue"].to_numpy()))
        rows = order[is_candidate[order]][:max_labels]
        annotate_points(subplot.ax, x[rows], y[rows], table["gene"].to_numpy()[rows].tolist())
