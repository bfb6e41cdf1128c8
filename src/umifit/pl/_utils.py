"""The colors, axes, labels and marks that all plots share. Names from users are drawn literally, never as mathtext."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from umifit._core.fits.io.stored_fit import StoredFit
from umifit._core.utils.arrays import Bools, Floats, Ints

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

type Labels = Sequence[object] | np.ndarray | pd.Index

GRAY = "#8c8c8c"
# Okabe and Ito's palette, which readers with color blindness can distinguish.
BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
PURPLE = "#cc79a7"
SKY_BLUE = "#56b4e9"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE)
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "black", "linewidth": 0.9, "linestyle": "--"}
FALSE_DISCOVERY_RATE = 0.05
MEAN_COUNT_LABEL = "Mean count"
MISSING_GROUP_LABEL = "(no label)"
LEGEND_ABOVE = "above"  # a legend in one row between the title and the axes, where it covers no point

_SUBPLOT_WIDTH_INCHES = 4.3
_SUBPLOT_HEIGHT_INCHES = 3.4
_MAX_SCATTER_POINTS = 10_000  # more cells than this are drawn as a density
_MAX_VECTOR_POINTS = 2000  # more points than this are rasterized, which keeps a PDF or SVG file small
_MAX_TICK_LABELS = 40
_MAX_SUBPLOT_COLUMNS = 3
_N_STATISTIC_BINS = 24
_UNLABELED_PREFIX = "_child"  # of the label that matplotlib gives to an artist without one
_LEGEND_ABOVE_OPTIONS = {
    "loc": "lower center",
    "bbox_to_anchor": (0.5, 1),
    "ncols": 3,
    "borderaxespad": 0,
    "handletextpad": 0.3,
    "columnspacing": 1,
    "handlelength": 1.2,
}


def create_subplots(n_rows: int, n_columns: int, scale: float = 1.0) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of subplots of `scale` times the default size; return it and its axes by row."""
    from matplotlib import pyplot

    width = scale * _SUBPLOT_WIDTH_INCHES * n_columns
    height = scale * _SUBPLOT_HEIGHT_INCHES * n_rows
    figure, axes = pyplot.subplots(n_rows, n_columns, figsize=(width, height), layout="constrained", squeeze=False)
    return figure, list(axes.flat)


def create_wrapped_subplots(n_subplots: int, scale: float = 1.0) -> tuple[Figure, list[Axes]]:
    """Create a figure with `n_subplots` axes wrapped into rows of similar length, and return it with its axes.

    `scale` multiplies the default size of a subplot.
    """
    n_rows = math.ceil(n_subplots / _MAX_SUBPLOT_COLUMNS)
    figure, axes = create_subplots(n_rows, math.ceil(n_subplots / n_rows), scale)
    for unused_ax in axes[n_subplots:]:
        unused_ax.remove()
    return figure, axes[:n_subplots]


def get_axes(ax: Axes | None, scale: float = 1.15) -> Axes:
    """Return `ax` or, if it is None, the axes of a new figure of `scale` times the default size of a subplot."""
    if ax is None:
        _, (ax,) = create_subplots(1, 1, scale)
    return ax


def format_fit_title(fit: StoredFit) -> str:
    """Return the model's name, followed by the key of `fit` if it is not the default, and by any selected group."""
    title = fit.model.title
    if fit.key != fit.model.family:
        title += f" ({fit.key})"
    group_labels = fit.cell_selection.group_labels
    if group_labels is not None and not fit.has_all_groups:
        title += f", {group_labels[0]}"
    return title


def label_axes(ax: Axes, title: str, xlabel: str, ylabel: str, legend: str | None = "best") -> Axes:
    """Set the title, axis labels and shared style of `ax`, add a legend of its labeled artists, and return `ax`.

    `legend` is one of matplotlib's legend locations, `LEGEND_ABOVE`, or None for no legend.
    """
    ax.set_title(title, loc="center", fontsize="medium", pad=20 if legend == LEGEND_ABOVE else None, parse_math=False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            _format_log_ticks(axis)
    if legend is not None:
        _add_legend(ax, _LEGEND_ABOVE_OPTIONS if legend == LEGEND_ABOVE else {"loc": legend, "handlelength": 1.6})
    return ax


def _add_legend(ax: Axes, layout_options: dict[str, Any]) -> None:
    """Add a legend of the labeled artists of `ax`, if there are any, passing `layout_options` to `ax.legend`."""
    # matplotlib's automatic selection would also drop a gene whose name starts with an underscore.
    artists = [
        artist
        for artist in (*ax.collections, *ax.patches, *ax.lines)
        if artist.get_label() and not str(artist.get_label()).startswith(_UNLABELED_PREFIX)
    ]
    if not artists:
        return
    labels = [str(artist.get_label()) for artist in artists]
    legend = ax.legend(artists, labels, fontsize="small", frameon=False, **layout_options)
    for text in legend.get_texts():
        text.set_parse_math(False)
    for handle in filter(None, legend.legend_handles):
        handle.set_alpha(1)
        if hasattr(handle, "set_sizes"):
            handle.set_sizes([18])


def _format_log_ticks(axis: Axis) -> None:
    """Label a logarithmic `axis` that spans under three decades with plain numbers, such as 1, 2 and 5."""
    from matplotlib import ticker

    low, high = axis.get_view_interval()
    ratio = high / low
    if ratio < 1000:
        multiples = (1, 2, 5) if ratio > 8 else (1, 1.5, 2, 3, 4, 6, 8)
        axis.set_major_locator(ticker.LogLocator(subs=multiples) if ratio > 2 else ticker.MaxNLocator(5))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())


