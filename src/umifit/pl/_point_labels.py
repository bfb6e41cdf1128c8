"""Text labels beside the points of a scatter plot, positioned to avoid each other and the data."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from umifit._core.utils.arrays import Floats

from ._utils import GRAY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Bbox

_POINTS_PER_INCH = 72
_LABEL_MARGIN = 1.5  # in typographic points
# The candidate distances (in typographic points) and directions from a point to its label, in order of preference.
_LABEL_OFFSETS = (3, 9, 16, 24, 34, 46, 60)
_LABEL_ANGLES = np.radians([0, 180, 30, 150, -30, -150, 60, 120, -60, -120, 90, -90])
_LABEL_STYLE: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "x-small", "parse_math": False, "zorder": 5}


class _LabelPosition(NamedTuple):
    """The position of one label, in pixels."""

    box: Bbox  # the label's bounding box, with its margin
    leader_end: Floats | None  # (2,): the end of the leader line from the point; None if the label is adjacent to it


def annotate_points(ax: Axes, x: Floats, y: Floats, names: Iterable[str]) -> None:
    """Label the points (`x`, `y`) with `names`, in order, each at the nearest position that covers the fewest marks.

    A label never covers the legend, an earlier label or a labeled point. A label that is not adjacent to its point gets
    a leader line, and one with no valid position is omitted.
    """
    from matplotlib.transforms import Bbox

    ax.autoscale_view()
    pixels_per_point = ax.figure.dpi / _POINTS_PER_INCH
    anchors = ax.transData.transform(np.column_stack([x, y]))
    marker_positions = _get_marker_positions(ax)
    occupied_boxes = [Bbox([anchor, anchor]).padded(pixels_per_point) for anchor in anchors]
    if (legend := ax.get_legend()) is not None:
        occupied_boxes.append(legend.get_window_extent())
    for point, anchor, name in zip(zip(x, y, strict=True), anchors, names, strict=True):
        text = ax.annotate(name, point, (0, 0), textcoords="offset points", in_layout=False, **_LABEL_STYLE)
        half_size = np.divide(text.get_window_extent().size, 2) + _LABEL_MARGIN * pixels_per_point
        position = _find_label_position(ax, anchor, half_size, occupied_boxes, marker_positions)
        if position is None:
            text.remove()
            continue
        text.set_position(tuple((position.box.min + half_size - anchor) / pixels_per_point))
        # A white outline would draw the letters as paths, and once these are snapped to pixels FTL reads as FTI.
        text.set_bbox({"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5})
        if position.leader_end is not None:
            leader = np.transpose([point, ax.transData.inverted().transform(position.leader_end)])
            ax.plot(*leader, color=GRAY, linewidth=0.5, scalex=False, scaley=False)
        occupied_boxes.append(position.box)


def _get_marker_positions(ax: Axes) -> Floats:
    """Return the pixel coordinates, of shape (n, 2), of the scatter points of `ax` and of samples along its lines."""
    from matplotlib.collections import PathCollection

    scatter_positions = [
        ax.transData.transform(collection.get_offsets())
        for collection in ax.collections
        if isinstance(collection, PathCollection)
    ]
    line_positions = [line.get_path().transformed(line.get_transform()).interpolated(100).vertices for line in ax.lines]
    return np.concatenate([np.empty((0, 2)), *scatter_positions, *line_positions])


def _find_label_position(
    ax: Axes, anchor: Floats, half_size: Floats, occupied_boxes: list[Bbox], marker_positions: Floats
) -> _LabelPosition | None:
    """Return the position for a label of the point `anchor` that covers the fewest of `marker_positions`.

    The label, of half-width and half-height `half_size`, must lie inside `ax` and overlap none of `occupied_boxes`;
    return None if no candidate does. Ties go to the nearest candidate. All coordinates are in pixels.
    """
    from matplotlib.transforms import Bbox

    pixels_per_point = ax.figure.dpi / _POINTS_PER_INCH
    max_distance = _LABEL_OFFSETS[-1] * pixels_per_point + 2 * half_size
    nearby_markers = marker_positions[(np.abs(marker_positions - anchor) < max_distance).all(axis=1)]
    best_position = None
    min_covered_count = np.inf
    for offset, angle in product(_LABEL_OFFSETS, _LABEL_ANGLES):
        direction = np.array([np.cos(angle), np.sin(angle)])
        leader_end = anchor + offset * pixels_per_point * direction
        center = leader_end + half_size * np.clip(2 * direction, -1, 1)
        box = Bbox([center - half_size, center + half_size])
        is_inside_axes = ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max)
        if not is_inside_axes or box.count_overlaps(occupied_boxes):
            continue
        covered_count = box.count_contains(nearby_markers)
        if covered_count < min_covered_count:
            best_position = _LabelPosition(box, leader_end if offset > _LABEL_OFFSETS[0] else None)
            min_covered_count = covered_count
        if covered_count == 0:
            break
    return best_position
