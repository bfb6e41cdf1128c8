"""Reading records from `.uns`, whose arrays and tables are lazy after `anndata.experimental.read_lazy`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata.experimental.backed import Dataset2D

from umifit._core.counts.array_types import is_dask_array

_IN_MEMORY_TYPES = (str, int, float, type(None), list, np.ndarray, pd.DataFrame)


def load_record(uns: Mapping[str, Any], key: str) -> Any:
    """Return `uns[key]` with all of its values in memory, or an empty dict if it is absent. `uns` is not changed."""
    return _load_value(uns.get(key, {}))


def _load_value(value: Any) -> Any:
    """Return `value` with lazy tables and Dask arrays loaded, recursing into mappings, which are copied to dicts."""
    if isinstance(value, _IN_MEMORY_TYPES):  # the usual case, which avoids the slower checks of abstract classes
        return value
    if isinstance(value, Dataset2D):
        return value.to_memory()
    if is_dask_array(value):
        return value.compute(scheduler="synchronous")  # too small to send to a Dask cluster
    if isinstance(value, Mapping):
        return {name: _load_value(item) for name, item in value.items()}
    return value
