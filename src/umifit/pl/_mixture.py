"""Plots of a fitted mixture."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from umifit._core.storage import columns, keys
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.containers import MultimodalData, cast_to_anndata
from umifit._core.storage.records import load_record
from umifit._core.storage.schema import ClusterChoiceRecord
from umifit._core.utils.arrays import Floats
from umifit._core.utils.validation import validate_choice, validate_positive_integer
from umifit._mixture.io import storage
from umifit._mixture.model import BlockFit

from . import _utils

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SUBPLOT_NAMES = "profiles", "confidence", "n_clusters"
_MAX_FEATURES_TO_SHOW_ALL = 40
_COLOR_LIMIT = 3.0  # in log2 fold changes or standard deviations


@accept_accessors()
def mixture(
    data: MultimodalData,
    model: str = storage.DEFAULT_MIXTURE_KEY,
    *,
    panel: str | None = None,
    block: Key | None = None,
    n_genes: int = 3,
    ax: Axes | None = None,
) -> Figure | Axes:
    """Plot each block's cluster means, the confidence by cluster, and the evidence for a selected number of clusters.

    Returns the Figure, or the Axes if `panel` or `ax` is given.

    Parameters
    ----------
    data
        The AnnData or MuData with the result of :func:`umifit.tl.mixture`.
    model
        The key of the mixture.
    panel
        Draw only one subplot: `"profiles"` (the heatmap of cluster means), `"confidence"` or `"n_clusters"`.
    block
        Draw only this block's heatmap. For a single subplot, by default the first block's.
    n_genes
        The number of marker genes for each cluster. A block of up to 40 features is shown in full.
    ax
        The axes for a single subplot, which by default is the heatmap.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_mixture(200, 50)
    >>> uf.tl.mixture(adata, 3)
    >>> uf.pl.mixture(adata, panel="confidence").get_ylabel()
    'cluster'
    """
    reference, labels = storage.load_mixture(data, model)
    selection = load_record(data.uns, model).get("choice")
    validate_positive_integer("n_genes", n_genes)
    if block is not None:
        validate_choice("block", block, tuple(fit.name for fit in reference.blocks))
    if panel is not None:
        validate_choice("panel", panel, _SUBPLOT_NAMES)
    if panel == "n_clusters" and selection is None:
        raise ValueError(
            'panel="n_clusters" needs a mixture that selected its number of clusters. Run umifit.tl.mixture with '
            "n_clusters=None."
        )
    block_fits = [fit for fit in reference.blocks if block in {None, fit.name}]

    if panel == "confidence":
        return _draw_confidence_by_cluster(_utils.get_axes(ax), data, model)
    if panel == "n_clusters":
        return _draw_cluster_count_selection(_utils.get_axes(ax), selection)
    if panel is not None or ax is not None:
        return _draw_cluster_mean_heatmap(_utils.get_axes(ax), block_fits[0], reference.mixing_weights, labels, n_genes)
    figure, axes = _utils.create_subplots(1, len(block_fits) + 1 + (selection is not None), 1.15)
    for fit, heatmap_ax in zip(block_fits, axes, strict=False):
        _draw_cluster_mean_heatmap(heatmap_ax, fit, reference.mixing_weights, labels, n_genes)
    _draw_confidence_by_cluster(axes[len(block_fits)], data, model)
    if selection is not None:
        _draw_cluster_count_selection(axes[-1], selection)
    return figure


def _draw_cluster_mean_heatmap(
    ax: Axes, block: BlockFit, mixing_weights: Floats, labels: np.ndarray, n_genes: int
) -> Axes:
    """Draw each cluster's means relative to the overall means, for `n_genes` markers of each cluster; return `ax`."""
    mean = block.components.mean
    dispersion = block.components.dispersion
    overall_mean = mixing_weights @ mean
    if block.is_gaussian:
        effect_size = (mean - overall_mean) / np.sqrt(mixing_weights @ np.broadcast_to(dispersion, mean.shape))
        marker_score = effect_size
    else:
        effect_size = np.log2(mean / overall_mean)
        marker_score = effect_size * np.sqrt(mean / (1 + dispersion * mean))  # proportional to one cell's z-score
    if mean.shape[1] <= _MAX_FEATURES_TO_SHOW_ALL:
        features = np.argsort(effect_size.argmax(axis=0), kind="stable")
    else:
        markers = np.argsort(-marker_score, axis=1, kind="stable")[:, :n_genes]
        features = np.array(list(dict.fromkeys(markers.ravel())))
    image = ax.imshow(effect_size[:, features].T, cmap="RdBu_r", vmin=-_COLOR_LIMIT, vmax=_COLOR_LIMIT, aspect="auto")
    unit = "standard deviations from the mean" if block.is_gaussian else "log2 of rate / mean rate"
    ax.figure.colorbar(image, ax=ax, label=unit, extend="both")
    _utils.set_tick_labels(ax.xaxis, labels)
    _utils.set_tick_labels(ax.yaxis, block.feature_names[block.feature_indices[features]].tolist())
    return _utils.label_axes(ax, f"Cluster means: {block.name}", "cluster", "", None)


def _draw_confidence_by_cluster(ax: Axes, data: MultimodalData, key: str) -> Axes:
    """Draw a box plot of the confidence of each cluster's cells in the mixture `key`; return `ax`."""
    adata = cast_to_anndata(data)
    is_labeled = columns.get_column(adata, "obs", key, "model").notna().to_numpy()
    cluster_codes, labels = columns.encode_group_labels(adata, key, is_labeled)
    confidence = columns.get_numeric_column(adata, keys.format_column_name(key, storage.CONFIDENCE_SUFFIX), "model")
    tick_labels = [f"{label} ({size:,})" for label, size in zip(labels, np.bincount(cluster_codes), strict=True)]
    _utils.draw_box_plots(ax, confidence[is_labeled], cluster_codes, tick_labels)
    ax.set_xlim(0, 1.03)
    return _utils.label_axes(ax, "Confidence", "posterior of the cell's cluster (mean, 50%, 90%)", "cluster", None)


def _draw_cluster_count_selection(ax: Axes, selection: ClusterChoiceRecord) -> Axes:
    """Draw the held-out log-likelihood against the number of clusters, and mark the selected number; return `ax`."""
    from matplotlib import ticker

    increase = selection["gain"]
    margin = 2 * selection["error"]
    n_selected = selection["n_clusters"]
    cluster_counts = np.arange(len(increase)) + 1
    ax.plot(cluster_counts, increase, color=_utils.BLUE, marker="o", markersize=4)
    margin_label = "± 2 standard errors of the step"
    ax.vlines(cluster_counts, increase - margin, increase + margin, color=_utils.SKY_BLUE, label=margin_label)
    ax.axvline(n_selected, ymin=0.25, label=f"selected: {n_selected}", **_utils.REFERENCE_LINE_STYLE)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ylabel = "log-likelihood increase per cell"
    return _utils.label_axes(ax, "Held-out cells", "number of clusters", ylabel, "lower right")
