"""The stored table of a statistical test or a fluctuation fit."""

import pandas as pd
from anndata import AnnData

from umifit._core.storage.results import load_results_table


def results(adata: AnnData, key: str) -> pd.DataFrame:
    """Return a copy of the table that a statistical test or a fluctuation fit stored in `.uns`.

    Parameters
    ----------
    adata
        The AnnData that stores the table.
    key
        The name of the function that computed it, such as `"differential_expression"`, or its `key_added`.

    Examples
    --------
    >>> import umifit as uf
    >>> adata = uf.datasets.simulate_telegraph(200, 3)
    >>> adata.obs["condition"] = ["a", "b"] * 100
    >>> table = uf.tl.differential_bursting(adata, ("condition", "b", "a"), sample_key=None)
    >>> uf.get.results(adata, "differential_bursting").equals(table)
    True
    """
    return load_results_table(adata, key).copy()
