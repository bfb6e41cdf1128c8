"""The lookup of columns in a manually entered table, whose names may differ in case and spacing."""

import re
from collections.abc import Hashable

import pandas as pd

from umifit._core.utils.messages import format_suggestion, format_truncated_list


def find_matching_columns(table: pd.DataFrame, name: str) -> list[Hashable]:
    """Return the columns of `table` that equal `name` or, if there are none, that equal it after normalization."""
    candidates = table.columns.tolist()
    exact_matches: list[Hashable] = [column for column in candidates if column == name]
    if exact_matches:
        return exact_matches
    return [column for column in candidates if normalize_column_name(column) == normalize_column_name(name)]


def resolve_column_name(table: pd.DataFrame, name: str, argument: str) -> Hashable:
    """Return the one column of `table` that matches `name`, which the user passed as the parameter `argument`.

    Raise `KeyError` if no column matches, and `ValueError` if several do.
    """
    matches = find_matching_columns(table, name)
    if len(matches) > 1:
        raise ValueError(
            f"The columns {format_truncated_list(matches)} all match {argument}={name!r}. Keep one of them."
        )
    if matches:
        return matches[0]
    hint = format_suggestion(name, table.columns)
    if table.shape[1] == 1 and re.search(r"[;\t|]", str(table.columns[0])):
        hint = f"The only column is {table.columns[0]!r}: read the file with its separator as sep=."
    elif argument == "mutants" and any(str(column).startswith("Unnamed:") for column in table.columns):
        hint += " If the file has rows above its header, read it with skiprows=."
    elif argument == "mutants":
        hint += " If each column is an assay, pass data.melt(var_name='assay', value_name='mutants')."
    raise KeyError(f"{argument}={name!r} is not a column of the data. {hint}")


def normalize_column_name(name: object) -> str:
    """Return `name` in lowercase, without whitespace, underscores, periods, hyphens or a byte order mark."""
    return re.sub(r"[\s_.\-\ufeff]", "", str(name).lower())
