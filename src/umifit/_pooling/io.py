"""Reading and storing the clusters within which cells are pooled."""

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import columns, keys
from umifit._core.storage.transaction import Changes
from umifit._core.utils.arrays import Bools, Ints


def read_cluster_codes(adata: AnnData, groupby: str, cell_mask: Bools) -> Ints:
    """Return the integer code of `adata.obs[groupby]` for each cell in `cell_mask`. Missing labels are an error."""
    remedy = "Label them, drop them, or leave out groupby= to cluster the cells automatically."
    columns.validate_labels(adata, groupby, cell_mask, remedy=remedy)
    cluster_codes, _ = columns.encode_group_labels(adata, groupby, cell_mask)
    return cluster_codes


def build_precluster_changes(key: str, cluster_codes: Ints, cell_mask: Bools) -> Changes:
    """Return the changes that store the `cluster_codes` of the cells in `cell_mask` as `obs["<key>_clusters"]`."""
    codes = np.full(len(cell_mask), -1)
    codes[cell_mask] = cluster_codes
    categories = pd.Index([str(code) for code in range(cluster_codes.max() + 1)])
    return Changes(obs={keys.format_pooling_clusters_key(key): pd.Categorical.from_codes(codes, categories)})


def build_stale_precluster_removal(adata: AnnData, key: str, groupby: str | None) -> Changes:
    """Return the changes that remove the clusters of earlier pooled size factors `key`, unless `groupby` names them."""
    was_pooled = adata.uns.get(key, {}).get("params", {}).get("method") == "pooling"
    column = keys.format_pooling_clusters_key(key)
    return Changes(obs={column: None} if was_pooled and groupby != column else {})
