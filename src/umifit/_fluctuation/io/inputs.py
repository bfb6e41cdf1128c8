"""The conversion of a sequence of counts, a DataFrame or an AnnData to a `CultureTable`."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import columns
from umifit._core.storage.counts import get_counts
from umifit._core.storage.transaction import reject_mudata
from umifit._core.utils.arrays import Bools, Floats
from umifit._fluctuation.cultures import Cultures

from . import column_names, keys, parsing
from .arguments import EQUAL_FINAL_CELLS, ESTIMATE_FITNESS, AssayInput, FitArguments, PerCultureArgument
from .culture_table import CultureTable
from .validation import validate_parameter_range, validate_scalar_parameter

_MAX_CULTURES = 1_000_000
# The value of a per-culture parameter that neither an argument nor a column gives.
_PARAMETER_DEFAULTS = {
    keys.PLATING_COLUMN: 1.0,
    keys.FINAL_CELLS_COLUMN: np.nan,
    keys.CENSOR_AT_COLUMN: np.inf,
    "fitness": 1.0,
}
# The arguments and values that select an option, and therefore do not name a column.
_OPTION_VALUES = {(keys.FINAL_CELLS_COLUMN, EQUAL_FINAL_CELLS), ("fitness", ESTIMATE_FITNESS)}
_SUMMARY_LABEL_PATTERN = re.compile(r"\s*((grand |sub)?totals?|sum|mean|average|median):?\s*", re.IGNORECASE)
# The normalized names of columns that probably hold a parameter. To ignore one silently would give a wrong rate.
_COLUMN_ALIASES = {
    keys.PLATING_COLUMN: re.compile(r"plating.+|plated|.*(fraction.*plated|plated.*fraction).*|dilution.*"),
    keys.FINAL_CELLS_COLUMN: re.compile(r"finalcell.*"),
}


def read_culture_table(data: AssayInput, arguments: FitArguments) -> CultureTable:
    """Parse and validate the counts in `data`, and the per-culture parameters that `arguments` gives or names."""
    reject_mudata(data)
    parsed_columns: set[Hashable] = set()
    if isinstance(data, AnnData):
        table, count_entries = _convert_anndata_to_long(data, arguments.layer, arguments.per_culture)
        agents = data.var_names
    elif arguments.layer is not None:
        raise ValueError("layer= applies only to an AnnData. For a table, pass the column of counts as mutants=.")
    else:
        table = _convert_to_dataframe(data, arguments.mutants)
        count_column = column_names.resolve_column_name(table, arguments.mutants, "mutants")
        count_entries = table[count_column]
        parsed_columns.add(count_column)
        agents = None

    n_agents = 1 if agents is None else len(agents)
    parameters = {}
    for argument, value in arguments.per_culture.items():
        parameters[argument] = _resolve_per_culture_values(table, argument, value, n_agents)
        parsed_columns.update(column_names.find_matching_columns(table, argument))
        if isinstance(value, str):
            parsed_columns.update(column_names.find_matching_columns(table, value))
    censor_at = np.where(np.isnan(parameters[keys.CENSOR_AT_COLUMN]), np.inf, parameters[keys.CENSOR_AT_COLUMN])
    counts, is_censored = _parse_mutant_counts(count_entries, censor_at)
    _reject_summary_rows(table, ~np.isnan(counts))
    cultures = Cultures(
        counts=counts,
        is_censored=is_censored,
        censor_at=censor_at,
        plating=parameters[keys.PLATING_COLUMN],
        final_cells=parameters[keys.FINAL_CELLS_COLUMN],
        fitness=parameters["fitness"],
    )
    return CultureTable(table, cultures, frozenset(parsed_columns), agents)


def _reject_summary_rows(table: pd.DataFrame, has_count: Bools) -> None:
    """Raise `ValueError` if a row with a count has a label such as "Total", as it would be fitted as a jackpot culture.

    A column that holds nothing but such labels is accepted.
    """
    for column, values in table.items():
        if _has_numeric_dtype(values):
            continue
        summary_labels = [
            label
            for label in values[has_count].unique()
            if isinstance(label, str) and _SUMMARY_LABEL_PATTERN.fullmatch(label)
        ]
        if summary_labels and len(summary_labels) < values.nunique() + values.isna().any():
            raise ValueError(
                f"A row with {summary_labels[0]!r} in the column {column!r} appears to be a summary, not a culture. "
                "Drop the row, or rename that label."
            )


def _convert_to_dataframe(data: object, mutants: str) -> pd.DataFrame:
    """Return `data` as a DataFrame with its named index levels as columns. A sequence becomes the column `mutants`."""
    if isinstance(data, Sequence | np.ndarray | pd.Series | pd.Index) and not isinstance(data, str | bytes):
        entries = data if hasattr(data, "dtype") else np.array(data, dtype=object)
        if np.ndim(entries) != 1:
            raise ValueError(
                f"data has {np.ndim(entries)} dimensions, but must hold one count for each culture. Pass several "
                "assays as a DataFrame."
            )
        data = pd.Series(entries).to_frame(mutants)
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"data must be a sequence of counts, a DataFrame or an AnnData, not a {type(data).__name__}. "
            "Read a file with pandas.read_csv or pandas.read_excel."
        )
    _check_culture_count(len(data))
    if not any(data.index.names):
        return data
    index_names = [name for name in data.index.names if isinstance(name, str) and name not in data.columns]
    table = data.assign(**{name: data.index.get_level_values(name) for name in index_names})
    return table.set_axis(data.index.to_flat_index().rename(None))


def _check_culture_count(n_cultures: int) -> None:
    """Raise `ValueError` if `n_cultures` exceeds `_MAX_CULTURES`."""
    if n_cultures > _MAX_CULTURES:
        raise ValueError(
            f"data holds {n_cultures:,} counts, above the limit of {_MAX_CULTURES:,}. It should have a row for each "
            "culture of a fluctuation assay; fit a larger collection in parts."
        )


def _convert_anndata_to_long(
    adata: AnnData, layer: str | None, per_culture: Mapping[str, PerCultureArgument]
) -> tuple[pd.DataFrame, pd.Series]:
    """Return `.obs` repeated for each agent (variable), and the counts in `layer` for its rows.

    The table also gets each `.var` column that an argument in `per_culture` refers to, unless `.obs` has that column.
    """
    _check_culture_count(adata.n_obs * adata.n_vars)
    counts = get_counts(adata, layer, 1).to_sparse().toarray()
    obs = columns.get_annotation_frame(adata, "obs")
    var = columns.get_annotation_frame(adata, "var")
    table = obs.iloc[np.tile(np.arange(adata.n_obs), adata.n_vars)].rename_axis(index=None)
    for argument, value in per_culture.items():
        name = argument if value is None else value
        if isinstance(name, str) and not column_names.find_matching_columns(obs, name):
            for column in column_names.find_matching_columns(var, name):
                table = table.assign(**{str(column): np.repeat(var[column].to_numpy(), len(obs))})
    return table, pd.Series(counts.T.ravel(), table.index)


def _resolve_per_culture_values(table: pd.DataFrame, argument: str, value: PerCultureArgument, n_agents: int) -> Floats:
    """Return the validated value of the parameter `argument` for each row of `table`, with NaN for a blank.

    `value` is a number, a column name, a sequence with an entry for each culture, which is repeated `n_agents` times,
    or None for the column named `argument`. If that column is absent, the parameter's default applies.
    """
    if value is None and column_names.find_matching_columns(table, argument):
        value = argument
    if value is None:
        _reject_column_aliases(table, argument)
    if value is None or (isinstance(value, str) and (argument, value) in _OPTION_VALUES):
        return np.full(len(table), _PARAMETER_DEFAULTS[argument])
    if isinstance(value, str) and not column_names.find_matching_columns(table, value):
        with suppress(ValueError):  # text that is not a number is reported below as an unknown column
            value = parsing.parse_number(parsing.normalize_text(value))
    if isinstance(value, str):
        entries = table[column_names.resolve_column_name(table, value, argument)]
    elif np.ndim(value) == 0:
        return np.full(len(table), validate_scalar_parameter(argument, value))
    else:
        entries = _align_to_rows(value, table.index, argument, n_agents)

    format_location = partial(_format_row_location, entries)

    def format_error(row: int) -> str:
        """Return the message for an entry at position `row` that cannot be parsed."""
        return f"{argument} is {entries.iloc[row]!r}{format_location(row)}. Enter a number, or leave it blank."

    if _has_numeric_dtype(entries):
        numbers = _to_float_array(entries)
    else:
        numbers = parsing.parse_column(entries, parsing.parse_number, format_error)
    return validate_parameter_range(argument, numbers, format_location)


def _reject_column_aliases(table: pd.DataFrame, argument: str) -> None:
    """Raise `ValueError` if a column of `table` probably holds the parameter `argument` under another name."""
    if argument not in _COLUMN_ALIASES:
        return
    for column in table.columns:
        if _COLUMN_ALIASES[argument].fullmatch(column_names.normalize_column_name(column)):
            neutral_value = 1 if argument == keys.PLATING_COLUMN else EQUAL_FINAL_CELLS
            raise ValueError(
                f"The data have no column {argument!r}, but have {column!r}. Pass {argument}={column!r} to use it, or "
                f"{argument}={neutral_value!r} to ignore it."
            )


def _align_to_rows(values: PerCultureArgument, index: pd.Index, argument: str, n_agents: int) -> pd.Series:
    """Return the per-culture `values` of `argument` as a Series on `index`, which lists the cultures `n_agents` times.

    A Series is aligned by label if that is unambiguous. Other values are aligned by position.
    """
    culture_names = index[: len(index) // n_agents]
    if (
        isinstance(values, pd.Series)
        and values.index.is_unique
        and culture_names.is_unique
        and culture_names.isin(values.index).all()
    ):
        values = values.loc[culture_names]
    array = np.asarray(values)
    if array.shape != culture_names.shape:
        raise ValueError(
            f"{argument} has shape {array.shape}, but must be a number, a column name, or one value for each of the "
            f"{len(culture_names)} rows."
        )
    return pd.Series(np.tile(array, n_agents), index)


def _parse_mutant_counts(entries: pd.Series, censor_at: Floats) -> tuple[Floats, Bools]:
    """Return the validated counts in `entries`, capped at `censor_at` and NaN if blank, and which are lower bounds."""
    format_location = partial(_format_row_location, entries)

    def format_error(row: int) -> str:
        """Return the message for an entry at position `row` that cannot be parsed."""
        return (
            f"The count {entries.iloc[row]!r}{format_location(row)} cannot be parsed. Enter an integer such as 0 or "
            "1200, a bound such as >500, or TNTC; leave it blank if the culture was lost."
        )

    if _has_numeric_dtype(entries) or entries.empty:
        counts = _to_float_array(entries)
        is_lower_bound = np.zeros(len(entries), dtype=bool)
    else:
        counts, bound_flags = parsing.parse_column(entries, parsing.parse_colony_count, format_error).T
        is_lower_bound = bound_flags > 0
    lacks_limit = is_lower_bound & np.isinf(counts) & np.isinf(censor_at)
    if lacks_limit.any():
        row = int(lacks_limit.argmax())
        raise ValueError(
            f"The count {entries.iloc[row]!r}{format_location(row)} gives no lower bound. Pass the smallest count that "
            "is too numerous to count, as in censor_at=500. Dropping the plate would underestimate the rate."
        )
    counts = np.where(is_lower_bound, np.minimum(counts, censor_at), counts)
    counts = validate_parameter_range("mutants", counts, format_location)
    if np.isnan(counts).all():
        raise ValueError("The data hold no counts. Check the column of mutants, and any filter applied to the rows.")
    return np.minimum(counts, censor_at), is_lower_bound | (counts >= censor_at)


def _has_numeric_dtype(entries: pd.Series) -> bool:
    """Return whether `entries` has an integer or floating-point dtype, and therefore needs no parsing."""
    return pd.api.types.is_any_real_numeric_dtype(entries)


def _to_float_array(entries: pd.Series) -> Floats:
    """Return the numeric `entries` as float64, with NaN for missing values."""
    return entries.to_numpy(np.float64, na_value=np.nan)


def _format_row_location(entries: pd.Series, row: int) -> str:
    """Return " in row '<label>'" for the position `row` of `entries`, to follow a value in an error message."""
    return f" in row {str(entries.index[row])!r}"
