"""`pp.size_factors`: size factors from library sizes, medians of ratios or pooling."""

import logging
from typing import Literal

import numpy as np
from anndata import AnnData

from umifit._core.counts.counts import Counts
from umifit._core.size_factors import io as size_factors_io
from umifit._core.size_factors.estimators import compute_median_of_ratios, normalize_library_sizes
from umifit._core.size_factors.provenance import MIN_SIZE_FACTOR_GENES
from umifit._core.storage import columns, feature_types, keys, transaction
from umifit._core.storage.accessors import Key, accept_accessors
from umifit._core.storage.counts import get_counts, require_complete_counts
from umifit._core.utils.arrays import Floats
from umifit._core.utils.messages import format_truncated_list
from umifit._core.utils.ranking import rank_names
from umifit._core.utils.validation import validate_choice
from umifit._docs import add_shared_docs
from umifit._pooling import io as pooling_io
from umifit._pooling.deconvolution import MIN_CLUSTER_SIZE, estimate_pooled_size_factors
from umifit._pooling.preclustering import precluster_cells

logger = logging.getLogger("umifit")

_DEFAULT_MIN_MEAN = 0.1
_MIN_GENES = 2  # with one gene, the size factor would be the count itself


@accept_accessors()
@add_shared_docs
def size_factors(
    adata: AnnData,
    method: Literal["total", "ratio", "poscounts", "pooling"] = "total",
    *,
    totals: Key | None = None,
    groupby: Key | None = None,
    min_mean: float | None = None,
    layer: Key | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's size factor, which multiplies all of its expected counts.

    Writes `obs["size_factors"]`, which is 0 for a cell with no counts, and `uns["size_factors"]["params"]`. Without
    `groupby`, `"pooling"` also writes its clusters to `obs["size_factors_clusters"]`.

    If `var["feature_types"]` lists antibodies, peaks or other features beside genes, only the genes are used. If it
    lists only antibodies, whose totals depend on the cell type, `"total"` gives each cell's median of
    (count + 1) / geometric mean.

    Parameters
    ----------
    adata
        Raw counts, cells × genes.
    method
        `"total"` is the library size divided by its mean over the cells with counts. `"ratio"` is DESeq's median over
        genes of count / geometric mean, which needs genes with no zeros. `"poscounts"` is DESeq2's variant for data
        with zeros. `"pooling"` is the deconvolution of Lun, Bach and Marioni (2016), as in scran, which is robust to a
        minority of genes that differ between cell types. Its factors have mean 1, and are positive for all cells with
        counts.
    totals
        An `.obs` column of library sizes for `"total"`. By default they are the row sums, unless `obs["total_counts"]`
        or `obs["n_counts"]` shows that genes have been dropped; then that column is used, and a warning is logged.
    groupby
        An `.obs` column of clusters for `"pooling"`, preferably of 100 cells or more. By default the cells are
        clustered first.
    min_mean
        `"pooling"` uses the genes whose mean count in a cluster is at least this. The default of 0.1 suits UMIs; for
        read counts, 1 is usual.
    $layer
    key_added
        The name of the `.obs` column and the `.uns` record, in place of `"size_factors"`.
    $n_jobs
    $copy

    Examples
    --------
    >>> import anndata, numpy as np, umifit as uf
    >>> adata = anndata.AnnData(np.array([[2, 4, 6], [4, 8, 12], [0, 0, 0]]))
    >>> uf.pp.size_factors(adata)
    >>> adata.obs["size_factors"].round(3).tolist()
    [0.667, 1.333, 0.0]
    """
    _validate_method_options(method, totals, groupby, min_mean)
    transaction.validate_adata(adata, copy=copy)
    counts = get_counts(adata, layer, n_jobs)
    key = keys.SIZE_FACTORS_KEY if key_added is None else key_added
    key = keys.validate_output_key(adata.uns, key, keys.SIZE_FACTORS_TYPE_KEY)
    removals = pooling_io.build_stale_precluster_removal(adata, key, groupby)

    if method == "pooling":
        min_mean = _DEFAULT_MIN_MEAN if min_mean is None else float(min_mean)
        changes = _build_pooled_factor_changes(adata, counts, key, groupby, min_mean, layer)
    elif method == "total" and totals is None:
        _, changes = size_factors_io.compute_default_size_factors(
            adata, counts, key=key, layer=layer, min_genes=_MIN_GENES
        )
    else:
        counts = counts.select(genes=feature_types.get_library_size_gene_mask(adata))
        if totals is None:
            factors = _compute_median_ratio_factors(adata, counts, method)
        else:
            factors = _compute_factors_from_column(adata, counts, totals)
        changes = size_factors_io.build_size_factor_changes(adata, key, factors, method, totals, layer)
    return transaction.apply_changes(adata, removals | changes, copy=copy)


def _validate_method_options(method: str, totals: str | None, groupby: str | None, min_mean: float | None) -> None:
    """Raise ValueError for an unknown `method`, an option that it does not use, or an invalid `min_mean`."""
    validate_choice("method", method, ("total", "ratio", "poscounts", "pooling"))
    if totals is not None and method != "total":
        raise ValueError(f'totals={totals!r} applies only to method="total", not to {method!r}. Omit totals.')
    if method != "pooling" and (groupby is not None or min_mean is not None):
        raise ValueError(f'groupby and min_mean apply only to method="pooling", not to {method!r}. Omit them.')
    if min_mean is not None and not (isinstance(min_mean, int | float | np.number) and 0 < min_mean < np.inf):
        raise ValueError(f"min_mean must be a positive mean count, such as 0.1, not {min_mean!r}.")


def _compute_factors_from_column(adata: AnnData, counts: Counts, totals: str) -> Floats:
    """Return size factors from the library sizes in `obs[totals]`, which must be positive in all cells with counts."""
    library_sizes = columns.get_numeric_column(adata, totals, "totals")
    size_factors_io.validate_exposures(adata, counts, library_sizes, totals, np.ones(adata.n_obs, dtype=bool))
    return normalize_library_sizes(library_sizes)


def _compute_median_ratio_factors(adata: AnnData, counts: Counts, method: str) -> Floats:
    """Return the size factors of `method` "ratio" or "poscounts"; raise ValueError if a cell has no usable count."""
    size_factors_io.check_min_gene_count(counts.shape[1], _MIN_GENES)
    factors = compute_median_of_ratios(counts, allow_zeros=method == "poscounts")
    is_undefined = np.isnan(factors)
    if is_undefined.any():
        names = format_truncated_list(adata.obs_names[is_undefined], 3)
        raise ValueError(
            f"The cells {names} have NaN in every gene that has no zeros, so method={method!r} cannot estimate their "
            'size factors. Use method="poscounts".'
        )
    return factors


def _build_pooled_factor_changes(
    adata: AnnData, counts: Counts, key: str, groupby: str | None, min_mean: float, layer: str | None
) -> transaction.Changes:
    """Estimate size factors by pooling, and return the changes that store them under `key`.

    Cells are pooled within the clusters in `obs[groupby]`. Without `groupby`, clusters are computed and stored too.
    """
    if groupby is not None:
        columns.get_column(adata, "obs", groupby, "groupby")  # so that a typo fails before a pass over the counts
    counts = require_complete_counts(adata, counts, "Pooling")
    library_sizes, totals = size_factors_io.resolve_library_sizes(adata, counts, min_genes=MIN_SIZE_FACTOR_GENES)
    factors = normalize_library_sizes(library_sizes)
    has_counts = factors > 0
    gene_mask = feature_types.get_library_size_gene_mask(adata)
    counts = counts.select(cells=has_counts, genes=gene_mask)
    library_sizes = library_sizes[has_counts]
    cell_order = np.lexsort((library_sizes, rank_names(adata.obs_names[has_counts])))

    if groupby is None:
        gene_rank = rank_names(adata.var_names[gene_mask])
        cluster = precluster_cells(counts, library_sizes, cell_order, gene_rank, MIN_CLUSTER_SIZE)
        cluster_changes = pooling_io.build_precluster_changes(key, cluster, has_counts)
    else:
        cluster = pooling_io.read_cluster_codes(adata, groupby, has_counts)
        cluster_changes = transaction.Changes()
    factors[has_counts], n_unpooled = estimate_pooled_size_factors(counts, library_sizes, cluster, cell_order, min_mean)
    if n_unpooled:
        logger.warning(
            "%d cell(s) are too shallowly sequenced to pool, or in too small a cluster. Their size factors are "
            "computed from their library sizes within the cluster.",
            n_unpooled,
        )

    factors = normalize_library_sizes(factors)
    changes = size_factors_io.build_size_factor_changes(adata, key, factors, "pooling", totals, layer)
    changes.uns[key]["params"] |= {"groupby": groupby, "min_mean": min_mean, "n_unpooled": n_unpooled}
    return changes | cluster_changes
