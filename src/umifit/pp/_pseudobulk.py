"""`pp.pseudobulk`: counts summed over the cells of each sample."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from umifit._core.storage import columns, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.columns import Mask
from umifit._core.storage.counts import get_counts
from umifit._core.storage.records import load_record
from umifit._core.storage.samples import PseudobulkSamples
from umifit._docs import add_shared_docs


@accept_accessors()
@add_shared_docs
def pseudobulk(
    adata: AnnData,
    sample_key: Key | Sequence[Key],
    *,
    groupby: Key | None = None,
    layer: Key | None = None,
    mask_obs: Mask = None,
    mask_var: Mask = None,
    n_jobs: int | None = None,
) -> AnnData:
    """Sum the counts over the cells of each sample, in one pass.

    Returns a new AnnData with the sums as integers in `X`, `obs["n_cells"]`, every `.obs` column that is constant
    within each sample, and a copy of `.var`. The cells' size factors and fits are not copied. `adata` is not modified.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    sample_key
        The `.obs` column of samples, or several columns whose combinations are the samples.
    groupby
        An `.obs` column, such as the cell type, that splits each sample. Combinations with no cells get no row.
    $layer
    $mask_obs
    mask_var
        The genes to sum: a boolean array, or the name of a boolean `.var` column. By default all.
    $n_jobs

    Examples
    --------
    >>> import anndata, numpy as np, umifit as uf
    >>> adata = anndata.AnnData(np.array([[1, 0], [2, 5], [4, 1]]), obs={"donor": ["a", "b", "a"]})
    >>> bulk = uf.pp.pseudobulk(adata, "donor")
    >>> bulk.X.tolist(), bulk.obs["n_cells"].tolist()
    ([[5, 1], [2, 5]], [2, 1])
    """
    transaction.validate_adata(adata, copy=False)
    counts = get_counts(adata, layer, n_jobs)
    gene_mask = columns.resolve_mask(adata, "var", mask_var)
    obs_mask = columns.resolve_mask(adata, "obs", mask_obs)
    samples = PseudobulkSamples.from_obs_columns(adata, sample_key, groupby, obs_mask)
    obs = _build_sample_table(adata, samples)
    sums = samples.sum_counts(counts, gene_mask).astype(np.int64)
    var = columns.get_annotation_frame(adata, "var")[gene_mask].drop(columns=_list_fit_columns(adata), errors="ignore")
    return AnnData(sums, obs=obs, var=var)


def _build_sample_table(adata: AnnData, samples: PseudobulkSamples) -> pd.DataFrame:
    """Tabulate each sample's `n_cells` and the `.obs` columns that are constant within samples, except size factors."""
    obs = columns.get_annotation_frame(adata, "obs")
    constant_columns = [
        name
        for name in obs.columns
        if name != keys.SIZE_FACTORS_KEY and samples.find_inconsistent_samples(obs[name]).empty
    ]
    table = samples.get_sample_metadata(constant_columns).assign(n_cells=samples.n_cells)
    for name in table.columns:
        if isinstance(table[name].dtype, pd.CategoricalDtype):
            table[name] = table[name].cat.remove_unused_categories()
    return table


def _list_fit_columns(adata: AnnData) -> list[str]:
    """List the `.var` columns that belong to stored fits and model comparisons."""
    type_keys = keys.FIT_TYPE_KEY, keys.COMPARISON_TYPE_KEY
    names: list[str] = []
    for key in adata.uns:
        if any(keys.has_record(adata.uns, key, type_key) for type_key in type_keys):
            names.extend(transaction.build_removal_changes(load_record(adata.uns, key)).var)
    return names
