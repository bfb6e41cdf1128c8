"""One subplot for each group of a test for differential expression."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
from anndata import AnnData

from umifit._core.storage import keys
from umifit._core.storage.results import load_results
from umifit._core.storage.schema import ResultsRecord
from umifit._core.utils.messages import format_suggestion, format_truncated_list

from . import _utils

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NORMALIZED_MEAN_LABEL = "Mean normalized count"


@dataclass(frozen=True)
class GroupSubplot:
    """The results of one group, with the axes to draw them on."""

    table: pd.DataFrame  # a row for each tested gene, indexed by its row number in the table of all groups
    title: str
    ax: Axes


def load_expression_results(adata: AnnData, key: str) -> ResultsRecord:
    """Return the record `uns[key]`, which must be from a test for differential expression."""
    record = load_results(adata, key)
    if record["function"] != keys.DIFFERENTIAL_EXPRESSION_KEY:
        raise ValueError(
            f"This plot needs results of umifit.tl.{keys.DIFFERENTIAL_EXPRESSION_KEY}, but {key!r} is from "
            f"{record['function']}. Pass another key."
        )
    return record


def create_group_subplots(
    record: ResultsRecord, group: object, ax: Axes | None
) -> tuple[list[GroupSubplot], Axes | Figure]:
    """Create an empty subplot for `group` of the results `record` or, if it is None, for each tested group.

    Return the subplots, and the value that the public plot returns: the Axes for one group, which is `ax` unless that
    is None, and the Figure for several.
    """
    tables = _split_results_by_group(record, group)
    contrast = record["params"]["contrast"]
    if len(tables) == 1:
        ((label, table),) = tables.items()
        title = f"{label}, {contrast}" if "group" in table else contrast
        ax = _utils.get_axes(ax)
        return [GroupSubplot(table, title, ax)], ax
    if ax is not None:
        choices = format_truncated_list(list(tables))
        raise ValueError(f"ax= shows one group, but {len(tables):,} were tested. Pass group=, one of {choices}.")
    figure, axes = _utils.create_wrapped_subplots(len(tables))
    figure.suptitle(contrast, parse_math=False)
    subplots = [
        GroupSubplot(table, label, group_ax) for (label, table), group_ax in zip(tables.items(), axes, strict=True)
    ]
    return subplots, figure


def _split_results_by_group(record: ResultsRecord, group: object) -> dict[str, pd.DataFrame]:
    """Return the rows of the tested genes in `record` by group label, for `group` or, if None, all tested groups.

    A test without `groupby` gives one table, under the label "".
    """
    table = record["table"].reset_index(drop=True)
    table = table[table["stat"].notna()]
    if "group" not in table:
        if group is not None:
            raise ValueError(f"group={group!r} needs a test made with groupby=, and this one was made without.")
        return {"": table}
    statuses = dict(zip(record["groups"]["group"].astype(str), record["groups"]["status"], strict=True))
    if group is None:
        labels = [label for label, status in statuses.items() if status == "ok"]
    elif str(group) not in statuses:
        raise KeyError(f"group={group!r} is not in the results. {format_suggestion(group, statuses)}")
    elif statuses[str(group)] != "ok":
        raise ValueError(f"group={group!r} was not tested ({statuses[str(group)]}). Choose another group.")
    else:
        labels = [str(group)]
    row_labels = table["group"].astype(str)
    return {label: table[row_labels == label] for label in labels}