def draw_points(
    ax: Axes, x: Floats, y: Floats, color: str, label: str | None, *, n_total_points: int | None = None
) -> None:
    """Draw a scatter plot whose markers get smaller and more transparent as their number grows.

    `n_total_points`, by default `len(x)`, counts the points of all series in `ax`. It sets the marker size, and whether
    the markers are rasterized, so that the series match. `label` is the legend entry, or None for none.
    """
    n_points = max(len(x) if n_total_points is None else n_total_points, 1)
    size = np.clip(400 / np.sqrt(n_points), 3, 25)
    alpha = np.clip(40 / np.sqrt(max(len(x), 1)), 0.3, 0.9)
    ax.scatter(x, y, s=size, c=color, alpha=alpha, linewidths=0, rasterized=n_points > _MAX_VECTOR_POINTS, label=label)


def draw_flagged_points(ax: Axes, x: Floats, y: Floats, is_flagged: Bools, label: str) -> None:
    """Draw genes as gray points, and those in `is_flagged` on top in color, under `label`; the legend counts both."""
    for mask, color, name in ((~is_flagged, GRAY, "other genes"), (is_flagged, VERMILION, label)):
        draw_points(ax, x[mask], y[mask], color, f"{name} ({np.count_nonzero(mask):,})", n_total_points=len(x))


def draw_scatter_or_density(ax: Axes, x: Floats, y: Floats) -> None:
    """Draw cells as points or, above `_MAX_SCATTER_POINTS`, as a 2D histogram binned on the current scales of `ax`."""
    if len(x) <= _MAX_SCATTER_POINTS:
        draw_points(ax, x, y, GRAY, "cells")
        return
    from matplotlib import colors

    x_scale = ax.xaxis.get_transform()
    y_scale = ax.yaxis.get_transform()
    density, x_edges, y_edges = np.histogram2d(x_scale.transform(x), y_scale.transform(y), bins=(110, 90))
    ax.pcolormesh(
        x_scale.inverted().transform(x_edges),
        y_scale.inverted().transform(y_edges),
        np.ma.masked_equal(density.T, 0),
        norm="log",
        cmap=colors.LinearSegmentedColormap.from_list("density", ["#d0d0d0", "#303030"]),
        rasterized=True,
    )


def draw_binned_statistic(
    ax: Axes, x: Floats, y: Floats, statistic: Literal["mean", "median"], label: str, *, log_x: bool = True
) -> None:
    """Draw a line through the `statistic` of `x` and `y` in equal-width bins of `x`, or of log `x` if `log_x`.

    Bins with very few points are omitted. `label` is the legend entry.
    """
    if len(x) == 0:
        return
    position = np.log(x) if log_x else x
    bin_indices = np.floor(_N_STATISTIC_BINS * (position - position.min()) / (np.ptp(position) or 1))
    bins = pd.DataFrame({"x": x, "y": y}).groupby(bin_indices)
    min_bin_size = min(10, len(x) // 20)
    line = bins.agg(statistic)[bins.size() >= min_bin_size]
    ax.plot(line["x"], line["y"], color=BLUE, linewidth=1.8, label=label)


def draw_box_plots(ax: Axes, values: Floats, group_indices: Ints, labels: Labels) -> None:
    """Draw a horizontal box plot of `values` for each group: the mean, the central 50% and the central 90%.

    `group_indices` gives each value's index into `labels`, which name the rows from top to bottom.
    """
    groups = pd.Series(values).groupby(group_indices)
    quantiles = groups.quantile(np.array([0.05, 0.25, 0.75, 0.95])).unstack()
    rows = quantiles.index.to_numpy()
    box_width = float(np.clip(110 / len(labels), 0.5, 8))
    ax.hlines(rows, quantiles[0.05], quantiles[0.95], color=GRAY, linewidth=min(box_width, 1))
    ax.hlines(rows, quantiles[0.25], quantiles[0.75], color=SKY_BLUE, linewidth=box_width)
    ax.plot(groups.mean(), rows, "o", color=BLUE, markersize=max(0.7 * box_width, 1))
    ax.set_ylim(len(labels) - 0.5, -0.5)
    set_tick_labels(ax.yaxis, labels)


def set_tick_labels(axis: Axis, names: Labels, **style: Any) -> None:
    """Label positions 0, 1, 2, … of `axis` with `names`, at a stride that leaves at most `_MAX_TICK_LABELS`.

    `style` holds further text properties, such as `rotation`.
    """
    stride = max(math.ceil(len(names) / _MAX_TICK_LABELS), 1)
    positions = list(range(0, len(names), stride))
    font_size = "small" if len(positions) <= 15 else 5.5
    axis.set_ticks(positions, [str(names[i]) for i in positions], fontsize=font_size, parse_math=False, **style)


def extend_y_axis_for_legend(ax: Axes) -> None:
    """Raise the upper limit of the logarithmic y-axis of `ax`, so that a legend at the top covers no point."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high * (high / low) ** 0.22)
