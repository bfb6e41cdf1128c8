"""The plot of the dispersion or variance estimates of a test for differential expression."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.utils.arrays import Floats

from . import _utils
from ._differential_axes import NORMALIZED_MEAN_LABEL, GroupSubplot, create_group_subplots, load_expression_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIN_VARIANCE_TO_SHOT_NOISE = 1e-3  # smaller sample variances, such as 0, would stretch the logarithmic axis
# For each contrast group of the DESeq test: the colors of its points and of its curve.
_CONTRAST_GROUP_COLORS = {"reference": (_utils.SKY_BLUE, _utils.BLUE), "test": (_utils.ORANGE, _utils.VERMILION)}


def draw_differential_dispersions(adata: AnnData, key: str, group: object, ax: Axes | None) -> Axes | Figure:
    """Draw the dispersion estimates of the test `uns[key]` against the mean count, for `group` or all tested groups.

    Return the Axes for one group, and the Figure for several.
    """
    record = load_expression_results(adata, key)
    subplots, axes_or_figure = create_group_subplots(record, group, ax)
    for subplot in subplots:
        _draw_group_dispersions(subplot, record["dispersions"].iloc[subplot.table.index], record["params"]["method"])
    return axes_or_figure


def _draw_group_dispersions(subplot: GroupSubplot, estimates: pd.DataFrame, method: str) -> None:
    """Draw and label one group's dispersion `estimates`, a row for each tested gene, as suits the test's `method`."""
    ax = subplot.ax
    if subplot.table.empty:
        _utils.label_axes(ax, f"{subplot.title}: no gene has counts", "", "")
        return
    ax.set(xscale="log", yscale="log")
    match method:
        case "deseq":
            _draw_deseq_variances(ax, subplot.table, estimates)
            _utils.label_axes(ax, subplot.title, f"{NORMALIZED_MEAN_LABEL} q", "Variance w", "upper left")
        case "ql":
            _draw_dispersion_shrinkage(ax, estimates["count"].to_numpy(), estimates)
            _utils.label_axes(ax, subplot.title, _utils.MEAN_COUNT_LABEL, "Quasi-dispersion σ²", _utils.LEGEND_ABOVE)
        case _:
            _draw_dispersion_shrinkage(ax, subplot.table["baseMean"].to_numpy(), estimates)
            _utils.label_axes(ax, subplot.title, NORMALIZED_MEAN_LABEL, "Dispersion φ", _utils.LEGEND_ABOVE)


def _draw_dispersion_shrinkage(ax: Axes, mean: Floats, estimates: pd.DataFrame) -> None:
    """Draw the columns `gene`, `final` and `trend` of the dispersion `estimates` against each gene's `mean` count.

    Gene-wise estimates far below the trend, including those of 0, are raised to a floor.
    """
    floor = estimates["trend"].min() / 100
    _utils.draw_points(ax, mean, np.maximum(estimates["gene"].to_numpy(), floor), _utils.GRAY, "gene-wise")
    _utils.draw_points(ax, mean, estimates["final"].to_numpy(), _utils.SKY_BLUE, "used in the test")
    order = np.argsort(mean)
    ax.plot(mean[order], estimates["trend"].to_numpy()[order], color=_utils.VERMILION, linewidth=1.8, label="trend")


def _draw_deseq_variances(ax: Axes, table: pd.DataFrame, fitted_variances: pd.DataFrame) -> None:
    """Draw each contrast group's sample variances w against its means, with their local fit and the shot noise z.

    `table` holds DESeq's results. `fitted_variances` has the same rows, and the columns `reference` and `test`.
    """
    for contrast_group, (point_color, curve_color) in _CONTRAST_GROUP_COLORS.items():
        mean = table[f"mean_{contrast_group}"].to_numpy()
        rows = np.flatnonzero(mean > 0)
        if len(rows) == 0:
            continue
        rows = rows[np.argsort(mean[rows])]
        mean = mean[rows]
        variance = table[f"w_{contrast_group}"].to_numpy()[rows]
        shot_noise = table[f"z_{contrast_group}"].to_numpy()[rows]
        is_shown = variance > _MIN_VARIANCE_TO_SHOT_NOISE * shot_noise
        _utils.draw_points(ax, mean[is_shown], variance[is_shown], point_color, None)
        local_fit = fitted_variances[contrast_group].to_numpy()[rows]
        ax.plot(mean, local_fit, color=curve_color, linewidth=1.8, label=f"{contrast_group}, with its local fit")
        shot_noise_label = "shot noise z" if contrast_group == "test" else None
        ax.plot(mean, shot_noise, label=shot_noise_label, **_utils.REFERENCE_LINE_STYLE)
