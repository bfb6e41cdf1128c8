"""A parsed table of cultures, and its division into assays."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from umifit._core.storage.accessors import Key
from umifit._core.utils.arrays import Bools, Ints
from umifit._core.utils.messages import format_truncated_list
from umifit._fluctuation.cultures import Cultures

from . import column_names, keys, parsing
from .arguments import GroupByArgument

type GroupLabels = dict[str, np.ndarray]  # by grouping column: its label in each group

_MAX_DISTINCT_FRACTION = 0.75  # of the rows; a column with more distinct values is unlikely to label assays


@dataclass(frozen=True)
class CultureTable:
    """The user's data with a row for each culture or, for an AnnData, for each agent and culture."""

    frame: pd.DataFrame  # the user's columns and index
    cultures: Cultures  # the parsed values of all rows, including those with no count
    parsed_columns: frozenset[Hashable]  # the columns of `frame` that hold counts or per-culture parameters
    agents: pd.Index | None  # the variables of an AnnData; the rows of each are consecutive

    @property
    def has_count(self) -> Bools:
        """The mask of the rows that have a count."""
        return ~np.isnan(self.cultures.counts)

    def get_column(self, name: str, argument: str) -> pd.Series:
        """Return the column that matches `name`. `argument` is the parameter that errors attribute the name to."""
        return self.frame[column_names.resolve_column_name(self.frame, name, argument)]

    def encode_column(self, name: str, argument: str) -> tuple[Ints, np.ndarray]:
        """Return each row's code in the column `name`, −1 if it is blank, and the label of each code.

        Raise `ValueError` if the column is blank in a row with a count. `argument` is as in :meth:`get_column`.
        """
        codes, labels = parsing.factorize_labels(self.get_column(name, argument))
        is_missing = (codes < 0) & self.has_count
        if is_missing.any():
            row_names = format_truncated_list(self.frame.index[is_missing].unique(), 3)
            raise ValueError(
                f"{name!r} is blank in the rows {row_names}, which have counts. Fill it in or drop those rows. If it "
                f"was entered only in the first row of each group: data[{name!r}] = data[{name!r}].ffill()."
            )
        return codes, labels

    def split_by_columns(self, groupby: Sequence[str]) -> tuple[GroupLabels, list[Ints]]:
        """Group the rows by agent, if there are agents, and by the columns `groupby`.

        Return the labels of the groups in sorted order, and for each group the indices of its rows that have a count.
        """
        has_count = self.has_count
        encoded_columns = {name: self.encode_column(name, "groupby") for name in groupby}
        if self.agents is not None:
            if keys.AGENT_COLUMN in encoded_columns:
                raise ValueError(
                    f"groupby names {keys.AGENT_COLUMN!r}, which is the results' column for adata.var_names. Rename "
                    "that column of adata.obs."
                )
            agent_codes = np.repeat(np.arange(len(self.agents)), len(self.frame) // len(self.agents))
            encoded_columns = {keys.AGENT_COLUMN: (agent_codes, self.agents.to_numpy(object))} | encoded_columns
        if not encoded_columns:
            return {}, [np.flatnonzero(has_count)]
        code_matrix = np.array([codes for codes, _ in encoded_columns.values()])
        order = np.lexsort(code_matrix[::-1])
        order = order[(code_matrix[:, order] >= 0).all(axis=0)]
        group_rows = np.split(order, 1 + np.flatnonzero(np.diff(code_matrix[:, order]).any(axis=0)))
        first_rows = [rows[0] for rows in group_rows]
        group_labels = {name: labels[codes[first_rows]] for name, (codes, labels) in encoded_columns.items()}
        return group_labels, [rows[has_count[rows]] for rows in group_rows]

    def split_into_assays(self, groupby: GroupByArgument) -> tuple[GroupLabels, list[Ints]]:
        """Return the result of :meth:`split_by_columns` for `groupby`, by default the "assay" column if there is one.

        With the default, raise `ValueError` if another column appears to distinguish assays within a group.
        """
        if groupby is not None:
            return self.split_by_columns(normalize_groupby(groupby))
        assay_columns = column_names.find_matching_columns(self.frame, keys.ASSAY_COLUMN)
        default_groupby = [keys.ASSAY_COLUMN] if assay_columns else []
        group_labels, group_rows = self.split_by_columns(default_groupby)
        recognized_columns = self.parsed_columns | set(assay_columns)
        grouping_columns = []
        for name, values in self.frame.items():
            if name not in recognized_columns:
                codes, _ = parsing.factorize_labels(values)
                if any(_is_probable_grouping(codes[rows]) for rows in group_rows):
                    grouping_columns.append(name)
        if grouping_columns:
            raise ValueError(
                f"The values of {format_truncated_list(grouping_columns)} repeat, so they may label several "
                f"assays. Name the columns that do, as in groupby={[*default_groupby, grouping_columns[0]]!r}, or pool "
                f"the rows with groupby={default_groupby!r}."
            )
        return group_labels, group_rows


def normalize_groupby(groupby: GroupByArgument) -> list[str]:
    """Return `groupby` as a list of column names, which is empty for None. Raise `TypeError` for other values."""
    if groupby is None:
        return []
    names: list[Key] = list(groupby) if isinstance(groupby, list | tuple | np.ndarray) else [groupby]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"groupby must be a column name, a list of names, or [] to pool all rows, not {groupby!r}.")
    return names


def _is_probable_grouping(codes: Ints) -> bool:
    """Return whether a column with these `codes` (−1 for blank) appears to label several groups of rows.

    Its values must differ but repeat. A mostly blank column counts only if its first row is filled, as when each label
    is entered once at the start of its group.
    """
    filled_codes = codes[codes >= 0]
    n_distinct = len(np.unique(filled_codes))
    has_repeated_values = 1 < n_distinct <= _MAX_DISTINCT_FRACTION * len(codes)
    return has_repeated_values and (codes[0] >= 0 or 2 * len(filled_codes) > len(codes))
