"""Masks, labels and numbers read from `.obs` and `.var`, with errors that name the argument and the column."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.extensions import ExtensionDtype

from umifit._core.utils.arrays import Bools, Floats, Ints
from umifit._core.utils.messages import format_suggestion, format_truncated_list

from .accessors import Key

type Axis = Literal["obs", "var"]
type Mask = Key | Sequence[bool] | np.ndarray | pd.Series | None

# A float column is a measurement, not a set of labels, if its number of distinct values exceeds both limits.
_MAX_NUMERIC_LEVELS = 100  # more doses or time points than an experiment has
_MAX_LEVELS_PER_CELL = 0.25


def get_annotation_frame(adata: AnnData, axis: Axis) -> pd.DataFrame:
    """Return `adata.obs` or `adata.var` as a DataFrame: the table itself, or a loaded copy if it is lazy."""
    table = getattr(adata, axis)
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def to_unique_list(names: object) -> list[Any]:
    """Return an iterable of names as a list without duplicates, in order, or a single name as a list of one."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(dict.fromkeys(names))
    return [names]


def get_column(adata: AnnData, axis: Axis, name: str, argument: str) -> pd.Series:
    """Return the column `name` of `adata.obs` or `adata.var`, in memory.

    Raise if `name` is not the name of a column. The error cites `argument`, the public parameter that supplied it.
    """
    table = getattr(adata, axis)
    if not isinstance(name, str):
        raise TypeError(f"{argument} must name a column of adata.{axis}, not be a {type(name).__name__}.")
    if name not in table.columns:
        raise KeyError(f"{argument}={name!r} is not a column of adata.{axis}. {format_suggestion(name, table.columns)}")
    return table[name] if isinstance(table, pd.DataFrame) else table[[name]].to_memory()[name]


def get_numeric_column(adata: AnnData, name: str, argument: str, axis: Axis = "obs") -> Floats:
    """Return the column `name` as float64, with NaN for missing and non-numeric values. Errors cite `argument`."""
    values = get_column(adata, axis, name, argument)
    if not pd.api.types.is_numeric_dtype(values):
        values = pd.to_numeric(values.astype(object), errors="coerce")
    return values.to_numpy(np.float64, na_value=np.nan)


def resolve_mask(adata: AnnData, axis: Axis, mask: Mask) -> Bools:
    """Convert a user's `mask_obs` or `mask_var` to a boolean array over all rows of `axis`.

    `mask` is None (all rows), the name of a boolean column, or boolean values. A Series is aligned by its index if
    that covers all rows. Raise a ValueError if the mask is not boolean, has the wrong length or selects nothing.
    """
    row_names = getattr(adata, f"{axis}_names")
    argument = f"mask_{axis}"
    if mask is None:
        return np.ones(len(row_names), dtype=bool)
    values: Any = get_column(adata, axis, mask, argument) if isinstance(mask, str) else mask
    if isinstance(values, pd.Series) and not values.index.equals(row_names) and row_names.isin(values.index).all():
        values = values.loc[row_names]
    if isinstance(getattr(values, "dtype", None), ExtensionDtype) and pd.api.types.is_bool_dtype(values):
        values = pd.array(values, "boolean").fillna(False)  # as in pandas indexing, NA selects nothing
    # Objects go through a list, so that NumPy infers their type.
    selected = np.array(np.ravel(values).tolist() if np.asarray(values).dtype == object else np.ravel(values))
    if selected.dtype != bool or len(selected) != len(row_names):
        raise ValueError(
            f"{argument} must contain True or False for each of the {len(row_names):,} rows of adata.{axis}, not "
            f"{len(selected):,} values of type {selected.dtype}. To select by name, pass "
            f"adata.{axis}_names.isin(names)."
        )
    if not selected.any():
        raise ValueError(f"{argument} selects nothing: all of its values are False. Check the condition behind it.")
    return selected


def validate_labels(adata: AnnData, column: str, obs_mask: Bools | None, *, remedy: str, owner: str = "adata") -> None:
    """Raise a ValueError that lists the cells of `obs_mask` (None for all) whose value in `obs[column]` is missing.

    The message calls the object `owner` and ends with the sentence `remedy`. An absent column is reported as an invalid
    `groupby`.
    """
    is_unlabeled = get_column(adata, "obs", column, "groupby").isna().to_numpy()
    if obs_mask is not None:
        is_unlabeled = is_unlabeled & obs_mask
    if is_unlabeled.any():
        cell_names = format_truncated_list(adata.obs_names[is_unlabeled], 3)
        raise ValueError(f"{owner}.obs[{column!r}] has no label for the cells {cell_names}. {remedy}")


def encode_group_labels(
    adata: AnnData, groupby: str, obs_mask: Bools, *, missing_label: str | None = None, argument: str = "groupby"
) -> tuple[Ints, np.ndarray]:
    """Return the group index of each cell of `obs_mask` in `obs[groupby]`, and the label of each group that occurs.

    The labels are in category order, as numbers, booleans or strings, which can be saved. Unlabeled cells form a group
    called `missing_label`, or raise a ValueError if that is None, as does a column of continuous measurements. Errors
    cite the public parameter `argument`.
    """
    values = get_column(adata, "obs", groupby, argument)[obs_mask]
    max_levels = max(_MAX_NUMERIC_LEVELS, _MAX_LEVELS_PER_CELL * len(values))
    if pd.api.types.is_float_dtype(values) and values.nunique() > max_levels:
        raise ValueError(
            f"{argument}={groupby!r} has {values.nunique():,} distinct floating-point values, so it is continuous, not "
            f"categorical. Bin it first: pandas.qcut(adata.obs[{groupby!r}], 4)."
        )
    if values.isna().any():
        if missing_label is None:
            remedy = f"Label them, or exclude them: mask_obs=adata.obs[{groupby!r}].notna()."
            validate_labels(adata, groupby, obs_mask, remedy=remedy)
        else:
            values = values.astype("category").cat.add_categories([missing_label]).fillna(missing_label)
    groups = pd.Categorical(values).remove_unused_categories()
    labels = np.array(groups.categories.tolist())
    if labels.dtype.kind not in "biuf":
        labels = labels.astype(str).astype(object)
    return groups.codes.astype(np.int64), labels
