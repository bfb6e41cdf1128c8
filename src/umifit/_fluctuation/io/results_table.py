"""Tables of fluctuation results: their assembly, the names of their rows, and the warning about incomplete rows."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from umifit._core.utils.arrays import Bools
from umifit._core.utils.messages import format_suggestion, format_truncated_list, warn_caller
from umifit._core.utils.threads import iter_with_progress
from umifit._fluctuation.fit import ResultRow

from . import keys
from .culture_table import GroupLabels

_FIRST_RESULT_COLUMNS = {"m", "log2FoldChange"}  # of a fit and of a test; the group labels precede them
_GROUPABLE_RESULT_COLUMNS = {keys.PLATING_COLUMN, keys.FINAL_CELLS_COLUMN}  # a group's label replaces these
_STATUSES_WITHOUT_WARNING = {"ok", "all_zero", "unbounded"}
_STATUS_HINTS = {
    "no_plating": "fill in the plated fraction, or pass plating=",
    "no_fitness": "fill in the fitness",
    "no_counts": "every count is blank",
    "no_zeros": 'use method="ml"',
    "median_zero": 'use method="ml"',
    "median_censored": 'use method="ml"',
    "too_censored": 'use method="ml"',
    "all_censored": "every count is censored, so plate a smaller fraction",
    "fitness_at_limit": "the counts do not determine fitness, so pass a measured one",
    "not_estimable": "these cultures do not determine the contrast",
    "m_too_large": "check the plated fraction",
    "not_converged": "check the counts and the model's parameters",
}


def build_results_table(
    group_labels: GroupLabels, rows: Iterator[ResultRow], n_rows: int, progress_label: str
) -> pd.DataFrame:
    """Consume the `n_rows` lazily computed `rows` with a progress bar, and return them after their `group_labels`."""
    result_rows = list(iter_with_progress(rows, n_rows, progress_label))
    result_names = list(result_rows[0])
    for name in group_labels:
        if name in result_names and name not in _GROUPABLE_RESULT_COLUMNS:
            raise ValueError(f"groupby names {name!r}, which is also a column of the results. Rename that column.")
    results = {name: np.array([row[name] for row in result_rows]) for name in result_names if name not in group_labels}
    return pd.DataFrame(group_labels | results)


def format_result_names(table: pd.DataFrame) -> list[str]:
    """Return a name for each row of the results `table`, from its label columns or, if it has none, from its index.

    A single row with no labels is named "".
    """
    n_label_columns = next(i for i, name in enumerate(table.columns) if name in _FIRST_RESULT_COLUMNS)
    if n_label_columns == 0:
        return [""] if table.index.tolist() == [0] else list(map(format_group_name, table.index))
    return list(map(format_group_name, table.iloc[:, :n_label_columns].itertuples(index=False)))


def format_group_name(labels: object) -> str:
    """Return a group's label as text, or its tuple or list of `labels` joined by commas."""
    return ", ".join(map(str, labels)) if isinstance(labels, tuple | list) else str(labels)


def find_group_indices(names: list[str], group: object) -> list[int]:
    """Return the indices of the assay `names` that match `group`, or all for None. Raise `KeyError` if none does."""
    group_name = format_group_name(group)
    indices = [index for index, name in enumerate(names) if group is None or name == group_name]
    if not indices:
        suggestion = format_suggestion(group_name, filter(None, names))
        raise KeyError(f"group={group!r} is not one of the assays. {suggestion}")
    return indices


def warn_about_failed_results(table: pd.DataFrame, other_problems: Mapping[str, Bools]) -> None:
    """Emit one warning that lists the rows of `table` whose results are incomplete, if there are any.

    Rows are listed by their status, and by `other_problems`, which maps a description to a mask of rows.
    """
    statuses = sorted(set(table["status"]) - _STATUSES_WITHOUT_WARNING)
    problems = {f"{status} ({_STATUS_HINTS[status]})": (table["status"] == status).to_numpy() for status in statuses}
    problems |= {description: mask for description, mask in other_problems.items() if mask.any()}
    if not problems:
        return
    names = np.array(format_result_names(table))
    clauses = [
        f"{description} for {format_truncated_list(names[mask], 3)}" if any(names) else description
        for description, mask in problems.items()
    ]
    warn_caller(f"Some results are missing or limited: {'; '.join(clauses)}.")
