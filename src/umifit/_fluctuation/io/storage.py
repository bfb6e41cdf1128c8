"""The storage of fluctuation results in an AnnData, and the reuse of a stored fit's arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import results
from umifit._core.storage.keys import format_column_name
from umifit._core.storage.records import load_record
from umifit._core.storage.transaction import Changes, apply_changes

from . import keys


def store_results(
    adata: AnnData, key: str, function_name: str, table: pd.DataFrame, arguments: Mapping[str, Any]
) -> None:
    """Write the results `table` of `tl.<function_name>`, with the `arguments` that are not None, to `adata.uns[key]`.

    If `table` has one row for each agent, `.var` gets its columns too. Those of an earlier result at `key` are removed.
    """
    previous_var_columns = load_record(adata.uns, key).get("var_columns", [])
    var_columns = {}
    if len(table) == adata.n_vars:
        prefix = keys.VAR_PREFIX_BY_KEY.get(key, key)
        names = table.columns.drop(keys.AGENT_COLUMN)
        var_columns = {format_column_name(prefix, name): table[name].to_numpy() for name in names}
    params = {name: _serialize_argument(value) for name, value in arguments.items() if value is not None}
    record_changes = results.build_result_changes(key, function_name, table, params, var_columns=list(var_columns))
    changes = Changes.from_keys_to_remove({"var": previous_var_columns}) | Changes(var=var_columns) | record_changes
    apply_changes(adata, changes, copy=False)


def _serialize_argument(value: Any) -> Any:
    """Return `value` in a form that anndata can write: a prior as text, a sequence as an array or a list of strings."""
    if hasattr(value, "dist"):  # a frozen SciPy distribution
        parameters = [*map(str, value.args), *(f"{name}={parameter}" for name, parameter in value.kwds.items())]
        return f"{value.dist.name}({', '.join(parameters)})"
    if isinstance(value, list | tuple | np.ndarray | pd.Series):
        array = np.array(list(value))
        return array if array.dtype.kind in "biuf" else [str(item) for item in value]
    return value


def merge_stored_arguments(adata: AnnData, key: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the fit in `adata.uns[key]`, overridden by `options`.

    Only the fit at the default key may be absent. Raise `ValueError` if `options` does not override a stored prior,
    which is only text, or stored per-culture values, which may no longer be aligned with the cultures.
    """
    if key == keys.FLUCTUATION_FIT_KEY and key not in adata.uns:
        return options
    record = results.load_results(adata, key)
    if record["function"] != keys.FLUCTUATION_FIT_KEY:
        raise ValueError(f"adata.uns[{key!r}] was written by {record['function']}. Pass the key of a fluctuation fit.")
    for name, value in record["params"].items():
        is_reusable = name == "groupby" or (name != "prior" and np.ndim(value) == 0)
        if not is_reusable and name not in options:
            raise ValueError(f"The {name} of the fit in adata.uns[{key!r}] cannot be reused. Pass it as {name}=.")
    return dict(record["params"]) | options
